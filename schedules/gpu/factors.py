"""What a block's tile of a matrix product is told of its two factors, and what it gives back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from tvm_ext.schedules.dsl.builder import Memory
from tvm_ext.schedules.dsl.index import Expr, Index
from tvm_ext.schedules.gpu.builder import guarded

# From an offset in a slice of the sum to an element's place, and whether it exists.
Slice = Callable[[Index], tuple[Index, Expr]]
Line = Callable[[Index], Slice]  # from a step of the sum


@dataclass(frozen=True)
class Factor:
    """The rows or the columns of a product. `line` gets the number of one, and whether it exists.

    An element that does not exist counts as zero, whatever the `prologue`.
    """

    memory: Memory
    total: Index
    line: Callable[[Index, Expr], Line]
    along_depth: bool  # whether the sum runs along memory, and not the lines
    prologue: Callable[[Expr], Expr] | None = None
    # Only tensor cores know of the rest. If it is aligned, each 16 bytes along memory exist whole
    # or not at all, and start at a multiple of 16.
    is_aligned: bool = False
    # A step has a product for each tap, for which line `n` stands for line `n + tap`.
    taps: Sequence[int] = (0,)
    # The sum has runs of so many steps. The slice of a run's first step reaches through them all,
    # so what it works out need not be worked out again.
    run: int = 1

    def element(self, place: Index, exists: Expr) -> Expr:
        return self.finished(guarded(exists, self.memory[place]), exists)

    def finished(self, value: Expr, exists: Expr) -> Expr:
        return guarded(exists, self.prologue(value)) if self.prologue else value


@dataclass(frozen=True)
class Packed:
    """A factor whose words lie as shared memory wants them: by tap, part, group and line."""

    memory: Memory
    start: Callable[[Index, Index], Index]  # from a tile's number and a step
    taps: int
    is_unsplit: bool  # float32 that takes half the room of its two parts, and is split when read


# A thread's rows and columns within the tile, and the sum for each pair of them.
Sums = tuple[list[Index], list[Index], dict[tuple[int, int], Expr]]


class Multiplier(Protocol):
    def __call__(
        self,
        factors: Sequence[Factor | Packed],
        corner: Sequence[Index],
        first: Index,
        count: Index,
    ) -> Sums:
        """Over `count` steps from `first`, for the tile at `corner`. It ends with a barrier."""
