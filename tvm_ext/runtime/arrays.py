"""Passes NumPy arrays to TVM and back without copying them."""

import math
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np
import tvm_ffi

from tvm_ext.runtime import library

_BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def to_tensor(array: np.ndarray) -> Any:
    """Copies only an array whose elements are strided or lie at odd addresses."""
    flags = array.flags
    if not (flags.c_contiguous and flags.aligned):
        array = array.copy()
    if not array.size:
        # NumPy gives an empty array strides of 0, and kernels refuse all but row-major ones.
        strides = [math.prod(array.shape[n + 1 :]) * array.itemsize for n in range(array.ndim)]
        array = np.ndarray(array.shape, array.dtype, np.empty(1, np.float64), 0, strides)
    if array.dtype == _BFLOAT16:
        return _reinterpreted(to_tensor(array.view(np.uint16)), "bfloat16")
    if not array.flags.writeable:
        # DLPack refuses read-only memory, though no kernel writes to an input.
        interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    return tvm_ffi.from_dlpack(array)


def to_array(tensor: Any) -> np.ndarray:
    """The array keeps the tensor's memory, which returns to TVM's pool when it is freed."""
    if tensor.dtype == "bfloat16":
        return np.from_dlpack(_reinterpreted(tensor, "uint16")).view(_BFLOAT16)
    return np.from_dlpack(tensor)


def _reinterpreted(tensor: Any, dtype: str) -> Any:
    view = library.function("runtime.TVMTensorCreateView")
    return view(tensor, tvm_ffi.Shape(tensor.shape), tvm_ffi.dtype(dtype), 0)
