"""A contraction of two operands as a tiled, batched matrix product, in any order of axes."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

from tvm import te

from tvm_ext.hardware.machine import Machine, item_bytes
from tvm_ext.problems import Contraction, TensorSpec
from tvm_ext.schedules.common.einsum_nest import Loop, Nest, Operands
from tvm_ext.schedules.dsl.builder import SCALAR
from tvm_ext.schedules.dsl.index import (
    Expr,
    Index,
    both,
    ceil_div,
    product,
    round_up,
    row_major_strides,
)
from tvm_ext.schedules.dsl.kernel import Choice, Kernel, Packing
from tvm_ext.schedules.gpu import private_tiles, tiled, tiled_cost, wide
from tvm_ext.schedules.gpu.builder import GpuBuilder, guarded, within
from tvm_ext.schedules.gpu.cores import cost
from tvm_ext.schedules.gpu.cores.copies import Route, Way
from tvm_ext.schedules.gpu.cores.formats import FORMATS, Format
from tvm_ext.schedules.gpu.factors import Factor, Line, Packed
from tvm_ext.schedules.gpu.results import Order

_PADDED_DEPTH = 8  # fills 16 bytes of any type


class Roles:
    """The operand with the result's innermost axis supplies the columns, so stores coalesce."""

    def __init__(self, nest: Nest) -> None:
        self.nest = nest
        self.operands = (1, 0) if nest.result[-1:] not in nest.inputs[1] else (0, 1)
        a, b = (nest.inputs[n] for n in self.operands)
        self.batch = nest.loops(x for x in nest.result if x in a and x in b)
        self.sides = [nest.loops(x for x in nest.result if x not in other) for other in (b, a)]
        self.depth = nest.loops(sorted(nest.summed, key=a.rfind))

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The nominal batch, rows and columns."""
        batch, rows, columns = (self.nest.nominal("".join(x)) for x in (self.batch, *self.sides))
        return batch, rows, columns

    def is_along_depth(self, side: int) -> bool:
        return any(self.nest.is_contiguous(self.operands[side], loop) for loop in self.depth)

    def run(self, tensor: int, loops: Sequence[Loop]) -> Loop:
        """The last of the loops, if it runs along the tensor's memory."""
        return loops[-1] if loops and self.nest.is_contiguous(tensor, loops[-1]) else ""

    def is_aligned(self, tensor: int, loops: Sequence[Loop], count: int) -> bool:
        """Whether that run is made of whole pieces of `count` elements."""
        static = [x for x in self.run(tensor, loops) if self.nest.is_static(x)]
        return bool(static) and self.nest.nominal(static) % count == 0

    def reading(self, side: int) -> tuple[int, Sequence[Loop]]:
        """A side's tensor, and the loops that neighbouring threads follow through it."""
        return self.operands[side], self.depth if self.is_along_depth(side) else self.sides[side]

    def route(self, side: int, held_as: Format, is_rearranged: bool) -> Route:
        is_whole = item_bytes(self.nest.problem.inputs[0].dtype) * held_as.each == 4
        is_aligned = is_rearranged or self.is_aligned(*self.reading(side), held_as.group)
        way = Way.DIRECT if is_whole and is_aligned else Way.HELD
        return Route(way, is_rearranged or self.is_along_depth(side))


def estimates(problem: Contraction, machine: Machine) -> list[tuple[float, Choice]]:
    nest = Nest(problem)
    depth = nest.nominal(nest.summed)
    return tiled_cost.estimates(machine, nest.dtype, Roles(nest).sizes, lambda size: depth)


def private_estimates(problem: Contraction, machine: Machine) -> list[tuple[float, Choice]]:
    nest = Nest(problem)
    return private_tiles.estimates(Roles(nest).sizes, nest.nominal(nest.summed))


def works(problem: Contraction, held_as: int) -> list[cost.Work]:
    """The forms that the problem can take on tensor cores.

    An operand that cannot be copied as it lies may be rearranged first: once if it is a constant,
    and otherwise by a kernel in each run. The parameter "rearranged" has a bit for each side.
    """
    nest, kind, found = Nest(problem), FORMATS[held_as], []
    roles, options = Roles(nest), []
    for side, tensor in enumerate(roles.operands):
        gains = roles.route(side, kind, True).way != roles.route(side, kind, False).way
        options.append((0, 1) if gains and nest.is_static(problem.terms[tensor]) else (0,))
    for chosen in itertools.product(*options):
        moved = [x for x, n in zip(roles.operands, chosen) if n and not problem.constant[x]]
        strides = [1 if n or roles.run(*roles.reading(x)) else 8 for x, n in enumerate(chosen)]
        found.append(
            cost.Work(
                roles.sizes,
                nest.nominal(nest.summed),
                [roles.route(side, kind, bool(n)) for side, n in enumerate(chosen)],
                {"rearranged": chosen[0] + 2 * chosen[1]},
                write_stride=1 if roles.run(-1, roles.sides[1]) else 8,
                read_strides=strides,
                divisions=max(len(roles.depth) - 1, 0),
                rearranged=[nest.nominal(nest.inputs[tensor]) for tensor in moved],
            )
        )
    return found


