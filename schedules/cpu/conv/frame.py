"""What the direct convolutions share: tiles of positions, their windows, and their output rows."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import TensorSpec
from tvm_ext.schedules.common.elementwise import Epilogue
from tvm_ext.schedules.cpu import driver
from tvm_ext.schedules.cpu.conv.geometry import Geometry, TapTable
from tvm_ext.schedules.cpu.micro import instructions
from tvm_ext.schedules.cpu.micro.product import (
    SHALLOW,
    Listed,
    Source,
    Tile,
    multiply,
    tile_product,
)
from tvm_ext.schedules.cpu.sinks.output import Output, Strided, write, write_grid
from tvm_ext.schedules.cpu.sources import window
from tvm_ext.schedules.dsl.builder import Builder, Memory
from tvm_ext.schedules.dsl.index import (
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
CHANNELS_AHEAD = 4


class Positions(NamedTuple):
    """Those of one tile."""

    group: Index
    start: list[Index]
    extent: list[Index]


class Walk:
    """Goes through a geometry's tiles, planes and taps. Its tables are the next parameters."""

    def __init__(self, k: Builder, geometry: Geometry, taps: TapTable, sizes: list[Index]) -> None:
        """`sizes` are the output's, with the batch first."""
        self.k, self.geometry, self.taps, self.sizes = k, geometry, taps, sizes
        origins = np.array([x for axis in geometry.axes for x in axis.origins], np.int64)
        self.tables = (taps.starts, taps.places, origins)
        self._starts, self._places, self._origins = (
            k.parameter("table", TensorSpec(table.shape, "int64")) for table in self.tables
        )

    def cut(self, capacity: int, width: int) -> list[Index]:
        """The grid of tiles."""
        self.tiling = self.geometry.tiling(self.sizes, capacity, width, self.k.let)
        self.pitches = [self.k.let(x) for x in row_major_strides(self.tiling.window)]
        return [self.geometry.problem.groups, *self.tiling.counts]

    def positions(self, item: driver.Item) -> Positions:
        (group, *place), k, tiling = item.tile, self.k, self.tiling
        start = [k.let(index * size) for index, size in zip(place, tiling.tile)]
        extent = [k.piece(*cut) for cut in zip(tiling.positions, tiling.tile, start)]
        return Positions(group, start, extent)

    def extent_in_phase(self, tile: Positions, axis: int, phase: Index) -> Index:
        """How many of the tile's positions along `axis` have an output in `phase`."""
        phases, size = self.geometry.phases[axis], self.sizes[axis]
        if _divides(phases, size):
            return tile.extent[axis]
        return self.k.let(
            clamp(ceil_div(size - phase, phases) - tile.start[axis], 0, tile.extent[axis])
        )

    def tap_cells(self, item: driver.Item, plane_cells: int, cell: int = 1) -> Memory:
        """Where each tap reads in the window, if a cell has so many elements."""
        k, (count, fields) = self.k, self.taps.places.shape
        cells = k.scratch(count, "int64")
        for _ in item.starting():
            for tap in k.loop(count):
                place = [self._places[tap * fields + field] for field in range(fields)]
                cells[tap] = dot(place, [plane_cells, *self.pitches]) * cell
        return cells

    def taps_of(self, phase: Index) -> tuple[Index, Index]:
        """The first, and how many."""
        k, counts = self.k, set(np.diff(self.taps.starts).tolist())
        if len(counts) == 1:
            return k.let(phase * min(counts)), min(counts)
        return k.let(self._starts[phase]), k.let(self._starts[phase + 1] - self._starts[phase])

    def planes(
        self, tile: Positions, sizes: Sequence[Index], strides: Sequence[Index]
    ) -> Iterator[tuple[Index, list[window.Reach]]]:
        """Each plane's number, and what it holds of an input with these sizes and strides."""
        k, axes, planes = self.k, self.geometry.axes, self.geometry.planes
        counts = [extent + axis.halo for extent, axis in zip(tile.extent[:-1], axes)]
        counts.append(self.tiling.window[-1])
        for plane in k.grid(planes):
            origins = [
                axis.origins[n] if isinstance(n, int) else self._origins[sum(planes[:at]) + n]
                for at, (axis, n) in enumerate(zip(axes, plane))
            ]
            firsts = [k.let(x * axis.step + y) for x, axis, y in zip(tile.start, axes, origins)]
            fields = firsts, [axis.step for axis in axes], counts, sizes, strides, self.pitches
            yield dot(plane, row_major_strides(planes)), list(map(window.Reach, *fields))


