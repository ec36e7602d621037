"""The pipeline of a tile on tensor cores: later slices arrive while one is multiplied.

A step takes one barrier. It both publishes the step's slice, and frees the buffer of the last.
"""

import itertools
from collections.abc import Sequence

from tvm_ext.schedules.dsl.builder import Memory, constant
from tvm_ext.schedules.dsl.index import Expr, Index
from tvm_ext.schedules.dsl.kernel import Choice
from tvm_ext.schedules.gpu import ptx
from tvm_ext.schedules.gpu.builder import WARP, GpuBuilder
from tvm_ext.schedules.gpu.cores.copies import Copy, HeldCopy, copy
from tvm_ext.schedules.gpu.cores.tile import SIDE, WORDS, Tile
from tvm_ext.schedules.gpu.factors import Factor, Packed, Sums

# Tensor cores round toward zero, which would add up along a sum, and plain additions do not. So a
# split product is summed apart for this many instructions' depth, and then added.
_FRESH_DEPTH = 2

Depth = tuple[int, int]  # a tap, and the first of two groups


class Multiplier:
    def __init__(self, k: GpuBuilder, thread: Index, choice: Choice) -> None:
        self._k, self._thread, self._tile = k, thread, (tile := Tile.of(choice))
        warp, self._lane = k.let(thread // WARP), k.let(thread % WARP)
        across = tile.spans[1] // tile.shares[1]
        self._corner = [k.let(n * x) for n, x in zip((warp // across, warp % across), tile.shares)]
        # An instruction gives 16 by 8 sums, of which a lane has two neighbours in each of two rows.
        top, left = self._corner[0] + self._lane // 4, self._corner[1] + self._lane % 4 * 2
        self._rows = [top + n for n in range(0, tile.shares[0], 8)]
        self._columns = [left + n + m for n in range(0, tile.shares[1], 8) for m in (0, 1)]

    def __call__(
        self,
        factors: Sequence[Factor | Packed],
        corner: Sequence[Index],
        first: Index,
        count: Index,
    ) -> Sums:
        k, tile = self._k, self._tile
        copies = [copy(k, self._thread, tile, n, factors[n], corner[n]) for n in range(2)]
        held = [x for x in copies if isinstance(x, HeldCopy)]
        queued = [x for x in copies if x not in held]

        def fetch(chosen: Sequence[Copy], step: Index, buffer: Index = 0) -> None:
            for _ in k.when(bool(chosen) and step < count):
                for each in chosen:
                    each.fetch(k.let(first + step), buffer)
            if chosen and chosen is queued:
                ptx.call(k, "commit_copies")

        pairs = list(itertools.product(range(len(self._rows)), range(len(self._columns))))
        sums, ahead = _zeros(k, len(pairs)), tile.stages - 1
        fetch(held, 0)
        for step in k.unrolled(ahead):
            fetch(queued, step, step)
        stage, freed = k.variable(0), k.variable(ahead)
        for step in k.rolled(count):
            buffers = [k.let(step % 2 if x in held else stage.value) for x in copies]
            for each in held:
                each.publish(buffers[copies.index(each)])
            if queued:
                ptx.wait_for_copies(k, ahead - 1)
            k.barrier()
            fetch(held, step + 1)
            fetch(queued, step + ahead, k.let(freed.value))
            is_certain = k.machine.oldest >= 80 or tile.format.instruction == "mma_f16"
            for has_instruction in k.branches(is_certain or ptx.value("is_ampere_or_later") > 0):
                (self._multiply if has_instruction else self._multiply_on_turing)(
                    copies, buffers, sums
                )
            freed.set(stage.value)
            stage.set(k.choose(stage.value < ahead, stage.value + 1, 0))
        k.barrier()
        return self._rows, self._columns, {pair: sums[self._place(*pair)] for pair in pairs}

    def _place(self, row: int, column: int) -> int:
        fragment = row // 2 * (len(self._columns) // 2) + column // 2
        return 4 * fragment + row % 2 * 2 + column % 2

    def _multiply(self, copies: Sequence[Copy], buffers: Sequence[Index], sums: Memory) -> None:
        """The fragments of the narrower side are kept, while the other's pass by."""
        tile, taps = self._tile, range(len(copies[0].route.taps))
        depths = list(itertools.product(taps, range(0, tile.groups, 2)))
        size = _FRESH_DEPTH if tile.format.parts > 1 else 1
        kept = int(tile.shares[1] <= tile.shares[0])

        def fragments(side: int, line: int, chosen: Sequence[Depth]) -> list[list[Expr]]:
            start, source = self._corner[side] + line, copies[side]
            return [source.fragment(self._lane, buffers[side], t, start, g) for t, g in chosen]

        for chosen in (depths[n : n + size] for n in range(0, len(depths), size)):
            staying = {x: fragments(kept, x, chosen) for x in range(0, tile.shares[kept], SIDE)}
            for line in range(0, tile.shares[1 - kept], SIDE):
                passing, products = fragments(1 - kept, line, chosen), {}
                for other, half in itertools.product(staying, (0, 1)):
                    row, column = (line, other) if kept else (other, line)
                    left, right = (passing, staying[other])[:: 1 if kept else -1]
                    place = self._place(row // 8, column // 4 + 2 * half)
                    products[place] = _terms(left, right, half)
                self._add(sums, products)

    def _add(self, sums: Memory, products: dict[int, list[list[Expr]]]) -> None:
        """Each place of the sums gets its terms. The places take turns, so that none waits."""
        k, held_as = self._k, self._tile.format
        fresh = _zeros(k, 4 * len(products)) if held_as.parts > 1 else None
        for terms in zip(*products.values()):
            for n, (place, words) in enumerate(zip(products, terms)):
                target = fresh.address(4 * n) if fresh else sums.address(place)
                ptx.call(k, held_as.instruction, target, *words)
        for (n, place), m in itertools.product(enumerate(products), range(4)):
            if fresh:
                sums[place + m] = sums[place + m] + fresh[4 * n + m]

    def _multiply_on_turing(
        self, copies: Sequence[Copy], buffers: Sequence[Index], sums: Memory
    ) -> None:
        """Its tensor cores take only float16, so the same words go to multiply-adds."""
        k = self._k
        for tap in range(len(copies[0].route.taps)):
            for word in k.rolled(self._tile.groups * WORDS):
                factors = [
                    [[k.let(x) for x in source.values(buffer, tap, line, word)] for line in lines]
                    for source, buffer, lines in zip(copies, buffers, (self._rows, self._columns))
                ]
                for (r, row), (c, column) in itertools.product(*map(enumerate, factors)):
                    place = self._place(r, c)
                    sums[place] = sum((a * b for a, b in zip(row, column)), sums[place])


def _terms(left: Sequence[list[Expr]], right: Sequence[list[Expr]], half: int) -> list[list[Expr]]:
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
