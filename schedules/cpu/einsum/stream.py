"""Contractions that use each element about once, and so are bound by memory: one pass, no packing.

The lanes run either along the output (element-wise and outer products, column sums, diagonals) or
along a summed label (dot products, row sums, matrix times vector).
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence

from tvm_ext.hardware.costs import THREADING_CYCLES
from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Contraction
from tvm_ext.schedules.common.einsum_nest import Loop, Nest, Operands
from tvm_ext.schedules.cpu.long_sums import Carries, Cell
from tvm_ext.schedules.cpu.micro.registers import across_lanes
from tvm_ext.schedules.dsl.builder import Builder, Lanes, Memory, Variable, constant
from tvm_ext.schedules.dsl.index import Expr, Index, balanced, ceil_div, is_const, maximum, product
from tvm_ext.schedules.dsl.kernel import Choice, Kernel

# Outputs in one work item when the lanes run along the output: their sums stay in L1.
_LINE = 1024
# Rows summed side by side: independent chains of additions, and several streams from memory.
_ROWS = 4
_ITEM_ROWS = 4 * _ROWS
# Additions in one chain before it joins a running total, which bounds the rounding error.
_CHAIN = 256
# With fewer work items than this, the sum itself is cut into pieces for the threads.
_ENOUGH_ITEMS = 32
# Elements of an input that stay in L2 however often they are read.
_CACHED = 1 << 15


def sum_loops(nest: Nest) -> list[Loop]:
    """The summed loops in the memory order of the largest input."""
    largest = max(nest.inputs, key=nest.nominal)
    return nest.loops(sorted(nest.summed, key=largest.rfind)) or [""]


def build(problem: Contraction, machine: Machine, choice: Choice) -> Kernel:
    return _Stream(Nest(problem), machine, choice).build()


class _Stream:
    def __init__(self, nest: Nest, machine: Machine, choice: Choice) -> None:
        self.nest, self.along_sum = nest, bool(choice["along_sum"])
        self.k = Builder(choice)
        self.io = Operands(self.k, nest)
        self.width = machine.lanes(nest.dtype)
        *self.outer, self.line = nest.loops(nest.result) or [""]
        self.summed = sum_loops(nest)
        # A short loop that the largest input lacks shares each load of that input.
        largest, most = max(nest.inputs, key=nest.nominal), (machine.registers - 4) // _ROWS
        shared = [
            loop
            for loop in (self.outer if self.along_sum and nest.summed else [])
            if loop[-1] not in largest and nest.is_static(loop) and 1 < nest.nominal(loop) <= most
        ]
        self.shared = shared[-1] if shared else ""
        self.copies = nest.nominal(self.shared)
        self.outer = [loop for loop in self.outer if loop != self.shared]

    def build(self) -> Kernel:
        k, io, nest, width = self.k, self.io, self.nest, self.width
        outer, length = io.extents(self.outer), io.extent(self.line)
        size = _ITEM_ROWS if self.along_sum else k.let(balanced(length, _LINE, width))
        grid = [*outer, k.let(ceil_div(length, size))]
        labels = nest.result + nest.summed
        threaded = not nest.is_static(labels) or nest.nominal(labels) * 4 / width > THREADING_CYCLES
        leading = io.extent(self.summed[0])
        pieces = 1
        if (
            threaded
            and nest.summed
            and nest.is_static(nest.result)
            and product(grid) < _ENOUGH_ITEMS
        ):
            pieces = _ENOUGH_ITEMS if nest.nominal(nest.summed) >= 16 * _ENOUGH_ITEMS else 1
        # Cutting the loop that the lanes run along keeps whole vectors.
        multiple = width if self.along_sum and len(self.summed) == 1 else 1
        step = (
            leading
            if pieces == 1
            else k.let(balanced(leading, ceil_div(leading, pieces), multiple))
        )
        count = 1 if pieces == 1 else k.let(ceil_div(maximum(leading, 1), step))
        span = size * self.copies  # the sums of one work item
        partial = (
            None if is_const(count, 1) else k.scratch(pieces * product(grid) * span, nest.dtype)
        )
        for piece, item in k.parallel([count, k.let(product(grid))], threaded):
            *place, part = self._locate(item, grid)
            first = k.let(part * size)
            present = k.piece(length, size, first)
            bases = [
                k.let(
                    io.offset(
                        n, [*self.outer, self.line, self.summed[0]], [*place, first, piece * step]
                    )
                )
                for n in range(len(io.inputs))
            ]
            if not nest.summed:
                for _, at, lanes, write in self._outputs(place, first, present):
                    write(self._term(bases, self.line, at, lanes))
                continue
            extents = io.extents(self.summed)
            if partial:
                extents[0] = k.piece(leading, step, piece * step)
            sums = partial or k.scratch(_LINE + width, nest.dtype)
            start = (piece * product(grid) + item) * span if partial else 0
            add_up = self._sum_rows if self.along_sum else self._sum_columns
            add_up(bases, extents, present, sums, start)
            if not partial:
                for copy, at, lanes, write in self._outputs(place, first, present):
                    write(sums.load(copy * size + at, lanes))
        if partial:
            for item in k.loop(product(grid)):
                *place, part = self._locate(item, grid)
                present = k.piece(length, size, part * size)
                for copy, at, lanes, write in self._outputs(place, part * size, present):
                    total = self._zero(width)
                    for piece in k.loop(count):
                        start = (piece * product(grid) + item) * span + copy * size
                        total.add(partial.load(start + at, lanes))
                    write(total.value)
        return Kernel(k.finish())

    def _outputs(
        self, place: Sequence[Index], first: Index, count: Index
    ) -> Iterator[tuple[Index, Index, Lanes, Callable[[Expr], None]]]:
        """Each vector of an item's outputs: its turn of the shared loop, and how to write it."""
        for copy in self.k.loop(self.copies):
            target = self.io.locate([*self.outer, self.shared], [*place, copy])
            for at, lanes in self.k.vectors(count, self.width):
                write = functools.partial(self.io.write, target, self.line, first + at, lanes=lanes)
                yield copy, at, lanes, write

    def _locate(self, item: Index, grid: Sequence[Index]) -> list[Index]:
        """Loops that the largest input lacks turn fastest, so they meet its part in cache."""
        largest, loops = max(self.nest.inputs, key=self.nest.nominal), [*self.outer, self.line]
        is_reused = bool(self.nest.summed) and self.nest.nominal(largest) > _CACHED
        order = sorted(range(len(grid)), key=lambda n: is_reused and loops[n][-1:] not in largest)
        coordinates = dict(zip(order, self.k.unravel(item, [grid[n] for n in order])))
        return [coordinates[n] for n in range(len(grid))]

    def _zero(self, width: int) -> Variable:
        return self.k.variable(constant(0, self.nest.dtype, width))

    def _term(self, bases: Sequence[Index], loop: Loop, at: Index, lanes: Lanes) -> Expr:
        """The product of the inputs, for lanes that start `at` steps along `loop`."""
        strides = [self.io.stride(n, loop) for n in range(len(bases))]
        factors = (
            memory.load(base + at * stride, lanes, stride)
            for memory, base, stride in zip(self.io.inputs, bases, strides)
        )
        return functools.reduce(operator.mul, factors)

    def _moved(
        self, bases: Sequence[Index], loops: Sequence[Loop], by: Sequence[Index]
    ) -> list[Index]:
        return [self.k.let(base + self.io.offset(n, loops, by)) for n, base in enumerate(bases)]

    def _sum_rows(
        self,
        bases: Sequence[Index],
        extents: Sequence[Index],
        count: Index,
        sums: Memory,
        start: Index,
    ) -> None:
        """Lanes along the innermost summed loop, for `count` outputs."""
        k, width, span = self.k, self.width, _CHAIN * self.width
        for first, rows in k.runs(count, _ROWS):
            cells = list(itertools.product(range(rows), range(self.copies)))
            totals = [self._zero(width) for _ in cells]
            loops = [*self.summed, self.line, self.shared]
            turns = [*extents[:-1], ceil_div(extents[-1], span)]
            placed = [(n * width, total) for n, total in enumerate(totals)]
            carries = Carries(k, self.nest.dtype, product(turns), len(cells) * width, placed.copy)
            for *position, part in k.grid(turns):
                starts = [
                    self._moved(bases, loops, [*position, part * span, first + row, copy])
                    for row, copy in cells
                ]
                chains = [self._zero(width) for _ in cells]
                for at, lanes in k.vectors(k.piece(extents[-1], span, part * span), width):
                    for chain, here in zip(chains, starts):
                        chain.add(lanes.keep(self._term(here, self.summed[-1], at, lanes), 0))
                for total, chain in zip(totals, chains):
                    total.add(chain.value)
                carries.count_turn()
            carries.finish()
            for (row, copy), total in zip(cells, totals):
                cell = start + copy * _ITEM_ROWS + first + row
                sums[cell] = across_lanes(k, total.value, operator.add)

    def _sum_columns(
        self,
        bases: Sequence[Index],
        extents: Sequence[Index],
        count: Index,
        sums: Memory,
        start: Index,
    ) -> None:
        """Lanes along the output: a few turns of the sum at a time sweep all `count` outputs."""
        k, width, whole = self.k, self.width, Lanes(self.width)

        def cells() -> Iterator[tuple[Index, Cell]]:
            for n in k.loop(ceil_div(count, width)):
                yield n * width, Cell(sums, start + n * width, width)

        for _, cell in cells():
            cell.set(constant(0, self.nest.dtype, width))
        turns = product([*extents[:-1], ceil_div(extents[-1], 2 * _ROWS)])
        carries = Carries(k, self.nest.dtype, turns, _LINE + width, cells)
        for position in k.grid(extents[:-1]):
            for first, rows in k.runs(extents[-1], 2 * _ROWS):
                starts = [
                    self._moved(bases, self.summed, [*position, first + n]) for n in range(rows)
                ]
                for at, lanes in k.vectors(count, width):
                    terms = (self._term(here, self.line, at, lanes) for here in starts)
                    added = lanes.keep(functools.reduce(operator.add, terms), 0)
                    sums[start + at] = sums.load(start + at, whole) + added
                carries.count_turn()
        carries.finish()
