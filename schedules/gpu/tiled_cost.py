"""The tiles of a GPU's product of plain multiply-adds, and the estimate that ranks them.

Time is counted in multiply-adds of one thread. The costs are reasoned, and not fitted to timings.
"""

import itertools
import math
from collections.abc import Callable, Iterator

from tvm_ext.hardware.machine import Machine, item_bytes
from tvm_ext.schedules.dsl.index import ceil_div
from tvm_ext.schedules.dsl.kernel import Choice
from tvm_ext.schedules.gpu.multiply_adds import PADDING

# A thread's tile of sums, whose columns come in fours, and the terms of the sum in a slice.
_ROWS, _COLUMNS, _SLICES = (1, 2, 4, 8), (4, 8), (4, 8, 16)
# A side of 8 can mean 64 sums, which need a GPU with so many registers for a thread.
_MANY_REGISTERS = 128
# The elements of the next slices that a thread may hold in registers.
_MAX_FETCHED = 8
# The parts that a sum may be split into, each of at least so many slices.
_SPLITS, _MIN_SLICES = (1, 2, 4, 8, 16, 32), 4

_SHARED_READ = 1.5
_STAGING = 10  # an element, from global to shared memory
_BARRIERS = 40  # the two around each slice
_WRITE = 8  # a result
_LAUNCH, _ADD_PART = 3000, 12  # the kernel that adds the parts of a split sum


def estimates(
    machine: Machine,
    dtype: str,
    sizes: tuple[int, int, int],
    depth: Callable[[int], int],
) -> list[tuple[float, Choice]]:
    """Every choice with its estimated cycles.

    `sizes` are the batch, the rows and the columns. `depth` gives the sum's length for a slice's.
    """
    side, (batch, rows, columns) = math.isqrt(machine.threads), sizes  # threads form a square
    found: list[tuple[float, Choice]] = []
    for each_slice, tile in _tiles(machine, dtype):
        m, n, size = tile["rows"], tile["columns"], tile["slice"]
        slices = max(1, ceil_div(depth(size), size))
        tiles = max(1, batch * ceil_div(rows, side * m) * ceil_div(columns, side * n))
        for splits in (x for x in _SPLITS if x == 1 or x * _MIN_SLICES <= slices):
            block = ceil_div(slices, splits) * each_slice + _WRITE * m * n
            waves = max(1.0, tiles * splits / machine.cores)
            cycles = waves * block
            if splits > 1:
                cycles += _LAUNCH + _ADD_PART * splits * m * n * max(1, tiles / machine.cores)
            found.append((cycles, {**tile, "splits": splits}))
    return sorted(found, key=lambda entry: entry[0])


def _tiles(machine: Machine, dtype: str) -> Iterator[tuple[float, Choice]]:
    """The cycles of a slice, for each tile that registers and shared memory can hold."""
    side = math.isqrt(machine.threads)
    widest = 8 if item_bytes(dtype) <= 4 and machine.registers >= _MANY_REGISTERS else 4
    for m, n, size in itertools.product(_ROWS, _COLUMNS, _SLICES):
        shared_bytes = size * (side * (m + n) + 2 * PADDING) * item_bytes(dtype)
        fetched = size * (m + n) / side
        if max(m, n) <= widest and shared_bytes <= machine.shared_bytes and fetched <= _MAX_FETCHED:
            cycles = size * (m * n + _SHARED_READ * (m + n)) + _STAGING * fetched + _BARRIERS
            yield cycles, {"rows": m, "columns": n, "slice": size}
