"""A matrix product and its cross-entropy, with no logit in global memory.

Blocks share the classes of a tile of rows. Each leaves the logarithm of its sum of exponentials,
without the target's. With the target's logit those are a short row of scores with the same loss.
"""

import functools
from collections.abc import Callable

from tvm import tirx

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import LinearLoss, nominal
from tvm_ext.schedules.common.elementwise import Epilogue
from tvm_ext.schedules.dsl.builder import SCALAR, Memory, cast
from tvm_ext.schedules.dsl.index import Expr, Index, both, ceil_div, clamp, dot
from tvm_ext.schedules.dsl.kernel import Choice, Kernel
from tvm_ext.schedules.gpu import loss, online, tiled
from tvm_ext.schedules.gpu.builder import WARP, GpuBuilder, guarded
from tvm_ext.schedules.gpu.factors import Factor, Line
from tvm_ext.schedules.gpu.online import SIDE
from tvm_ext.schedules.gpu.softmax import Scores

_FEWEST_ROWS, _FEWEST_CLASSES = 16, 256
_ASSUMED_ROWS, _BLOCKS_A_CORE = 512, 4


def objection(problem: LinearLoss, machine: Machine) -> str | None:
    rows, classes = problem.logits.output.shape
    if nominal(rows, _ASSUMED_ROWS) < _FEWEST_ROWS or nominal(classes, 0) < _FEWEST_CLASSES:
        return (
            f"it needs {_FEWEST_ROWS} rows, and a static count of {_FEWEST_CLASSES} classes or more"
        )
    return online.objection({spec.dtype for spec in problem.logits.inputs}, machine)


def choices(problem: LinearLoss, machine: Machine) -> list[Choice]:
    rows, classes = (nominal(size, _ASSUMED_ROWS) for size in problem.logits.output.shape)
    splits = clamp(
        _BLOCKS_A_CORE * machine.cores // ceil_div(rows, SIDE), 1, ceil_div(classes, SIDE)
    )
    return [{**online.tile(problem.logits.dtype, machine), "splits": splits}]


def build(problem: LinearLoss, machine: Machine, choice: Choice) -> Kernel:
    k, logits, splits = (
        tiled.builder(machine, choice),
        problem.logits,
        choice["splits"],
    )
    data, weights = (k.parameter("input", spec) for spec in logits.inputs)
    bias, arguments = Epilogue(k, logits.epilogue), loss.Arguments.declare(k, problem.loss)
    (rows, depth), classes = k.sizes(logits.inputs[0].shape), k.size(logits.output.shape[1])
    scores, tiles = k.workspace(rows * (splits + 1), "float32"), ceil_div(classes, SIDE)

    def factor(memory: Memory, total: Index, along_depth: bool) -> Factor:
        def line(index: Index, exists: Expr) -> Line:
            def element(step: Index, offset: Index) -> tuple[Index, Expr]:
                at = k.index(k.let(step * choice["slice"] + offset))
                place = index * depth + at if along_depth else at * total + index
                return place, both(exists, at < depth)

            return lambda step: functools.partial(element, step)

        return Factor(memory, total, line, along_depth)

    factors = [
        factor(data, rows, True),
        factor(weights, classes, logits.terms[1][1] == logits.terms[0][1]),
    ]
    height = online.height(choice)
    for _ in k.when(rows > 0):
        for block, thread in k.launch(ceil_div(rows, height) * splits):
            # Neighbouring blocks take the same classes, whose weights they then find in the cache.
            split, down = k.unravel(block, [splits, k.let(ceil_div(rows, height))])
            multiply, softmax = (
                tiled.multiplier(k, thread, choice, "float32"),
                online.Softmax(k, thread, height),
            )
            row = k.let(down * height + softmax.row)
            target = k.let(cast(guarded(row < rows, arguments.targets[row]), "int64"))
            first, end = (k.let(k.index(split + n) * tiles // splits) for n in (0, 1))
            for turn in k.loop(end - first):
                start = k.let((first + turn) * SIDE)
                sums = multiply(
                    factors, [down * height, start], 0, ceil_div(depth, choice["slice"])
                )
                softmax.add(
                    sums, _scoring(k, bias, scores, (row, start, target), (rows, classes, splits))
                )
                k.barrier()
            others = softmax.log_sum()
            for _ in k.when((row < rows) & (softmax.lane < 1)):
                scores[row * (splits + 1) + 1 + split] = others
    short = Scores(k, scores, [rows, splits + 1], 1, WARP if splits > WARP else 1)
    loss.emit(k, problem.loss, arguments, short, lambda target: 0)
    return arguments.faults.kernel()


def _scoring(
    k: GpuBuilder,
    bias: Epilogue,
    scores: Memory,
    place: tuple[Index, ...],
    sizes: tuple[Index, ...],
) -> Callable[[Index, Expr], Expr]:
    """From a column of the tile and its sum to its logit. The target's is stored, and left out."""
    (row, start, target), (rows, classes, splits) = place, sizes

    def score(column: Index, value: Expr) -> Expr:
        number = k.let(start + column)
        offsets = [k.index(dot([row, number], strides)) for strides in bias.strides]
        exists, is_target = (
            (row < rows) & (number < classes),
            tirx.EQ(cast(number, "int64"), target),
        )
        logit = k.let(
            online.unless(k, exists, lambda: bias.apply(value, SCALAR, offsets, [0] * len(offsets)))
        )
        for _ in k.when(exists & is_target):
            scores[row * (splits + 1)] = logit
        return online.unless(k, tirx.Not(is_target), lambda: logit)

    return score
