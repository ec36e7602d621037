"""Softmax, and the normaliser that it shares with the loss, from one reading of the scores.

A thread keeps a running maximum and the sum of exp(score - maximum) without that maximum's own 1,
so that `log1p` keeps the digits of a tiny loss.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence

from tvm import tirx

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Softmax, TensorSpec, accumulator_dtype, nominal
from tvm_ext.schedules.dsl import vector_math
from tvm_ext.schedules.dsl.builder import Memory, constant, like
from tvm_ext.schedules.dsl.index import Expr, Index, ceil_div, is_const, product
from tvm_ext.schedules.dsl.kernel import Choice, Kernel
from tvm_ext.schedules.gpu import wide
from tvm_ext.schedules.gpu.builder import WARP, GpuBuilder, guarded

_IN_FLIGHT = 4  # independent loads that a thread issues before it uses one


def groups(scores: TensorSpec, axis: int, machine: Machine) -> list[Choice]:
    """How many threads share a position: several only if its classes lie along memory."""
    classes = nominal(scores.shape[axis], 1024)
    usual = machine.threads if classes >= 2048 else WARP if classes >= WARP else 1
    is_last = all(size == 1 for size in scores.shape[axis + 1 :])
    return [
        {"group": n} for n in dict.fromkeys([usual if is_last else 1, 1, WARP, machine.threads])
    ]


class Scores:
    def __init__(
        self, k: GpuBuilder, memory: Memory, shape: Sequence[Index], axis: int, group: int
    ) -> None:
        self._k, self.memory, self.group = k, memory, group
        self.classes, self.stride = shape[axis], k.let(product(shape[axis + 1 :]))
        self._outer = k.let(product(shape[:axis]))
        self.positions, self.per_block = k.let(self._outer * self.stride), k.threads // group

    def start(self, position: Index) -> Index:
        outer, inner = self._k.unravel(position, [self._outer + 2, self.stride])
        return self._k.let(outer * self.classes * self.stride + inner)

    def own_classes(self, thread: Index) -> Iterator[list[Index]]:
        """A few of the thread's classes at a time. The last ones may lie past the end."""
        for turn in self._k.loop(ceil_div(self.classes, self.group * _IN_FLIGHT)):
            yield [
                (turn * _IN_FLIGHT + n) * self.group + thread % self.group
                for n in range(_IN_FLIGHT)
            ]

    @property
    def is_wide(self) -> bool:
        is_along_memory = is_const(self.stride, 1) and self.group > 1
        return is_along_memory and wide.count(self._k, self.memory.dtype) > 1

    def pieces(self, thread: Index, start: Index) -> Iterator[wide.Piece]:
        row = (start, self.classes)
        return wide.pieces(self._k, self.memory.dtype, row, thread % self.group, self.group)

    def _own_scores(self, thread: Index, start: Index) -> Iterator[list[Expr]]:
        k = self._k
        if self.is_wide:
            yield from (x.load(self.memory, -math.inf) for x in self.pieces(thread, start))
            return
        for classes in self.own_classes(thread):
            loads = (
                (k.index(n) < self.classes, self.memory[start + n * self.stride]) for n in classes
            )
            yield [k.let(guarded(*load, -math.inf)) for load in loads]

    def normalise(self, thread: Index, start: Index, exists: Expr, dtype: str) -> tuple[Expr, Expr]:
        """The maximum, and the sum without it: NaN if the maximum is infinite."""
        k, one = self._k, constant(1, dtype)
        top, rest = k.variable(constant(-math.inf, dtype)), k.variable(constant(-1, dtype))
        for _ in k.when(exists):
            for batch in self._own_scores(thread, start):
                for score in batch:
                    decay = k.let(_decay(score, top.value))
                    rest.set(
                        tirx.Select(
                            score > top.value, (rest.value + one) * decay, rest.value + decay
                        )
                    )
                    top.set(vector_math.at_least(top.value, score))
        (maximum,) = k.reduce(thread, self.group, [top.value], vector_math.at_least)
        total = rest.value
        if self.group > 1:
            is_top = tirx.EQ(top.value, maximum)
            part = tirx.Select(is_top, rest.value, (rest.value + one) * _decay(top.value, maximum))
            total, ties = k.reduce(
                thread, self.group, [part, tirx.Select(is_top, one, like(one, 0))], operator.add
            )
            total = total + (ties - one)
        finite = tirx.abs(maximum) < like(one, math.inf)
        return maximum, k.let(tirx.Select(finite, total, like(one, math.nan)))


def _decay(a: Expr, b: Expr) -> Expr:
    """exp(-|a - b|), which is 1 for equal infinities too."""
    return tirx.Select(tirx.EQ(a, b), like(a, 1), tirx.exp(-tirx.abs(a - b)))


def build(problem: Softmax, machine: Machine, choice: Choice) -> Kernel:
    k, dtype = GpuBuilder(machine), accumulator_dtype(problem.output.dtype)
    source, output = (k.parameter(name, problem.output) for name in ("scores", "output"))
    scores = Scores(k, source, k.sizes(problem.output.shape), problem.axis, choice["group"])
    for _ in k.when(scores.positions > 0):
        for block, thread in k.launch(ceil_div(scores.positions, scores.per_block)):
            position = k.let(block * scores.per_block + thread // scores.group)
            start, exists = scores.start(position), position < scores.positions
            top, rest = scores.normalise(thread, start, exists, dtype)
            scale = k.let(
                vector_math.log1p(rest) if problem.log else like(rest, 1) / (rest + like(rest, 1))
            )
            for _ in k.when(exists):
                _write(
                    k,
                    scores,
                    (thread, start),
                    output,
                    functools.partial(_share, problem.log, top, scale),
                )
    return Kernel(k.finish())


def _share(log: bool, top: Expr, scale: Expr, score: Expr) -> Expr:
    return score - top - scale if log else tirx.exp(score - top) * scale


def _write(
    k: GpuBuilder,
    scores: Scores,
    place: tuple[Index, Index],
    output: Memory,
    result: Callable[[Expr], Expr],
) -> None:
    thread, start = place
    if scores.is_wide:
        for piece in scores.pieces(thread, start):
            piece.store(output, [result(x) for x in piece.load(scores.memory, 0)])
        return
    for classes in scores.own_classes(thread):
        for n in classes:
            for _ in k.when(k.index(n) < scores.classes):
                at = k.let(start + n * scores.stride)
                output[at] = result(scores.memory[at])
