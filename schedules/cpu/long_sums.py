"""Keeps float32 sums accurate, however long: every so often they are carried into float64."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from tvm import tirx

from tvm_ext.schedules.dsl.builder import Builder, Lanes, Memory, Variable, cast, like, width_of
from tvm_ext.schedules.dsl.index import Expr, Index

# Additions between two carries, which bound the rounding error.
_TURNS = 256


class Cell(NamedTuple):
    """A vector in memory, with the interface of a variable."""

    memory: Memory
    offset: Index
    width: int

    @property
    def value(self) -> Expr:
        return self.memory.load(self.offset, Lanes(self.width))

    def set(self, value: Expr) -> None:
        self.memory[self.offset] = value


# Each running sum, with a place of its own below the capacity. It may emit a loop.
Sums = Callable[[], Iterable[tuple[Index, Cell | Variable]]]


class Carries:
    """Emits nothing for another type, or if `terms` shows that the sums are short."""

    def __init__(self, k: Builder, dtype: str, terms: Index, capacity: int, sums: Sums) -> None:
        self._k, self._sums = k, sums
        self._is_needed = dtype == "float32" and not (isinstance(terms, int) and terms <= _TURNS)
        if self._is_needed:
            self._carried, self._turns = k.scratch(capacity, "float64"), k.variable(0)

    def count_turn(self) -> None:
        """Each sum has taken another term."""
        if not self._is_needed:
            return
        self._turns.add(1)
        turns = self._k.let(self._turns.value)
        for _ in self._k.when(tirx.EQ(turns % _TURNS, like(turns, 0))):
            for place, total in self._sums():
                value = self._k.let(cast(total.value, "float64"))
                for is_first in self._k.branches(turns <= _TURNS):
                    self._carried[place] = value if is_first else self._added(place, value)
                total.set(like(total.value, 0))

    def finish(self) -> None:
        """Gives the sums back what was carried."""
        for _ in self._k.when(self._is_needed and self._turns.value >= _TURNS):
            for place, total in self._sums():
                total.set(cast(self._added(place, cast(total.value, "float64")), "float32"))

    def _added(self, place: Index, value: Expr) -> Expr:
        return value + self._carried.load(place, Lanes(width_of(value)))
