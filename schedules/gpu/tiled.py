"""The tiled matrix product behind convolutions and einsum.

A block computes one tile, with multiply-adds or on tensor cores. When there are too few tiles to
fill the device, the sum is split and a second kernel adds the parts.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from tvm_ext.hardware.machine import Machine
from tvm_ext.schedules.dsl.builder import Memory
from tvm_ext.schedules.dsl.index import Expr, Index, ceil_div, minimum
from tvm_ext.schedules.dsl.kernel import Choice
from tvm_ext.schedules.gpu import multiply_adds, private_tiles, results
from tvm_ext.schedules.gpu.builder import GpuBuilder
from tvm_ext.schedules.gpu.cores import cost
from tvm_ext.schedules.gpu.cores import multiplier as tensor_cores
from tvm_ext.schedules.gpu.cores.copies import Route
from tvm_ext.schedules.gpu.cores.tile import SIDE, Tile
from tvm_ext.schedules.gpu.factors import Factor, Multiplier, Packed
from tvm_ext.schedules.gpu.results import Order, Target


class Matrices(Target, Protocol):
    """One product of a batch."""

    steps: Index

    def factors(self) -> list[Factor | Packed]:
        """The rows and the columns."""


@dataclass(frozen=True)
class Product:
    """Its sizes come from the tensors' alone, and not from `let`."""

    batch: Index
    rows: Index
    columns: Index
    dtype: str
    order: Order
    matrices: Callable[[Index], Matrices]


def builder(machine: Machine, choice: Choice) -> GpuBuilder:
    if "private" in choice:
        return GpuBuilder(replace(machine, threads=1))
    return GpuBuilder(machine, choice.get("warps", 0))


def multiplier(k: GpuBuilder, thread: Index, choice: Choice, dtype: str) -> Multiplier:
    if "tensor_cores" in choice:
        return tensor_cores.multiplier(k, thread, Tile.of(choice))
    return multiply_adds.multiplier(k, thread, choice, dtype)


def multiply(k: GpuBuilder, product: Product, choice: Choice, routes: Sequence[Route] = ()) -> None:
    """Tensor cores need the `routes` that the factors will take."""
    splits, dtype = choice.get("splits", 1), product.dtype
    side = SIDE if routes else math.isqrt(k.threads)
    shape = [product.batch, product.rows, product.columns]
    partial = k.workspace(splits * math.prod(shape), dtype) if splits > 1 else None
    count, *totals = shape = [k.let(size) for size in shape]
    spans = [side * choice["rows"], side * choice["columns"]]
    grid = [count, splits, *(k.let(ceil_div(*x)) for x in zip(totals, spans))]
    blocks = k.let(math.prod(grid))
    for _ in k.when(blocks > 0):
        for block, thread in k.launch(
            blocks, cost.planned(Tile.of(choice), routes) if routes else 0
        ):
            batch, split, *tile = k.unravel(block, grid)
            corner = [k.let(n * span) for n, span in zip(tile, spans)]
            matrices = product.matrices(batch)
            if "private" in choice:
                factors, place = matrices.factors(), (corner, totals)
                private_tiles.compute(k, factors, matrices.steps, matrices, place, choice, dtype)
                continue
            share = k.let(ceil_div(matrices.steps, splits))
            first = k.let(split * share)
            steps = share if splits == 1 else k.let(minimum(share, matrices.steps - first))
            sums = multiplier(k, thread, choice, dtype)(matrices.factors(), corner, first, steps)
            target: Target = matrices
            if partial:
                target = _Part(partial, k.let((split * count + batch) * totals[0]), totals[1])
            writer = results.Writer(k, target, corner, totals, spans)
            if routes:
                writer.in_order(thread, sums, Order() if partial else product.order)
            else:
                writer.as_held(sums)
    if partial:
        _add_parts(k, product, shape, partial, splits)


@dataclass(frozen=True)
class _Part:
    """Where one part of a split sum waits."""

    memory: Memory
    first_row: Index
    columns: Index

    def locate(self, index: Index, is_row: bool) -> Sequence[Index]:
        return [(self.first_row + index) * self.columns if is_row else index]

    def write(self, row: Sequence[Index], column: Sequence[Index], values: Sequence[Expr]) -> None:
        (self.memory[row[0] + column[0]],) = values


def _add_parts(
    k: GpuBuilder, product: Product, shape: Sequence[Index], partial: Memory, splits: int
) -> None:
    (count, rows, columns), together = shape, product.order.rows
    for item in k.each(math.prod(shape)):
        batch, line, column, n = k.unravel(item, [count, rows // together, columns, together])
        row, matrices = k.let(line * together + n), product.matrices(batch)
        first = k.let((batch * rows + row) * columns + column)
        parts = [partial[first + split * math.prod(shape)] for split in range(splits)]
        total = k.let(functools.reduce(operator.add, parts))
        matrices.write(matrices.locate(row, True), matrices.locate(column, False), [total])
