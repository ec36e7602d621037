"""Convolutions, products, normalisations, pooling, resizing and attention."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tvm_ext.dynamo import opaque_operators as opaque
from tvm_ext.dynamo.operators.registry import converts, working_type
from tvm_ext.dynamo.writer import Unsupported, Value, Writer, is_same, static

Numbers = Sequence[int]


def per_axis(values: Numbers, rank: int) -> list[int]:
    return list(values) * (rank // len(values))


@converts("convolution")
def convolution(
    w: Writer,
    x: Value,
    weight: Value,
    bias: Value | None,
    strides: Numbers,
    pads: Numbers,
    dilations: Numbers,
    is_transposed: bool,
    extras: Numbers,
    groups: int,
) -> str:
    rank = len(static(weight.shape)) - 2
    geometry = {
        "strides": per_axis(strides, rank),
        "pads": per_axis(pads, rank) * 2,
        "dilations": per_axis(dilations, rank),
        "group": groups,
    }
    if is_transposed:
        geometry["output_padding"] = per_axis(extras, rank)
    return w.op("ConvTranspose" if is_transposed else "Conv", x, weight, bias, **geometry)


converts("mm bmm")(lambda w, x, y: w.op("MatMul", x, y))


@converts("addmm")
def _product_and_sum(w: Writer, bias: Value, x: Value, y: Value, beta: Any, alpha: Any) -> str:
    if (dtype := w.result.dtype) == torch.float64 and {alpha, beta} != {1}:  # Gemm would round them
        product = w.op("Mul", w.op("MatMul", x, y), w.number(alpha, dtype))
        return w.op("Add", product, w.op("Mul", bias, w.number(beta, dtype))) if beta else product
    # With a beta of 0, NaNs in the bias have no effect.
    return w.op("Gemm", x, y, bias if beta else None, alpha=float(alpha), beta=float(beta))


@converts(opaque.EINSUM)
def _einsum(w: Writer, equation: str, operands: Sequence[Value]) -> str:
    terms, result = opaque.spelt_out(equation, [x.rank for x in operands])
    written = f"{','.join(terms)}->{result}"
    return w.op("Einsum", *(w.number(x, w.result.dtype) for x in operands), equation=written)


def _scale_and_shift(
    w: Writer, scale: Value | None, shift: Value | None, shape: Sequence[Any], dtype: Any
) -> list[str]:
    return [
        w.expand(w.number(default, dtype), shape) if x is None else w.number(x, dtype)
        for x, default in ((scale, 1), (shift, 0))
    ]


@converts("_native_batch_norm_legit_no_training")
def _batch_norm(
    w: Writer, x: Value, scale: Any, shift: Any, mean: Value, variance: Value, _: Any, epsilon: Any
) -> list[str]:
    """As one factor and one offset for each channel, which a convolution's kernel can apply."""
    dtype = working_type(x.dtype)
    scale, shift = _scale_and_shift(w, scale, shift, mean.shape, dtype)
    spread = w.op("Sqrt", w.op("Add", w.number(variance, dtype), w.number(epsilon, dtype)))
    factor = w.op("Div", scale, spread)
    offset = w.op("Sub", shift, w.op("Mul", w.number(mean, dtype), factor))
    along = [*mean.shape, *[1] * (x.rank - 2)]
    scaled = w.op("Mul", w.number(x, dtype), w.reshape(factor, along))
    return [w.cast(w.op("Add", scaled, w.reshape(offset, along)), x.dtype)]


def _statistics(w: Writer, rows: str, epsilon: Any) -> tuple[str, list[str]]:
    """Each row with a mean of 0 and a variance of 1. Also its mean, and 1 over its deviation."""
    last, dtype = w.vector([-1]), working_type(w.result[0].dtype)
    centred = w.op("Sub", rows, mean := w.op("ReduceMean", rows, last))
    variance = w.op("ReduceMean", w.op("Mul", centred, centred), last)
    factor = w.op("Reciprocal", w.op("Sqrt", w.op("Add", variance, w.number(epsilon, dtype))))
    pairs = zip((mean, factor), w.result[1:])
    return w.op("Mul", centred, factor), [w.cast(w.reshape(x, y.shape), y.dtype) for x, y in pairs]


@converts("native_layer_norm")
def _layer_norm(w: Writer, x: Value, shape: Numbers, scale: Any, shift: Any, eps: Any) -> list[str]:
    dtype, axis = working_type(x.dtype), -len(shape)
    data, (scale, shift) = w.number(x, dtype), _scale_and_shift(w, scale, shift, shape, dtype)
    normal, statistics = _statistics(w, w.reshape(data, [*x.shape[:axis], math.prod(shape)]), eps)
    if dtype == torch.float64:  # ONNX's operator would round the epsilon
        result = w.op("Add", w.op("Mul", w.reshape(normal, x.shape), scale), shift)
    else:
        result = w.op("LayerNormalization", data, scale, shift, axis=axis, epsilon=float(eps))
    return [w.cast(result, x.dtype), *statistics]


