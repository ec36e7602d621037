"""Operators that PyTorch has no simpler form of, written with those that have converters."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tvm_ext.dynamo.operators.registry import aten, rewrites


def _attended(
    given: Sequence[Tensor], heads: int, layers: Sequence[Tensor], mask: Any, kind: Any
) -> tuple[Tensor, Tensor]:
    """The result and the shares. A mask of the kind 1 is for each image's keys."""
    weights, biases, *last = layers
    q, k, v = (
        functional.linear(*x).unflatten(-1, (heads, -1)).transpose(1, 2)
        for x in zip(given, weights.chunk(3), biases.chunk(3))
    )
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    if mask is not None:
        scores = scores + torch.where(
            (mask[:, None, None] if kind == 1 else mask).bool(), -math.inf, 0.0
        ).to(q.dtype)
    shares = scores.softmax(-1)
    mixed = shares @ v
    if mask is None and q.numel() and k.numel():  # it is one kernel, if nothing reads the shares
        mixed, _ = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v)
    return functional.linear(mixed.transpose(1, 2).flatten(2), *last), shares


@rewrites("_native_multi_head_attention")
def _attention(*arguments: Any) -> Any:
    given, heads, layers = arguments[:3], arguments[4], arguments[5:9]
    options = list(arguments[9:])
    mask, needs_shares, averages, kind = options + [None, True, True, None][len(options) :]
    result, shares = _attended(given, heads, layers, mask, kind)
    return result, (shares.mean(1) if averages else shares) if needs_shares else result.new_empty(0)


@rewrites("_transformer_encoder_layer_fwd")
def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    (uses_gelu, normalises_first, epsilon), (mask, kind, *_) = rest[4:7], (*rest[15:], None, None)
    activation = functional.gelu if uses_gelu else functional.relu
    blocks = (
        lambda y: _attended([y] * 3, heads, rest[:4], mask, kind)[0],
        lambda y: functional.linear(activation(functional.linear(y, *rest[11:13])), *rest[13:15]),
    )
    for block, (scale, shift) in zip(blocks, (rest[7:9], rest[9:11])):
        if normalises_first:
            x = x + block(functional.layer_norm(x, [width], scale, shift, epsilon))
        else:
            x = functional.layer_norm(x + block(x), [width], scale, shift, epsilon)
    return x


@rewrites("diagonal_scatter")
def _diagonal_scatter(
    x: Tensor, source: Tensor, offset: int = 0, first: int = 0, second: int = 1
) -> Tensor:
    if not source.numel():
        return x.clone()
    moved = x.movedim((first, second), (-2, -1))
    rows, columns = torch.arange(moved.shape[-2])[:, None], torch.arange(moved.shape[-1])
    along = (rows[:, 0] + min(offset, 0)).clamp(0, source.shape[-1] - 1)
    written = torch.where(
        columns - rows == offset, source.index_select(-1, along)[..., None].to(x.dtype), moved
    )
    return aten.copy(x, written.movedim((-2, -1), (first, second)))


def _peaks(x: Tensor, windows: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """For each of the last axes, `windows` has every output's positions: [..., outputs, taps]."""
    rank, flat = len(windows), torch.zeros((), dtype=torch.int64)
    for n, (window, size) in enumerate(zip(windows, x.shape[-rank:])):
        shape = [*window.shape[:-2], *[1] * (2 * rank)]
        shape[n - 2 * rank], shape[n - rank] = window.shape[-2:]
        flat = flat * size + window.view(shape)
    places = flat.flatten(-rank).expand(*x.shape[:-rank], *flat.shape[-2 * rank : -rank], -1)
    peaks, taps = x.flatten(-rank).gather(-1, places.flatten(-rank - 1)).view(places.shape).max(-1)
    return peaks, places.gather(-1, taps[..., None]).squeeze(-1)


@rewrites("adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_max_pool(x: Tensor, counts: Sequence[int]) -> tuple[Tensor, Tensor]:
    def window(size: Any, count: int) -> Tensor:
        """A short one repeats its last position."""
        outputs = torch.arange(count)[:, None]
        longest = size // max(count, 1) + 2 * bool(size % max(count, 1))
        ends = ((outputs + 1) * size + count - 1) // max(count, 1)
        return torch.minimum(outputs * size // max(count, 1) + torch.arange(longest), ends - 1)

    return _peaks(x, [*map(window, x.shape[-len(counts) :], counts)])


@rewrites("fractional_max_pool2d fractional_max_pool3d")
def _fractional_max_pool(
    x: Tensor, kernel: Sequence[int], counts: Sequence[int], samples: Tensor
) -> tuple[Tensor, Tensor]:
    rank = len(kernel)
    samples = samples[: x.shape[0]] if x.ndim > rank + 1 else samples[0]
    draws = samples.unbind(-1)[:: -1 if rank == 2 else 1]

    def window(size: Any, taps: int, count: int, draw: Tensor) -> Tensor:
        step, outputs = draw.new_full((), size - taps) / max(count - 1, 1), torch.arange(count)
        starts = ((outputs + draw[..., None]) * step).long() - (draw[..., None] * step).long()
        return torch.where(outputs < count - 1, starts, size - taps)[..., None] + torch.arange(taps)

    return _peaks(x, [*map(window, x.shape[-rank:], kernel, counts, draws)])


@rewrites("_adaptive_avg_pool3d")
def _adaptive_average(x: Tensor, counts: Sequence[int]) -> Tensor:
    planes = aten._adaptive_avg_pool2d(x.flatten(0, -3), counts[1:])
    lines = planes.reshape(math.prod(x.shape[:-3]), x.shape[-3], counts[1] * counts[2])
    return aten._adaptive_avg_pool2d(lines, [counts[0], lines.shape[-1]]).reshape(
        *x.shape[:-3], *counts
    )


@rewrites("bernoulli.p")
def _kept(x: Tensor, share: float, generator: Any = None) -> Any:
    if generator is not None or not 0 <= share <= 1:
        return NotImplemented
    return (torch.rand(x.shape) < share).to(x.dtype)


@rewrites("rrelu_with_noise_functional")
def _random_slopes(
    x: Tensor,
    noise: Tensor,
    low: float = 1 / 8,
    high: float = 1 / 3,
    trains: bool = False,
    generator: Any = None,
) -> Any:
    if generator is not None:
        return NotImplemented
    slopes = torch.where(
        x <= 0, low + (high - low) * (torch.rand_like(x) if trains else torch.full_like(x, 0.5)), 1
    )
    return x * slopes, slopes if trains else noise.clone()


@rewrites("_trilinear")
def _trilinear(*arguments: Any) -> Tensor:
    factors, summed = list(arguments[:3]), arguments[6]
    rank = factors[0].ndim + len(arguments[3])
    letters = "abcdefgh"[:rank]
    terms = [
        "".join(x for n, x in enumerate(letters) if n not in axes)
        for axes in (*arguments[3:6], summed)
    ]
    return torch.einsum(f"{','.join(terms[:3])}->{terms[3]}", factors).contiguous()
