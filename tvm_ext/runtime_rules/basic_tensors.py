"""What the rules do with tensors, in NumPy. `export/native/tensors.h` does the same in C++."""

import math
import mmap
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from tvm_ext.errors import Error, amount

Tensor = Any  # an array. A state may also hold a tensor that is on a GPU.
Tensors = Sequence[Tensor]


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    return tuple(tensor.shape)


def shapes_of(tensors: Tensors) -> list[tuple[int, ...]]:
    return [tensor.shape for tensor in tensors]


def vector(values: Sequence[int]) -> Tensor:
    return np.array(values, np.int64)


def zeros(shape: Sequence[int], dtype: str) -> Tensor:
    return np.zeros(shape, getattr(ml_dtypes, dtype, dtype))


def copy_of(tensor: Tensor) -> Tensor:
    return tensor.copy() if isinstance(tensor, np.ndarray) else tensor


def cut(tensor: Tensor, axis: int, first: int, count: int) -> Tensor:
    """A copy of `count` positions along `axis`. Those past the end repeat the last."""
    if first + count > tensor.shape[axis]:
        return tensor.take(np.arange(first, first + count), axis, mode="clip")
    return tensor[(*[slice(None)] * axis, slice(first, first + count))].copy()


def placeholders(count: int) -> list[Tensor]:
    return [None] * count


def with_room(tensor: Tensor, axis: int, length: int) -> Tensor:
    """A copy with `length` positions along `axis`. Those that are not written take no memory."""
    shape = (*tensor.shape[:axis], length, *tensor.shape[axis + 1 :])
    count = math.prod(shape)
    try:
        memory = mmap.mmap(-1, count * tensor.itemsize + 1, mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        size = amount(count * tensor.itemsize)
        raise Error(f"a cache of the length {length} needs {size}, which is too much") from None
    buffer = np.frombuffer(memory, tensor.dtype, count).reshape(shape)
    buffer[(*[slice(None)] * axis, slice(tensor.shape[axis]))] = tensor
    return buffer
