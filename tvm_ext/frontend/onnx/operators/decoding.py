"""ONNX Runtime's operators for language models: rotary embeddings, and attention by groups."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tvm import tirx
from tvm.relax import op

from tvm_ext.errors import Error
from tvm_ext.frontend.onnx import broadcasting, caches
from tvm_ext.frontend.onnx.convert_as import convert_as
from tvm_ext.frontend.onnx.node import Node, common_dtype, static
from tvm_ext.frontend.onnx.operators.slicing import part
from tvm_ext.frontend.onnx.registry import MICROSOFT, operator
from tvm_ext.ir import computed
from tvm_ext.ir.signature import FLOATS
from tvm_ext.ir.tensors import Dim, Expr, constant, describe, dims_of, dtype_of, is_number, reshape
from tvm_ext.problems import accumulator_dtype

_BY_HEAD = [0, 2, 1, 3]
_REFUSED_INPUTS = {12: "k_scale", 13: "v_scale", 16: "query_seqlens"}
_REFUSED_ATTRIBUTES = ("kv_cache_bit_width", "qk_output", "sliding_window_cache")


def _angles(node: Node, positions: Expr, first: int) -> list[Expr]:
    """The rows of the tables of cosines and of sines, which are the inputs from `first` on."""
    tables = [node.required(first + n, role) for n, role in enumerate(("cosines", "sines"))]
    if tables[0].ty.ndim != 2:
        raise Error(f"the cosines must have 2 axes, not the shape {describe(dims_of(tables[0]))}")
    tables[1] = node.conform(tables[1], dims_of(tables[0]), "sines")

    def element(index: Sequence[Expr], x: Expr, rows: list[Expr]) -> Expr:
        """A Gather would count a negative one from the end."""
        return tirx.Select(x[index] < 0, x[index] - rows[0], x[index])

    key = (positions, *tables)
    if key not in node.around.shared:
        strict = node.compute(
            dims_of(positions), element, node.cast(positions, "int64"), dims_of(tables[0])[:1]
        )
        node.around.shared[key] = [convert_as(node, "Gather", [x, strict]) for x in tables]
    return list(node.around.shared[key])


def _rotated(node: Node, data: Expr, angles: Sequence[Expr], half: int, interleaved: bool) -> Expr:
    """The first 2 * `half` elements of each head of [batch, length, heads, size]."""
    *outer, size = dims_of(data)
    if (
        not 0 < 2 * half <= size
        or half > static(dims_of(angles[0])[-1:], "width of the cosines")[0]
    ):
        raise Error(f"{dims_of(angles[0])[-1]} cosines do not fit heads of the size {size}")
    wide = accumulator_dtype(dtype_of(data))

    def element(index: Sequence[Expr], x: Expr, cos: Expr, sin: Expr) -> Expr:
        batch, position, head, *pair = index
        side, at = pair[::-1] if interleaved else pair
        own, other = (
            x[batch, position, head, 2 * at + n if interleaved else n * half + at].astype(wide)
            for n in (side, 1 - side)
        )
        c, s = (y[tirx.min(batch, y.shape[0] - 1), position, at].astype(wide) for y in (cos, sin))
        return (own * c + other * (2 * side - 1).astype(wide) * s).astype(x.dtype)

    turned = node.compute(
        [*outer, *([half, 2] if interleaved else [2, half])], element, data, *angles
    )
    turned = node.emit(reshape(turned, [*outer, 2 * half]))
    if 2 * half == size:
        return turned
    return node.emit(op.concat([turned, part(node, data, 3, 2 * half, size - 2 * half)], 3))


@operator("RotaryEmbedding", domain=MICROSOFT, limits="is_packed_batching is refused.")
def rotary_embedding(node: Node) -> Expr:
    data, positions = node.required(0, "data"), node.required(1, "positions")
    common_dtype([data, node.optional(2), node.optional(3)], FLOATS)
    common_dtype([positions], ("int64",))
    if node.integer("is_packed_batching", 0) or data.ty.ndim not in (3, 4):
        raise Error("the data must have 3 or 4 axes, and is_packed_batching is not supported")
    (width,) = static(dims_of(node.required(2, "cosines"))[-1:], "width of the cosines")
    dims = dims_of(data)
    (last,) = static(dims[-1:], "size of the heads")
    turned = node.integer("rotary_embedding_dim", 0)
    if data.ty.ndim == 4:
        data = node.emit(op.permute_dims(data, _BY_HEAD))
    else:
        heads = node.integer("num_heads", 0) if turned else last // max(2 * width, 1)
        if heads < 1 or last % heads:
            raise Error(f"the hidden size {last} cannot be cut into {heads} heads")
        data = node.emit(reshape(data, [*dims[:2], heads, last // heads]))
    batch, length, _, size = dims_of(data)
    if positions.ty.ndim < 2:
        first = node.scalar(1, "first position")
        positions = node.compute([1, length], lambda at, x: x[()] + at[1], first)
    else:
        positions = node.conform(positions, [batch, length], "positions")
    result = _rotated(
        node,
        data,
        _angles(node, positions, 2),
        (turned or size) // 2,
        node.integer("interleaved", 0),
    )
    return op.permute_dims(result, _BY_HEAD) if len(dims) == 4 else reshape(result, dims)


class _Lengths(NamedTuple):
    """`starts` has the position of each sequence's first new token, and `lasts` of its last."""

    starts: Expr
    lasts: Expr
    total: Dim
    positions: Expr


