"""The gradient of a convolution's weights, or of a transposed one's.

Each weight sums products of the *small* side, at every position, with the *large* side under its
tap. A thread copies a box of both, and adds to the sums of a block of weights. Where there are too
few blocks, the boxes are cut into parts by the target's cores, so the order of the sum is fixed.
"""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tvm import tirx

from tvm_ext.hardware.machine import Machine, item_bytes
from tvm_ext.ir.padding import span
from tvm_ext.problems import Primitive, nominal
from tvm_ext.schedules.cpu import driver
from tvm_ext.schedules.cpu.micro import instructions
from tvm_ext.schedules.cpu.micro.product import Source, Tile, spaced, tile_product
from tvm_ext.schedules.cpu.micro.registers import across_lanes
from tvm_ext.schedules.cpu.sinks.output import Strided
from tvm_ext.schedules.cpu.sinks.sums import Sums
from tvm_ext.schedules.cpu.sources import panels
from tvm_ext.schedules.dsl.builder import Builder, Lanes, Memory, constant
from tvm_ext.schedules.dsl.index import (
    Index,
    as_expr,
    balanced,
    ceil_div,
    clamp,
    dot,
    product,
    round_up,
    row_major_strides,
)
from tvm_ext.schedules.dsl.kernel import Choice
from tvm_ext.schedules.dsl.parts import shared

_POSITIONS = 384  # in a box
_ASSUMED_SIDE = 64
_FEWEST_LANES = 4  # with fewer channels in a group of the small side, positions lie along the lanes
_TAPS_AT_ONCE = 8


class _Box(NamedTuple):
    """Its first image and positions on the small side, and how many of each it has."""

    first: Sequence[Index]
    extent: Sequence[Index]


def build(problem: Primitive, machine: Machine, choice: Choice) -> tirx.PrimFunc:
    return _Kernel(problem, machine, choice).build()


