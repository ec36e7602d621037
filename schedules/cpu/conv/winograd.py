"""Convolution with fewer multiplications, and channels along the vector lanes.

A thread transposes a box of the input and transforms its tiles. For each point of the transform,
tiles by channels times channels by outputs is then a matrix product. The sums are transformed back
and transposed into rows.

A transform would spread an infinity or a NaN over its tile, so an output that is not finite is
computed again from the definition. `winograd_range.py` uses that for outputs that would be inexact.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tvm import tirx

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Convolution, TensorSpec
from tvm_ext.schedules.common import winograd
from tvm_ext.schedules.common.elementwise import Epilogue, evaluate
from tvm_ext.schedules.common.register_tile import RegisterTile
from tvm_ext.schedules.cpu.conv import winograd_weights
from tvm_ext.schedules.cpu.conv.winograd_plan import Plan
from tvm_ext.schedules.cpu.conv.winograd_range import Ranges
from tvm_ext.schedules.cpu.registers import across_lanes, interleave
from tvm_ext.schedules.dsl.builder import Builder, Lanes, Memory, Variable, constant, like
from tvm_ext.schedules.dsl.index import (
    Expr,
    Index,
    as_expr,
    balanced,
    both,
    ceil_div,
    clamp,
    dot,
    maximum,
    minimum,
    product,
    row_major_strides,
)
from tvm_ext.schedules.dsl.kernel import Choice, Kernel

_DTYPE = "float32"
# A row of outputs is too short for the hardware to prefetch, so we ask for a later channel's.
_CHANNELS_AHEAD = 4
# Positions in `winograd.matrices`: the transforms of the sums, of the weights and of the data.
_BACK, _WEIGHTS, _FORWARD = 0, 1, 2
# The terms of each sum whose weights are transformed at once. All their points then stay in L2.
_LATE_DEPTH = 128


def build(problem: Convolution, machine: Machine, choice: Choice) -> Kernel:
    plan = Plan(problem, machine, choice)
    func, packing = _Kernel(problem, plan, choice).build(), winograd_weights.packing(problem, plan)
    return Kernel(func, {1: packing}, keeps=() if plan.is_late else (1,))


class _Points(NamedTuple):
    """Where the points of one tile lie. Each is a vector of channels."""

    memory: Memory
    start: Index
    strides: Sequence[int]

    def offset(self, place: Sequence[Index]) -> Index:
        return self.start + dot(place, self.strides)


class _Kernel:
    def __init__(self, problem: Convolution, plan: Plan, choice: Choice) -> None:
        self.problem, self.plan, self.width = problem, plan, plan.width
        self.k = k = Builder({"unroll": 4, **choice})
        self.whole, self.zero = Lanes(plan.width), constant(0, _DTYPE, plan.width)
        self.data = k.parameter("data", problem.inputs[0])
        self.packed = k.parameter("packed", TensorSpec(plan.packed_shape, _DTYPE))
        self.epilogue = Epilogue(k, problem.epilogue)
        self.weights = self.packed if plan.is_late else k.parameter("weights", problem.inputs[1])
        self.output = k.parameter("output", problem.output)
        self.in_sizes, self.out_sizes = k.sizes(problem.in_size), k.sizes(problem.out_size)
        self.in_strides, self.out_strides = (
            [k.let(x) for x in row_major_strides(k.sizes(spec.shape))]
            for spec in (problem.inputs[0], problem.output)
        )
        # In elements. An odd number of vectors spreads a tile's points over all cache sets.
        self.block_stride = (plan.room + plan.extra) * plan.width
        self.tiles_stride = (plan.in_vectors * (plan.room + plan.extra) | 1) * plan.width
        self.sums_stride = (plan.columns * plan.room | 1) * plan.width

    def build(self) -> tirx.PrimFunc:
        k, plan, width = self.k, self.plan, self.width
        totals = [k.size(self.problem.batch)]
        totals += [k.let(axis.spans(size)) for axis, size in zip(plan.axes, self.out_sizes)]
        box = [plan.images, *plan.box]
        counts = [k.let(ceil_div(*pair)) for pair in zip(totals, box)]
        for worker in k.workers(True):
            self.tiles = k.scratch(plan.points * self.tiles_stride, _DTYPE)
            self.sums = k.scratch(plan.points * self.sums_stride, _DTYPE)
            self.passes = [k.scratch(plan.points * width, _DTYPE) for _ in plan.axes[1:]]
            self.ranges = Ranges(k, self.problem, plan)
            filled = k.variable(-1)
            for number, part in k.share(worker, [k.let(product(counts)), plan.parts]):
                self.first = [k.let(n * size) for n, size in zip(k.unravel(number, counts), box)]
                self.extent = [k.piece(*cut) for cut in zip(totals, box, self.first)]
                spans = zip(self.extent[1:], plan.axes)
                self.grid = [self.extent[0], *(k.let(n * axis.dilation) for n, axis in spans)]
                for _ in k.when(filled.value != as_expr(number)):
                    self._fill()
                    filled.set(number)
                (self._multiply_late if plan.is_late else self._multiply)(part)
                self._write(part)
        return k.finish()

    def _transform(self, side: int, source: _Points, target: _Points) -> None:
        """Applies one of the matrices to a tile, along each axis in turn."""
        k, axes = self.k, self.plan.axes
        sizes = [axis.points for axis in axes]
        strides = [stride * self.width for stride in row_major_strides(sizes)]
        active = [n for n, size in enumerate(sizes) if size > 1]
        between = [_Points(memory, 0, strides) for memory in self.passes[: len(active) - 1]]
        for n, read, written in zip(active, [source, *between], [*between, target]):
            matrix = winograd.matrices(axes[n].outputs, axes[n].piece)[side]
            for others in k.grid([*sizes[:n], *sizes[n + 1 :]]):
                places = [[*others[:n], at, *others[n:]] for at in range(sizes[n])]
                values = [read.memory.load(read.offset(place), self.whole) for place in places]
                for place, value in zip(places, winograd.combine(matrix, values, k.let)):
                    written.memory[written.offset(place)] = value
            sizes[n] = len(matrix)

    def _point_strides(self, stride: int) -> list[int]:
        """Along each axis of a transformed tile, if neighbouring points are `stride` apart."""
        return [x * stride for x in row_major_strides([axis.points for axis in self.plan.axes])]

    def _fill(self) -> None:
        """Transforms every tile of the box, one vector of input channels at a time."""
        k, plan, width = self.k, self.plan, self.width
        *outer, inner = (axis.reach(n) for axis, n in zip(plan.axes, plan.box))
        # A row's last square of lanes runs over.
        strides = [x * width for x in row_major_strides([*outer, inner + width - 1 | 1])]
        outermost = outer[0] if outer else inner + width
        window = k.scratch(outermost * strides[0], _DTYPE)
        steps = [stride * axis.dilation for stride, axis in zip(strides, plan.axes)]
        points = self._point_strides(self.tiles_stride)
        grid = [k.let(self.grid[1] + (plan.pieces - 1) * plan.axes[0].dilation), *self.grid[2:]]
        count = k.let(product(grid))
        self.ranges.start(self.extent[0])
        for vector in k.loop(plan.in_vectors):
            for image in k.loop(self.extent[0]):
                self._gather(window, strides, image, vector)
                for tile in k.grid(grid):
                    source = k.let(dot([x.start(n) for x, n in zip(plan.axes, tile)], strides))
                    number = image * count + dot(tile, row_major_strides(grid))
                    target = k.let(vector * self.block_stride + number * width)
                    self._transform(
                        _FORWARD,
                        _Points(window, source, steps),
                        _Points(self.tiles, target, points),
                    )
            # The last register tile reads on, and a stale subnormal there would be slow.
            used = k.let(self.extent[0] * count)
            for spare in k.loop(-product(self.grid) % plan.rows):
                for point in k.loop(plan.points):
                    corner = point * self.tiles_stride + vector * self.block_stride
                    self.tiles[corner + (used + spare) * width] = self.zero
        self.ranges.judge(self.extent[1:])

    def _gather(self, window: Memory, strides: Sequence[int], image: Index, vector: Index) -> None:
        """A vector of channels at each position that the box reads, padded and transposed."""
        k, plan, width, problem = self.k, self.plan, self.width, self.problem
        *rows, length = (k.let(axis.reach(n)) for axis, n in zip(plan.axes, self.extent[1:]))
        corner = [k.let(n * axis.span + axis.origin) for n, axis in zip(self.first[1:], plan.axes)]
        left = k.let(clamp(-corner[-1], 0, length))
        right = k.let(clamp(self.in_sizes[-1] - corner[-1], left, length))
        present = k.piece(problem.in_channels, width, vector * width)
        for row in k.grid(rows):
            place, start = [c + r for c, r in zip(corner, row)], k.let(dot(row, strides))
            inside: Expr = True
            for position, size in zip(place, self.in_sizes):
                inside = both(inside, (as_expr(position) >= 0) & (as_expr(position) < size))
            end = k.let(tirx.Select(inside, as_expr(right), as_expr(left)) if row else right)
            begin = [self.first[0] + image, vector * width, *place, corner[-1] + left]
            source = k.let(dot(begin, self.in_strides))
            for at, lanes in k.vectors(end - left, width):
                offsets = [
                    k.let(source + at + minimum(n, present - 1) * self.in_strides[1])
                    for n in range(width)
                ]
                for offset in offsets if plan.in_vectors > 1 else []:
                    self.data.prefetch(offset + width * self.in_strides[1], level=2)
                lines = [evaluate(k, problem.prologue, self.data.load(x, lanes)) for x in offsets]
                lines = [k.let(line) for line in lines]
                peak = lanes.keep(_tree(k, [tirx.abs(line) for line in lines], tirx.max), 0)
                self.ranges.note([image, *row, left + at], peak)
                for n, value in enumerate(interleave(k, lines)):
                    window[start + (left + at + n) * width] = value
            for first, count in ((0, left), (end, length - end)):
                for n in k.loop(count):
                    window[start + (first + n) * width] = self.zero

    def _multiply(self, part: Index) -> None:
        """For each point of the transform: tiles by channels, times channels by outputs."""
        k, plan = self.k, self.plan
        _, _, panels, depth, panel = plan.packed_shape
        pace = k.let(ceil_div(panel, self._turns))
        for point, number in k.grid([plan.points, panels]):
            start = k.let(((part * plan.points + point) * panels + number) * depth * panel)
            # The next panel is fetched, at an even pace, while this one is in use.
            ahead = k.variable(start + depth * panel)
            self._product(point, number, (0, plan.in_vectors), (self.packed, start), (ahead, pace))

    def _multiply_late(self, part: Index) -> None:
        """The same, a few vectors of input channels at a time, after transforming their weights."""
        k, plan, width, (axis,) = self.k, self.plan, self.width, self.plan.axes
        _, panels, sources, taps, panel = plan.packed_shape
        chunk = balanced(plan.in_vectors, _LATE_DEPTH // (plan.pieces * width))
        point_stride = (plan.pieces * chunk * panel | 1) * width
        points = k.scratch(plan.points * point_stride, _DTYPE)
        matrix = winograd.matrices(axis.outputs, axis.piece)[_WEIGHTS]
        pace = k.let(ceil_div(taps * panel, plan.points * plan.pieces * self._turns))
        for number, turn in k.grid([panels, ceil_div(plan.in_vectors, chunk)]):
            first, count = k.let(turn * chunk), k.piece(plan.in_vectors, chunk, turn * chunk)
            start = k.let(((part * panels + number) * sources + first * width) * taps * panel)
            for source, vector in k.grid([count * width, plan.vectors]):
                here = k.let(start + source * taps * panel + vector * width)
                values = [self.packed.load(here + n * panel, self.whole) for n in range(taps)]
                values += [self.zero] * (plan.pieces * axis.piece - taps)
                for piece in range(plan.pieces):
                    own = values[piece * axis.piece :][: axis.piece]
                    target = k.let((piece * count * width + source) * panel + vector * width)
                    for point, value in enumerate(winograd.combine(matrix, own, k.let)):
                        points[point * point_stride + target] = value
            ahead = k.variable(start + count * width * taps * panel)
            for point in k.loop(plan.points):
                weights = (points, k.let(point * point_stride))
                self._product(point, number, (first, count), weights, (ahead, pace))

    @property
    def _turns(self) -> Index:
        """The register tiles that the box's Winograd tiles fill."""
        return ceil_div(product(self.grid), self.plan.rows)

    def _product(
        self,
        point: Index,
        number: Index,
        channels: tuple[Index, Index],
        weights: tuple[Memory, Index],
        fetching: tuple[Variable, Index],
    ) -> None:
        """One point's sums for the panel `number`, over `channels`: a first vector and a count."""
        k, plan, width, rows = self.k, self.plan, self.width, self.plan.rows
        (first, count), (memory, start), (ahead, pace) = channels, weights, fetching
        shift = k.let(plan.axes[0].dilation * product(self.grid[2:]) * width)
        for turn in k.loop(self._turns):
            registers, cursor = (
                RegisterTile(k, rows, plan.vectors, width, _DTYPE),
                k.variable(start),
            )
            for piece, vector in k.grid([plan.pieces, count]):
                corner = point * self.tiles_stride + (first + vector) * self.block_stride
                source = k.let(corner + piece * shift + turn * rows * width)
                for lane in k.steps(width):
                    self.packed.prefetch(ahead.value, level=2)
                    ahead.add(pace)
                    here = k.let(cursor.value)
                    registers.step(
                        [self.tiles[source + row * width + lane] for row in range(rows)],
                        [memory.load(here + n * width, self.whole) for n in range(plan.vectors)],
                    )
                    cursor.add(plan.vectors * width)
            corner = point * self.sums_stride + number * plan.vectors * plan.room * width
            corner = k.let(corner + turn * rows * width)
            for continues in k.branches(first > 0):
                for row, column, value in registers:
                    at = corner + (column * plan.room + row) * width
                    self.sums[at] = value + self.sums.load(at, self.whole) if continues else value

    def _write(self, part: Index) -> None:
        """Each line of tiles is transformed back, and its rows of outputs are stored."""
        k, plan, width = self.k, self.plan, self.width
        *outer, last = plan.axes
        *phase, block = k.unravel(part, [*plan.outer_phases, plan.blocks])

        # A line of tiles gives this grid of rows. `results` holds them, a vector at each position.
        rows = [axis.outputs for axis in outer]
        pitch = (plan.box[-1] * last.span * plan.phases + width) | 1
        results = k.scratch(math.prod(rows) * pitch * width, _DTYPE)
        row_strides = [x * pitch * width for x in row_major_strides(rows)]

        # Where the box starts in a row of the output, and the part of it that the output has.
        origin = k.let(self.first[-1] * last.span * plan.phases - last.crop)
        begin = k.let(maximum(origin, 0))
        end = k.let(minimum(origin + self.extent[-1] * last.span * plan.phases, self.out_sizes[-1]))

        vectors = ceil_div(self.problem.out_channels, width)
        for vector in k.loop(k.piece(vectors, plan.block, block * plan.block)):
            channel = k.let((block * plan.block + vector) * width)
            for image, *line in k.grid(self.grid[:-1]):
                self._transform_line(vector, [image, *line], results, row_strides)
                for row in k.grid(rows):
                    in_box, place = self._places_of_row(line, row, phase)
                    exists = as_expr(end) > as_expr(begin)
                    for position, size in zip(map(as_expr, place), self.out_sizes):
                        exists = exists & (position >= 0) & (position < size)
                    for _ in k.when(exists):
                        first = [self.first[0] + image, channel, *place, begin]
                        start = k.let(dot(row, row_strides) + (begin - origin) * width)
                        length = k.let(end - begin)
                        self.ranges.apply([image, *in_box, begin - origin], length, results, start)
                        self._store(results, start, first, length, pitch)

    def _transform_line(
        self, vector: Index, line: Sequence[Index], results: Memory, row_strides: Sequence[int]
    ) -> None:
        """From the sums of the tiles along the last axis to outputs, phases interleaved."""
        k, plan, width, last = self.k, self.plan, self.width, self.plan.axes[-1]
        points = self._point_strides(self.sums_stride)
        steps = [*row_strides, last.dilation * plan.phases * width]
        for tile, phase in k.grid([self.grid[-1], plan.phases]):
            number = dot([*line, tile], row_major_strides(self.grid))
            source = k.let(((vector * plan.phases + phase) * plan.room + number) * width)
            target = k.let((last.start(tile) * plan.phases + phase) * width)
            self._transform(
                _BACK, _Points(self.sums, source, points), _Points(results, target, steps)
            )

    def _places_of_row(
        self, line: Sequence[Index], row: Sequence[Index], phase: Sequence[Index]
    ) -> tuple[list[Index], list[Index]]:
        """A row's coordinates in the box and in the output, along all spatial axes but the last."""
        in_box, place = [], []
        for n, axis in enumerate(self.plan.axes[:-1]):
            in_box.append((axis.start(line[n]) + row[n] * axis.dilation) * axis.stride + phase[n])
            box_start = self.first[n + 1] * axis.span * axis.stride - axis.crop
            place.append(self.k.let(box_start + in_box[n]))
        return in_box, place

    def _store(
        self, results: Memory, start: Index, first: Sequence[Index], length: Index, pitch: int
    ) -> None:
        """Transposes one row of a vector of channels, applies the epilogue and stores it."""
        k, width, epilogue = self.k, self.width, self.epilogue
        stride = (ceil_div(pitch, width) | 1) * width
        lines, poison = k.scratch(width * stride, _DTYPE), k.variable(self.zero)
        for square in k.loop(ceil_div(length, width)):
            at = square * width
            cells = [
                k.let(results.load(start + (at + n) * width, self.whole)) for n in range(width)
            ]
            for n, line in enumerate(transposed := interleave(k, cells)):
                lines[n * stride + at] = line
            total = _tree(k, transposed, operator.add)
            poison.add(Lanes(width, minimum(length - at, width)).keep(total, 0))
        present = k.piece(self.problem.out_channels, width, first[1])
        for _ in k.when(_is_not_finite(across_lanes(k, poison.value, operator.add))):
            for lane, at in k.grid([present, length]):
                for _ in k.when(_is_not_finite(lines[lane * stride + at])):
                    place = [first[0], first[1] + lane, *first[2:-1], first[-1] + at]
                    lines[lane * stride + at] = self._by_definition(place)
        steps = [operand[-1] for operand in epilogue.strides]
        for lane in k.loop(present):
            place = [first[0], first[1] + lane, *first[2:]]
            target = k.let(dot(place, self.out_strides))
            offsets = [k.let(dot(place, operand)) for operand in epilogue.strides]
            for at, lanes in k.vectors(length, epilogue.width(width), width):
                here = [offset + at * step for offset, step in zip(offsets, steps)]
                value = epilogue.apply(
                    lines.load(lane * stride + at, Lanes(lanes.width)), lanes, here, steps
                )
                self.output.prefetch(target + at + _CHANNELS_AHEAD * self.out_strides[1])
                self.output.store(target + at, value, lanes)

    def _by_definition(self, place: Sequence[Index]) -> Expr:
        k, problem = self.k, self.problem
        image, channel, *outputs = (k.let(x) for x in place)
        first, second, *strides = row_major_strides(problem.inputs[1].shape)
        source_stride, target_stride = (first, second) if problem.transposed else (second, first)
        total = k.variable(constant(0, _DTYPE))
        for taps in k.grid(problem.kernel):
            positions, exists = [], tirx.Not(tirx.isnan(total.value))
            for n, (at, tap) in enumerate(zip(outputs, taps)):
                reach, stride = (
                    as_expr(tap * problem.dilations[n] - problem.pads[n]),
                    problem.strides[n],
                )
                spread = k.let(at - reach if problem.transposed else at + reach)
                positions.append(as_expr(k.let(spread // stride)))
                exists = exists & tirx.EQ(positions[n] * stride, as_expr(spread))
                exists = exists & (positions[n] >= 0) & (positions[n] < self.in_sizes[n])
            for _ in k.when(exists):
                for source in k.loop(problem.in_channels):
                    value = self.data[dot([image, source, *positions], self.in_strides)]
                    at = dot([source, channel, *taps], [source_stride, target_stride, *strides])
                    if self.plan.is_late:
                        at = winograd_weights.place(problem, self.plan, source, channel, *taps)
                    total.add(evaluate(k, problem.prologue, value) * self.weights[at])
        return total.value


def _tree(k: Builder, values: Sequence[Expr], combine: Callable[[Expr, Expr], Expr]) -> Expr:
    while len(values) > 1:
        values = [k.let(combine(a, b)) for a, b in zip(values[::2], values[1::2])]
    return values[0]


def _is_not_finite(value: Expr) -> Expr:
    return tirx.isnan(value) | (tirx.abs(value) >= like(value, math.inf))
