"""A program's large constants, side by side in one block of memory."""

import math
from collections.abc import Sequence
from typing import IO, Any

import numpy as np

from tvm_ext.ir.signature import DTYPES, dtype_called

_ALIGNMENT = 64
_CHUNK_BYTES = 1 << 20

Layout = Sequence[dict[str, Any]]  # each array's dtype and shape


def layout_of(arrays: Sequence[np.ndarray]) -> Layout:
    return [{"dtype": array.dtype.name, "shape": array.shape} for array in arrays]


def size_of(layout: Layout) -> int:
    if not all(x["dtype"] in DTYPES and all(int(n) > 0 for n in x["shape"]) for x in layout):
        raise ValueError("its weights have an unknown type or an empty shape")
    return sum(math.prod(x["shape"]) * dtype_called(x["dtype"]).itemsize for x in layout)


def _allocate(layout: Layout) -> list[np.ndarray]:
    """Each starts on a cache line. For one large block NumPy asks for huge pages."""
    block = np.empty(size_of(layout) + _ALIGNMENT * len(layout), np.uint8)
    arrays, end = [], 0
    for entry in layout:
        start = end + -(block.ctypes.data + end) % _ALIGNMENT
        end = start + size_of([entry])
        arrays.append(block[start:end].view(dtype_called(entry["dtype"])).reshape(entry["shape"]))
    return arrays


def gathered(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    copies = _allocate(layout_of(arrays))
    for copy, array in zip(copies, arrays):
        copy[...] = array
    return copies


def _chunks(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    flat = (array.reshape(-1).view(np.uint8) for array in arrays)
    return [x[at : at + _CHUNK_BYTES] for x in flat for at in range(0, x.size, _CHUNK_BYTES)]


def write(arrays: Sequence[np.ndarray], file: IO[bytes]) -> None:
    for chunk in _chunks(arrays):
        file.write(chunk.tobytes())


def read(layout: Layout, file: IO[bytes]) -> list[np.ndarray]:
    arrays = _allocate(layout)
    for chunk in _chunks(arrays):
        chunk[:] = np.frombuffer(file.read(chunk.size), np.uint8)
    return arrays