class _Kernel:
    def __init__(self, problem: Primitive, machine: Machine, choice: Choice) -> None:
        self.k = k = Builder(choice)
        self.problem, self.dtype = problem, problem.output.dtype
        self.width = width = machine.lanes(self.dtype)
        self.small, self.large = (
            Strided(k.parameter("input", x), 0, [*map(k.let, row_major_strides(k.sizes(x.shape)))])
            for x in problem.inputs
        )
        self.output = k.parameter("output", problem.output)
        total, self.columns, *self.kernel = map(int, problem.output.shape)
        self.taps, self.rows = math.prod(self.kernel), total // problem["groups"]
        self.by_channel = self.rows >= _FEWEST_LANES
        batch, _, *sizes = problem.inputs[0].shape
        self.sizes, self.box = k.sizes([batch, *sizes]), list[int]()
        for size in reversed([nominal(batch, _POSITIONS), *sizes]):
            most = _POSITIONS // math.prod(self.box)
            assumed = nominal(size, _ASSUMED_SIDE if sizes[1:] else _POSITIONS)
            self.box.insert(0, int(balanced(max(assumed, 1), max(most, 1))))
        self.window = [self.box[0], *(self._reach(n, x) for n, x in enumerate(self.box[1:]))]
        self.window[-1] += width  # a last vector runs over
        self.plane, *self.pitches = row_major_strides([1, *self.window])
        self.plane = (ceil_div(self.plane, width) | 1) * width

        most_vectors = min(machine.registers // 8, ceil_div(self.rows, width))
        self.vectors = int(balanced(ceil_div(self.rows, width), most_vectors))
        self.panel = self.vectors * width if self.by_channel else 1
        lines = min(12, machine.registers * 3 // 4 // self.vectors)
        tiles = ((lines // n, n) for n in range(1, min(lines, self.kernel[-1]) + 1))
        self.tile = min(
            tiles, key=lambda x: ceil_div(self.columns, x[0]) * ceil_div(self.kernel[-1], x[1])
        )
        each = (self.taps * self.panel + self.plane) * item_bytes(self.dtype)
        most = max(1, machine.l2_bytes // 2 // each // self.tile[0])
        self.block = min(
            self.columns, self.tile[0] * int(balanced(ceil_div(self.columns, self.tile[0]), most))
        )
        self.grid = [
            problem["groups"],
            ceil_div(self.rows, self.panel),
            ceil_div(self.columns, self.block),
        ]
        count = math.prod(self.grid)
        self.parts = (
            1 if count >= 4 * machine.cores else machine.cores // math.gcd(count, machine.cores)
        )
        # The sums of a block lie by column, by tap, and by lane of the panel.
        self.count = self.block * self.taps * self.panel

    def _reach(self, axis: int, count: Index) -> Index:
        window = span(self.kernel[axis], self.problem["dilations"][axis])
        return (count - 1) * self.problem["strides"][axis] + window

    def build(self) -> tirx.PrimFunc:
        k, parts, room = self.k, self.parts, round_up(self.count, self.width)
        counts = [k.let(ceil_div(*x)) for x in zip(self.sizes, self.box)]
        boxes = k.let(product(counts))
        if parts > 1:
            every = k.scratch(math.prod(self.grid) * parts * room, self.dtype, for_thread=False)
        for item in driver.items(k, self.grid, [parts]):
            (part,) = item.part
            sums = every if parts > 1 else k.scratch(room, self.dtype)
            start = k.let((item.number * parts + part) * room if parts > 1 else 0)
            for at, _ in k.vectors(room, self.width):
                sums[start + at] = constant(0, self.dtype, self.width)
            first, end = (k.let(boxes * (part + n) // parts) for n in (0, 1))
            for number in k.loop(end - first):
                corner = [k.let(n * x) for n, x in zip(k.unravel(first + number, counts), self.box)]
                extent = [k.piece(*x) for x in zip(self.sizes, self.box, corner)]
                self._add(item.tile, _Box(corner, extent), sums, start)
            if parts == 1:
                self._write(item.tile, sums, 0)
        for item in driver.items(k, self.grid) if parts > 1 else ():
            start = k.let(item.number * parts * room)
            for part in k.loop(parts - 1):
                for at, lanes in k.vectors(room, self.width):
                    other = every.load(start + (part + 1) * room + at, lanes)
                    every[start + at] = every.load(start + at, lanes) + other
            self._write(item.tile, every, start)
        return k.finish()

    def _add(self, place: Sequence[Index], box: _Box, sums: Memory, start: Index) -> None:
        k, problem, (group, panel, block) = self.k, self.problem, place
        window = k.scratch(
            self.block * self.plane + self.width * problem["strides"][-1], self.dtype
        )
        columns = k.piece(self.columns, self.block, block * self.block)
        self._fill(window, group * self.columns + block * self.block, columns, box)
        row = group * self.rows + panel * self.panel
        small = self.small.at(k, [box.first[0], row, *box.first[1:]])
        small = small._replace(strides=[small.strides[0], *small.strides[2:]])
        moves = [x * y for x, y in zip(self.pitches, [1, *problem["strides"]])]
        steps = [x * y for x, y in zip(self.pitches[1:], problem["dilations"])]
        if self.by_channel:
            packed = self._packed(small, k.piece(self.rows, self.panel, panel * self.panel), box)
            tile = Tile(instructions.plain(self.dtype), self.width, 4)
        wide, long = self.tile if self.by_channel else (1, _TAPS_AT_ONCE)
        for column, count in self._runs(columns, wide):
            for taps in k.grid(self.kernel[:-1]):
                for tap, run in k.runs(self.kernel[-1], long):
                    lines = [(c, t) for c in range(count) for t in range(run)]
                    offsets = [c * self.plane + t * steps[-1] for c, t in lines]
                    large = Source(
                        window, column * self.plane + dot([*taps, tap], steps), offsets, moves
                    )
                    cell = column * self.taps + dot([*taps, tap], row_major_strides(self.kernel))
                    corner = as_expr(start + cell * self.panel)
                    if self.by_channel:
                        cells = [c * self.taps + t for c, t in lines]
                        sink = Sums(sums, corner, cells, self.panel, self.width, as_expr(1))
                        tile_product(k, tile, large, packed, box.extent, sink)
                    else:
                        sides = (small.as_arguments(), large.as_arguments())
                        extent = map(as_expr, box.extent)
                        _dots(k, *sides, [*extent], (sums, corner), self.width)

    def _runs(self, count: Index, length: int) -> Iterator[tuple[Index, int]]:
        """A block has one of two numbers of columns, so each gets runs of its own."""
        last = self.columns - (self.grid[2] - 1) * self.block
        for is_whole in self.k.branches(isinstance(count, int) or count >= self.block):
            yield from self.k.runs(self.block if is_whole else last, length)

    def _fill(self, window: Memory, channel: Index, count: Index, box: _Box) -> None:
        k, problem = self.k, self.problem
        firsts = [
            k.let(n * x - pad)
            for n, x, pad in zip(box.first[1:], problem["strides"], problem["pads"])
        ]
        reaches = [k.let(self._reach(n, x)) for n, x in enumerate(box.extent[1:])]
        *sizes, length = k.sizes(problem.inputs[1].shape[2:])
        begin = k.let(clamp(0 - firsts[-1], 0, reaches[-1]))
        end = k.let(clamp(length - firsts[-1], begin, reaches[-1]))
        for column, image, *row in k.grid([count, box.extent[0], *reaches[:-1]]):
            target = k.let(column * self.plane + dot([image, *row], self.pitches))
            place = [k.let(x + n) for x, n in zip(firsts, row)]
            for at in k.loop(ceil_div(reaches[-1], self.width)):
                window[target + at * self.width] = constant(0, self.dtype, self.width)
            inside = [(x >= 0) & (x < n) for x, n in zip(map(as_expr, place), sizes)]
            for _ in k.when(tirx.all(*inside) if inside else True):
                source = self.large.at(
                    k, [box.first[0] + image, channel + column, *place, firsts[-1] + begin]
                )
                for at, lanes in k.vectors(end - begin, self.width):
                    window[target + begin + at] = lanes.keep(
                        source.memory.load(source.start + at, lanes), 0
                    )

    def _packed(self, small: Strided, count: Index, box: _Box) -> Source:
        k, width = self.k, self.width
        room, *strides = row_major_strides([1, *self.box, self.panel])[:-1]
        packed = k.scratch(room, self.dtype)
        for vector in k.loop(self.vectors):
            lanes = panels.evenly(vector * width, count, self.small.strides[1])
            panels.pack(
                k, small, lanes, Strided(packed, vector * width, strides), box.extent, width
            )
        return Source(packed, 0, spaced(self.vectors, width), strides)

    def _write(self, place: Sequence[Index], sums: Memory, start: Index) -> None:
        k, width, (group, panel, block) = self.k, self.width, place
        rows = k.piece(self.rows, self.panel, panel * self.panel)
        count = k.let(k.piece(self.columns, self.block, block * self.block) * self.taps)
        pitch = self.columns * self.taps
        corner = k.let(
            (group * self.rows + panel * self.panel) * pitch + block * self.block * self.taps
        )
        turned = k.scratch(self.panel * width, self.dtype)
        for at, lanes in k.vectors(count, width):
            cells = panels.evenly(at, count, self.panel)
            panels.pack(
                k, Strided(sums, start, [1]), cells, Strided(turned, 0, [width]), [rows], width
            )
            for row in k.loop(rows):
                self.output.store(
                    corner + row * pitch + at, turned.load(row * width, Lanes(width)), lanes
                )


@shared
def _dots(
    k: Builder,
    small: Strided,
    large: Source,
    extent: list[Index],
    sums: tuple[Memory, Index],
    width: int,
) -> None:
    """Adds to the sums of a few taps of one channel, with positions along the lanes."""
    totals = [k.variable(constant(0, large.memory.dtype, width)) for _ in large.lines]
    step = large.moves[-1]
    assert isinstance(step, int)
    for row in k.grid(extent[:-1]):
        here, there = small.at(k, row).start, large.at(k, row)
        for at, lanes in k.vectors(extent[-1], width):
            factor = k.let(small.memory.load(here + at, lanes))
            for total, line in zip(totals, large.lines):
                term = large.memory.load(there + line + at * step, Lanes(width), step) * factor
                total.add(lanes.keep(k.let(term), 0))
    for n, total in enumerate(totals):
        sums[0][sums[1] + n] += across_lanes(k, total.value, operator.add)
