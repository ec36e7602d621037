"""A thread's padded copy of the input that one tile reads, in any of four layouts.

A window is a grid of *cells*. A layout says what a cell holds, and so how to copy a row of them.
Rows are written in order, so a store may run over into what comes next.
"""

import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tvm import tirx

from tvm_ext.problems import Elementwise
from tvm_ext.schedules.common.elementwise import evaluate
from tvm_ext.schedules.cpu.micro.instructions import converted
from tvm_ext.schedules.cpu.micro.registers import across_lanes, interleave, pairwise
from tvm_ext.schedules.dsl.builder import Builder, Lanes, Memory, cast, constant, shuffle, splat
from tvm_ext.schedules.dsl.index import (
    Expr,
    Index,
    as_expr,
    ceil_div,
    clamp,
    dot,
    is_const,
    minimum,
)
from tvm_ext.schedules.dsl.parts import shared


class Reach(NamedTuple):
    """Along one axis, cell n of `count` holds position `first + n * step`, if that is in `size`."""

    first: Index
    step: Index
    count: Index
    size: Index
    stride: Index  # of a position in the input
    pitch: Index  # of a cell in the window


class Planes(NamedTuple):
    """A cell is one element. The data that lies `ahead` of what is read is asked for."""

    data: Memory
    window: Memory
    prologue: Elementwise
    width: int
    ahead: Index

    def pad(self, k: Builder, cell: Index, count: Index) -> None:
        for n in k.loop(ceil_div(count, self.width)):
            self.window[cell + n * self.width] = constant(0, self.window.dtype, self.width)

    def copy(self, k: Builder, cell: Index, source: Index, count: Index, step: Index) -> None:
        for at, lanes in k.vectors(count, self.width):
            if not is_const(self.ahead, 0):
                self.data.prefetch(source + at * step + self.ahead)
            value = evaluate(k, self.prologue, self._read(source + at * step, lanes, step))
            self.window[cell + at] = lanes.keep(value, 0)

    def _read(self, offset: Index, lanes: Lanes, step: Index) -> Expr:
        if not is_const(step, 2) or lanes.count is not None:
            return self.data.load(offset, lanes, step)
        # The second load starts one early, so that it ends on the last element wanted.
        halves = [self.data.load(offset + start, lanes) for start in (0, self.width - 1)]
        return shuffle(halves, [2 * lane + (2 * lane >= self.width) for lane in range(self.width)])


class Turned(NamedTuple):
    """A cell is a vector of channels, of which `present` exist, `stride` apart in the data.

    `peaks` keeps the largest magnitude that each cell has held, from `first_peak` on.
    """

    data: Memory
    window: Memory
    prologue: Elementwise
    width: int
    present: Index
    stride: Index
    fetches: bool  # the next vector of channels
    peaks: Memory
    first_peak: Index

    def pad(self, k: Builder, cell: Index, count: Index) -> None:
        for n in k.loop(count):
            self.window[(cell + n) * self.width] = constant(0, self.window.dtype, self.width)

    def copy(self, k: Builder, cell: Index, source: Index, count: Index, step: Index) -> None:
        width = self.width
        for at, lanes in k.vectors(count, width):
            channels = (minimum(n, self.present - 1) for n in range(width))
            offsets = [k.let(source + at + n * self.stride) for n in channels]
            for offset in offsets if self.fetches else []:
                self.data.prefetch(offset + width * self.stride, level=2)
            lines = [k.let(evaluate(k, self.prologue, self.data.load(x, lanes))) for x in offsets]
            peak = lanes.keep(pairwise(k, [tirx.abs(line) for line in lines], tirx.max), 0)
            where = k.let(self.first_peak + cell + at)
            self.peaks[where] = tirx.max(self.peaks.load(where, Lanes(width)), peak)
            for n, value in enumerate(interleave(k, lines)):
                self.window[(cell + at + n) * width] = value


