"""The one loop of every product: a tile of sums in registers, from two sources into a sink."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from tvm import tirx

from tvm_ext.schedules.common.register_tile import RegisterTile
from tvm_ext.schedules.cpu.lookahead import Lookahead
from tvm_ext.schedules.cpu.micro.instructions import Instruction
from tvm_ext.schedules.dsl.builder import Builder, Lanes, Memory, cast, splat, vector_type
from tvm_ext.schedules.dsl.index import Expr, Index, as_expr, product
from tvm_ext.schedules.dsl.parts import shared

# With fewer steps than this in a sum, a call for each tile would show in the time.
SHALLOW = 96


class Listed(NamedTuple):
    """The moves of a loop whose turns are not evenly spaced: turn n is at `table[first + n]`."""

    table: Memory
    first: Index


class Source(NamedTuple):
    """One side of a register tile. `lines` locate its rows, or its vectors, from `start`.

    It has a move for each loop of the sum. The innermost is a plain stride.
    """

    memory: Memory
    start: Index
    lines: Sequence[Index]
    moves: Sequence[Index | Listed]

    def at(self, k: Builder, turns: Sequence[Index]) -> Index:
        moved = (
            move.table[move.first + turn] if isinstance(move, Listed) else move * turn
            for move, turn in zip(self.moves, turns)
        )
        return k.let(self.start + sum(moved))

    def as_arguments(self) -> "Source":
        """Only what the innermost loop adds to its addresses stays constant."""
        *outer, inner = self.moves
        outer = [
            Listed(x.table, as_expr(x.first)) if isinstance(x, Listed) else as_expr(x)
            for x in outer
        ]
        return self._replace(start=as_expr(self.start), moves=[*outer, inner])


def spaced(count: int, stride: Index) -> list[Index]:
    return [n * stride for n in range(count)]


class Sink(Protocol):
    """A named tuple, so that a shared part can take it."""

    def take(self, k: Builder, registers: RegisterTile) -> None: ...


class Tile(NamedTuple):
    """With `by_lane` the rows are vectors too, and each lane has a product of its own."""

    instruction: Instruction
    width: int
    unroll: int
    by_lane: bool = False

    def row(self, memory: Memory, offset: Index) -> Expr:
        how = self.instruction
        if how.terms == 1:
            return memory.load(offset, Lanes(self.width if self.by_lane else 1))
        word = tirx.reinterpret("int32", memory.load(offset, Lanes(how.terms)))
        return tirx.reinterpret(
            vector_type(how.data, self.width * how.terms), splat(word, self.width)
        )

    def vector(self, memory: Memory, offset: Index) -> Expr:
        how = self.instruction
        return cast(memory.load(offset, Lanes(self.width * how.terms)), how.weights)


def multiply(
    k: Builder,
    tile: Tile,
    rows: Source,
    columns: Source,
    depth: Sequence[Index],
    sink: Sink,
    ahead: Sequence[Lookahead] = (),
) -> None:
    """Sums over the loops `depth`, right here. Each unrolled turn advances the lookaheads."""
    how, states = tile.instruction, [x.opened(k) for x in ahead]
    registers = RegisterTile(k, len(rows.lines), len(columns.lines), tile.width, how.sums, how.add)
    for turns in k.grid(depth[:-1]):
        row, column = rows.at(k, turns), columns.at(k, turns)
        starts = [k.let(row + line) for line in rows.lines]
        for first, count in k.runs(depth[-1], tile.unroll):
            requests = [x.advance(k, y) for x, y in zip(ahead, states) if count == tile.unroll]
            for step in range(count):
                for pending in requests:
                    next(pending, None) if step + 1 < count else list(pending)
                a, b = (k.let((first + step) * x.moves[-1]) for x in (rows, columns))
                registers.step(
                    [tile.row(rows.memory, start + a) for start in starts],
                    [tile.vector(columns.memory, column + b + line) for line in columns.lines],
                )
    for lookahead, state in zip(ahead, states):
        lookahead.close(state)
    sink.take(k, registers)


_multiply = shared(multiply)


def is_shallow(depth: Sequence[Index]) -> bool:
    return all(isinstance(n, int) for n in depth) and product(depth) < SHALLOW


def tile_product(
    k: Builder,
    tile: Tile,
    rows: Source,
    columns: Source,
    depth: Sequence[Index],
    sink: Sink,
    ahead: Sequence[Lookahead] = (),
) -> None:
    """As `multiply`, in code that all sums of any depth share, unless this one is shallow."""
    if is_shallow(depth):
        multiply(k, tile, rows, columns, depth, sink, ahead)
        return
    *outer, inner = depth
    # A short inner loop is unrolled whole, and a single turn needs no loop.
    counts = [n if isinstance(n, int) and n == 1 else as_expr(n) for n in outer]
    counts.append(inner if outer and isinstance(inner, int) and inner <= 16 else as_expr(inner))
    _multiply(k, tile, rows.as_arguments(), columns.as_arguments(), counts, sink, ahead)
