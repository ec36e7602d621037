"""Reductions, running totals and softmax."""

import math
from collections.abc import Callable, Sequence

from tvm.relax import op

from tvm_ext.frontend.onnx.axes import Chosen
from tvm_ext.frontend.onnx.node import Node, common_dtype
from tvm_ext.frontend.onnx.registry import operator
from tvm_ext.frontend.onnx.sizes import Sizes, objects
from tvm_ext.ir.computed import choose, simplified
from tvm_ext.ir.ordering import viewed
from tvm_ext.ir.signature import DTYPES, FLOATS, INTEGERS
from tvm_ext.ir.tensors import Dim, Expr, as_expr, constant, dims_of, dtype_of, is_static, reshape
from tvm_ext.problems import accumulator_dtype

_NUMBERS = FLOATS + INTEGERS


class _Reducing:
    """Reduces over static axes, and keeps them. Over no axes, a tensor stays as it is."""

    def __init__(self, node: Node, data: Expr, axes: Sequence[int], keep: bool) -> None:
        self.node, self.x, self._axes, self._keep = node, data, list(axes), keep

    def by(self, function: Callable[..., Expr], tensor: Expr, keep: bool = False) -> Expr:
        tensor = self.node.emit(tensor)
        return function(tensor, self._axes, keep or self._keep) if self._axes else tensor

    @property
    def real(self) -> Expr:
        """The data in a type in which its squares and logarithms are accurate."""
        dtype = dtype_of(self.x)
        return self.node.cast(self.x, accumulator_dtype(dtype) if dtype in FLOATS else "float64")

    @property
    def wide(self) -> Expr:
        return self.real if dtype_of(self.x) in FLOATS else self.x

    def mean(self) -> Expr:
        if dtype_of(self.x) in FLOATS:
            return self.by(op.mean, self.x)
        count = objects([math.prod(dims_of(self.x)[axis] for axis in self._axes)]).reshape(())
        dtype = "uint64" if dtype_of(self.x) == "uint64" else "int64"
        total = self.by(op.sum, self.node.cast(self.x, dtype))
        return op.divide(total, Sizes(count, dtype).tensor(self.node.builder))

    def sum_of_squares(self, x: Expr) -> Expr:
        return self.by(op.sum, op.multiply(x, x))

    def log_sum_exp(self) -> Expr:
        x = self.real
        peak = self.node.emit(self.by(op.max, x, keep=True))
        shift = self.node.emit(op.where(op.isfinite(peak), peak, constant(0, dtype_of(x))))
        total = self.node.emit(self.by(op.sum, op.exp(op.subtract(x, shift))))
        return op.add(op.log(total), reshape(shift, dims_of(total)))


