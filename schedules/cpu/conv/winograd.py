"""Convolution with fewer multiplications, in either layout, with channels along the vector lanes.

A thread copies a box of the input and transforms its tiles. For each point of the transform, tiles
by channels times channels by outputs is then a matrix product. The sums are transformed back.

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
from tvm_ext.schedules.cpu.conv import winograd_weights
from tvm_ext.schedules.cpu.conv.winograd_box import DTYPE, Box, channels_second, strides_of
from tvm_ext.schedules.cpu.conv.winograd_output import Writer
from tvm_ext.schedules.cpu.conv.winograd_plan import Plan
from tvm_ext.schedules.cpu.lookahead import Lookahead
from tvm_ext.schedules.cpu.micro import instructions, shorts, transforms
from tvm_ext.schedules.cpu.micro.product import Source, Tile, multiply, spaced
from tvm_ext.schedules.cpu.micro.shorts import Scaled
from tvm_ext.schedules.cpu.micro.transforms import Points
from tvm_ext.schedules.cpu.sinks.output import Output, Strided
from tvm_ext.schedules.cpu.sinks.sums import Sums
from tvm_ext.schedules.dsl.builder import Builder, Memory
from tvm_ext.schedules.dsl.index import Index, as_expr, ceil_div, product
from tvm_ext.schedules.dsl.kernel import Choice, Kernel, Rows
from tvm_ext.schedules.dsl.parts import shared


def build(problem: Convolution, machine: Machine, choice: Choice) -> Kernel:
    plan = Plan(problem, machine, choice)
    func = _Kernel(problem, machine, plan, choice).build()
    share = math.prod(x.products for x in plan.axes) / math.prod(problem.kernel)
    packings = {1: winograd_weights.packing(problem, plan)}
    axis, keeps = plan.axes[0], () if plan.is_late else (1,)
    step, spans = axis.span * axis.stride, plan.box[0] if plan.axes[1:] else plan.fewest_spans
    rows = Rows(step, step * spans, axis.reach(int(axis.crop > 0)))
    return Kernel(func, packings, keeps=keeps, work_share=share, rows=rows)


@shared
def _products(
    k: Builder,
    tile: Tile,
    sources: tuple[Source, Source],
    depth: list[Index],
    sink: Sums | Scaled,
    turns: Index,
    ahead: list[Lookahead],
) -> None:
    """One point's sums for one panel, in `turns` register tiles."""
    rows, weights = sources
    for turn in k.loop(turns):
        first = k.let(turn * len(rows.lines))
        here = rows._replace(start=rows.start + first * tile.width)
        steps = tile.width // tile.instruction.terms
        multiply(k, tile, here, weights, [*depth, steps], sink.from_row(first), ahead)


