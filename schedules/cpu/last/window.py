"""A thread's copy of the input that one tile reads: padded, and in the instruction's type."""

import operator
from collections.abc import Iterator, Sequence

from tvm_ext.schedules.cpu.last.arguments import Arguments, converted, shift
from tvm_ext.schedules.cpu.last.plan import Plan
from tvm_ext.schedules.cpu.registers import across_lanes
from tvm_ext.schedules.dsl.builder import Builder, Lanes, Memory, cast, constant, splat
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


class Window:
    """Cells lie by plane and then by position, and each holds one position's channels.

    `totals` has the sum of each cell, if the weights have a zero point to multiply that with.
    """

    def __init__(
        self, k: Builder, plan: Plan, io: Arguments, capacity: int, rows: int, extents: list[Index]
    ) -> None:
        self._k, self._plan, self._io, self._extents = k, plan, io, extents
        geometry, levels, self._dtype = plan.geometry, plan.problem.levels, plan.instruction.data
        # A row may share its padding with the next, so the last is followed by some.
        self.plane_cells = geometry.plane_bound(capacity, rows) + geometry.axes[-1].halo
        self.strides = [k.let(stride) for stride in row_major_strides(extents)]
        cells = self.plane_cells * product(geometry.planes)
        self.elements = k.scratch(cells * plan.depth, self._dtype)
        self.totals = k.scratch(cells, "int32") if levels and levels.weights_offset else None
        self._padding = constant(0, self._dtype)
        if levels:
            self._padding = k.let(cast(data_zero(plan, io), self._dtype))

    def fill(
        self, group: Index, start: Sequence[Index], extent: Sequence[Index], origins: Memory
    ) -> None:
        k, geometry = self._k, self._plan.geometry
        sizes, pitch = self._plan.sizes(k, "in_size"), self._extents[-1]
        rows = [count + axis.halo for count, axis in zip(extent[:-1], geometry.axes)]
        steps = [axis.step for axis in geometry.axes]
        for plane in k.grid(geometry.planes):
            corner = [
                k.let(first * steps[n] + origins[sum(geometry.planes[:n]) + plane[n]])
                for n, first in enumerate(start)
            ]
            left = k.let(clamp(ceil_div(-corner[-1], steps[-1]), 0, pitch))
            right = k.let(clamp(ceil_div(sizes[-1] - corner[-1], steps[-1]), left, pitch))
            base = k.let(dot(plane, row_major_strides(geometry.planes)) * self.plane_cells)
            for row in k.grid(rows):
                at = [first + n * step for first, n, step in zip(corner, row, steps)]
                cell, end = k.let(base + dot(row, self.strides)), k.variable(right)
                for position, size in zip(at, sizes):
                    for _ in k.when((as_expr(position) < 0) | (as_expr(position) >= size)):
                        end.set(left)
                source = k.let(dot(at, row_major_strides(sizes)) + corner[-1])
                self._pad(cell, left)
                for n in k.loop(end.value - left):
                    self._copy(k.let(cell + left + n), group, source + (left + n) * steps[-1])
                self._pad(k.let(cell + end.value), pitch - end.value)
            last = dot([count - 1 for count in rows], self.strides)
            self._pad(k.let(base + last + pitch), geometry.axes[-1].halo)

    def _pieces(self) -> Iterator[tuple[Index, int]]:
        """Covers a cell's channels with whole vectors, and then with ever shorter ones."""
        count, width = self._plan.plain.group_inputs, self._plan.width
        width *= 1 if self.totals else self._plan.instruction.terms
        for n in self._k.loop(count // width):
            yield n * width, width
        while (width := width // 2) > 0:
            if count & width:
                yield count & -2 * width, width

    def _pad(self, first: Index, count: Index) -> None:
        for n in self._k.loop(count):
            for at, width in self._pieces():
                self.elements[(first + n) * self._plan.depth + at] = splat(self._padding, width)
            self._finish(first + n, cast(self._padding, "int32") * self._plan.plain.group_inputs)

    def _copy(self, cell: Index, group: Index, position: Index) -> None:
        k, plain, data = self._k, self._plan.plain, self._io.data
        source = k.let(position * plain.in_channels + group * plain.group_inputs)
        widths = (1 << bit for bit in range(self._plan.width.bit_length()))
        sums = {n: k.variable(constant(0, "int32", n)) for n in widths} if self.totals else {}
        for at, width in self._pieces():
            value = k.let(converted(data.load(source + at, Lanes(width)), data.dtype, self._dtype))
            self.elements[cell * self._plan.depth + at] = value
            if sums:
                sums[width].add(cast(value, "int32"))
        self._finish(cell, sum(across_lanes(k, x.value, operator.add) for x in sums.values()))

    def _finish(self, cell: Index, total: Expr) -> None:
        for spare in range(self._plan.plain.group_inputs, self._plan.depth):
            self.elements[cell * self._plan.depth + spare] = constant(0, self._dtype)
        if self.totals:
            self.totals[cell] = total


def data_zero(plan: Plan, io: Arguments) -> Expr:
    """The zero point of the data as the instruction gets it, in int32."""
    return cast(io.data_zero[0], "int32") + shift(io.data.dtype, plan.instruction.data)
