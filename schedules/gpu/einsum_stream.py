"""Contractions that are bound by memory: one thread, or a group of them, for each output.

A group shares a sum that runs along memory, so that its reads coalesce. A long sum with few outputs
is cut into pieces, which a second kernel adds.
"""

import functools
import operator

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Contraction
from tvm_ext.schedules.common.einsum_nest import Nest, Operands
from tvm_ext.schedules.dsl.builder import SCALAR, constant
from tvm_ext.schedules.dsl.index import Expr, Index, ceil_div, clamp, maximum, product
from tvm_ext.schedules.dsl.kernel import Choice, Kernel
from tvm_ext.schedules.gpu.builder import WARP, GpuBuilder

_MAX_PIECES = 256
# Reasoned, not measured on a real GPU. Threads beyond those that fill the device hide the wait for
# memory; a whole block shares only a long sum; and a piece leaves each thread enough terms.
_OVERSUBSCRIPTION, _LONG_SUM, _MIN_TERMS = 4, 1024, 32


def choices(problem: Contraction, machine: Machine) -> list[Choice]:
    nest = Nest(problem)
    outputs, length = max(1, nest.nominal(nest.result)), nest.nominal(nest.summed)
    busy = machine.cores * machine.threads * _OVERSUBSCRIPTION
    along_memory = max(nest.inputs, key=nest.nominal)[-1:] in nest.summed
    usual = 1
    if along_memory and length >= WARP:
        usual = machine.threads if outputs * WARP < busy and length >= _LONG_SUM else WARP
    groups = dict.fromkeys([usual, 1, WARP, machine.threads] if nest.summed else [1])

    def pieces(group: int) -> int:
        to_fill_device, to_repay = busy // (outputs * group), length // (_MIN_TERMS * group)
        return clamp(min(to_fill_device, to_repay), 1, _MAX_PIECES)

    return [{"group": group, "pieces": pieces(group)} for group in groups]


def build(problem: Contraction, machine: Machine, choice: Choice) -> Kernel:
    nest, k, group, pieces = Nest(problem), GpuBuilder(machine), choice["group"], choice["pieces"]
    io, kept = Operands(k, nest), nest.loops(nest.result)
    summed = nest.loops(sorted(nest.summed, key=max(nest.inputs, key=nest.nominal).rfind))
    outputs, length = (k.let(product(io.extents(loops))) for loops in (kept, summed))
    partial = (
        k.workspace(pieces * product(k.sizes(problem.output.shape)), nest.dtype)
        if pieces > 1
        else None
    )

    def write(output: Index, value: Expr) -> None:
        io.write(io.locate(kept, k.unravel(output, io.extents(kept))), "", 0, value, SCALAR)

    for _ in k.when(outputs > 0):
        for block, thread in k.launch(ceil_div(pieces * outputs, k.threads // group)):
            item = k.let(block * (k.threads // group) + thread // group)
            piece, output = k.unravel(item, [pieces, outputs])
            total, exists = k.variable(constant(0, nest.dtype)), item < pieces * outputs
            for _ in k.when(exists):
                place = k.unravel(output, io.extents(kept))
                starts = [k.let(io.offset(n, kept, place)) for n in range(len(io.inputs))]
                first, stride = k.let(piece * group + thread % group), pieces * group
                turns = length if stride == 1 else ceil_div(maximum(length - first, 0), stride)
                for turn in k.loop(turns):
                    at = k.unravel(k.let(first + turn * stride), io.extents(summed))
                    factors = (
                        x[starts[n] + io.offset(n, summed, at)] for n, x in enumerate(io.inputs)
                    )
                    term = functools.reduce(operator.mul, factors)
                    total.set(total.value + term if summed else term)
            (value,) = k.reduce(thread, group, [total.value], operator.add)
            for _ in k.when(exists & (thread % group < 1)):
                if partial:
                    partial[item] = value
                else:
                    write(output, value)
    if partial:
        for output in k.each(outputs):
            total = k.variable(constant(0, nest.dtype))
            for piece in k.loop(pieces):
                total.add(partial[piece * outputs + output])
            write(output, total.value)
    return Kernel(k.finish())
