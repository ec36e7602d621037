"""If, Loop and Scan."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx
from tvm import relax, tirx

from tvm_ext.errors import Error, warn
from tvm_ext.frontend.onnx import looping, onnx_file, routines, sizes
from tvm_ext.frontend.onnx.looping import Turn
from tvm_ext.frontend.onnx.node import Incomplete, Node
from tvm_ext.frontend.onnx.operators.slicing import part
from tvm_ext.frontend.onnx.registry import operator
from tvm_ext.frontend.onnx.routines import Routine, Values
from tvm_ext.frontend.onnx.sequences import RanksDiffer
from tvm_ext.ir import computed
from tvm_ext.ir.ordering import viewed
from tvm_ext.ir.tensors import Dim, Expr, constant, dims_of, is_static, require_equal

# Knuth's multiplier for 64 bits. It gives each iteration, however nested, a seed of its own.
_SEED_STEP = 6364136223846793005


class Nested:
    """The graphs of a node, and the values around them that they read."""

    def __init__(self, node: Node, *names: str) -> None:
        self._node = node
        self.graphs: list[Any] = [node.attributes.get(name) for name in names]
        if not all(isinstance(graph, onnx.GraphProto) for graph in self.graphs):
            raise Error(f"it needs a graph as {' and '.join(names)}")
        self._captured = node.around.captured(self.graphs)
        draws = any(onnx_file.may_draw(graph) for graph in self.graphs)
        self.fixed: Values = [node.around.seed() if draws else None, *self._captured.values()]

    def evaluate(
        self,
        fixed: Values,
        inputs: Sequence[Any] = (),
        iteration: Dim | None = None,
        graph: int = 0,
    ) -> Values:
        """`fixed` starts with this object's, as seen from the function that is being built."""
        node, proto, seed = self._node, self.graphs[graph], fixed[0]
        if len(proto.input) != len(inputs):
            raise Error(f"its graph takes {len(proto.input)} inputs, and gets {len(inputs)}")
        if seed is not None and iteration is not None:
            seed = node.compute([1], _next_seed, seed, [iteration])
        given = dict(zip(self._captured, fixed[1:])) | {
            x.name: y for x, y in zip(proto.input, inputs)
        }
        return node.around.evaluate(proto, given, seed)


def _next_seed(index: Sequence[Expr], seed: Expr, iteration: list[Expr]) -> Expr:
    wide, step = seed[0].astype("uint64"), (iteration[0] + 1).astype("uint64")
    return (wide * tirx.const(_SEED_STEP, "uint64") + step).astype("int64")


@operator("If", folds=False)
def if_(node: Node) -> Values:
    nested = Nested(node, "then_branch", "else_branch")
    bodies = [lambda fixed, n=n: nested.evaluate(fixed, graph=n) for n in (0, 1)]
    if (known := routines.truth(node.given(0))) is not None:
        return bodies[0 if known else 1](nested.fixed)
    condition = node.cast(node.scalar(0, "condition"), "bool")
    attempts = [_attempt(node, nested.fixed, body) for body in bodies]
    branches = [x for x in attempts if isinstance(x, Routine)]
    if not branches:
        for body in bodies:
            routines.branch(node, nested.fixed, body)  # notes the refusals
    if len(branches) == 1:
        # Sizes that suit one branch often do not suit the other, which is then never taken.
        taken = attempts.index(branches[0])
        cause = f"the branch that it takes cannot run: {attempts[1 - taken]}"
        warn(f"node {node.name!r} (If): one branch cannot run: {attempts[1 - taken]}")
        value = looping.as_fact(node, condition)
        node.require(value if taken else 1 - value, cause.rstrip("- "))
        return bodies[taken](nested.fixed)
    ranks = [[len(form.dims or ()) for form in x.results if not form.is_sequence] for x in branches]
    if ranks[0] != ranks[1] and isinstance(test := node.given(0), sizes.Sizes):
        # PyTorch guards a squeeze so. The size is taken to be 1, as when the model was exported.
        require_equal(node.builder, [test.values.item()], [1], node.name)
        return bodies[0](nested.fixed)
    if ranks[0] != ranks[1]:
        is_true = node.guess(looping.as_fact(node, condition), True, node.proto.input[0])
        return bodies[0 if is_true else 1](nested.fixed)
    return routines.either(node, condition, nested.fixed, branches)


def _attempt(node: Node, fixed: Values, body: Callable[[Values], Values]) -> Routine | str:
    """The branch, or why it is invalid."""
    with node.around.tentatively() as faults:
        try:
            routine = routines.branch(node, fixed, body)
        except Incomplete:
            if not faults:
                raise
    return faults[0] if faults else routine


