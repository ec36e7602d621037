"""A contraction of two operands as a packed, batched matrix product.

One operand is cut into panels a few vectors wide, packed at compile time if it is constant and
otherwise by each thread, a block that fits L2 at a time, unless too few rows would use them. The
other is broadcast element by element from where it lies. Any order of axes is absorbed by the
packing and by the store.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from tvm import te, tirx

from tvm_ext.machine import Machine, item_bytes
from tvm_ext.problems import Contraction, TensorSpec
from tvm_ext.schedules.builder import Builder, Lanes, Memory, splat
from tvm_ext.schedules.cpu.lookahead import Lookahead, Region
from tvm_ext.schedules.cpu.registers import (
    THREADING_CYCLES,
    busiest_share,
    interleave,
    run_cycles,
    step_cycles,
    tile_shapes,
)
from tvm_ext.schedules.einsum_nest import Loop, Nest, Operands
from tvm_ext.schedules.index import (
    Expr,
    Index,
    as_expr,
    balanced,
    both,
    ceil_div,
    dot,
    is_const,
    maximum,
    minimum,
    product,
    row_major_strides,
)
from tvm_ext.schedules.kernel import Choice, Kernel, Packing
from tvm_ext.schedules.register_tile import RegisterTile

# Panels are aligned but arrive from L2.
_VECTOR_COST = 2.5
# Each row holds an address in a general register.
_MAX_ROWS = 8
_FEW_ROWS = 48
# So few register tiles do not repay packing, if a row of the operand has at most so many elements.
_FEW_TILES, _DENSE_ROW = 4, 512
# When the depth takes several blocks, this many register tiles share each packing of a block.
_TILES_PER_PACKING = 48
# Steps of the sum in one turn of its loop, which has one round of prefetches.
_UNROLL = 4

Span = tuple[Index, Index]  # the first turn of a loop, and how many


class Roles:
    """The loops of the product when input `packed` supplies the columns."""

    def __init__(self, nest: Nest, packed: int) -> None:
        self.packed, self.broadcast = packed, 1 - packed
        a, b = nest.inputs[self.broadcast], nest.inputs[packed]
        result_terms = nest.terms[2:]
        runs = nest.loops((x for x in nest.result if x not in a), result_terms)
        self.columns = runs[-1] if runs else ""
        self.column_loops = nest.loops(self.columns) or [""]
        self.rows = nest.loops(x for x in nest.result if x not in b) or [""]
        self.batch = nest.loops(x for x in nest.result if x in b and x not in self.columns)
        self.depth = nest.loops(sorted(nest.summed, key=a.rfind)) or [""]
        self.prepacked = nest.problem.constant[packed] and nest.is_static(nest.summed)
        # The depth loop to transpose away, if the packed operand is contiguous along one.
        self.transposed = next(
            (n for n, loop in enumerate(self.depth) if nest.is_contiguous(packed, loop)), None
        )

    def fits_in_place(self, nest: Nest, width: int) -> bool:
        """Whether the operand that supplies the columns already lies in whole vectors."""
        return (
            not self.prepacked
            and len(self.column_loops) == 1
            and nest.is_contiguous(self.packed, self.columns)
            and nest.is_static(self.columns)
            and nest.nominal(self.columns) % width == 0
        )


def estimates(problem: Contraction, machine: Machine) -> list[tuple[float, Choice]]:
    """Every choice with its estimated cycles, the quickest first."""
    nest = Nest(problem)
    width = machine.lanes(nest.dtype)
    found: list[tuple[float, Choice]] = []
    for packed in (1, 0):
        roles = Roles(nest, packed)
        batch, m, n, depth = (
            max(1, nest.nominal("".join(loops)))
            for loops in (roles.batch, roles.rows, roles.columns, roles.depth)
        )
        if roles.prepacked:
            pack_cycles = 0.0
        elif nest.is_contiguous(packed, roles.column_loops[-1]):
            pack_cycles = 3.0
        else:
            pack_cycles = width if roles.transposed is None else 6.0
        store_cycles = 1.5 if nest.is_contiguous(-1, roles.columns) else 1.5 * width
        for rows, vectors in tile_shapes(machine, _MAX_ROWS, max_vectors=8):

            def run(vectors: int, rows: int = rows, depth: int = depth) -> float:
                return 15 + depth * step_cycles(rows, vectors, _VECTOR_COST)

            panel = vectors * width
            budget = machine.l2_bytes // item_bytes(nest.dtype)
            # A panel that few rows use is read while it is still in L1.
            deepest = 128 if m <= _FEW_ROWS and not roles.prepacked else 2048
            block_depth = balanced(depth, min(deepest, budget // 2 // panel))
            count = ceil_div(n, width)
            line = run_cycles(count, vectors, run, nest.is_static(roles.columns))
            tiles = ceil_div(m, rows)
            for fraction in (0.4, 0.6, 0.2, 0.1):
                panels = balanced(
                    ceil_div(n, panel), int(budget * fraction) // (block_depth * panel)
                )
                blocks = ceil_div(n, panels * panel)
                grouped = tiles if block_depth == depth else ceil_div(tiles, _TILES_PER_PACKING)
                share = busiest_share(batch * blocks * grouped, machine.cores)
                if batch < machine.cores and blocks > 1:
                    share *= blocks * panels * vectors / count  # the narrow block is on one core
                # Each block of columns reads the broadcast operand again.
                rereading = blocks * tiles * (30 + rows * depth * 0.15)
                crowding = 1.02 if panels * panel * block_depth > budget * 0.45 else 1.0
                compute = tiles * line * crowding + rereading + m * count * store_cycles
                packing = pack_cycles * depth * count * batch
                cycles = batch * compute * share + packing * busiest_share(
                    batch * blocks, machine.cores
                )
                choice = {
                    "packed": packed,
                    "rows": rows,
                    "vectors": vectors,
                    "panels": panels,
                    "depth": block_depth,
                }
                if (cycles, choice) in found[-8:]:
                    continue
                found.append((cycles, choice))
                if roles.fits_in_place(nest, width) and tiles <= _FEW_TILES:
                    # Rows that lie far apart crowd a few sets of the cache.
                    is_dense = n <= _DENSE_ROW
                    found.append((cycles * (0.95 if is_dense else 1.3), choice | {"in_place": 1}))
    return sorted(found, key=lambda entry: entry[0])


def build(problem: Contraction, machine: Machine, choice: Choice) -> Kernel:
    return _Product(Nest(problem), machine, choice).build()


@dataclasses.dataclass(frozen=True)
class _Block:
    """A range of columns and a box of the depth loops, within one batch element."""

    batch: Sequence[Index]
    first_column: Index
    columns: Index
    start: Sequence[Index]
    extent: Sequence[Index]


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
            specs[roles.packed] = TensorSpec(self._packed_shape(), nest.dtype)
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
        group = 1 if single else k.let(balanced(tiles, _TILES_PER_PACKING))
        columns, batch_extents = io.extent(roles.columns), io.extents(roles.batch)
        blocks = k.let(ceil_div(columns, self.block_width))
        cycles = product(batch_extents) * tiles * rows * columns * (product(self.depths) + 4)
        threaded = not isinstance(cycles, int) or cycles / (2 * self.width) > THREADING_CYCLES
        for worker in k.workers(threaded):
            panels = io.inputs[roles.packed]
            if not (roles.prepacked or self.in_place):
                panels = k.scratch(self.choice["panels"] * self.panel_stride, self.nest.dtype)
            held = k.variable(-1)
            most = min(group, _TILES_PER_PACKING) if isinstance(group, int) else _TILES_PER_PACKING
            partial = None if single else k.scratch(most * rows * self.block_width, self.nest.dtype)
            grid = [k.let(product(batch_extents) * blocks), ceil_div(tiles, group)]
            self._ahead = self._lookaheads(self.machine)
            for outer, tile_group in k.share(worker, grid):
                for box in k.loop(self.box_count):
                    key = k.let(outer * self.box_count + box)
                    block = self._block(key, blocks)
                    count = k.piece(tiles, group, tile_group * group)
                    for _ in k.when(held.value != as_expr(key)):
                        if not (roles.prepacked or self.in_place):
                            self._pack(block, panels)
                        held.set(key)
                        turns = self._turns(block) * (tiles if single else count)
                        self._fetch_block(self._block(key + 1, blocks), turns)
                    for tile in k.loop(count):
                        row = k.let((tile_group * group + tile) * rows)
                        self._multiply(block, panels, row, partial, tile, box)
        packings = {roles.packed: Packing(self._prepack)} if roles.prepacked else {}
        return Kernel(k.finish(), packings)

    def _block(self, key: Index, blocks: Index) -> _Block:
        """Blocks are numbered by batch element, then by columns, then by depth."""
        k, io = self.k, self.io
        *batch, number, box = k.unravel(
            key, [*io.extents(self.roles.batch), blocks, self.box_count]
        )
        first = k.let(number * self.block_width)
        start = [k.let(n * b) for n, b in zip(k.unravel(box, self.boxes), self.box)]
        extent = [k.piece(*sizes) for sizes in zip(self.depths, self.box, start)]
        count = k.piece(io.extent(self.roles.columns), self.block_width, first)
        return _Block(batch, first, count, start, extent)

    def _turns(self, block: _Block) -> Index:
        """How many rounds of prefetches one register tile's rows make against the block."""
        *outer, inner = block.extent
        return product([ceil_div(block.columns, self.panel), *outer, inner // self.unroll])

    def _lookaheads(self, machine: Machine) -> dict[str, Lookahead]:
        """For each part of an operand that will come from beyond L2, and has room to wait there."""
        nest, roles, tile = self.nest, self.roles, self.choice["rows"]
        room = machine.l2_bytes // item_bytes(nest.dtype)
        a, b = roles.broadcast, roles.packed
        depth = min(self.choice["depth"], nest.nominal(nest.summed))
        rows = nest.nominal("".join(roles.rows))
        columns = min(nest.nominal(roles.columns), self.block_width)
        by_block, is_flat = depth * columns * 5 <= room, len(roles.depth) == 1
        across = len(roles.rows) == 1 and nest.is_contiguous(a, roles.rows[0])
        # Each part's operand, whether to fetch it, and its elements for each step of the sum.
        tiles, panels = ceil_div(rows, tile), ceil_div(columns, self.panel)
        wanted = {
            "tile": (a, is_flat and nest.is_contiguous(a, roles.depth[0]), tile / panels),
            "rows": (
                a,
                is_flat and by_block and across and depth * rows * 5 <= room,
                tile / panels,
            ),
            "columns": (
                b,
                not roles.prepacked and is_flat and by_block and len(roles.column_loops) == 1,
                self.panel / tiles,
            ),
            "panels": (b, roles.prepacked and tiles > 1, self.panel / tiles),
        }
        found = {}
        for part, (tensor, pays, elements) in wanted.items():
            if pays and (part == "panels" or nest.nominal(nest.inputs[tensor]) > room):
                memory = self.io.inputs[tensor]
                found[part] = Lookahead(
                    self.k, memory, math.ceil(elements * self.unroll / memory.line)
                )
        return found

    def _fetch(
        self, part: str, block: _Block, loops: Sequence[Loop], span: Span, turns: Index
    ) -> None:
        """Aims at an operand's elements over a span of `loops` and the block's depth."""
        if part not in self._ahead:
            return
        io, (first, count), (depth,) = self.io, span, self.roles.depth
        tensor = self.roles.packed if part == "columns" else self.roles.broadcast
        place = self.k.unravel(first, io.extents(loops))
        start = self._corner(tensor, block) + io.offset(tensor, loops, place)
        if self.nest.is_contiguous(tensor, depth):
            region = Region(start, count, io.stride(tensor, loops[-1]), block.extent[0])
        else:
            runs = block.extent[0] if self.nest.is_contiguous(tensor, loops[-1]) else 0
            region = Region(start, runs, io.stride(tensor, depth), count)
        self._ahead[part].aim(region, turns)

    def _fetch_block(self, block: _Block, turns: Index) -> None:
        roles = self.roles
        if "panels" in self._ahead:
            start, stride, _ = self._locate_panels(block)
            count, length = ceil_div(block.columns, self.panel), product(block.extent) * self.panel
            self._ahead["panels"].aim(Region(start, count, stride, length), turns)
        self._fetch("rows", block, roles.rows, (0, self.row_count), turns)
        self._fetch(
            "columns", block, roles.column_loops, (block.first_column, block.columns), turns
        )

    def _steps(self, block: _Block) -> Iterator[list[Index]]:
        """The positions in the block's depth, with a round of prefetches in each whole turn."""
        k, (*outer, inner) = self.k, block.extent
        for position in k.grid(outer):
            for first, count in k.runs(inner, self.unroll):
                for lookahead in self._ahead.values() if count == self.unroll else ():
                    lookahead.advance()
                for step in range(count):
                    yield [*position, first + step]

    def _multiply(
        self,
        block: _Block,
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
        self._fetch("tile", block, roles.rows, (k.let(row + rows), rows), self._turns(block))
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
            direct = partial is None and io.epilogue.is_short and self._stores_vectors()
            whole = direct and both(present >= rows, columns >= count * width)
            for is_whole in k.branches(whole):
                if is_whole:
                    for r, n, value in registers:
                        io.write(places[r], roles.columns, column + n * width, value, Lanes(width))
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
                        for n, lanes in k.vectors(columns, width):
                            value = sums.load(corner + r * pitch + n, Lanes(width))
                            io.write(place, roles.columns, column + n, value, lanes)

    def _stores_vectors(self) -> bool:
        tensors = range(2, len(self.nest.terms))
        return all(self.nest.is_vector(tensor, self.roles.columns) for tensor in tensors)

    def _place(self, block: _Block, row: Index) -> list[Index]:
        roles = self.roles
        coordinates = self.k.unravel(self.k.let(row), self.io.extents(roles.rows))
        return self.io.locate([*roles.batch, *roles.rows], [*block.batch, *coordinates])

    def _corner(self, tensor: int, block: _Block) -> Index:
        loops = [*self.roles.batch, *self.roles.depth]
        return self.k.let(self.io.offset(tensor, loops, [*block.batch, *block.start]))

    def _broadcast_rows(
        self, block: _Block, row: Index, present: Index
    ) -> tuple[Memory, list[Index], list[Index]]:
        """Where the tile's rows lie, and their strides in depth. Missing rows repeat the last."""
        k, io, roles, rows = self.k, self.io, self.roles, self.choice["rows"]
        tensor, source = roles.broadcast, io.inputs[roles.broadcast]
        corner, extents = self._corner(tensor, block), io.extents(roles.rows)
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

    def _locate_panels(self, block: _Block) -> tuple[Index, Index, list[Index]]:
        """The block's first panel, the distance to the next, and each depth loop's stride."""
        k, roles = self.k, self.roles
        if self.in_place:
            strides = [k.let(self.io.stride(roles.packed, loop)) for loop in roles.depth]
            return self._corner(roles.packed, block) + block.first_column, self.panel, strides
        if not roles.prepacked:
            return 0, self.panel_stride, row_major_strides([*self.box, self.panel])[:-1]
        _, count, depth, panel = self._packed_shape()
        strides = row_major_strides([*self.depths, panel])[:-1]
        matrix = dot(block.batch, row_major_strides(self.io.extents(roles.batch)))
        first = (matrix * count + block.first_column // panel) * depth * panel
        return k.let(first + dot(block.start, strides)), depth * panel, strides

    def _pack(self, block: _Block, panels: Memory) -> None:
        k, io, roles, width = self.k, self.io, self.roles, self.width
        source, corner = io.inputs[roles.packed], self._corner(roles.packed, block)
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

    def _column_offsets(self, block: _Block, corner: Index) -> Iterator[tuple[Index, Memory]]:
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
            return tirx.if_then_else(exists, value.astype(nest.dtype), tirx.const(0, nest.dtype))

        return te.compute(self._packed_shape(), element, name="packed")
