"""The orders in which a factor's slice can lie in shared memory, each free of bank conflicts.

A place is counted in 32-bit words. A fragment is 16 lines by two groups, in four registers: each
has a quarter, and `quarters` gives the half of the lines and the group that belong to one.
"""

import math
from dataclasses import dataclass
from typing import Protocol

from tvm_ext.schedules.dsl.builder import Memory
from tvm_ext.schedules.dsl.index import Expr, Index, ceil_div
from tvm_ext.schedules.gpu import ptx
from tvm_ext.schedules.gpu.builder import GpuBuilder
from tvm_ext.schedules.gpu.cores.tile import WORDS

_BANK_GROUPS = 8  # fill the 32 banks once


@dataclass(frozen=True)
class Reader:
    """A lane that reads the fragments of the product's rows (`side` 0) or of its columns."""

    k: GpuBuilder
    memory: Memory
    lane: Index
    side: int

    def quarters(self, register: Index) -> tuple[Index, Index]:
        """In the order in which the instruction takes them, so that no register is moved."""
        return (register // 2, register % 2) if self.side else (register % 2, register // 2)

    def matrices(self, instruction: str, place: Index) -> list[Expr]:
        registers = self.k.scratch(4, "uint32")
        ptx.call(self.k, instruction, registers.address(0), self.memory.address(place))
        return [self.k.let(registers[n]) for n in range(4)]


class Layout(Protocol):
    @property
    def words(self) -> int: ...

    def fragment(self, reader: Reader, start: Index, line: Index, group: int) -> list[Expr]:
        """From `line` and `group` on, of the slice at `start`."""

    def word(self, memory: Memory, start: Index, line: Index, number: Index) -> Expr:
        """One word of a line, for a GPU that lacks the instruction."""


@dataclass(frozen=True)
class ByGroup:
    """Eight lines of a group are 128 contiguous bytes from any line on, so a tap is an offset."""

    lines: int
    groups: int
    is_padded: bool = False  # for threads that write the groups of one line side by side

    @property
    def _pitch(self) -> int:
        spread = ceil_div(_BANK_GROUPS, self.groups)
        return self.lines + (spread - self.lines) % _BANK_GROUPS * self.is_padded

    @property
    def words(self) -> int:
        return self.groups * self._pitch * WORDS

    def place(self, line: Index, group: Index) -> Index:
        return (group * self._pitch + line) * WORDS

    def fragment(self, reader: Reader, start: Index, line: Index, group: int) -> list[Expr]:
        half, further = reader.quarters(reader.lane // 8)
        own = reader.k.let(self.place(8 * half + reader.lane % 8, further))
        return reader.matrices("load_matrices", start + own + self.place(line, group))

    def word(self, memory: Memory, start: Index, line: Index, number: Index) -> Expr:
        return memory[start + self.place(line, number // WORDS) + number % WORDS]


@dataclass(frozen=True)
class ByLine:
    """As a factor lies whose sum runs along memory. Each line orders its groups another way."""

    lines: int
    groups: int

    @property
    def words(self) -> int:
        return self.lines * self.groups * WORDS

    def place(self, line: Index, group: Index) -> Index:
        turn = line % _BANK_GROUPS // ceil_div(_BANK_GROUPS, self.groups)
        return (line * self.groups + (turn ^ group)) * WORDS

    def fragment(self, reader: Reader, start: Index, line: Index, group: int) -> list[Expr]:
        half, further = reader.quarters(reader.lane // 8)
        own = reader.k.let(self.place(8 * half + reader.lane % 8, further + group))
        return reader.matrices("load_matrices", start + own + line * (self.groups * WORDS))

    def word(self, memory: Memory, start: Index, line: Index, number: Index) -> Expr:
        return memory[start + self.place(line, number // WORDS) + number % WORDS]


@dataclass(frozen=True)
class ByTerm:
    """As a factor lies whose lines run along memory. `each` word holds one or two lines."""

    lines: int
    groups: int
    each: int

    @property
    def _pitch(self) -> int:
        return (self.lines + 8) // self.each

    @property
    def words(self) -> int:
        return self.groups * WORDS * self.each * self._pitch

    def place(self, line: Index, term: Index) -> Index:
        return term * self._pitch + line // self.each

    def term_in_turn(self, number: Index) -> Index:
        """An order of the terms in which narrow ones that are stored at once share no bank."""
        words, banks = self.lines // self.each, _BANK_GROUPS * WORDS
        if words >= banks:
            return number
        together, apart = banks // words, words // math.gcd(self._pitch, words)
        within = number % (together * apart)
        return number - within + within % together * apart + within // together

    def fragment(self, reader: Reader, start: Index, line: Index, group: int) -> list[Expr]:
        k, lane = reader.k, reader.lane
        start += self.place(line, group * WORDS * self.each)
        if self.each == 2:
            half, further = reader.quarters(lane // 8)
            own = k.let(self.place(8 * half, 8 * further + lane % 8))
            return reader.matrices("load_transposed", start + own)
        own = k.let(self.place(lane // 4, lane % 4))
        places = (self.place(8 * half, 4 * more) for half, more in map(reader.quarters, range(4)))
        return [k.let(reader.memory[start + own + place]) for place in places]

    def word(self, memory: Memory, start: Index, line: Index, number: Index) -> Expr:
        if self.each == 1:
            return memory[start + self.place(line, number)]
        low, high = (memory[start + self.place(line, 2 * number + n)] for n in (0, 1))
        return ptx.value("halves", low, high, line % 2)
