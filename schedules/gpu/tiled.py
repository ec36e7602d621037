"""The tiled matrix product behind convolutions and einsum.

A block stages a slice of each operand in shared memory, and each thread keeps a tile of sums in
registers. The next slices are loaded into registers while the current ones are multiplied. When
there are too few tiles to fill the device, the sum is split and a second kernel adds the parts.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from tvm_ext.problems import accumulator_dtype
from tvm_ext.schedules.common.register_tile import RegisterTile
from tvm_ext.schedules.dsl.builder import Lanes, Memory, constant, shuffle
from tvm_ext.schedules.dsl.index import Expr, Index, both, ceil_div, dot, minimum, row_major_strides
from tvm_ext.schedules.dsl.kernel import Choice
from tvm_ext.schedules.gpu import tensor_cores
from tvm_ext.schedules.gpu.builder import GpuBuilder, within

# From a step of the sum and an offset in its slice to an element, which is 0 past any edge.
Line = Callable[[Index, Index], Expr]
PADDING = 4  # spreads a transposed store over the banks of shared memory


class Matrices(Protocol):
    """One product of a batch. `exists` says whether a row or column is within the matrix."""

    steps: Index

    def row(self, index: Index, exists: Expr) -> Line: ...

    def column(self, index: Index, exists: Expr) -> Line: ...

    def locate(self, index: Index, is_row: bool) -> Sequence[Index]:
        """Whatever `write` needs to know of a row or a column."""

    def write(self, row: Sequence[Index], column: Sequence[Index], value: Expr) -> None: ...


@dataclass(frozen=True)
class Product:
    """`along_depth` says for the rows and the columns whether the sum runs along memory."""

    batch: Index
    rows: Index
    columns: Index
    elements: Index  # of all the results, from sizes alone
    dtype: str
    along_depth: tuple[bool, bool]
    matrices: Callable[[Index], Matrices]


class _Stage:
    """One operand's slice in shared memory, stored by step of the sum."""

    def __init__(self, k: GpuBuilder, dtype: str, span: int, size: int, along_depth: bool) -> None:
        self._k, self._span, self._size, self._along_depth = k, span, size, along_depth
        self.pitch = span + (tensor_cores.PADDING if dtype == "float16" else PADDING)
        self.memory = k.shared(size * self.pitch, dtype)
        zero = constant(0, accumulator_dtype(dtype))
        self._held = [k.variable(zero) for _ in range(0, span * size, k.threads)]

    def bind(self, thread: Index, first: Index, total: Index, line: Callable[..., Line]) -> None:
        """Neighbouring threads take neighbouring elements in memory."""
        k, lines, self._places = self._k, {}, []
        inner = self._size if self._along_depth else self._span
        outer = self._span * self._size // inner
        for n in range(len(self._held)):
            fast, slow = thread % inner, thread // inner + n * (k.threads // inner)
            at, offset = (slow, fast) if self._along_depth else (fast, slow)
            is_mine = slow < outer if k.threads > inner * outer else True
            key = n * self._along_depth
            if key not in lines:
                index = k.let(first + at)
                lines[key] = line(index, both(is_mine, within(index, total, self._span)))
            self._places.append((lines[key], offset, offset * self.pitch + at, is_mine))

    def fetch(self, step: Index) -> None:
        for held, (line, offset, _, is_mine) in zip(self._held, self._places):
            for _ in self._k.when(is_mine):
                held.set(line(step, offset))

    def publish(self) -> None:
        for held, (_, _, cell, is_mine) in zip(self._held, self._places):
            for _ in self._k.when(is_mine):
                self.memory[cell] = held.value


