"""A channels-last convolution, transposed convolution or matrix product, in floats or integers.

A register tile holds a few positions and a panel of output channels, which go straight to the
output. A pointwise layer reads its input in place, and any other from a window.

With zero points, the sum of (a - za) * (w - zw) over n terms is formed as
sum(a * w) - za * sum(w) - zw * (sum(a) - n * za). It is exact, since int32 wraps around.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from tvm import tirx

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import ChannelsLast
from tvm_ext.schedules.common.register_tile import RegisterTile
from tvm_ext.schedules.cpu.last.arguments import Arguments
from tvm_ext.schedules.cpu.last.plan import Plan
from tvm_ext.schedules.cpu.last.window import Window, data_zero
from tvm_ext.schedules.cpu.registers import THREADING_CYCLES
from tvm_ext.schedules.dsl.builder import (
    Builder,
    Lanes,
    Memory,
    Variable,
    cast,
    constant,
    splat,
    vector_type,
)
from tvm_ext.schedules.dsl.index import (
    Expr,
    Index,
    as_expr,
    ceil_div,
    clamp,
    dot,
    product,
    row_major_strides,
)
from tvm_ext.schedules.dsl.kernel import Choice, Kernel

_RUNS_AHEAD = 2


class _Item(NamedTuple):
    """One phase of a tile, times one panel of output channels."""

    panel: Index  # counted over all groups
    channel: Index
    is_last: bool | Expr  # in its group
    first_tap: Index
    taps: Index


def build(problem: ChannelsLast, machine: Machine, choice: Choice) -> Kernel:
    return _Product(Plan(problem, machine), choice).build()


class _Product:
    def __init__(self, plan: Plan, choice: Choice) -> None:
        self.plan, self.k, self._choice = plan, Builder(choice), choice
        self._rows, self._vectors = choice["positions"], choice["vectors"]
        self._panel = self._vectors * plan.width
        self._panels = ceil_div(plan.plain.group_outputs, self._panel)
        origins = np.array([x for axis in plan.geometry.axes for x in axis.origins], np.int64)
        self._tables = (plan.taps.starts, plan.taps.places, origins)
        self.io = Arguments(self.k, plan.problem, plan.packed(self._panel), self._tables)
        self._dtype = "int32" if plan.problem.levels else "float32"

    def build(self) -> Kernel:
        k, plan, geometry = self.k, self.plan, self.plan.geometry
        capacity, phases = self._choice["window"], product(geometry.phases)
        tiling = geometry.tiling(plan.sizes(k, "out_size"), capacity, self._rows, k.let)
        tiles = [plan.plain.groups, *tiling.counts]
        for worker in k.workers(self._is_worth_threads()):
            self._start_thread(tiling.window)
            filled, listed = k.variable(-1), k.variable(-1)
            for tile, phase, panel in k.share(
                worker, [k.let(product(tiles)), phases, self._panels]
            ):
                group, *place = k.unravel(tile, tiles)
                for _ in k.when(listed.value != as_expr(tile * phases + phase)):
                    start = [k.let(n * size) for n, size in zip(place, tiling.tile)]
                    extent = [k.piece(*cut) for cut in zip(tiling.positions, tiling.tile, start)]
                    if self._window:
                        for _ in k.when(filled.value != as_expr(tile)):
                            self._window.fill(group, start, extent, self.io.tables[2])
                            filled.set(tile)
                    self._list_positions(start, extent, phase)
                    listed.set(tile * phases + phase)
                self._multiply(self._item(group, phase, panel))
        return Kernel(k.finish(), plan.packings(self._panel), self._tables)

    def _is_worth_threads(self) -> bool:
        work, plan = self.plan.plain.work, self.plan
        if not all(isinstance(factor, int) for factor in work):
            return True
        return bool(product(work) / (4 * plan.width * plan.instruction.terms) > THREADING_CYCLES)

    def _start_thread(self, extents: list[Index]) -> None:
        k, plan, capacity = self.k, self.plan, self._choice["window"]
        most = plan.geometry.plane_bound(capacity, self._rows) + self._rows
        # For each position of the tile and phase: its cell, and its number in the output.
        self._cells, self._targets = k.scratch(most, "int64"), k.scratch(most, "int64")
        self._count = k.variable(0)
        self._window = None
        if plan.in_place:
            return
        self._window = window = Window(k, plan, self.io, capacity, self._rows, extents)
        count, fields = plan.taps.places.shape
        self._tap_cells = k.scratch(count, "int64")
        for tap in k.loop(count):
            place = [self.io.tables[1][tap * fields + field] for field in range(fields)]
            self._tap_cells[tap] = dot(place, [window.plane_cells, *window.strides])

    def _list_positions(self, start: list[Index], extent: list[Index], phase: Index) -> None:
        """The last position is repeated to fill a register tile."""
        k, phases, sizes = self.k, self.plan.geometry.phases, self.plan.sizes(self.k, "out_size")
        remainders = k.unravel(phase, phases)
        extent = [
            count if n == 1 else k.let(clamp(ceil_div(size - r, n) - first, 0, count))
            for count, n, size, r, first in zip(extent, phases, sizes, remainders, start)
        ]
        count, dense = k.let(product(extent)), row_major_strides(extent)
        self._count.set(count)
        for position in k.grid(extent):
            output = [(a + b) * n + r for a, b, n, r in zip(start, position, phases, remainders)]
            target = k.let(dot(output, row_major_strides(sizes)))
            cell = dot(position, self._window.strides) if self._window else target
            self._cells[dot(position, dense)] = as_expr(cell)
            self._targets[dot(position, dense)] = as_expr(target)
        for _ in k.when(count > 0):
            for spare in k.loop(self._rows - 1):
                for listing in (self._cells, self._targets):
                    listing[count + spare] = listing[count - 1]

    def _item(self, group: Index, phase: Index, panel: Index) -> _Item:
        k, starts, counts = self.k, self.io.tables[0], set(np.diff(self.plan.taps.starts).tolist())
        if len(counts) == 1:
            first, taps = phase * min(counts), min(counts)
        else:
            first, taps = k.let(starts[phase]), k.let(starts[phase + 1] - starts[phase])
        channel = k.let(group * self.plan.plain.group_outputs + panel * self._panel)
        self._source = k.let(0 if self._window else group * self.plan.depth)
        is_last = panel + 1 >= self._panels
        return _Item(k.let(group * self._panels + panel), channel, is_last, first, taps)

    def _multiply(self, item: _Item) -> None:
        k, plan, how, rows = self.k, self.plan, self.plan.instruction, self._rows
        data = self._window.elements if self._window else self.io.data
        pitch = plan.depth if self._window else plan.plain.in_channels
        vector, step = plan.width * how.terms, self._panel * how.terms
        unroll = self._choice.get("unroll", how.unroll)
        start = k.let((item.panel * len(plan.taps.places) + item.first_tap) * plan.words * step)
        runs = k.let(ceil_div(self._count.value, rows))
        constants = self._constant_terms(item) if plan.problem.levels else []
        # The next item's weights follow these, and are fetched at an even pace meanwhile.
        ahead = k.variable(start + item.taps * plan.words * step)
        pace = k.let(ceil_div(unroll * step, tirx.max(runs, as_expr(1))))
        for run in k.loop(runs):
            cells = [k.let(self._cells[run * rows + n]) for n in range(rows)]
            if self._choice["fetch"]:
                self._fetch_outputs(item, run)
            registers = RegisterTile(k, rows, self._vectors, plan.width, self._dtype, how.add)
            for tap in k.loop(item.taps):
                moved = k.let(self._tap_cells[item.first_tap + tap]) if self._window else 0
                offsets = [k.let((cell + moved) * pitch + self._source) for cell in cells]
                for word in self._words(unroll, lambda: self._fetch(ahead, pace)):
                    at = k.let(start + (tap * plan.words + word) * step)
                    words = [data.load(x + word * how.terms, Lanes(how.terms)) for x in offsets]
                    weights = [
                        self.io.weights.load(at + n * vector, Lanes(vector))
                        for n in range(self._vectors)
                    ]
                    registers.step(
                        [self._broadcast(x) for x in words], [cast(x, how.weights) for x in weights]
                    )
            self._store(item, run, self._corrected(item, registers, cells, constants))

    def _words(self, unroll: int, fetch: Callable[[], None]) -> Iterator[Index]:
        for first, count in self.k.runs(self.plan.words, unroll):
            if count == unroll:
                fetch()
            for n in range(count):
                yield first + n

    def _fetch(self, ahead: Variable, pace: Index) -> None:
        self.io.weights.prefetch(ahead.value, level=2)
        ahead.add(pace)

    def _fetch_outputs(self, item: _Item, run: Index) -> None:
        """Those of a later run, taken to lie as far on as in an unbroken row."""
        channels, later = self.plan.plain.out_channels, _RUNS_AHEAD * self._rows
        for row in range(self._rows):
            start = (self._targets[run * self._rows + row] + later) * channels + item.channel
            self.io.output.prefetch_run(self.k.let(start), self._panel)

    def _broadcast(self, word: Expr) -> Expr:
        how, width = self.plan.instruction, self.plan.width
        if how.terms == 1:
            return splat(word, width)
        whole = splat(tirx.reinterpret("int32", word), width)
        return tirx.reinterpret(vector_type(how.data, width * how.terms), whole)

    def _by_channel(self, memory: Memory, item: _Item, column: int) -> Expr:
        """Lanes past the last channel read the spare ones that the problem gives such a table."""
        return memory.load(item.channel + column * self.plan.width, Lanes(self.plan.width))

    def _weights_zero(self, item: _Item, column: int) -> Expr:
        zero = self._by_channel(self.io.weights_zero, item, column)
        return zero + constant(self.plan.weights_shift, "int32", self.plan.width)

    def _constant_terms(self, item: _Item) -> list[Expr]:
        """For each vector of the panel, what does not depend on the position."""
        k, plan, width, terms = self.k, self.plan, self.plan.width, []
        count = cast(as_expr(item.taps * plan.plain.group_inputs), "int32")
        for column in range(self._vectors):
            total = k.variable(constant(0, "int32", width))
            for tap in k.loop(item.taps):
                row = item.panel * len(plan.taps.places) + item.first_tap + tap
                total.add(self.io.totals.load(row * self._panel + column * width, Lanes(width)))
            centred = total.value - splat(count, width) * self._weights_zero(item, column)
            bias = self._by_channel(self.io.bias, item, column)
            terms.append(k.let(bias - splat(data_zero(plan, self.io), width) * centred))
        return terms

    def _corrected(
        self, item: _Item, registers: RegisterTile, cells: Sequence[Index], constants: list[Expr]
    ) -> list[tuple[int, int, Expr]]:
        k, sums = self.k, list(registers)
        if constants:
            sums = [(row, column, value + constants[column]) for row, column, value in sums]
        if not (self._window and self._window.totals):
            return sums
        totals = [k.variable(constant(0, "int32")) for _ in cells]
        for tap in k.loop(item.taps):
            for total, cell in zip(totals, cells):
                total.add(self._window.totals[cell + self._tap_cells[item.first_tap + tap]])
        return [
            (r, n, x - splat(totals[r].value, self.plan.width) * self._weights_zero(item, n))
            for r, n, x in sums
        ]

    def _store(self, item: _Item, run: Index, sums: list[tuple[int, int, Expr]]) -> None:
        k, io, width, rows = self.k, self.io, self.plan.width, self._rows
        rest = self.plan.plain.group_outputs % self._panel
        for is_partial in k.branches(bool(rest) and item.is_last):
            if io.is_short and not is_partial:
                places = [io.locate(k.let(self._targets[run * rows + n])) for n in range(rows)]
                for row, column, value in sums:
                    io.write(places[row], item.channel + column * width, value, Lanes(width))
                continue
            held = k.scratch(rows * self._panel, self._dtype)
            for row, column, value in sums:
                held[row * self._panel + column * width] = value
            for row in k.loop(rows):
                place = io.locate(k.let(self._targets[run * rows + row]))
                # A whole panel is one long vector, so that its chains of steps overlap.
                pieces = k.vectors(rest, width) if is_partial else [(0, Lanes(self._panel))]
                for at, lanes in pieces:
                    value = held.load(row * self._panel + at, Lanes(lanes.width))
                    io.write(place, item.channel + at, value, lanes)
