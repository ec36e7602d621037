"""The normaliser of a softmax in one pass over the scores.

The state is a running maximum and the sum of exp(score - maximum) with one maximum left out. The
logarithm is then `log1p` of that sum, which keeps a loss of 1e-8 that adding 1 would round away.
"""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tvm import tirx

from tvm_ext.schedules import vector_math
from tvm_ext.schedules.builder import Builder, Lanes, Memory, constant, like, splat
from tvm_ext.schedules.cpu.registers import across_lanes
from tvm_ext.schedules.index import Expr, Index, balanced, ceil_div, is_const, product

# Scores folded in at once. Each fold costs one more `exp` and reads this many streams.
_GROUP = 8
# Scores in one block of rows.
_ROW_BLOCK = 8192


@dataclass(frozen=True)
class Block:
    """Neighbouring positions; class `c` of position `p` is at `offset + p * step + c * stride`."""

    first: Index  # among all positions
    count: Index
    offset: Index


class Scores:
    """A tensor seen as classes along one axis, and blocks of at most `limit` positions."""

    def __init__(
        self, k: Builder, memory: Memory, shape: Sequence[Index], axis: int, width: int, limit: int
    ) -> None:
        self._k, self.memory, self._width = k, memory, width
        self.classes = shape[axis]
        outer, self.stride = k.let(product(shape[:axis])), k.let(product(shape[axis + 1 :]))
        is_last = is_const(self.stride, 1)
        static = isinstance(self.classes, int)
        self.step = self.classes if is_last else 1
        self._outer, self._length = (1, outer) if is_last else (outer, self.stride)
        # Rows shorter than a vector are quicker gathered, with a position in each lane.
        self.lanes_are_classes = is_last and not (static and self.classes < width)
        if self.lanes_are_classes:
            limit = min(limit, ceil_div(_ROW_BLOCK, self.classes) if static else 16)
        self._size = k.let(balanced(self._length, limit, 1 if self.lanes_are_classes else width))
        self.capacity = limit + width
        self._grid = [self._outer, k.let(ceil_div(self._length, self._size))]
        self.blocks = k.let(product(self._grid))

    def block(self, number: Index) -> Block:
        k = self._k
        outer, part = k.unravel(k.let(number), self._grid)
        start = k.let(part * self._size)
        return Block(
            first=k.let(outer * self._length + start),
            count=k.piece(self._length, self._size, start),
            offset=k.let(outer * self.classes * self._length + start * self.step),
        )

    def normalise(self, block: Block, dtype: str) -> tuple[Memory, Memory]:
        """Each position's maximum, and its sum without that: NaN if the maximum is infinite."""
        k, width, whole = self._k, self._width, Lanes(self._width)
        maxima, rests = k.scratch(self.capacity, dtype), k.scratch(self.capacity, dtype)
        for at in self._whole_vectors(block):
            maxima[at], rests[at] = constant(-math.inf, dtype, width), constant(0, dtype, width)
        if self.lanes_are_classes:
            for row in k.loop(block.count):
                maxima[row], rests[row] = self._row(k.let(block.offset + row * self.step), dtype)
        else:
            for first, count in k.runs(self.classes, _GROUP):
                for at, lanes in k.vectors(block.count, width):
                    start = block.offset + at * self.step + first * self.stride
                    scores = [
                        lanes.keep(self.memory.load(start + n * self.stride, lanes, self.step), 0)
                        for n in range(count)
                    ]
                    maxima[at], rests[at] = _fold(
                        k, maxima.load(at, whole), rests.load(at, whole), scores
                    )
        for at in self._whole_vectors(block):
            top = k.let(maxima.load(at, whole))
            finite = tirx.abs(top) < like(top, math.inf)
            rests[at] = tirx.Select(finite, rests.load(at, whole), like(top, math.nan))
        return maxima, rests

    def _whole_vectors(self, block: Block) -> Iterator[Index]:
        for n in self._k.loop(ceil_div(block.count, self._width)):
            yield n * self._width

    def _row(self, start: Index, dtype: str) -> tuple[Expr, Expr]:
        """Each lane normalises its own share of the row; then the lanes are merged."""
        k, width = self._k, self._width
        top, rest = (
            k.variable(constant(-math.inf, dtype, width)),
            k.variable(constant(0, dtype, width)),
        )

        def fold(scores: Sequence[Expr]) -> None:
            for variable, value in zip((top, rest), _fold(k, top.value, rest.value, scores)):
                variable.set(value)

        whole = k.let(self.classes // width)
        for first, count in k.runs(whole, _GROUP):
            fold(
                [self.memory.load(start + (first + n) * width, Lanes(width)) for n in range(count)]
            )
        tail = Lanes(width, k.let(self.classes % width))
        for _ in k.when(tail.count > 0):
            fold([tail.keep(self.memory.load(start + whole * width, tail), -math.inf)])
        maximum = across_lanes(k, top.value, tirx.max)
        tie, decay = _compare(k, top.value, splat(maximum, width))
        small = across_lanes(k, rest.value * (decay + tie) + decay, operator.add)
        return maximum, k.let(small + (across_lanes(k, tie, operator.add) - like(small, 1)))


def _compare(k: Builder, score: Expr, maximum: Expr) -> tuple[Expr, Expr]:
    """(1, 0) if `score` is the maximum, else (0, exp(score - maximum))."""
    is_top, zero = k.let(tirx.EQ(score, maximum)), like(score, 0)
    decay = tirx.Select(is_top, zero, vector_math.exp_nonpositive(score - maximum))
    return k.let(tirx.Select(is_top, like(score, 1), zero)), k.let(decay)


def _fold(k: Builder, top: Expr, rest: Expr, scores: Sequence[Expr]) -> tuple[Expr, Expr]:
    values = [k.let(value) for value in (top, *scores)]
    # A NaN score is never the maximum here, so it reaches the sum through its `exp`.
    maximum = values[0]
    for value in values[1:]:
        maximum = k.let(vector_math.at_least(maximum, value))
    ties, decays = zip(*(_compare(k, value, maximum) for value in values))
    total = functools.reduce(operator.add, decays) + rest * (decays[0] + ties[0])
    return maximum, k.let(total + (functools.reduce(operator.add, ties) - like(total, 1)))
