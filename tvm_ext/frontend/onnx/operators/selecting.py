"""Operators that sort, or whose results have as many elements as the data decides."""

import math
from collections.abc import Sequence

from tvm import relax, te, tirx
from tvm.relax import op

from tvm_ext.errors import Error
from tvm_ext.frontend.onnx.node import Node, common_dtype
from tvm_ext.frontend.onnx.registry import operator
from tvm_ext.ir import ordering, primitives
from tvm_ext.ir.ordering import viewed
from tvm_ext.ir.signature import FLOATS, INTEGERS
from tvm_ext.ir.tensors import Expr, as_expr, constant, dims_of, dtype_of


def _true_positions(node: Node, position: int, role: str) -> Expr:
    """Nodes that select by one mask share its count, so their results are known to be alike."""
    mask = node.required(position, role)
    while isinstance(mask, relax.Var) and isinstance(
        other := node.builder.lookup_binding(mask), relax.Var
    ):
        mask = other
    key = ("positions", mask if isinstance(mask, relax.Var) else node.proto.input[position])
    if key not in node.around.shared:
        flags = node.cast(node.required(position, role), "bool")
        node.around.shared[key] = ordering.positions(node.builder, flags)
    return node.around.shared[key]


def _picked(node: Node, data: Expr, axis: int, positions: Expr) -> Expr:
    """A gather whose positions are known to be valid."""
    dims = dims_of(data)
    dims[axis] = dims_of(positions)[0]

    def element(index: Sequence[Expr], x: Expr, at: Expr) -> Expr:
        return x[(*index[:axis], at[index[axis]], *index[axis + 1 :])]

    return node.compute(dims, element, data, positions)


def _along_axis(node: Node) -> tuple[Expr, int]:
    """The data and the axis. Without the attribute, the data is flattened."""
    data = node.required(0, "data")
    if "axis" in node.attributes:
        return data, node.axis(0, data.ty.ndim)
    return viewed(node.builder, data, [math.prod(dims_of(data))]), 0


@operator("NonZero", folds=False, limits="A scalar gives no rows; ONNX Runtime gives one.")
def non_zero(node: Node) -> Expr:
    found = _true_positions(node, 0, "data")
    return ordering.listed_coordinates(node.builder, found, node.required(0, "data"))


@operator("Compress", folds=False)
def compress(node: Node) -> Expr:
    (data, axis), condition = _along_axis(node), node.required(1, "condition")
    if condition.ty.ndim != 1 or dtype_of(condition) != "bool":
        raise Error("its condition must be a vector of booleans")
    found = _true_positions(node, 1, "condition")
    # The condition may be longer than the axis, if it selects nothing there.
    return _picked(node, data, axis, ordering.checked(node.builder, found, data, [axis], node.name))


def _with_axis_last(node: Node, data: Expr, axis: int) -> Expr:
    rank = data.ty.ndim
    order = [*range(axis), *range(axis + 1, rank), axis]
    return data if axis == rank - 1 else node.emit(op.permute_dims(data, order))


@operator("TopK", folds=False, limits="NaN counts as the largest value. Results are always sorted.")
def top_k(node: Node) -> list[Expr]:
    data = node.required(0, "data")
    common_dtype([data], FLOATS + INTEGERS)
    axis, count = node.axis(-1, data.ty.ndim), node.as_size(node.size(1, "count K", "k"))
    node.require(count - dims_of(data)[axis], "K exceeds the length of its axis by ")
    rows = _with_axis_last(node, data, axis)
    *outer, length = dims_of(rows)
    keys = viewed(node.builder, rows, [math.prod(outer), length, 1])
    found = ordering.order(node.builder, keys, bool(node.integer("largest", 1)), count)
    values = node.compute(dims_of(found), lambda at, x, n: x[at[0], n[at], 0], keys, found)
    results = [viewed(node.builder, x, [*outer, count]) for x in (values, found)]
    back = [*range(axis), len(outer), *range(axis, len(outer))]
    return results if axis == len(outer) else [op.permute_dims(x, back) for x in results]


def _sorting(node: Node, keys: Expr) -> Expr:
    """The positions that sort a vector, or the rows of a matrix."""
    length, *rest = dims_of(keys)
    rows = viewed(node.builder, keys, [1, length, math.prod(rest)])
    return viewed(node.builder, ordering.order(node.builder, rows), [length])


