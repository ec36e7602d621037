"""The tiles of the products whose batch is the innermost axis."""

from tvm_ext.hardware.machine import Machine, item_bytes
from tvm_ext.problems import Contraction
from tvm_ext.schedules.common.einsum_nest import Nest
from tvm_ext.schedules.cpu.einsum.batched import Roles
from tvm_ext.schedules.dsl.index import balanced, ceil_div
from tvm_ext.schedules.dsl.kernel import Choice
from tvm_ext.strategies.cpu.registers import tile_shapes

# Both sides of a register tile are vectors here, so it is best near square.
_MAX_SIDE = 6


def estimates(problem: Contraction, machine: Machine) -> list[tuple[float, Choice]]:
    """Every choice with its estimated cycles, the quickest first."""
    nest = Nest(problem)
    roles, width = Roles(nest), machine.lanes(nest.dtype)
    batch, m, n, depth = (
        nest.nominal("".join(loops))
        for loops in (roles.batch, roles.rows, roles.columns, roles.depth)
    )
    products = batch * ceil_div(nest.nominal(roles.lanes), width) / machine.cores
    column_bytes = depth * width * item_bytes(nest.dtype)
    most_columns = machine.l2_bytes // 2 // column_bytes
    core, costs = machine.core, machine.core.batched
    found: list[tuple[float, Choice]] = []
    for rows, columns in tile_shapes(machine, _MAX_SIDE, _MAX_SIDE):
        tiles = balanced(ceil_div(n, columns), most_columns // columns)  # in a block of columns
        blocks = ceil_div(n, tiles * columns)
        tile = depth * core.step(rows, columns, core.vector_from_l2) + costs.tile_start
        multiplying = ceil_div(m, rows) * ceil_div(n, columns) * tile
        copying = costs.copy * depth * (n + m * blocks)  # each block copies the rows again
        writing = costs.write * m * n
        choice = {"rows": rows, "columns": columns, "tiles": tiles}
        found.append((products * (multiplying + copying + writing), choice))
    return sorted(found, key=lambda entry: entry[0])
