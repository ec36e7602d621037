"""A contraction of two operands as a packed, batched matrix product.

One operand is cut into panels a few vectors wide, packed at compile time if it is constant and
otherwise by each thread, a block that fits L2 at a time, unless too few rows would use them. The
other is broadcast element by element from where it lies. Any order of axes is absorbed by the
packing and by the store.
"""

import dataclasses
from collections.abc import Iterator

from tvm import te, tirx

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Contraction, TensorSpec
from tvm_ext.schedules.common.einsum_nest import Nest, Operands
from tvm_ext.schedules.common.register_tile import RegisterTile
from tvm_ext.schedules.cpu.einsum.gemm_fetching import Fetcher
from tvm_ext.schedules.cpu.einsum.gemm_plan import TILES_PER_PACKING, Block, Roles, sharing
from tvm_ext.schedules.cpu.registers import (
    THREADING_CYCLES,
    interleave,
)
from tvm_ext.schedules.dsl.builder import Builder, Lanes, Memory, splat
from tvm_ext.schedules.dsl.index import (
    Expr,
    Index,
    as_expr,
    balanced,
    ceil_div,
    dot,
    is_const,
    maximum,
    minimum,
    product,
    row_major_strides,
)
from tvm_ext.schedules.dsl.kernel import Choice, Kernel, Packing

# Steps of the sum in one turn of its loop, which has one round of prefetches.
_UNROLL = 4


def build(problem: Contraction, machine: Machine, choice: Choice) -> Kernel:
    return _Product(Nest(problem), machine, choice).build()


