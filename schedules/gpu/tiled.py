"""The tiled matrix product behind convolutions and einsum.

A block computes one tile, with multiply-adds or on tensor cores. When there are too few tiles to
fill the device, the sum is split and a second kernel adds the parts.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from tvm_ext.schedules.dsl.builder import Memory, constant
from tvm_ext.schedules.dsl.index import Expr, Index, ceil_div, dot, minimum, row_major_strides
from tvm_ext.schedules.dsl.kernel import Choice
from tvm_ext.schedules.gpu import multiply_adds, tensor_cores
from tvm_ext.schedules.gpu.builder import GpuBuilder, within
from tvm_ext.schedules.gpu.factors import Factor, Multiplier, Sums
from tvm_ext.schedules.gpu.formats import SPLIT_TF32


class Matrices(Protocol):
    """One product of a batch."""

    steps: Index

    def factors(self, totals: Sequence[Index]) -> list[Factor]:
        """The rows and the columns, of which there are so many."""

    def locate(self, index: Index, is_row: bool) -> Sequence[Index]:
        """Whatever `write` needs to know of a row or a column."""

    def write(self, row: Sequence[Index], column: Sequence[Index], value: Expr) -> None: ...


@dataclass(frozen=True)
class Product:
    batch: Index
    rows: Index
    columns: Index
    elements: Index  # of all the results, from sizes alone
    dtype: str
    matrices: Callable[[Index], Matrices]


def multiplier(k: GpuBuilder, thread: Index, choice: Choice, dtype: str) -> Multiplier:
    if "tensor_cores" in choice:
        return tensor_cores.Multiplier(k, thread, choice)
    return multiply_adds.multiplier(k, thread, choice, dtype)


def multiply(k: GpuBuilder, product: Product, choice: Choice) -> None:
    side, splits, dtype = math.isqrt(k.threads), choice["splits"], product.dtype
    totals = [k.let(product.rows), k.let(product.columns)]
    spans = [side * choice["rows"], side * choice["columns"]]
    grid = [k.let(product.batch), splits, *(k.let(ceil_div(*x)) for x in zip(totals, spans))]
    shape = [splits, grid[0], *totals]
    partial = k.workspace(splits * product.elements, dtype) if splits > 1 else None
    blocks = k.let(math.prod(grid))
    resident = 1 if choice.get("tensor_cores") == SPLIT_TF32 else 0
    for _ in k.when(blocks > 0):
        for block, thread in k.launch(blocks, resident):
            batch, split, *tile = k.unravel(block, grid)
            corner = [k.let(n * span) for n, span in zip(tile, spans)]
            matrices = product.matrices(batch)
            share = k.let(ceil_div(matrices.steps, splits))
            first = k.let(split * share)
            count = share if splits == 1 else k.let(minimum(share, matrices.steps - first))
            sums = multiplier(k, thread, choice, dtype)(
                matrices.factors(totals), corner, first, count
            )
            base = dot([split, batch], row_major_strides(shape))
            _write(k, matrices, sums, corner, totals, spans, partial, base)
    if partial:
        for item in k.each(math.prod(shape[1:])):
            batch, row, column = k.unravel(item, shape[1:])
            total, matrices = k.variable(constant(0, dtype)), product.matrices(batch)
            for split in k.loop(splits):
                total.add(partial[split * math.prod(shape[1:]) + item])
            matrices.write(matrices.locate(row, True), matrices.locate(column, False), total.value)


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
