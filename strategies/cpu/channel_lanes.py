"""The tiles of the convolution with channels along the lanes."""

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Convolution
from tvm_ext.schedules.cpu import driver
from tvm_ext.schedules.cpu.conv.channels import is_tiny
from tvm_ext.schedules.cpu.conv.geometry import Geometry, Tiling
from tvm_ext.schedules.dsl.index import ceil_div, product, round_up
from tvm_ext.schedules.dsl.kernel import Choice
from tvm_ext.strategies.cpu.registers import tile_shapes
from tvm_ext.strategies.cpu.windows import capacities, fill_cycles, window_share

# Each position holds an address in a general register.
_MAX_POSITIONS, _MAX_VECTORS = 8, 5
_MAX_WINDOW = 512


def estimates(problem: Convolution, machine: Machine) -> list[tuple[float, Choice]]:
    """Every choice with its estimated cycles, the quickest first."""
    geometry = Geometry(problem)
    width = machine.lanes(geometry.dtype)
    found: list[tuple[float, Choice]] = []
    for capacity in [size for size in capacities(geometry, machine) if size <= _MAX_WINDOW]:
        tiling = geometry.tiling(geometry.nominal_outputs(), capacity, width)
        tiles = problem.groups * product(tiling.counts)
        fill = fill_cycles(geometry, tiling, machine)
        for rows, vectors in tile_shapes(machine, _MAX_POSITIONS, _MAX_VECTORS):
            blocks = ceil_div(problem.group_outputs, vectors * width)
            item = _item_cycles(geometry, tiling, machine, rows, vectors)
            choice = {"positions": rows, "vectors": vectors, "window": capacity}
            found.append((driver.cycles(machine, tiles, blocks, fill, item), choice))
    return sorted(found, key=lambda entry: entry[0])


def _item_cycles(
    geometry: Geometry, tiling: Tiling, machine: Machine, rows: int, vectors: int
) -> float:
    """One tile of positions times one block of output channels."""
    channels, phases = vectors * machine.lanes(geometry.dtype), product(geometry.phases)
    positions, core, costs = product(tiling.tile), machine.core, machine.core.channel_lanes

    def register_tile(rows: int) -> float:
        step = core.step(rows, vectors, core.vector_from_l2) + costs.spill * core.spilled(rows)
        step += costs.wait + costs.wait_each * rows
        return geometry.depth * step + phases * (costs.tile_start + costs.store * rows * vectors)

    padded = positions if geometry.static else round_up(positions, rows)
    multiplying = driver.run_cycles(padded, rows, register_tile, True)
    streaming = geometry.depth * channels * core.window.weight
    output_rows = channels * phases * positions / (tiling.tile[-1] * geometry.phases[-1])
    cycles = core.window.item_start + streaming + costs.write_row * output_rows + multiplying
    cycles *= 1 + costs.crowding * window_share(geometry, tiling, machine)
    if product(tiling.positions) > rows and is_tiny(geometry):
        # A phase's weights are read again while the next one's wait beside them.
        two_phases_bytes = 2 * geometry.depth / phases * vectors * machine.vector_bytes
        if two_phases_bytes > costs.weights_share * machine.l2_bytes:
            cycles *= costs.thrashing
    return cycles
