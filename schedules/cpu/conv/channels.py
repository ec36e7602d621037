"""Convolution with output channels along the vector lanes and broadcast inputs.

A register tile takes any positions, across rows and across the batch, so a tiny image wastes no
lane and shares each pass over the weights with its neighbours. The price is a transpose on the way
out.
"""

from collections.abc import Iterator

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Convolution
from tvm_ext.schedules.common.register_tile import RegisterTile
from tvm_ext.schedules.cpu.conv.geometry import Geometry, Tiling
from tvm_ext.schedules.cpu.conv.window import (
    ITEM_START,
    WEIGHT_FROM_MEMORY,
    Frame,
    capacities,
    frame_cycles,
    window_share,
)
from tvm_ext.schedules.cpu.registers import (
    ADDRESS_REGISTERS,
    VECTOR_FROM_L2,
    busiest_share,
    interleave,
    run_cycles,
    step_cycles,
    tile_shapes,
)
from tvm_ext.schedules.dsl.builder import Builder, Lanes
from tvm_ext.schedules.dsl.index import (
    Index,
    as_expr,
    ceil_div,
    dot,
    minimum,
    product,
    round_up,
    row_major_strides,
)
from tvm_ext.schedules.dsl.kernel import Choice, Kernel

# Each position holds an address in a general register.
_MAX_POSITIONS, _MAX_VECTORS = 8, 5
_MAX_WINDOW = 512
_FEW_POSITIONS = 64

# Costs in cycles, fitted to timings. `registers.py` says how to change one.
_SPILL = 0.4  # on each step, for each address that has no register
_WAIT, _WAIT_PER_ROW = 1.1, 0.15  # on each step, for the window's lines from L2
_TILE_START, _STORE_SUM = 20, 4  # in each phase; a sum is also transposed
_WRITE_ROW = 2.7
# The share of time that a window as large as L2 would add.
_CROWDING = 0.2
# Two phases' weights fit in this share of L2. If they do not, the time grows by the factor.
_WEIGHTS_SHARE, _THRASHING = 0.6, 1.25


def _is_tiny(geometry: Geometry) -> bool:
    """Whether the first pass over the weights is too much of the time to wait for them."""
    return bool(product(geometry.nominal_outputs()) <= _FEW_POSITIONS * product(geometry.phases))


def estimates(problem: Convolution, machine: Machine) -> list[tuple[float, Choice]]:
    """Every choice with its estimated cycles, the quickest first."""
    geometry = Geometry(problem)
    width = machine.lanes(geometry.dtype)
    found: list[tuple[float, Choice]] = []
    for capacity in [size for size in capacities(geometry, machine) if size <= _MAX_WINDOW]:
        tiling = geometry.tiling(geometry.nominal_outputs(), capacity, width)
        tiles = problem.groups * product(tiling.counts)
        fill = frame_cycles(geometry, tiling, width, machine)
        for rows, vectors in tile_shapes(machine, _MAX_POSITIONS, _MAX_VECTORS):
            items = tiles * ceil_div(problem.group_outputs, vectors * width)
            item = _item_cycles(geometry, tiling, machine, rows, vectors)
            choice = {"positions": rows, "vectors": vectors, "window": capacity}
            found.append((fill + items * item * busiest_share(items, machine.cores), choice))
    return sorted(found, key=lambda entry: entry[0])


def _item_cycles(
    geometry: Geometry, tiling: Tiling, machine: Machine, rows: int, vectors: int
) -> float:
    """One tile of positions times one block of output channels."""
    channels, phases = vectors * machine.lanes(geometry.dtype), product(geometry.phases)
    positions = product(tiling.tile)

    def register_tile(rows: int) -> float:
        spilling = _SPILL * max(0, rows - ADDRESS_REGISTERS)
        waiting = _WAIT + _WAIT_PER_ROW * rows
        step = step_cycles(rows, vectors, VECTOR_FROM_L2) + spilling + waiting
        return geometry.depth * step + phases * (_TILE_START + _STORE_SUM * rows * vectors)

    padded = positions if geometry.static else round_up(positions, rows)
    multiplying = run_cycles(padded, rows, register_tile, True)
    streaming = geometry.depth * channels * WEIGHT_FROM_MEMORY
    output_rows = channels * phases * positions / (tiling.tile[-1] * geometry.phases[-1])
    cycles = ITEM_START + streaming + _WRITE_ROW * output_rows + multiplying
    cycles *= 1 + _CROWDING * window_share(geometry, tiling, machine)
    if product(tiling.positions) > rows and _is_tiny(geometry):
        # A phase's weights are read again while the next one's wait beside them.
        two_phases_bytes = 2 * geometry.depth / phases * vectors * machine.vector_bytes
        if two_phases_bytes > _WEIGHTS_SHARE * machine.l2_bytes:
            cycles *= _THRASHING
    return cycles


