"""The range of a tensor, in two steps, and the scale or zero point that spreads it over a byte."""

from collections.abc import Callable

from tvm import tirx

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Primitive
from tvm_ext.schedules.common import scalar_steps
from tvm_ext.schedules.cpu.micro.registers import across_lanes
from tvm_ext.schedules.dsl.builder import Builder, Memory, cast, constant, like
from tvm_ext.schedules.dsl.index import Expr, Index, ceil_div, clamp, product, round_up
from tvm_ext.schedules.dsl.kernel import Choice
from tvm_ext.schedules.dsl.vector_math import at_least, at_most
from tvm_ext.schedules.gpu import folding
from tvm_ext.schedules.gpu.builder import GpuBuilder, builder_for, guarded

_BYTE_SPAN = 255
_CHAINS = 4  # vectors side by side, since each maximum waits for the one before it


def _extremes(
    k: Builder, data: Memory, first: Index, count: Index, machine: Machine
) -> tuple[Expr, Expr]:
    """The least and the largest of those elements and zero. NaN is passed over."""
    width = 1 if machine.is_gpu else _CHAINS * machine.lanes("float32")
    low, high = (k.variable(constant(0, "float32", width)) for _ in range(2))
    for at, lanes in k.vectors(count, width):
        value = k.let(lanes.keep(data.load(first + at, lanes), 0))
        low.set(at_most(low.value, value))
        high.set(at_least(high.value, value))
    return across_lanes(k, low.value, at_most), across_lanes(k, high.value, at_least)


def of_parts(problem: Primitive, machine: Machine, choice: Choice) -> tirx.PrimFunc:
    """A row for each part of the tensor, with its two extremes."""
    k, (spec,), (parts, _) = builder_for(machine), problem.inputs, problem.output.shape
    data, output = k.parameter("data", spec), k.parameter("output", problem.output)
    total = k.let(product(k.sizes(spec.shape)))
    length = k.let(round_up(ceil_div(total, parts), _CHAINS * machine.lanes("float32")))
    if isinstance(k, GpuBuilder):
        _in_blocks(k, data, output, total, folding.split(k, machine, parts, length, k.threads))
        return k.finish()
    for part in k.each(parts):
        count = k.let(clamp(total - part * length, 0, length))
        for side, value in enumerate(_extremes(k, data, k.let(part * length), count, machine)):
            output[part * 2 + side] = value
    return k.finish()


def _in_blocks(
    k: GpuBuilder, data: Memory, output: Memory, total: Index, cut: folding.Split
) -> None:
    def terms(part: Index) -> Callable[[Index], folding.State]:
        def term(at: Index) -> folding.State:
            at = k.index(k.let(part * cut.length + at))
            return [k.let(guarded(at < total, data[at]))] * 2

        return term

    def across(thread: Index, group: int, state: folding.State) -> folding.State:
        return [
            k.reduce(thread, group, [x], pick)[0] for x, pick in zip(state, (at_most, at_least))
        ]

    def write(part: Index, state: folding.State) -> None:
        output[part * 2], output[part * 2 + 1] = state

    zeros = [constant(0, "float32")] * 2
    how = folding.Fold(zeros, lambda a, b: [at_most(a[0], b[0]), at_least(a[1], b[1])], across)
    folding.fold(k, cut, how, terms, write)


def spread(problem: Primitive, machine: Machine, choice: Choice) -> tirx.PrimFunc:
    """From the parts' extremes to the scale, or if the result is a byte to the zero point."""
    k, (spec,) = builder_for(machine), problem.inputs
    data, output = k.parameter("extremes", spec), k.parameter("output", problem.output)
    for _ in k.each(1, threaded=False):
        low, high = _extremes(k, data, 0, product(spec.shape), machine)
        span = k.let(high - low)
        is_flat = tirx.EQ(span, like(span, 0))
        scale = k.let(tirx.Select(is_flat, like(span, 1), span / like(span, _BYTE_SPAN)))
        if problem.output.dtype == "float32":
            output[0] = scale
        else:
            zero = k.let(scalar_steps.value(k, "round", [tirx.abs(low) / scale]))
            output[0] = cast(at_most(zero, like(zero, _BYTE_SPAN)), "int32")
    return k.finish()
