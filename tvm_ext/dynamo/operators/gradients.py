"""The backward operators that PyTorch cannot write with simpler ones."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tvm_ext.dynamo import adjoints, heads
from tvm_ext.dynamo.operators.layers import convolution, per_axis
from tvm_ext.dynamo.operators.registry import converts, rewrites, working_type
from tvm_ext.dynamo.writer import Value, Writer, is_same, static
from tvm_ext.ir.padding import uncropped_size


@converts("convolution_backward")
def _convolution(
    w: Writer, gradient: Value, x: Value, weight: Value, _: Any, *rest: Any
) -> list[str]:
    """The data's gradient is the other of the two convolutions."""
    *lists, is_transposed, _, groups, _ = rest
    kernel = static(weight.shape)[2:]
    strides, pads, dilations = (per_axis(static(values), len(kernel)) for values in lists)
    # The positions that no window reached. If that varies, there is room for all.
    axes = zip(x.shape[2:], gradient.shape[2:], kernel, strides, dilations, pads)
    missed = [size + 2 * pad - uncropped_size(count, *window) for size, count, *window, pad in axes]
    extras = [n if isinstance(n, int) else stride - 1 for n, stride in zip(missed, strides)]
    geometry = strides, pads, dilations, not is_transposed, extras, groups
    of_data = convolution(w, gradient, weight, None, *geometry)
    if is_transposed or not all(map(is_same, missed, extras)):
        ends = w.vector([0] * len(kernel)), w.vector(x.shape[2:]), w.vector(range(2, x.rank))
        of_data = w.op("Slice", of_data, *ends)
    sides = (x, gradient) if is_transposed else (gradient, x)
    given = {"kernel": kernel, "strides": strides, "dilations": dilations, "pads": pads}
    wide, others = w.number(gradient, working_type(x.dtype)), w.vector([0, *range(2, x.rank)])
    return [
        w.reshape(of_data, x.shape),
        w.op("FilterGradient", *sides, group=groups, **given),
        w.cast(w.op("ReduceSum", wide, others, keepdims=0), x.dtype),
    ]


@converts(heads.GRADIENTS)
def _head(w: Writer, *arguments: Any) -> list[str]:
    static(arguments[1].shape)
    return w.ops(3, "HeadGradients", *arguments[:-1], smoothing=repr(float(arguments[-1])))


def _at_indices(gradient: Tensor, x: Tensor, indices: Tensor, rank: int) -> Tensor:
    flat = x.new_zeros(*x.shape[:-rank], math.prod(x.shape[-rank:]))
    return flat.scatter_add(-1, indices.flatten(-rank), gradient.flatten(-rank)).view(x.shape)


for _rank in (2, 3):

    @rewrites(f"max_pool{_rank}d_with_indices_backward fractional_max_pool{_rank}d_backward")
    @rewrites(f"adaptive_max_pool{_rank}d_backward")
    def _max_pool(gradient: Tensor, x: Tensor, *rest: Any, rank: int = _rank) -> Tensor:
        return _at_indices(gradient, x, rest[-1], rank)

    @rewrites(f"avg_pool{_rank}d_backward")
    def _average_pool(gradient: Tensor, x: Tensor, *rest: Any, rank: int = _rank) -> Tensor:
        *lists, _, counts_pads, divisor = rest
        windows = zip(*(per_axis(values or lists[0], rank) for values in lists))
        for axis, window in enumerate(windows, -rank):
            counting = None if divisor else counts_pads
            gradient = adjoints.of_average(gradient, axis, x.shape[axis], window, counting)
        return gradient / divisor if divisor else gradient

    @rewrites(f"_adaptive_avg_pool{_rank}d_backward")
    def _adaptive_average(gradient: Tensor, x: Tensor, rank: int = _rank) -> Tensor:
        for axis in range(-rank, 0):
            gradient = adjoints.of_adaptive_average(gradient, axis, x.shape[axis])
        return gradient


@rewrites("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention(
    gradient: Tensor, *arguments: Any, attn_mask: Any = None, scale: Any = None
) -> Sequence[Tensor]:
    """The shares are computed again, so the forward pass keeps only its inputs."""
    *given, _, _, is_causal = arguments
    dtype, shared = working_type(gradient.dtype), given[1].shape[1]
    slope, q, k, v, mixed = (x.to(dtype).unflatten(1, (shared, -1)) for x in (gradient, *given))
    factor = q.shape[-1] ** -0.5 if scale is None else scale
    scores = (q @ k.mT * factor).flatten(1, 2)
    scores = scores if attn_mask is None else scores + attn_mask
    if is_causal:
        is_later = torch.arange(q.shape[-2])[:, None] < torch.arange(k.shape[-2])
        scores = scores.masked_fill(is_later, -math.inf)
    shares = scores.softmax(-1)
    shares = torch.where(shares.isnan(), 0, shares).unflatten(
        1, (shared, -1)
    )  # all keys are masked
    of_scores = shares * (slope @ v.mT - (slope * mixed).sum(-1, keepdim=True)) * factor
    found = (of_scores @ k).flatten(1, 2), (of_scores.mT @ q).sum(2), (shares.mT @ slope).sum(2)
    # PyTorch's kernel has the positions before the heads in memory.
    return [x.to(gradient.dtype).transpose(1, 2).contiguous().transpose(1, 2) for x in found]


@rewrites("replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward")
def _edges(gradient: Tensor, x: Tensor, pads: Sequence[int]) -> Tensor:
    for n, before in enumerate(pads[::2], 1):
        sources = (torch.arange(gradient.shape[-n]) - before).clamp(0, x.shape[-n] - 1)
        rows = gradient.movedim(-n, 0)
        gradient = (
            rows.new_zeros(x.shape[-n], *rows.shape[1:])
            .index_put((sources,), rows, True)
            .movedim(0, -n)
        )
    return gradient.contiguous()


@rewrites("_weight_norm_interface_backward")
def _weight_norm(gradient: Tensor, v: Tensor, g: Tensor, norms: Tensor, axis: int) -> Any:
    along = (
        (gradient * v).to(norms.dtype).sum([n for n in range(v.ndim) if n != axis % v.ndim], True)
        if v.ndim > 1
        else gradient * v
    )
    return (g / norms * (gradient - v * along / norms**2)).to(v.dtype), (along / norms).to(g.dtype)