def build(problem: Convolution, machine: Machine, choice: Choice) -> Kernel:
    geometry = Geometry(problem)
    width, vectors = machine.lanes(geometry.dtype), choice["vectors"]
    channels = vectors * width
    frame = Frame(geometry, machine, {"unroll": 4, **choice}, channels, problem.inputs[1].dtype)
    k, whole = frame.k, Lanes(width)
    *outer_phases, inner_phases = geometry.phases
    line_stride = (round_up(frame.plane_bound * inner_phases, width) // width + 1 | 1) * width
    lead = geometry.depth * channels // product(geometry.phases)
    for tile, (channel_tile,) in frame.items([frame.channel_tiles]):
        spare = choice["positions"] * inner_phases
        # The sums lie by output and then channel, and the lines by channel and then output.
        sums = k.scratch((line_stride + spare) * channels, geometry.dtype)
        lines = k.scratch(channels * line_stride, geometry.dtype)
        places = k.scratch(frame.plane_bound, "int64")
        count = k.let(product(tile.extent))
        dense = [k.let(stride) for stride in row_major_strides(tile.extent)]
        for position in k.grid(tile.extent):
            places[dot(position, dense)] = as_expr(dot(position, frame.window_strides))
        # Each phase's weights are fetched, at an even pace, while the phase before it runs.
        ahead = k.variable(frame.weights_start(tile, channel_tile) + lead)
        pace = k.let(ceil_div(channels, ceil_div(count, choice["positions"])))
        for outer in k.loop(product(outer_phases)):
            for inner in k.loop(inner_phases):
                for first, rows in _runs(k, count, choice["positions"]):
                    offsets = [k.let(places[minimum(first + n, count - 1)]) for n in range(rows)]
                    registers = RegisterTile(k, rows, vectors, width, geometry.dtype)
                    phase = k.let(outer * inner_phases + inner)
                    for source, weights in frame.reduction(tile, channel_tile, phase):
                        if _is_tiny(geometry):
                            frame.weights.prefetch(ahead.value, level=2)
                            ahead.add(pace)
                        registers.step(
                            [frame.window[source + offset] for offset in offsets],
                            [
                                frame.weights.load(weights + n * width, whole)
                                for n in range(vectors)
                            ],
                        )
                    for row, column, value in registers:
                        output = (first + row) * inner_phases + inner
                        sums[output * channels + column * width] = value
            for block, column in k.grid([ceil_div(count * inner_phases, width), vectors]):
                corner = k.let(block * width * channels + column * width)
                square = [sums.load(corner + n * channels, whole) for n in range(width)]
                for n, vector in enumerate(interleave(k, square)):
                    lines[(column * width + n) * line_stride + block * width] = vector
            phase = k.unravel(outer, outer_phases)
            extents = [frame.extent_in_phase(tile, axis, r) for axis, r in enumerate(phase)]
            length = frame.row_length(tile)
            for row, channel in frame.channels(tile, channel_tile):
                for position in k.grid(extents):
                    start = row * line_stride + dot(position, dense) * inner_phases
                    corner = frame.coordinates(tile, channel, [*position, 0], [*phase, 0])
                    frame.write(corner, length, lines, start, fetch=True)
    return frame.finish()


def _runs(k: Builder, count: Index, length: int) -> Iterator[tuple[Index, int]]:
    """If the count is symbolic, the last run is filled up: one position alone reads all weights."""
    if isinstance(count, int):
        yield from k.runs(count, length)
    else:
        yield from ((n * length, length) for n in k.loop(ceil_div(count, length)))