class Frame:
    """A kernel with channels first: a window of planes, and blocks of `channels` outputs."""

    def __init__(
        self, geometry: Geometry, machine: Machine, choice: Choice, channels: int, stored: str = ""
    ) -> None:
        """`stored` is the type of the packed weights, if not that of the sums."""
        self.k = k = Builder(choice)
        self.geometry, self._channels, problem = geometry, channels, geometry.problem
        self.width = width = machine.lanes(geometry.dtype)
        self.tile = Tile(instructions.plain(geometry.dtype), width, choice.get("unroll", 1))
        is_shallow = geometry.depth < SHALLOW * math.prod(geometry.phases)
        # Where there is little to multiply, every call would show in the time.
        self.multiply = multiply if is_shallow else tile_product
        self.write: Callable[..., None] = write_grid if is_shallow else write
        taps = geometry.tap_table(choice.get("phases", 1))
        self._packed = TensorSpec(geometry.packed_shape(taps, channels), stored or geometry.dtype)

        self._data = k.parameter("data", problem.inputs[0])
        self.weights = k.parameter("weights", self._packed)
        epilogue = Epilogue(k, problem.epilogue)
        self.walk = Walk(k, geometry, taps, k.sizes([axis.out_size for axis in geometry.axes]))
        self.out_strides = [k.let(x) for x in row_major_strides(k.sizes(problem.output.shape))]
        self._output = Output.of(epilogue, k.parameter("output", problem.output), self.out_strides)

        self._tiles = self.walk.cut(choice["window"], width)
        self.plane_bound = geometry.plane_bound(choice["window"], width)
        # Whole-vector stores and loads overrun a plane by less than three vectors.
        self._plane_stride = round_up(self.plane_bound, width) + 3 * width
        # An odd number of vectors spreads successive channels over all cache sets.
        self._stride = (self._plane_stride * math.prod(geometry.planes) // width | 1) * width

    def items(self, parts: Sequence[int] = ()) -> Iterator[tuple[Positions, list[Index]]]:
        """Each tile, its window filled, with each block of channels and each of `parts`."""
        k, geometry, problem = self.k, self.geometry, self.geometry.problem
        work, outputs = (product(k.sizes(x)) for x in (problem.work, problem.output.shape))
        cycles = work // (4 * self.width) + outputs // 2
        for item in driver.items(k, self._tiles, [self._packed.shape[1], *parts], cycles):
            tile = self.walk.positions(item)
            self._window = k.scratch(
                geometry.blocks * geometry.block * self._stride, geometry.dtype
            )
            self._tap_cells = self.walk.tap_cells(item, self._plane_stride)
            for _ in item.entering():
                self._fill(tile)
            yield tile, item.part

    def _fill(self, tile: Positions) -> None:
        k, problem, inputs = self.k, self.geometry.problem, self.geometry.problem.group_inputs
        batch, _, *sizes = shape = k.sizes(problem.inputs[0].shape)
        between, stride, *strides = map(k.let, row_major_strides(shape))
        ahead = as_expr(CHANNELS_AHEAD * stride) if inputs > CHANNELS_AHEAD else 0
        layout = window.Planes(self._data, self._window, problem.prologue, self.width, ahead)
        channels = window.Reach(tile.group * inputs, 1, inputs, shape[1], stride, self._stride)
        for plane, axes in self.walk.planes(tile, [batch, *sizes], [between, *strides]):
            # Shared padding and the last vector's spare lanes read past the last row.
            window.fill(k, layout, [channels, *axes], 0, plane * self._plane_stride, 2 * self.width)
        spare = self.geometry.blocks * self.geometry.block - inputs
        layout.pad(k, inputs * self._stride, spare * self._stride)

    def weights_start(self, tile: Positions, block: Index) -> Index:
        return dot([tile.group, block], row_major_strides(self._packed.shape))

    def sources(
        self, tile: Positions, block: Index, phase: Index
    ) -> tuple[Source, Source, list[Index]]:
        """The window and the weights, as yet without lines, and the loops of one phase's sum."""
        (first, taps), (*_, steps, row) = self.walk.taps_of(phase), self._packed.shape
        blocks, stride = self.geometry.blocks, self._stride
        start = self.k.let(self.weights_start(tile, block) + first * blocks * steps * row)
        moves = [steps * stride, Listed(self._tap_cells, first), stride]
        weights = Source(self.weights, start, (), row_major_strides([blocks, taps, steps, row])[:3])
        return Source(self._window, 0, (), moves), weights, [blocks, taps, steps]

    def channels(self, tile: Positions, block: Index) -> tuple[Index, Index]:
        """The first output channel of a block, and how many of its channels exist."""
        total, first = self.geometry.problem.group_outputs, block * self._channels
        return self.k.let(tile.group * total + first), self.k.piece(total, self._channels, first)

    def row_length(self, tile: Positions) -> Index:
        """Outputs in one row of the tile, over all innermost phases, the cropped ones included."""
        phases, size = self.geometry.phases[-1], self.walk.sizes[-1] + self.geometry.axes[-1].crop
        if _divides(phases, size):
            return self.k.let(tile.extent[-1] * phases)
        if is_const(self.walk.tiling.counts[-1], 1):
            return size
        return self.k.let(minimum(tile.extent[-1] * phases, size - tile.start[-1] * phases))

    def output(
        self, tile: Positions, channel: Index, position: Sequence[Index], phase: Sequence[Index]
    ) -> tuple[Output, Index]:
        """The output from `position` in the tile and `phase` on, and its place in the row.

        Its grid is the channels, the tile's outer axes and then the row.
        """
        steps = self.geometry.phases
        batch, *place = ((a + b) * n + r for a, b, n, r in zip(tile.start, position, steps, phase))
        column = self.k.let(place.pop() - self.geometry.axes[-1].crop)
        axes = [(1, 1), (0, 1), *enumerate([*steps[1:-1], 1], 2)]
        return self._output.at(self.k, [batch, channel, *place, column]).along(*axes), column

    def cropped(
        self, output: Output, column: Index, sums: Strided, extents: Sequence[Index]
    ) -> tuple[Output, Strided, list[Index]]:
        """Without the sums that lie before the row's start."""
        *outer, length = extents
        skip = self.k.let(clamp(-column, 0, length)) if self.geometry.axes[-1].crop else 0
        place = [*[0] * len(outer), skip]
        return output.at(self.k, place), sums.at(self.k, place), [*outer, length - skip]

    def finish(self) -> Kernel:
        packing = self.geometry.weight_packing(self.walk.taps, self._channels, self.weights.dtype)
        return Kernel(self.k.finish(), {1: packing}, self.walk.tables)


def _divides(divisor: int, total: Index) -> bool:
    return divisor == 1 or (isinstance(total, int) and total % divisor == 0)