@operator("Loop", folds=False, limits="Only the first iteration may change a state's rank.")
def loop(node: Node) -> Values:
    nested, states = Nested(node, "body"), list(node.inputs[2:])
    if any(state is None for state in states) or len(nested.graphs[0].output) <= len(states):
        raise Error("each state needs an initial value, and an output of the body")
    trips = computed.MAX_SIZE if node.given(0) is None else node.size(0, "trip count")
    trips = min(trips, computed.MAX_SIZE) if is_static(trips) else trips
    starts = constant(True) if node.given(1) is None else node.scalar(1, "condition")

    def step(iteration: Dim, fixed: Values, values: Values) -> Turn:
        number = sizes.Sizes(sizes.objects([iteration]).reshape(()), "int64")
        goes_on, *results = nested.evaluate(fixed, [number, constant(True), *values], iteration)
        return Turn(goes_on, results[: len(states)], results[len(states) :])

    count = node.as_size(computed.larger(trips, 0))
    try:
        return looping.loop(node, count, starts, nested.fixed, states, step)
    except RanksDiffer:
        return looping.peeled(node, count, starts, nested.fixed, states, step)


def _row(node: Node, data: Expr, axis: int, position: Dim) -> Expr:
    dims = dims_of(data)
    return viewed(node.builder, part(node, data, axis, position, 1), dims[:axis] + dims[axis + 1 :])


def _same_lengths(node: Node, tensors: Sequence[Expr], axes: Sequence[int]) -> tuple[Dim, Values]:
    length, conformed = dims_of(tensors[0])[axes[0]], []
    for tensor, axis in zip(tensors, axes):
        dims = dims_of(tensor)
        conformed.append(node.conform(tensor, [*dims[:axis], length, *dims[axis + 1 :]], "input"))
    return length, conformed


@operator("Scan", folds=False, limits="The input sequence_lens of operator set 8 is refused.")
def scan(node: Node) -> Values:
    nested = Nested(node, "body")
    if node.opset >= 9:
        return _scan(node, nested, nested.fixed, node.tensors())
    if node.given(0) is not None:
        raise Error("sequence_lens is not supported")
    # In operator set 8, every tensor has a batch axis in front.
    tensors = [node.required(n, "operand") for n in range(1, len(node.inputs))]
    batch, tensors = _same_lengths(node, tensors, [0] * len(tensors))
    held = len(nested.fixed)

    def step(number: Dim, fixed: Values, states: Values) -> Turn:
        rows = [_row(node, tensor, 0, number) for tensor in fixed[held:]]
        return Turn(constant(True), [], _scan(node, nested, fixed[:held], rows))

    return looping.loop(node, batch, constant(True), [*nested.fixed, *tensors], [], step)


def _scan(node: Node, nested: Nested, around: Values, tensors: Sequence[Expr]) -> Values:
    count, outputs = node.integer("num_scan_inputs", 0), len(nested.graphs[0].output)
    if not 1 <= count <= len(tensors) or outputs < len(tensors) - count:
        raise Error(f"num_scan_inputs is {count}, which does not fit its inputs and its body")
    states, scanned = list(tensors[:-count]), tensors[-count:]
    given = node.integers("scan_input_axes", count, 0)
    axes = [node.axes([axis], x.ty.ndim)[0] for axis, x in zip(given, scanned)]
    backwards = node.integers("directions" if node.opset < 9 else "scan_input_directions", count, 0)
    length, scanned = _same_lengths(node, scanned, axes)

    def step(number: Dim, fixed: Values, values: Values) -> Turn:
        places = [length - 1 - number if is_reversed else number for is_reversed in backwards]
        rows = [_row(node, *triple) for triple in zip(fixed[len(around) :], axes, places)]
        results = nested.evaluate(fixed, [*values, *rows], number)
        return Turn(constant(True), results[: len(states)], results[len(states) :])

    results = looping.loop(node, length, constant(True), [*around, *scanned], states, step)
    stacks = results[len(states) :]
    flips, places = (
        node.integers(f"scan_output_{x}", len(stacks), 0) for x in ("directions", "axes")
    )
    for n, (stack, is_reversed, place) in enumerate(zip(stacks, flips, places), len(states)):
        (axis,), rank = node.axes([place], stack.ty.ndim), stack.ty.ndim
        stack = node.emit(relax.op.flip(stack, 0)) if is_reversed else stack
        order = [*range(1, axis + 1), 0, *range(axis + 1, rank)]
        results[n] = node.emit(relax.op.permute_dims(stack, order)) if axis else stack
    return results
