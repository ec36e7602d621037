"""The normaliser of a softmax, reading the scores from memory once.

A block is swept for its maxima, then again from cache for the sum of exp(score - maximum) while
the next block is fetched. That sum leaves one maximum out. The logarithm is then its `log1p`, which
keeps a loss of 1e-8 that adding 1 would round away.
"""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tvm import tirx

from tvm_ext.schedules.cpu.long_sums import Carries, Cell
from tvm_ext.schedules.cpu.micro.registers import across_lanes
from tvm_ext.schedules.dsl import vector_math
from tvm_ext.schedules.dsl.builder import Builder, Lanes, Memory, constant, like, splat
from tvm_ext.schedules.dsl.index import Expr, Index, balanced, ceil_div, is_const, product

# Vectors of scores taken in one step.
_GROUP = 4
# Steps in one chain of additions before it joins a running total, which bounds the rounding error.
_CHAIN = 64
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
        self._length = outer if is_last else self.stride
        # Short rows are quicker gathered, with a position in each lane, than reduced across lanes.
        self.lanes_are_classes = is_last and not (static and self.classes < max(width, 20))
        if self.lanes_are_classes:
            limit = min(limit, ceil_div(_ROW_BLOCK, self.classes) if static else 16)
        self._size = k.let(balanced(self._length, limit, 1 if self.lanes_are_classes else width))
        self.capacity = limit + width
        self._grid = [1 if is_last else outer, k.let(ceil_div(self._length, self._size))]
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
            self._columns(block, maxima, rests)
        for at in self._whole_vectors(block):
            top = k.let(maxima.load(at, whole))
            finite = tirx.abs(top) < like(top, math.inf)
            rests[at] = tirx.Select(finite, rests.load(at, whole), like(top, math.nan))
        return maxima, rests

    def sweep(
        self, block: Block, ahead: Index = 0, carries: Sequence[Carries] = ()
    ) -> Iterator[tuple[Index, Index, list[Expr]]]:
        """With positions in the lanes: (position, first class, the scores of a few classes).

        The elements `ahead` of those read are fetched into cache.
        """
        k = self._k
        for first, count in k.runs(self.classes, _GROUP):
            for at, lanes in k.vectors(block.count, self._width):
                start = k.let(block.offset + at * self.step + first * self.stride)
                offsets = [start + n * self.stride for n in range(count)]
                for offset in [] if is_const(ahead, 0) else offsets:
                    self.memory.prefetch(offset + ahead)
                loads = (self.memory.load(offset, lanes, self.step) for offset in offsets)
                yield at, first, [k.let(lanes.keep(scores, 0)) for scores in loads]
            for each in carries:
                each.count_turn()

    def _whole_vectors(self, block: Block) -> Iterator[Index]:
        for n in self._k.loop(ceil_div(block.count, self._width)):
            yield n * self._width

    def _columns(self, block: Block, maxima: Memory, rests: Memory) -> None:
        k, whole = self._k, Lanes(self._width)
        ties = k.scratch(self.capacity, rests.dtype)
        for at in self._whole_vectors(block):
            ties[at] = constant(-1, rests.dtype, self._width)
        for at, _, scores in self.sweep(block):
            maxima[at] = _largest(k, [maxima.load(at, whole), *scores])

        def carries_of(sums: Memory) -> Carries:
            def cells() -> Iterator[tuple[Index, Cell]]:
                return ((at, Cell(sums, at, self._width)) for at in self._whole_vectors(block))

            return Carries(k, sums.dtype, self.classes // _GROUP, self.capacity, cells)

        carries = [carries_of(ties), carries_of(rests)]
        for at, _, scores in self.sweep(block, block.count * self.step, carries):
            ties[at], rests[at] = _added(
                k, scores, *(x.load(at, whole) for x in (maxima, ties, rests))
            )
        for each in carries:
            each.finish()
        for at in self._whole_vectors(block):
            rests[at] = rests.load(at, whole) + ties.load(at, whole)

    def _row(self, start: Index, dtype: str) -> tuple[Expr, Expr]:
        k, width, span = self._k, self._width, _CHAIN * _GROUP * self._width
        top = k.variable(constant(-math.inf, dtype, width))
        for _, scores in self._row_steps(start, self.classes):
            top.set(_largest(k, [top.value, *scores]))
        maximum, zero = across_lanes(k, top.value, tirx.max), constant(0, dtype, width)
        ties, total = k.variable(zero), k.variable(zero)
        level = 1 if isinstance(self.classes, int) and self.classes * 2 < _ROW_BLOCK else 2
        parts = ceil_div(self.classes, span)
        carries = Carries(k, dtype, parts, 2 * width, lambda: [(0, ties), (width, total)])
        for part in k.loop(parts):
            chain, length = k.variable(zero), k.piece(self.classes, span, part * span)
            for offset, scores in self._row_steps(k.let(start + part * span), length):
                self.memory.prefetch_run(offset + self.classes, len(scores) * width, level)
                added = _added(k, scores, splat(maximum, width), ties.value, chain.value)
                for sums, value in zip((ties, chain), added):
                    sums.set(value)
            total.add(chain.value)
            carries.count_turn()
        carries.finish()
        others = across_lanes(k, ties.value, operator.add) - like(maximum, 1)
        return maximum, k.let(across_lanes(k, total.value, operator.add) + others)

    def _row_steps(self, start: Index, length: Index) -> Iterator[tuple[Index, list[Expr]]]:
        k, width = self._k, self._width
        whole = k.let(length // width)
        for first, count in k.runs(whole, _GROUP):
            offset = k.let(start + first * width)
            loads = (self.memory.load(offset + n * width, Lanes(width)) for n in range(count))
            yield offset, [k.let(scores) for scores in loads]
        rest, offset = k.let(length % width), start + whole * width
        tail = Lanes(width, rest)
        for _ in k.when(rest > 0):
            yield offset, [k.let(tail.keep(self.memory.load(offset, tail), -math.inf))]


def _largest(k: Builder, values: Sequence[Expr]) -> Expr:
    """Meaningless if one is NaN, which makes the sum NaN through its `exp` in any case."""
    return functools.reduce(lambda a, b: k.let(tirx.max(a, b)), reversed(values))


def _added(
    k: Builder, scores: Sequence[Expr], maximum: Expr, ties: Expr, total: Expr
) -> tuple[Expr, Expr]:
    """Counts the `scores` that are the maximum, and sums exp(score - maximum) over the others."""
    maximum, ties = k.let(maximum), k.let(ties)
    for score in scores:
        is_top = tirx.EQ(score, maximum)
        ties = k.let(tirx.Select(is_top, ties + like(ties, 1), ties))
        total = k.let(total + vector_math.exp_nonpositive(score - maximum, unless=is_top))
    return ties, total
