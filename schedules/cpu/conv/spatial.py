"""Convolution with positions along the vector lanes and broadcast weights.

The rows of a window are treated as one long line, so narrow and odd widths waste only their halo.
A register tile holds several output channels, or several phases when channels are few. Depthwise
convolution is the tile of one row.
"""

from collections.abc import Sequence

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Convolution
from tvm_ext.schedules.common.register_tile import RegisterTile
from tvm_ext.schedules.cpu.conv.geometry import Geometry, Tiling
from tvm_ext.schedules.cpu.conv.window import (
    ITEM_START,
    WEIGHT_FROM_MEMORY,
    Frame,
    Tile,
    capacities,
    frame_cycles,
    window_share,
)
from tvm_ext.schedules.cpu.registers import (
    busiest_share,
    interleave,
    run_cycles,
    step_cycles,
    tile_shapes,
)
from tvm_ext.schedules.dsl.builder import Lanes, Memory
from tvm_ext.schedules.dsl.index import Index, ceil_div, dot, minimum, product, round_up
from tvm_ext.schedules.dsl.kernel import Choice, Kernel

_MAX_ROWS, _MAX_VECTORS = 12, 8
_MAX_CHUNK = 16
_L1_BYTES = 32 << 10

# Window loads start at any element, so most straddle two cache lines and take two load slots.
_VECTOR_COST = 2.0
# Costs in cycles, fitted to timings. `registers.py` says how to change one.
_WAIT, _WAIT_PER_VECTOR = 1.7, 0.3  # on each step, for the window's lines from L2
_TILE_START = 15  # in each phase
_STORE_IN_L1, _STORE_IN_L2 = 3.4, 5.6  # a vector of sums, on its whole way to the output
# The share of time that a window as large as L2 would add.
_CROWDING = 0.35


def _phase_chunk(geometry: Geometry, width: int) -> int:
    """Innermost phases that one work item computes: all, or one vector's worth of a long stride."""
    phases = geometry.phases[-1]
    return phases if phases <= _MAX_CHUNK else width


def _merges(geometry: Geometry, width: int) -> list[int]:
    """How many innermost phases can share a register tile."""
    chunk = _phase_chunk(geometry, width)
    return [n for n in range(1, chunk + 1) if chunk % n == 0 and geometry.can_merge(n)]


def estimates(problem: Convolution, machine: Machine) -> list[tuple[float, Choice]]:
    """Every choice with its estimated cycles, the quickest first."""
    plain, aligned = Geometry(problem), Geometry(problem, aligned=True)
    width = machine.lanes(plain.dtype)
    further = [n for n in _merges(aligned, width) if not plain.can_merge(n)]
    found = _estimates(plain, _merges(plain, width), machine)
    return sorted(found + _estimates(aligned, further, machine), key=lambda entry: entry[0])


