"""Loads and stores of 16 bytes, which a CUDA kernel needs to keep memory busy.

Every tensor on the device starts at a multiple of 16 bytes, and so must each access.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tvm import tirx

from tvm_ext.hardware.machine import Machine, item_bytes
from tvm_ext.schedules.dsl.builder import Lanes, Memory, cast, joined, like, shuffle
from tvm_ext.schedules.dsl.index import Expr, Index, balanced, ceil_div, minimum
from tvm_ext.schedules.gpu.builder import GpuBuilder, guarded

_WORDS = 4


def count(k: GpuBuilder, dtype: str) -> int:
    """The elements of one access, or 1 where there is none such."""
    return most(k.machine, dtype)


def most(machine: Machine, dtype: str) -> int:
    is_offered = machine.kind == "cuda" and dtype in ("float32", "float16")
    return 16 // item_bytes(dtype) if is_offered else 1


def _first_word(k: GpuBuilder, memory: Memory, offset: Index) -> Index:
    # TVM writes one access only if it can see that the offset is aligned.
    return k.let(k.index(offset) // count(k, memory.dtype)) * _WORDS


def load(k: GpuBuilder, memory: Memory, offset: Index) -> list[Expr]:
    """As float32."""
    vector = k.let(memory.words().load(_first_word(k, memory, offset), Lanes(_WORDS)))
    words = [shuffle([vector], [n]) for n in range(_WORDS)]
    if memory.dtype == "float32":
        return [tirx.reinterpret("float32", word) for word in words]
    halves = (cast(word >> like(word, shift), "uint16") for word in words for shift in (0, 16))
    return [cast(tirx.reinterpret("float16", half), "float32") for half in halves]


def store(k: GpuBuilder, memory: Memory, offset: Index, values: Sequence[Expr]) -> None:
    if memory.dtype == "float32":
        words = [tirx.reinterpret("uint32", value) for value in values]
    else:
        bits = [cast(tirx.reinterpret("uint16", cast(x, "float16")), "uint32") for x in values]
        words = [low | high << like(high, 16) for low, high in zip(bits[::2], bits[1::2])]
    vector = joined([k.let(word) for word in words])
    memory.words().store(_first_word(k, memory, offset), vector, Lanes(_WORDS))


class Piece(NamedTuple):
    """An aligned part of a row, from its element `at`. The outer ones reach beyond the row."""

    k: GpuBuilder
    start: Index  # of the row
    length: Index
    at: Index
    size: int

    def exists(self, n: int) -> Expr:
        return (self.at + n >= 0) & (self.at + n < self.length)

    @property
    def _is_whole(self) -> Expr:
        return self.size > 1 and (self.at >= 0) & (self.at + self.size <= self.length)

    def load(self, memory: Memory, otherwise: float) -> list[Expr]:
        k, first = self.k, self.start + self.at
        held = [k.variable(like(memory[0], 0)) for _ in range(self.size)]
        for is_whole in k.branches(self._is_whole):
            single = (
                guarded(self.exists(n), memory[first + n], otherwise) for n in range(self.size)
            )
            for variable, value in zip(held, load(k, memory, first) if is_whole else single):
                variable.set(value)
        return [k.let(variable.value) for variable in held]

    def store(self, memory: Memory, values: Sequence[Expr]) -> None:
        k, first, values = self.k, self.start + self.at, [self.k.let(x) for x in values]
        for is_whole in k.branches(self._is_whole):
            if is_whole:
                store(k, memory, first, values)
                continue
            for n, value in enumerate(values):
                for _ in k.when(self.exists(n)):
                    memory[first + n] = value


def pieces(
    k: GpuBuilder, dtype: str, row: tuple[Index, Index], lane: Index, group: int
) -> Iterator[Piece]:
    """The share of one of `group` threads in a row, which is given by its start and its length."""
    (start, length), size = map(k.index, row), count(k, dtype)
    before = k.let(start % size)
    for turn in k.loop(ceil_div(before + length, size * group)):
        yield Piece(k, start, length, k.index(k.let((turn * group + lane) * size - before)), size)


def batches(
    k: GpuBuilder, memory: Memory, row: tuple[Index, Index], lane: Index, group: int, most: int
) -> Iterator[list[Expr]]:
    """The same share as values, from up to `most` loads that no branch keeps apart.

    Minus infinity stands where there is no value. The group has at least 16 threads.
    """
    (start, length), size = row, count(k, memory.dtype)
    is_whole = isinstance(length, int) and length % size == 0
    head = 0 if is_whole else k.let(minimum(-k.index(start) % size, length))
    first, total = k.let(start + head), k.let((length - head) // size)
    if isinstance(length, int):
        most = balanced(ceil_div(length, size * group), most)

    def loaded(piece: Index) -> list[Expr]:
        return [k.let(x) for x in load(k, memory, first + piece * size)]

    turns = k.let(total // (most * group))
    for turn in k.rolled(turns):
        yield [x for n in range(most) for x in loaded((turn * most + n) * group + lane)]
    for _ in k.when(turns * most * group < total):
        last = [k.let((turns * most + n) * group + lane) for n in range(most)]
        found = [(n < total, loaded(minimum(n, total - 1))) for n in last]
        yield [
            k.let(tirx.Select(exists, x, like(x, -math.inf))) for exists, xs in found for x in xs
        ]
    if not is_whole:
        at = k.let(k.choose(lane < head, lane, lane + total * size))
        yield [k.let(guarded(at < length, memory[start + at], -math.inf))]
