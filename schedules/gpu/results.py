"""Writes a block's tile of sums to where the product's results belong."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from tvm_ext.schedules.dsl.builder import Lanes, shuffle
from tvm_ext.schedules.dsl.index import Expr, Index, both
from tvm_ext.schedules.gpu import ptx
from tvm_ext.schedules.gpu.builder import WARP, GpuBuilder, within
from tvm_ext.schedules.gpu.factors import Sums

MOST_ROWS_TOGETHER = 8
_COLUMNS_OF_A_THREAD = 4  # which share the arithmetic of a row
_LINES_AT_ONCE = 2


@dataclass(frozen=True)
class Order:
    """How the results lie in memory. One of the two numbers is 1."""

    rows: int = 1  # the results of one column and so many rows are neighbours
    columns: int = 1  # so many columns are an aligned 16 bytes


class Target(Protocol):
    def locate(self, index: Index, is_row: bool) -> Sequence[Index]:
        """Whatever `write` needs to know of a row or a column."""

    def write(self, row: Sequence[Index], column: Sequence[Index], values: Sequence[Expr]) -> None:
        """One value, or as many from `column` on as the `Order` has columns."""


@dataclass(frozen=True)
class Writer:
    k: GpuBuilder
    target: Target
    corner: Sequence[Index]
    totals: Sequence[Index]
    spans: Sequence[int]

    def _located(self, side: int, own: Index) -> tuple[Expr, Sequence[Index]]:
        index = self.k.index(self.k.let(self.corner[side] + own))
        exists = within(index, self.totals[side], self.spans[side])
        return exists, self.target.locate(index, side == 0)

    def as_held(self, sums: Sums) -> None:
        """Each thread writes its own sums."""
        k, (rows, columns, values) = self.k, sums
        places = [self._located(1, column) for column in columns]
        for r, (has_row, row) in enumerate(self._located(0, x) for x in rows):
            for _ in k.when(has_row):
                for c, (exists, column) in enumerate(places):
                    for _ in k.when(exists):
                        self.target.write(row, column, [values[r, c]])

    def in_order(self, thread: Index, sums: Sums, order: Order) -> None:
        """Through shared memory, so that a warp writes neighbours and the epilogue is in a loop.

        A thread's sums must come in pairs of neighbouring columns.
        """
        k, (rows, columns, values), (height, width) = self.k, sums, self.spans
        k.release_shared()
        cells = k.shared(height * width, "float32")
        for r, row in enumerate(rows):
            for c in range(0, len(columns), 2):
                place = cells.address(self._cell(row, columns[c], order))
                ptx.call(k, "store_pair", place, values[r, c], values[r, c + 1])
        k.barrier()
        # A line is the rows that lie together, and its items are the accesses that write them.
        items, lines = width * order.rows // order.columns, height // order.rows
        fewest = max(WARP, items // _COLUMNS_OF_A_THREAD, k.threads // lines)
        sharing = min(items, k.threads, fewest)
        own = [
            (thread % sharing + n) // order.rows * order.columns for n in range(0, items, sharing)
        ]
        places = [(k.let(column), *self._located(1, column)) for column in own]
        side_by_side = k.threads // sharing
        turns = max(1, lines // side_by_side)
        at_once = min(turns, _LINES_AT_ONCE)
        for turn in k.rolled(turns // at_once):
            for n in k.unrolled(at_once):
                line = (turn * at_once + n) * side_by_side + thread // sharing
                own_row = k.let(line * order.rows + thread % order.rows)
                has_row, row = self._located(0, own_row)
                has_row = both(has_row, side_by_side <= lines or line < lines)
                for own_column, exists, column in places:
                    for _ in k.when(both(has_row, exists)):
                        found, count = [], min(order.columns, 4)
                        for first in range(0, order.columns, count):
                            cell = self._cell(own_row, own_column + first, order, count)
                            vector = k.let(cells.load(cell, Lanes(count)))
                            found += [shuffle([vector], [m]) for m in range(count) if count > 1]
                        self.target.write(row, column, found or [vector])

    def _cell(self, row: Index, column: Index, order: Order, aligned: int = 1) -> Index:
        """Each row orders its columns another way, so that no access meets a bank conflict."""
        start = row * self.spans[1]
        # A thread with eight columns reads 32 bytes, in two halves.
        half = (start + column) // 32 if order.columns > 4 else row // 4
        turn = row % 2 * 16 + row // 2 % 2 * 8 + half % 2 * 4
        return self.k.let((start + (turn ^ column)) // aligned) * aligned
