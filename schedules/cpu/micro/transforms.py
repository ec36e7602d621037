"""Winograd's transforms, of tiles whose points are each a vector of channels."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tvm_ext.schedules.common import winograd
from tvm_ext.schedules.common.winograd import Form
from tvm_ext.schedules.dsl.builder import Builder, Lanes, Memory, constant
from tvm_ext.schedules.dsl.index import Expr, Index, as_expr, dot, row_major_strides
from tvm_ext.schedules.dsl.parts import shared

# Positions in `winograd.matrices`: the transforms of the sums, of the weights and of the data.
BACK, _WEIGHTS, FORWARD = 0, 1, 2


class Points(NamedTuple):
    """`strides` lead from point to point of a tile, and `moves` from tile to tile of a grid."""

    memory: Memory
    start: Index
    strides: Sequence[Index]
    moves: Sequence[Index] = ()

    def offset(self, place: Sequence[Index]) -> Index:
        return self.start + dot(place, self.strides)


def transform(
    k: Builder,
    side: int,
    forms: Sequence[Form],
    ends: tuple[Points, Points],
    grid: Sequence[Index],
    width: int,
    axes: int,
) -> None:
    """Applies one of the matrices to a grid of tiles with `axes` axes, from end to end."""
    sizes = [outputs + taps - 1 for outputs, taps in forms]
    room, *strides = (x * width for x in row_major_strides([1, *sizes]))
    passes = [Points(k.scratch(room, "float32"), 0, strides) for size in sizes if size > 1][1:]
    # The points of a tile with several axes would need more addresses than there are registers.
    stride = as_expr if axes == 1 else k.let
    source, target = (
        Points(x.memory, as_expr(x.start), [*map(stride, x.strides)], [*map(as_expr, x.moves)])
        for x in ends
    )
    _transform(k, side, tuple(forms), [source, *passes, target], [*map(as_expr, grid)], width)


@shared
def _transform(
    k: Builder,
    side: int,
    forms: Sequence[Form],
    stages: list[Points],
    grid: list[Index],
    width: int,
) -> None:
    for tile in k.grid(grid):
        sizes = [outputs + taps - 1 for outputs, taps in forms]
        placed = [x._replace(start=k.let(x.start + dot(tile, x.moves))) for x in stages]
        active = [n for n, size in enumerate(sizes) if size > 1]
        for n, read, written in zip(active, placed, placed[1:]):
            matrix = winograd.matrices(*forms[n])[side]
            for others in k.grid([*sizes[:n], *sizes[n + 1 :]]):
                places = [[*others[:n], at, *others[n:]] for at in range(sizes[n])]
                values = [read.memory.load(read.offset(place), Lanes(width)) for place in places]
                for place, value in zip(places, winograd.combine(matrix, values, k.let)):
                    written.memory[written.offset(place)] = value
            sizes[n] = len(matrix)


@shared
def transform_weights(
    k: Builder,
    forms: Sequence[Form],
    taps: int,
    packed: Points,
    points: Points,
    grid: list[Index],
    width: int,
) -> None:
    """Along one axis. `packed` has the stride of a tap, and `points` of a piece and of a point."""
    piece = math.prod(form[1] for form in forms)
    for place in k.grid(grid):
        here, there = (
            x._replace(start=k.let(x.start + dot(place, x.moves))) for x in (packed, points)
        )
        values = [packed.memory.load(here.offset([n]), Lanes(width)) for n in range(taps)]
        values += [constant(0, "float32", width)] * (-taps % piece)
        for number, first in enumerate(range(0, taps, piece)):
            for n, value in enumerate(_points_of(k, forms, values[first:][:piece])):
                points.memory[there.offset([number, n])] = value


def _points_of(k: Builder, forms: Sequence[Form], taps: Sequence[Expr]) -> Iterator[Expr]:
    (outer, *inner), run = forms, len(taps) // forms[0][1]
    matrix = winograd.matrices(*outer)[_WEIGHTS]
    columns = [winograd.combine(matrix, taps[n::run], k.let) for n in range(run)]
    for row in zip(*columns):
        yield from _points_of(k, inner, row) if inner else row
