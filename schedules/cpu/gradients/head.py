"""The gradients of a product and its cross-entropy, with no more than a block of logits at a time.

The logits are computed again, and each row's log-sum-exp turns them into their gradients. A part of
the classes has sums of its own for the data's gradient. There is one for each of the target's
cores, whatever the threads in use, so the order of the sum is fixed.
"""

import operator

from tvm import tirx

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Primitive, outputs
from tvm_ext.schedules.cpu.lookahead import Lookahead
from tvm_ext.schedules.cpu.micro import instructions
from tvm_ext.schedules.cpu.micro.product import Source, Tile, spaced, tile_product
from tvm_ext.schedules.cpu.micro.registers import across_lanes
from tvm_ext.schedules.cpu.sinks.output import Strided
from tvm_ext.schedules.cpu.sinks.sums import Sums
from tvm_ext.schedules.cpu.sources import panels
from tvm_ext.schedules.dsl import vector_math
from tvm_ext.schedules.dsl.builder import Builder, Lanes, Memory, cast, constant, like, splat
from tvm_ext.schedules.dsl.index import Expr, Index, as_expr, ceil_div, maximum, minimum, round_up
from tvm_ext.schedules.dsl.kernel import Choice

_LINES = 6  # of a register tile
_ROWS, _MOST_CLASSES = 512, 192  # in a block


def build(problem: Primitive, machine: Machine, choice: Choice) -> tirx.PrimFunc:
    return _Kernel(problem, machine, choice).build()