def _rearranged_shape(roles: Roles, side: int) -> tuple[int, int, int]:
    """By product, line and term, with zeros after each line."""
    depth = round_up(roles.nest.nominal(roles.nest.summed), _PADDED_DEPTH)
    return roles.sizes[0], roles.sizes[1 + side], depth


def _rearranged(roles: Roles, side: int, operand: te.Tensor) -> te.Tensor:
    nest, lists = roles.nest, [roles.batch, roles.sides[side], roles.depth]

    def element(*index: Expr) -> Expr:
        at: dict[str, Expr] = {}
        for flat, labels in zip(index, map("".join, lists)):
            sizes = [nest.nominal(label) for label in labels]
            at |= {
                x: flat // n % size for x, n, size in zip(labels, row_major_strides(sizes), sizes)
            }
        place = tuple(at.get(label, 0) for label in nest.problem.terms[roles.operands[side]])
        return guarded(index[2] < nest.nominal(nest.summed), operand[place])

    return te.compute(_rearranged_shape(roles, side), element, name="rearranged")


def build(problem: Contraction, machine: Machine, choice: Choice) -> Kernel:
    nest, k = Nest(problem), tiled.builder(machine, choice)
    roles, specs, packings = Roles(nest), list(problem.inputs), {}
    rearranged = [bool(choice.get("rearranged", 0) >> side & 1) for side in (0, 1)]
    for side, tensor in (x for x in enumerate(roles.operands) if rearranged[x[0]]):
        specs[tensor] = TensorSpec(_rearranged_shape(roles, side), specs[tensor].dtype)
        packings[tensor] = Packing(functools.partial(_rearranged, roles, side))
    io = Operands(k, nest, dataclasses.replace(problem, inputs=tuple(specs)))
    routes = []
    if "tensor_cores" in choice:
        held_as = FORMATS[choice["tensor_cores"]]
        routes = [roles.route(side, held_as, x) for side, x in enumerate(rearranged)]
    sizes = (k.sizes([nest.sizes[x] for x in "".join(y)]) for y in (roles.batch, *roles.sides))
    batch, rows, columns = map(product, sizes)
    count = wide.count(k, problem.dtype)
    whole = tiled.Product(
        batch,
        rows,
        columns,
        nest.dtype,
        Order(columns=count if roles.is_aligned(-1, roles.sides[1], count) else 1),
        lambda number: _Matrices(k, io, roles, number, choice["slice"], routes, rearranged),
    )
    tiled.multiply(k, whole, choice, routes)
    return Kernel(k.finish(), packings)


class _Matrices:
    def __init__(
        self,
        k: GpuBuilder,
        io: Operands,
        roles: Roles,
        number: Index,
        size: int,
        routes: Sequence[Route],
        rearranged: Sequence[bool],
    ) -> None:
        self._k, self._io, self._roles, self._size = k, io, roles, size
        self._number, self._routes, self._rearranged = number, routes, rearranged
        self._batch = k.unravel(number, io.extents(roles.batch))
        self._depth = k.let(product(io.extents(roles.depth)))
        self.steps = ceil_div(self._depth, size)

    def factors(self) -> list[Factor | Packed]:
        io, roles = self._io, self._roles
        routes = self._routes or [Route(Way.HELD, roles.is_along_depth(side)) for side in (0, 1)]
        return [
            Factor(
                io.inputs[roles.operands[side]],
                self._k.let(product(io.extents(roles.sides[side]))),
                functools.partial(self._line, side),
                route.along_depth,
                is_aligned=route.way is Way.DIRECT,
            )
            for side, route in enumerate(routes)
        ]

    def _line(self, side: int, index: Index, exists: Expr) -> Line:
        io, k, roles = self._io, self._k, self._roles
        tensor, loops = roles.operands[side], roles.sides[side]
        if self._rearranged[side]:
            _, lines, depth = _rearranged_shape(roles, side)
            start = k.let((self._number * lines + index) * depth)
        else:
            place = [*self._batch, *k.unravel(index, io.extents(loops))]
            start = k.let(io.offset(tensor, [*roles.batch, *loops], place))

        def element(step: Index, offset: Index) -> tuple[Index, Expr]:
            at = moved = k.index(step * self._size + offset)
            if not self._rearranged[side]:
                moved = io.offset(tensor, roles.depth, k.unravel(at, io.extents(roles.depth)))
            return start + moved, both(exists, within(at, self._depth, self._size))

        return lambda step: functools.partial(element, step)

    def locate(self, index: Index, is_row: bool) -> Sequence[Index]:
        io, loops = self._io, self._roles.sides[not is_row]
        place = io.k.unravel(index, io.extents(loops))
        if is_row:
            return io.locate([*self._roles.batch, *loops], [*self._batch, *place])
        return io.locate(loops, place)

    def write(self, row: Sequence[Index], column: Sequence[Index], values: Sequence[Expr]) -> None:
        io, place = self._io, [a + b for a, b in zip(row, column)]
        if len(values) == 1:
            io.write(place, "", 0, values[0], SCALAR)
            return
        loop = self._roles.sides[1][-1]
        results = [
            self._k.let(io.finished(place, loop, n, x, SCALAR)) for n, x in enumerate(values)
        ]
        wide.store(self._k, io.output, place[-1], results)
