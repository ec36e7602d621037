"""ONNX Runtime's own attention operators, in the form that becomes one kernel."""

import math
from collections.abc import Sequence

import numpy as np
from tvm import tirx
from tvm.relax import op

from tvm_ext.errors import Error
from tvm_ext.frontend.onnx import broadcasting, caches, quantising
from tvm_ext.frontend.onnx.convert_as import convert_as
from tvm_ext.frontend.onnx.node import Node, common_dtype, static
from tvm_ext.frontend.onnx.registry import MICROSOFT, operator
from tvm_ext.ir import rounding
from tvm_ext.ir.signature import FLOATS, dtype_called
from tvm_ext.ir.tensors import (
    Dim,
    Expr,
    constant,
    describe,
    dims_of,
    dtype_of,
    reshape,
    same_dim,
    value_of,
)
from tvm_ext.problems import accumulator_dtype

_ROLES = ("queries", "keys", "values")
_MASKED = -10_000.0
_LIMITS = "A cache of keys and values and rotary embeddings are refused."


@operator("Attention", domain=MICROSOFT, outputs=1, limits=_LIMITS)
def attention(node: Node) -> Expr:
    _refuse_unsupported(node, [4, 6])
    data, weights = _with_rank(node, 0, 3, "data"), _with_rank(node, 1, 2, "weights")
    narrow = common_dtype([data, weights, node.optional(2), node.optional(5)], FLOATS)
    widths, wide = _widths(node, weights), accumulator_dtype(narrow)
    data = node.cast(data, wide)
    parts = [
        convert_as(node, "MatMul", [data, part])
        for part in _columns(node, node.cast(weights, wide), widths)
    ]
    return _attend(
        node, _rounded(node, _biased(node, parts, 2), narrow), 3, node.optional(5), narrow
    )


@operator("QAttention", domain=MICROSOFT, outputs=1, limits=_LIMITS)
def quantised_attention(node: Node) -> Expr:
    _refuse_unsupported(node, [8])
    widths = _widths(node, _with_rank(node, 1, 2, "weights"))
    _with_rank(node, 0, 3, "data")
    data, weights = quantising.read_left(node, 0, 3, 6), quantising.read_right(node, 1, 4, 7)
    parts = _columns(node, quantising.real_matmul(node, data, weights), widths)
    return _attend(node, _biased(node, parts, 2), 5, None, dtype_of(data.scale))


@operator(
    "MultiHeadAttention",
    domain=MICROSOFT,
    outputs=3,
    limits="Packed inputs, a shared buffer for the cache, and the output qk are refused.",
)
def multi_head_attention(node: Node) -> list[Expr]:
    """Keys and values with 4 axes come from an earlier step, and have their bias already."""
    for name in (
        x
        for n, x in ((8, "past_sequence_length"), (9, "cache_indirection"))
        if node.given(n) is not None
    ):
        raise Error(f"{name} is not supported")
    rank = 4 if node.required(1, "keys").ty.ndim == 4 else 3
    parts = [_with_rank(node, n, rank if n else 3, role) for n, role in enumerate(_ROLES)]
    pasts = [node.optional(n) for n in (6, 7)]
    narrow = common_dtype([*parts, node.optional(3), node.optional(5), *pasts], FLOATS)
    if (pasts[0] is None) != (pasts[1] is None) or (rank == 4 and pasts[0] is not None):
        raise Error("past_key and past_value come together, and only with keys of 3 axes")
    wide = accumulator_dtype(narrow)
    parts = [node.cast(part, wide) for part in parts]
    if node.given(3) is not None:
        parts = _rounded(node, _biased(node, parts, 3), narrow)
    present = list[Expr]()
    if rank == 3 and (pasts[0] is not None or node.wants(1) or node.wants(2)):
        for n, past in enumerate(pasts, 1):
            new = node.cast(op.permute_dims(_by_head(node, parts[n]), [0, 2, 1, 3]), narrow)
            present.append(new if past is None else caches.extended(node, n, past, new))
        parts[1:] = [node.cast(x, wide) for x in present]
    return [_attend(node, parts, 4, node.optional(5), narrow), *present]


