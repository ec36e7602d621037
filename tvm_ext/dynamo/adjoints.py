"""The gradients of operators that work along each axis in turn, as gathers with a fixed order."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def _gathered(
    gradient: Tensor, axis: int, firsts: Tensor, count: int, share: Callable[[Tensor], Tensor]
) -> Tensor:
    """Each input went into `count` outputs from its first on, each with its `share`."""
    length, along = gradient.shape[axis], [-1, *[1] * (gradient.ndim - 1 - axis % gradient.ndim)]
    terms = []
    for outputs in (firsts + n for n in range(count)):
        shares = torch.where((outputs >= 0) & (outputs < length), share(outputs), 0).view(along)
        picked = gradient.index_select(axis, outputs.clamp(0, length - 1))
        terms.append(torch.where(shares > 0, picked * shares.to(gradient.dtype), 0))
    return sum(terms[1:], terms[0])


def _ratio(a: Any, b: Any) -> int:
    """Rounded up. PyTorch guards it, and traces again if it changes."""
    return int((a + b - 1) // b)


def of_interpolation(gradient: Tensor, axis: int, length: Any, corners: bool) -> Tensor:
    outputs, inputs = gradient.shape[axis], torch.arange(length)
    if length == 1:
        return gradient.sum(axis, keepdim=True)
    # Output j lies at the position (j * step + shift) / unit.
    step, shift, unit = 2 * length, length - outputs, 2 * outputs
    if corners:
        step, shift, unit = length - 1, 0, torch.sym_max(outputs - 1, 1)

    def share(j: Tensor) -> Tensor:
        place = (j * step + shift).clamp(0, (length - 1) * unit)
        return (1 - (place - inputs * unit).abs().double() / unit).clamp(min=0)

    firsts = ((inputs - 1) * unit - shift) // step + 1
    return _gathered(gradient, axis, firsts, _ratio(2 * unit, step), share)


def of_average(
    gradient: Tensor, axis: int, length: Any, window: Sequence[int], counts_pads: bool | None
) -> Tensor:
    """`window` has its size, stride and pad. With None for `counts_pads` it sums."""
    (size, stride, pad), inputs = window, torch.arange(length)

    def share(j: Tensor) -> Tensor:
        start, border = j * stride - pad, pad * bool(counts_pads)
        count = (start + size).clamp(max=length + border) - start.clamp(min=-border)
        return (start <= inputs).double() / (1 if counts_pads is None else count.clamp(min=1))

    return _gathered(
        gradient, axis, (inputs + pad - size) // stride + 1, _ratio(size, stride), share
    )


def of_adaptive_average(gradient: Tensor, axis: int, length: Any) -> Tensor:
    outputs, inputs = gradient.shape[axis], torch.arange(length)

    def share(j: Tensor) -> Tensor:
        start, end = j * length // outputs, ((j + 1) * length + outputs - 1) // outputs
        return ((start <= inputs) & (inputs < end)).double() / (end - start).clamp(min=1)

    return _gathered(gradient, axis, inputs * outputs // length, _ratio(outputs, length) + 1, share)