def _inverse(node: Node, order: Expr, values: Expr | None = None) -> Expr:
    """The vector that has `values[i]`, or else `i`, at `order[i]`."""
    values = node.compute(dims_of(order), lambda at: at[0]) if values is None else values
    return ordering.scattered(node.builder, values, 1, order, values, "update")


def _starts_run(index: Sequence[Expr], rows: Expr) -> Expr:
    """How many elements of a sorted row differ from the row before, or 1 for the first."""
    column = te.reduce_axis((0, tirx.max(rows.shape[1], as_expr(1))))
    a, b = rows[index[0], column], rows[index[0] - 1, column]
    differs = tirx.any(a < b, b < a)
    if "float" in str(rows.dtype):
        differs = tirx.any(differs, tirx.isnan(a).astype("int8") > tirx.isnan(b).astype("int8"))
    differs = tirx.if_then_else(column < rows.shape[1], differs.astype("int64"), as_expr(0))
    return te.sum(tirx.if_then_else(index[0] > 0, differs, as_expr(1)), column)


def _run_length(index: Sequence[Expr], starts: Expr, total: list[Expr]) -> Expr:
    following = index[0] + 1
    end = tirx.if_then_else(following < starts.shape[0], starts[following], total[0])
    return end - starts[index[0]]


@operator("Unique", folds=False, limits="All NaNs count as one value, the largest, as in NumPy.")
def unique(node: Node) -> list[Expr]:
    data, axis = _along_axis(node)
    others = [n for n in range(data.ty.ndim) if n != axis]
    length, width = dims_of(data)[axis], math.prod(dims_of(data)[n] for n in others)
    rows = viewed(node.builder, op.permute_dims(data, [axis, *others]), [length, width])
    comparable = {"bool": "uint8", "bfloat16": "float32", "float16": "float32"}
    rows = node.cast(rows, comparable.get(dtype_of(rows), dtype_of(rows)))
    order = _sorting(node, rows)
    is_new = node.cast(node.compute([length], _starts_run, _picked(node, rows, 0, order)), "bool")
    starts = ordering.positions(node.builder, is_new)
    firsts = _picked(node, order, 0, starts)
    counts = node.compute(dims_of(starts), _run_length, starts, [length])
    runs = op.subtract(op.cumsum(node.cast(is_new, "int64"), 0), constant(1, "int64"))
    inverse = _inverse(node, order, node.emit(runs))
    if not node.integer("sorted", 1):
        as_met = _sorting(node, firsts)
        firsts, counts = (_picked(node, x, 0, as_met) for x in (firsts, counts))
        inverse = _picked(node, _inverse(node, as_met), 0, inverse)
    return [_picked(node, data, axis, firsts), firsts, inverse, counts]


@operator("NonMaxSuppression", folds=False)
def non_max_suppression(node: Node) -> Expr:
    boxes, scores, bb = node.required(0, "boxes"), node.required(1, "scores"), node.builder
    dtype = common_dtype([boxes, scores], FLOATS)
    if scores.ty.ndim != 3:
        raise Error(f"its scores need 3 axes, not {scores.ty.ndim}")
    images, classes, count = dims = dims_of(scores)
    boxes = node.conform(boxes, [images, count, 4], "boxes")

    def setting(position: int, role: str, kind: str) -> Expr:
        is_given = node.given(position) is not None
        return node.cast(node.scalar(position, role), kind) if is_given else constant(0, kind)

    eligible = op.broadcast_to(constant(True), dims)
    if node.given(4) is not None:
        eligible = op.greater(scores, setting(4, "score threshold", dtype))
    order = ordering.order(bb, viewed(bb, scores, [images * classes, count, 1]), descending=True)
    tensors = [boxes, viewed(bb, order, dims), node.emit(eligible)]
    tensors += [setting(2, "limit", "int64"), setting(3, "overlap threshold", dtype)]
    centred = bool(node.integer("center_point_box", 0))
    kept = primitives.call(bb, "suppress", tensors, dims, "int64", centred=centred)
    found = ordering.positions(bb, node.emit(op.greater_equal(kept, constant(0, "int64"))))

    def element(index: Sequence[Expr], flat: Expr, numbers: Expr) -> Expr:
        image, kind, rank = ordering.coordinates(flat[index[0]], list(numbers.shape))
        last_two = tirx.Select(index[1] < 2, kind, numbers[image, kind, rank])
        return tirx.Select(index[1] < 1, image, last_two)

    return node.compute([*dims_of(found), 3], element, found, kept)
