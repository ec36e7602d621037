"""A block's tile of a matrix product, on NVIDIA's tensor cores, with sums in float32.

Shared memory holds a factor's slice as [part][group][row], where a group is 16 bytes along the sum.
Eight rows are then 128 contiguous bytes, so `ldmatrix` meets no bank conflict. There are two such
buffers: the next slices are on their way, in registers or as asynchronous copies, while the current
ones are multiplied, and a step takes one barrier.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm_ext.schedules.dsl.builder import Lanes, Memory, constant, joined
from tvm_ext.schedules.dsl.index import Expr, Index, both, ceil_div
from tvm_ext.schedules.dsl.kernel import Choice
from tvm_ext.schedules.gpu import ptx
from tvm_ext.schedules.gpu.builder import WARP, GpuBuilder, within
from tvm_ext.schedules.gpu.factors import Factor, Sums
from tvm_ext.schedules.gpu.formats import FORMATS, Format

THREADS = 256
_WARPS = THREADS // WARP
_SIDE = 16  # of what one `ldmatrix` loads, and the unit of a choice's rows and columns
_WORDS = 4  # in a group


@dataclass(frozen=True)
class Tile:
    format: Format
    spans: tuple[int, int]
    groups: int  # in a slice

    @classmethod
    def of(cls, choice: Choice) -> "Tile":
        held = FORMATS[choice["tensor_cores"]]
        spans = (_SIDE * choice["rows"], _SIDE * choice["columns"])
        return cls(held, spans, choice["slice"] // held.group)

    @property
    def warps(self) -> tuple[int, int]:
        """Down and across, so that each warp's share is as square as can be."""
        splits = [(down, _WARPS // down) for down in (1, 2, 4, 8)]
        fitting = (x for x in splits if all(a % (b * _SIDE) == 0 for a, b in zip(self.spans, x)))
        return min(fitting, key=lambda x: self.spans[0] // x[0] + self.spans[1] // x[1])

    def pitch(self, side: int) -> int:
        """The padding spreads the groups of one row over the banks."""
        return self.spans[side] + ceil_div(8, self.groups)

    def words(self, side: int) -> int:
        """In one of a factor's two buffers."""
        return self.format.parts * self.groups * self.pitch(side) * _WORDS

    @property
    def shared_bytes(self) -> int:
        return 2 * 4 * (self.words(0) + self.words(1))


class _Stage:
    """One factor's slices on their way into shared memory. An item is a group of one row."""

    def __init__(
        self, k: GpuBuilder, thread: Index, tile: Tile, side: int, factor: Factor, first: Index
    ) -> None:
        self._k, self._thread, self._tile, self._side = k, thread, tile, side
        self._factor, self._span = factor, (span := tile.spans[side])
        self.memory, self._number = k.shared(2 * tile.words(side), "uint32"), k.let(first // span)
        self._items = []
        for start in () if factor.packed else range(0, span * tile.groups, THREADS):
            item = thread + start
            row, group = item % span, item // span
            if factor.along_depth:
                row, group = item // tile.groups, item % tile.groups
            is_mine, index = within(item, span * tile.groups, THREADS), k.let(first + row)
            reader: Callable = (factor.run or factor.line)(
                index, both(is_mine, within(index, factor.total, span))
            )
            held = [k.variable(constant(0, "float32")) for _ in range(tile.format.group)]
            self._items.append((is_mine, row, group, reader, held))

    def cell(self, buffer: Index, part: Index, group: Index, row: Index) -> Index:
        tile = self._tile
        line = (buffer * tile.format.parts + part) * tile.groups + group
        return self._k.let(line * tile.pitch(self._side) + row) * _WORDS

    def fetch(self, step: Index, buffer: Index) -> None:
        k, tile = self._k, self._tile
        if self._factor.packed:
            source, start = self._factor.packed(self._number, step)
            count = tile.format.parts * tile.groups * self._span
            for item in (self._thread + n for n in range(0, count, THREADS)):
                for _ in k.when(within(item, count, THREADS)):
                    cell = self.cell(buffer, 0, item // self._span, item % self._span)
                    addresses = self.memory.address(cell), source.address(start + item * _WORDS)
                    ptx.call(k, "copy_async", *addresses)
        for is_mine, _, group, reader, held in self._items:
            for _ in k.when(is_mine):
                at, count = group * len(held), len(held)
                values = (
                    reader(step, at, count)
                    if self._factor.run
                    else [reader(step, at + n) for n in range(count)]
                )
                for variable, value in zip(held, values):
                    variable.set(value)

    def publish(self, buffer: Index) -> None:
        k, held_as = self._k, self._tile.format
        for is_mine, row, group, _, held in self._items:
            for _ in k.when(is_mine):
                values, each = [k.let(x.value) for x in held], held_as.each
                for part in range(held_as.parts):
                    words = [
                        k.let(held_as.word(values[n * each :][:each], part)) for n in range(_WORDS)
                    ]
                    self.memory.store(
                        self.cell(buffer, part, group, row), joined(words), Lanes(_WORDS)
                    )
        if self._factor.packed:
            ptx.call(k, "wait_for_copies")


class Multiplier:
    def __init__(self, k: GpuBuilder, thread: Index, choice: Choice) -> None:
        self._k, self._thread, self._tile = k, thread, (tile := Tile.of(choice))
        warp, self._lane = k.let(thread // WARP), k.let(thread % WARP)
        self._shares = [span // count for span, count in zip(tile.spans, tile.warps)]
        places = warp // tile.warps[1], warp % tile.warps[1]
        self._corner = [k.let(n * share) for n, share in zip(places, self._shares)]
        # An instruction gives 16 by 8 sums, of which a lane has two neighbours in each of two rows.
        top, left = self._corner[0] + self._lane // 4, self._corner[1] + self._lane % 4 * 2
        self._rows = [top + n for n in range(0, self._shares[0], 8)]
        self._columns = [left + n + m for n in range(0, self._shares[1], 8) for m in (0, 1)]

    def __call__(
        self, factors: Sequence[Factor], corner: Sequence[Index], first: Index, count: Index
    ) -> Sums:
        k, tile = self._k, self._tile
        stages = [_Stage(k, self._thread, tile, n, factors[n], corner[n]) for n in range(2)]
        pairs = list(itertools.product(range(len(self._rows)), range(len(self._columns))))
        sums = k.scratch(len(pairs), "float32")
        for n in range(len(pairs)):
            sums[n] = constant(0, "float32")
        for _ in k.when(count > 0):
            for stage in stages:
                stage.fetch(first, 0)
        for step in k.loop(count):
            buffer = k.let(step % 2)
            for stage in stages:
                stage.publish(buffer)
            k.barrier()
            for _ in k.when(step + 1 < count):
                for stage in stages:
                    stage.fetch(k.let(first + step + 1), 1 - buffer)
            is_certain = k.capability >= 80 or tile.format.instruction == "mma_f16"
            for has_instruction in k.branches(is_certain or ptx.is_ampere_or_later()):
                (self._multiply if has_instruction else self._multiply_on_turing)(
                    stages, buffer, sums
                )
        k.barrier()
        return self._rows, self._columns, {pair: sums[self._place(*pair)] for pair in pairs}

    def _place(self, row: int, column: int) -> int:
        fragment = row // 2 * (len(self._columns) // 2) + column // 2
        return 4 * fragment + row % 2 * 2 + column % 2

    def _fragment(self, stages: Sequence[_Stage], side: int, place: Sequence[Index]) -> Memory:
        """16 rows of a factor by two groups. `place` is the buffer, part, group and row."""
        (buffer, part, group, row), stage = place, stages[side]
        cell = stage.cell(
            buffer, part, group + self._lane // 16, self._corner[side] + row + self._lane % 16
        )
        registers = self._k.scratch(4, "uint32")
        ptx.call(self._k, "load_matrices", registers.address(0), stage.memory.address(cell))
        return registers

    def _multiply(self, stages: Sequence[_Stage], buffer: Index, sums: Memory) -> None:
        parts, (down, across) = range(self._tile.format.parts), self._shares
        for group in range(0, self._tile.groups, 2):
            lefts = [
                [self._fragment(stages, 0, (buffer, part, group, row)) for part in parts]
                for row in range(0, down, _SIDE)
            ]
            for column in range(0, across, _SIDE):
                right = [self._fragment(stages, 1, (buffer, part, group, column)) for part in parts]
                for (m, left), half in itertools.product(enumerate(lefts), (0, 1)):
                    self._add(sums, self._place(2 * m, column // 4 + 2 * half), left, right, half)

    def _add(
        self, sums: Memory, place: int, left: Sequence[Memory], right: Sequence[Memory], half: int
    ) -> None:
        k, instruction = self._k, self._tile.format.instruction

        def mma(target: Expr, a: Memory, b: Memory) -> None:
            ptx.call(k, instruction, target, a.address(0), b[half], b[half + 2])

        if len(left) == 1:
            mma(sums.address(place), left[0], right[0])
            return
        # Tensor cores round toward zero, which would add up along a sum. Plain additions do not.
        fresh = k.scratch(4, "float32")
        for n in range(4):
            fresh[n] = constant(0, "float32")
        for a, b in ((1, 0), (0, 1), (0, 0)):
            mma(fresh.address(0), left[a], right[b])
        for n in range(4):
            sums[place + n] = sums[place + n] + fresh[n]

    def _multiply_on_turing(self, stages: Sequence[_Stage], buffer: Index, sums: Memory) -> None:
        """Its tensor cores take only float16, so the same words go to multiply-adds."""
        k, held_as = self._k, self._tile.format

        for group, word in k.grid([self._tile.groups, _WORDS]):
            factors = []
            for stage, lines in zip(stages, (self._rows, self._columns)):
                cells = [
                    [stage.cell(buffer, n, group, x) for n in range(held_as.parts)] for x in lines
                ]
                words = [[k.let(stage.memory[x + word]) for x in parts] for parts in cells]
                factors.append([[k.let(x) for x in held_as.decoded(parts)] for parts in words])
            for (r, row), (c, column) in itertools.product(*map(enumerate, factors)):
                place = self._place(r, c)
                sums[place] = sum((a * b for a, b in zip(row, column)), sums[place])
