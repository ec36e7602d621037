"""A cache that grows in place: a buffer with room to spare along one axis."""

from tvm import tirx

from tvm_ext.hardware.machine import Machine, item_bytes
from tvm_ext.problems import Primitive
from tvm_ext.runtime_rules.states import TOO_LONG
from tvm_ext.schedules.dsl import failure
from tvm_ext.schedules.dsl.builder import Builder, Memory
from tvm_ext.schedules.dsl.index import Index, as_expr, clamp, product
from tvm_ext.schedules.dsl.kernel import Choice


def _move(
    k: Builder, target: tuple[Memory, Index], source: tuple[Memory, Index], count: Index
) -> None:
    size = as_expr(count * item_bytes(target[0].dtype))
    for _ in k.when(size > 0):
        addresses = (memory.address(offset) for memory, offset in (target, source))
        k.emit(tirx.Evaluate(tirx.call_extern("handle", "memmove", *addresses, size)))


def store(problem: Primitive, machine: Machine, choice: Choice) -> tirx.PrimFunc:
    """Writes into its first input: so that the new rows end at the output's length, or from each
    sequence's own start. The output gets no values."""
    k, axis = Builder(), problem["axis"]
    buffer, new, *starts = (k.parameter("input", spec) for spec in problem.inputs)
    k.parameter("token", problem.output)
    shape, count = k.sizes(problem.inputs[0].shape), k.size(problem.inputs[1].shape[axis])
    (length,), room, row = k.sizes(problem.output.shape), shape[axis], product(shape[axis + 1 :])
    for _ in k.when(as_expr(length) > room):
        failure.fail(k, [TOO_LONG, length, ", and was made for ", room])
    for line in k.loop(product(shape[:axis])):
        first = starts[0][line // product(shape[1:axis])] if starts else length - count
        start = (line * room + clamp(first, 0, room - count)) * row
        _move(k, (buffer, k.let(start)), (new, line * count * row), count * row)
    return k.finish()


def held(problem: Primitive, machine: Machine, choice: Choice) -> tirx.PrimFunc:
    k, axis = Builder(), problem["axis"]
    buffer, _ = (k.parameter("input", spec) for spec in problem.inputs)
    output, shape = k.parameter("output", problem.output), k.sizes(problem.output.shape)
    pitch = product(k.sizes(problem.inputs[0].shape[axis:]))
    for line in k.each(product(shape[:axis])):
        count = k.let(product(shape[axis:]))
        _move(k, (output, line * count), (buffer, line * pitch), count)
    return k.finish()
