"""Resolves every way of describing a convolution's borders to signed pads, one axis at a time."""

from typing import Any

Extent = Any  # an int, or an expression that supports + - * //


def span(kernel: int, dilation: int) -> int:
    """The distance that a dilated kernel covers."""
    return (kernel - 1) * dilation + 1


def uncropped_size(size: Extent, kernel: int, stride: int, dilation: int) -> Extent:
    """The length of a transposed convolution before any padding is applied."""
    return (size - 1) * stride + span(kernel, dilation)


def crop(excess: int, extra_at_end: bool) -> tuple[int, int]:
    """Pads that remove `excess` elements. A shortfall is all made up at the end."""
    begin = max(0, excess // 2 if extra_at_end else excess - excess // 2)
    return begin, excess - begin


def same_pads(
    remainder: int, kernel: int, stride: int, dilation: int, upper: bool
) -> tuple[int, int]:
    """Pads that give an ordinary convolution ceil(size / stride) outputs, from `size % stride`."""
    return crop(max(0, span(kernel, dilation) - (remainder or stride)), upper)
