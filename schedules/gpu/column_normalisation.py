"""A normalisation over axes in the middle, such as the channels of an image or of a waveform.

Neighbouring threads take neighbouring columns, so that their reads coalesce, and several such rows
of threads share the columns' elements.
"""

import functools
import operator
from collections.abc import Iterator

from tvm import tirx

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import ColumnNormalisation, accumulator_dtype
from tvm_ext.schedules.common.elementwise import Epilogue
from tvm_ext.schedules.dsl.builder import SCALAR, constant, like
from tvm_ext.schedules.dsl.index import Expr, Index, ceil_div, dot, minimum, product
from tvm_ext.schedules.dsl.kernel import Choice, Kernel
from tvm_ext.schedules.gpu.builder import GpuBuilder, within

_COLUMNS = 16  # in a block


def build(problem: ColumnNormalisation, machine: Machine, choice: Choice) -> Kernel:
    k, spec = GpuBuilder(machine), problem.output
    data, shape = k.parameter("data", spec), k.sizes(spec.shape)
    programs = [problem.epilogue, *[problem.further] * bool(problem.further.steps)]
    epilogues = [Epilogue(k, program) for program in programs]
    outputs = [k.parameter("output", spec) for _ in programs]
    before, middle, after = (
        shape[: problem.axis],
        shape[problem.axis : problem.end],
        shape[problem.end :],
    )
    outer, length, inner = (k.let(product(x)) for x in (before, middle, after))
    zero, parts = constant(0, accumulator_dtype(spec.dtype)), k.threads // _COLUMNS

    def positions(thread: Index) -> Iterator[Index]:
        for turn in k.loop(ceil_div(length, parts)):
            at = k.let(turn * parts + thread // _COLUMNS)
            for _ in k.when(within(at, length, parts)):
                yield at

    def mean(thread: Index, start: Index, centre: Expr, squared: bool) -> Expr:
        total, cells = k.variable(zero), k.shared(k.threads, str(zero.ty))
        for at in positions(thread):
            term = k.let(data[start + at * inner] - centre)
            total.add(term * term if squared else term)
        cells[thread] = total.value
        k.barrier()
        totals = (cells[n * _COLUMNS + thread % _COLUMNS] for n in range(parts))
        return k.let(functools.reduce(operator.add, totals) / like(zero, length))

    for _ in k.when(outer * inner > 0):
        for block, thread in k.launch(ceil_div(outer * inner, _COLUMNS)):
            # Spare threads repeat the last column, since every thread must reach the barriers.
            number = k.let(block * _COLUMNS + thread % _COLUMNS)
            row, column = k.unravel(k.let(minimum(number, outer * inner - 1)), [outer, inner])
            start = k.index(k.let(row * length * inner + column))
            # Distances from the first element keep their digits in a column that is far from zero.
            first = k.let(data[start])
            centre = k.let(first + mean(thread, start, first, squared=False))
            variance = mean(thread, start, centre, squared=True)
            scale = k.let(like(zero, 1) / tirx.sqrt(variance + like(zero, problem.epsilon)))
            leading, trailing = k.unravel(row, before), k.unravel(column, after)
            for _ in k.when(number < outer * inner):
                for at in positions(thread):
                    place = [*leading, *k.unravel(at, middle), *trailing]
                    value = (data[start + at * inner] - centre) * scale
                    for epilogue, output in zip(epilogues, outputs):
                        offsets = [k.index(dot(place, strides)) for strides in epilogue.strides]
                        value = k.let(epilogue.apply(value, SCALAR, offsets, [0] * len(offsets)))
                        output[start + at * inner] = value
    return Kernel(k.finish())
