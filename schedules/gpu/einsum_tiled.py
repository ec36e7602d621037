"""A contraction of two operands as a tiled, batched matrix product, in any order of axes."""

from collections.abc import Sequence

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Contraction
from tvm_ext.schedules.common.einsum_nest import Nest, Operands
from tvm_ext.schedules.dsl.builder import SCALAR
from tvm_ext.schedules.dsl.index import Expr, Index, both, ceil_div, product
from tvm_ext.schedules.dsl.kernel import Choice, Kernel
from tvm_ext.schedules.gpu import tiled, tiled_cost
from tvm_ext.schedules.gpu.builder import GpuBuilder, guarded, within


class Roles:
    """The operand with the result's innermost axis supplies the columns, so stores coalesce."""

    def __init__(self, nest: Nest) -> None:
        self.operands = (1, 0) if nest.result[-1:] not in nest.inputs[1] else (0, 1)
        a, b = (nest.inputs[n] for n in self.operands)
        self.batch = nest.loops(x for x in nest.result if x in a and x in b)
        self.sides = [nest.loops(x for x in nest.result if x not in other) for other in (b, a)]
        self.depth = nest.loops(sorted(nest.summed, key=a.rfind))


def estimates(problem: Contraction, machine: Machine) -> list[tuple[float, Choice]]:
    nest = Nest(problem)
    roles = Roles(nest)
    batch, rows, columns = (nest.nominal("".join(x)) for x in (roles.batch, *roles.sides))
    depth = nest.nominal(nest.summed)
    return tiled_cost.estimates(machine, nest.dtype, batch, rows, columns, lambda size: depth)


def build(problem: Contraction, machine: Machine, choice: Choice) -> Kernel:
    nest, k = Nest(problem), GpuBuilder(machine)
    roles, io = Roles(nest), Operands(k, nest)
    batch, rows, columns = (product(io.extents(x)) for x in (roles.batch, *roles.sides))
    left, right = (any(nest.is_contiguous(n, x) for x in roles.depth) for n in roles.operands)
    tiled.multiply(
        k,
        tiled.Product(
            batch,
            rows,
            columns,
            product(k.sizes(problem.output.shape)),
            nest.dtype,
            (left, right),
            lambda number: _Matrices(io, roles, number, choice["slice"]),
        ),
        choice,
    )
    return Kernel(k.finish())


class _Matrices:
    def __init__(self, io: Operands, roles: Roles, number: Index, size: int) -> None:
        self._io, self._roles, self._size = io, roles, size
        self._batch = io.k.unravel(number, io.extents(roles.batch))
        self._depth = io.k.let(product(io.extents(roles.depth)))
        self.steps = ceil_div(self._depth, size)

    def row(self, index: Index, exists: Expr) -> tiled.Line:
        return self._line(0, index, exists)

    def column(self, index: Index, exists: Expr) -> tiled.Line:
        return self._line(1, index, exists)

    def _line(self, side: int, index: Index, exists: Expr) -> tiled.Line:
        io, k, roles = self._io, self._io.k, self._roles
        tensor, loops = roles.operands[side], roles.sides[side]
        place = [*self._batch, *k.unravel(index, io.extents(loops))]
        start = k.let(io.offset(tensor, [*roles.batch, *loops], place))

        def element(step: Index, offset: Index) -> Expr:
            at = k.let(step * self._size + offset)
            here = start + io.offset(tensor, roles.depth, k.unravel(at, io.extents(roles.depth)))
            return guarded(
                both(exists, within(at, self._depth, self._size)), io.inputs[tensor][here]
            )

        return element

    def locate(self, index: Index, is_row: bool) -> Sequence[Index]:
        io, loops = self._io, self._roles.sides[not is_row]
        place = io.k.unravel(index, io.extents(loops))
        if is_row:
            return io.locate([*self._roles.batch, *loops], [*self._batch, *place])
        return io.locate(loops, place)

    def write(self, row: Sequence[Index], column: Sequence[Index], value: Expr) -> None:
        self._io.write([a + b for a, b in zip(row, column)], "", 0, value, SCALAR)
