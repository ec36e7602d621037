"""Copies to, from and on a CUDA device, on any stream. TVM's own go to the default one."""

import functools
import math
from typing import Any

import numpy as np
import tvm_ffi

from tvm_ext.ir.signature import dtype_called
from tvm_ext.runtime import cuda
from tvm_ext.runtime.vm import VirtualMachine

_TO_DEVICE, _TO_HOST, _ON_DEVICE = 1, 2, 3

_numpy_dtype = functools.cache(dtype_called)


@functools.cache
def _tvm_dtype(dtype: np.dtype) -> tvm_ffi.dtype:
    return tvm_ffi.dtype(dtype.name)


def size_of(value: Any) -> int:
    """The bytes of an array or a tensor."""
    return value.nbytes if isinstance(value, np.ndarray) else value.numel() * value.dtype.itemsize


def exact_like(array: np.ndarray, machine: VirtualMachine) -> tvm_ffi.Tensor:
    return machine.unpooled(array.shape, _tvm_dtype(array.dtype))


def write(value: Any, address: int, size: int, stream: int) -> None:
    """Queues a copy of an array or a tensor, unless it lies at that address."""
    if not size:
        return
    if isinstance(value, np.ndarray):
        dense = np.ascontiguousarray(value)
        cuda.call("cudaMemcpyAsync", address, dense.ctypes.data, size, _TO_DEVICE, stream)
    elif (source := value.data_ptr()) != address:
        cuda.call("cudaMemcpyAsync", address, source, size, _ON_DEVICE, stream)


def copy(value: Any, machine: VirtualMachine, stream: int) -> tvm_ffi.Tensor:
    """An array or a tensor, in a new tensor on the machine's device."""
    dtype, shape = value.dtype, value.shape
    result = machine.empty(shape, _tvm_dtype(dtype) if isinstance(dtype, np.dtype) else dtype)
    write(value, result.data_ptr(), math.prod(shape) * dtype.itemsize, stream)
    return result


def download(tensors: list[tvm_ffi.Tensor], stream: int) -> list[np.ndarray]:
    """Waits for the stream."""
    arrays = [np.empty(x.shape, _numpy_dtype(x.dtype)) for x in tensors]
    for x, tensor in zip(arrays, tensors):
        if x.size:
            cuda.call(
                "cudaMemcpyAsync", x.ctypes.data, tensor.data_ptr(), x.nbytes, _TO_HOST, stream
            )
    cuda.call("cudaStreamSynchronize", stream)
    return arrays


def read_settled(address: int, array: np.ndarray) -> None:
    """Fills a dense array from memory that any stream may still be writing."""
    cuda.call("cudaDeviceSynchronize")
    cuda.call("cudaMemcpyAsync", array.ctypes.data, address, array.nbytes, _TO_HOST, 0)
    cuda.call("cudaDeviceSynchronize")


def write_settled(array: np.ndarray, address: int) -> None:
    """Copies an array to memory that any stream may then read."""
    write(array, address, array.nbytes, 0)
    cuda.call("cudaDeviceSynchronize")
