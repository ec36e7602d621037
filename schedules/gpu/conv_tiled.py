"""Convolution as implicit matrix products: output channels by positions, over taps and channels."""

import math
from collections.abc import Sequence

from tvm_ext.hardware.machine import Machine, item_bytes
from tvm_ext.problems import Convolution, accumulator_dtype, nominal
from tvm_ext.schedules.dsl.index import (
    Expr,
    Index,
    both,
    dot,
    maximum,
    product,
    round_up,
    row_major_strides,
)
from tvm_ext.schedules.dsl.kernel import Choice, Kernel, Packing
from tvm_ext.schedules.gpu import private_tiles, tiled, tiled_cost
from tvm_ext.schedules.gpu.builder import within
from tvm_ext.schedules.gpu.conv_operands import Operands
from tvm_ext.schedules.gpu.conv_plan import Plan
from tvm_ext.schedules.gpu.conv_weights import Weights
from tvm_ext.schedules.gpu.cores import cost
from tvm_ext.schedules.gpu.cores.copies import Route, Way
from tvm_ext.schedules.gpu.cores.formats import FORMATS, SPLIT_TF32, Format
from tvm_ext.schedules.gpu.factors import Factor, Line, Packed, Slice
from tvm_ext.schedules.gpu.results import MOST_ROWS_TOGETHER, Order


class _Columns:
    """Slots by image and axis. The last line ends with its last position."""

    def __init__(
        self, plan: Plan, batch: Index, inputs: Sequence[Index], outputs: Sequence[Index]
    ) -> None:
        *outer, self.last = (axis.positions(n) for axis, n in zip(plan.axes, outputs))
        self.grid = [batch, *outer, plan.slots(inputs[-1], self.last)]
        self.slots = product(self.grid)
        spare = self.grid[-1] - self.last if plan.window[1:] else 0
        self.count = maximum(self.slots - spare, 0) if plan.window[1:] else self.slots


def _nominal_sizes(plan: Plan) -> tuple[int, int, int]:
    problem = plan.problem
    assumed = {1: 4096, 2: 64, 3: 24}[len(problem.kernel)]
    inputs = [nominal(x, assumed * axis.step) for x, axis in zip(problem.in_size, plan.axes)]
    outputs = [nominal(x, assumed * axis.phases) for x, axis in zip(problem.out_size, plan.axes)]
    columns = _Columns(plan, nominal(problem.batch, 1), inputs, outputs)
    return problem.groups * math.prod(plan.products), plan.rows, columns.count


def _routes(plan: Plan, held_as: Format, is_unsplit: bool) -> list[Route]:
    """The data is copied as it lies if the positions are its own."""
    problem, sizes = plan.problem, plan.problem.in_size
    is_in_place = (
        all(isinstance(n, int) for n in (*sizes, *problem.out_size))
        and all(x.positions(n) == size for x, n, size in zip(plan.axes, problem.out_size, sizes))
        and all(x.step == 1 and not any(n for taps in x.taps for _, n in taps) for x in plan.axes)
        and product(sizes) % held_as.group == 0
        and item_bytes(problem.dtype) * held_as.each == 4
        and not problem.prologue.steps
    )
    taps = [offset for _, offset in plan.window]
    way = Way.DIRECT if is_in_place else Way.HELD
    return [Route(Way.PACKED, taps=[0] * len(taps), is_unsplit=is_unsplit), Route(way, taps=taps)]


def _order(plan: Plan) -> Order:
    return Order(rows=math.gcd(plan.axes[-1].folded, MOST_ROWS_TOGETHER))


def estimates(problem: Convolution, machine: Machine) -> list[tuple[float, Choice]]:
    plan = Plan(problem)
    return tiled_cost.estimates(
        machine,
        accumulator_dtype(problem.dtype),
        _nominal_sizes(plan),
        lambda size: plan.repeats * round_up(problem.group_inputs, size),
    )


def private_estimates(problem: Convolution, machine: Machine) -> list[tuple[float, Choice]]:
    found = [
        (time, {**choice, **plan.parameters})
        for plan in Plan.every(problem)
        if not plan.window[1:]
        for time, choice in private_tiles.estimates(
            _nominal_sizes(plan), problem.group_inputs, plan.repeats
        )
    ]
    return sorted(found, key=lambda entry: entry[0])


def works(problem: Convolution, held_as: int) -> list[cost.Work]:
    """The forms that the problem can take on tensor cores."""
    return [
        cost.Work(
            _nominal_sizes(plan),
            problem.group_inputs,
            _routes(plan, FORMATS[held_as], bool(weights)),
            plan.parameters | weights,
            repeats=plan.repeats,
            write_stride=plan.axes[-1].phases // _order(plan).rows,
            read_strides=(1, plan.axes[-1].step),
        )
        for plan in Plan.every(problem)
        for weights in (({}, {"unsplit": 1}) if held_as == SPLIT_TF32 else ({},))
    ]