_REDUCTIONS: dict[str, Callable[[_Reducing], Expr]] = {
    "ReduceL1": lambda r: r.by(op.sum, op.abs(r.x)),
    "ReduceL2": lambda r: op.sqrt(r.sum_of_squares(r.real)),
    "ReduceLogSum": lambda r: op.log(r.by(op.sum, r.real)),
    "ReduceLogSumExp": _Reducing.log_sum_exp,
    "ReduceMax": lambda r: r.by(op.max, r.x),
    "ReduceMean": _Reducing.mean,
    "ReduceMin": lambda r: r.by(op.min, r.x),
    "ReduceProd": lambda r: r.by(op.prod, r.x),
    "ReduceSum": lambda r: r.by(op.sum, r.x),
    "ReduceSumSquare": lambda r: r.sum_of_squares(r.wide),
}
# Shapes and normalised weights are computed with these.
_FOLDED = ("ReduceL2", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum")


@operator(*_FOLDED)
@operator(*(name for name in _REDUCTIONS if name not in _FOLDED), folds=False)
def reduce(node: Node) -> Expr:
    data, axes = node.required(0, "data"), node.sizes(1, "axes")
    dtype = common_dtype([data], DTYPES if node.op_type in ("ReduceMax", "ReduceMin") else _NUMBERS)
    dims, keep = dims_of(data), bool(node.integer("keepdims", 1))
    if not axes and not node.integer("noop_with_empty_axes", 0):
        axes = [*range(len(dims))]
    if is_static(*axes):
        # ONNX Runtime lets an axis be named twice.
        unique = sorted({node.axes([axis], len(dims))[0] for axis in axes})
        return node.cast(_REDUCTIONS[node.op_type](_Reducing(node, data, unique, keep)), dtype)
    # Each axis becomes two, one kept and one reduced, and the data decides which has the size 1.
    chosen = Chosen(node, axes, len(dims))
    kept = [node.as_size(size) for size in chosen.spread([1] * len(axes), dims)]
    reduced = [node.as_size(choose(as_expr(x) > 0, size, 1)) for x, size in zip(chosen.flags, dims)]
    split = viewed(node.builder, data, [size for pair in zip(kept, reduced) for size in pair])
    result = _REDUCTIONS[node.op_type](_Reducing(node, split, range(1, 2 * len(dims), 2), False))
    sizes = kept if keep else [node.as_size(size) for size in chosen.without(dims)]
    return reshape(node.cast(result, dtype), sizes)


def _position(node: Node, data: Expr, axis: int, largest: bool) -> Expr:
    """Where the extreme lies along `axis`, which is kept."""
    size = dims_of(data)[axis]
    locate = op.argmax if largest else op.argmin
    if not node.integer("select_last_index", 0):
        return node.emit(locate(data, axis, keepdims=True))
    from_end = node.emit(locate(op.flip(data, axis), axis, keepdims=True))
    return node.compute(dims_of(from_end), lambda at, x, n: n[0] - 1 - x[at], from_end, [size])


@operator("ArgMax", "ArgMin", folds=False, limits="The first NaN wins, as in NumPy.")
def arg_extreme(node: Node) -> Expr:
    data = node.required(0, "data")
    common_dtype([data], _NUMBERS)
    axis = node.axis(0, data.ty.ndim)
    node.require(1 - dims_of(data)[axis], "its axis is empty")
    found = _position(node, data, axis, node.op_type == "ArgMax")
    return found if node.integer("keepdims", 1) else op.squeeze(found, [axis])


@operator("CumSum", "CumProd", folds=False)
def running_total(node: Node) -> Expr:
    data, given = node.required(0, "data"), node.size(1, "axis")
    common_dtype([data], _NUMBERS)
    dims = dims_of(data)
    if is_static(given):
        (axis,) = node.axes([given], len(dims))
    else:
        data, axis = viewed(node.builder, data, _around(node, dims, given)), 1
    total = op.cumsum if node.op_type == "CumSum" else op.cumprod
    turned = (lambda x: op.flip(x, axis)) if node.integer("reverse", 0) else (lambda x: x)
    result = total(turned(data), axis, exclusive=bool(node.integer("exclusive", 0)))
    return reshape(node.emit(turned(result)), dims)


def _around(node: Node, dims: Sequence[Dim], axis: Dim) -> list[Dim]:
    """The elements before an axis that is known at run time, along it, and after it."""
    chosen = Chosen(node, [axis], len(dims))
    places = [(math.prod(dims[:n]), dims[n], math.prod(dims[n + 1 :])) for n in range(len(dims))]
    totals = (sum(flag * x[n] for flag, x in zip(chosen.flags, places)) for n in range(3))
    return [node.as_size(simplified(total)) for total in totals]


@operator("LogSoftmax", "Softmax", folds=False)
@operator("Hardmax", folds=False, limits="The first NaN wins, as in NumPy.")
def softmax(node: Node) -> Expr:
    data = node.required(0, "data")
    dims, dtype = dims_of(data), common_dtype([data], FLOATS)
    axis = node.axis(1 if node.opset < 13 else -1, len(dims))
    if node.opset < 13:
        # All the axes from `axis` on count as one.
        data = viewed(node.builder, data, [*dims[:axis], math.prod(dims[axis:])])
    if node.op_type != "Hardmax":
        function = op.nn.softmax if node.op_type == "Softmax" else op.nn.log_softmax
        return reshape(node.emit(function(data, axis)), dims)
    numbers = node.compute(dims_of(data)[axis:][:1], lambda at: at[0])
    numbers = reshape(numbers, [*dims_of(numbers), *[1] * (data.ty.ndim - axis - 1)])
    return reshape(node.cast(op.equal(_position(node, data, axis, True), numbers), dtype), dims)