class _Kernel:
    def __init__(self, problem: Convolution, machine: Machine, plan: Plan, choice: Choice) -> None:
        self.problem, self.plan, self.width, self._cores = problem, plan, plan.width, machine.cores
        self.k = k = Builder(choice)
        how = (plan.in_16_bits and instructions.of_shorts(machine)) or instructions.plain(DTYPE)
        self.tile = Tile(how, plan.width, choice.get("unroll", how.unroll))
        data = k.parameter("data", problem.inputs[0])
        shape = plan.packed_shape
        if not (problem.constant_weights or plan.is_late):
            shape = (*shape[:-1], plan.vectors, plan.width)
        self.packed = k.parameter("packed", TensorSpec(shape, plan.packed_dtype))
        epilogue = Epilogue(k, problem.epilogue)
        weights = self.packed if plan.is_late else k.parameter("weights", problem.inputs[1])
        self.weights = winograd_weights.plain(problem, plan, weights)
        output, order = k.parameter("output", problem.output), channels_second(problem)
        strides = strides_of(k, problem.inputs[0])
        self.data = Strided(data, 0, [strides[axis] for axis in order])
        whole = Output.of(epilogue, output, strides_of(k, problem.output))
        self.output = whole.along(*((axis, 1) for axis in order))

    def build(self) -> tirx.PrimFunc:
        k, plan, problem = self.k, self.plan, self.problem
        totals = [k.size(problem.batch)]
        totals += [k.let(x.spans(n)) for x, n in zip(plan.axes, k.sizes(problem.out_size))]
        sizes = [plan.images, *plan.box]
        if len(plan.axes) == 1 and not isinstance(totals[1], int):
            sizes[1] = k.let(plan.evened(totals[1], self._cores))
        counts = [k.let(ceil_div(*x)) for x in zip(totals, sizes)]
        for item in driver.items(k, counts, [plan.parts]):
            first = [k.let(n * size) for n, size in zip(item.tile, sizes)]
            extent = [k.piece(*cut) for cut in zip(totals, sizes, first)]
            self.box = Box(k, problem, plan, first, extent)
            if plan.in_16_bits:
                self.levels = k.scratch(plan.points * plan.tiles_stride, "int16")
                self.scales = k.scratch(plan.points * plan.room + plan.width, DTYPE)
            for _ in item.entering():
                self.box.fill(self.data)
                if plan.in_16_bits:
                    self._quantise()
            (self._multiply_late if plan.is_late else self._multiply)(*item.part)
            Writer(self.box, self.data, self.weights, self.output).write(*item.part)
        return k.finish()

    def _quantise(self) -> None:
        plan = self.plan
        strides = [as_expr(plan.tiles_stride), plan.width, as_expr(plan.block_stride)]
        tiles = Strided(self.box.tiles, 0, strides)
        scales = Strided(self.scales, 0, [as_expr(plan.room), 1])
        grid = as_expr(plan.points), as_expr(self.box.turns * plan.rows), plan.in_vectors
        shorts.quantise(self.k, tiles, self.levels, scales, grid, plan.width)

    def _multiply(self, part: Index) -> None:
        """For each point of the transform: tiles by channels, times channels by outputs."""
        k, plan = self.k, self.plan
        _, _, panels, depth, panel = plan.packed_shape
        pace = k.let(ceil_div(panel * self.tile.instruction.terms, self.box.turns))
        for point, number in k.grid([plan.points, panels]):
            start = k.let(((part * plan.points + point) * panels + number) * depth * panel)
            # The next panel is fetched, at an even pace, while this one is in use.
            ahead = Lookahead.paced(k, self.packed, self.tile.unroll, start + depth * panel, pace)
            lookaheads = [ahead] * (not plan.is_resident)
            self._product(point, number, (0, plan.in_vectors), (self.packed, start), lookaheads)

    def _multiply_late(self, part: Index) -> None:
        """The same, a few vectors of input channels at a time, after transforming their weights."""
        k, plan, width, chunk = self.k, self.plan, self.width, self.plan.chunk
        _, panels, sources, taps, panel = plan.packed_shape
        stride = (plan.pieces * chunk * panel | 1) * width
        points = k.scratch(plan.points * stride, DTYPE)
        pace = k.let(ceil_div(taps * panel, plan.points * plan.pieces * self.box.turns))
        for number, turn in k.grid([panels, ceil_div(plan.in_vectors, chunk)]):
            first, count = k.let(turn * chunk), k.piece(plan.in_vectors, chunk, turn * chunk)
            start = as_expr(((part * panels + number) * sources + first * width) * taps * panel)
            packed = Points(self.packed, start, [panel], [taps * panel, width])
            target = Points(points, 0, [as_expr(count * width * panel), stride], [panel, width])
            grid = [as_expr(count * width), plan.vectors]
            transforms.transform_weights(k, plan.forms, taps, packed, target, grid, width)
            later = start + count * width * taps * panel
            ahead = Lookahead.paced(k, self.packed, self.tile.unroll, later, pace)
            for point in k.loop(plan.points):
                self._product(point, number, (first, count), (points, point * stride), [ahead])

    def _product(
        self,
        point: Index,
        number: Index,
        channels: tuple[Index, Index],
        weights: tuple[Memory, Index],
        ahead: Sequence[Lookahead],
    ) -> None:
        """One point's sums for the panel `number`, over `channels`: a first vector and a count."""
        plan, box, width, (first, count) = self.plan, self.box, self.width, channels
        terms, panel = self.tile.instruction.terms, plan.vectors * width
        shift = plan.axes[0].dilation * product(box.grid[2:]) * width
        start = point * plan.tiles_stride + first * plan.block_stride
        tiles = self.levels if plan.in_16_bits else box.tiles
        rows = Source(tiles, start, spaced(plan.rows, width), [shift, plan.block_stride, terms])
        moves = [count * width * panel, width * panel, terms * panel]
        columns = Source(*weights, spaced(plan.vectors, terms * width), moves)
        corner = as_expr(point * plan.sums_stride + number * plan.vectors * plan.room * width)
        across = plan.room * width if plan.axes[1:] else as_expr(plan.room * width)
        sums = Sums(box.sums, corner, range(plan.rows), width, across, first)
        last = as_expr(weights[1] + plan.depth * panel)
        sink = (
            Scaled(sums, self.scales, as_expr(point * plan.room), self.packed, last)
            if plan.in_16_bits
            else sums
        )
        sources = rows.as_arguments(), columns.as_arguments()
        depth = [1 if plan.pieces == 1 else as_expr(plan.pieces), as_expr(count)]
        _products(self.k, self.tile, sources, depth, sink, as_expr(box.turns), [*ahead])
