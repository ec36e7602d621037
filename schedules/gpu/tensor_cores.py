"""The inner loop of the tiled product on NVIDIA's tensor cores: float16 in, float32 sums.

Eight warps cover a tile of 64 by 64, each with two fragments of 16 by 16.
"""

from collections.abc import Sequence

from tvm import tirx

from tvm_ext.schedules.dsl.builder import Memory, constant
from tvm_ext.schedules.dsl.index import Expr, Index
from tvm_ext.schedules.gpu.builder import GpuBuilder

SIDE = 64
FRAGMENT = 16
# A row must be a multiple of 16 bytes, and this spreads the rows over the banks.
PADDING = 8
_SHAPE = (FRAGMENT,) * 3


class Accumulator:
    """Slices are stored by step of the sum, which is column-major for the left one."""

    def __init__(self, k: GpuBuilder, thread: Index) -> None:
        self._k = k
        self._row, self._column = thread // 64 * FRAGMENT, thread // 32 % 2 * 2 * FRAGMENT
        self._left, self._right, self._sums = (
            k.fragments(count * FRAGMENT**2, dtype, f"wmma.{role}")
            for count, dtype, role in (
                (1, "float16", "matrix_a"),
                (2, "float16", "matrix_b"),
                (2, "float32", "accumulator"),
            )
        )
        for n in range(2):
            self._emit(tirx.tvm_fill_fragment(self._sums, *_SHAPE, n, constant(0, "float32")))

    def add(self, left: Memory, right: Memory, depth: int) -> None:
        pitch = SIDE + PADDING
        for at in range(0, depth * pitch, FRAGMENT * pitch):
            source = left.access(at + self._row, "r")
            self._emit(
                tirx.tvm_load_matrix_sync(self._left, *_SHAPE, 0, source, pitch, "col_major")
            )
            for n in range(2):
                source = right.access(at + self._column + n * FRAGMENT, "r")
                self._emit(
                    tirx.tvm_load_matrix_sync(self._right, *_SHAPE, n, source, pitch, "row_major")
                )
                self._emit(
                    tirx.tvm_mma_sync(self._sums, n, self._left, 0, self._right, n, self._sums, n)
                )

    def sums(self, rows: Sequence[Index], columns: Sequence[Index]) -> dict[tuple[int, int], Expr]:
        """Which thread holds which sum is not defined, so they pass through shared memory."""
        pitch = SIDE + PADDING
        tile = self._k.shared(SIDE * pitch, "float32")
        for n in range(2):
            target = tile.access(self._row * pitch + self._column + n * FRAGMENT, "w")
            self._emit(
                tirx.tvm_store_matrix_sync(self._sums, *_SHAPE, n, target, pitch, "row_major")
            )
        self._k.barrier()
        return {
            (r, c): self._k.let(tile[row * pitch + column])
            for r, row in enumerate(rows)
            for c, column in enumerate(columns)
        }

    def _emit(self, call: Expr) -> None:
        self._k.emit(tirx.Evaluate(call))
