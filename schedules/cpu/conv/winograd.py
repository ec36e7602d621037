"""Convolution with fewer multiplications, and channels along the vector lanes.

A thread transposes a box of the input and transforms its tiles. For each point of the transform,
tiles by channels times channels by outputs is then a matrix product. The sums are transformed back
and transposed into rows.

A transform would spread an infinity or a NaN over its tile, so an output that is not finite is
computed again from the definition. `winograd_range.py` uses that for outputs that would be inexact.
"""

import math
from collections.abc import Sequence

from tvm import tirx

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Convolution, TensorSpec
from tvm_ext.schedules.common.elementwise import Epilogue
from tvm_ext.schedules.cpu import driver
from tvm_ext.schedules.cpu.conv import winograd_rows, winograd_weights
from tvm_ext.schedules.cpu.conv.frame import CHANNELS_AHEAD
from tvm_ext.schedules.cpu.conv.winograd_plan import Plan
from tvm_ext.schedules.cpu.conv.winograd_range import Ranges
from tvm_ext.schedules.cpu.lookahead import Lookahead
from tvm_ext.schedules.cpu.micro import instructions, transforms
from tvm_ext.schedules.cpu.micro.product import Source, Tile, multiply, spaced
from tvm_ext.schedules.cpu.micro.transforms import BACK, FORWARD, Points
from tvm_ext.schedules.cpu.sinks.output import Output, Strided, write
from tvm_ext.schedules.cpu.sinks.sums import Sums
from tvm_ext.schedules.cpu.sources import window
from tvm_ext.schedules.dsl.builder import Builder, Memory, constant
from tvm_ext.schedules.dsl.index import (
    Index,
    as_expr,
    balanced,
    ceil_div,
    dot,
    maximum,
    minimum,
    product,
    row_major_strides,
)
from tvm_ext.schedules.dsl.kernel import Choice, Kernel
from tvm_ext.schedules.dsl.parts import shared

_DTYPE = "float32"
# The terms of each sum whose weights are transformed at once. All their points then stay in L2.
_LATE_DEPTH = 128


def build(problem: Convolution, machine: Machine, choice: Choice) -> Kernel:
    plan = Plan(problem, machine, choice)
    func, packing = _Kernel(problem, plan, choice).build(), winograd_weights.packing(problem, plan)
    share = math.prod(x.products for x in plan.axes) / math.prod(problem.kernel)
    return Kernel(func, {1: packing}, keeps=() if plan.is_late else (1,), work_share=share)


@shared
def _products(
    k: Builder,
    tile: Tile,
    sources: tuple[Source, Source],
    depth: list[Index],
    sums: Sums,
    turns: Index,
    ahead: list[Lookahead],
) -> None:
    """One point's sums for one panel, in `turns` register tiles."""
    rows, weights = sources
    for turn in k.loop(turns):
        moved = k.let(turn * len(rows.lines) * tile.width)
        here = rows._replace(start=rows.start + moved)
        there = sums._replace(start=sums.start + moved)
        multiply(k, tile, here, weights, [*depth, tile.width], there, ahead)


