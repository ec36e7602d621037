"""Matrix products whose batch is the innermost axis, as in `ikc,jkc->ijc`: one product a lane.

A GEMM would gather and scatter every element. Here each thread copies the second operand's vectors
for a block of columns, and the first's for a few rows, and multiplies them lane by lane.
"""

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Contraction
from tvm_ext.schedules.common.einsum_nest import Loop, Nest, Operands
from tvm_ext.schedules.cpu import driver
from tvm_ext.schedules.cpu.micro import instructions
from tvm_ext.schedules.cpu.micro.product import Source, Tile, spaced, tile_product
from tvm_ext.schedules.cpu.sinks.sums import Sums
from tvm_ext.schedules.dsl.builder import Builder, Lanes, Memory
from tvm_ext.schedules.dsl.index import Expr, Index, ceil_div, is_const, minimum, product
from tvm_ext.schedules.dsl.kernel import Choice, Kernel

# The whole depth of a block is copied at once, so a longer sum would not fit in L2.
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
            count = k.piece(length, width, vector * width)
            present = k.piece(self.n, block, part * block)
            self._lanes = Lanes(width) if is_const(count, width) else Lanes(width, count)
            self._corner, panel = [*batch, vector * width], columns * self.depth * width
            for _ in item.entering():
                for n in k.loop(ceil_div(present, columns)):
                    self._copy(1, part * block + n * columns, columns, right, n * panel)
            self._copy(0, first_row, rows, left, 0)
            for n in k.loop(ceil_div(present, columns)):
                a = Source(left, 0, spaced(rows, width), [rows * width])
                b = Source(right, n * panel, spaced(columns, width), [columns * width])
                sink = Sums(sums, 0, range(rows), columns * width, width)
                tile_product(k, tile, a, b, [self.depth], sink)
                counts = [k.piece(self.m, rows, first_row), k.piece(present, columns, n * columns)]
                for r, c in k.grid(counts):
                    value = sums.load((r * columns + c) * width, Lanes(width))
                    self._write(first_row + r, part * block + n * columns + c, value)
        return Kernel(k.finish())

    def _place(self, loops: list[Loop], flat: Index) -> list[Index]:
        """Rows past the last repeat it."""
        extents = self.io.extents(loops)
        return self.k.unravel(self.k.let(minimum(flat, product(extents) - 1)), extents)

    def _copy(self, tensor: int, first: Index, count: int, target: Memory, start: Index) -> None:
        """The item's vector of the batch, for a few rows or columns at every depth."""
        k, io, roles, lanes = self.k, self.io, self.roles, self._lanes
        loops = (roles.rows, roles.columns)[tensor]
        for row in k.loop(count):
            place = [*self._corner, *self._place(loops, first + row)]
            base = k.let(io.offset(tensor, [*roles.batch, roles.lanes, *loops], place))
            for step in k.loop(self.depth):
                offset = base + io.offset(
                    tensor, roles.depth, k.unravel(step, io.extents(roles.depth))
                )
                value = lanes.keep(io.inputs[tensor].load(offset, lanes), 0)
                target[start + (step * count + row) * lanes.width] = value

    def _write(self, row: Index, column: Index, value: Expr) -> None:
        roles, (*batch, lane) = self.roles, self._corner
        place = [*batch, *self._place(roles.rows, row), *self._place(roles.columns, column)]
        located = self.io.locate([*roles.batch, *roles.rows, *roles.columns], place)
        self.io.write(located, roles.lanes, lane, value, self._lanes)
