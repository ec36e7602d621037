"""Layer, instance and group normalisation: a row is read from memory once, and twice from cache."""

import itertools
import operator

from tvm import tirx

from tvm_ext.hardware.machine import Machine
from tvm_ext.ir.equation import spare_labels
from tvm_ext.problems import Contraction, Normalisation, RootMeanSquare
from tvm_ext.schedules.common.einsum_nest import Nest, Operands
from tvm_ext.schedules.cpu import driver
from tvm_ext.schedules.cpu.micro.registers import across_lanes
from tvm_ext.schedules.dsl.builder import (
    Builder,
    Lanes,
    Memory,
    cast,
    constant,
    element_type,
    splat,
    width_of,
)
from tvm_ext.schedules.dsl.index import Expr, Index, as_expr, ceil_div, product
from tvm_ext.schedules.dsl.kernel import Choice, Kernel
from tvm_ext.schedules.dsl.parts import shared

# Vectors in one chain of additions before it joins a float64 total, and chains side by side.
_CHAIN, _CHAINS = 32, 4


def build(problem: Normalisation, machine: Machine, choice: Choice) -> Kernel:
    spec = problem.output
    labels = "".join(itertools.islice(spare_labels(), len(spec.shape)))
    nest = Nest(Contraction((labels,), labels, (spec,), (False,), spec.dtype, problem.epilogue))
    k, width = Builder(choice), machine.lanes(nest.dtype)
    io = Operands(k, nest)
    outer = nest.loops(x for x in labels[: problem.axis] if x in nest.result)
    *inner, line = nest.loops(x for x in labels[problem.axis :] if x in nest.result)
    (data,), length = io.inputs, k.let(product(io.extents([*inner, line])))
    form = problem.epsilon, width, not isinstance(problem, RootMeanSquare)
    for item in driver.items(k, io.extents(outer), cycles=io.extent(labels) // 2):
        row, found = item.tile, k.scratch(2, nest.dtype)
        start = k.let(io.offset(0, outer, row))
        _statistics(k, data, as_expr(start), length, found, form)
        mean, scale = (splat(k.let(found[n]), width) for n in range(2))
        for place in k.grid(io.extents(inner)):
            first = k.let(start + io.offset(0, inner, place))
            target = io.locate([*outer, *inner], [*row, *place])
            for at, lanes in k.vectors(io.extent(line), width):
                data.prefetch(first + at + length, level=2)
                io.write(target, line, at, (data.load(first + at, lanes) - mean) * scale, lanes)
    return Kernel(k.finish())


@shared
def _statistics(
    k: Builder,
    data: Memory,
    start: Index,
    length: Index,
    found: Memory,
    form: tuple[float, int, bool],
) -> None:
    """Finds a row's mean, and the factor that gives it a variance of 1."""
    (epsilon, width, is_centred), mean = form, constant(0, found.dtype)
    if is_centred:
        mean = _mean(k, data, (start, length), splat(mean, width), squared=False)
    found[0] = mean = k.let(cast(mean, found.dtype))
    variance = _mean(k, data, (start, length), splat(mean, width), squared=True)
    found[1] = constant(1, "float64") / tirx.sqrt(variance + constant(epsilon, "float64"))


def _mean(k: Builder, data: Memory, row: tuple[Index, Index], centre: Expr, squared: bool) -> Expr:
    """The mean distance from `centre`, or the mean of its square."""
    (start, length), width, dtype = row, width_of(centre), element_type(centre)

    def term(value: Expr) -> Expr:
        distance = k.let(value - centre)
        return distance * distance if squared else distance

    total, span = k.variable(constant(0, "float64", width)), _CHAIN * _CHAINS * width
    for part in k.loop(ceil_div(length, span)):
        first, count = k.let(start + part * span), k.piece(length, span, part * span)
        chains = [k.variable(constant(0, dtype, width)) for _ in range(_CHAINS)]
        for at, vectors in k.runs(count // width, _CHAINS):
            for n, chain in enumerate(chains[:vectors]):
                chain.add(term(k.let(data.load(first + (at + n) * width, Lanes(width)))))
        tail = Lanes(width, k.let(count % width))
        for _ in k.when(tail.count > 0):  # type: ignore[operator]
            chains[0].add(tail.keep(term(k.let(data.load(first + count - tail.count, tail))), 0))
        for chain in chains:
            total.add(cast(chain.value, "float64"))
    return k.let(across_lanes(k, total.value, operator.add) / cast(as_expr(length), "float64"))
