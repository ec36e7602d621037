"""Between NumPy's arrays and ONNX Runtime's values, types and addresses."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from tvm_ext.errors import Error
from tvm_ext.ir.signature import dtype_called
from tvm_ext.runtime import gpu_queue, transfers

# By ONNX's number for each type.
_DTYPES = {1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64"}
_DTYPES |= {9: "bool", 10: "float16", 11: "float64", 12: "uint32", 13: "uint64", 16: "bfloat16"}
_CODES = {name: code for code, name in _DTYPES.items()}
_SPELLINGS = {"float": "float32", "double": "float64"}


def dtype_of(element_type: Any) -> np.dtype:
    """From ONNX's number, or anything that NumPy takes for a type."""
    if isinstance(element_type, int):
        if element_type not in _DTYPES:
            raise Error(f"ONNX's type {element_type} is not supported")
        return dtype_called(_DTYPES[element_type])
    return np.dtype(element_type)


def dtype_in(type_name: str) -> np.dtype | None:
    """That of a tensor, from a name such as "tensor(float)"."""
    inner = type_name.removeprefix("tensor(").removesuffix(")")
    name = _SPELLINGS.get(inner, inner)
    return dtype_called(name) if name in _CODES else None


def is_ort_value(value: Any) -> bool:
    return type(value).__name__ == "OrtValue"


class Memory:
    """A tensor at an address on the CPU or a CUDA device. `owner` keeps it there."""

    def __init__(
        self,
        device: tuple[str, int],
        dtype: np.dtype,
        shape: Sequence[int],
        address: int,
        owner: Any = None,
    ) -> None:
        if device[0] not in ("cpu", "cuda"):
            raise Error(f"a tensor must be on a cpu or cuda device, not {device[0]!r}")
        if min(shape, default=1) < 0 or (not address and min(shape, default=1)):
            raise Error(f"there is no tensor of the shape {list(shape)} at the address {address}")
        self.dtype, self.shape, self.owner = dtype, tuple(map(int, shape)), owner
        self.device, self._address = device, address

    @classmethod
    def of(cls, value: Any, gpu: int = 0) -> "Memory":
        """That of an OrtValue, which does not say which GPU it is on."""
        if not is_ort_value(value) or not value.is_tensor():
            raise Error(f"expected an OrtValue that holds a tensor, not a {type(value).__name__}")
        device, dtype = (value.device_name().lower(), gpu), dtype_of(value.element_type())
        return cls(device, dtype, value.shape(), value.data_ptr(), value)

    def read(self) -> np.ndarray:
        """On the CPU, the array is the memory itself."""
        size = int(np.prod(self.shape)) * self.dtype.itemsize
        if self.device[0] == "cpu" and size:
            memory: Any = (ctypes.c_char * size).from_address(self._address)
            memory.owner = self.owner
            return np.frombuffer(memory, self.dtype).reshape(self.shape)
        array = np.empty(self.shape, self.dtype)
        if size:
            with gpu_queue.of(self.device[1]).turn():
                transfers.read_settled(self._address, array)
        return array

    def write(self, array: np.ndarray) -> None:
        if self.device[0] == "cpu":
            self.read()[...] = array
            return
        with gpu_queue.of(self.device[1]).turn():
            transfers.write_settled(array, self._address)


def ort_value(array: Any, device: tuple[str, int] = ("cpu", 0)) -> Any:
    """It owns a copy, since the arrays that an OrtValue gives out do not keep a borrowed one."""
    from onnxruntime import OrtValue

    if not isinstance(array, np.ndarray):
        raise Error("an output that is not a tensor cannot be an OrtValue: use run")
    value = OrtValue.ortvalue_from_shape_and_type(array.shape, _CODES[array.dtype.name], *device)
    Memory.of(value, device[1]).write(array)
    return value
