"""Removes the transposes between the layers of a channels-last model, and around products."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import tvm
from tvm import relax

from tvm_ext.ir.tensors import Expr, dims_of, emit_named, has_shape, op_name, reshape
from tvm_ext.passes.graph import CONVOLUTIONS, Graph, Rewriter, Var, inputs_of

Order = tuple[int, ...]  # for each axis of a transposed tensor, the axis that it was
# Gives an operand, broadcast to the rank of an order and transposed by it.
Before = Callable[[Expr, Order], Expr]

_ELEMENTWISE = {"abs", "add", "astype", "ceil", "clip", "cos", "divide", "equal", "erf", "exp"}
_ELEMENTWISE |= {"floor", "greater", "greater_equal", "less", "less_equal", "log", "maximum"}
_ELEMENTWISE |= {"minimum", "multiply", "negative", "not_equal", "power", "round", "rsqrt"}
_ELEMENTWISE |= {"sigmoid", "sign", "sin", "sqrt", "square", "subtract", "tanh", "where"}
_ELEMENTWISE |= {"logical_and", "logical_not", "logical_or", "nn.gelu", "nn.gelu_tanh"}
_ELEMENTWISE |= {"nn.leakyrelu", "nn.relu", "nn.selu", "nn.silu", "nn.softplus"}
_PER_CHANNEL = {"nn.batch_norm", "nn.prelu"}
_WITH_AXIS = {*_PER_CHANNEL, "concat", "nn.log_softmax", "nn.softmax"}
_REDUCTIONS = {"max", "mean", "min", "sum"}
_WITH_LAYOUT = {f"nn.{x}_pool{n}d" for x in ("adaptive_avg", "avg", "max") for n in (1, 2, 3)}
_WITH_LAYOUT |= {"image.resize2d", "image.resize3d"}
_MOVABLE = {*_ELEMENTWISE, *_WITH_AXIS, *_REDUCTIONS, *_WITH_LAYOUT, "nn.pad", "strided_slice"}


def cancel(graph: Graph, bb: relax.BlockBuilder) -> Rewriter:
    return _Cancelling(graph, bb).rewriter


class _Cancelling:
    """Moves the transpose after a layer down the graph, until it meets its inverse."""

    def __init__(self, graph: Graph, bb: relax.BlockBuilder) -> None:
        self._graph, self._bb = graph, bb
        self._views: dict[Var, tuple[Expr, Order]] = {}  # tensors that are transposes of others
        self._made: dict[tuple[Expr, Order], Expr] = {}
        # Other transposes stay where they are, since a product absorbs them.
        self._after_layer: set[Var] = set()
        for binding in graph.bindings:
            follows = any(x in self._after_layer for x in inputs_of(binding.value))
            if follows or graph.op(binding.var) in CONVOLUTIONS:
                self._after_layer.add(binding.var)
        self._awaited: dict[Var, set[Order]] = defaultdict(set)  # orders that a later one undoes
        for var in (binding.var for binding in reversed(graph.bindings)):
            if self._is_transpose(var):
                self._awaited[graph.value(var).args[0]].add(_inverse(_order(graph.value(var))))
            elif (call := self._movable(var)) is not None:
                for operand in _operands(call):
                    self._awaited[operand] |= self._awaited[var]

    def rewriter(self, var: Var) -> Expr | None:
        if self._is_transpose(var):
            call = self._graph.value(var)
            self._views[var] = self._composed(call.args[0], _order(call))
        elif not self._move_past(var):
            return None
        known = self._made.setdefault(self._views[var], var)
        return transposed(*self._views[var]) if known is var else known

    def _is_transpose(self, var: Var) -> bool:
        return self._graph.op(var) == "permute_dims" and has_shape(var)

    def _movable(self, var: Var) -> Expr | None:
        """The call that computes `var`, if it could work on axes in another order."""
        value = self._graph.value(var)
        is_item = isinstance(value, relax.TupleGetItem) and value.index == 0
        source = value.tuple_value if is_item else var
        if self._graph.op(source) not in _MOVABLE or not has_shape(var):
            return None
        call = self._graph.value(source)
        keeps_axes = self._graph.op(source) not in _REDUCTIONS or call.attrs.keepdims
        return call if keeps_axes and all(map(has_shape, _operands(call))) else None

    def _composed(self, tensor: Expr, order: Order) -> tuple[Expr, Order]:
        source, first = self._views.get(tensor, (tensor, range(len(order))))
        return source, tuple(first[axis] for axis in order)

    def _move_past(self, var: Var) -> bool:
        graph, call = self._graph, self._movable(var)
        if call is None:
            return False
        whole = [x for x in _operands(call) if x.ty.ndim == var.ty.ndim]
        viewed = [x for x in whole if x in self._views and x in self._after_layer]
        orders = [self._views[x][1] for x in viewed if not _is_sorted(self._views[x][1])]
        order = next((x for x in orders if x in self._awaited[var]), None)
        if order is None:
            # With nothing to cancel, it still pays where the layer can absorb the operator.
            others = [x for x in _operands(call) if not any(map(x.same_as, viewed))]
            if (
                len(set(orders)) != 1
                or op_name(call) not in _ELEMENTWISE | _PER_CHANNEL
                or not all(map(graph.has_one_user, viewed))
                or not all(graph.is_constant(x) or _is_vector(x) for x in others)
            ):
                return False
            order = orders[0]
        moved = reordered(call, order, self._before)
        if moved is not None:
            if isinstance(graph.value(var), relax.TupleGetItem):
                moved = relax.TupleGetItem(self._bb.emit(moved), 0)
            self._views[var] = emit_named(self._bb, moved, graph.names[var]), order
        return moved is not None

    def _before(self, tensor: Expr, back: Order) -> Expr:
        """`tensor`, broadcast to the rank of `back` and transposed by it."""
        if tensor.ty.ndim == 0:
            return tensor
        dims = [1] * (len(back) - tensor.ty.ndim) + dims_of(tensor)
        view = self._composed(self._bb.normalize(reshape(tensor, dims)), back)
        if view not in self._made:
            self._made[view] = self._bb.normalize(transposed(*view))
            if isinstance(self._made[view], tvm.ir.Call):
                self._made[view] = self._bb.emit(self._made[view])
        return self._made[view]


def is_movable(call: Expr) -> bool:
    """Whether `reordered` takes the call, whatever the order."""
    name = op_name(call)
    if name not in _MOVABLE - _WITH_LAYOUT - _PER_CHANNEL or not all(
        map(has_shape, _operands(call))
    ):
        return False
    if name == "strided_slice":
        return isinstance(call.args[1], relax.Tuple)
    if name in _REDUCTIONS and not call.attrs.keepdims:
        return False
    return name in (*_ELEMENTWISE, "nn.pad") or call.attrs.axis is not None


def reordered(call: Expr, order: Order, before: Before) -> Expr | None:
    """The call whose result, transposed by `order`, is that of `call`."""
    name, attrs, rest, back = op_name(call), call.attrs, list(call.args[1:]), _inverse(order)
    if name in _ELEMENTWISE:
        args = [before(x, back) if has_shape(x) else x for x in call.args]
        return tvm.ir.Call(call.op, args, attrs)
    if name in _WITH_LAYOUT:
        layout = "".join(attrs.layout[axis] for axis in back)
        is_uniform = getattr(attrs, "out_layout", attrs.layout) == attrs.layout
        if not is_uniform or layout != "NC" + "DHW"[2 - len(order) :]:
            return None
        attrs = _replaced(attrs, layout=layout, out_layout=layout)
    elif name == "nn.pad":
        widths = [attrs.pad_width[2 * axis + side] for axis in back for side in (0, 1)]
        attrs = _replaced(attrs, pad_width=widths)
    elif name == "strided_slice":
        if not isinstance(rest[0], relax.Tuple):
            return None
        axes = [order[int(axis)] for axis in rest[0].fields]
        data = before(call.args[0], back)
        return relax.op.strided_slice(data, axes, *rest[1:], assume_inbound=attrs.assume_inbound)
    elif attrs.axis is None:
        return None
    elif name in _REDUCTIONS:
        attrs = _replaced(attrs, axis=sorted(order[int(axis)] for axis in attrs.axis))
    else:
        attrs = _replaced(attrs, axis=order[int(attrs.axis)])
    parts = [before(x, back) for x in _operands(call)]
    first = relax.Tuple(parts) if name == "concat" else parts[0]
    return tvm.ir.Call(call.op, [first, *rest], attrs)


def expose(graph: Graph, bb: relax.BlockBuilder) -> Rewriter:
    """Puts a factor's transpose after its reshape, where the product absorbs it.

    PyTorch spells an einsum as transposes, reshapes and a matrix product.
    """

    def rewriter(var: Var) -> Expr | None:
        if graph.op(var) != "reshape" or not graph.has_one_user(var) or not has_shape(var):
            return None
        viewed = graph.value(var).args[0]
        if (graph.op(viewed), graph.op(graph.users[var][0])) != ("permute_dims", "matmul"):
            return None
        if not graph.has_one_user(viewed) or not has_shape(viewed):
            return None
        source, dims = graph.value(viewed).args[0], dims_of(var)
        starts = _merged_axes(dims_of(source), _order(graph.value(viewed)), dims)
        if starts is None:
            return None
        back = tuple(sorted(range(len(dims)), key=starts.__getitem__))
        merged = bb.normalize(reshape(source, [dims[axis] for axis in back]))
        return transposed(merged, _inverse(back))

    return rewriter


def _merged_axes(old: list[Expr], order: Order, new: list[Expr]) -> list[int] | None:
    """Where each new axis starts in the source, if it only joins axes that are neighbours there."""
    if not all(isinstance(size, int) and size > 0 for size in (*old, *new)):
        return None
    long = [axis for axis, size in enumerate(old) if size > 1]
    waiting, starts = [long.index(axis) for axis in order if axis in long], []
    for size in new:
        run: list[int] = []
        while (length := math.prod(old[long[n]] for n in run)) < size and waiting:
            run.append(waiting.pop(0))
        if length != size or any(b != a + 1 for a, b in itertools.pairwise(run)):
            return None
        starts.append(run[0] if run else -1)
    return starts


def _operands(call: Expr) -> list[Expr]:
    """The tensors whose axes are those of the result."""
    if op_name(call) in _ELEMENTWISE:
        return [x for x in call.args if isinstance(x.ty, relax.TensorType)]
    return list(call.args[0].fields) if isinstance(call.args[0], relax.Tuple) else [call.args[0]]


def _order(call: Expr) -> Order:
    rank, axes = call.args[0].ty.ndim, call.attrs.axes
    return tuple(range(rank))[::-1] if axes is None else tuple(int(axis) % rank for axis in axes)


def _inverse(order: Order) -> Order:
    return tuple(order.index(axis) for axis in range(len(order)))


def _is_sorted(axes: Sequence[int]) -> bool:
    return list(axes) == sorted(axes)


def _is_long(size: Expr) -> bool:
    return not isinstance(size, int) or size != 1


def _is_vector(tensor: Expr) -> bool:
    return sum(map(_is_long, dims_of(tensor))) <= 1


def transposed(tensor: Expr, order: Order) -> Expr:
    """Moving only axes of size 1 copies nothing."""
    dims = dims_of(tensor)
    if _is_sorted([axis for axis in order if _is_long(dims[axis])]):
        return reshape(tensor, [dims[axis] for axis in order])
    return relax.op.permute_dims(tensor, order)


def _replaced(attrs: Expr, **changes: Any) -> Expr:
    info = type(attrs).__tvm_ffi_type_info__
    fields = {x.name: changes.get(x.name, getattr(attrs, x.name)) for x in info.fields}
    return tvm.ir.make_node(info.type_key, **fields)
