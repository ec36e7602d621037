"""Operators that read or write where indices say. A pass adds the checks of those indices."""

from collections.abc import Sequence

from tvm import relax, te, tirx

from tvm_ext.errors import Error
from tvm_ext.frontend.onnx import sizes
from tvm_ext.frontend.onnx.node import Node, common_dtype, static
from tvm_ext.frontend.onnx.operators.slicing import part
from tvm_ext.frontend.onnx.registry import operator
from tvm_ext.ir import computed
from tvm_ext.ir.signature import DTYPES, INTEGERS
from tvm_ext.ir.tensors import Dim, Expr, as_expr, constant, dims_of, dtype_of, value_of


def _indices(node: Node, position: int = 1) -> Expr:
    indices = node.required(position, "indices")
    is_usual = common_dtype([indices], INTEGERS) in ("int32", "int64")
    return indices if is_usual else node.cast(indices, "int64")


def _from_front(node: Node, indices: Expr, size: Dim) -> Expr:
    """Relax's gathers take no negative index. Our pass knows this form, and drops it."""
    values = value_of(indices)
    if values is not None and not (values < 0).any():
        return indices
    extent = sizes.of(sizes.objects([size]).reshape(()), dtype_of(indices))
    extent = extent.tensor(node.builder) if isinstance(extent, sizes.Sizes) else extent
    is_negative = relax.op.less(indices, constant(0, dtype_of(indices)))
    return relax.op.where(is_negative, relax.op.add(indices, extent), indices)


@operator("Gather")
def gather(node: Node) -> Expr:
    data = node.required(0, "data")
    axis = node.axis(0, data.ty.ndim)
    return relax.op.take(data, _from_front(node, _indices(node), dims_of(data)[axis]), axis)


def _element_indices(node: Node, data: Expr) -> tuple[Expr, int]:
    indices, axis = _indices(node), node.axis(0, data.ty.ndim)
    if indices.ty.ndim != data.ty.ndim:
        raise Error(f"its indices have {indices.ty.ndim} axes, and its data {data.ty.ndim}")
    for n, (count, size) in enumerate(zip(dims_of(indices), dims_of(data))):
        if n != axis:
            node.require(
                count - size, f"its indices do not fit: on axis {n} they exceed the data by "
            )
    return indices, axis


@operator("GatherElements", folds=False)
def gather_elements(node: Node) -> Expr:
    data = node.required(0, "data")
    indices, axis = _element_indices(node, data)
    return relax.op.gather_elements(data, _from_front(node, indices, dims_of(data)[axis]), axis)


def _tuples(node: Node, data: Expr, batch: int, least: int) -> tuple[Expr, int]:
    """Indices whose last axis has coordinates, and its size."""
    indices = node.cast(_indices(node), "int64")
    if not 0 <= batch < min(indices.ty.ndim, data.ty.ndim):
        raise Error(f"its data and its indices need more than {batch} axes")
    (depth,) = static(dims_of(indices)[-1:], "last size of the indices")
    if not least <= depth <= data.ty.ndim - batch:
        raise Error(f"its indices have {depth} coordinates for {data.ty.ndim - batch} axes")
    wanted = [*dims_of(data)[:batch], *dims_of(indices)[batch:]]
    return node.conform(indices, wanted, "indices"), depth


@operator("GatherND", folds=False)
def gather_nd(node: Node) -> Expr:
    data, batch = node.required(0, "data"), node.integer("batch_dims", 0)
    return relax.op.gather_nd(data, _tuples(node, data, batch, least=1)[0], batch)


@operator("Scatter", "ScatterElements", "ScatterND", folds=False)
def scatter(node: Node) -> Expr:
    data, updates = node.required(0, "data"), node.required(2, "updates")
    dtype = common_dtype([data, updates], DTYPES)
    reduction = node.text("reduction", "none", ("none", "add", "mul", "max", "min", "mean"))
    if node.op_type == "ScatterND":
        indices, depth = _tuples(node, data, 0, least=0)
        dims, function, options = [*dims_of(indices)[:-1], *dims_of(data)[depth:]], "scatter_nd", {}
    else:
        indices, axis = _element_indices(node, data)
        dims, function, options = dims_of(indices), "scatter_elements", {"axis": axis}

    def combined(old: Expr, new: Expr, how: str) -> Expr:
        return getattr(relax.op, function)(old, indices, new, reduction=how, **options)

    updates = node.conform(updates, dims, "updates")
    if reduction != "mean":
        return combined(data, updates, "update" if reduction == "none" else reduction)
    wide = "int64" if dtype in INTEGERS else "float64" if dtype == "float64" else "float32"
    once, each = (relax.op.broadcast_to(constant(1, wide), x) for x in (dims_of(data), dims))
    total = combined(node.cast(data, wide), node.cast(updates, wide), "add")
    divide = relax.op.floor_divide if dtype in INTEGERS else relax.op.divide
    return node.cast(divide(total, combined(once, each, "add")), dtype)