class Vectors(NamedTuple):
    """A cell is all of a position's `channels`, whose vectors lie `apart` in the window.

    `peaks` gets each cell's largest magnitude, from `first_peak` on.
    """

    data: Memory
    window: Memory
    prologue: Elementwise
    width: int
    channels: int
    apart: Index
    peaks: Memory
    first_peak: Index

    def pad(self, k: Builder, cell: Index, count: Index) -> None:
        for n, vector in k.grid([count, ceil_div(self.channels, self.width)]):
            where = (cell + n) * self.width + vector * self.apart
            self.window[where] = constant(0, self.window.dtype, self.width)

    def copy(self, k: Builder, cell: Index, source: Index, count: Index, step: Index) -> None:
        for n in k.loop(count):
            peak = k.variable(constant(0, self.window.dtype, self.width))
            for at, lanes in k.vectors(self.channels, self.width):
                value = evaluate(k, self.prologue, self.data.load(source + n * step + at, lanes))
                value = k.let(lanes.keep(value, 0))
                self.window[(cell + n) * self.width + at // self.width * self.apart] = value
                peak.set(tirx.max(peak.value, tirx.abs(value)))
            self.peaks[self.first_peak + cell + n] = across_lanes(k, peak.value, tirx.max)


class Cells(NamedTuple):
    """A cell is all of a position's `channels`, and zeros up to `depth`, in the window's type.

    `totals` gets the sum of each cell. `longest` is the most elements that are copied at once.
    """

    data: Memory
    window: Memory
    channels: int
    depth: int
    longest: int
    padding: Expr
    totals: Memory | None
    prologue: Elementwise

    def pad(self, k: Builder, cell: Index, count: Index) -> None:
        for n in k.loop(count):
            for at, width in self._pieces(k):
                self.window[(cell + n) * self.depth + at] = splat(self.padding, width)
            self._finish(cell + n, cast(self.padding, "int32") * self.channels)

    def copy(self, k: Builder, cell: Index, source: Index, count: Index, step: Index) -> None:
        widths = [1 << bit for bit in range(self.longest.bit_length())] if self.totals else []
        for n in k.loop(count):
            sums = {width: k.variable(constant(0, "int32", width)) for width in widths}
            for at, width in self._pieces(k):
                value = self.data.load(source + n * step + at, Lanes(width))
                value = evaluate(k, self.prologue, value)
                value = k.let(converted(value, self.data.dtype, self.window.dtype))
                self.window[(cell + n) * self.depth + at] = value
                if sums:
                    sums[width].add(cast(value, "int32"))
            total = sum(across_lanes(k, x.value, operator.add) for x in sums.values())
            self._finish(cell + n, total)

    def _pieces(self, k: Builder) -> Iterator[tuple[Index, int]]:
        """Covers a cell's channels with whole vectors, and then with ever shorter ones."""
        width = self.longest
        for n in k.loop(self.channels // width):
            yield n * width, width
        while (width := width // 2) > 0:
            if self.channels & width:
                yield self.channels & -2 * width, width

    def _finish(self, cell: Index, total: Expr) -> None:
        for spare in range(self.channels, self.depth):
            self.window[cell * self.depth + spare] = constant(0, self.window.dtype)
        if self.totals:
            self.totals[cell] = total


Layout = Planes | Turned | Vectors | Cells


def fill(
    k: Builder, layout: Layout, axes: Sequence[Reach], source: Index, cell: Index, spare: Index = 0
) -> None:
    """Fills the grid `axes` from `cell` on. Each turn of the first ends in `spare` padding.

    A position of 0 along every axis is at `source` in the data.
    """
    outer = [Reach(*map(as_expr, x)) for x in axes[:-1]]
    _fill(k, layout, outer, axes[-1], as_expr(source), as_expr(cell), spare)


@shared
def _fill(
    k: Builder,
    layout: Layout,
    outer: Sequence[Reach],
    last: Reach,
    source: Index,
    cell: Index,
    spare: Index,
) -> None:
    left = k.let(clamp(ceil_div(-last.first, last.step), 0, last.count))
    right = k.let(clamp(ceil_div(last.size - last.first, last.step), left, last.count))
    source = k.let(source + (last.first + left * last.step) * last.stride)
    counts, pitches = [x.count for x in outer], [x.pitch for x in outer]
    for slab in k.grid(counts[:1]):
        for rest in k.grid(counts[1:]):
            places = [k.let(x.first + n * x.step) for x, n in zip(outer, (*slab, *rest))]
            row = k.let(cell + dot((*slab, *rest), pitches))
            tests = [(n >= 0) & (n < x.size) for n, x in zip(places, outer)]
            for is_inside in k.branches(tirx.all(as_expr(right) > as_expr(left), *tests)):
                layout.pad(k, row, left if is_inside else last.count)
                if is_inside:
                    first = k.let(source + dot(places, [x.stride for x in outer]))
                    layout.copy(k, k.let(row + left), first, right - left, last.step * last.stride)
                    layout.pad(k, k.let(row + right), last.count - right)
        end = dot([*slab, *(count - 1 for count in counts[1:])], pitches) + last.count
        layout.pad(k, k.let(cell + end), spare)
