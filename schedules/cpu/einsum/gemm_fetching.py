"""Brings the parts of a matrix product's operands and result into L2 before their turn."""

import math
from collections.abc import Sequence

from tvm_ext.hardware.machine import Machine, item_bytes
from tvm_ext.schedules.common.einsum_nest import Loop, Operands
from tvm_ext.schedules.cpu.einsum.gemm_plan import WAITING_ROOM, Block, Roles
from tvm_ext.schedules.cpu.lookahead import Lookahead, Region
from tvm_ext.schedules.dsl.builder import Memory
from tvm_ext.schedules.dsl.index import Index, ceil_div, product
from tvm_ext.schedules.dsl.kernel import Choice

# A shallower sum than this allows is bound by its stores, and gains nothing from more prefetches.
_MAX_OUTPUT_LINES = 8

Span = tuple[Index, Index]  # the first turn of a loop, and how many


class Fetcher:
    """Has a lookahead for each part that will come from beyond L2, and has room to wait there."""

    def __init__(
        self, io: Operands, roles: Roles, machine: Machine, choice: Choice, unroll: int
    ) -> None:
        self._io, self._roles, self._unroll, nest = io, roles, unroll, io.nest
        self._tile, self._panel = choice["rows"], choice["vectors"] * machine.lanes(nest.dtype)
        self._ahead: dict[str, Lookahead] = {}
        room = machine.l2_bytes // item_bytes(nest.dtype)
        a, b, (first, *deeper) = roles.broadcast, roles.packed, roles.depth
        depth = max(1, min(choice["depth"], nest.nominal(nest.summed)))
        rows = nest.nominal("".join(roles.rows))
        columns = min(nest.nominal(roles.columns), choice["panels"] * self._panel)
        # The elements of each operand that one step of a register tile uses up.
        of_a = self._tile / ceil_div(columns, self._panel)
        of_b = self._panel / ceil_div(rows, self._tile)
        by_block = depth * columns <= room * WAITING_ROOM
        if not deeper and nest.nominal(nest.inputs[a]) > room:
            across = len(roles.rows) == 1 and nest.is_contiguous(a, roles.rows[0])
            if nest.is_contiguous(a, first):
                self._add("tile", io.inputs[a], of_a)
            elif across and by_block and depth * rows <= room * WAITING_ROOM:
                self._add("rows", io.inputs[a], of_a)
        is_matrix = roles.is_matrix and not roles.prepacked
        if roles.prepacked and rows > self._tile:
            self._add("panels", io.inputs[b], of_b)
        elif is_matrix and by_block and nest.nominal(nest.inputs[b]) > room:
            self._add("columns", io.inputs[b], of_b)
        written = self._tile * self._panel / depth
        is_large = nest.nominal(nest.result) > room and nest.is_contiguous(-1, roles.columns)
        if is_large and written * unroll <= _MAX_OUTPUT_LINES * io.output.line:
            self._add("output", io.output, written)

    def _add(self, part: str, memory: Memory, elements_a_step: float) -> None:
        lines = math.ceil(elements_a_step * self._unroll / memory.line)
        self._ahead[part] = Lookahead(memory, self._io.k.scratch(5, "int64"), lines, False)

    def turns(self, block: Block) -> Index:
        """How often one register tile's rows take a turn against the block."""
        *outer, inner = block.extent
        return product([ceil_div(block.columns, self._panel), *outer, inner // self._unroll])

    @property
    def lookaheads(self) -> list[Lookahead]:
        return list(self._ahead.values())

    def _aim_at(self, part: str, region: Region, turns: Index) -> None:
        self._ahead[part] = self._ahead[part].aimed(region, turns)

    def aim_at_block(self, block: Block, panels: Sequence[Index], turns: Index) -> None:
        """`panels` has the offset of its first constant panel, and the distance to the next."""
        roles, (start, stride) = self._roles, panels
        if "panels" in self._ahead:
            count = ceil_div(block.columns, self._panel)
            length = product(block.extent) * self._panel
            self._aim_at("panels", Region(start, count, stride, length), turns)
        self._aim("rows", block, roles.rows, (0, product(self._io.extents(roles.rows))), turns)
        self._aim("columns", block, roles.column_loops, (block.first_column, block.columns), turns)

    def aim_at_tile(self, block: Block, row: Index) -> None:
        """The rows from `row` on, and their results."""
        io, roles, turns = self._io, self._roles, self.turns(block)
        self._aim("tile", block, roles.rows, (row, self._tile), turns)
        if "output" in self._ahead:
            place = io.offset(-1, roles.rows, io.k.unravel(row, io.extents(roles.rows)))
            start = block.corner(io, roles, -1) + place + block.first_column
            region = Region(start, self._tile, io.stride(-1, roles.rows[-1]), block.columns)
            self._aim_at("output", region, turns)

    def _aim(
        self, part: str, block: Block, loops: Sequence[Loop], span: Span, turns: Index
    ) -> None:
        """An operand's elements over a span of `loops` and the block's depth."""
        if part not in self._ahead:
            return
        io, roles, (first, count), (depth,) = self._io, self._roles, span, self._roles.depth
        tensor = roles.packed if part == "columns" else roles.broadcast
        place = io.k.unravel(first, io.extents(loops))
        start = block.corner(io, roles, tensor) + io.offset(tensor, loops, place)
        if io.nest.is_contiguous(tensor, depth):
            region = Region(start, count, io.stride(tensor, loops[-1]), block.extent[0])
        else:
            runs = block.extent[0] if io.nest.is_contiguous(tensor, loops[-1]) else 0
            region = Region(start, runs, io.stride(tensor, depth), count)
        self._aim_at(part, region, turns)
