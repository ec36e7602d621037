"""Matrix products whose batch is the innermost axis, as in `ikc,jkc->ijc`: one product a lane.

A GEMM would gather and scatter every element. Here each thread copies the second operand's vectors
for a block of columns, and the first's for a few rows, and multiplies them lane by lane.
"""

from collections.abc import Sequence

from tvm_ext.hardware.machine import Machine, item_bytes
from tvm_ext.problems import Contraction
from tvm_ext.schedules.common.einsum_nest import Loop, Nest, Operands
from tvm_ext.schedules.common.register_tile import RegisterTile
from tvm_ext.schedules.cpu.registers import (
    THREADING_CYCLES,
    step_cycles,
    tile_shapes,
)
from tvm_ext.schedules.dsl.builder import Builder, Lanes, Memory
from tvm_ext.schedules.dsl.index import Index, as_expr, balanced, ceil_div, minimum, product
from tvm_ext.schedules.dsl.kernel import Choice, Kernel

_MAX_DEPTH = 2048


class Roles:
    """The loops of the product; the lanes run along `lanes`."""

    def __init__(self, nest: Nest) -> None:
        a, b = nest.inputs
        *outer, self.lanes = nest.loops(nest.result) or [""]
        self.rows = [loop for loop in outer if loop[0] not in b]
        self.columns = [loop for loop in outer if loop[0] not in a]
        self.batch = [loop for loop in outer if loop[0] in a and loop[0] in b]
        self.depth = nest.loops(nest.summed)
        self.applies = (
            all(nest.is_contiguous(tensor, self.lanes) for tensor in (0, 1))
            and bool(self.rows and self.columns and self.depth)
            and nest.is_static(nest.summed)
            and nest.nominal(nest.summed) <= _MAX_DEPTH
        )


def estimates(problem: Contraction, machine: Machine) -> list[tuple[float, Choice]]:
    """Every choice with its estimated cycles, the quickest first."""
    nest = Nest(problem)
    roles, width = Roles(nest), machine.lanes(nest.dtype)
    batch, m, n, depth = (
        nest.nominal("".join(loops))
        for loops in (roles.batch, roles.rows, roles.columns, roles.depth)
    )
    products = batch * ceil_div(nest.nominal(roles.lanes), width) / machine.cores
    room = machine.l2_bytes // 2 // (depth * width * item_bytes(nest.dtype))
    found: list[tuple[float, Choice]] = []
    for rows, columns in tile_shapes(machine, max_rows=6, max_vectors=6):
        tiles = balanced(ceil_div(n, columns), room // columns)
        step = step_cycles(rows, columns, vector_cost=2.5)
        multiplying = ceil_div(m, rows) * ceil_div(n, columns) * (depth * step + 30)
        copying = 3 * depth * (n + m * ceil_div(n, tiles * columns))
        choice = {"rows": rows, "columns": columns, "tiles": tiles}
        found.append((products * (multiplying + copying + 4 * m * n), choice))
    return sorted(found, key=lambda entry: entry[0])


def build(problem: Contraction, machine: Machine, choice: Choice) -> Kernel:
    nest, k = Nest(problem), Builder(choice)
    roles, io, width = Roles(nest), Operands(k, nest), machine.lanes(nest.dtype)
    rows, columns, depth = choice["rows"], choice["columns"], nest.nominal(nest.summed)
    m, n = (k.let(product(io.extents(loops))) for loops in (roles.rows, roles.columns))
    block, length, whole = choice["tiles"] * columns, io.extent(roles.lanes), Lanes(width)
    outer = [*io.extents(roles.batch), ceil_div(length, width), ceil_div(n, block)]
    labels = nest.result + nest.summed
    threaded = not nest.is_static(labels) or nest.nominal(labels) / width > THREADING_CYCLES
    for worker in k.workers(threaded):
        left, right = (k.scratch(count * depth * width, nest.dtype) for count in (rows, block))
        sums, held = k.scratch(rows * columns * width, nest.dtype), k.variable(-1)
        for number, row_tile in k.share(worker, [k.let(product(outer)), ceil_div(m, rows)]):
            *batch, vector, part = k.unravel(number, outer)
            count, present = k.piece(length, width, vector * width), k.piece(n, block, part * block)
            lanes = whole if isinstance(count, int) and count == width else Lanes(width, count)
            copier = _Copier(io, roles, [*batch, vector * width], lanes)
            for _ in k.when(held.value != as_expr(number)):
                for tile in k.loop(ceil_div(present, columns)):
                    first, start = part * block + tile * columns, tile * columns * depth * width
                    copier.copy(1, roles.columns, first, columns, right, start)
                held.set(number)
            copier.copy(0, roles.rows, row_tile * rows, rows, left, 0)
            for tile in k.loop(ceil_div(present, columns)):
                registers = RegisterTile(k, rows, columns, width, nest.dtype)
                for step in k.loop(depth):
                    a, b = step * rows, (tile * depth + step) * columns
                    registers.step(
                        [left.load((a + r) * width, whole) for r in range(rows)],
                        [right.load((b + c) * width, whole) for c in range(columns)],
                    )
                for r, c, value in registers:
                    sums[(r * columns + c) * width] = value
                extents = [
                    k.piece(m, rows, row_tile * rows),
                    k.piece(present, columns, tile * columns),
                ]
                for r, c in k.grid(extents):
                    row = k.unravel(k.let(row_tile * rows + r), io.extents(roles.rows))
                    column = k.let(part * block + tile * columns + c)
                    place = io.locate(
                        [*roles.batch, *roles.rows, *roles.columns],
                        [*batch, *row, *k.unravel(column, io.extents(roles.columns))],
                    )
                    value = sums.load((r * columns + c) * width, whole)
                    io.write(place, roles.lanes, vector * width, value, lanes)
    return Kernel(k.finish())


class _Copier:
    """Copies one vector of the batch, at `corner`, for a few rows or columns at every depth."""

    def __init__(self, io: Operands, roles: Roles, corner: Sequence[Index], lanes: Lanes) -> None:
        self._io, self._roles, self._corner, self._lanes = io, roles, corner, lanes

    def copy(
        self, tensor: int, loops: list[Loop], first: Index, count: int, target: Memory, start: Index
    ) -> None:
        """Rows past the last repeat it."""
        io, k, roles, lanes = self._io, self._io.k, self._roles, self._lanes
        extents, depths = io.extents(loops), io.extents(roles.depth)
        for row in k.loop(count):
            place = k.unravel(k.let(minimum(first + row, product(extents) - 1)), extents)
            base = k.let(
                io.offset(tensor, [*roles.batch, roles.lanes, *loops], [*self._corner, *place])
            )
            for step in k.loop(product(depths)):
                offset = base + io.offset(tensor, roles.depth, k.unravel(step, depths))
                value = lanes.keep(io.inputs[tensor].load(offset, lanes), 0)
                target[start + (step * count + row) * lanes.width] = value
