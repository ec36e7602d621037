"""The operators of sequences and of optional values."""

import math
from collections.abc import Sequence
from typing import Any

from tvm import relax, te, tirx

from tvm_ext.errors import Error
from tvm_ext.frontend.graphs.writing import DOMAIN
from tvm_ext.frontend.onnx import looping, sequences
from tvm_ext.frontend.onnx.concat import joined
from tvm_ext.frontend.onnx.node import Node, common_dtype, dtype_with_code
from tvm_ext.frontend.onnx.operators import slicing
from tvm_ext.frontend.onnx.operators.control import Nested
from tvm_ext.frontend.onnx.operators.gathering import require_within
from tvm_ext.frontend.onnx.registry import operator
from tvm_ext.frontend.onnx.routines import Values
from tvm_ext.frontend.onnx.sequences import Listed, Optional, Ragged
from tvm_ext.frontend.onnx.sizes import Sizes, objects, of
from tvm_ext.ir import computed, ordering
from tvm_ext.ir.computed import choose, larger
from tvm_ext.ir.ordering import viewed
from tvm_ext.ir.signature import DTYPES
from tvm_ext.ir.tensors import Dim, Expr, as_expr, constant, dims_of, dtype_of, is_static

# More parts than this are not worth a kernel each.
_MAX_LISTED = 256
_ONE_RANK = "If its length or a position is known only at run time, its tensors need one rank."


def _sequence(node: Node) -> Listed | Ragged:
    if not isinstance(found := node.given(0), Listed | Ragged):
        raise Error("its first input must be a sequence")
    return found


def _position(node: Node, given: Dim, length: Dim, extra: int = 0) -> Dim:
    """Counted from the front, and checked. An insertion has one `extra` place."""
    outside = larger(given - (length - 1 + extra), -length - given)
    node.require(outside, "its position lies outside the sequence")
    return node.as_size(choose(as_expr(given) < 0, given + length, given))


@operator("SequenceConstruct", "SequenceEmpty", folds=False)
def construct(node: Node) -> Listed:
    if node.op_type == "SequenceEmpty":
        return Listed((), node.dtype("dtype", "float32"))
    items = node.tensors()
    return Listed(tuple(items), common_dtype(items, DTYPES))


@operator("SequenceLength", folds=False)
def length(node: Node) -> Any:
    return of(objects([_sequence(node).length]).reshape(()))


@operator("SequenceAt", folds=False, limits=_ONE_RANK)
def at(node: Node) -> Expr:
    sequence = _sequence(node)
    return _element(node, sequence, _position(node, node.size(1, "position"), sequence.length))


def _element(node: Node, sequence: Listed | Ragged, position: Dim) -> Expr:
    if isinstance(sequence, Listed) and is_static(position):
        return sequence.items[position]
    whole = sequences.ragged(node, sequence)
    first, dims = sequences.offset(node, whole, position), sequences.sizes_at(node, whole, position)
    return viewed(node.builder, slicing.part(node, whole.flat, 0, first, math.prod(dims)), dims)


def _spliced(node: Node, whole: Expr, first: Dim, removed: Dim, added: Sequence[Expr]) -> Expr:
    rest = node.as_size(dims_of(whole)[0] - first - removed)
    before, after = (
        slicing.part(node, whole, 0, *x) for x in ((0, first), (first + removed, rest))
    )
    return joined(node, [before, *added, after], 0)


@operator("SequenceInsert", folds=False, limits=_ONE_RANK)
def insert(node: Node) -> Listed | Ragged:
    sequence, item = _sequence(node), node.required(1, "tensor")
    if node.given(2) is None:
        return _inserted(node, sequence, item, None)
    position = _position(node, node.size(2, "position"), sequence.length, extra=1)
    return _inserted(node, sequence, item, position)


def _inserted(
    node: Node, old: Listed | Ragged, item: Expr, position: Dim | None
) -> Listed | Ragged:
    """Without a position, at the end."""
    if dtype_of(item) != old.dtype:
        raise Error(f"a sequence of {old.dtype} cannot take {dtype_of(item)}")
    if isinstance(old, Listed) and (position is None or is_static(position) or not old.items):
        cut = position if is_static(position) else old.length
        return Listed((*old.items[:cut], item, *old.items[cut:]), old.dtype)
    old, new = sequences.ragged(node, old), sequences.ragged(node, Listed((item,), old.dtype))
    shared = sequences.common(
        old.shared, new.shared, "the tensors of a sequence whose length varies"
    )
    if position is None:
        pairs = ((old.flat, new.flat), (old.table, new.table))
        return Ragged(joined(node, pairs[0], 0), joined(node, pairs[1], 0), shared)
    flat = _spliced(node, old.flat, sequences.offset(node, old, position), 0, [new.flat])
    return Ragged(flat, _spliced(node, old.table, position, 0, [new.table]), shared)


