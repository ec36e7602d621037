"""The ways in which a factor's slices get into shared memory.

What lies in global memory in pieces of 16 bytes is copied asynchronously, several slices ahead.
Anything else passes through registers, one slice ahead, and is converted on the way.
"""

import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tvm import tirx

from tvm_ext.schedules.dsl.builder import Variable, cast, constant, joined, like
from tvm_ext.schedules.dsl.index import Expr, Index, both, ceil_div
from tvm_ext.schedules.gpu import ptx
from tvm_ext.schedules.gpu.builder import WARP, GpuBuilder, guarded, within
from tvm_ext.schedules.gpu.cores.layouts import ByGroup, ByLine, ByTerm, Layout, Reader
from tvm_ext.schedules.gpu.cores.tile import WORDS, Tile
from tvm_ext.schedules.gpu.factors import Factor, Line, Packed, Slice


class Way(enum.Enum):
    PACKED = enum.auto()
    DIRECT = enum.auto()
    HELD = enum.auto()


@dataclass(frozen=True)
class Route:
    """All that decides a factor's room in shared memory, and so what estimates need of it."""

    way: Way
    along_depth: bool = False
    taps: Sequence[int] = (0,)
    is_unsplit: bool = False  # of packed float32, as in `Packed`

    @classmethod
    def of(cls, factor: Factor | Packed) -> "Route":
        if isinstance(factor, Packed):
            return cls(Way.PACKED, taps=[0] * factor.taps, is_unsplit=factor.is_unsplit)
        return cls(Way.DIRECT if factor.is_aligned else Way.HELD, factor.along_depth, factor.taps)

    def layout(self, tile: Tile, side: int) -> ByGroup | ByLine | ByTerm:
        lines = tile.spans[side] + max(self.taps)
        if self.way is not Way.DIRECT:
            return ByGroup(lines, tile.groups, self.along_depth)
        if self.along_depth:
            return ByLine(lines, tile.groups)
        return ByTerm(lines, tile.groups, tile.format.each)

    @property
    def is_whole(self) -> bool:
        """Whether words hold the tensor's own type, to be rounded or split when they are read."""
        return self.way is Way.DIRECT or self.is_unsplit

    def parts(self, tile: Tile) -> int:
        """Those that are stored."""
        return 1 if self.is_whole else tile.format.parts

    def slice_words(self, tile: Tile, side: int) -> int:
        slabs = len(self.taps) if self.way is Way.PACKED else 1
        return slabs * self.parts(tile) * self.layout(tile, side).words

    def buffers(self, tile: Tile) -> int:
        return min(2, tile.stages) if self.way is Way.HELD else tile.stages


class Copy:
    """One factor of a block, from its line `first` on. Slices take turns in the buffers."""

    def __init__(
        self, k: GpuBuilder, thread: Index, tile: Tile, side: int, route: Route, first: Index
    ) -> None:
        self._k, self._thread, self._tile, self._side = k, thread, tile, side
        self.route, self._first, self._span = route, first, tile.spans[side]
        self._layout: Layout = route.layout(tile, side)
        self._words = route.slice_words(tile, side)
        self._memory = k.shared(route.buffers(tile) * self._words, "uint32")
        self._lane = k.let(thread % WARP)
        self._lines: dict[str, Line] = {}

    def fetch(self, step: Index, buffer: Index) -> None:
        """Starts on a slice."""
        raise NotImplementedError

    def fragment(self, buffer: Index, tap: int, line: Index, group: int) -> list[Expr]:
        """The four registers of each part, one part after another."""
        reader, held_as = Reader(self._k, self._memory, self._lane, self._side), self._tile.format
        line += self.route.taps[tap]
        words = [
            word
            for start in self._starts(buffer, tap)
            for word in self._layout.fragment(reader, start, line, group)
        ]
        return held_as.from_whole(self._k, words) if self.route.is_whole else words

    def values(self, buffer: Index, tap: int, line: Index, number: Index) -> list[Expr]:
        """Those in one word of a line, as float32."""
        line += self.route.taps[tap]
        starts = self._starts(buffer, tap)
        words = [self._k.let(self._layout.word(self._memory, x, line, number)) for x in starts]
        return self._tile.format.decoded(words, self.route.is_whole)

    def _starts(self, buffer: Index, tap: int = 0) -> list[Index]:
        parts = self.route.parts(self._tile)
        first = tap * parts if self.route.way is Way.PACKED else 0
        return [buffer * self._words + (first + n) * self._layout.words for n in range(parts)]

    def _items(self, outer: int, inner: int) -> Iterator[tuple[Expr, Index, Index]]:
        """The thread's share of a grid: whether each item exists, and its coordinates."""
        threads, thread = self._tile.threads, self._thread
        for start in range(0, outer * inner, threads):
            exists = start + threads <= outer * inner or thread < outer * inner - start
            if threads % inner == 0:  # nvcc then sees that all the items share a coordinate
                yield exists, thread // inner + start // inner, thread % inner
            elif inner % threads == 0:
                yield exists, start // inner, thread + start % inner
            else:
                yield exists, (thread + start) // inner, (thread + start) % inner

    def _line(self, factor: Factor, line: Index, is_mine: Expr) -> Line:
        """Items of one line share its arithmetic."""
        key = f"{line} {is_mine}"
        if key not in self._lines:
            index = self._k.index(self._k.let(self._first + line))
            is_tile = len(factor.taps) == 1
            exists = within(index, factor.total, self._span) if is_tile else index < factor.total
            self._lines[key] = factor.line(index, both(is_mine, exists))
        return self._lines[key]


