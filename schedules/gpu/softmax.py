"""Softmax, and the normaliser that it shares with the loss, from one reading of the scores.

A thread keeps a running maximum and the sum of exp(score - maximum). The terms that are exactly 1
are counted apart, so that `log1p` keeps the digits of a tiny loss.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence

from tvm import tirx

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Softmax, TensorSpec, accumulator_dtype, nominal
from tvm_ext.schedules.dsl import vector_math
from tvm_ext.schedules.dsl.builder import Memory, constant, element_type, like
from tvm_ext.schedules.dsl.index import Expr, Index, balanced, ceil_div, is_const, product
from tvm_ext.schedules.dsl.kernel import Choice, Kernel
from tvm_ext.schedules.gpu import ptx, wide
from tvm_ext.schedules.gpu.builder import WARP, GpuBuilder, guarded, within

# A thread issues so many loads before it uses one: of single scores, or of 16 bytes.
_IN_FLIGHT, _PIECES_IN_FLIGHT = 24, 4
_ASSUMED_CLASSES = _ASSUMED_SIZE = 1024
_LONG_ROW = 2048


def groups(scores: TensorSpec, axis: int, machine: Machine) -> list[Choice]:
    """How many threads share a position: several if its classes lie along memory, or are many."""
    classes = nominal(scores.shape[axis], _ASSUMED_CLASSES)
    positions = math.prod(nominal(size, _ASSUMED_SIZE) for size in scores.shape) // max(classes, 1)
    usual = machine.threads if classes >= _LONG_ROW else WARP if classes >= WARP else 1
    is_last = all(size == 1 for size in scores.shape[axis + 1 :])
    is_shared = is_last or (positions < machine.cores * WARP and classes > positions / WARP)
    is_shared &= not machine.is_on_cpu
    return [
        {"group": n} for n in dict.fromkeys([usual if is_shared else 1, 1, WARP, machine.threads])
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

    def own_classes(self, thread: Index) -> Iterator[list[tuple[Index, Expr]]]:
        """A few of the thread's classes at a time, each with whether it exists."""
        k, classes, count = self._k, self.classes, _IN_FLIGHT // 3
        if isinstance(classes, int):
            count = balanced(ceil_div(classes, self.group), _IN_FLIGHT)
        for turn in k.loop(ceil_div(classes, self.group * count)):
            own = [(turn * count + n) * self.group + thread % self.group for n in range(count)]
            yield [(n, within(k.index(n), classes, self.group * count)) for n in own]

    @property
    def is_wide(self) -> bool:
        is_along_memory = is_const(self.stride, 1) and self.group > 1
        return is_along_memory and wide.count(self._k, self.memory.dtype) > 1

    def pieces(self, thread: Index, start: Index) -> Iterator[wide.Piece]:
        row = (start, self.classes)
        return wide.pieces(self._k, self.memory.dtype, row, thread % self.group, self.group)

    def _own_scores(self, thread: Index, start: Index) -> Iterator[list[Expr]]:
        """Those that do not exist are minus infinity."""
        k = self._k
        if self.is_wide:
            row, lane = (start, self.classes), thread % self.group
            yield from wide.batches(k, self.memory, row, lane, self.group, _PIECES_IN_FLIGHT)
            return
        for classes in self.own_classes(thread):
            loads = ((exists, self.memory[start + n * self.stride]) for n, exists in classes)
            yield [k.let(guarded(*load, -math.inf)) for load in loads]

    def normalise(self, thread: Index, start: Index, exists: Expr, dtype: str) -> tuple[Expr, Expr]:
        """The maximum, and the sum without it: NaN if the maximum is infinite."""
        k, zero, one = self._k, constant(0, dtype), constant(1, dtype)
        top, rest, ties = k.variable(constant(-math.inf, dtype)), k.variable(zero), k.variable(zero)
        excess = k.variable(zero)  # what rounding has added to `rest`, so a long sum cannot drift

        def rise(highest: Expr) -> None:
            rises, decay = highest > top.value, k.let(_exp(k, top.value - highest))
            rest.set(tirx.Select(rises, (rest.value + ties.value) * decay, rest.value))
            excess.set(tirx.Select(rises, zero, excess.value))
            ties.set(tirx.Select(rises, zero, ties.value))
            top.set(highest)

        for _ in k.when(exists):
            for batch in self._own_scores(thread, start):
                rise(functools.reduce(lambda a, b: k.let(_larger(k, a, b)), batch, top.value))
                shift = k.let(vector_math.finite_or_zero(top.value))
                part, count = k.let(zero - excess.value), zero
                for distance in (k.let(score - shift) for score in batch):
                    is_top, term = tirx.EQ(distance, zero), k.let(_exp(k, distance))
                    part = k.let(tirx.Select(is_top, part, part + term))
                    count = k.let(tirx.Select(is_top, count + one, count))
                grown = k.let(rest.value + part)
                excess.set(k.let(grown - rest.value) - part)
                rest.set(grown)
                ties.add(count)
        if self.group > 1:
            rise(*k.reduce(thread, self.group, [top.value], functools.partial(_larger, k)))
        total, count = k.reduce(thread, self.group, [rest.value, ties.value], operator.add)
        maximum = k.let(top.value)
        finite = tirx.abs(maximum) < like(one, math.inf)
        return maximum, k.let(tirx.Select(finite, total + (count - one), like(one, math.nan)))


def _larger(k: GpuBuilder, a: Expr, b: Expr) -> Expr:
    """`a` is no NaN. One in `b` is passed over, and shows in the sum."""
    return tirx.max(a, b) if k.is_cuda else vector_math.at_least(a, b)


def _exp(k: GpuBuilder, x: Expr) -> Expr:
    """Of a number that is not positive."""
    if k.machine.is_on_cpu:
        return k.unnested(vector_math.exp_nonpositive(x))
    return ptx.quick_exp(x) if k.is_cuda and element_type(x) == "float32" else tirx.exp(x)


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
        for n, exists in classes:
            for _ in k.when(exists):
                at = k.let(start + n * scores.stride)
                output[at] = result(scores.memory[at])
