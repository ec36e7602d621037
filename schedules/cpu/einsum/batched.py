"""Matrix products whose batch is the innermost axis, as in `ikc,jkc->ijc`: one product a lane.

A GEMM would gather and scatter every element. Here each thread copies the second operand's vectors
for a block of columns, and the first's for a few rows, and multiplies them lane by lane.
"""

from collections.abc import Sequence

from tvm_ext.hardware.machine import Machine, item_bytes
from tvm_ext.problems import Contraction
from tvm_ext.schedules.common.einsum_nest import Loop, Nest, Operands
from tvm_ext.schedules.cpu import driver
from tvm_ext.schedules.cpu.micro import instructions
from tvm_ext.schedules.cpu.micro.product import Source, Tile, spaced, tile_product
from tvm_ext.schedules.cpu.micro.registers import tile_shapes
from tvm_ext.schedules.cpu.sinks.sums import Sums
from tvm_ext.schedules.dsl.builder import Builder, Lanes, Memory
from tvm_ext.schedules.dsl.index import (
    Expr,
    Index,
    balanced,
    ceil_div,
    is_const,
    minimum,
    product,
)
from tvm_ext.schedules.dsl.kernel import Choice, Kernel

# The whole depth of a block is copied at once, so a longer sum would not fit in L2.
_MAX_DEPTH = 2048
# Both sides of a register tile are vectors here, so it is best near square.
_MAX_SIDE = 6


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


def build(problem: Contraction, machine: Machine, choice: Choice) -> Kernel:
    return _Kernel(Nest(problem), machine, choice).build()


class _Kernel:
    """A work item is one vector of the batch, one block of columns and one tile of rows."""

    def __init__(self, nest: Nest, machine: Machine, choice: Choice) -> None:
        self.nest, self.roles = nest, Roles(nest)
        self.k = k = Builder(choice)
        self.io = Operands(k, nest)
        self.width, self.depth = machine.lanes(nest.dtype), nest.nominal(nest.summed)
        self.rows, self.columns = choice["rows"], choice["columns"]  # of a register tile
        self.block = choice["tiles"] * self.columns
        self.m = k.let(product(self.io.extents(self.roles.rows)))
        self.n = k.let(product(self.io.extents(self.roles.columns)))

    def build(self) -> Kernel:
        k, io, roles, nest, width = self.k, self.io, self.roles, self.nest, self.width
        rows, columns, block = self.rows, self.columns, self.block
        length = io.extent(roles.lanes)
        blocks = [*io.extents(roles.batch), ceil_div(length, width), ceil_div(self.n, block)]
        tile = Tile(instructions.plain(nest.dtype), width, unroll=1, by_lane=True)
        cycles = io.extent(nest.result + nest.summed) // width
        for item in driver.items(k, blocks, [ceil_div(self.m, rows)], cycles):
            left, right = (k.scratch(n * self.depth * width, nest.dtype) for n in (rows, block))
            sums = k.scratch(rows * columns * width, nest.dtype)
            (*batch, vector, part), first_row = item.tile, item.part[0] * rows
            count, present = (
                k.piece(length, width, vector * width),
                k.piece(self.n, block, part * block),
            )
            lanes = Lanes(width) if is_const(count, width) else Lanes(width, count)
            corner, panel = [*batch, vector * width], columns * self.depth * width
            copier = _Copier(io, roles, corner, lanes)
            for _ in item.entering():
                for n in k.loop(ceil_div(present, columns)):
                    copier.copy(
                        1, roles.columns, part * block + n * columns, columns, right, n * panel
                    )
            copier.copy(0, roles.rows, first_row, rows, left, 0)
            for n in k.loop(ceil_div(present, columns)):
                a = Source(left, 0, spaced(rows, width), [rows * width])
                b = Source(right, n * panel, spaced(columns, width), [columns * width])
                sink = Sums(sums, 0, range(rows), columns * width, width)
                tile_product(k, tile, a, b, [self.depth], sink)
                counts = [k.piece(self.m, rows, first_row), k.piece(present, columns, n * columns)]
                for r, c in k.grid(counts):
                    value = sums.load((r * columns + c) * width, Lanes(width))
                    self._write(corner, first_row + r, part * block + n * columns + c, value, lanes)
        return Kernel(k.finish())

    def _write(
        self, corner: Sequence[Index], row: Index, column: Index, value: Expr, lanes: Lanes
    ) -> None:
        """Stores one element of the result for the vector of the batch at `corner`."""
        k, io, roles = self.k, self.io, self.roles
        *batch, first_lane = corner
        row_place = k.unravel(k.let(row), io.extents(roles.rows))
        column_place = k.unravel(k.let(column), io.extents(roles.columns))
        loops = [*roles.batch, *roles.rows, *roles.columns]
        place = io.locate(loops, [*batch, *row_place, *column_place])
        io.write(place, roles.lanes, first_lane, value, lanes)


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