@dataclass(frozen=True)
class Staged:
    """The slice in one of a copy's buffers, as a side of a product."""

    source: Copy
    buffer: Index

    def fragment(self, corner: Index, tap: int, line: int, group: int) -> list[Expr]:
        return self.source.fragment(self.buffer, tap, corner + line, group)

    def values(self, corner: Index, tap: int, line: tuple[Index, int], word: Index) -> list[Expr]:
        return self.source.values(self.buffer, tap, corner + sum(line), word)


class PackedCopy(Copy):
    def __init__(
        self, k: GpuBuilder, thread: Index, tile: Tile, side: int, factor: Packed, first: Index
    ) -> None:
        super().__init__(k, thread, tile, side, Route.of(factor), first)
        self._factor, self._number = factor, k.let(first // self._span)

    def fetch(self, step: Index, buffer: Index) -> None:
        k, factor = self._k, self._factor
        # A warp's pieces follow each other, so that their distances fit in the instructions.
        each, threads = WARP * WORDS, self._tile.threads
        share = ceil_div(self._words, threads * WORDS) * each
        own, last = k.let(self._thread // WARP * share + self._lane * WORDS), threads // WARP - 1
        source, target = factor.start(self._number, step) + own, buffer * self._words + own
        source, target = k.let(source), k.let(target)
        for at in range(0, share, each):
            for _ in k.when(last * share + at + each <= self._words or own < self._words - at):
                places = self._memory.address(target + at), factor.memory.address(source + at)
                ptx.call(k, "copy_async", *places, 16)


class DirectCopy(Copy):
    def __init__(
        self, k: GpuBuilder, thread: Index, tile: Tile, side: int, factor: Factor, first: Index
    ) -> None:
        super().__init__(k, thread, tile, side, Route.of(factor), first)
        self._source, self._pieces, size = factor.memory, [], tile.format.group
        layout = self.route.layout(tile, side)
        if not isinstance(layout, ByTerm):
            items = self._items(self._span, tile.groups)
            found = [(x, line, n * size, layout.place(line, n)) for x, line, n in items]
        else:
            items = self._items(tile.groups * size, self._span // size)
            turns = [(x, n * size, layout.term_in_turn(number)) for x, number, n in items]
            found = [(x, line, term, layout.place(line, term)) for x, line, term in turns]
        for is_mine, line, term, place in found:
            self._pieces.append((is_mine, self._line(factor, line, is_mine), term, k.let(place)))

    def fetch(self, step: Index, buffer: Index) -> None:
        k = self._k
        for is_mine, line, term, place in self._pieces:
            for _ in k.when(is_mine):
                offset, exists = line(step)(term)
                target = self._memory.address(buffer * self._words + place)
                size = guarded(exists, k.index(16))
                ptx.call(k, "copy_async", target, self._source.address(offset), size)


class _Piece(NamedTuple):
    """Words that a thread stores at once. Each value has its bits, and whether it existed."""

    is_mine: Expr
    line: Line
    first: Index  # of its terms
    place: Index
    held: Sequence[tuple[Variable, Variable]]


class HeldCopy(Copy):
    """Nothing is done to a value until `publish`, or the thread would wait for it to arrive."""

    def __init__(
        self, k: GpuBuilder, thread: Index, tile: Tile, side: int, factor: Factor, first: Index
    ) -> None:
        super().__init__(k, thread, tile, side, Route.of(factor), first)
        self._factor, self._bits, self.run = factor, factor.memory.bits(), factor.run
        layout, each, self._pieces = self.route.layout(tile, side), tile.format.each, list[_Piece]()
        for is_mine, line, word, count in self._shares():
            held = [(self._variable(), self._variable()) for _ in range(count * each)]
            place = layout.place(line, word // WORDS) + word % WORDS
            found = self._line(factor, line, is_mine)
            self._pieces.append(_Piece(is_mine, found, word * each, place, held))

    def _shares(self) -> Iterator[tuple[Expr, Index, Index, int]]:
        """Whether the thread has each, its line, its first word and its number of words.

        Neighbouring threads read neighbours: single words of a line, or groups of the next lines.
        """
        tile, span, halo = self._tile, self._span, max(self._factor.taps)
        if self._factor.along_depth:
            yield from ((*item, 1) for item in self._items(span, tile.groups * WORDS))
            return
        for is_mine, group, line in self._items(tile.groups, span):
            yield is_mine, line, group * WORDS, WORDS
        # The few lines that only later taps read are spread over as many threads as there are.
        count = 1 if tile.groups * halo * WORDS <= 2 * tile.threads else WORDS
        across = WORDS // count
        for is_mine, group, n in self._items(tile.groups, halo * across) if halo else ():
            yield is_mine, span + n // across, group * WORDS + n % across, count

    def _variable(self) -> Variable:
        return self._k.variable(constant(0, "uint32"))

    def fetch(self, step: Index, buffer: Index) -> None:
        self.fetch_from(self.slices(step), 0)

    def slices(self, step: Index) -> list[Slice]:
        return [piece.line(step) for piece in self._pieces]

    def fetch_from(self, slices: Sequence[Slice], further: Index) -> None:
        """Starts on the slice that is `further` steps after those, in the same run."""
        start = self._k.let(further * (self._tile.groups * self._tile.format.group))
        for piece, elements in zip(self._pieces, slices):
            for n, (bits, existed) in enumerate(piece.held):
                offset, exists = elements(start + piece.first + n)
                bits.set(guarded(exists, cast(self._bits[offset], "uint32")))
                if self._factor.prologue:
                    existed.set(guarded(exists, constant(1, "uint32")))

    def publish(self, buffer: Index) -> None:
        """Puts the slice that was fetched last into shared memory."""
        k = self._k
        for piece in self._pieces:
            for _ in k.when(piece.is_mine):
                words, count = self._encoded(piece.held), len(piece.held) // self._tile.format.each
                for n, start in enumerate(self._starts(buffer)):
                    vector = joined(words[n * count :][:count]) if count > 1 else words[n]
                    self._memory[k.let((start + piece.place) // count) * count] = vector

    def _encoded(self, held: Sequence[tuple[Variable, Variable]]) -> list[Expr]:
        k, factor, bits = self._k, self._factor, [x.value for x, _ in held]
        if factor.memory.dtype != "float32" and not factor.prologue:
            return [k.let(ptx.value("halves", *pair, 0)) for pair in zip(bits[::2], bits[1::2])]
        values = [
            k.let(factor.finished(_widened(x, factor.memory.dtype), existed.value > 0))
            for x, (_, existed) in zip(bits, held)
        ]
        return self._tile.format.in_kernel(k, values)


def _widened(bits: Expr, dtype: str) -> Expr:
    if dtype == "float16":
        return cast(tirx.reinterpret("float16", cast(bits, "uint16")), "float32")
    return tirx.reinterpret("float32", bits << like(bits, 16) if dtype == "bfloat16" else bits)


def copy(
    k: GpuBuilder, thread: Index, tile: Tile, side: int, factor: Factor | Packed, first: Index
) -> Copy:
    if isinstance(factor, Packed):
        return PackedCopy(k, thread, tile, side, factor, first)
    return (DirectCopy if factor.is_aligned else HeldCopy)(k, thread, tile, side, factor, first)
