"""Convolutions, products, normalisations, pooling, resizing and attention."""

import math
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from tvm_ext.dynamo import whole
from tvm_ext.dynamo.operators.registry import converts, working_type
from tvm_ext.dynamo.writer import Unsupported, Value, Writer, is_same, onnx_type, static

Numbers = Sequence[int]


def _per_axis(values: Numbers, rank: int) -> list[int]:
    return list(values) * (rank // len(values))


@converts("convolution")
def _convolution(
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
        "strides": _per_axis(strides, rank),
        "pads": _per_axis(pads, rank) * 2,
        "dilations": _per_axis(dilations, rank),
        "group": groups,
    }
    if is_transposed:
        geometry["output_padding"] = _per_axis(extras, rank)
    return w.op("ConvTranspose" if is_transposed else "Conv", x, weight, bias, **geometry)


converts("mm bmm")(lambda w, x, y: w.op("MatMul", x, y))


@converts("addmm")
def _product_and_sum(w: Writer, bias: Value, x: Value, y: Value, beta: Any, alpha: Any) -> str:
    # With a beta of 0, NaNs in the bias have no effect.
    return w.op("Gemm", x, y, bias if beta else None, alpha=float(alpha), beta=float(beta))


@converts(whole.EINSUM)
def _einsum(w: Writer, equation: str, operands: Sequence[Value]) -> str:
    """PyTorch sums over an ellipsis that the result lacks, so each axis gets a letter."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    spare = "".join(x for x in string.ascii_letters if x not in equation)
    terms = given.split(",")
    counts = [x.rank - len(term.replace("...", "")) for x, term in zip(operands, terms)]
    if not arrow:
        result = "..." + "".join(sorted(x for x in given if x.isalpha() and given.count(x) == 1))
    letters = spare[: max(counts)]
    terms = [term.replace("...", letters[len(letters) - n :]) for term, n in zip(terms, counts)]
    written = f"{','.join(terms)}->{result.replace('...', letters)}"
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


@converts("native_layer_norm")
def _layer_norm(w: Writer, x: Value, shape: Numbers, scale: Any, shift: Any, eps: Any) -> list[str]:
    dtype = working_type(x.dtype)
    inputs = w.number(x, dtype), *_scale_and_shift(w, scale, shift, shape, dtype)
    precision = {"stash_type": onnx_type(dtype), "epsilon": float(eps)}
    return [w.cast(w.op("LayerNormalization", *inputs, axis=-len(shape), **precision), x.dtype)]


@converts("native_group_norm")
def _group_norm(w: Writer, x: Value, scale: Any, shift: Any, *rest: Any) -> list[str]:
    dtype, (*_, groups, epsilon) = working_type(x.dtype), rest
    inputs = w.number(x, dtype), *_scale_and_shift(w, scale, shift, x.shape[1:2], dtype)
    precision = {"stash_type": onnx_type(dtype), "epsilon": float(epsilon)}
    return [w.cast(w.op("GroupNormalization", *inputs, num_groups=groups, **precision), x.dtype)]


def _pool(
    w: Writer, kind: str, rank: int, x: Value, window: Sequence[Numbers], **attributes: Any
) -> str:
    kernel, strides, pads = (_per_axis(values or window[0], rank) for values in window)
    first = w.vector([0])
    has_batch = x.rank == rank + 2
    batched = x if has_batch else w.op("Unsqueeze", x, first)
    pooled = w.op(kind, batched, kernel_shape=kernel, strides=strides, pads=pads * 2, **attributes)
    return pooled if has_batch else w.op("Squeeze", pooled, first)


for _rank in (2, 3):

    @converts(f"max_pool{_rank}d_with_indices")
    def _max_pool(w: Writer, x: Value, *arguments: Any, rank: int = _rank) -> list[str]:
        *window, dilations, ceils = arguments
        dilations = _per_axis(dilations, rank)
        return [_pool(w, "MaxPool", rank, x, window, dilations=dilations, ceil_mode=int(ceils))]

    @converts(f"avg_pool{_rank}d")
    def _average_pool(w: Writer, x: Value, *arguments: Any, rank: int = _rank) -> str:
        *window, ceils, counts_pads, divisor = arguments
        if divisor is not None:
            raise Unsupported("it pools with divisor_override")
        attributes = {"ceil_mode": int(ceils), "count_include_pad": int(counts_pads)}
        return _pool(w, "AveragePool", rank, x, window, **attributes)


@converts(whole.INTERPOLATE)
def _interpolate(w: Writer, x: Value, size: Any, scale: Any, mode: str, corners: Any) -> str:
    if scale:
        target = [w.constant(np.array([1, 1, *scale], np.float32))]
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
    return [w.op("Attention", q, k, v, mask, is_causal=int(is_causal), scale=factor)]
