"""A channels-last convolution, transposed convolution or matrix product, in floats or integers.

A register tile holds a few positions and a panel of output channels. A pointwise layer reads its
input in place, and any other from a window.

With zero points, the sum of (a - za) * (w - zw) over n terms is formed as
sum(a * w) - za * sum(w) - zw * (sum(a) - n * za). It is exact, since int32 wraps around.
"""

from typing import NamedTuple

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Convolution
from tvm_ext.schedules.common.register_tile import RegisterTile
from tvm_ext.schedules.cpu import driver
from tvm_ext.schedules.cpu.channels_last.arguments import Arguments, ByPosition
from tvm_ext.schedules.cpu.channels_last.plan import Plan
from tvm_ext.schedules.cpu.conv.frame import Positions, Walk
from tvm_ext.schedules.cpu.lookahead import Lookahead
from tvm_ext.schedules.cpu.micro.instructions import shift
from tvm_ext.schedules.cpu.micro.product import Listed, Source, Tile, multiply, spaced, tile_product
from tvm_ext.schedules.cpu.sinks.output import DIRECT_DEPTH
from tvm_ext.schedules.cpu.sinks.sums import Sums
from tvm_ext.schedules.cpu.sources import window
from tvm_ext.schedules.dsl.builder import Builder, Lanes, Memory, cast, constant, splat, width_of
from tvm_ext.schedules.dsl.index import (
    Expr,
    Index,
    as_expr,
    ceil_div,
    dot,
    maximum,
    product,
    row_major_strides,
)
from tvm_ext.schedules.dsl.kernel import Choice, Kernel
from tvm_ext.schedules.dsl.parts import shared

_RUNS_AHEAD = 2


def build(problem: Convolution, machine: Machine, choice: Choice) -> Kernel:
    return _Product(Plan(problem, machine), choice).build()


class _Finish(NamedTuple):
    """The sink of the register tile whose positions are listed in `targets` from `first` on.

    For integers, `terms` has a panel of what all positions add, and one of the weights' zero
    points. Those multiply `totals`, the sum of each row's data.
    """

    output: ByPosition
    targets: Memory
    held: Sums
    rest: int  # the channels of a group's last panel, if that is not whole
    is_last: Index
    terms: Memory | None
    totals: Memory | None = None
    first: Index = 0

    def take(self, k: Builder, registers: RegisterTile) -> None:
        for is_partial in k.branches(bool(self.rest) and self.is_last > 0):
            if is_partial:
                self.held.take(k, registers)
                self._write_held(k, self.rest)
                continue
            rows = [
                self.output.at(k, self.targets[self.first + n]) for n in range(len(self.held.rows))
            ]
            for row, column, value in registers:
                at = column * self.held.across
                rows[row].write(k, at, self._corrected(row, at, value), Lanes(self.held.across))

    def write_held(self, k: Builder) -> None:
        for is_partial in k.branches(bool(self.rest) and self.is_last > 0):
            self._write_held(k, self.rest * is_partial)

    def _write_held(self, k: Builder, count: int) -> None:
        panel = self.held.down
        for row in k.loop(len(self.held.rows)):
            output = self.output.at(k, self.targets[self.first + row])
            # A whole panel is one long vector, so that its chains of steps overlap.
            for at, lanes in k.vectors(count, self.held.across) if count else [(0, Lanes(panel))]:
                value = self.held.memory.load(row * panel + at, Lanes(lanes.width))
                output.write(k, at, self._corrected(row, at, value), lanes)

    def _corrected(self, row: Index, at: Index, value: Expr) -> Expr:
        lanes = Lanes(width_of(value))
        if self.terms:
            value += self.terms.load(at, lanes)
        if self.terms and self.totals:
            value -= splat(self.totals[row], lanes.width) * self.terms.load(
                self.held.down + at, lanes
            )
        return value


class _Listing(NamedTuple):
    """The cells of `count` positions, each `pitch` elements long. `totals` has each cell's sum."""

    cells: Memory
    count: Index
    pitch: Index
    tap_cells: Listed | None
    totals: Memory | None


