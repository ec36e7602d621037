"""A warp's share of a tile, in registers, and the instructions that add products to it."""

import itertools
from collections.abc import Sequence
from typing import Protocol

from tvm_ext.schedules.dsl.builder import Memory, constant
from tvm_ext.schedules.dsl.index import Expr, Index
from tvm_ext.schedules.gpu import ptx
from tvm_ext.schedules.gpu.builder import WARP, GpuBuilder
from tvm_ext.schedules.gpu.cores.tile import SIDE, WORDS, Tile

_ROOMY_SUMS = 32  # of a lane

Depth = tuple[int, int]  # a tap, and the first of two groups
Fragments = list[list[Expr]]  # of the same lines, for each depth


class Side(Protocol):
    """A slice of one factor. Lines are counted from the warp's first, which is `corner`."""

    def fragment(self, corner: Index, tap: int, line: int, group: int) -> list[Expr]:
        """The four registers of each part, one part after another."""

    def values(self, corner: Index, tap: int, line: tuple[Index, int], word: Index) -> list[Expr]:
        """Those in one word, as float32. The line is the lane's first, and a distance from it."""


class WarpSums:
    """An instruction gives 16 by 8 sums, of which a lane has two neighbours in each of two rows."""

    def __init__(self, k: GpuBuilder, thread: Index, tile: Tile) -> None:
        self._k, self._tile, warp, lane = k, tile, k.let(thread // WARP), k.let(thread % WARP)
        across = tile.spans[1] // tile.shares[1]
        self._corner = [k.let(n * x) for n, x in zip((warp // across, warp % across), tile.shares)]
        self._own = lane // 4, lane % 4 * 2
        self._distances = (
            [*range(0, tile.shares[0], 8)],
            [n + m for n in range(0, tile.shares[1], 8) for m in (0, 1)],
        )
        self.rows, self.columns = (
            [corner + own + n for n in distances]
            for corner, own, distances in zip(self._corner, self._own, self._distances)
        )
        self.pairs = list(itertools.product(range(len(self.rows)), range(len(self.columns))))
        self._cells = _zeros(k, len(self.pairs))

    def clear(self) -> None:
        for n in self._k.unrolled(len(self.pairs)):
            self._cells[n] = constant(0, "float32")

    def __getitem__(self, pair: tuple[int, int]) -> Expr:
        """By the numbers of a row and a column among the lane's own."""
        return self._cells[self._place(*pair)]

    def __setitem__(self, pair: tuple[int, int], value: Expr) -> None:
        self._cells[self._place(*pair)] = value

    def _place(self, row: int, column: int) -> int:
        fragment = row // 2 * (len(self.columns) // 2) + column // 2
        return 4 * fragment + row % 2 * 2 + column % 2

    def add_product(self, sides: Sequence[Side], taps: int = 1) -> None:
        k = self._k
        is_certain = k.machine.oldest >= 80 or self._tile.format.instruction == "mma_f16"
        for has_instruction in k.branches(is_certain or ptx.value("is_ampere_or_later") > 0):
            (self._multiply if has_instruction else self._multiply_on_turing)(sides, taps)

    def _multiply(self, sides: Sequence[Side], taps: int) -> None:
        """The fragments of the narrower side are kept, while the other's pass by."""
        tile = self._tile
        depths = list(itertools.product(range(taps), range(0, tile.groups, 2)))
        kept = int(tile.shares[1] <= tile.shares[0])

        def fragments(side: int, line: int, chosen: Sequence[Depth]) -> Fragments:
            return [sides[side].fragment(self._corner[side], t, line, g) for t, g in chosen]

        # ptxas loads fragments as early as it can, and with split ones overshoots its registers.
        is_crowded = tile.format.parts > 1 and len(self.pairs) > _ROOMY_SUMS
        for chosen in (depths[n : n + tile.batch] for n in range(0, len(depths), tile.batch)):
            staying = {x: fragments(kept, x, chosen) for x in range(0, tile.shares[kept], SIDE)}
            for line in range(0, tile.shares[1 - kept], SIDE):
                for _ in self._k.apart() if is_crowded and line // SIDE % 2 == 0 else [None]:
                    passing, products = fragments(1 - kept, line, chosen), {}
                    for other, half in itertools.product(staying, (0, 1)):
                        row, column = (line, other) if kept else (other, line)
                        pair = (passing, staying[other]) if kept else (staying[other], passing)
                        place = self._place(row // 8, column // 4 + 2 * half)
                        products[place] = _terms(*pair, half)
                    self._add(products)

    def _add(self, products: dict[int, list[list[Expr]]]) -> None:
        """Each place of the sums gets its terms. The places take turns, so that none waits."""
        k, held_as, sums = self._k, self._tile.format, self._cells
        fresh = _zeros(k, 4 * len(products)) if held_as.parts > 1 else None
        for terms in zip(*products.values()):
            for n, (place, words) in enumerate(zip(products, terms)):
                target = fresh.address(4 * n) if fresh else sums.address(place)
                ptx.call(k, held_as.instruction, target, *words)
        for (n, place), m in itertools.product(enumerate(products), range(4)):
            if fresh:
                sums[place + m] = sums[place + m] + fresh[4 * n + m]

    def _multiply_on_turing(self, sides: Sequence[Side], taps: int) -> None:
        """Its tensor cores take only float16, so the same words go to multiply-adds."""
        k = self._k
        for tap in range(taps):
            for word in k.rolled(self._tile.groups * WORDS):
                rows, columns = (
                    [[k.let(x) for x in side.values(corner, tap, (own, n), word)] for n in lines]
                    for side, corner, own, lines in zip(
                        sides, self._corner, self._own, self._distances
                    )
                )
                for r, c in self.pairs:
                    self[r, c] = sum((a * b for a, b in zip(rows[r], columns[c])), self[r, c])


def _terms(left: Fragments, right: Fragments, half: int) -> list[list[Expr]]:
    """The six words of each instruction. The small terms of a split product come first."""
    parts = ((1, 0), (0, 1), (0, 0)) if len(left[0]) > 4 else ((0, 0),)
    return [
        [*rows[4 * a :][:4], *columns[4 * b + 2 * half :][:2]]
        for a, b in parts
        for rows, columns in zip(left, right)
    ]


def _zeros(k: GpuBuilder, count: int) -> Memory:
    sums = k.scratch(count, "float32")
    for n in k.unrolled(count):
        sums[n] = constant(0, "float32")
    return sums
