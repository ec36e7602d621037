"""Contractions that are bound by memory: one thread, or a group of them, for each output.

A group shares a sum that runs along memory, so that its reads coalesce. A long sum with few outputs
is cut into pieces, which a second kernel adds.
"""

import functools
import operator
from collections.abc import Callable

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Contraction
from tvm_ext.schedules.common.einsum_nest import Nest, Operands
from tvm_ext.schedules.dsl.builder import SCALAR, constant
from tvm_ext.schedules.dsl.index import Index, product
from tvm_ext.schedules.dsl.kernel import Choice, Kernel
from tvm_ext.schedules.gpu import folding
from tvm_ext.schedules.gpu.builder import WARP, GpuBuilder

# Reasoned, not measured on a real GPU: a whole block shares only a long sum.
_LONG_SUM = 1024
_BY_THE_RUN = 0  # the number of pieces, where it follows from symbolic sizes


def choices(problem: Contraction, machine: Machine) -> list[Choice]:
    nest = Nest(problem)
    outputs, length = max(1, nest.nominal(nest.result)), nest.nominal(nest.summed)
    along_memory = max(nest.inputs, key=nest.nominal)[-1:] in nest.summed
    usual = 1
    if along_memory and length >= WARP:
        are_few = outputs * WARP < folding.busy_threads(machine)
        usual = machine.threads if are_few and length >= _LONG_SUM else WARP
        if machine.is_on_cpu and not are_few:
            usual = 1  # there, adding up a group costs more than its reads save
    groups = dict.fromkeys([usual, 1, WARP, machine.threads] if nest.summed else [1])

    def pieces(group: int) -> int:
        is_static = nest.is_static(nest.result + nest.summed) or not nest.summed
        return folding.pieces(machine, outputs, length, group) if is_static else _BY_THE_RUN

    return [{"group": group, "pieces": pieces(group)} for group in groups]


def build(problem: Contraction, machine: Machine, choice: Choice) -> Kernel:
    nest, k, group, pieces = Nest(problem), GpuBuilder(machine), choice["group"], choice["pieces"]
    io, kept = Operands(k, nest), nest.loops(nest.result)
    summed = nest.loops(sorted(nest.summed, key=max(nest.inputs, key=nest.nominal).rfind))
    outputs, length = (k.let(product(io.extents(loops))) for loops in (kept, summed))
    cut = (
        folding.split(k, machine, outputs, length, group)
        if pieces == _BY_THE_RUN
        else folding.Split(
            outputs, length, group, pieces, pieces * product(k.sizes(problem.output.shape))
        )
    )

    def terms(output: Index) -> Callable[[Index], folding.State]:
        place = k.unravel(output, io.extents(kept))
        starts = [k.let(io.offset(n, kept, place)) for n in range(len(io.inputs))]

        def term(position: Index) -> folding.State:
            at = k.unravel(position, io.extents(summed))
            factors = (x[starts[n] + io.offset(n, summed, at)] for n, x in enumerate(io.inputs))
            return [functools.reduce(operator.mul, factors)]

        return term

    def write(output: Index, state: folding.State) -> None:
        io.write(io.locate(kept, k.unravel(output, io.extents(kept))), "", 0, state[0], SCALAR)

    how = folding.of_values(k, constant(0, nest.dtype), operator.add)
    if not summed and pieces == group == 1:
        how = how._replace(combine=lambda _, term: term)  # a copy keeps the sign of a zero
    folding.fold(k, cut, how, terms, write)
    return Kernel(k.finish())
