"""The frame that both convolution kernels share: tiles, the input window and the output rows.

A work item is one tile of positions and one block of output channels. Each thread takes a
contiguous range of items and copies a tile's input, padded and with the prologue applied, into its
own window only when the tile changes. So any thread count shares the work evenly.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tvm_ext.hardware.machine import Machine, item_bytes
from tvm_ext.problems import TensorSpec
from tvm_ext.schedules.common.elementwise import Epilogue, evaluate
from tvm_ext.schedules.cpu.conv.geometry import Geometry, Tiling
from tvm_ext.schedules.cpu.registers import THREADING_CYCLES
from tvm_ext.schedules.dsl.builder import Builder, Lanes, Memory, constant, shuffle
from tvm_ext.schedules.dsl.index import (
    Expr,
    Index,
    as_expr,
    ceil_div,
    clamp,
    dot,
    is_const,
    minimum,
    product,
    round_up,
    row_major_strides,
)
from tvm_ext.schedules.dsl.kernel import Choice, Kernel

# Rows of a tile are too short for the hardware to prefetch, so we ask for a later channel's.
_CHANNELS_AHEAD = 4

# Elements in a plane of the window: the range of the largest, and the sizes tried below that one.
_LARGEST_PLANE, _LARGEST_SYMBOLIC_PLANE = (128, 4096), 1024
_PLANE_STEPS, _PLANE_RATIO, _SMALLEST_PLANE = 14, 0.75, 16

# Costs in cycles, fitted to timings. `registers.py` says how to change one.
_FILL_START, _FILL_ROW, _FILL_VECTOR = 150, 4, 3
ITEM_START = 100  # to find a work item's place and set up its loops
WEIGHT_FROM_MEMORY = 0.15  # each tile streams the weights again, usually from beyond L2


def capacities(geometry: Geometry, machine: Machine) -> list[int]:
    """Plane sizes worth trying: from the one whose window fills half of L2, downwards."""
    planes = geometry.blocks * geometry.block * math.prod(geometry.planes)
    fitting = machine.l2_bytes // 2 // (planes * item_bytes(geometry.dtype))
    largest = clamp(fitting, *_LARGEST_PLANE)
    if not geometry.static:
        # That leaves several tiles to share when the input is small.
        largest = min(largest, _LARGEST_SYMBOLIC_PLANE)
    shrinking = (int(largest * _PLANE_RATIO**step) for step in range(_PLANE_STEPS))
    sizes = [size for size in shrinking if size >= _SMALLEST_PLANE]
    outputs = [axis.out_size for axis in geometry.axes]
    if not all(isinstance(size, int) for size in outputs):
        return sizes
    width = machine.lanes(geometry.dtype)
    by_tile = {tuple(geometry.tiling(outputs, size, width).tile): size for size in sizes}
    return list(by_tile.values())


def frame_cycles(geometry: Geometry, tiling: Tiling, width: int, machine: Machine) -> float:
    """The busiest core's time to fill its windows."""
    rows = geometry.blocks * geometry.block * product(geometry.planes) * product(tiling.window[:-1])
    # Past a step of two, a row is gathered lane by lane.
    per_vector = _FILL_VECTOR if geometry.axes[-1].step <= 2 else width
    tiles = geometry.problem.groups * product(tiling.counts)
    per_tile = _FILL_START + rows * (_FILL_ROW + per_vector * ceil_div(tiling.window[-1], width))
    return float(ceil_div(tiles, machine.cores) * per_tile)


def window_share(geometry: Geometry, tiling: Tiling, machine: Machine) -> float:
    """The part of L2 that a window takes from the weights and the outputs."""
    planes = geometry.blocks * geometry.block * product(geometry.planes)
    return float(planes * product(tiling.window) * item_bytes(geometry.dtype) / machine.l2_bytes)


@dataclass(frozen=True)
class Tile:
    """The positions of one work item."""

    group: Index
    start: list[Index]
    extent: list[Index]


