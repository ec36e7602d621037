"""A loop as a function that runs the first half of its iterations, and then the second.

Relax has no loop. Halving keeps the recursion shallow, and copies a collected output a logarithmic
number of times.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from tvm import relax, tirx

from tvm_ext.errors import Error
from tvm_ext.frontend.onnx import routines
from tvm_ext.frontend.onnx.concat import joined
from tvm_ext.frontend.onnx.node import Node
from tvm_ext.frontend.onnx.routines import Form, Routine, Values
from tvm_ext.frontend.onnx.sizes import Sizes
from tvm_ext.ir import computed
from tvm_ext.ir.ordering import viewed
from tvm_ext.ir.tensors import Dim, Expr, as_expr, constant, dims_of, dtype_of


class Turn(NamedTuple):
    """What one iteration gives."""

    goes_on: Any  # a boolean tensor of one element
    states: Values
    collected: Values


# From the iteration's number, the fixed values and the states.
Step = Callable[[Dim, Values, Values], Turn]


def loop(node: Node, trips: Dim, starts: Any, fixed: Values, states: Values, step: Step) -> Values:
    """The last states, then each collected output with the iterations along its first axis."""
    body = _Body(node, fixed, states, step)
    run = _halving(node, fixed, body)

    def enter(inside: Values) -> Values:
        return run.call(inside[: len(fixed)], [0, trips], inside[len(fixed) : -1])[1:]

    def skip(inside: Values) -> Values:
        return [*inside[len(fixed) : -1], *(_nothing(node, form) for form in body.collected)]

    has_trips = routines.as_condition(as_expr(trips) > 0)
    if routines.truth(starts) is not True:
        has_trips = node.emit(relax.op.logical_and(_flag(node, starts), _flag(node, has_trips)))
    results = routines.select(node, has_trips, [*fixed, *states, trips], enter, skip)
    if body.may_stop or routines.truth(starts) is not True:
        return results
    count = len(states)
    stacks = [viewed(node.builder, x, [trips, *dims_of(x)[1:]]) for x in results[count:]]
    return results[:count] + stacks


def peeled(
    node: Node, trips: Dim, starts: Any, fixed: Values, states: Values, step: Step
) -> Values:
    """As `loop`, where the first iteration changes a state's rank, as when a sum starts from 0."""
    runs = computed.choose(as_expr(trips) > 0, 1, 0)
    if routines.truth(starts) is not True:
        runs = computed.smaller(runs, as_fact(node, starts))
    is_entered, first = node.guess(runs, True, node.proto.output[0]), step(0, fixed, states)
    rows = [_row(node, x) for x in first.collected]
    if not is_entered:
        return [*states, *(_nothing(node, Form(dtype_of(x), (0, *dims_of(x)[1:]))) for x in rows)]

    def later(number: Dim, inside: Values, values: Values) -> Turn:
        return step(number + 1, inside, values)

    left, count = node.as_size(computed.larger(trips - 1, 0)), len(states)
    rest = loop(node, left, first.goes_on, fixed, first.states, later)
    return [*rest[:count], *(joined(node, pair, 0) for pair in zip(rows, rest[count:]))]


def as_fact(node: Node, condition: Any) -> Dim:
    """A boolean of one element, as the size 0 or 1."""
    flag = node.cast(viewed(node.builder, _flag(node, condition), [1]), "int64")
    return computed.read_counts(node.builder, flag)[0]


def _row(node: Node, value: Any) -> Expr:
    tensor = _tensor(node, value, "a scan output")
    return viewed(node.builder, tensor, [1, *dims_of(tensor)])


def _tensor(node: Node, value: Any, role: str) -> Expr:
    if Form.of(value).is_sequence:
        raise Error(f"{role} must be a tensor")
    return value.tensor(node.builder) if isinstance(value, Sizes) else value


def _flag(node: Node, value: Any) -> Expr:
    tensor = _tensor(node, value, "its condition")
    single = node.conform(tensor, [1] * tensor.ty.ndim, "condition")
    return node.cast(viewed(node.builder, single, []), "bool")


def _nothing(node: Node, form: Form) -> Expr:
    dims = [0 if size is None else size for size in form.dims or ()]
    return node.emit(relax.op.broadcast_to(constant(0, form.dtype), dims))


class _Body:
    """Converts the step until it no longer changes a size that was taken to be the same."""

    def __init__(self, node: Node, fixed: Values, states: Values, step: Step) -> None:
        self.forms, self.may_stop = [Form.of(state) for state in states], True

        def body(counters: list[Dim], inside: Values, values: Values) -> Values:
            turn = step(counters[0], inside, values)
            self.may_stop = routines.truth(turn.goes_on) is not True
            rows = [_row(node, x) for x in turn.collected]
            return [_flag(node, turn.goes_on), *turn.states, *rows]

        while True:
            self.routine = Routine(node, fixed, 1, self.forms)
            self.routine.define(body)
            after = enumerate(zip(self.forms, self.routine.results[1:]))
            wider = [a.joined(b, f"state {n}, before and after its body,") for n, (a, b) in after]
            if all(new.is_like(old) for new, old in zip(wider, self.forms)):
                break
            self.forms = wider
        self.collected = [
            dataclasses.replace(form, dims=(None, *(form.dims or ())[1:]))
            for form in self.routine.results[1 + len(states) :]
        ]


def _halving(node: Node, fixed: Values, body: _Body) -> Routine:
    """Takes the first iteration's number and a positive count. Gives what the body does."""
    run, states, held = Routine(node, fixed, 2, body.forms), len(body.forms), len(fixed)
    run.declare([Form("bool", ()), *body.forms, *body.collected])

    def define(counters: list[Dim], inside: Values, values: Values) -> Values:
        first, count = counters
        half, sizes = count // 2, (first, count, *run.symbols)

        def once(seen: Values) -> Values:
            return body.routine.call(seen[:held], [first], seen[held:-1])

        def second_half(seen: Values) -> Values:
            before = seen[held:-1]
            after = run.call(seen[:held], [first + half, count - half], before[1 : 1 + states])
            pairs = zip(before[1 + states :], after[1 + states :])
            return [*after[: 1 + states], *(joined(node, pair, 0) for pair in pairs)]

        def twice(seen: Values) -> Values:
            before = run.call(seen[:held], [first, half], seen[held:-1])
            goes_on = before[0] if body.may_stop else constant(True)
            everything = [*seen[:held], *before, sizes]
            return routines.select(node, goes_on, everything, second_half, lambda x: x[held:-1])

        is_last = routines.as_condition(tirx.EQ(count, as_expr(1)))
        return routines.select(node, is_last, [*inside, *values, sizes], once, twice)

    run.define(define)
    return run
