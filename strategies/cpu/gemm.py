"""The tiles and blocks that a packed matrix product may use, and the estimate that ranks them."""

from collections.abc import Iterator

from tvm_ext.hardware.machine import Machine, item_bytes
from tvm_ext.problems import Contraction
from tvm_ext.schedules.common.einsum_nest import Nest
from tvm_ext.schedules.cpu import driver
from tvm_ext.schedules.cpu.einsum.gemm_plan import WAITING_ROOM, Roles, sharing
from tvm_ext.schedules.dsl.index import balanced, ceil_div
from tvm_ext.schedules.dsl.kernel import Choice
from tvm_ext.strategies.cpu.registers import tile_shapes

# Each row of a register tile holds an address in a general register.
_MAX_ROWS, _MAX_VECTORS = 8, 8
# The shares of L2 that a packed block may aim for. Among equal estimates the first wins.
_BLOCK_SHARES = (0.4, 0.6, 0.2, 0.1)
# The depth of a block. With few rows it is shallow, so that a panel is read while still in L1.
_DEEP, _SHALLOW, _FEW_ROWS = 2048, 128, 48
# So few register tiles do not repay packing, if a row of the operand has at most so many elements.
_FEW_TILES, _DENSE_ROW = 4, 512


def estimates(problem: Contraction, machine: Machine) -> list[tuple[float, Choice]]:
    """Every choice with its estimated cycles, the quickest first."""
    nest = Nest(problem)
    found = [entry for packed in (1, 0) for entry in _Product(nest, packed, machine).estimates()]
    return sorted(found, key=lambda entry: entry[0])


class _Product:
    """A batch of products of `m` by `depth` and `depth` by `n`. Input `packed` is the second."""

    def __init__(self, nest: Nest, packed: int, machine: Machine) -> None:
        self.nest, self.machine, self.costs = nest, machine, machine.core.gemm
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
        self.store_cycles = (
            self.costs.store_vector if stores_whole else self.costs.store_element * self.width
        )

    def _pack_cycles(self) -> float:
        """For one vector that is in cache."""
        roles = self.roles
        if roles.prepacked:
            return 0.0
        if self.nest.is_contiguous(roles.packed, roles.column_loops[-1]):
            return self.costs.copy
        gathering = self.width  # a cycle for each lane
        return gathering if roles.transposed is None else self.costs.transpose

    def estimates(self) -> Iterator[tuple[float, Choice]]:
        fits_in_place = self.roles.fits_in_place(self.nest, self.width)
        in_place = self.costs.in_place_dense if self.n <= _DENSE_ROW else self.costs.in_place_sparse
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

        crowding = 1 + self.costs.crowding * max(
            0.0, held / self.l2_elements - self.costs.roomy_share
        )
        multiplying = tiles * self._row_of_tiles(rows, vectors) * crowding
        rereading = (
            blocks
            * tiles
            * (self.costs.reread_start + rows * self.depth * self.costs.reread_element)
        )
        storing = self.m * self.row_vectors * self.store_cycles
        computing = self.batch * (multiplying + rereading + storing)

        all_blocks, cores = self.batch * blocks, self.machine.cores
        group = 1 if block_depth == self.depth else sharing(tiles, all_blocks, self.machine)
        parts = ceil_div(tiles, group)
        if self.batch < cores and blocks > 1:
            computing *= (
                blocks * panels * vectors / self.row_vectors
            )  # a narrow block is on one core
        fill, item = self._packing(held) / all_blocks, computing / all_blocks / parts
        return driver.cycles(self.machine, all_blocks, parts, fill, item)

    def _row_of_tiles(self, rows: int, vectors: int) -> float:
        """The cycles of the register tiles that cover `rows` rows of the result."""
        core = self.machine.core

        def tile(vectors: int) -> float:
            not_hidden = max(0, 1 - rows / self.costs.hiding_rows)
            waiting = self.costs.byte_from_l2 * vectors * self.machine.vector_bytes * not_hidden
            step = core.step(rows, vectors, core.vector_from_l2) + waiting
            return self.costs.tile_start + self.depth * step

        return driver.run_cycles(self.row_vectors, vectors, tile, self.is_static)

    def _packing(self, held: int) -> float:
        """The cycles to pack the whole operand, in blocks of `held` elements."""
        is_fetched_ahead = self.roles.is_matrix and held <= self.l2_elements * WAITING_ROOM
        is_cold = self.is_beyond_l2 and not self.roles.prepacked and not is_fetched_ahead
        return (
            (self.pack_cycles + self.costs.cold * is_cold)
            * self.depth
            * self.row_vectors
            * self.batch
        )
