"""ONNX's Attention as two einsums and a softmax, which become one kernel on a CPU."""

import math

from tvm import te, tirx
from tvm.relax import op

from tvm_ext.errors import Error
from tvm_ext.frontend.onnx.node import Node, common_dtype, static
from tvm_ext.frontend.onnx.registry import operator
from tvm_ext.ir.signature import FLOATS
from tvm_ext.ir.tensors import Dim, Expr, as_expr, constant, dims_of, dtype_of, reshape, same_dim
from tvm_ext.problems import accumulator_dtype

_FLOAT, _DOUBLE = 1, 11  # ONNX's codes of types


@operator("Attention", folds=False, outputs=1)
def attention(node: Node) -> Expr:
    """Labels: batch, head of the keys, query head within its group, query, key, depth, value."""
    _refuse_unsupported(node)
    bb, roles = node.builder, ("queries", "keys", "values")
    given = [node.required(n, role) for n, role in enumerate(roles)]
    narrow = common_dtype(given, FLOATS)
    is_exact = node.integer("softmax_precision", _FLOAT) == _DOUBLE
    dtype, is_flat = "float64" if is_exact else accumulator_dtype(narrow), given[0].ty.ndim == 3
    if any(x.ty.ndim != (3 if is_flat else 4) for x in given):
        raise Error("the queries, keys and values must all have 3 axes, or all 4")
    counts = ("q_num_heads", "kv_num_heads", "kv_num_heads")
    shapes = [_sizes(node, x, name) for x, name in zip(given, counts)]
    (batch, heads, queries, depth), (_, shared, keys, _), (*_, width) = shapes
    heads, shared, depth = static([heads, shared, depth], "heads and their size")
    if not shared or heads % shared:
        raise Error(f"{heads} heads of queries cannot share {shared} of keys")
    sizes = dict(zip("bhgqkde", (batch, shared, heads // shared, queries, keys, depth, width)))
    terms = ("bqhgd", "bkhd", "bkhe") if is_flat else ("bhgqd", "bhkd", "bhke")
    for n, own in ((1, depth), (2, width)):
        wanted = [batch, keys, shared * own] if is_flat else [batch, shared, keys, own]
        given[n] = node.conform(given[n], wanted, roles[n])
    q, k, v = (
        bb.emit(reshape(_cast(node, x, dtype), [sizes[label] for label in term]))
        for x, term in zip(given, terms)
    )
    scale = node.attributes.get("scale", 1 / math.sqrt(max(depth, 1)))
    scores = op.multiply(op.einsum([q, k], f"{terms[0]},{terms[1]}->bhgqk"), constant(scale, dtype))
    if (cap := node.attributes.get("softcap", 0)) > 0:
        limit = constant(cap, dtype)
        scores = op.multiply(op.tanh(op.divide(scores, limit)), limit)
    bias, order = _bias(node, sizes, dtype), terms[0].replace("d", "e")
    shares = op.nn.softmax(scores if bias is None else op.add(scores, bias))
    mixed = op.einsum([shares, v], f"bhgqk,{terms[2]}->{order}")
    if bias is not None and node.optional(3) is not None:
        # A query that may see no key gives zeros.
        visible = op.astype(op.not_equal(bias, constant(-math.inf, dtype)), "int32")
        sees = op.greater(op.sum(visible, -1, keepdims=True), constant(0, "int32"))
        sees = op.permute_dims(sees, ["bhgqe".index(label) for label in order])
        mixed = op.where(sees, mixed, constant(0, dtype))
    dims = [batch, queries, heads * width] if is_flat else [batch, heads, queries, width]
    return reshape(_cast(node, mixed, narrow), dims)


def _refuse_unsupported(node: Node) -> None:
    if any(x is not None for x in node.inputs[4:]):
        raise Error("a cache of keys and values, and their lengths, are not supported")
    for name in ("left_window_size", "right_window_size"):
        if node.integer(name, -1) != -1:
            raise Error(f"its attribute {name} is not supported")


def _cast(node: Node, tensor: Expr, dtype: str) -> Expr:
    tensor = node.builder.normalize(tensor)
    return tensor if dtype_of(tensor) == dtype else node.builder.emit(op.astype(tensor, dtype))


def _sizes(node: Node, tensor: Expr, count: str) -> list[Dim]:
    """The batch, the heads, the length and a head's size."""
    if tensor.ty.ndim == 4:
        return dims_of(tensor)
    *outer, hidden = dims_of(tensor)
    heads, (hidden,) = node.integer(count, 0), static([hidden], "hidden size")
    if heads < 1 or hidden % heads:
        raise Error(f"{count} must divide the hidden size of {hidden}, and is {heads}")
    return [outer[0], heads, outer[1], hidden // heads]


def _bias(node: Node, sizes: dict[str, Dim], dtype: str) -> Expr | None:
    """The mask and causality as a term of the scores."""
    bias, hidden, mask = None, constant(-math.inf, dtype), node.optional(3)
    if mask is not None:
        full = [sizes["b"], sizes["h"] * sizes["g"], sizes["q"], sizes["k"]][-mask.ty.ndim :]
        wanted = [1 if same_dim(n, 1) else size for n, size in zip(dims_of(mask), full[:-1])]
        mask = node.conform(mask, [*wanted, sizes["k"]], "mask")
        batch, heads, *rest = [1, 1, 1, *dims_of(mask)][-4:]
        groups = [1, 1] if same_dim(heads, 1) else [sizes["h"], sizes["g"]]
        mask = node.builder.emit(reshape(mask, [batch, *groups, *rest]))
        is_boolean = dtype_of(mask) == "bool"
        bias = (
            op.where(mask, constant(0, dtype), hidden) if is_boolean else _cast(node, mask, dtype)
        )
    if node.integer("is_causal", 0):
        later = node.builder.emit_te(_causal, as_expr(sizes["q"]), as_expr(sizes["k"]), dtype)
        bias = later if bias is None else op.add(bias, later)
    return None if bias is None else node.builder.emit(bias)


def _causal(queries: Expr, keys: Expr, dtype: str) -> te.Tensor:
    zero, hidden = (tirx.const(x, dtype) for x in (0, -math.inf))
    return te.compute(
        (1, 1, 1, queries, keys), lambda *at: tirx.Select(at[4] > at[3], hidden, zero), "causal"
    )
