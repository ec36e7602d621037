"""The way from a box's sums to the output: transformed back, mended and stored, row by row."""

import math
from collections.abc import Sequence

from tvm import tirx

from tvm_ext.schedules.cpu.conv import winograd_rows
from tvm_ext.schedules.cpu.conv.frame import CHANNELS_AHEAD
from tvm_ext.schedules.cpu.conv.winograd_box import DTYPE, Box
from tvm_ext.schedules.cpu.conv.winograd_weights import Plain
from tvm_ext.schedules.cpu.micro import transforms
from tvm_ext.schedules.cpu.micro.transforms import BACK, Points
from tvm_ext.schedules.cpu.sinks.output import Output, Strided, write
from tvm_ext.schedules.dsl.index import (
    Index,
    as_expr,
    ceil_div,
    dot,
    maximum,
    minimum,
    row_major_strides,
)

_RESULT_BYTES = 16 << 10  # so that they stay in L1


class Writer:
    """The grids of `data` and `output` have the channels second, in either layout.

    Channels first, a row of results has one vector of them, and is transposed. Channels last, it
    has all of a part's, and is therefore shorter.
    """

    def __init__(self, box: Box, data: Strided, weights: Plain, output: Output) -> None:
        self.k, self.box, self.plan, self.problem = box.k, box, box.plan, box.problem
        self._data, self._weights, self._output = data, weights, output
        plan, (*outer, last) = box.plan, box.plan.axes
        self._rows = [axis.outputs for axis in outer]  # those that a line of tiles gives
        self._vectors = plan.block if box.problem.channels_last else 1
        self._cell, self._span = self._vectors * plan.width, last.span * plan.phases
        each = 4 * math.prod(self._rows) * self._span * self._cell
        most = max(1, _RESULT_BYTES // each) if box.problem.channels_last else plan.box[-1]
        self._spans = min(most, plan.box[-1])
        self._pitch = (self._spans * self._span + plan.width) | 1
        self._results = box.k.scratch(math.prod(self._rows) * self._pitch * self._cell, DTYPE)
        self._row_strides = [x * self._pitch * self._cell for x in row_major_strides(self._rows)]

    def write(self, part: Index) -> None:
        k, plan, box, width = self.k, self.plan, self.box, self.plan.width
        *phase, block = k.unravel(part, [*plan.outer_phases, plan.blocks])
        present = k.piece(
            ceil_div(self.problem.out_channels, width), plan.block, block * plan.block
        )
        runs = 1 if self._spans == plan.box[-1] else ceil_div(box.extent[-1], self._spans)
        for turn, *line, run in k.grid([ceil_div(present, self._vectors), *box.grid[:-1], runs]):
            spans = run * self._spans, k.piece(box.extent[-1], self._spans, run * self._spans)
            self._transform(turn, line, spans)
            self._write_rows(k.let((block * plan.block + turn) * width), line, phase, spans)

    def _transform(self, vector: Index, line: Sequence[Index], spans: tuple[Index, Index]) -> None:
        """From the sums of a run of spans along the last axis to outputs, phases interleaved."""
        plan, width, last, cell = self.plan, self.plan.width, self.plan.axes[-1], self._cell
        tile = dot([*line, spans[0] * last.dilation], row_major_strides(self.box.grid))
        first = (vector * plan.phases * plan.room + tile) * width
        moves = [n * width for n in (last.dilation, 1, plan.room, plan.phases * plan.room)]
        source = Points(self.box.sums, first, plan.point_strides(plan.sums_stride), moves)
        steps = plan.strides([*self._row_strides, last.dilation * plan.phases * cell])
        target = Points(
            self._results, 0, steps, [self._span * cell, plan.phases * cell, cell, width]
        )
        grid = [spans[1], last.dilation, plan.phases, self._vectors]
        transforms.transform(
            self.k, BACK, plan.forms, (source, target), grid, width, len(plan.axes)
        )

    def _write_rows(
        self,
        channel: Index,
        line: Sequence[Index],
        phase: Sequence[Index],
        spans: tuple[Index, Index],
    ) -> None:
        k, box, sizes = self.k, self.box, self.k.sizes(self.problem.out_size)
        # Where the box and the run start in a row of the output, and the part that the output has.
        corner = k.let(box.first[-1] * self._span - self.plan.axes[-1].crop)
        origin = k.let(corner + spans[0] * self._span)
        begin = k.let(maximum(origin, 0))
        length = k.let(minimum(origin + spans[1] * self._span, sizes[-1]) - begin)
        for row in k.grid(self._rows):
            in_box, place = self._places_of_row(line[1:], row, phase)
            tests = [(x >= 0) & (x < n) for x, n in zip(map(as_expr, place), sizes)]
            for _ in k.when(tirx.all(as_expr(length) > 0, *tests)):
                start = k.let(dot(row, self._row_strides) + (begin - origin) * self._cell)
                results = Strided(self._results, start, [self._cell, 1])
                box.ranges.apply([line[0], *in_box, begin - corner], length, results)
                self._store(results, [box.first[0] + line[0], channel, *place, begin], length)

    def _places_of_row(
        self, line: Sequence[Index], row: Sequence[Index], phase: Sequence[Index]
    ) -> tuple[list[Index], list[Index]]:
        """A row's coordinates in the box and in the output, along all spatial axes but the last."""
        in_box, place = [], []
        for n, axis in enumerate(self.plan.axes[:-1]):
            in_box.append((axis.start(line[n]) + row[n] * axis.dilation) * axis.stride + phase[n])
            box_start = self.box.first[n + 1] * axis.span * axis.stride - axis.crop
            place.append(self.k.let(box_start + in_box[n]))
        return in_box, place

    def _store(self, results: Strided, first: Sequence[Index], length: Index) -> None:
        k, width, problem, (memory, start, _) = self.k, self.plan.width, self.problem, results
        extents = [k.piece(problem.out_channels, self._cell, first[1]), length]
        if problem.channels_last:
            lines = Strided(memory, as_expr(start), [1, self._cell])
            is_spoilt = winograd_rows.any_not_finite(k, memory, start, length * self._cell, width)
        else:
            stride = (ceil_div(self._pitch, width) | 1) * width
            strides = [stride if problem.kernel[1:] else as_expr(stride), 1]
            lines = Strided(k.scratch(width * stride, DTYPE), 0, strides)
            is_spoilt = winograd_rows.turned(k, memory, start, lines, length, width)
        for _ in k.when(is_spoilt):
            winograd_rows.repair(k, problem, self._data, self._weights, lines, first, extents)
        output = self._output.at(k, first)
        if problem.channels_last:
            write(k, output.along((-1, 1), (1, 1)), results, extents[::-1], width)
        else:
            ahead = as_expr(CHANNELS_AHEAD * output.tensors[-1].strides[1])
            write(k, output.along((1, 1), (-1, 1)), lines, extents, width, ahead)