def _lengths(node: Node, batch: Dim, count: Dim) -> _Lengths:
    """All layers share them. A prompt starts at 0, and may be padded on the right."""
    key = (*node.proto.input[5:7], "lengths", str(count))
    if key not in node.around.shared:
        given = node.required(5, "lengths")
        common_dtype([given], ("int32",))
        lasts = node.conform(
            node.emit(reshape(given, [math.prod(dims_of(given))])), [batch], "lengths"
        )
        total = node.as_size(node.size(6, "total length"))
        node.require(count - total, "the total length is less than that of the queries, by ")

        def start(index: Sequence[Expr], x: Expr, sizes: list[Expr]) -> Expr:
            last, (new, whole) = x[index].astype("int64"), sizes
            first = tirx.Select(tirx.EQ(new, whole), new * 0, last + 1 - new)
            return tirx.Select(
                tirx.all(first >= 0, last >= 0, last < whole), first, whole + tirx.max(last, 0)
            )

        # The Gather refuses a length that does not fit.
        every = node.compute([total], lambda at: at[0].astype("int64"))
        starts = convert_as(
            node, "Gather", [every, node.compute([batch], start, lasts, [count, total])]
        )

        def position(index: Sequence[Expr], firsts: Expr, x: Expr) -> Expr:
            own = firsts[index[0]] + index[1]
            return tirx.Select(own <= x[index[0]].astype("int64"), own, own * 0 + 1)

        positions = node.compute([batch, count], position, starts, lasts)
        node.around.shared[key] = starts, lasts, total, positions
    return _Lengths(*node.around.shared[key])


def _present(node: Node, number: int, new: Expr, lengths: _Lengths) -> Expr:
    """The keys or the values: the past, the new ones from each sequence's start, and zeros."""
    (batch, heads, _, size), past = dims_of(new), node.optional(2 + number)
    if past is None:
        past = node.emit(op.zeros([batch, heads, 0, size], dtype_of(new)))
    if past.ty.ndim != 4:
        raise Error(f"the cache must have 4 axes, not the shape {describe(dims_of(past))}")
    past = node.conform(past, [batch, heads, dims_of(past)[2], size], "cache")
    length = node.as_size(computed.larger(lengths.total, dims_of(past)[2]))
    if (result := caches.stored(node, number, new, length, lengths.starts)) is not None:
        return result

    def element(index: Sequence[Expr], old: Expr, fresh: Expr, starts: Expr) -> Expr:
        b, h, at, n = index
        zero, later = tirx.const(0, fresh.dtype), at - starts[b]
        before = (
            zero
            if is_number(dims_of(past)[2], 0)
            else tirx.if_then_else(at < old.shape[2], old[index], zero)
        )
        return tirx.if_then_else(
            later < 0,
            before,
            tirx.if_then_else(later < fresh.shape[2], fresh[b, h, later, n], zero),
        )

    return node.compute([batch, heads, length, size], element, past, new, lengths.starts)


def _visible(node: Node, lengths: _Lengths, sizes: Sequence[Dim], dtype: str) -> Expr:
    """As a term of the scores, for [batch, queries, keys]."""
    window, is_causal = node.integer("local_window_size", -1), node.integer("causal", 1)
    if window == 0 or window < -1 or (window > 0 and not is_causal):
        raise Error("local_window_size must be -1, or positive in a causal attention")

    def term(index: Sequence[Expr], starts: Expr, lasts: Expr) -> Expr:
        b, _, _, query, key = index
        own, last = starts[b] + query, lasts[b].astype("int64")
        seen = [key <= (own if is_causal else last), *[key > own - window] * (window > 0)]
        return tirx.Select(tirx.all(*seen), *(tirx.const(x, dtype) for x in (0, -math.inf)))

    key = (lengths.starts, window, is_causal, dtype, str(sizes))
    if key not in node.around.shared:
        node.around.shared[key] = node.compute(
            [sizes[0], 1, 1, *sizes[1:]], term, lengths.starts, lengths.lasts
        )
    return node.around.shared[key]


