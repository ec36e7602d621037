"""A contraction of two operands as a packed, batched matrix product.

One operand is cut into panels a few vectors wide, packed at compile time if it is constant and
otherwise by each thread, a block that fits L2 at a time, unless too few rows would use them. The
other is broadcast element by element from where it lies. Any order of axes is absorbed by the
packing and by the store.
"""

import dataclasses
from collections.abc import Sequence

from tvm import te, tirx

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Contraction, TensorSpec
from tvm_ext.schedules.common.einsum_nest import Nest, Operands
from tvm_ext.schedules.cpu import driver
from tvm_ext.schedules.cpu.einsum.gemm_fetching import Fetcher
from tvm_ext.schedules.cpu.einsum.gemm_plan import TILES_PER_PACKING, Block, Roles, sharing
from tvm_ext.schedules.cpu.lookahead import Lookahead
from tvm_ext.schedules.cpu.micro import instructions
from tvm_ext.schedules.cpu.micro.product import Source, Tile, multiply, spaced, tile_product
from tvm_ext.schedules.cpu.sinks.output import DIRECT_DEPTH, FromRegisters, Output, Strided, write
from tvm_ext.schedules.cpu.sinks.sums import Sums
from tvm_ext.schedules.cpu.sources.panels import pack
from tvm_ext.schedules.dsl.builder import Builder, Lanes, Memory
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
_AHEAD = 64  # cache lines of a stream of weights


def build(problem: Contraction, machine: Machine, choice: Choice) -> Kernel:
    return _Product(Nest(problem), machine, choice).build()