@operator("SequenceErase", folds=False, limits=_ONE_RANK)
def erase(node: Node) -> Listed | Ragged:
    old = _sequence(node)
    position = _position(
        node, -1 if node.given(1) is None else node.size(1, "position"), old.length
    )
    if isinstance(old, Listed) and is_static(position):
        return Listed(old.items[:position] + old.items[position + 1 :], old.dtype)
    old = sequences.ragged(node, old)
    first, dims = sequences.offset(node, old, position), sequences.sizes_at(node, old, position)
    flat = _spliced(node, old.flat, first, math.prod(dims), [])
    return Ragged(flat, _spliced(node, old.table, position, 1, []), old.shared)


def _layout(node: Node, lengths: Expr, total: Dim) -> tuple[Expr, Expr]:
    """For each position along an axis that is cut into `lengths`: its part's start and length."""
    ends = node.emit(relax.op.cumsum(lengths, 0))

    def parts_before(index: Sequence[Expr], limits: Expr) -> Expr:
        number = te.reduce_axis((0, limits.shape[0]))
        return te.sum((limits[number] <= index[0]).astype("int64"), number)

    owners = node.compute([total], parts_before, ends)
    counts = node.compute([total], lambda at, n, sizes: sizes[n[at]], owners, lengths)
    return node.compute([total], lambda at, n, x, c: x[n[at]] - c[at], owners, ends, counts), counts


def _flat_places(node: Node, lengths: Expr, dims: Sequence[Dim], axis: int) -> Expr:
    """Where each element of a tensor lies once its parts along `axis` are laid end to end."""
    outer, inner = math.prod(dims[:axis]), math.prod(dims[axis + 1 :])

    def place(index: Sequence[Expr], starts: Expr, counts: Expr, sizes: list[Expr]) -> Expr:
        row, at, column = index
        return (starts[at] * sizes[0] + row * counts[at] + at - starts[at]) * sizes[1] + column

    starts, counts = _layout(node, lengths, dims[axis])
    return node.compute([outer, dims[axis], inner], place, starts, counts, [outer, inner])


@operator("ConcatFromSequence", folds=False)
def concat(node: Node) -> Expr:
    sequence, is_stack, bb = _sequence(node), node.integer("new_axis", 0), node.builder
    node.require(1 - sequence.length, "its sequence is empty")
    if isinstance(sequence, Listed):
        axis = node.axis(0, sequence.items[0].ty.ndim + is_stack)
        items = [
            node.emit(relax.op.expand_dims(x, axis)) if is_stack else x for x in sequence.items
        ]
        return joined(node, items, axis)
    rank, dims = len(sequence.shared), sequences.sizes_at(node, sequence, 0)
    axis = node.axis(0, rank + is_stack)
    for n, known in enumerate(sequence.shared):
        if known is None and (is_stack or n != axis):
            gaps = node.compute(
                [sequence.length], lambda at, x, n=n: x[at[0], n + 1] - x[0, n + 1], sequence.table
            )
            require_within(node, gaps, 0, f"its tensors differ in size along axis {n}")
    if is_stack or sequence.shared[axis] is not None:
        stack = viewed(bb, sequence.flat, [sequence.length, *dims])
        order = [*range(1, axis + 1), 0, *range(axis + 1, rank + 1)]
        stack = node.emit(relax.op.permute_dims(stack, order)) if axis else stack
        merged = [] if is_stack else [*dims[:axis], sequence.length * dims[axis], *dims[axis + 1 :]]
        return stack if is_stack else viewed(bb, stack, merged)
    lengths = node.compute([sequence.length], lambda at, x: x[at[0], axis + 1], sequence.table)
    (dims[axis],) = computed.read_counts(bb, node.emit(relax.op.sum(lengths, keepdims=True)))
    if axis == 0:
        return viewed(bb, sequence.flat, dims)
    places = _flat_places(node, lengths, dims, axis)
    return viewed(
        bb, node.compute(dims_of(places), lambda at, x, n: x[n[at]], sequence.flat, places), dims
    )