def _factors(node: Node, heads: int, shared: int) -> list[Expr]:
    """The queries, keys and values, each as [batch, length, heads, size]."""
    parts = [node.optional(n) for n in range(3)]
    queries = node.required(0, "queries")
    if any(x is not None and x.ty.ndim != 3 for x in parts) or (parts[1] is None) != (
        parts[2] is None
    ):
        raise Error(
            "the queries, keys and values must have 3 axes, and come all apart or all packed"
        )
    *outer, hidden = dims_of(queries)
    counts, (hidden,) = [heads, shared, shared], static([hidden], "hidden size")
    size, rest = divmod(hidden, sum(counts) if parts[1] is None else heads)
    if rest or not size:
        raise Error(f"the hidden size {hidden} does not fit {heads} heads, and {shared} of keys")
    if parts[1] is None:
        parts = [part(node, queries, 2, sum(counts[:n]) * size, counts[n] * size) for n in range(3)]
    given = zip(parts, counts, ("queries", "keys", "values"))
    return [
        node.emit(reshape(node.conform(x, [*outer, n * size], role), [*outer, n, size]))
        for x, n, role in given
    ]


@operator(
    "GroupQueryAttention",
    domain=MICROSOFT,
    outputs=3,
    limits="A quantised or sliding cache, query_seqlens and qk_output are refused.",
)
def group_query_attention(node: Node) -> list[Expr]:
    """Labels: batch, head of the keys, query head within its group, query, key, depth."""
    refused = [name for n, name in _REFUSED_INPUTS.items() if node.given(n) is not None]
    for name in (*refused, *(x for x in _REFUSED_ATTRIBUTES if node.integer(x, 0))):
        raise Error(f"{name} is not supported")
    heads, shared = (node.integer(name, 0) for name in ("num_heads", "kv_num_heads"))
    if min(heads, shared) < 1 or heads % shared:
        raise Error(f"{heads} heads of queries cannot share {shared} of keys")
    narrow = common_dtype([node.optional(n) for n in (0, 1, 2, 3, 4, 7, 8, 10, 11, 14, 15)], FLOATS)
    *turned, values = _factors(node, heads, shared)
    (batch, count, _, size), dtype = dims_of(values), accumulator_dtype(narrow)
    lengths = _lengths(node, batch, count)
    for n, name in enumerate(("q_norm_epsilon", "k_norm_epsilon")):
        if (gains := node.optional(14 + n)) is not None:
            epsilon = node.real(name, node.real("qk_norm_epsilon", 1e-6))
            turned[n] = convert_as(
                node, "RMSNormalization", [turned[n], gains], {"epsilon": epsilon}
            )
    if node.integer("do_rotary", 0):
        angles = _angles(node, _positions(node, lengths, batch, count), 7)
        form = (
            static(dims_of(angles[0])[-1:], "width of the cosines")[0],
            node.integer("rotary_interleaved", 0),
        )
        turned = [_rotated(node, x, angles, *form) for x in turned]
    present = [
        _present(node, n, node.emit(op.permute_dims(x, _BY_HEAD)), lengths)
        for n, x in enumerate((turned[1], values), 1)
    ]
    total, groups = dims_of(present[0])[2], [shared, heads // shared]
    k, v = (node.cast(node.conform(x, dims_of(present[0]), "cache"), dtype) for x in present)
    q = reshape(node.cast(turned[0], dtype), [batch, count, *groups, size])
    scale = constant(node.real("scale", 0) or 1 / math.sqrt(size), dtype)
    scores = op.multiply(op.einsum([q, k], "bqhgd,bhkd->bhgqk"), scale)
    if (cap := node.real("softcap", 0)) > 0:
        scores = op.multiply(op.tanh(op.divide(scores, constant(cap, dtype))), constant(cap, dtype))
    if (bias := node.optional(10)) is not None:
        bias = node.cast(
            broadcasting.to_shape(node, bias, [batch, heads, count, total], "attention bias"), dtype
        )
        first, own, *rest = [1, 1, 1, 1, *dims_of(bias)][-4:]
        scores = op.add(
            scores, reshape(bias, [first, *([1, 1] if is_number(own, 1) else groups), *rest])
        )
    scores = node.emit(op.add(scores, _visible(node, lengths, [batch, count, total], dtype)))
    mixed = node.cast(op.einsum([_shares(node, scores), v], "bhgqk,bhkd->bqhgd"), narrow)
    return [reshape(mixed, [batch, count, heads * size]), *present]


def _positions(node: Node, lengths: _Lengths, batch: Dim, count: Dim) -> Expr:
    given = node.optional(9)
    return lengths.positions if given is None else node.conform(given, [batch, count], "positions")


def _shares(node: Node, scores: Expr) -> Expr:
    """A sink is one more score for each head, whose share goes to no value."""
    sinks, (*outer, keys) = node.optional(11), dims_of(scores)
    if sinks is None and not node.integer("smooth_softmax", 0):
        return op.nn.softmax(scores)
    sink = constant(0, dtype_of(scores))
    if sinks is not None:
        sinks = node.conform(sinks, [outer[1] * outer[2]], "sinks")
        sink = reshape(node.cast(sinks, dtype_of(scores)), [*outer[1:3], 1, 1])
    wider = op.concat([scores, op.broadcast_to(sink, [*outer, 1])], -1)
    return part(node, node.emit(op.nn.softmax(wider)), 4, 0, keys)
