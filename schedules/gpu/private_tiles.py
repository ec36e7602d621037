"""The tiled product for an OpenCL device that is a CPU: one work-item computes a whole tile.

Such a device runs a group's items one after another, and saves their registers at each barrier. So
here a group is one item, whose slices and sums lie in its private memory.
"""

import itertools
from collections.abc import Iterator, Sequence

from tvm_ext.schedules.common.register_tile import RegisterTile
from tvm_ext.schedules.dsl.builder import Lanes, Memory, constant
from tvm_ext.schedules.dsl.index import Index, ceil_div, minimum, round_up
from tvm_ext.schedules.dsl.kernel import Choice
from tvm_ext.schedules.gpu.builder import GpuBuilder
from tvm_ext.schedules.gpu.factors import Factor, Packed
from tvm_ext.schedules.gpu.folding import RUN
from tvm_ext.schedules.gpu.results import Target

# The sums in registers, which suit the sixteen of AVX2.
_ROWS, _VECTORS, _WIDTH = 4, 2, 8
_SPANS, _SLICES = (64, 32, 16), (64, 32, 16, 8, 4)
_COPY, _LINE = 40, 400  # an element and the start of a line, in the time of a multiply-add


def estimates(
    sizes: tuple[int, int, int], depth: int, repeats: int = 1
) -> list[tuple[float, Choice]]:
    """`sizes` are the batch, rows and columns. The sum goes `repeats` times over `depth`."""
    found: list[tuple[float, Choice]] = []
    for rows, columns, size in itertools.product(_SPANS, _SPANS, _SLICES):
        tiles = sizes[0] * ceil_div(sizes[1], rows) * ceil_div(sizes[2], columns)
        step = (rows * columns + _COPY * (rows + columns)) * size + _LINE * (rows + columns)
        choice = {"private": 1, "rows": rows, "columns": columns, "slice": size}
        found.append((tiles * step * repeats * round_up(depth, size) / size, choice))
    return sorted(found, key=lambda entry: entry[0])


def compute(
    k: GpuBuilder,
    factors: Sequence[Factor | Packed],
    steps: Index,
    target: Target,
    place: tuple[Sequence[Index], Sequence[Index]],
    choice: Choice,
    dtype: str,
) -> None:
    """`place` is the tile's corner, and the product's rows and columns."""
    (corner, totals), size, (height, width) = (
        place,
        choice["slice"],
        (choice["rows"], choice["columns"]),
    )
    counts = (height * size, size * width, height * width)
    left, right, sums = (k.scratch(count, dtype) for count in counts)
    for step in _steps(k, steps, sums, height * width):
        _copy(k, factors[0], (corner[0], height), (step, size), left, (size, 1))
        _copy(k, factors[1], (corner[1], width), (step, size), right, (1, width))
        for across, down in k.grid([width // (_VECTORS * _WIDTH), height // _ROWS]):
            tile, row = RegisterTile(k, _ROWS, _VECTORS, _WIDTH, dtype), down * _ROWS
            columns = [(across * _VECTORS + n) * _WIDTH for n in range(_VECTORS)]
            for at in k.loop(size):
                tile.step(
                    [left[(row + n) * size + at] for n in range(_ROWS)],
                    [right.load(at * width + column, Lanes(_WIDTH)) for column in columns],
                )
            for r, c, value in tile:
                cell = k.let((row + r) * width + columns[c])
                sums[cell] = sums.load(cell, Lanes(_WIDTH)) + value
    for column in k.loop(minimum(width, totals[1] - corner[1])):
        located = target.locate(k.index(corner[1] + column), False)
        for row in k.loop(minimum(height, totals[0] - corner[0])):
            where = target.locate(k.index(corner[0] + row), True)
            target.write(where, located, [sums[row * width + column]])


def _steps(k: GpuBuilder, steps: Index, sums: Memory, count: int) -> Iterator[Index]:
    """Starts `sums` at zero. Many steps go in runs, so that the sums keep their digits."""
    zero = constant(0, sums.dtype)
    for n in k.loop(count):
        sums[n] = zero
    if isinstance(steps, int) and steps <= RUN:
        yield from k.loop(steps)
        return
    earlier = k.scratch(count, sums.dtype)
    for run in k.loop(ceil_div(steps, RUN)):
        for n in k.loop(count):
            earlier[n] = sums[n]
            sums[n] = zero
        for step in k.loop(k.piece(steps, RUN, run * RUN)):
            yield k.let(run * RUN + step)
        for n in k.loop(count):
            sums[n] = sums[n] + earlier[n]


def _copy(
    k: GpuBuilder,
    factor: Factor | Packed,
    lines: tuple[Index, int],
    terms: tuple[Index, int],
    memory: Memory,
    strides: tuple[int, int],
) -> None:
    """`lines` is the first and their number, and `terms` the step and its length."""
    assert isinstance(factor, Factor)
    for n in k.loop(lines[1]):
        index = k.index(k.let(lines[0] + n))
        elements = factor.line(index, index < factor.total)(terms[0])
        for at in k.loop(terms[1]):
            memory[n * strides[0] + at * strides[1]] = factor.element(*elements(at))