@shared
def _runs(
    k: Builder,
    tile: Tile,
    sources: tuple[Source, Source],
    depth: list[Index],
    listing: _Listing,
    finish: _Finish,
    ahead: Lookahead,
    manner: tuple[bool, bool],
) -> None:
    """All the positions of a work item. `manner` is whether to store at once, and to prefetch."""
    (data, weights), rows, (is_direct, fetches) = sources, len(finish.held.rows), manner
    for run in k.loop(ceil_div(listing.count, rows)):
        cells = [k.let(listing.cells[run * rows + n]) for n in range(rows)]
        sink = finish._replace(first=run * rows)
        for row in range(rows * fetches):
            # Those of a later run, taken to lie as far on as in an unbroken row.
            output, start, strides = finish.output.output.tensors[-1]
            later = finish.targets[run * rows + row] + _RUNS_AHEAD * rows
            output.prefetch_run(k.let(start + later * strides[-2]), finish.held.down)
        if listing.totals and listing.tap_cells:
            sink = sink._replace(totals=(totals := k.scratch(rows, "int32")))
            sums = [k.variable(constant(0, "int32")) for _ in cells]
            table, first = listing.tap_cells
            for tap in k.loop(depth[0]):
                for total, cell in zip(sums, cells):
                    total.add(listing.totals[cell + table[first + tap]])
            for n, total in enumerate(sums):
                totals[n] = total.value
        lines = data._replace(lines=[k.let(cell * listing.pitch) for cell in cells])
        if is_direct:
            multiply(k, tile, lines, weights, depth, sink, [ahead])
        else:
            tile_product(k, tile, lines, weights, depth, sink.held, [ahead])
            sink.write_held(k)


