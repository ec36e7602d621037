"""Finds the element-wise operators before and after a kernel that it can absorb."""

import heapq
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from tvm_ext.ir import primitives
from tvm_ext.ir.tensors import Expr, SizeNames, dims_of, dtype_of, has_shape, same_dim, value_of
from tvm_ext.passes.graph import Graph, Var
from tvm_ext.problems import Elementwise, Reference, Step, TensorSpec, View, accumulator_dtype
from tvm_ext.schedules.common.elementwise import CHEAP, COSTLY, PERIODIC, ROUND

_MAX_STEPS = 16


@dataclass(frozen=True)
class Region:
    """Bindings, in order, that compute element by element from `source`."""

    source: Expr
    members: tuple[Var, ...] = ()

    @property
    def result(self) -> Expr:
        return self.members[-1] if self.members else self.source


def _step_name(graph: Graph, var: Var, like: Expr, may_round: bool = False) -> str | None:
    """The step that computes `var`, if there is one and `var` has the type of `like`."""
    name = graph.op(var).removeprefix("nn.")
    if name not in (*CHEAP, *COSTLY, *PERIODIC, *[ROUND] * may_round):
        return None
    if not all(map(has_shape, [var, *graph.value(var).args])):
        return None
    dims, dtype = dims_of(var), dtype_of(var)
    same = len(dims) == like.ty.ndim and all(map(same_dim, dims, dims_of(like)))
    if not same or dtype != dtype_of(like) or "float" not in dtype:
        return None
    return name if name in CHEAP or accumulator_dtype(dtype) == "float32" else None


def _scalar(expr: Expr) -> float | None:
    value = value_of(expr) if all(isinstance(n, int) and n == 1 for n in dims_of(expr)) else None
    return None if value is None else float(value.item())


def _is_risky(number: float, step_name: str) -> bool:
    """Whether a constant has to come as a tensor.

    TVM takes a product with a literal zero for zero, even of NaN, and refuses to divide by one.
    Problems that differ only in the sign of a zero would be equal.
    """
    return number == 0 and (step_name in ("multiply", "divide") or math.copysign(1, number) < 0)


def epilogue(graph: Graph, anchor: Var, claimed: Collection[Var], may_round: bool) -> Region:
    """The longest run after `anchor` of which only the last value is needed elsewhere."""
    members: list[Var] = []
    best, waiting = 0, {anchor: set(graph.users[anchor])}
    queue = sorted(graph.position[user] for user in waiting[anchor])
    while (
        queue
        and len(members) < _MAX_STEPS
        and not graph.escapes(members[-1] if members else anchor)
    ):
        var = graph.bindings[heapq.heappop(queue)].var
        if var in waiting:
            continue
        if var in claimed or not _step_name(graph, var, anchor, may_round):
            break
        members.append(var)
        for users in waiting.values():
            users.discard(var)
        if not any(waiting.values()):
            best = len(members)
        waiting[var] = set(graph.users[var])
        for user in waiting[var]:
            heapq.heappush(queue, graph.position[user])
    return Region(anchor, tuple(members[:best]))


def further_step(graph: Graph, result: Var, claimed: Collection[Var]) -> Region:
    """A user of `result`, such as a mask, that could be computed at the same time as it."""
    for user in graph.users[result]:
        if user in claimed or not _step_name(graph, user, result):
            continue
        others = [x for x in graph.value(user).args if not x.same_as(result)]
        if all(graph.position.get(x, -1) < graph.position[result] for x in others):
            return Region(result, (user,))
    return Region(result)


def cast_to_bytes(graph: Graph, region: Region) -> Var | None:
    """The only user of a region that has rounded its values, if that makes bytes of them."""
    if not any(graph.op(var) == ROUND for var in region.members):
        return None
    user = graph.users[region.result][0] if graph.has_one_user(region.result) else None
    is_cast = user is not None and graph.op(user) == "astype"
    return user if is_cast and dtype_of(user) in ("int8", "uint8") else None


def prologue(
    graph: Graph, data: Expr, claimed: Collection[Var], absorbs: Callable[[Var], bool]
) -> Region:
    """The run of cheap one-input steps that ends in `data`, if every user can repeat it."""
    members: list[Var] = []
    while (
        data not in claimed and _step_name(graph, data, data) in CHEAP and not graph.escapes(data)
    ):
        args, name = graph.value(data).args, graph.op(data)
        tensors = [x for x in args if (number := _scalar(x)) is None or _is_risky(number, name)]
        private = graph.has_one_user(data) if members else all(map(absorbs, graph.users[data]))
        if len(tensors) != 1 or tensors[0].ty.ndim != data.ty.ndim or not private:
            break
        members.insert(0, data)
        data = tensors[0]
    return Region(data, tuple(members))


def program(graph: Graph, region: Region, names: SizeNames) -> tuple[Elementwise, list[Expr]]:
    """The region's steps, and the further tensors that they read."""
    values: Sequence[Expr] = [region.source, *region.members]
    operands: list[Expr] = []

    def refer(arg: Expr, step_name: str) -> Reference:
        if graph.op(arg) == "broadcast_to" and not any(map(arg.same_as, values)):
            arg = graph.value(arg).args[0]  # operands broadcast by themselves
        for n, other in enumerate([*values, *operands]):
            if other.same_as(arg):
                return ("value", n) if n < len(values) else ("operand", n - len(values))
        if (number := _scalar(arg)) is not None and not _is_risky(number, step_name):
            return "constant", number
        operands.append(arg)
        return "operand", len(operands) - 1

    steps = []
    for var in region.members:
        call, name = graph.value(var), graph.op(var).removeprefix("nn.")
        args = [refer(arg, name) for arg in call.args]
        if name == "leakyrelu":
            args.append(("constant", float(call.attrs.alpha)))
        steps.append(Step(name, tuple(args)))
    rank = region.source.ty.ndim
    specs = (
        TensorSpec((1,) * (rank - x.ty.ndim) + names.shape(dims_of(x)), dtype_of(x))
        for x in operands
    )
    return Elementwise(tuple(steps), tuple(specs)), operands


def through_cuts(
    graph: Graph, steps: Elementwise, operands: Sequence[Expr], names: SizeNames
) -> tuple[Elementwise, list[Expr]]:
    """The same program, reading in place what a stream would cut from a tensor's last axis."""
    specs, tensors = list(steps.operands), list(operands)
    for n, operand in enumerate(operands):
        operator, given = primitives.parse(graph.value(operand)) or ("", ())
        parameters = dict(given)
        if operator == "cut" and parameters["axis"] == len(specs[n].shape) - 1:
            tensors[n] = graph.value(operand).args[1]
            shape = names.shape(dims_of(tensors[n]))
            firsts, moves = (*[0] * (len(shape) - 1), parameters["first"]), (1,) * len(shape)
            specs[n] = View(shape, specs[n].dtype, firsts, moves)
    return Elementwise(steps.steps, tuple(specs)), tensors
