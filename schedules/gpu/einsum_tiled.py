"""A contraction of two operands as a tiled, batched matrix product, in any order of axes."""

import functools
import itertools
from collections.abc import Sequence

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Contraction
from tvm_ext.schedules.common.einsum_nest import Nest, Operands
from tvm_ext.schedules.dsl.builder import SCALAR, constant
from tvm_ext.schedules.dsl.index import Expr, Index, both, ceil_div, product
from tvm_ext.schedules.dsl.kernel import Choice, Kernel
from tvm_ext.schedules.gpu import tiled, tiled_cost, wide
from tvm_ext.schedules.gpu.builder import GpuBuilder, guarded, within
from tvm_ext.schedules.gpu.factors import Factor, Line, Run

_RUN = 8  # the most elements that tensor cores ask for at once


class Roles:
    """The operand with the result's innermost axis supplies the columns, so stores coalesce."""

    def __init__(self, nest: Nest) -> None:
        self.operands = (1, 0) if nest.result[-1:] not in nest.inputs[1] else (0, 1)
        a, b = (nest.inputs[n] for n in self.operands)
        self.batch = nest.loops(x for x in nest.result if x in a and x in b)
        self.sides = [nest.loops(x for x in nest.result if x not in other) for other in (b, a)]
        self.depth = nest.loops(sorted(nest.summed, key=a.rfind))


def estimates(
    problem: Contraction, machine: Machine, held_as: int | None = None
) -> list[tuple[float, Choice]]:
    nest = Nest(problem)
    roles = Roles(nest)
    batch, rows, columns = (nest.nominal("".join(x)) for x in (roles.batch, *roles.sides))
    depth = nest.nominal(nest.summed)
    return tiled_cost.estimates(
        machine, nest.dtype, (batch, rows, columns), lambda size: depth, held_as
    )


def build(problem: Contraction, machine: Machine, choice: Choice) -> Kernel:
    nest, k = Nest(problem), GpuBuilder(machine, "tensor_cores" in choice)
    roles, io = Roles(nest), Operands(k, nest)
    batch, rows, columns = (product(io.extents(x)) for x in (roles.batch, *roles.sides))
    tiled.multiply(
        k,
        tiled.Product(
            batch,
            rows,
            columns,
            product(k.sizes(problem.output.shape)),
            nest.dtype,
            lambda number: _Matrices(k, io, roles, number, choice["slice"]),
        ),
        choice,
    )
    return Kernel(k.finish())


class _Matrices:
    def __init__(self, k: GpuBuilder, io: Operands, roles: Roles, number: Index, size: int) -> None:
        self._k = k
        self._io, self._roles, self._size = io, roles, size
        self._batch = io.k.unravel(number, io.extents(roles.batch))
        self._depth = io.k.let(product(io.extents(roles.depth)))
        self.steps = ceil_div(self._depth, size)

    def factors(self, totals: Sequence[Index]) -> list[Factor]:
        nest, depth, found = self._io.nest, self._roles.depth, []
        for side, tensor in enumerate(self._roles.operands):
            along_depth = any(nest.is_contiguous(tensor, loop) for loop in depth)
            is_aligned = (
                along_depth
                and len(depth) == 1
                and nest.is_static(depth[0])
                and self._depth % _RUN == 0
            )
            is_wide = is_aligned and wide.count(self._k, self._io.inputs[tensor].dtype) > 1
            line, run = functools.partial(self._line, side), functools.partial(self._run, side)
            found.append(Factor(totals[side], line, along_depth, run if is_wide else None))
        return found

    def _start(self, side: int, index: Index) -> Index:
        io, roles, loops = self._io, self._roles, self._roles.sides[side]
        place = [*self._batch, *io.k.unravel(index, io.extents(loops))]
        return io.k.let(io.offset(roles.operands[side], [*roles.batch, *loops], place))

    def _line(self, side: int, index: Index, exists: Expr) -> Line:
        io, k, roles = self._io, self._io.k, self._roles
        tensor, start = roles.operands[side], self._start(side, index)

        def element(step: Index, offset: Index) -> Expr:
            at = k.let(step * self._size + offset)
            here = start + io.offset(tensor, roles.depth, k.unravel(at, io.extents(roles.depth)))
            return guarded(
                both(exists, within(at, self._depth, self._size)), io.inputs[tensor][here]
            )

        return element

    def _run(self, side: int, index: Index, exists: Expr) -> Run:
        k, source = self._k, self._io.inputs[self._roles.operands[side]]
        start, each = self._start(side, index), wide.count(k, source.dtype)

        def elements(step: Index, offset: Index, count: int) -> list[Expr]:
            at = k.index(k.let(step * self._size + offset))
            held = [k.variable(constant(0, "float32")) for _ in range(count)]
            for _ in k.when(both(exists, within(at, self._depth, self._size))):
                loads = [wide.load(k, source, start + at + n) for n in range(0, count, each)]
                for variable, value in zip(held, itertools.chain(*loads)):
                    variable.set(value)
            return [variable.value for variable in held]

        return elements

    def locate(self, index: Index, is_row: bool) -> Sequence[Index]:
        io, loops = self._io, self._roles.sides[not is_row]
        place = io.k.unravel(index, io.extents(loops))
        if is_row:
            return io.locate([*self._roles.batch, *loops], [*self._batch, *place])
        return io.locate(loops, place)

    def write(self, row: Sequence[Index], column: Sequence[Index], value: Expr) -> None:
        self._io.write([a + b for a, b in zip(row, column)], "", 0, value, SCALAR)
