"""`tvm.nd`: tensors with the methods that they had in Relay's time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm

from tvm_ext.errors import Error, cause
from tvm_ext.ir.signature import DTYPES, describe, dtype_called
from tvm_ext.relay import missing

__all__ = ["NDArray", "array", "empty", "from_dlpack"]
__getattr__ = missing.refusing("tvm.nd", __all__)


class NDArray:
    """`tensor` is TVM's own."""

    def __init__(self, tensor: tvm.runtime.Tensor) -> None:
        self.tensor, self.device = tensor, tensor.device
        self.shape, self.dtype = tuple(tensor.shape), str(tensor.dtype)

    def numpy(self) -> np.ndarray:
        return self.tensor.numpy()

    asnumpy = numpy

    def copyfrom(self, source_array: Any) -> "NDArray":
        values = converted(source_array, self.dtype, "the source")
        if values.shape != self.shape:
            raise Error(f"the source has shape {describe(values.shape)}, not {list(self.shape)}")
        self.tensor.copyfrom(values)
        return self

    def copyto(self, target: Any) -> "NDArray":
        return target.copyfrom(self) if isinstance(target, NDArray) else array(self, target)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        return self.tensor.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.tensor.__dlpack_device__()

    def __repr__(self) -> str:
        return f"<tvm.nd.NDArray shape={self.shape}, {self.device}>\n{self.numpy()!r}"


def array(arr: Any, device: Any = None, mem_scope: str | None = None) -> NDArray:
    return NDArray(tvm.runtime.tensor(to_numpy(arr, "the array"), device, mem_scope))


def empty(
    shape: Sequence[int], dtype: str = "float32", device: Any = None, mem_scope: str | None = None
) -> NDArray:
    return NDArray(tvm.runtime.empty(shape, dtype_name(dtype), device, mem_scope))


def from_dlpack(dltensor: Any) -> NDArray:
    return NDArray(tvm.runtime.from_dlpack(dltensor))


def dtype_name(dtype: Any) -> str:
    name = np.dtype(dtype).name if isinstance(dtype, type) else str(dtype)
    if name not in DTYPES:
        raise Error(f"the type {name!r} is not supported")
    return name


def to_numpy(value: Any, role: str) -> np.ndarray:
    try:
        values = value.numpy() if isinstance(value, tvm.runtime.Tensor) else np.asarray(value)
    except (ValueError, TypeError) as error:
        raise Error(f"{role} is not an array: {cause(error)}") from None
    if values.dtype.name not in DTYPES:
        raise Error(f"{role} is not an array of numbers: it holds {values.dtype.name}")
    return values


def converted(value: Any, dtype: str, role: str) -> np.ndarray:
    """Relay converts what is not yet a tensor. We do unless that would change a whole number."""
    values = to_numpy(value, role)
    if values.dtype.name == dtype:
        return values
    with np.errstate(invalid="ignore"):
        result = values.astype(dtype_called(dtype))
    is_tensor = isinstance(value, NDArray | tvm.runtime.Tensor)
    if is_tensor or ("float" not in dtype and not np.array_equal(result, values)):
        raise Error(f"{role} is {values.dtype.name}, but must be {dtype}")
    return result