@converts("native_group_norm")
def _group_norm(w: Writer, x: Value, scale: Any, shift: Any, *rest: Any) -> list[str]:
    dtype, (batch, channels, size, groups, eps) = working_type(x.dtype), rest
    data, vectors = w.number(x, dtype), _scale_and_shift(w, scale, shift, x.shape[1:2], dtype)
    normal, statistics = _statistics(
        w, w.reshape(data, [batch, groups, channels // groups * size]), eps
    )
    if dtype == torch.float64:
        scale, shift = (w.reshape(vector, [channels, *[1] * (x.rank - 2)]) for vector in vectors)
        result = w.op("Add", w.op("Mul", w.reshape(normal, x.shape), scale), shift)
    else:
        result = w.op("GroupNormalization", data, *vectors, num_groups=groups, epsilon=float(eps))
    return [w.cast(result, x.dtype), *statistics]


def _pool(
    w: Writer, kind: str, rank: int, x: Value, window: Sequence[Numbers], **attributes: Any
) -> list[str]:
    kernel, strides, pads = (per_axis(values or window[0], rank) for values in window)
    first = w.vector([0])
    has_batch = x.rank == rank + 2
    batched = x if has_batch else w.op("Unsqueeze", x, first)
    geometry = {"kernel_shape": kernel, "strides": strides, "pads": pads * 2, **attributes}
    pooled = w.ops(1 + (kind == "MaxPool"), kind, batched, **geometry)
    return pooled if has_batch else [w.op("Squeeze", name, first) for name in pooled]


def _divided_sums(w: Writer, x: Value, window: Sequence[Numbers], divisor: int) -> str:
    """With zeros under every window that `ceil_mode` may add."""
    kernel, strides, pads = window
    rank, dtype = len(kernel), working_type(x.dtype)
    axes, ends = w.vector(range(-rank, 0)), [pad + stride for pad, stride in zip(pads, strides)]
    padded = x._replace(name=w.op("Pad", w.number(x, dtype), w.vector([*pads, *ends]), None, axes))
    (means,) = _pool(w, "AveragePool", rank, padded, [kernel, strides, [0]])
    means = w.op("Slice", means, w.vector([0] * rank), w.vector(w.result.shape[-rank:]), axes)
    return w.cast(w.op("Mul", means, w.number(math.prod(kernel) / divisor, dtype)), x.dtype)


for _rank in (2, 3):

    @converts(f"max_pool{_rank}d_with_indices")
    def _max_pool(w: Writer, x: Value, *arguments: Any, rank: int = _rank) -> list[str]:
        *window, dilations, ceils = arguments
        dilations = per_axis(dilations, rank)
        peaks, places = _pool(
            w, "MaxPool", rank, x, window, dilations=dilations, ceil_mode=int(ceils)
        )
        # ONNX counts from the start of the tensor, and PyTorch from that of the channel.
        return [peaks, w.op("Mod", places, w.number(math.prod(x.shape[-rank:])))]

    @converts(f"avg_pool{_rank}d")
    def _average_pool(w: Writer, x: Value, *arguments: Any, rank: int = _rank) -> str:
        *window, ceils, counts_pads, divisor = arguments
        if divisor is not None:
            return _divided_sums(
                w, x, [per_axis(values or window[0], rank) for values in window], divisor
            )
        attributes = {"ceil_mode": int(ceils), "count_include_pad": int(counts_pads)}
        return _pool(w, "AveragePool", rank, x, window, **attributes)[0]


@converts(opaque.INTERPOLATE)
def _interpolate(w: Writer, x: Value, size: Any, scale: Any, mode: str, corners: Any) -> str:
    if scale:
        target = [w.add_constant(np.array([1, 1, *scale], np.float32))]
    else:
        target = ["", w.vector(w.result.shape)]
    if mode == "nearest":
        way = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    else:
        positions = "align_corners" if corners else "half_pixel"
        way = {"coordinate_transformation_mode": positions, "mode": "linear"}
    return w.op("Resize", x, None, *target, **way)


@converts("grid_sampler_2d")
def _grid_sample(w: Writer, x: Value, grid: Value, mode: int, border: int, corners: bool) -> str:
    way = {
        "mode": ("linear", "nearest", "cubic")[mode],
        "padding_mode": ("zeros", "border", "reflection")[border],
    }
    return w.op("GridSample", x, grid, align_corners=int(corners), **way)


@converts("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    w: Writer, q: Value, k: Value, v: Value, _: float, is_causal: bool, mask: Any, scale: Any
) -> list[str]:
    _, _, depth, _ = static([q.shape[1], k.shape[1], q.shape[-1], v.shape[-1]])
    factor = 1 / math.sqrt(depth) if scale is None else float(scale)
    if factor <= 0:
        raise Unsupported("it attends with a scale that is not positive")
    if mask is not None and not is_same(mask.shape[-1], k.shape[-2]):
        mask = w.expand(mask, [k.shape[-2]])  # ONNX would pad a short mask
    queries: Value | str = q
    if q.dtype == torch.float64:  # ONNX's operator would round the scale
        queries, factor = w.op("Mul", q, w.number(factor, q.dtype)), 1.0
    return [w.op("Attention", queries, k, v, mask, is_causal=int(is_causal), scale=factor)]
