"""Softmax and log-softmax: normalise a block of positions, then write it while it is in cache."""

from tvm_ext.hardware.costs import THREADING_CYCLES
from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Softmax, accumulator_dtype
from tvm_ext.schedules.cpu.log_sum_exp import Scores
from tvm_ext.schedules.dsl import vector_math
from tvm_ext.schedules.dsl.builder import Builder, Lanes, like
from tvm_ext.schedules.dsl.index import Index, product
from tvm_ext.schedules.dsl.kernel import Choice, Kernel


def build(problem: Softmax, machine: Machine, choice: Choice) -> Kernel:
    k, dtype = Builder(choice), accumulator_dtype(problem.output.dtype)
    width, shape = machine.lanes(dtype), k.sizes(problem.output.shape)
    source, output = k.parameter("scores", problem.output), k.parameter("output", problem.output)
    scores = Scores(k, source, shape, problem.axis, width, choice["positions"])
    threaded = not isinstance(product(shape), int) or product(shape) > THREADING_CYCLES
    for (number,) in k.parallel([scores.blocks], threaded):
        block = scores.block(number)
        maxima, scales = scores.normalise(block, dtype)
        for at, _ in k.vectors(block.count, width):
            rest, one = scales.load(at, Lanes(width)), like(scales.load(at, Lanes(width)), 1)
            scales[at] = vector_math.log1p(rest) if problem.log else one / (one + rest)

        def write(offset: Index, lanes: Lanes, step: Index, position: Index, varies: int) -> None:
            top, scale = (side.load(position, lanes, varies) for side in (maxima, scales))  # noqa: B023
            shifted = source.load(offset, lanes, step) - top
            value = shifted - scale if problem.log else vector_math.exp_nonpositive(shifted) * scale
            output.store(offset, value, lanes, step)

        if scores.lanes_are_classes:
            for row in k.loop(block.count):
                for at, lanes in k.vectors(scores.classes, width):
                    write(block.offset + row * scores.step + at, lanes, 1, row, 0)
        else:
            for number in k.loop(scores.classes):
                for at, lanes in k.vectors(block.count, width):
                    offset = block.offset + number * scores.stride + at * scores.step
                    write(offset, lanes, scores.step, at, 1)
    return Kernel(k.finish())
