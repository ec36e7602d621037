"""What a block's tile of a matrix product is told of its two factors, and what it gives back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from tvm_ext.schedules.dsl.builder import Memory
from tvm_ext.schedules.dsl.index import Expr, Index

# From a step of the sum and an offset in its slice to an element, which is 0 past any edge.
Line = Callable[[Index, Index], Expr]
# The same for several neighbouring elements, whose number comes last.
Run = Callable[[Index, Index, int], Sequence[Expr]]


@dataclass(frozen=True)
class Factor:
    """The rows or the columns of a product. `line` gets the number of one, and whether it exists.

    Tensor cores prefer `run`, for 16-byte loads, and `packed`. From a tile's number and a step,
    that gives the place of words that lie as shared memory wants them.
    """

    total: Index
    line: Callable[[Index, Expr], Line]
    along_depth: bool  # whether the sum runs along memory
    run: Callable[[Index, Expr], Run] | None = None
    packed: Callable[[Index, Index], tuple[Memory, Index]] | None = None


# A thread's rows and columns within the tile, and the sum for each pair of them.
Sums = tuple[list[Index], list[Index], dict[tuple[int, int], Expr]]


class Multiplier(Protocol):
    def __call__(
        self, factors: Sequence[Factor], corner: Sequence[Index], first: Index, count: Index
    ) -> Sums:
        """Over `count` steps from `first`, for the tile at `corner`. It ends with a barrier."""
