"""The loops and blocks of a packed matrix product."""

import dataclasses
from collections.abc import Sequence

from tvm_ext.hardware.machine import Machine
from tvm_ext.schedules.common.einsum_nest import Nest, Operands
from tvm_ext.schedules.dsl.index import Index, balanced, ceil_div, clamp

# A block is fetched ahead only if it takes at most this share of L2.
WAITING_ROOM = 0.2
# When the depth takes several blocks, this many register tiles share each packing of a block.
TILES_PER_PACKING = 48
_FEWEST_TILES_PER_PACKING = 8


@dataclasses.dataclass(frozen=True)
class Block:
    """A range of columns and a box of the depth loops, within one batch element."""

    batch: Sequence[Index]
    first_column: Index
    columns: Index
    start: Sequence[Index]
    extent: Sequence[Index]

    def corner(self, io: Operands, roles: "Roles", tensor: int) -> Index:
        """Where the block's batch element and depth start in a tensor."""
        loops = [*roles.batch, *roles.depth]
        return io.k.let(io.offset(tensor, loops, [*self.batch, *self.start]))


class Roles:
    """The loops of the product when input `packed` supplies the columns."""

    def __init__(self, nest: Nest, packed: int) -> None:
        self.packed, self.broadcast = packed, 1 - packed
        a, b = nest.inputs[self.broadcast], nest.inputs[packed]
        result_terms = nest.terms[2:]
        runs = nest.loops((x for x in nest.result if x not in a), result_terms)
        self.columns = runs[-1] if runs else ""
        self.column_loops = nest.loops(self.columns) or [""]
        self.rows = nest.loops(x for x in nest.result if x not in b) or [""]
        self.batch = nest.loops(x for x in nest.result if x in b and x not in self.columns)
        self.depth = nest.loops(sorted(nest.summed, key=a.rfind)) or [""]
        self.prepacked = nest.problem.constant[packed] and nest.is_static(nest.summed)
        self.is_matrix = len(self.depth) == len(self.column_loops) == 1
        # The depth loop to transpose away, if the packed operand is contiguous along one.
        self.transposed = next(
            (n for n, loop in enumerate(self.depth) if nest.is_contiguous(packed, loop)), None
        )

    def fits_in_place(self, nest: Nest, width: int) -> bool:
        """Whether the operand that supplies the columns already lies in whole vectors."""
        return (
            not self.prepacked
            and len(self.column_loops) == 1
            and nest.is_contiguous(self.packed, self.columns)
            and nest.is_static(self.columns)
            and nest.nominal(self.columns) % width == 0
        )


def sharing(tiles: Index, blocks: Index, machine: Machine) -> Index:
    """How many register tiles share each packing of a block: fewer if a core would be idle."""
    for_each_core = ceil_div(tiles * blocks, machine.cores)
    return balanced(tiles, clamp(for_each_core, _FEWEST_TILES_PER_PACKING, TILES_PER_PACKING))
