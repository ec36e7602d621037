"""Shares tensors' memory between PyTorch and NumPy, whatever the order of their axes."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch


def memory_order(fake: Any) -> list[int]:
    """The axes from the largest stride to the smallest. Those that have no say keep their place."""
    sizes, strides = ([*map(_in_this_call, x)] for x in (fake.shape, fake.stride()))
    moving = [axis for axis in range(fake.ndim) if sizes[axis] > 1 and strides[axis]]
    ordered = iter(sorted(moving, key=lambda axis: -strides[axis]))
    return [next(ordered) if axis in moving else axis for axis in range(fake.ndim)]


def _in_this_call(size: Any) -> int:
    return size if isinstance(size, int) else int(size.node.hint or 0)


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def to_array(tensor: Any) -> np.ndarray:
    """`Tensor.numpy` would forbid resizing the tensor for good."""
    if tensor.dtype is torch.bfloat16:
        return np.from_dlpack(tensor.detach().view(torch.int16)).view(ml_dtypes.bfloat16)
    return np.from_dlpack(tensor.detach())


def to_tensor(array: np.ndarray) -> Any:
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