class _Product:
    def __init__(self, plan: Plan, choice: Choice) -> None:
        self.plan, self._choice, how = plan, choice, plan.instruction
        self.k = k = Builder(choice)
        self._tile = Tile(how, plan.width, choice.get("unroll", how.unroll))
        self._rows, self._panel = choice["positions"], choice["vectors"] * plan.width
        self._panels = ceil_div(plan.problem.group_outputs, self._panel)
        self.io = Arguments(k, plan.problem, plan.packed(self._panel))
        self._walk = Walk(k, plan.geometry, plan.taps, plan.sizes(k, "out_size"))
        self._output = self.io.output()
        self._bound = plan.geometry.plane_bound(choice["window"], self._rows)

    def build(self) -> Kernel:
        k, plan, walk, levels = self.k, self.plan, self._walk, self.plan.problem.quantisation
        tiles, phases = walk.cut(self._choice["window"], self._rows), product(plan.geometry.phases)
        cycles = product(k.sizes(plan.problem.work)) // (4 * plan.width * plan.instruction.terms)
        # A row may share its padding with the next, so the last is followed by some.
        plane = self._bound + plan.geometry.axes[-1].halo
        for item in driver.items(k, tiles, [phases, self._panels], cycles):
            phase, panel = item.part
            # For each position of the tile and phase: its cell, and its number in the output.
            cells, targets = (k.scratch(self._bound + self._rows, "int64") for _ in range(2))
            count, (first, taps) = k.scratch(1, "int64"), walk.taps_of(phase)
            data = Source(self.io.data, item.tile[0] * plan.depth, (), [0, plan.instruction.terms])
            listing = _Listing(cells, 0, as_expr(plan.problem.in_channels), None, None)
            if not plan.in_place:
                room, tap_cells = plane * product(plan.geometry.planes), walk.tap_cells(item, plane)
                offsets = walk.tap_cells(item, plane, plan.depth)
                totals = k.scratch(room, "int32") if levels and levels.weights_offset else None
                memory = k.scratch(room * plan.depth, plan.instruction.data)
                data = Source(memory, 0, (), [Listed(offsets, first), plan.instruction.terms])
                listed = Listed(tap_cells, as_expr(first)) if totals else None
                listing = _Listing(cells, 0, as_expr(plan.depth), listed, totals)
            before = k.let(item.held.value)
            for _ in item.entering(phase, phases):
                tile = walk.positions(item)
                for _ in k.when(not plan.in_place and (before < item.number * phases)):
                    self._fill(tile, data.memory, listing.totals, plane)
                count[0] = as_expr(self._list_positions(tile, phase, cells, targets))
            listing = listing._replace(count=k.let(count[0]))
            self._multiply(data, listing, targets, (item.tile[0], panel), (first, taps))
        return Kernel(k.finish(), plan.packings(self._panel), walk.tables)

    def _data_zero(self) -> Expr:
        """The zero point of the data as the instruction gets it, in int32."""
        moved = shift(self.io.data.dtype, self.plan.instruction.data)
        return (
            cast(self.io.data_zero[0], "int32") + moved
            if self.plan.problem.quantisation
            else as_expr(0)
        )

    def _fill(self, tile: Positions, memory: Memory, totals: Memory | None, plane: int) -> None:
        k, plan, problem = self.k, self.plan, self.plan.problem
        longest = plan.width * (1 if totals else plan.instruction.terms)
        shape, padding = (problem.group_inputs, plan.depth), cast(self._data_zero(), memory.dtype)
        layout = window.Cells(
            self.io.data, memory, *shape, longest, padding, totals, problem.prologue
        )
        sizes = plan.sizes(k, "in_size")
        strides = [k.let(x) for x in row_major_strides([*sizes, problem.in_channels])[:-1]]
        for number, axes in self._walk.planes(tile, sizes, strides):
            source, halo = tile.group * problem.group_inputs, as_expr(plan.geometry.axes[-1].halo)
            window.fill(k, layout, axes, source, number * plane, halo)

    def _list_positions(
        self, tile: Positions, phase: Index, cells: Memory, targets: Memory
    ) -> Index:
        """Gives their number. The last position is repeated to fill a register tile."""
        k, walk, phases = self.k, self._walk, self.plan.geometry.phases
        remainders, strides = k.unravel(phase, phases), row_major_strides(walk.sizes)
        extent = [as_expr(walk.extent_in_phase(tile, *pair)) for pair in enumerate(remainders)]
        corner = dot([a * n + r for a, n, r in zip(tile.start, phases, remainders)], strides)
        steps = [as_expr(n * stride) for n, stride in zip(phases, strides)]
        own = (corner, steps) if self.plan.in_place else (0, [*map(as_expr, walk.pitches)])
        for listing, (start, moves) in ((cells, own), (targets, (corner, steps))):
            _list(k, listing, as_expr(start), moves, extent, as_expr(self._rows - 1))
        return product(extent)

    def _multiply(
        self,
        data: Source,
        listing: _Listing,
        targets: Memory,
        place: tuple[Index, Index],
        taps: tuple[Index, Index],
    ) -> None:
        """One panel of one group, over the first tap and the count in `taps`."""
        k, plan, tile, (group, panel) = self.k, self.plan, self._tile, place
        vector, step = (n * tile.instruction.terms for n in (plan.width, self._panel))
        row = k.let((group * self._panels + panel) * len(plan.taps.places) + taps[0])
        start, lines = row * plan.words * step, spaced(self._choice["vectors"], vector)
        weights = Source(self.io.weights, start, lines, [plan.words * step, step])
        # The next item's weights follow these, and are fetched at an even pace meanwhile.
        pace = ceil_div(tile.unroll * step, maximum(ceil_div(listing.count, self._rows), 1))
        ahead = Lookahead.paced(k, self.io.weights, 1, start + taps[1] * plan.words * step, pace)

        channel = k.let(group * plan.problem.group_outputs + panel * self._panel)
        output, sizes = self._output
        output = output.at(k, [*[0] * max(1, len(sizes)), channel]).as_arguments()
        held = k.scratch(self._rows * self._panel, tile.instruction.sums)
        finish = _Finish(
            ByPosition(output, [*map(as_expr, sizes)]),
            targets,
            Sums(held, 0, range(self._rows), self._panel, plan.width),
            plan.problem.group_outputs % self._panel,
            as_expr(panel + 2 - self._panels),
            self._terms(channel, row, taps[1]) if plan.problem.quantisation else None,
        )
        is_direct = self.io.is_short and plan.words * len(plan.taps.places) < DIRECT_DEPTH
        depth = [1 if plan.problem.is_pointwise else as_expr(taps[1]), as_expr(plan.words)]
        sources = (data.as_arguments(), weights.as_arguments())
        manner = (is_direct, bool(self._choice["fetch"]))
        _runs(k, tile, sources, depth, listing, finish, ahead, manner)

    def _terms(self, channel: Index, row: Index, taps: Index) -> Memory:
        """See `_Finish`. The problem's tables have spare channels for the lanes past the last."""
        k, io, plan, lanes = self.k, self.io, self.plan, Lanes(self.plan.width)
        terms = k.scratch(2 * self._panel, "int32")
        count = splat(cast(as_expr(taps * plan.problem.group_inputs), "int32"), plan.width)
        for at, _ in k.vectors(self._panel, plan.width):
            total = k.variable(constant(0, "int32", plan.width))
            for tap in k.loop(taps):
                total.add(io.totals.load((row + tap) * self._panel + at, lanes))
            moved = constant(plan.weights_shift, "int32", plan.width)
            terms[self._panel + at] = zero = k.let(
                io.weights_zero.load(channel + at, lanes) + moved
            )
            centred = splat(self._data_zero(), plan.width) * (total.value - count * zero)
            terms[at] = io.bias.load(channel + at, lanes) - centred
        return terms


@shared
def _list(
    k: Builder, listing: Memory, start: Index, moves: list[Index], grid: list[Index], spare: Index
) -> None:
    count = k.variable(0)
    for position in k.grid(grid):
        listing[count.value] = start + dot(position, moves)
        count.add(1)
    for _ in k.when(count.value > 0):
        for n in k.loop(spare):
            listing[count.value + n] = listing[count.value - 1]