def build(problem: Convolution, machine: Machine, choice: Choice) -> Kernel:
    k = tiled.builder(machine, choice)
    plan = Plan(problem, choice.get("folded", 0), bool(choice.get("window")))
    weights, tables = Weights(plan, choice), plan.tables()
    # The taps of a lone product are evenly spaced, so it need not wait for a table.
    read_tables = tables if math.prod(plan.products) > 1 else ()
    io = Operands(k, problem, weights.spec, read_tables)
    columns = _Columns(plan, k.size(problem.batch), io.in_sizes, io.out_sizes)
    routes = _routes(plan, weights.tile.format, weights.is_unsplit) if weights.tile else []
    grid = [k.let(size) for size in (*columns.grid, columns.last)]
    is_aligned = bool(routes) and routes[1].way is Way.DIRECT
    whole = tiled.Product(
        problem.groups * math.prod(plan.products),
        plan.rows,
        columns.count,
        accumulator_dtype(problem.dtype),
        _order(plan),
        lambda number: _Matrices(io, plan, weights, grid, number, choice["slice"], is_aligned),
    )
    tiled.multiply(k, whole, choice, routes)
    return Kernel(k.finish(), {1: Packing(weights.pack, tables[1:])}, read_tables)


class _Matrices:
    """A step of the sum is a slice of the channels, with one tap or with those of a window."""

    def __init__(
        self,
        io: Operands,
        plan: Plan,
        weights: Weights,
        grid: Sequence[Index],
        number: Index,
        size: int,
        is_aligned: bool,
    ) -> None:
        self._io, self._plan, self._weights, self._size = io, plan, weights, size
        (*self._grid, self._last), self._is_aligned, k = grid, is_aligned, io.k
        self._group, phase = k.unravel(number, [io.problem.groups, math.prod(plan.products)])
        self._phase, self._first, end = k.unravel(phase, plan.products), 0, plan.steps
        if io.tables:
            self._first, end = (k.let(io.tables[0][phase + n]) for n in (0, 1))
        self.steps = k.let((end - self._first) * weights.slices)

    def factors(self) -> list[Factor | Packed]:
        io, plan, strides = self._io, self._plan, row_major_strides(self._weights.spec.shape)
        taps = [offset for _, offset in plan.window]
        slots = io.k.let(product(self._grid))
        run = self._weights.slices if plan.steps > 1 else 1
        data = Factor(io.data, slots, self._column, False, io.prologue, self._is_aligned, taps, run)
        if not self._weights.tile:
            return [Factor(io.weights, plan.rows, self._row, False), data]

        def start(tile: Index, step: Index) -> Index:
            return dot([self._group, tile, self._first, step], strides)

        return [Packed(io.weights, start, len(taps), self._weights.is_unsplit), data]

    def _row(self, index: Index, exists: Expr) -> Line:
        strides = row_major_strides(self._weights.spec.shape)
        start = self._io.k.let(dot([self._group, self._first, 0, index], strides))
        return lambda step: (
            lambda offset: (start + (step * self._size + offset) * strides[2], exists)
        )

    def _offsets(self, tap: Index) -> list[Index]:
        io, axes = self._io, self._plan.axes
        if io.tables:
            entry = (self._first + tap) * (len(axes) + 1) + 1
            return [io.tables[1][entry + n] for n in range(len(axes))]
        lists = [[offset for _, offset in taps] for (taps,) in self._plan.stepped]
        turns = io.k.unravel(tap, [len(x) for x in lists])
        return [x[0] + n * (x[1] - x[0]) if x[1:] else x[0] for x, n in zip(lists, turns)]

    def _column(self, index: Index, exists: Expr) -> Line:
        io, k, problem = self._io, self._io.k, self._io.problem
        batch, *place = k.unravel(index, self._grid)
        origin = [k.let(q * axis.step) for q, axis in zip(place, self._plan.axes)]
        start = k.let(dot([batch, self._group * problem.group_inputs, *origin], io.in_strides))

        def at_step(step: Index) -> Slice:
            tap, part = k.unravel(k.index(step), [self._plan.steps, self._weights.slices])
            offsets, inside = [k.let(x) for x in self._offsets(tap)], exists
            for q, n, extent in zip(origin, offsets, io.in_sizes):
                inside = both(inside, k.is_below(q + n, extent))
            first = k.index(k.let(part * self._size))
            moved = k.let(start + dot([first, *offsets], io.in_strides[1:]))
            return lambda offset: (
                moved + offset * io.in_strides[1],
                both(inside, within(first + offset, problem.group_inputs, self._size)),
            )

        return at_step

    def locate(self, index: Index, is_row: bool) -> Sequence[Index]:
        """The offsets, then a share of each output coordinate, and whether a slot is a position."""
        io, k, axes = self._io, self._io.k, self._plan.axes
        if is_row:
            channel, *at = k.unravel(index, [io.problem.group_outputs, *(x.folded for x in axes)])
            return [
                *io.locate([0, self._group * io.problem.group_outputs + channel, *at]),
                *at,
                True,
            ]
        batch, *place = k.unravel(index, self._grid)
        at = [k.let(q * x.phases + r - x.crop) for q, x, r in zip(place, axes, self._phase)]
        exists = place[-1] < self._last if self._plan.window[1:] else True
        return [*io.locate([batch, 0, *at]), *at, exists]

    def write(self, row: Sequence[Index], column: Sequence[Index], values: Sequence[Expr]) -> None:
        io, k, axes, exists = self._io, self._io.k, self._plan.axes, column[-1]
        place = [a + b for a, b in zip(row[:-1], column[:-1])]
        for axis, at, extent in zip(axes, place[-len(axes) :], io.out_sizes):
            is_exact = axis.phases == 1 or (isinstance(extent, int) and extent % axis.phases == 0)
            if axis.crop or not is_exact:
                exists = both(exists, k.is_below(at, extent))
        for _ in k.when(exists):
            io.write_run([place[: -len(axes)]], values)