@operator("SplitToSequence", folds=False)
def split(node: Node) -> Listed | Ragged:
    data, given = node.required(0, "data"), node.optional(1)
    axis, dims = node.axis(0, data.ty.ndim), dims_of(data)
    size, drops_axis = dims[axis], given is None and not node.integer("keepdims", 1)
    if given is not None and given.ty.ndim:
        if is_static(count := dims_of(given)[0]) and count <= _MAX_LISTED:
            return Listed(tuple(slicing.parts(node, data, axis, node.sizes(1))), dtype_of(data))
        if node.around.filling(node.proto.input[1]) == 1:
            node.require(
                larger(count - size, size - count), "its lengths do not add up to the axis"
            )
            return _single_steps(node, data, axis, drops_axis=False)
        lengths = node.cast(given, "int64")
        require_within(node, lengths, size, "a length is negative or reaches past the tensor")
        (total,) = computed.read(node.builder, node.emit(relax.op.sum(lengths)))
        node.require(larger(total - size, size - total), "its lengths do not add up to the axis")
        return _cut(node, data, axis, lengths)
    chunk = 1 if given is None else node.size(1, "length of a part")
    node.require(1 - chunk, "the length of a part must be positive")
    count = node.as_size(larger(size + chunk - 1, 0) // larger(chunk, 1))
    others = dims[:axis] + dims[axis + 1 :]
    if is_static(count, size, chunk) and count <= _MAX_LISTED:
        items = slicing.parts(
            node, data, axis, [min(chunk, size - n * chunk) for n in range(count)]
        )
        items = [viewed(node.builder, x, others) if drops_axis else x for x in items]
        return Listed(tuple(items), dtype_of(data))
    if is_static(chunk) and chunk == 1:
        return _single_steps(node, data, axis, drops_axis)
    lengths = node.compute(
        [count], lambda at, n: tirx.min(n[0], n[1] - at[0] * n[0]), [chunk, size]
    )
    return _cut(node, data, axis, lengths)


def _single_steps(node: Node, data: Expr, axis: int, drops_axis: bool) -> Ragged:
    """Parts of the length 1, whose sizes all stay known."""
    dims = dims_of(data)
    order = [axis, *range(axis), *range(axis + 1, len(dims))]
    flat = viewed(node.builder, relax.op.permute_dims(data, order), [math.prod(dims)])
    shared = [*dims[:axis], *[1] * (not drops_axis), *dims[axis + 1 :]]
    row = Sizes(objects([math.prod(shared), *shared]), "int64").tensor(node.builder)
    table = node.emit(relax.op.broadcast_to(row, [dims[axis], 1 + len(shared)]))
    return Ragged(flat, table, tuple(shared))


def _cut(node: Node, data: Expr, axis: int, lengths: Expr) -> Ragged:
    dims = dims_of(data)
    flat = viewed(node.builder, data, [math.prod(dims)])
    flat = ordering.scattered(
        node.builder, flat, 1, _flat_places(node, lengths, dims, axis), flat, "update"
    )

    def entry(index: Sequence[Expr], counts: Expr, sizes: list[Expr]) -> Expr:
        own = [*sizes[:axis], counts[index[0]], *sizes[axis + 1 :]]
        result = math.prod(own)
        for column, size in enumerate(own, 1):
            result = tirx.Select(tirx.EQ(index[1], as_expr(column)), size, result)
        return result

    table = node.compute([dims_of(lengths)[0], 1 + len(dims)], entry, lengths, dims)
    return Ragged(flat, table, (*dims[:axis], None, *dims[axis + 1 :]))


@operator("SequenceMap", folds=False)
def map_(node: Node) -> Values:
    nested, count = Nested(node, "body"), _sequence(node).length
    operands, held = list(node.inputs), len(nested.fixed)
    for other in (x for x in operands if isinstance(x, Listed | Ragged)):
        node.require(
            larger(other.length - count, count - other.length), "its sequences differ in length"
        )
    kinds = [info.type.tensor_type.elem_type for info in nested.graphs[0].output]
    results: Values = [Listed((), dtype_with_code(kind)) for kind in kinds]

    def step(number: Dim, fixed: Values, states: Values) -> looping.Turn:
        is_mapped = [isinstance(x, Listed | Ragged) for x in fixed[held:]]
        inputs = [_element(node, x, number) if y else x for x, y in zip(fixed[held:], is_mapped)]
        outputs = nested.evaluate(fixed, inputs, number)
        tensors = [x.tensor(node.builder) if isinstance(x, Sizes) else x for x in outputs]
        longer = [_inserted(node, *pair, None) for pair in zip(states, tensors)]
        return looping.Turn(constant(True), longer, [])

    if not is_static(count):
        return looping.loop(node, count, constant(True), [*nested.fixed, *operands], results, step)
    for number in range(count):
        results = step(number, [*nested.fixed, *operands], results).states
    return results


@operator(
    "Optional", folds=False, limits="An optional value cannot leave a run-time branch or loop."
)
def optional(node: Node) -> Optional:
    return Optional(node.given(0))


@operator("OptionalGetElement", "OptionalHasElement", folds=False)
def content(node: Node) -> Any:
    given = node.given(0)
    found = given.content if isinstance(given, Optional) else given
    if node.op_type == "OptionalHasElement":
        return constant(found is not None)
    if found is None:
        raise Error("its input holds nothing")
    return found


@operator("SequenceIn", domain=DOMAIN, folds=False)
def sequence_in(node: Node) -> Ragged:
    flat, table = node.tensors()
    return Ragged(flat, table, (None,) * (dims_of(table)[1] - 1))


@operator("ValueOut", domain=DOMAIN, folds=False)
def value_out(node: Node) -> Any:
    value = node.given(0)
    if (value := value.content if isinstance(value, Optional) else value) is None:
        raise Error("an optional output has to be present")
    if not isinstance(value, Listed | Ragged):
        return value
    whole = sequences.ragged(node, value)
    return [whole.flat, whole.table]