class _Kernel:
    def __init__(self, problem: Convolution, plan: Plan, choice: Choice) -> None:
        self.problem, self.plan, self.width = problem, plan, plan.width
        self.k = k = Builder(choice)
        self.tile = Tile(instructions.plain(_DTYPE), plan.width, choice.get("unroll", 4))
        self.forms = [(axis.outputs, axis.piece) for axis in plan.axes]
        self.data = k.parameter("data", problem.inputs[0])
        self.packed = k.parameter("packed", TensorSpec(plan.packed_shape, _DTYPE))
        epilogue = Epilogue(k, problem.epilogue)
        self.weights = self.packed if plan.is_late else k.parameter("weights", problem.inputs[1])
        self.in_sizes, self.out_sizes = k.sizes(problem.in_size), k.sizes(problem.out_size)
        self.in_strides, self.out_strides = (
            [k.let(x) for x in row_major_strides(k.sizes(spec.shape))]
            for spec in (problem.inputs[0], problem.output)
        )
        self.output = Output.of(epilogue, k.parameter("output", problem.output), self.out_strides)
        # In elements. An odd number of vectors spreads a tile's points over all cache sets.
        self.block_stride = (plan.room + plan.extra) * plan.width
        self.tiles_stride = (plan.in_vectors * (plan.room + plan.extra) | 1) * plan.width
        self.sums_stride = (plan.columns * plan.room | 1) * plan.width

    def build(self) -> tirx.PrimFunc:
        k, plan = self.k, self.plan
        totals = [k.size(self.problem.batch)]
        totals += [k.let(axis.spans(size)) for axis, size in zip(plan.axes, self.out_sizes)]
        box = [plan.images, *plan.box]
        for item in driver.items(k, [k.let(ceil_div(*x)) for x in zip(totals, box)], [plan.parts]):
            self.tiles = k.scratch(plan.points * self.tiles_stride, _DTYPE)
            self.sums = k.scratch(plan.points * self.sums_stride, _DTYPE)
            self.ranges = Ranges(k, self.problem, plan)
            self.first = [k.let(n * size) for n, size in zip(item.tile, box)]
            self.extent = [k.piece(*cut) for cut in zip(totals, box, self.first)]
            spans = zip(self.extent[1:], plan.axes)
            self.grid = [self.extent[0], *(k.let(n * axis.dilation) for n, axis in spans)]
            # The register tiles that the box's Winograd tiles fill.
            self.turns = k.let(ceil_div(product(self.grid), plan.rows))
            for _ in item.entering():
                self._fill()
            (self._multiply_late if plan.is_late else self._multiply)(*item.part)
            self._write(*item.part)
        return k.finish()

    def _point_strides(self, stride: int) -> list[int]:
        """Along each axis of a transformed tile, if neighbouring points are `stride` apart."""
        return [x * stride for x in row_major_strides([axis.points for axis in self.plan.axes])]

    def _fill(self) -> None:
        """Transforms every tile of the box, one vector of input channels at a time."""
        k, plan, width, axes = self.k, self.plan, self.width, self.plan.axes
        cells, *pitches = row_major_strides([1, *plan.window])
        turned = k.scratch(cells * width, _DTYPE)
        # Along each axis, the tiles lie by span and then by their place among those of one span.
        spans = [k.let(self.extent[1] + plan.pieces - 1), *self.extent[2:]]
        grid = [n for count, axis in zip(spans, axes) for n in (count, axis.dilation)]
        count, *moves = (k.let(x * width) for x in row_major_strides([1, *grid]))
        steps = [pitch * axis.dilation * width for pitch, axis in zip(pitches, axes)]
        reads = [n * pitch * width for pitch, axis in zip(pitches, axes) for n in (axis.span, 1)]
        reaches = [
            window.Reach(k.let(first * x.span + x.origin), 1, k.let(x.reach(n)), *rest)
            for x, first, n, *rest in zip(
                axes, self.first[1:], self.extent[1:], self.in_sizes, self.in_strides[2:], pitches
            )
        ]
        self.ranges.start(self.extent[0])
        for vector in k.loop(plan.in_vectors):
            corner = vector * self.block_stride
            for image in k.loop(self.extent[0]):
                layout = window.Turned(
                    *(self.data, turned, self.problem.prologue, width),
                    present=k.piece(self.problem.in_channels, width, vector * width),
                    stride=self.in_strides[1],
                    fetches=plan.in_vectors > 1,
                    peaks=self.ranges.peaks,
                    first_peak=as_expr(image * cells),
                )
                source = dot([self.first[0] + image, vector * width], self.in_strides)
                window.fill(k, layout, reaches, source, 0)
                points = self._point_strides(self.tiles_stride)
                target = Points(self.tiles, corner + image * count, points, moves)
                ends = Points(turned, 0, steps, reads), target
                transforms.transform(k, FORWARD, self.forms, ends, grid, width)
            # The last register tile reads on, and a stale subnormal there would be slow.
            used = k.let(corner + self.extent[0] * count)
            for spare, point in k.grid([-product(self.grid) % plan.rows, plan.points]):
                cell = used + point * self.tiles_stride + spare * width
                self.tiles[cell] = constant(0, _DTYPE, width)
        self.ranges.judge(self.extent)

    def _multiply(self, part: Index) -> None:
        """For each point of the transform: tiles by channels, times channels by outputs."""
        k, plan = self.k, self.plan
        _, _, panels, depth, panel = plan.packed_shape
        pace = k.let(ceil_div(panel, self.turns))
        for point, number in k.grid([plan.points, panels]):
            start = k.let(((part * plan.points + point) * panels + number) * depth * panel)
            # The next panel is fetched, at an even pace, while this one is in use.
            ahead = Lookahead.paced(k, self.packed, self.tile.unroll, start + depth * panel, pace)
            self._product(point, number, (0, plan.in_vectors), (self.packed, start), ahead)

    def _multiply_late(self, part: Index) -> None:
        """The same, a few vectors of input channels at a time, after transforming their weights."""
        k, plan, width = self.k, self.plan, self.width
        _, panels, sources, taps, panel = plan.packed_shape
        chunk = balanced(plan.in_vectors, _LATE_DEPTH // (plan.pieces * width))
        stride = (plan.pieces * chunk * panel | 1) * width
        points = k.scratch(plan.points * stride, _DTYPE)
        pace = k.let(ceil_div(taps * panel, plan.points * plan.pieces * self.turns))
        for number, turn in k.grid([panels, ceil_div(plan.in_vectors, chunk)]):
            first, count = k.let(turn * chunk), k.piece(plan.in_vectors, chunk, turn * chunk)
            start = as_expr(((part * panels + number) * sources + first * width) * taps * panel)
            packed = Points(self.packed, start, [panel], [taps * panel, width])
            target = Points(points, 0, [as_expr(count * width * panel), stride], [panel, width])
            grid = [as_expr(count * width), plan.vectors]
            transforms.transform_weights(k, self.forms[0], taps, packed, target, grid, width)
            later = start + count * width * taps * panel
            ahead = Lookahead.paced(k, self.packed, self.tile.unroll, later, pace)
            for point in k.loop(plan.points):
                self._product(point, number, (first, count), (points, point * stride), ahead)

    def _product(
        self,
        point: Index,
        number: Index,
        channels: tuple[Index, Index],
        weights: tuple[Memory, Index],
        ahead: Lookahead,
    ) -> None:
        """One point's sums for the panel `number`, over `channels`: a first vector and a count."""
        plan, width, (first, count) = self.plan, self.width, channels
        shift, panel = plan.axes[0].dilation * product(self.grid[2:]) * width, plan.vectors * width
        start = point * self.tiles_stride + first * self.block_stride
        rows = Source(self.tiles, start, spaced(plan.rows, width), [shift, self.block_stride, 1])
        moves = [count * width * panel, width * panel, panel]
        columns = Source(*weights, spaced(plan.vectors, width), moves)
        corner = point * self.sums_stride + number * plan.vectors * plan.room * width
        across = plan.room * width if self.forms[1:] else as_expr(plan.room * width)
        sums = Sums(self.sums, as_expr(corner), range(plan.rows), width, across, first)
        sources, depth = (rows.as_arguments(), columns.as_arguments()), [plan.pieces, count]
        _products(
            self.k,
            self.tile,
            sources,
            [*map(as_expr, depth)],
            sums,
            as_expr(self.turns),
            [ahead] * (not plan.is_resident),
        )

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
                    tests = [
                        (x >= 0) & (x < n) for x, n in zip(map(as_expr, place), self.out_sizes)
                    ]
                    for _ in k.when(tirx.all(as_expr(end) > as_expr(begin), *tests)):
                        first = [self.first[0] + image, channel, *place, begin]
                        start = k.let(dot(row, row_strides) + (begin - origin) * width)
                        length = k.let(end - begin)
                        self.ranges.apply([image, *in_box, begin - origin], length, results, start)
                        self._store(results, start, first, length, pitch)

    def _transform_line(
        self, vector: Index, line: Sequence[Index], results: Memory, row_strides: Sequence[int]
    ) -> None:
        """From the sums of the tiles along the last axis to outputs, phases interleaved."""
        plan, width, last = self.plan, self.width, self.plan.axes[-1]
        first = vector * plan.phases * plan.room + dot(line, row_major_strides(self.grid))
        moves = [n * width for n in (last.dilation, 1, plan.room)]
        source = Points(self.sums, first * width, self._point_strides(self.sums_stride), moves)
        moves = [n * width for n in (last.span * plan.phases, plan.phases, 1)]
        target = Points(results, 0, [*row_strides, last.dilation * plan.phases * width], moves)
        grid = [self.extent[-1], last.dilation, plan.phases]
        transforms.transform(self.k, BACK, self.forms, (source, target), grid, width)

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
        k, width, problem = self.k, self.width, self.problem
        stride = (ceil_div(pitch, width) | 1) * width
        lines = Strided(
            k.scratch(width * stride, _DTYPE), 0, [stride if self.forms[1:] else as_expr(stride), 1]
        )
        extents = [k.piece(problem.out_channels, width, first[1]), length]
        for _ in k.when(winograd_rows.turned(k, results, start, lines, length, width)):
            data = Strided(self.data, 0, self.in_strides)
            weights = winograd_weights.plain(problem, self.plan, self.weights)
            winograd_rows.repair(k, problem, data, weights, lines, first, extents)
        output = self.output.at(k, first).along((1, 1), (-1, 1))
        write(k, output, lines, extents, width, as_expr(CHANNELS_AHEAD * self.out_strides[1]))