def _estimates(
    geometry: Geometry, merges: Sequence[int], machine: Machine
) -> list[tuple[float, Choice]]:
    problem, width = geometry.problem, machine.lanes(geometry.dtype)
    chunks = ceil_div(geometry.phases[-1], _phase_chunk(geometry, width))
    widest = dict(tile_shapes(machine, _MAX_ROWS, _MAX_VECTORS))  # the most vectors, by rows
    found: list[tuple[float, Choice]] = []
    for capacity in capacities(geometry, machine):
        tiling = geometry.tiling(geometry.nominal_outputs(), capacity, width)
        tiles = problem.groups * product(tiling.counts)
        fill = frame_cycles(geometry, tiling, width, machine)
        crowding = 1 + _CROWDING * window_share(geometry, tiling, machine)
        for merged in merges:
            for channels in range(1, min(problem.group_outputs, max(widest) // merged) + 1):
                items = tiles * ceil_div(problem.group_outputs, channels)
                share = busiest_share(items * chunks, machine.cores)
                most = widest[channels * merged]
                for vectors in range(max(1, most - 1), most + 1):
                    tile = {"channels": channels, "phases": merged, "vectors": vectors}
                    item = _item_cycles(geometry, tiling, machine, tile)
                    cycles = fill + items * item * share * crowding
                    found.append((cycles, tile | {"window": capacity}))
    return found


def _item_cycles(geometry: Geometry, tiling: Tiling, machine: Machine, tile: Choice) -> float:
    """One tile of positions times one block of output channels, in all phases."""
    width, phases = machine.lanes(geometry.dtype), product(geometry.phases)
    channels, merged = tile["channels"], tile["phases"]
    rows = channels * merged
    # The vectors of a plane, taken as one line with the halo between its rows.
    line = ceil_div((tiling.tile[-2] - 1) * tiling.window[-1] + tiling.tile[-1], width)
    sums_bytes = line * machine.vector_bytes * (channels + 1) * _phase_chunk(geometry, width)
    storing = _STORE_IN_L1 if sums_bytes <= _L1_BYTES else _STORE_IN_L2

    def register_tile(vectors: int) -> float:
        waiting = _WAIT + _WAIT_PER_VECTOR * vectors
        steps = geometry.depth * (step_cycles(rows, vectors, _VECTOR_COST) + waiting)
        return (steps + phases * (_TILE_START + storing * rows * vectors)) / merged

    is_exact = geometry.static and all(n % t == 0 for n, t in zip(tiling.positions, tiling.tile))
    plane = run_cycles(line, tile["vectors"], register_tile, is_exact)
    streaming = geometry.depth * channels * WEIGHT_FROM_MEMORY
    return ITEM_START + streaming + product(tiling.tile[:-2]) * plane


def build(problem: Convolution, machine: Machine, choice: Choice) -> Kernel:
    geometry = Geometry(problem, aligned=not Geometry(problem).can_merge(choice["phases"]))
    frame = Frame(geometry, machine, choice, choice["channels"])
    k, width = frame.k, frame.width
    *outer_phases, inner_phases = geometry.phases
    chunk = _phase_chunk(geometry, width)
    line_stride = (round_up(frame.plane_bound, width) // width + 1 | 1) * width
    parts = [frame.channel_tiles, ceil_div(inner_phases, chunk)]
    for tile, (channel_tile, part) in frame.items(parts):
        sums = k.scratch(choice["channels"] * chunk * line_stride, geometry.dtype)
        woven = k.scratch(chunk * line_stride, geometry.dtype) if chunk > 1 else sums
        present = k.piece(inner_phases, chunk, part * chunk)
        for outer in k.loop(product(outer_phases)):
            phase = k.unravel(outer, outer_phases)
            *planes, rows = (frame.extent_in_phase(tile, axis, r) for axis, r in enumerate(phase))
            count = k.let(ceil_div((rows - 1) * frame.tiling.window[-1] + tile.extent[-1], width))
            for _ in k.when(rows > 0):
                for plane in k.grid(planes):
                    start = k.let(dot(plane, frame.window_strides))
                    for run in k.loop(present // choice["phases"]):
                        first = (outer * inner_phases + part * chunk) // choice["phases"] + run
                        for at, vectors in k.runs(count, choice["vectors"]):
                            if chunk == inner_phases:
                                place = (channel_tile, plane, phase)
                                _prefetch(frame, choice, tile, place, at * width, vectors, run)
                            registers = _accumulate(
                                frame,
                                choice,
                                tile,
                                channel_tile,
                                first,
                                start + at * width,
                                vectors,
                            )
                            for row, column, value in registers:
                                channel, merged = divmod(row, choice["phases"])
                                line = channel * chunk + run * choice["phases"] + merged
                                sums[line * line_stride + (at + column) * width] = value
                    for row, channel in frame.channels(tile, channel_tile):
                        begin = row * chunk * line_stride
                        if chunk > 1:
                            _weave(frame, sums, begin, line_stride, chunk, count, woven)
                            begin = 0
                        place = (channel, plane, [*phase, part * chunk])
                        _write_plane(frame, tile, place, rows, woven, begin, chunk, present)
    return frame.finish()


def _accumulate(
    frame: Frame,
    choice: Choice,
    tile: Tile,
    channel_tile: Index,
    phase: Index,
    start: Index,
    vectors: int,
) -> RegisterTile:
    k, width = frame.k, frame.width
    rows = choice["channels"] * choice["phases"]
    start = k.let(start)
    registers = RegisterTile(k, rows, vectors, width, frame.geometry.dtype)
    for source, weights in frame.reduction(tile, channel_tile, k.let(phase)):
        registers.step(
            [frame.weights[weights + row] for row in range(rows)],
            [frame.window.load(source + start + n * width, Lanes(width)) for n in range(vectors)],
        )
    return registers


def _prefetch(
    frame: Frame,
    choice: Choice,
    tile: Tile,
    place: tuple[Index, Sequence[Index], Sequence[Index]],
    at: Index,
    vectors: int,
    run: Index,
) -> None:
    """Each run of phases fetches its share of the outputs of a register tile's positions."""
    channel_tile, plane, phase = place
    share = vectors * frame.width * choice["phases"]
    position = frame.k.unravel(frame.k.let(at), frame.tiling.window[-2:])
    for _, channel in frame.channels(tile, channel_tile):
        first = frame.coordinates(tile, channel, [*plane, *position], [*phase, run * share])
        frame.prefetch(first, share)


def _weave(
    frame: Frame, sums: Memory, begin: Index, stride: int, phases: int, count: Index, woven: Memory
) -> None:
    """Interleaves the lines of `phases` phases, each `count` vectors long, into output order."""
    k, width = frame.k, frame.width
    if phases & (phases - 1):
        for at in k.loop(count * width):
            for phase in range(phases):
                woven[at * phases + phase] = sums[begin + phase * stride + at]
        return
    for at in k.loop(count):
        lines = [sums.load(begin + n * stride + at * width, Lanes(width)) for n in range(phases)]
        for n, vector in enumerate(interleave(k, lines)):
            woven[(at * phases + n) * width] = vector


def _write_plane(
    frame: Frame,
    tile: Tile,
    place: tuple[Index, Sequence[Index], Sequence[Index]],
    rows: Index,
    woven: Memory,
    begin: Index,
    chunk: int,
    present: Index,
) -> None:
    k, (channel, plane, phase) = frame.k, place
    phases, length = frame.geometry.phases[-1], frame.row_length(tile)
    for row in k.loop(rows):
        start = begin + row * frame.tiling.window[-1] * chunk
        if chunk == phases:
            frame.write(
                frame.coordinates(tile, channel, [*plane, row, 0], phase), length, woven, start
            )
            continue
        for column in k.loop(ceil_div(length - phase[-1], phases)):
            first = frame.coordinates(tile, channel, [*plane, row, column], phase)
            count = minimum(present, length - column * phases - phase[-1])
            frame.write(first, count, woven, start + column * chunk)
