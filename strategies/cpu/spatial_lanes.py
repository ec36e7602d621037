"""The tiles of the convolution with positions along the lanes."""

from collections.abc import Sequence

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Convolution
from tvm_ext.schedules.cpu import driver
from tvm_ext.schedules.cpu.conv.geometry import Geometry, Tiling
from tvm_ext.schedules.cpu.conv.spatial import phase_chunk
from tvm_ext.schedules.dsl.index import ceil_div, product
from tvm_ext.schedules.dsl.kernel import Choice
from tvm_ext.strategies.cpu.registers import tile_shapes
from tvm_ext.strategies.cpu.windows import capacities, fill_cycles, window_share

_MAX_ROWS, _MAX_VECTORS = 12, 8


def _merges(geometry: Geometry, width: int) -> list[int]:
    """How many innermost phases can share a register tile."""
    chunk = phase_chunk(geometry, width)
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
    chunks = ceil_div(geometry.phases[-1], phase_chunk(geometry, width))
    widest = dict(tile_shapes(machine, _MAX_ROWS, _MAX_VECTORS))  # the most vectors, by rows
    found: list[tuple[float, Choice]] = []
    for capacity in capacities(geometry, machine):
        tiling = geometry.tiling(geometry.nominal_outputs(), capacity, width)
        tiles = problem.groups * product(tiling.counts)
        fill = fill_cycles(geometry, tiling, machine)
        crowding = 1 + machine.core.spatial_lanes.crowding * window_share(geometry, tiling, machine)
        for merged in merges:
            for channels in range(1, min(problem.group_outputs, max(widest) // merged) + 1):
                parts = ceil_div(problem.group_outputs, channels) * chunks
                most = widest[channels * merged]
                for vectors in range(max(1, most - 1), most + 1):
                    tile = {"channels": channels, "phases": merged, "vectors": vectors}
                    item = _item_cycles(geometry, tiling, machine, tile) * crowding / chunks
                    cycles = driver.cycles(machine, tiles, parts, fill, item)
                    found.append((cycles, tile | {"window": capacity}))
    return found


def _item_cycles(geometry: Geometry, tiling: Tiling, machine: Machine, tile: Choice) -> float:
    """One tile of positions times one block of output channels, in all phases."""
    width, phases = machine.lanes(geometry.dtype), product(geometry.phases)
    channels, merged = tile["channels"], tile["phases"]
    rows, core, costs = channels * merged, machine.core, machine.core.spatial_lanes
    # The vectors of a plane, taken as one line with the halo between its rows.
    line = ceil_div((tiling.tile[-2] - 1) * tiling.window[-1] + tiling.tile[-1], width)
    sums_bytes = line * machine.vector_bytes * (channels + 1) * phase_chunk(geometry, width)
    storing = costs.store if sums_bytes <= core.l1_bytes else costs.store_in_l2

    def register_tile(vectors: int) -> float:
        waiting = costs.wait + costs.wait_each * vectors
        steps = geometry.depth * (core.step(rows, vectors, core.vector_astride) + waiting)
        return (steps + phases * (costs.tile_start + storing * rows * vectors)) / merged

    is_exact = geometry.static and all(n % t == 0 for n, t in zip(tiling.positions, tiling.tile))
    plane = driver.run_cycles(line, tile["vectors"], register_tile, is_exact)
    streaming = geometry.depth * channels * core.window.weight
    return core.window.item_start + streaming + product(tiling.tile[:-2]) * plane