class Frame:
    """Declares a convolution kernel's parameters and emits all but its inner loops."""

    def __init__(
        self, geometry: Geometry, machine: Machine, choice: Choice, channels: int, stored: str = ""
    ) -> None:
        """`stored` is the type of the packed weights, if not that of the sums."""
        self.k = k = Builder(choice)
        capacity, merged = choice["window"], choice.get("phases", 1)
        self.geometry, self._channels = geometry, channels
        self._problem = problem = geometry.problem
        self.width = width = machine.lanes(geometry.dtype)
        self._taps = geometry.tap_table(merged)
        self._packed_shape = geometry.packed_shape(self._taps, channels)
        self.channel_tiles = self._packed_shape[1]
        origins = [origin for axis in geometry.axes for origin in axis.origins]
        self._tables = (self._taps.starts, self._taps.places, np.array(origins, np.int64))

        self._data = k.parameter("data", problem.inputs[0])
        self.weights = k.parameter(
            "weights", TensorSpec(self._packed_shape, stored or geometry.dtype)
        )
        self._epilogue = Epilogue(k, problem.epilogue)
        self._starts, self._places, self._origins = (
            k.parameter("table", TensorSpec(table.shape, "int64")) for table in self._tables
        )
        self._output = k.parameter("output", problem.output)

        self._out_sizes = k.sizes([axis.out_size for axis in geometry.axes])
        self.tiling = geometry.tiling(self._out_sizes, capacity, width, k.let)
        self._crop = geometry.axes[-1].crop
        self.window_strides = [k.let(stride) for stride in row_major_strides(self.tiling.window)]
        self.plane_bound = geometry.plane_bound(capacity, width)
        # Whole-vector stores and loads overrun a plane by less than three vectors.
        self._plane_stride = round_up(self.plane_bound, width) + 3 * width
        # An odd number of vectors spreads successive channels over all cache sets.
        self.channel_stride = (self._plane_stride * product(geometry.planes) // width | 1) * width

    def items(self, parts: Sequence[int]) -> Iterator[tuple[Tile, list[Index]]]:
        """Each tile, its window filled, with each coordinate in the grid `parts`."""
        k, geometry, tiling = self.k, self.geometry, self.tiling
        for worker in k.workers(self._worth_threads()):
            channels = geometry.blocks * geometry.block
            self.window = k.scratch(channels * self.channel_stride, geometry.dtype)
            self._tap_offsets = self._locate_taps()
            filled = k.variable(-1)
            tiles = [self._problem.groups, *tiling.counts]
            for number, *part in k.share(worker, [k.let(product(tiles)), *parts]):
                group, *place = k.unravel(number, tiles)
                start = [k.let(index * size) for index, size in zip(place, tiling.tile)]
                extent = [k.piece(*cut) for cut in zip(tiling.positions, tiling.tile, start)]
                tile = Tile(group, start, extent)
                for _ in k.when(filled.value != as_expr(number)):
                    self._fill(tile)
                    filled.set(number)
                yield tile, part

    def weights_start(self, tile: Tile, channel_tile: Index) -> Index:
        return dot([tile.group, channel_tile], row_major_strides(self._packed_shape))

    def reduction(
        self, tile: Tile, channel_tile: Index, phase: Index
    ) -> Iterator[tuple[Index, Index]]:
        """The (window, weights) offsets of each channel and tap of one phase."""
        k, geometry = self.k, self.geometry
        *_, block, rows = self._packed_shape
        counts = set(np.diff(self._taps.starts).tolist())
        if len(counts) == 1:
            count = counts.pop()
            first = phase * count
        else:
            first = k.let(self._starts[phase])
            count = k.let(self._starts[phase + 1] - first)
        # A running offset: LLVM recomputes a sum of loop counters on every step.
        weights = k.variable(
            self.weights_start(tile, channel_tile) + first * geometry.blocks * block * rows
        )
        for outer, tap in k.grid([geometry.blocks, count]):
            source = k.let(outer * block * self.channel_stride + self._tap_offsets[first + tap])
            for inner in k.steps(block):
                yield source + inner * self.channel_stride, k.let(weights.value)
                weights.add(rows)

    def channels(self, tile: Tile, channel_tile: Index) -> Iterator[tuple[Index, Index]]:
        """The output channels of a block that exist, as (row in the block, channel)."""
        total, first = self._problem.group_outputs, channel_tile * self._channels
        for row in self.k.loop(self.k.piece(total, self._channels, first)):
            yield row, self.k.let(tile.group * total + first + row)

    def extent_in_phase(self, tile: Tile, axis: int, phase: Index) -> Index:
        """How many of the tile's positions along `axis` have an output in `phase`."""
        phases, size = self.geometry.phases[axis], self._out_sizes[axis]
        if phases == 1 or _divides(phases, size):
            return tile.extent[axis]
        return self.k.let(
            minimum(tile.extent[axis], ceil_div(size - phase, phases) - tile.start[axis])
        )

    def row_length(self, tile: Tile) -> Index:
        """Outputs in one row of the tile, over all innermost phases, the cropped ones included."""
        phases, size = self.geometry.phases[-1], self._out_sizes[-1] + self._crop
        if phases == 1 or _divides(phases, size):
            return self.k.let(tile.extent[-1] * phases)
        if is_const(self.tiling.counts[-1], 1):
            return size
        return self.k.let(minimum(tile.extent[-1] * phases, size - tile.start[-1] * phases))

    def coordinates(
        self, tile: Tile, channel: Index, position: Sequence[Index], phase: Sequence[Index]
    ) -> list[Index]:
        """The output element at `position` within the tile and `phase`."""
        batch, *spatial = (
            (first + offset) * phases + remainder
            for first, offset, phases, remainder in zip(
                tile.start, position, self.geometry.phases, phase
            )
        )
        return [batch, channel, *spatial[:-1], spatial[-1] - self._crop]

    def write(
        self, first: Sequence[Index], length: Index, line: Memory, start: Index, fetch: bool = False
    ) -> None:
        """Applies the epilogue to `length` finished sums and stores them along the last axis.

        `fetch` asks for the same row of a later channel meanwhile.
        """
        k, epilogue = self.k, self._epilogue
        if self._crop:
            cropped = k.let(clamp(-first[-1], 0, length))
            first, start = [*first[:-1], first[-1] + cropped], start + cropped
            length = length - cropped
        strides = row_major_strides(k.sizes(self._problem.output.shape))
        target, start = k.let(dot(first, strides)), k.let(start)
        offsets = [k.let(dot(first, operand)) for operand in epilogue.strides]
        steps = [operand[-1] for operand in epilogue.strides]
        for at, lanes in k.vectors(length, epilogue.width(self.width), self.width):
            here = [offset + at * step for offset, step in zip(offsets, steps)]
            value = epilogue.apply(line.load(start + at, Lanes(lanes.width)), lanes, here, steps)
            if fetch:
                self._output.prefetch(target + at + _CHANNELS_AHEAD * strides[1])
            self._output.store(target + at, value, lanes)

    def prefetch(self, first: Sequence[Index], length: int) -> None:
        """Fetches what `write` will touch, so that waiting for memory overlaps the arithmetic."""
        k, epilogue = self.k, self._epilogue
        strides = row_major_strides(k.sizes(self._problem.output.shape))
        for memory, steps in zip([self._output, *epilogue.operands], [strides, *epilogue.strides]):
            if not is_const(steps[-1], 0):
                memory.prefetch_run(k.let(dot(first, steps)), length)

    def finish(self) -> Kernel:
        packing = self.geometry.weight_packing(self._taps, self._channels, self.weights.dtype)
        return Kernel(self.k.finish(), {1: packing}, self._tables)

    def _worth_threads(self) -> bool:
        factors = self._problem.work
        if not all(isinstance(factor, int) for factor in factors):
            return True
        outputs = product(self._problem.output.shape)
        return bool(product(factors) / (4 * self.width) + outputs / 2 > THREADING_CYCLES)

    def _locate_taps(self) -> Memory:
        count, fields = self._taps.places.shape
        offsets = self.k.scratch(count, "int64")
        for tap in self.k.loop(count):
            place = [self._places[tap * fields + field] for field in range(fields)]
            offsets[tap] = dot(place, [self._plane_stride, *self.window_strides])
        return offsets

    def _fill(self, tile: Tile) -> None:
        k, geometry, problem = self.k, self.geometry, self._problem
        in_sizes = k.sizes([axis.in_size for axis in geometry.axes])
        batch_stride, channel_stride, *strides = row_major_strides(k.sizes(problem.inputs[0].shape))
        strides.insert(0, batch_stride)
        rows = [extent + axis.halo for extent, axis in zip(tile.extent[:-1], geometry.axes)]
        pitch, step = self.tiling.window[-1], geometry.axes[-1].step
        end = k.let(dot([count - 1 for count in rows], self.window_strides) + pitch)
        for plane in k.grid(geometry.planes):
            corner = [
                k.let(first * axis.step + self._origin(number, index))
                for number, (axis, first, index) in enumerate(zip(geometry.axes, tile.start, plane))
            ]
            left = k.let(clamp(ceil_div(-corner[-1], step), 0, pitch))
            right = k.let(clamp(ceil_div(in_sizes[-1] - corner[-1], step), left, pitch))
            plane_start = dot(plane, row_major_strides(geometry.planes)) * self._plane_stride
            for channel in k.loop(problem.group_inputs):
                base = k.let(channel * self.channel_stride + plane_start)
                source = (tile.group * problem.group_inputs + channel) * channel_stride
                for row in k.grid(rows):
                    at = [c + r * axis.step for c, r, axis in zip(corner, row, geometry.axes)]
                    target = k.let(base + dot(row, self.window_strides))
                    inside = as_expr(right) > as_expr(left)
                    for position, size in zip(at[1:], in_sizes[1:]):
                        inside = inside & (as_expr(position) >= 0) & (as_expr(position) < size)
                    for present in k.branches(inside):
                        if present:
                            first = source + dot(at, strides) + corner[-1] + left * step
                            self._zero(target, left)
                            self._copy(k.let(target + left), k.let(first), k.let(right - left))
                            self._zero(target + right, pitch - right)
                        else:
                            self._zero(target, pitch)
                # Shared padding and the last vector's spare lanes read past the last row.
                self._zero(base + end, 2 * self.width)
        spare = geometry.blocks * geometry.block - problem.group_inputs
        self._zero(problem.group_inputs * self.channel_stride, spare * self.channel_stride)

    def _origin(self, axis: int, plane: Index) -> Index:
        if isinstance(plane, int):
            return self.geometry.axes[axis].origins[plane]
        return self._origins[sum(self.geometry.planes[:axis]) + plane]

    def _zero(self, start: Index, count: Index) -> None:
        """Rows are written in order, so a store may run over into what comes next."""
        zeros = constant(0, self.geometry.dtype, self.width)
        for i in self.k.loop(ceil_div(count, self.width)):
            self.window[start + i * self.width] = zeros

    def _copy(self, target: Index, source: Index, count: Index) -> None:
        k, step = self.k, self.geometry.axes[-1].step
        ahead = k.let(_CHANNELS_AHEAD * product(k.sizes(self._problem.in_size)))
        for at, lanes in k.vectors(count, self.width):
            if self._problem.group_inputs > _CHANNELS_AHEAD:
                self._data.prefetch(source + at * step + ahead)
            value = evaluate(k, self._problem.prologue, self._read(source + at * step, lanes, step))
            self.window[target + at] = lanes.keep(value, 0)

    def _read(self, offset: Index, lanes: Lanes, step: int) -> Expr:
        width = self.width
        if step != 2 or lanes.count is not None:
            return self._data.load(offset, lanes, step)
        # The second load starts one early, so that it ends on the last element wanted.
        halves = [self._data.load(offset + start, lanes) for start in (0, width - 1)]
        return shuffle(halves, [2 * lane + (2 * lane >= width) for lane in range(width)])


def _divides(divisor: Index, total: Index) -> bool:
    return isinstance(divisor, int) and isinstance(total, int) and total % divisor == 0
