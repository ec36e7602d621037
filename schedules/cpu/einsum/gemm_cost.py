"""The tiles and blocks that a packed matrix product may use, and the estimate that ranks them.

The costs were fitted to timings. `registers.py` says how to change one.
"""

from collections.abc import Iterator

from tvm_ext.hardware.machine import Machine, item_bytes
from tvm_ext.problems import Contraction
from tvm_ext.schedules.common.einsum_nest import Nest
from tvm_ext.schedules.cpu.einsum.gemm_plan import WAITING_ROOM, Roles, sharing
from tvm_ext.schedules.cpu.registers import (
    VECTOR_FROM_L2,
    busiest_share,
    run_cycles,
    step_cycles,
    tile_shapes,
)
from tvm_ext.schedules.dsl.index import balanced, ceil_div
from tvm_ext.schedules.dsl.kernel import Choice

# Each row of a register tile holds an address in a general register.
_MAX_ROWS, _MAX_VECTORS = 8, 8
# The shares of L2 that a packed block may aim for. Among equal estimates the first wins.
_BLOCK_SHARES = (0.4, 0.6, 0.2, 0.1)
# The depth of a block. With few rows it is shallow, so that a panel is read while still in L1.
_DEEP, _SHALLOW, _FEW_ROWS = 2048, 128, 48
# So few register tiles do not repay packing, if a row of the operand has at most so many elements.
_FEW_TILES, _DENSE_ROW = 4, 512
# The time in place against the time packed. Rows that lie far apart crowd a few sets of the cache.
_IN_PLACE_DENSE, _IN_PLACE_SPARSE = 0.95, 1.3

_TILE_START = 15  # cycles to clear a register tile and enter its loop
# A tile of fewer rows uses a panel up faster than L2 delivers it, and waits: cycles for a byte.
_HIDING_ROWS, _L2_WAIT = 6, 0.014
# Each block reads the broadcast operand again: cycles for a row of tiles, and for an element.
_REREAD_START, _REREAD_ELEMENT = 30, 0.15
# A block beyond this share of L2 evicts the rest. Each L2 more adds the second share of time.
_ROOMY_SHARE, _CROWDING = 0.45, 0.12
# Cycles to pack a vector by copying and by transposing, and on top if it comes from beyond L2.
_COPY, _TRANSPOSE, _COLD = 3.0, 6.0, 6.0
# Cycles to store a vector of results whole, and to store one element of a strided one.
_STORE_VECTOR, _STORE_ELEMENT = 1.5, 8.0


def estimates(problem: Contraction, machine: Machine) -> list[tuple[float, Choice]]:
    """Every choice with its estimated cycles, the quickest first."""
    nest = Nest(problem)
    found = [entry for packed in (1, 0) for entry in _Product(nest, packed, machine).estimates()]
    return sorted(found, key=lambda entry: entry[0])


