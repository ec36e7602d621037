"""ONNX's Attention as two einsums and a softmax, which become one kernel."""

import math
from collections.abc import Sequence

from tvm import tirx
from tvm.relax import op

from tvm_ext.errors import Error
from tvm_ext.frontend.onnx import broadcasting, caches
from tvm_ext.frontend.onnx.node import Node, common_dtype, static
from tvm_ext.frontend.onnx.operators.slicing import padded
from tvm_ext.frontend.onnx.registry import operator
from tvm_ext.ir.computed import simplified
from tvm_ext.ir.ordering import viewed
from tvm_ext.ir.signature import FLOATS
from tvm_ext.ir.tensors import Dim, Expr, constant, dims_of, dtype_of, is_number, reshape
from tvm_ext.problems import accumulator_dtype

_ROLES = ("queries", "keys", "values")


@operator("Attention", folds=False)
def attention(node: Node) -> list[Expr | None]:
    """Labels: batch, head of the keys, query head within its group, query, key, depth, value."""
    given = [node.required(n, role) for n, role in enumerate(_ROLES)]
    narrow, is_flat = common_dtype(given[:2], FLOATS), given[0].ty.ndim == 3
    is_exact = node.dtype("softmax_precision", narrow) == "float64"
    dtype = "float64" if is_exact else accumulator_dtype(narrow)
    if any(x.ty.ndim != (3 if is_flat else 4) for x in given):
        raise Error("the queries, keys and values must all have 3 axes, or all 4")
    counts = ("q_num_heads", "kv_num_heads", "kv_num_heads")
    shapes = [_sizes(node, x, name) for x, name in zip(given, counts)]
    (batch, heads, queries, depth), (_, shared, keys, _), (*_, width) = shapes
    heads, shared, depth = static([heads, shared, depth], "heads and their size")
    if not shared or heads % shared:
        raise Error(f"{heads} heads of queries cannot share {shared} of keys")
    terms = ["bqhgd", "bkhd", "bkhe"] if is_flat else ["bhgqd", "bhkd", "bhke"]
    has_cache = node.given(4) is not None or node.wants(1) or node.wants(2)
    for n, own in ((1, depth), (2, width)):
        wanted = [batch, keys, shared * own] if is_flat else [batch, shared, keys, own]
        given[n] = node.conform(given[n], wanted, _ROLES[n])
        if has_cache:
            given[n] = _with_past(node, n, given[n], [batch, shared, keys, own])
            terms[n] = "bhk" + terms[n][-1]
    total = dims_of(given[1])[2] if has_cache else keys
    given[2] = (
        node.conform(given[2], [batch, shared, total, width], "values") if has_cache else given[2]
    )
    sizes = dict(zip("bhgqkde", (batch, shared, heads // shared, queries, total, depth, width)))
    q, k, v = (
        viewed(node.builder, node.cast(x, dtype), [sizes[label] for label in term])
        for x, term in zip(given, terms)
    )
    scale = constant(node.real("scale", 1 / math.sqrt(max(depth, 1))), dtype)
    raw = capped = node.emit(op.multiply(op.einsum([q, k], f"{terms[0]},{terms[1]}->bhgqk"), scale))
    if (cap := node.real("softcap", 0)) > 0:
        limit = constant(cap, dtype)
        capped = node.emit(op.multiply(op.tanh(op.divide(raw, limit)), limit))
    # The bias is exact in the operands' type, unless the mask has another.
    is_alike = node.optional(3) is None or dtype_of(node.required(3, "mask")) in ("bool", narrow)
    bias = _bias(node, sizes, simplified(total - keys), narrow if is_alike else dtype)
    order = terms[0].replace("d", "e")
    biased = capped if bias is None else node.emit(op.add(capped, node.cast(bias, dtype)))
    shares = node.emit(op.nn.softmax(biased))
    mixed = node.cast(op.einsum([shares, v], f"bhgqk,{terms[2]}->{order}"), narrow)
    if bias is not None and _may_hide_all(node):
        # A query that may see no key gives zeros.
        hidden = constant(-math.inf, dtype_of(bias))
        sees = node.emit(op.not_equal(op.max(bias, -1, keepdims=True), hidden))
        shares = op.where(sees, shares, constant(0, dtype))
        sees = op.permute_dims(sees, ["bhgqe".index(label) for label in order])
        mixed = node.emit(op.where(sees, mixed, constant(0, narrow)))
    dims = [batch, queries, heads * width] if is_flat else [batch, heads, queries, width]
    results = [reshape(mixed, dims), *(given[1:] if has_cache else [None, None])]
    if node.wants(3):
        if not 0 <= (mode := node.integer("qk_matmul_output_mode", 0)) <= 3:
            raise Error(f"qk_matmul_output_mode cannot be {mode}")
        shown = node.cast((raw, capped, biased, shares)[mode], narrow)
        results.append(reshape(shown, [batch, heads, queries, total]))
    return results


def _sizes(node: Node, tensor: Expr, count: str) -> list[Dim]:
    """The batch, the heads, the length and a head's size."""
    if tensor.ty.ndim == 4:
        return dims_of(tensor)
    *outer, hidden = dims_of(tensor)
    heads, (hidden,) = node.integer(count, 0), static([hidden], "hidden size")
    if heads < 1 or hidden % heads:
        raise Error(f"{count} must divide the hidden size of {hidden}, and is {heads}")
    return [outer[0], heads, outer[1], hidden // heads]


def _with_past(node: Node, position: int, tensor: Expr, dims: list[Dim]) -> Expr:
    """Keys or values with the heads before the length, after those of the cache."""
    if (node.given(4) is None) != (node.given(5) is None):
        raise Error("past_key and past_value must be given together")
    if tensor.ty.ndim == 3:
        split = viewed(node.builder, tensor, [dims[n] for n in (0, 2, 1, 3)])
        tensor = node.emit(op.permute_dims(split, [0, 2, 1, 3]))
    past = node.optional(position + 3)
    return tensor if past is None else caches.extended(node, position, past, tensor)


def _windows(node: Node) -> tuple[int, int]:
    """How far a query sees to the left and to the right; -1 is without limit."""
    left, right = (node.integer(f"{side}_window_size", -1) for side in ("left", "right"))
    if min(left, right) < -1:
        raise Error("a window's size must be -1 or more")
    return left, 0 if node.integer("is_causal", 0) else right


def _may_hide_all(node: Node) -> bool:
    return node.given(3) is not None or node.given(6) is not None or _windows(node)[0] >= 0


def _bias(node: Node, sizes: dict[str, Dim], past: Dim, dtype: str) -> Expr | None:
    """The mask, the windows and the lengths as a term of the scores."""
    mask, lengths, (left, right) = _mask(node, sizes, dtype), node.optional(6), _windows(node)
    if lengths is None and max(left, right) < 0:
        return mask

    def term(index: Sequence[Expr], known: list[Expr], valid: Expr = None) -> Expr:
        query, key = index[3:]
        query += known[0] if valid is None else valid[index[0]] - known[1]
        seen = [] if valid is None else [key < valid[index[0]]]
        seen += [key >= query - left] * (left >= 0) + [key <= query + right] * (right >= 0)
        return tirx.Select(tirx.all(*seen), *(tirx.const(x, dtype) for x in (0, -math.inf)))

    operands = (
        []
        if lengths is None
        else [node.cast(node.conform(lengths, [sizes["b"]], "lengths"), "int64")]
    )
    dims = [sizes["b"] if operands else 1, 1, 1, sizes["q"], sizes["k"]]
    visible = node.compute(dims, term, [past, sizes["q"]], *operands)
    return visible if mask is None else node.emit(op.add(mask, visible))


def _mask(node: Node, sizes: dict[str, Dim], dtype: str) -> Expr | None:
    if (mask := node.optional(3)) is None:
        return None
    hidden, full = constant(-math.inf, dtype), [sizes["b"], sizes["h"] * sizes["g"], sizes["q"]]
    is_boolean = dtype_of(mask) == "bool"
    mask = (
        node.emit(op.where(mask, constant(0, dtype), hidden))
        if is_boolean
        else node.cast(mask, dtype)
    )
    own = (dims_of(mask) or [1])[-1]
    if isinstance(own, int) and isinstance(sizes["k"], int) and own < sizes["k"] and mask.ty.ndim:
        # The keys that a short mask leaves out are hidden.
        mask = padded(
            node, mask, [(0, 0)] * (mask.ty.ndim - 1) + [(0, sizes["k"] - own)], fill=hidden
        )
    elif mask.ty.ndim:
        mask = node.conform(mask, [*dims_of(mask)[:-1], sizes["k"]], "mask")
    mask = broadcasting.to_shape(node, mask, [*full, sizes["k"]], "mask")
    batch, heads, *rest = [1, 1, 1, 1, *dims_of(mask)][-4:]
    groups = [1, 1] if is_number(heads, 1) else [sizes["h"], sizes["g"]]
    return viewed(node.builder, mask, [batch, *groups, *rest])
