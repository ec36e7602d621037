"""The loops and blocks of a packed matrix product, and the estimate that picks its tiles."""

import dataclasses
from collections.abc import Sequence

from tvm_ext.hardware.machine import Machine, item_bytes
from tvm_ext.problems import Contraction
from tvm_ext.schedules.common.einsum_nest import Nest, Operands
from tvm_ext.schedules.cpu.registers import (
    busiest_share,
    run_cycles,
    step_cycles,
    tile_shapes,
)
from tvm_ext.schedules.dsl.index import Index, balanced, ceil_div, clamp
from tvm_ext.schedules.dsl.kernel import Choice

# Panels are aligned but arrive from L2.
_VECTOR_COST = 2.5
# A tile of fewer rows uses a panel up faster than L2 delivers it, and waits: cycles for a byte.
_HIDING_ROWS, _L2_WAIT = 6, 0.014
# A block is fetched ahead only if it takes at most this share of L2.
WAITING_ROOM = 0.2
# What packing a vector costs on top if it comes unfetched from beyond L2.
_COLD_CYCLES = 6.0
# Each row holds an address in a general register.
_MAX_ROWS = 8
_FEW_ROWS = 48
# So few register tiles do not repay packing, if a row of the operand has at most so many elements.
_FEW_TILES, _DENSE_ROW = 4, 512
# When the depth takes several blocks, this many register tiles share each packing of a block.
TILES_PER_PACKING = 48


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
    fewest, most = TILES_PER_PACKING // 6, TILES_PER_PACKING
    return balanced(tiles, clamp(ceil_div(tiles * blocks, machine.cores), fewest, most))


def estimates(problem: Contraction, machine: Machine) -> list[tuple[float, Choice]]:
    """Every choice with its estimated cycles, the quickest first."""
    nest = Nest(problem)
    width = machine.lanes(nest.dtype)
    budget = machine.l2_bytes // item_bytes(nest.dtype)
    found: list[tuple[float, Choice]] = []
    for packed in (1, 0):
        roles = Roles(nest, packed)
        batch, m, n, depth = (
            max(1, nest.nominal("".join(loops)))
            for loops in (roles.batch, roles.rows, roles.columns, roles.depth)
        )
        if roles.prepacked:
            pack_cycles = 0.0
        elif nest.is_contiguous(packed, roles.column_loops[-1]):
            pack_cycles = 3.0
        else:
            pack_cycles = width if roles.transposed is None else 6.0
        is_far = not roles.prepacked and nest.nominal(nest.inputs[packed]) > budget
        store_cycles = 1.5 if nest.is_contiguous(-1, roles.columns) else 8.0 * width
        for rows, vectors in tile_shapes(machine, _MAX_ROWS, max_vectors=8):

            def run(vectors: int, rows: int = rows, depth: int = depth) -> float:
                waiting = (
                    _L2_WAIT * vectors * machine.vector_bytes * max(0, 1 - rows / _HIDING_ROWS)
                )
                return 15 + depth * (step_cycles(rows, vectors, _VECTOR_COST) + waiting)

            panel = vectors * width
            # A panel that few rows use is read while it is still in L1.
            deepest = 128 if m <= _FEW_ROWS and not roles.prepacked else 2048
            block_depth = balanced(depth, min(deepest, budget // 2 // panel))
            count = ceil_div(n, width)
            line = run_cycles(count, vectors, run, nest.is_static(roles.columns))
            tiles = ceil_div(m, rows)
            for fraction in (0.4, 0.6, 0.2, 0.1):
                panels = balanced(
                    ceil_div(n, panel), int(budget * fraction) // (block_depth * panel)
                )
                blocks = ceil_div(n, panels * panel)
                group = 1 if block_depth == depth else sharing(tiles, batch * blocks, machine)
                grouped = ceil_div(tiles, group)
                share = busiest_share(batch * blocks * grouped, machine.cores)
                if batch < machine.cores and blocks > 1:
                    share *= blocks * panels * vectors / count  # the narrow block is on one core
                # Each block of columns reads the broadcast operand again.
                rereading = blocks * tiles * (30 + rows * depth * 0.15)
                # Constant panels share L2 with the next block's.
                taken = panels * panel * block_depth * (2 if roles.prepacked else 1)
                crowding = 1 + 0.12 * max(0.0, taken / budget - 0.45)
                compute = tiles * line * crowding + rereading + m * count * store_cycles
                is_cold = is_far and not (roles.is_matrix and taken <= budget * WAITING_ROOM)
                packing = (pack_cycles + _COLD_CYCLES * is_cold) * depth * count * batch
                cycles = batch * compute * share + packing * busiest_share(
                    batch * blocks, machine.cores
                )
                choice = {
                    "packed": packed,
                    "rows": rows,
                    "vectors": vectors,
                    "panels": panels,
                    "depth": block_depth,
                }
                if (cycles, choice) in found[-8:]:
                    continue
                found.append((cycles, choice))
                if roles.fits_in_place(nest, width) and tiles <= _FEW_TILES:
                    # Rows that lie far apart crowd a few sets of the cache.
                    is_dense = n <= _DENSE_ROW
                    found.append((cycles * (0.95 if is_dense else 1.3), choice | {"in_place": 1}))
    return sorted(found, key=lambda entry: entry[0])