@operator("OneHot", folds=False)
def one_hot(node: Node) -> Expr:
    indices = node.cast(node.required(0, "indices"), "int64")
    values = node.conform(node.required(2, "values"), [2], "values")
    depth = node.cast(node.scalar(1, "depth"), "int64")
    if (known := value_of(depth)) is not None:
        size = int(known)
    elif "float" in dtype_of(node.required(1, "depth")):
        (size,) = computed.read(node.builder, depth)
    else:
        size = node.size(1, "depth")
    axis, dims = node.axis(-1, indices.ty.ndim + 1), dims_of(indices)
    dims.insert(axis, node.as_size(size))

    def element(index: Sequence[Expr], picks: Expr, count: list[Expr]) -> Expr:
        pick = picks[(*index[:axis], *index[axis + 1 :])]
        return tirx.any(tirx.EQ(pick, index[axis]), tirx.EQ(pick + count[0], index[axis]))

    off, on = (part(node, values, 0, n, 1) for n in (0, 1))
    return relax.op.where(node.compute(dims, element, indices, [dims[axis]]), on, off)


def require_within(node: Node, values: Expr, high: Dim, cause: str) -> None:
    """It is an error, at run time, unless all of a vector's integers lie between 0 and `high`."""

    def outside(index: Sequence[Expr], x: Expr, limit: list[Expr]) -> Expr:
        at = te.reduce_axis((0, tirx.max(x.shape[0], as_expr(1))))
        value = tirx.if_then_else(at < x.shape[0], x[at].astype("int64"), as_expr(0))
        return te.sum(tirx.any(value < 0, value > limit[0]).astype("int64"), at)

    (count,) = computed.read_counts(node.builder, node.compute([1], outside, values, [high]))
    node.require(count, cause)


@operator("ReverseSequence", folds=False)
def reverse_sequence(node: Node) -> Expr:
    data = node.required(0, "data")
    given = [node.integer("batch_axis", 1), node.integer("time_axis", 0)]
    (batch, time), dims = node.axes(given, data.ty.ndim), dims_of(data)
    lengths = node.conform(node.cast(_indices(node), "int64"), [dims[batch]], "lengths")
    require_within(node, lengths, dims[time], "a length is negative or reaches past the tensor")

    def element(index: Sequence[Expr], x: Expr, counts: Expr) -> Expr:
        at, count = index[time], counts[index[batch]]
        return x[(*index[:time], tirx.Select(at < count, count - 1 - at, at), *index[time + 1 :])]

    return node.compute(dims, element, data, lengths)


@operator("TensorScatter", folds=False)
def tensor_scatter(node: Node) -> Expr:
    cache, update = node.required(0, "cache"), node.required(1, "update")
    common_dtype([cache, update], DTYPES)
    dims, axis = dims_of(cache), node.axis(-2, cache.ty.ndim)
    if axis == 0 or update.ty.ndim != len(dims):
        raise Error("its axis must not be the batch, and the update needs the rank of the cache")
    length = dims_of(update)[axis]
    update = node.conform(update, [*dims[:axis], length, *dims[axis + 1 :]], "update")
    node.require(length - dims[axis], "its update is longer than the cache by ")
    starts = node.emit(relax.op.broadcast_to(constant(0, "int64"), dims[:1]))
    is_circular = node.text("mode", "linear", ("linear", "circular")) == "circular"
    if node.given(2) is not None:
        starts = node.conform(node.cast(_indices(node, 2), "int64"), dims[:1], "write indices")
        if not is_circular:
            require_within(node, starts, dims[axis] - length, "it would write outside the cache")

    def element(index: Sequence[Expr], old: Expr, new: Expr, first: Expr) -> Expr:
        at = index[axis] - first[index[0]]
        at = tirx.floormod(at, tirx.max(old.shape[axis], as_expr(1))) if is_circular else at
        written = new[(*index[:axis], at, *index[axis + 1 :])]
        return tirx.if_then_else(tirx.all(at >= 0, at < new.shape[axis]), written, old[index])

    return node.compute(dims, element, cache, update, starts)