class _Kernel:
    def __init__(self, problem: Primitive, machine: Machine, choice: Choice) -> None:
        self.k = k = Builder(choice)
        self.dtype = problem.output.dtype
        self.parts = machine.cores
        self.smoothing = problem["smoothing"]
        self.data, self.weights, self.bias, self.labels, self.totals, self.given = (
            k.parameter("input", x) for x in problem.inputs
        )
        self.of_data, self.of_weights, self.of_bias = (
            k.parameter("output", x) for x in outputs(problem)
        )
        self.rows = k.size(problem.output.shape[0])
        self.classes, self.depth = map(int, problem.inputs[1].shape)
        self.width, self.vectors = machine.lanes(self.dtype), machine.registers // 8
        self.panel, self.whole = self.vectors * self.width, Lanes(self.width)
        self.tile = Tile(instructions.plain(self.dtype), self.width, 4)
        fitting = machine.l2_bytes // 3 // (self.depth * machine.vector_bytes // self.width)
        self.block = min(_MOST_CLASSES, round_up(max(fitting, 8 * _LINES), _LINES))
        self.panels = ceil_div(self.depth, self.panel)  # along the depth
        self.pitch = _ROWS + self.width  # of a class's logits
        self.room = self.panels * (_ROWS + _LINES) * self.panel  # of a part's sums

    def build(self) -> tirx.PrimFunc:
        k = self.k
        self.across, self.along, self.sums = (
            k.scratch(n * self.room, self.dtype, for_thread=False) for n in (1, 1, self.parts)
        )
        # With no rows, one turn stores the zeros.
        for turn in k.loop(maximum(ceil_div(self.rows, _ROWS), 1)):
            self.first = k.let(turn * _ROWS)
            self.count = k.let(minimum(self.rows - self.first, _ROWS))
            self._pack()
            blocks = ceil_div(self.classes, self.block)
            for part in k.each(self.parts):
                for at, _ in k.vectors(self.room, self.width):
                    self.sums[part * self.room + at] = constant(0, self.dtype, self.width)
                low, high = (k.let(blocks * (part + n) // self.parts) for n in (0, 1))
                for number in k.loop(high - low):
                    first = k.let((low + number) * self.block)
                    self._classes(first, k.piece(self.classes, self.block, first), part)
            self._join()
        return k.finish()

    def _panel_of(
        self, source: Memory, row: Index, number: Index, target: Memory, at: Index
    ) -> None:
        """One panel of a row, with zeros past its end."""
        k, first = self.k, self.k.let(number * self.panel)
        if self.depth % self.panel:
            for n in range(self.vectors):
                target[at + n * self.width] = constant(0, self.dtype, self.width)
        for n, lanes in k.vectors(k.piece(self.depth, self.panel, first), self.width):
            target[at + n] = lanes.keep(source.load(row * self.depth + first + n, lanes), 0)

    def _pack(self) -> None:
        """The rows in two forms: side by side along the lanes, and each along the lanes."""
        k, width, panel, depth = self.k, self.width, self.panel, self.depth
        for number, vector in k.parallel([ceil_div(self.count, panel), self.vectors], True):
            first = k.let(number * panel + vector * width)
            source = Strided(self.data, self.first * depth, [1])
            target = Strided(self.across, number * depth * panel + vector * width, [panel])
            panels.pack(k, source, panels.evenly(first, self.count, depth), target, [depth], width)
            for row, n in k.grid([minimum(self.count - first, width), self.panels]):
                at = k.let((n * _ROWS + first + row) * panel)
                self._panel_of(self.data, self.first + first + row, n, self.along, at)

    def _classes(self, first: Index, count: Index, part: Index) -> None:
        k, width, panel, depth, pitch = self.k, self.width, self.panel, self.depth, self.pitch
        logits = k.scratch((self.block + _LINES) * pitch, self.dtype)
        tiles, lanes = k.let(ceil_div(count, _LINES)), spaced(self.vectors, width)

        def product(
            rows: Source, memory: Memory, start: Index, steps: Index, sink: Sums, *ahead: Lookahead
        ) -> None:
            columns = Source(memory, start, lanes, [panel])
            tile_product(k, self.tile, rows, columns, [as_expr(steps)], sink, [*ahead])

        for number, tile in k.grid([ceil_div(self.count, panel), tiles]):
            # Missing classes repeat the last.
            lines = [as_expr(minimum(tile * _LINES + n, count - 1) * depth) for n in range(_LINES)]
            corner = as_expr(tile * _LINES * pitch + number * panel)
            rows = Source(self.weights, first * depth, lines, [1])
            product(
                rows,
                self.across,
                number * depth * panel,
                depth,
                Sums(logits, corner, range(_LINES), pitch, width),
            )
        for n in k.loop(count):
            self._differentiate(logits, k.let(n * pitch), k.let(first + n))
        copy, finished = (k.scratch(n * panel, self.dtype) for n in (self.block, _LINES))
        # While it works, it asks for the lines that it will write, and for the next weights.
        pace = k.let(ceil_div(_LINES * panel * self.tile.unroll, maximum(self.count, 1)))
        starts = (self.of_weights, first), (self.weights, first + self.block)
        results, later = (Lookahead.paced(k, x, 1, n * depth, pace) for x, n in starts)
        for number in k.loop(self.panels):
            for n in k.loop(count):
                self._panel_of(self.weights, first + n, number, copy, k.let(n * panel))
            for tile in k.loop(ceil_div(self.count, _LINES)):
                corner = as_expr(
                    part * self.room + (number * (_ROWS + _LINES) + tile * _LINES) * panel
                )
                sink = Sums(self.sums, corner, range(_LINES), panel, width, as_expr(1))
                product(
                    Source(logits, tile * _LINES, spaced(_LINES, 1), [pitch]),
                    copy,
                    0,
                    count,
                    sink,
                    results,
                )
        for number, tile in k.grid([self.panels, tiles]):
            rows = Source(logits, tile * _LINES * pitch, spaced(_LINES, pitch), [1])
            sink = Sums(finished, 0, range(_LINES), panel, width)
            product(rows, self.along, number * _ROWS * panel, self.count, sink, later)
            for n in k.loop(minimum(count - tile * _LINES, _LINES)):
                start = k.let((first + tile * _LINES + n) * depth + number * panel)
                for at, some in k.vectors(k.piece(depth, panel, number * panel), width):
                    self._add(
                        self.of_weights, start + at, finished.load(n * panel + at, self.whole), some
                    )

    def _add(self, output: Memory, at: Index, value: Expr, lanes: Lanes) -> None:
        for is_later in self.k.branches(self.first > 0):
            output.store(at, value + output.load(at, lanes) if is_later else value, lanes)

    def _differentiate(self, logits: Memory, start: Index, number: Index) -> None:
        k, width = self.k, self.width
        total = k.variable(constant(0, self.dtype, width))
        bias = k.let(splat(self.bias[number], width))
        own = 1 - self.smoothing + self.smoothing / self.classes
        other = self.smoothing / self.classes
        for at, lanes in k.vectors(self.count, width):
            labels, totals, given = (
                x.load(self.first + at, lanes) for x in (self.labels, self.totals, self.given)
            )
            gap = k.let(logits.load(start + at, self.whole) + bias - totals)
            # Rounding may leave a logit just over the log-sum-exp.
            share = vector_math.exp_nonpositive(
                k.let(tirx.Select(gap > like(gap, 0), like(gap, 0), gap))
            )
            is_label = tirx.EQ(labels, splat(cast(as_expr(number), "int64"), width))
            wanted = tirx.Select(is_label, like(gap, own), like(gap, other))
            logits[start + at] = slope = k.let(lanes.keep(k.let((share - wanted) * given), 0))
            total.add(slope)
        self._add(self.of_bias, number, k.let(across_lanes(k, total.value, operator.add)), Lanes(1))

    def _join(self) -> None:
        k, panel = self.k, self.panel
        for row, number in k.parallel([self.count, self.panels], True):
            start = k.let((number * (_ROWS + _LINES) + row) * panel)
            for at, lanes in k.vectors(k.piece(self.depth, panel, number * panel), self.width):
                total = k.variable(constant(0, self.dtype, self.width))
                for part in k.loop(self.parts):
                    total.add(self.sums.load(part * self.room + start + at, self.whole))
                self.of_data.store(
                    (self.first + row) * self.depth + number * panel + at, total.value, lanes
                )
