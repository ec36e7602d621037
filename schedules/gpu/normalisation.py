"""Layer, instance and group normalisation: a row is read from memory once, and twice from cache."""

import operator

from tvm import tirx

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Normalisation, accumulator_dtype, nominal
from tvm_ext.schedules.common.elementwise import Epilogue
from tvm_ext.schedules.dsl.builder import SCALAR, cast, constant, like
from tvm_ext.schedules.dsl.index import Expr, ceil_div, clamp, dot, product
from tvm_ext.schedules.dsl.kernel import Choice, Kernel
from tvm_ext.schedules.gpu import wide
from tvm_ext.schedules.gpu.builder import WARP, GpuBuilder

_LONG_ROW = 1024


def choices(problem: Normalisation, machine: Machine) -> list[Choice]:
    length = product(nominal(size, _LONG_ROW) for size in problem.output.shape[problem.axis :])
    groups = (machine.threads, WARP) if length >= _LONG_ROW else (WARP, machine.threads)
    return [{"group": group} for group in groups]


def build(problem: Normalisation, machine: Machine, choice: Choice) -> Kernel:
    k, group, spec = GpuBuilder(machine), choice["group"], problem.output
    data, epilogue = k.parameter("data", spec), Epilogue(k, problem.epilogue)
    output, shape = k.parameter("output", spec), k.sizes(spec.shape)
    rows, length = (k.let(product(x)) for x in (shape[: problem.axis], shape[problem.axis :]))
    zero = constant(0, accumulator_dtype(spec.dtype))
    for _ in k.when(rows * length > 0):
        for block, thread in k.launch(ceil_div(rows, k.threads // group)):
            # Spare groups repeat the last row, since every thread must reach the sums' barriers.
            row = k.let(block * (k.threads // group) + thread // group)
            place = (k.let(clamp(row, 0, rows - 1) * length), length), thread % group, group

            def mean(centre: Expr, squared: bool) -> Expr:
                total = k.variable(zero)
                for piece in wide.pieces(k, spec.dtype, *place):  # noqa: B023
                    for n, value in enumerate(piece.load(data, 0)):
                        term = k.let(tirx.Select(piece.exists(n), value - centre, zero))
                        total.add(term * term if squared else term)
                (whole,) = k.reduce(thread, group, [total.value], operator.add)  # noqa: B023
                return k.let(whole / cast(k.index(length), str(zero.ty)))

            # Distances from the first element keep their digits in a row that is far from zero.
            first = k.let(data[place[0][0]])
            centre = k.let(first + mean(first, squared=False))
            scale = k.let(
                like(zero, 1) / tirx.sqrt(mean(centre, True) + like(zero, problem.epsilon))
            )
            for _ in k.when(row < rows):
                for piece in wide.pieces(k, spec.dtype, *place):
                    results = []
                    for n, value in enumerate(piece.load(data, 0)):
                        at = k.unravel(
                            k.let(piece.start + clamp(piece.at + n, 0, length - 1)), shape
                        )
                        offsets = [k.index(dot(at, strides)) for strides in epilogue.strides]
                        value = (value - centre) * scale
                        results.append(epilogue.apply(value, SCALAR, offsets, [0] * len(offsets)))
                    piece.store(output, results)
    return Kernel(k.finish())