def multiply(k: GpuBuilder, product: Product, choice: Choice) -> None:
    side, splits, dtype = math.isqrt(k.threads), choice["splits"], product.dtype
    staged_dtype = "float16" if "tensor_cores" in choice else dtype
    totals = [k.let(product.rows), k.let(product.columns)]
    spans = [side * choice["rows"], side * choice["columns"]]
    grid = [k.let(product.batch), splits, *(k.let(ceil_div(*x)) for x in zip(totals, spans))]
    shape = [splits, grid[0], *totals]
    partial = k.workspace(splits * product.elements, dtype) if splits > 1 else None
    blocks = k.let(math.prod(grid))
    for _ in k.when(blocks > 0):
        for block, thread in k.launch(blocks):
            batch, split, *tile = k.unravel(block, grid)
            corner = [k.let(n * span) for n, span in zip(tile, spans)]
            matrices = product.matrices(batch)
            stages = [
                _Stage(k, staged_dtype, span, choice["slice"], along_depth)
                for span, along_depth in zip(spans, product.along_depth)
            ]
            for stage, *rest in zip(stages, corner, totals, (matrices.row, matrices.column)):
                stage.bind(thread, *rest)
            share = k.let(ceil_div(matrices.steps, splits))
            first = k.let(split * share)
            count = share if splits == 1 else k.let(minimum(share, matrices.steps - first))
            sums = _accumulate(k, choice, dtype, thread, stages, first, count)
            base = dot([split, batch], row_major_strides(shape))
            _write(k, matrices, sums, corner, totals, spans, partial, base)
    if partial:
        for item in k.each(math.prod(shape[1:])):
            batch, row, column = k.unravel(item, shape[1:])
            total, matrices = k.variable(constant(0, dtype)), product.matrices(batch)
            for split in k.loop(splits):
                total.add(partial[split * math.prod(shape[1:]) + item])
            matrices.write(matrices.locate(row, True), matrices.locate(column, False), total.value)


Sums = tuple[list[Index], list[Index], dict[tuple[int, int], Expr]]


def _accumulate(
    k: GpuBuilder,
    choice: Choice,
    dtype: str,
    thread: Index,
    stages: Sequence[_Stage],
    first: Index,
    count: Index,
) -> Sums:
    """The thread's rows and columns within the tile, and the sum for each pair of them."""
    side, rows, width = math.isqrt(k.threads), choice["rows"], 4 if dtype == "float32" else 1
    # A thread's columns come in fours, so that a row of threads reads contiguous shared memory.
    own_rows = [thread // side * rows + n for n in range(rows)]
    own_columns = [n // 4 * 4 * side + thread % side * 4 + n % 4 for n in range(choice["columns"])]
    registers = RegisterTile(k, rows, len(own_columns) // width, width, dtype)
    left, right = stages
    fragments = tensor_cores.Accumulator(k, thread) if "tensor_cores" in choice else None
    for _ in k.when(count > 0):
        for stage in stages:
            stage.fetch(first)
    for step in k.loop(count):
        for stage in stages:
            stage.publish()
        k.barrier()
        for _ in k.when(step + 1 < count):
            for stage in stages:
                stage.fetch(k.let(first + step + 1))
        if fragments:
            fragments.add(left.memory, right.memory, choice["slice"])
        for at in () if fragments else k.unrolled(choice["slice"]):
            registers.step(
                [left.memory[at * left.pitch + row] for row in own_rows],
                [
                    right.memory.load(at * right.pitch + n, Lanes(width))
                    for n in own_columns[::width]
                ],
            )
        k.barrier()
    if fragments:
        return own_rows, own_columns, fragments.sums(own_rows, own_columns)
    sums = {
        (row, column * width + lane): value if width == 1 else shuffle([value], [lane])
        for row, column, value in ((r, c, k.let(x)) for r, c, x in registers)
        for lane in range(width)
    }
    return own_rows, own_columns, sums


def _write(
    k: GpuBuilder,
    matrices: Matrices,
    sums: Sums,
    corner: Sequence[Index],
    totals: Sequence[Index],
    spans: Sequence[int],
    partial: Memory | None,
    base: Index,
) -> None:
    own_rows, own_columns, values = sums
    columns = [k.let(corner[1] + column) for column in own_columns]
    places = [() if partial else matrices.locate(column, False) for column in columns]
    for r, own in enumerate(own_rows):
        row = k.let(corner[0] + own)
        for _ in k.when(within(row, totals[0], spans[0])):
            place = () if partial else matrices.locate(row, True)
            for c, column in enumerate(columns):
                for _ in k.when(within(column, totals[1], spans[1])):
                    if partial:
                        partial[base + row * totals[1] + column] = values[r, c]
                    else:
                        matrices.write(place, places[c], values[r, c])
