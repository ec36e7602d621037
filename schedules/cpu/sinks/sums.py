"""Sinks that leave a register tile's sums in scratch."""

from collections.abc import Sequence
from typing import NamedTuple

from tvm_ext.schedules.common.register_tile import RegisterTile
from tvm_ext.schedules.dsl.builder import Builder, Lanes, Memory, width_of
from tvm_ext.schedules.dsl.index import Index


class Sums(NamedTuple):
    """Row r goes to `start + rows[r] * down`, and its vectors are `across` apart.

    If `earlier` is positive, the sums are added to those that are there.
    """

    memory: Memory
    start: Index
    rows: Sequence[int]
    down: Index
    across: Index
    earlier: Index = 0

    def cell(self, row: int, column: int) -> Index:
        return self.start + self.rows[row] * self.down + column * self.across

    def from_row(self, first: Index) -> "Sums":
        return self._replace(start=self.start + first * self.down)

    def take(self, k: Builder, registers: RegisterTile) -> None:
        for continues in k.branches(self.earlier > 0):
            for row, column, value in registers:
                at, lanes = self.cell(row, column), Lanes(width_of(value))
                self.memory[at] = value + self.memory.load(at, lanes) if continues else value


class Rescaled(NamedTuple):
    """Running sums under an online softmax, which shrink by `decays` when its maximum grows."""

    sums: Sums
    decays: Memory
    first: Index

    def take(self, k: Builder, registers: RegisterTile) -> None:
        for row, column, value in registers:
            at, lanes = self.sums.cell(row, column), Lanes(width_of(value))
            decay = self.decays.load(self.first + column * lanes.width, lanes)
            self.sums.memory[at] = self.sums.memory.load(at, lanes) * decay + value