class _Product:
    def __init__(self, nest: Nest, machine: Machine, choice: Choice) -> None:
        self.nest, self.machine, self.choice = nest, machine, choice
        self.roles = roles = Roles(nest, choice["packed"])
        self.k = k = Builder(choice)
        self.in_place = bool(choice.get("in_place"))
        self.width = machine.lanes(nest.dtype)
        self.tile = Tile(instructions.plain(nest.dtype), self.width, choice.get("unroll", _UNROLL))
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
        grid, copies = [product(batch_extents) * blocks], not (roles.prepacked or self.in_place)
        most = min(group, TILES_PER_PACKING) if isinstance(group, int) else TILES_PER_PACKING
        for item in driver.items(k, grid, [ceil_div(tiles, group)], cycles // (2 * self.width)):
            panels, first = io.inputs[roles.packed], item.part[0] * group
            if copies:
                panels = k.scratch(self.choice["panels"] * self.panel_stride, self.nest.dtype)
            partial = None if single else k.scratch(most * rows * self.block_width, self.nest.dtype)
            self._ahead = Fetcher(io, roles, self.machine, self.choice, self.tile.unroll)
            for box in k.loop(self.box_count):
                key, count = k.let(item.number * self.box_count + box), k.piece(tiles, group, first)
                block = self._block(key, blocks)
                for _ in item.entering(box, self.box_count):
                    if copies:
                        self._pack(block, panels)
                    later = self._block(key + 1, blocks)
                    turns = self._ahead.turns(block) * (tiles if single else count)
                    self._ahead.aim_at_block(later, self._locate_panels(later)[:2], turns)
                for tile in k.loop(count):
                    self._multiply(block, panels, k.let((first + tile) * rows), partial, tile, box)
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
        source, depth = self._broadcast_rows(block, row, present), block.extent
        base, panel_stride, moves = self._locate_panels(block)
        self._ahead.aim_at_tile(block, k.let(row + rows))
        is_direct = partial is None and io.epilogue.is_short and self._stores_vectors()
        for at, count in k.runs(ceil_div(block.columns, width), vectors):
            start = k.let(base + at // vectors * panel_stride + at % vectors * width)
            sources = self.tile, source, Source(panels, start, spaced(count, width), moves), depth
            column = k.let(block.first_column + at * width)
            columns = k.let(minimum(count * width, block.columns - at * width))
            if is_direct and self.nest.nominal(self.nest.summed) < DIRECT_DEPTH:
                outputs = [
                    self._output(block, row + minimum(n, present - 1), column) for n in range(rows)
                ]
                rest = k.let(io.extent(roles.columns) % width)
                is_whole = is_const(rest, 0) or columns >= count * width
                sink = FromRegisters(outputs, is_whole, Lanes(width, rest))
                multiply(k, *sources, sink, self._ahead.lookaheads)
                continue
            memory = partial or k.scratch(rows * self.panel, self.nest.dtype)
            sums = Sums(memory, 0, range(rows), self.panel, width)
            if partial:
                corner, pitch = tile * rows * self.block_width + at * width, self.block_width
                sums = Sums(
                    memory, as_expr(corner), range(rows), as_expr(pitch), width, as_expr(box)
                )
            self._sum(source, sources[2], depth, sums)
            for _ in k.when(box + 1 >= self.box_count):
                # Rows that are one loop are evenly spaced, and are written together.
                outer, inner = (1, present) if len(roles.rows) == 1 else (present, 1)
                for r in k.loop(outer):
                    finished = Strided(memory, sums.start + r * sums.down, [sums.down, 1])
                    write(
                        k, self._output(block, row + r, column), finished, [inner, columns], width
                    )

    def _sum(self, rows: Source, panel: Source, depth: Sequence[Index], sums: Sums) -> None:
        """A step of decoding reads each weight once, so it asks for them as one stream."""
        k, count, tile = self.k, self.row_count, self.tile
        is_few = count <= len(rows.lines) if isinstance(count, int) else count <= 1
        for streams in k.branches(self.roles.prepacked and is_few):
            if not streams:
                tile_product(k, tile, rows, panel, depth, sums, self._ahead.lookaheads)
                continue
            line, used = panel.memory.line, count if isinstance(count, int) else 1
            lines, start = ceil_div(tile.unroll * self.panel, line), panel.start + _AHEAD * line
            ahead = Lookahead.paced(k, panel.memory, lines, start, line)
            few = rows._replace(lines=rows.lines[:used])
            tile_product(k, tile, few, panel, depth, sums._replace(rows=range(used)), [ahead])

    def _stores_vectors(self) -> bool:
        tensors = range(2, len(self.nest.terms))
        return all(self.nest.is_vector(tensor, self.roles.columns) for tensor in tensors)

    def _output(self, block: Block, row: Index, column: Index) -> Output:
        """From that row and column on."""
        io, roles = self.io, self.roles
        corner = [*block.batch, *self.k.unravel(self.k.let(row), io.extents(roles.rows)), column]
        place = io.locate([*roles.batch, *roles.rows, roles.columns], corner)
        return Output.of_nest(io, place, [roles.rows[-1], roles.columns])

    def _broadcast_rows(self, block: Block, row: Index, present: Index) -> Source:
        """Missing rows are safe to read."""
        k, io, roles, rows = self.k, self.io, self.roles, self.choice["rows"]
        tensor, source = roles.broadcast, io.inputs[roles.broadcast]
        corner, extents = block.corner(io, roles, tensor), io.extents(roles.rows)
        places = [k.unravel(k.let(row + minimum(n, present - 1)), extents) for n in range(rows)]
        offsets = [k.let(corner + io.offset(tensor, roles.rows, place)) for place in places]
        strides = [k.let(io.stride(tensor, loop)) for loop in roles.depth]
        in_place = self.nest.is_vector(tensor, roles.depth[-1]) and source.dtype == self.nest.dtype
        if in_place or self.choice["panels"] == 1:
            return Source(source, 0, [*map(as_expr, offsets)], strides)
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
        return Source(copy, 0, spaced(rows, 1), packed)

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
        loops = roles.column_loops
        for vector in k.loop(ceil_div(block.columns, width)):
            column = k.let(vector * width)

            def offset(lane: Index, first: Index = column) -> Index:
                own = k.let(block.first_column + minimum(first + lane, block.columns - 1))
                return io.offset(roles.packed, loops, k.unravel(own, io.extents(loops)))

            target = Strided(
                panels, column // self.panel * self.panel_stride + column % self.panel, rows
            )
            pack(k, Strided(source, corner, strides), offset, target, block.extent, width)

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
