"""Products of float32 in 16-bit integers, with scales under which no sum can overflow.

A sum of products is at most the product of the two factors' norms. So each row of the data, and
each column of the weights, is scaled to a norm that keeps the sum inside 32 bits.
"""

import math
import operator
from typing import NamedTuple

from tvm import te, tirx

from tvm_ext.schedules.common.register_tile import RegisterTile
from tvm_ext.schedules.cpu.micro.registers import each_across_lanes
from tvm_ext.schedules.cpu.sinks.output import Strided
from tvm_ext.schedules.cpu.sinks.sums import Sums
from tvm_ext.schedules.dsl.builder import (
    Builder,
    Lanes,
    Memory,
    cast,
    constant,
    like,
    splat,
    vector_type,
    width_of,
)
from tvm_ext.schedules.dsl.index import Expr, Index, ceil_div
from tvm_ext.schedules.dsl.parts import shared

_LARGEST = 32_700  # of an element, and the norm of a row of data
# Data is magnified before it is squared, so that norms from 1e-27 to 1e10 are right. A larger one
# gives an infinite scale, and so outputs that are not finite.
_MAGNIFIED, _LEAST_SQUARE = 2.0**30, 1e-36


def weights(exact: te.Tensor) -> te.Tensor:
    """From [..., steps, columns] to pairs of steps, and a last pair with each scale's bits."""
    *outer, depth, columns = map(int, exact.shape)
    rounding = math.sqrt(depth) / 2  # the most that it adds to a norm
    norm = (2**31 - 1) / (_LARGEST + 1 + rounding) - rounding - 1

    def total(*index: Expr) -> Expr:
        step = te.reduce_axis((0, depth))
        value = exact[(*index[:-1], step, index[-1])]
        return te.sum(value * value, step)

    def peak(*index: Expr) -> Expr:
        step = te.reduce_axis((0, depth))
        return te.max(tirx.abs(exact[(*index[:-1], step, index[-1])]), step)

    totals, peaks = (te.compute((*outer, columns), x, name=x.__name__) for x in (total, peak))

    def element(*index: Expr) -> Expr:
        *place, row, cell = index
        flat = row % 2 * columns + cell
        column, half = (*place, flat // 2), flat % 2
        scale = tirx.max(tirx.sqrt(totals[column]) / norm, peaks[column] / _LARGEST)
        scale = tirx.max(scale, like(scale, 1e-37))
        scale = tirx.Select(tirx.isnan(totals[column]), totals[column], scale).astype("float32")
        step = tirx.min(row // 2 * 2 + half, depth - 1)
        level = tirx.nearbyint(exact[(*place, step, column[-1])] / scale.astype("float64"))
        bits = tirx.reinterpret("int32", scale) >> (16 * half).astype("int32")
        return tirx.Select(row < depth, level.astype("int32"), bits).astype("int16")

    return te.compute((*outer, depth + 2, columns), element, name="packed")


@shared
def quantise(
    k: Builder,
    source: Strided,
    target: Memory,
    scales: Strided,
    grid: tuple[Index, Index, int],
    width: int,
) -> None:
    """`source` is a grid of groups, rows and vectors. `target` gets the same offsets.

    The scales of a group's rows lie side by side, and may be overrun by a vector.
    """
    groups, rows, vectors = grid
    inverses = k.scratch(width, "float32")
    for group, turn in k.grid([groups, ceil_div(rows, width)]):
        start = source.at(k, [group, turn * width]).start
        squares = [k.variable(constant(0, "float32", width)) for _ in range(width)]
        for vector in k.loop(vectors):
            for n, total in enumerate(squares):
                at = start + vector * source.strides[2] + n * width
                value = source.memory.load(at, Lanes(width))
                value = k.let(value * like(value, _MAGNIFIED))
                total.add(value * value)
        square = each_across_lanes(k, [x.value for x in squares], operator.add)
        norm = tirx.sqrt(square + like(square, _LEAST_SQUARE))
        scale = k.let(norm * like(norm, 1 / (_MAGNIFIED * _LARGEST)))
        scales.memory[scales.at(k, [group, turn * width]).start] = scale
        inverses[0] = like(scale, 1) / scale
        for n in k.loop(k.piece(rows, width, turn * width)):
            inverse = k.let(splat(inverses[n], width))
            for vector in k.loop(vectors):
                at = k.let(start + vector * source.strides[2] + n * width)
                target[at] = cast(_rounded(source.memory.load(at, Lanes(width)) * inverse), "int16")


def _rounded(value: Expr) -> Expr:
    """Adding 1.5 * 2^23 leaves the nearest integer in the low bits."""
    return tirx.reinterpret(vector_type("int32", width_of(value)), value + like(value, 3 << 22))


class Scaled(NamedTuple):
    """A sink for integer sums. The columns' scales are the bits at `last` in `packed`."""

    sums: Sums
    scales: Memory
    first: Index
    packed: Memory
    last: Index

    def from_row(self, first: Index) -> "Scaled":
        return self._replace(sums=self.sums.from_row(first), first=self.first + first)

    def take(self, k: Builder, registers: RegisterTile) -> None:
        for row, column, value in registers:
            width = width_of(value)
            bits = self.packed.load(self.last + 2 * column * width, Lanes(2 * width))
            scale = tirx.reinterpret(vector_type("float32", width), bits)
            value = cast(value, "float32") * splat(self.scales[self.first + row], width)
            self.sums.memory[self.sums.cell(row, column)] = value * scale