class _Product:
    """A batch of products of `m` by `depth` and `depth` by `n`. Input `packed` is the second."""

    def __init__(self, nest: Nest, packed: int, machine: Machine) -> None:
        self.nest, self.machine = nest, machine
        self.roles = roles = Roles(nest, packed)
        self.batch, self.m, self.n, self.depth = (
            max(1, nest.nominal("".join(loops)))
            for loops in (roles.batch, roles.rows, roles.columns, roles.depth)
        )
        self.width = machine.lanes(nest.dtype)
        self.row_vectors = ceil_div(self.n, self.width)
        self.l2_elements = machine.l2_bytes // item_bytes(nest.dtype)

        self.is_static = nest.is_static(roles.columns)
        self.is_beyond_l2 = nest.nominal(nest.inputs[packed]) > self.l2_elements
        self.pack_cycles = self._pack_cycles()
        stores_whole = nest.is_contiguous(-1, roles.columns)
        self.store_cycles = _STORE_VECTOR if stores_whole else _STORE_ELEMENT * self.width

    def _pack_cycles(self) -> float:
        """For one vector that is in cache."""
        roles = self.roles
        if roles.prepacked:
            return 0.0
        if self.nest.is_contiguous(roles.packed, roles.column_loops[-1]):
            return _COPY
        gathering = self.width  # a cycle for each lane
        return gathering if roles.transposed is None else _TRANSPOSE

    def estimates(self) -> Iterator[tuple[float, Choice]]:
        fits_in_place = self.roles.fits_in_place(self.nest, self.width)
        in_place = _IN_PLACE_DENSE if self.n <= _DENSE_ROW else _IN_PLACE_SPARSE
        for rows, vectors in tile_shapes(self.machine, _MAX_ROWS, _MAX_VECTORS):
            tile = {"packed": self.roles.packed, "rows": rows, "vectors": vectors}
            for panels, block_depth in self._blocks(vectors):
                choice = tile | {"panels": panels, "depth": block_depth}
                cycles = self._cycles(rows, vectors, panels, block_depth)
                yield cycles, choice
                if fits_in_place and ceil_div(self.m, rows) <= _FEW_TILES:
                    yield cycles * in_place, choice | {"in_place": 1}

    def _blocks(self, vectors: int) -> list[tuple[int, int]]:
        """The panels and the depth of each block that is worth trying."""
        panel = vectors * self.width
        deepest = _SHALLOW if self.m <= _FEW_ROWS and not self.roles.prepacked else _DEEP
        depth = balanced(self.depth, min(deepest, self.l2_elements // 2 // panel))
        limits = (int(self.l2_elements * share) // (depth * panel) for share in _BLOCK_SHARES)
        counts = (balanced(ceil_div(self.n, panel), limit) for limit in limits)
        return [(panels, depth) for panels in dict.fromkeys(counts)]

    def _cycles(self, rows: int, vectors: int, panels: int, block_depth: int) -> float:
        """The busiest core's time."""
        block_columns = panels * vectors * self.width
        blocks, tiles = ceil_div(self.n, block_columns), ceil_div(self.m, rows)
        # Constant panels share L2 with the next block's.
        held = block_columns * block_depth * (2 if self.roles.prepacked else 1)

        crowding = 1 + _CROWDING * max(0.0, held / self.l2_elements - _ROOMY_SHARE)
        multiplying = tiles * self._row_of_tiles(rows, vectors) * crowding
        rereading = blocks * tiles * (_REREAD_START + rows * self.depth * _REREAD_ELEMENT)
        storing = self.m * self.row_vectors * self.store_cycles
        computing = self.batch * (multiplying + rereading + storing)

        all_blocks, cores = self.batch * blocks, self.machine.cores
        group = 1 if block_depth == self.depth else sharing(tiles, all_blocks, self.machine)
        share = busiest_share(all_blocks * ceil_div(tiles, group), cores)
        if self.batch < cores and blocks > 1:
            share *= blocks * panels * vectors / self.row_vectors  # the narrow block is on one core
        return computing * share + self._packing(held) * busiest_share(all_blocks, cores)

    def _row_of_tiles(self, rows: int, vectors: int) -> float:
        """The cycles of the register tiles that cover `rows` rows of the result."""

        def tile(vectors: int) -> float:
            not_hidden = max(0, 1 - rows / _HIDING_ROWS)
            waiting = _L2_WAIT * vectors * self.machine.vector_bytes * not_hidden
            step = step_cycles(rows, vectors, VECTOR_FROM_L2) + waiting
            return _TILE_START + self.depth * step

        return run_cycles(self.row_vectors, vectors, tile, self.is_static)

    def _packing(self, held: int) -> float:
        """The cycles to pack the whole operand, in blocks of `held` elements."""
        is_fetched_ahead = self.roles.is_matrix and held <= self.l2_elements * WAITING_ROOM
        is_cold = self.is_beyond_l2 and not self.roles.prepacked and not is_fetched_ahead
        return (self.pack_cycles + _COLD * is_cold) * self.depth * self.row_vectors * self.batch