def _by_head(node: Node, part: Expr) -> Expr:
    """From [batch, length, heads * size]."""
    heads, (hidden,) = node.integer("num_heads", 0), static(dims_of(part)[-1:], "hidden sizes")
    if heads < 1 or hidden % heads:
        raise Error(f"num_heads must divide the hidden size {hidden}, and is {heads}")
    return node.emit(reshape(part, [*dims_of(part)[:2], heads, hidden // heads]))


def _rounded(node: Node, parts: Sequence[Expr], narrow: str) -> list[Expr]:
    return [rounding.may_round(node.builder, part, narrow) for part in parts]


def _refuse_unsupported(node: Node, cache: Sequence[int]) -> None:
    if any(node.given(position) is not None for position in cache):
        raise Error("a cache of keys and values is not supported")
    if node.integer("do_rotary", 0):
        raise Error("its attribute do_rotary is not supported")


def _with_rank(node: Node, position: int, rank: int, role: str) -> Expr:
    tensor = node.required(position, role)
    if tensor.ty.ndim != rank:
        raise Error(f"the {role} must have {rank} axes, not the shape {describe(dims_of(tensor))}")
    return tensor


def _widths(node: Node, weights: Expr) -> list[int]:
    """Of the queries, the keys and the values."""
    (total,) = static(dims_of(weights)[1:], "width of the weights")
    widths = node.integers("qkv_hidden_sizes", 3, total // 3, least=1)
    if sum(widths) != total:
        raise Error(f"the weights' {total} columns cannot be split into {widths}")
    return widths


def _columns(node: Node, tensor: Expr, widths: Sequence[int]) -> list[Expr]:
    bounds = [(sum(widths[:n]), sum(widths[: n + 1])) for n in range(len(widths))]
    if (value := value_of(tensor)) is not None:
        return [constant(value[..., first:end].copy()) for first, end in bounds]
    last = tensor.ty.ndim - 1
    return [node.emit(op.strided_slice(tensor, [last], [first], [end])) for first, end in bounds]


def _biased(node: Node, parts: Sequence[Expr], position: int) -> list[Expr]:
    if (bias := node.optional(position)) is None:
        return list(parts)
    sizes = [math.prod(dims_of(x)[1::2]) if x.ty.ndim == 4 else dims_of(x)[-1] for x in parts]
    widths = static(sizes, "hidden sizes")
    bias = node.cast(node.conform(bias, [sum(widths)], "bias"), dtype_of(parts[0]))
    pairs = zip(parts, _columns(node, bias, widths))
    return [x if x.ty.ndim == 4 else node.emit(op.add(x, y)) for x, y in pairs]


def _attend(
    node: Node, parts: Sequence[Expr], mask_position: int, bias: Expr | None, narrow: str
) -> Expr:
    """`parts` are the queries, keys and values, each [batch, length, heads * size].
    Keys and values may also be [batch, heads, length, size].

    The result has the type `narrow`, and so has each term of the scores that is exact in it.
    """
    dtype, term = dtype_of(parts[0]), "bhk" if parts[1].ty.ndim == 4 else "bkh"
    q, k, v = (x if x.ty.ndim == 4 else _by_head(node, x) for x in parts)
    (batch, queries, heads, depth), keys = dims_of(q), dims_of(k)[term.index("k")]
    outer = [{"b": batch, "h": heads, "k": keys}[label] for label in term]
    k, v = (
        node.conform(k, [*outer, depth], "keys"),
        node.conform(v, [*outer, dims_of(v)[-1]], "values"),
    )
    scale = node.real("scale", 0) or 1 / math.sqrt(max(depth, 1))
    scores = op.multiply(op.einsum([q, k], f"bqhd,{term}d->bhqk"), constant(scale, dtype))
    if bias is not None:
        bias = broadcasting.to_shape(node, bias, [batch, heads, queries, keys], "attention bias")
        scores = op.add(scores, node.cast(bias, dtype))
    if (mask := node.optional(mask_position)) is not None:
        penalty = node.real("mask_filter_value", _MASKED)
        own = narrow if _is_exact(penalty, narrow) else dtype
        penalties = _penalties(node, mask, [batch, queries, keys], tirx.const(penalty, own))
        scores = op.add(scores, node.cast(penalties, dtype))
    if node.integer("unidirectional", 0):
        is_cached = node.op_type == "MultiHeadAttention" and node.given(6) is not None
        past = dims_of(node.required(6, "past keys"))[2] if is_cached else 0
        zero, hidden = (tirx.const(x, narrow) for x in (0, -math.inf))

        def causal(at: Sequence[Expr], count: list[Expr]) -> Expr:
            """A lone query is a decoder's newest, and sees every key."""
            return tirx.Select(tirx.all(at[1] > at[0] + count[1], count[0] > 1), hidden, zero)

        later = node.compute([queries, keys], causal, [queries, past])
        scores = op.add(scores, node.cast(later, dtype))
    mixed = node.cast(op.einsum([op.nn.softmax(scores), v], f"bhqk,{term}e->bqhe"), narrow)
    return reshape(mixed, [batch, queries, heads * dims_of(v)[-1]])


def _is_exact(number: float, dtype: str) -> bool:
    with np.errstate(over="ignore"):
        return float(np.array(number).astype(dtype_called(dtype))) == number


def _penalties(node: Node, mask: Expr, sizes: Sequence[Dim], penalty: Expr) -> Expr:
    """The mask holds flags, or each sequence's end, or the ends and then the starts."""
    common_dtype([mask], ("int32", "int64", "bool"))
    (batch, queries, keys), rank = sizes, mask.ty.ndim
    if rank not in (1, 2, 3):
        raise Error(f"the mask must have 1 to 3 axes, not the shape {describe(dims_of(mask))}")
    has_starts = rank == 1 and same_dim(dims_of(mask)[0], 2 * batch)
    if rank == 1:
        mask = node.conform(mask, [2 * batch if has_starts else batch], "mask")
    else:
        mask = broadcasting.to_shape(node, mask, [batch, keys] if rank == 2 else sizes, "mask")
    zero = tirx.const(0, str(penalty.ty))

    def element(index: Sequence[Expr], x: Expr) -> Expr:
        sequence, _, query, key = index
        if rank == 1:
            start = x[x.shape[0] // 2 + sequence].astype("int64") if has_starts else 0
            is_seen = tirx.all(key >= start, key < x[sequence].astype("int64"))
        else:
            place = (sequence, key) if rank == 2 else (sequence, query, key)
            is_seen = (
                x[tuple(tirx.min(at, n - 1) for at, n in zip(place, x.shape))].astype("int64") > 0
            )
        return tirx.Select(is_seen, zero, penalty)

    return node.compute([batch, 1, queries if rank == 3 else 1, keys], element, mask)