class _Product:
    def __init__(self, nest: Nest, machine: Machine, choice: Choice) -> None:
        self.nest, self.machine, self.choice = nest, machine, choice
        self.roles = roles = Roles(nest, choice["packed"])
        self.k = k = Builder(choice)
        self.unroll = choice.get("unroll", _UNROLL)
        self.in_place = bool(choice.get("in_place"))
        self.width = machine.lanes(nest.dtype)
        self.panel = choice["vectors"] * self.width
        self.block_width = choice["panels"] * self.panel
        specs = list(nest.problem.inputs)
        if roles.prepacked:
            specs[roles.packed] = TensorSpec(self._packed_shape(), specs[roles.packed].dtype)
        self.io = io = Operands(k, nest, dataclasses.replace(nest.problem, inputs=tuple(specs)))
        self.depths = io.extents(roles.depth)
        self.box: list[Index] = []
        for extent in reversed(self.depths):
            self.box.insert(0, k.let(balanced(extent, choice["depth"] // product(self.box))))
        # An empty sum still takes one block, which stores the zeros.
        self.boxes = [k.let(ceil_div(maximum(n, 1), b)) for n, b in zip(self.depths, self.box)]
        self.box_count = k.let(product(self.boxes))
        self.row_count = k.let(product(io.extents(roles.rows)))
        static = isinstance(product(self.box), int)
        self.panel_stride = (product(self.box) if static else choice["depth"]) * self.panel

    def build(self) -> Kernel:
        k, io, roles, rows = self.k, self.io, self.roles, self.choice["rows"]
        single = is_const(self.box_count, 1)
        tiles = k.let(ceil_div(self.row_count, rows))
        columns, batch_extents = io.extent(roles.columns), io.extents(roles.batch)
        blocks = k.let(ceil_div(columns, self.block_width))
        group = (
            1 if single else k.let(sharing(tiles, product(batch_extents) * blocks, self.machine))
        )
        cycles = product(batch_extents) * tiles * rows * columns * (product(self.depths) + 4)
        threaded = not isinstance(cycles, int) or cycles / (2 * self.width) > THREADING_CYCLES
        for worker in k.workers(threaded):
            panels = io.inputs[roles.packed]
            if not (roles.prepacked or self.in_place):
                panels = k.scratch(self.choice["panels"] * self.panel_stride, self.nest.dtype)
            held = k.variable(-1)
            most = min(group, TILES_PER_PACKING) if isinstance(group, int) else TILES_PER_PACKING
            partial = None if single else k.scratch(most * rows * self.block_width, self.nest.dtype)
            grid = [k.let(product(batch_extents) * blocks), ceil_div(tiles, group)]
            self._ahead = Fetcher(io, roles, self.machine, self.choice, self.unroll)
            for outer, tile_group in k.share(worker, grid):
                for box in k.loop(self.box_count):
                    key = k.let(outer * self.box_count + box)
                    block = self._block(key, blocks)
                    count = k.piece(tiles, group, tile_group * group)
                    for _ in k.when(held.value != as_expr(key)):
                        if not (roles.prepacked or self.in_place):
                            self._pack(block, panels)
                        held.set(key)
                        later = self._block(key + 1, blocks)
                        turns = self._ahead.turns(block) * (tiles if single else count)
                        self._ahead.aim_at_block(later, self._locate_panels(later)[:2], turns)
                    for tile in k.loop(count):
                        row = k.let((tile_group * group + tile) * rows)
                        self._multiply(block, panels, row, partial, tile, box)
        packings = {roles.packed: Packing(self._prepack)} if roles.prepacked else {}
        return Kernel(k.finish(), packings)

    def _block(self, key: Index, blocks: Index) -> Block:
        """Blocks are numbered by batch element, then by columns, then by depth."""
        k, io = self.k, self.io
        *batch, number, box = k.unravel(
            key, [*io.extents(self.roles.batch), blocks, self.box_count]
        )
        first = k.let(number * self.block_width)
        start = [k.let(n * b) for n, b in zip(k.unravel(box, self.boxes), self.box)]
        extent = [k.piece(*sizes) for sizes in zip(self.depths, self.box, start)]
        count = k.piece(io.extent(self.roles.columns), self.block_width, first)
        return Block(batch, first, count, start, extent)

    def _steps(self, block: Block) -> Iterator[list[Index]]:
        """The positions in the block's depth, with a round of prefetches in each whole turn."""
        k, (*outer, inner) = self.k, block.extent
        for position in k.grid(outer):
            for first, count in k.runs(inner, self.unroll):
                if count == self.unroll:
                    self._ahead.advance()
                for step in range(count):
                    yield [*position, first + step]

    def _multiply(
        self,
        block: Block,
        panels: Memory,
        row: Index,
        partial: Memory | None,
        tile: Index,
        box: Index,
    ) -> None:
        """One register tile's rows against every panel of the block."""
        k, io, roles, width = self.k, self.io, self.roles, self.width
        rows, vectors = self.choice["rows"], self.choice["vectors"]
        present = k.piece(self.row_count, rows, row)
        source, offsets, strides = self._broadcast_rows(block, row, present)
        base, panel_stride, panel_strides = self._locate_panels(block)
        places = [self._place(block, row + minimum(n, present - 1)) for n in range(rows)]
        self._ahead.aim_at_tile(block, k.let(row + rows))
        for at, count in k.runs(ceil_div(block.columns, width), vectors):
            start = k.let(base + at // vectors * panel_stride + at % vectors * width)
            registers = RegisterTile(k, rows, count, width, self.nest.dtype)
            for position in self._steps(block):
                a, b = dot(position, strides), start + dot(position, panel_strides)
                registers.step(
                    [source[offset + a] for offset in offsets],
                    [panels.load(b + n * width, Lanes(width)) for n in range(count)],
                )
            column = k.let(block.first_column + at * width)
            columns = k.let(minimum(count * width, block.columns - at * width))
            if partial is None and io.epilogue.is_short and self._stores_vectors():
                self._store(registers, places, column, columns, count)
                continue
            sums = partial or k.scratch(rows * self.panel, self.nest.dtype)
            pitch = self.block_width if partial else self.panel
            corner = tile * rows * pitch + at * width if partial else 0
            for is_first in k.branches(as_expr(box) == 0 if partial else True):
                for r, n, value in registers:
                    cell = corner + r * pitch + n * width
                    sums[cell] = value if is_first else value + sums.load(cell, Lanes(width))
            for _ in k.when(box + 1 >= self.box_count):
                for r in k.loop(present):
                    place = self._place(block, row + r)
                    for n, lanes in k.vectors(columns, io.epilogue.width(width), width):
                        value = sums.load(corner + r * pitch + n, Lanes(lanes.width))
                        io.write(place, roles.columns, column + n, value, lanes)

    def _store(
        self,
        registers: RegisterTile,
        places: list[list[Index]],
        column: Index,
        columns: Index,
        count: int,
    ) -> None:
        """Straight from `count` vectors of registers a row."""
        k, loop, width = self.k, self.roles.columns, self.width
        rest = k.let(self.io.extent(loop) % width)
        for is_whole in k.branches(is_const(rest, 0) or columns >= count * width):
            # Missing rows have the last one's place and may hold garbage, so they go first.
            for r, n, value in sorted(registers, key=lambda cell: -cell[0]):
                lanes = Lanes(width, None if is_whole or n + 1 < count else rest)
                self.io.write(places[r], loop, column + n * width, value, lanes)

    def _stores_vectors(self) -> bool:
        tensors = range(2, len(self.nest.terms))
        return all(self.nest.is_vector(tensor, self.roles.columns) for tensor in tensors)

    def _place(self, block: Block, row: Index) -> list[Index]:
        roles = self.roles
        coordinates = self.k.unravel(self.k.let(row), self.io.extents(roles.rows))
        return self.io.locate([*roles.batch, *roles.rows], [*block.batch, *coordinates])

    def _broadcast_rows(
        self, block: Block, row: Index, present: Index
    ) -> tuple[Memory, list[Index], list[Index]]:
        """Where the tile's rows lie, and their strides in depth. Missing rows are safe to read."""
        k, io, roles, rows = self.k, self.io, self.roles, self.choice["rows"]
        tensor, source = roles.broadcast, io.inputs[roles.broadcast]
        corner, extents = block.corner(io, roles, tensor), io.extents(roles.rows)
        places = [k.unravel(k.let(row + minimum(n, present - 1)), extents) for n in range(rows)]
        offsets = [k.let(corner + io.offset(tensor, roles.rows, place)) for place in places]
        strides = [k.let(io.stride(tensor, loop)) for loop in roles.depth]
        in_place = self.nest.is_vector(tensor, roles.depth[-1]) and source.dtype == self.nest.dtype
        if in_place or self.choice["panels"] == 1:
            return source, offsets, strides
        # Every panel would fetch a cache line a step, or convert each element again.
        copy = k.scratch(self.panel_stride // self.panel * rows + self.width, self.nest.dtype)
        packed = [stride * rows for stride in row_major_strides(self.box)]
        adjacent = len(roles.rows) == 1 and self.nest.is_contiguous(tensor, roles.rows[0])
        for position in k.grid(block.extent):
            here, target = dot(position, strides), dot(position, packed)
            if adjacent and rows <= self.width:
                copy[target] = source.load(offsets[0] + here, Lanes(self.width, present))
            else:
                for n, offset in enumerate(offsets):
                    copy[target + n] = source[offset + here]
        return copy, list(range(rows)), packed

    def _locate_panels(self, block: Block) -> tuple[Index, Index, list[Index]]:
        """The block's first panel, the distance to the next, and each depth loop's stride."""
        k, roles = self.k, self.roles
        if self.in_place:
            strides = [k.let(self.io.stride(roles.packed, loop)) for loop in roles.depth]
            return (
                block.corner(self.io, roles, roles.packed) + block.first_column,
                self.panel,
                strides,
            )
        if not roles.prepacked:
            return 0, self.panel_stride, row_major_strides([*self.box, self.panel])[:-1]
        _, count, depth, panel = self._packed_shape()
        strides = row_major_strides([*self.depths, panel])[:-1]
        matrix = dot(block.batch, row_major_strides(self.io.extents(roles.batch)))
        first = (matrix * count + block.first_column // panel) * depth * panel
        return k.let(first + dot(block.start, strides)), depth * panel, strides

    def _pack(self, block: Block, panels: Memory) -> None:
        k, io, roles, width = self.k, self.io, self.roles, self.width
        source, corner = io.inputs[roles.packed], block.corner(self.io, roles, roles.packed)
        strides = [k.let(io.stride(roles.packed, loop)) for loop in roles.depth]
        rows = [stride * self.panel for stride in row_major_strides(self.box)]

        if roles.transposed is None and len(roles.column_loops) == 1:
            step = io.stride(roles.packed, roles.columns)
            for position in k.grid(block.extent):
                first = k.let(corner + dot(position, strides) + block.first_column * step)
                for panel in k.loop(ceil_div(block.columns, self.panel)):
                    start = k.let(panel * self.panel_stride + dot(position, rows))
                    count = k.piece(block.columns, self.panel, panel * self.panel)
                    for at, lanes in k.vectors(count, width):
                        here = first + (panel * self.panel + at) * step
                        panels[start + at] = lanes.keep(source.load(here, lanes, step), 0)
            return
        for column, offsets in self._column_offsets(block, corner):
            first = k.let(column // self.panel * self.panel_stride + column % self.panel)
            if roles.transposed is None:
                spread = offsets.load(0, Lanes(width))
                for adjacent in k.branches(self._adjacent(block.first_column + column)):
                    for position in k.grid(block.extent):
                        here = as_expr(dot(position, strides))
                        panels[first + dot(position, rows)] = (
                            source.load(offsets[0] + here, Lanes(width))
                            if adjacent
                            else source.gather(spread + splat(here, width))
                        )
                continue
            along = roles.transposed
            others = [1 if n == along else extent for n, extent in enumerate(block.extent)]
            for position in k.grid(others):
                for at, lanes in k.vectors(block.extent[along], width):
                    here = k.let(dot(position, strides) + at)
                    square = [source.load(offsets[n] + here, lanes) for n in range(width)]
                    for n, vector in enumerate(interleave(k, square)):
                        for _ in k.when(lanes.count is None or lanes.count > n):
                            panels[first + dot(position, rows) + (at + n) * rows[along]] = vector

    def _column_offsets(self, block: Block, corner: Index) -> Iterator[tuple[Index, Memory]]:
        """Each vector of the block's columns, with its lanes' offsets. Spare lanes repeat."""
        k, io, loops = self.k, self.io, self.roles.column_loops
        offsets = k.scratch(self.width, "int64")
        for vector in k.loop(ceil_div(block.columns, self.width)):
            for lane in k.loop(self.width):
                column = block.first_column + minimum(vector * self.width + lane, block.columns - 1)
                place = k.unravel(k.let(column), io.extents(loops))
                offsets[lane] = as_expr(corner + io.offset(self.roles.packed, loops, place))
            yield vector * self.width, offsets

    def _adjacent(self, column: Index) -> Expr:
        """Whether a whole vector of columns lies side by side in the packed operand."""
        loop = self.roles.column_loops[-1]
        extent = self.io.extent(loop)
        contiguous = self.nest.is_contiguous(self.roles.packed, loop)
        return contiguous and column % extent + self.width <= extent

    def _packed_shape(self) -> tuple[int, int, int, int]:
        nest, roles = self.nest, self.roles
        count = ceil_div(nest.nominal(roles.columns), self.panel)
        return (nest.nominal("".join(roles.batch)), count, nest.nominal(nest.summed), self.panel)

    def _prepack(self, operand: te.Tensor) -> te.Tensor:
        nest, roles = self.nest, self.roles

        def element(matrix: Expr, panel: Expr, step: Expr, lane: Expr) -> Expr:
            column = panel * self.panel + lane
            place = {}
            for flat, loops in (
                (matrix, roles.batch),
                (column, roles.columns),
                (step, roles.depth),
            ):
                labels = "".join(loops)
                for n, label in enumerate(labels):
                    place[label] = flat // nest.nominal(labels[n + 1 :]) % nest.nominal(label)
            value = operand[tuple(place.get(x, 0) for x in nest.problem.terms[roles.packed])]
            exists = column < nest.nominal(roles.columns)
            return tirx.if_then_else(exists, value, tirx.const(0, operand.dtype))

        return te.compute(self._packed_shape(), element, name="packed")
