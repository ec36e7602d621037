"""Convolution as an implicit matrix product: output channels by positions, over taps and channels.

Each phase of a transposed convolution's stride is a product of its own, with only the taps that
reach it, so no inserted zero is multiplied.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from tvm import te, tirx

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Convolution, TensorSpec, accumulator_dtype, nominal
from tvm_ext.schedules.dsl.builder import Memory, cast
from tvm_ext.schedules.dsl.index import (
    Expr,
    Index,
    both,
    ceil_div,
    dot,
    product,
    round_up,
    row_major_strides,
)
from tvm_ext.schedules.dsl.kernel import Choice, Kernel, Packing
from tvm_ext.schedules.gpu import tiled, tiled_cost
from tvm_ext.schedules.gpu.builder import GpuBuilder, guarded, within
from tvm_ext.schedules.gpu.conv_operands import Operands
from tvm_ext.schedules.gpu.factors import Factor, Line
from tvm_ext.schedules.gpu.tensor_cores import Tile


def phase_counts(problem: Convolution) -> tuple[int, ...]:
    return problem.strides if problem.transposed else (1,) * len(problem.strides)


def tap_tables(problem: Convolution) -> tuple[np.ndarray, np.ndarray]:
    """Where each phase's taps start; and each tap's kernel element, then its input offsets."""
    axes = []
    for count, size, dilation, pad in zip(
        phase_counts(problem), problem.kernel, problem.dilations, problem.pads
    ):
        phases: list[list[tuple[int, int]]] = [[] for _ in range(count)]
        for element in range(size):
            reach = element * dilation - pad
            phases[reach % count].append(
                (element, -(reach // count) if problem.transposed else reach)
            )
        axes.append(phases)
    starts, taps = [0], []
    for phase in itertools.product(*axes):
        for tap in itertools.product(*phase):
            elements, offsets = zip(*tap)
            taps.append([dot(elements, row_major_strides(problem.kernel)), *offsets])
        starts.append(len(taps))
    return np.array(starts, np.int32), np.array(taps, np.int32)


def estimates(
    problem: Convolution, machine: Machine, held_as: int | None = None
) -> list[tuple[float, Choice]]:
    counts, assumed = phase_counts(problem), {1: 4096, 2: 64, 3: 24}[len(problem.kernel)]
    positions = (ceil_div(nominal(x, assumed * n), n) for x, n in zip(problem.out_size, counts))
    taps = ceil_div(math.prod(problem.kernel), math.prod(counts))
    return tiled_cost.estimates(
        machine,
        accumulator_dtype(problem.dtype),
        (
            problem.groups * math.prod(counts),
            problem.group_outputs,
            nominal(problem.batch, 1) * math.prod(positions),
        ),
        lambda size: taps * round_up(problem.group_inputs, size),
        held_as,
    )


def build(problem: Convolution, machine: Machine, choice: Choice) -> Kernel:
    k, dtype = GpuBuilder(machine, "tensor_cores" in choice), accumulator_dtype(problem.dtype)
    tables, counts = tap_tables(problem), phase_counts(problem)
    weights = _Weights(problem, len(tables[1]), choice)
    io = Operands(k, problem, weights.spec, tables)
    positions = [k.size(problem.batch), *(k.let(ceil_div(*x)) for x in zip(io.out_sizes, counts))]
    tiled.multiply(
        k,
        tiled.Product(
            problem.groups * math.prod(counts),
            problem.group_outputs,
            product(positions),
            product(
                [k.size(problem.batch), problem.out_channels, *map(round_up, io.out_sizes, counts)]
            ),
            dtype,
            lambda number: _Matrices(io, positions, weights, number, choice["slice"]),
        ),
        choice,
    )
    return Kernel(k.finish(), {1: Packing(weights.pack, tables[1:])}, tables)


class _Weights:
    """By group, tap, input and output channel; for tensor cores, as slices of tiles, in words."""

    def __init__(self, problem: Convolution, taps: int, choice: Choice) -> None:
        self._problem, self.taps = problem, taps
        self.slices, self._size = ceil_div(problem.group_inputs, choice["slice"]), choice["slice"]
        self.tile = tile = Tile.of(choice) if "tensor_cores" in choice else None
        shape = (problem.groups, taps, self.slices * self._size, problem.group_outputs)
        self.spec = TensorSpec(shape, accumulator_dtype(problem.dtype))
        if tile:
            outer = (
                problem.groups,
                ceil_div(problem.group_outputs, tile.spans[0]),
                taps,
                self.slices,
            )
            self.spec = TensorSpec(
                (*outer, tile.format.parts, tile.groups, tile.spans[0], 4), "uint32"
            )

    def pack(self, weights: te.Tensor, taps: te.Tensor) -> te.Tensor:
        problem, tile = self._problem, self.tile

        def element(group: Expr, tap: Expr, source: Expr, target: Expr) -> Expr:
            flat, strides = taps[tap, 0].astype("int64"), row_major_strides(problem.kernel)
            place = [flat // stride % size for stride, size in zip(strides, problem.kernel)]
            pair = (group * problem.group_outputs + target, source)
            if problem.transposed:
                pair = (group * problem.group_inputs + source, target)
            exists = (source < problem.group_inputs) & (target < problem.group_outputs)
            return guarded(
                exists, weights[(*pair, *place)].astype(accumulator_dtype(problem.dtype))
            )

        if tile is None:
            return te.compute(self.spec.shape, element, name="packed")
        shape = (
            problem.groups,
            self.taps,
            self.slices * self._size,
            self.spec.shape[1] * tile.spans[0],
        )
        plain, held_as = te.compute(shape, element, name="plain"), tile.format

        def word(*index: Expr) -> Expr:
            group, number, tap, piece, part, bunch, row, n = index
            source = piece * self._size + bunch * held_as.group + n * held_as.each
            target = number * tile.spans[0] + row
            values = [plain(group, tap, source + m, target) for m in range(held_as.each)]
            high, *low = (held_as.word(values, m) for m in range(held_as.parts))
            return tirx.Select(part > 0, low[0], high) if low else high

        return te.compute(self.spec.shape, word, name="packed")


class _Matrices:
    """A step of the sum is one tap and a slice of the channels."""

    def __init__(
        self, io: Operands, positions: list[Index], weights: _Weights, number: Index, size: int
    ) -> None:
        k, (starts, _), counts = io.k, io.tables, phase_counts(io.problem)
        self._io, self._positions, self._weights, self._size = io, positions, weights, size
        self._group, phase = k.unravel(number, [io.problem.groups, math.prod(counts)])
        self._phase, self._first = k.unravel(phase, counts), k.let(starts[phase])
        self._slices = weights.slices
        self.steps = k.let((starts[phase + 1] - self._first) * self._slices)

    def factors(self, totals: Sequence[Index]) -> list[Factor]:
        packed = self._words if self._weights.tile else None
        return [
            Factor(totals[0], self._row, False, packed=packed),
            Factor(totals[1], self._column, False),
        ]

    def _words(self, tile: Index, step: Index) -> tuple[Memory, Index]:
        strides = row_major_strides(self._weights.spec.shape)
        return self._io.weights, self._io.k.let(
            dot([self._group, tile, self._first, step], strides)
        )

    def _row(self, index: Index, exists: Expr) -> Line:
        strides = row_major_strides(self._weights.spec.shape)
        start = self._io.k.let(dot([self._group, self._first, 0, index], strides))
        return lambda step, offset: guarded(
            exists, self._io.weights[start + (step * self._size + offset) * strides[2]]
        )

    def _column(self, index: Index, exists: Expr) -> Line:
        io, k, problem, taps = self._io, self._io.k, self._io.problem, self._io.tables[1]
        batch, *place = k.unravel(index, self._positions)
        origin = [
            k.let(q * (1 if problem.transposed else n)) for q, n in zip(place, problem.strides)
        ]
        start = k.let(dot([batch, self._group * problem.group_inputs], io.in_strides))

        def element(step: Index, offset: Index) -> Expr:
            tap, part = k.unravel(k.index(step), [self._weights.taps + 1, self._slices])
            entry, channel = (self._first + tap) * (len(place) + 1) + 1, part * self._size + offset
            at = [k.let(q + taps[entry + axis]) for axis, q in enumerate(origin)]
            inside = both(exists, within(k.index(channel), problem.group_inputs, self._size))
            for position, extent in zip(at, io.in_sizes):
                inside = both(inside, cast(position, "uint32") < cast(k.index(extent), "uint32"))
            return io.read(start + dot([channel, *at], io.in_strides[1:]), inside)

        return element

    def locate(self, index: Index, is_row: bool) -> Sequence[Index]:
        """A column ends with whether its phase reaches this position."""
        io, k, problem = self._io, self._io.k, self._io.problem
        if is_row:
            return io.locate([0, self._group * problem.group_outputs + index])
        batch, *place = k.unravel(index, self._positions)
        counts, inside = phase_counts(problem), True
        at = [k.let(k.index(q * n + r)) for q, n, r in zip(place, counts, self._phase)]
        for position, extent, count in zip(at, io.out_sizes, counts):
            inside = both(inside, count == 1 or within(position, extent, count))
        return [*io.locate([batch, 0, *at]), inside]

    def write(self, row: Sequence[Index], column: Sequence[Index], value: Expr) -> None:
        for _ in self._io.k.when(column[-1]):
            self._io.write([a + b for a, b in zip(row, column)], value)
