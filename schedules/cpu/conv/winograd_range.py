"""Keeps the rounding error of a Winograd kernel's output in proportion to its own window.

A transform spreads the error of its largest input over the whole tile. That would bury ordinary
values beside a mask of -1e9, and turn zeros into noise. So each output gets a factor: 0 if its
window holds only zeros, NaN if the tile's inputs dwarf the window's, and otherwise 1. The kernel
computes an output that is not finite from the definition.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tvm import tirx

from tvm_ext.problems import Convolution
from tvm_ext.schedules.cpu.conv.winograd_plan import Plan
from tvm_ext.schedules.cpu.micro.registers import across_lanes
from tvm_ext.schedules.cpu.sinks.output import Strided
from tvm_ext.schedules.dsl.builder import Builder, Lanes, Memory, constant, like
from tvm_ext.schedules.dsl.index import (
    Expr,
    Index,
    as_expr,
    ceil_div,
    dot,
    minimum,
    row_major_strides,
)
from tvm_ext.schedules.dsl.parts import shared

_DTYPE = "float32"
# How many times a tile's largest input may exceed a window's. The manual promises this.
_MAX_RANGE = 32


class _Axis(NamedTuple):
    kernel: int
    stride: int
    taps: int
    outputs: int
    reach: int  # of a tile, in steps of `dilation`
    dilation: Index
    spans: Index
    inputs: Index


class Ranges:
    """For one thread's box. A position's peak is the largest magnitude among its channels."""

    def __init__(self, k: Builder, problem: Convolution, plan: Plan) -> None:
        self.k, self._kernel, self._axes, self._width = k, problem.kernel, plan.axes, plan.width
        outputs = [n * x.span * x.stride for x, n in zip(plan.axes, plan.box)]
        self._peaks, self._factors = (
            Strided(k.scratch(math.prod(x) + plan.width, _DTYPE), 0, row_major_strides(x))
            for x in ([plan.images, *plan.window], [plan.images, *outputs])
        )
        self.peaks = self._peaks.memory
        self._marks = k.scratch(1, "int64")  # factors that are not 1; with none, the table is stale

    def start(self, images: Index) -> None:
        self._marks[0] = as_expr(0)
        _set(self.k, self.peaks, as_expr(images * self._peaks.strides[0]), 0, self._width)

    def judge(self, extent: Sequence[Index]) -> None:
        """Finds the factors, for so many images and spans."""
        axes = [
            _Axis(
                *(size, x.stride, x.taps, x.outputs, x.pieces * x.piece + x.outputs - 1),
                *(as_expr(value) for value in (x.dilation, spans, x.reach(spans))),
            )
            for x, size, spans in zip(self._axes, self._kernel, extent[1:])
        ]
        peaks, factors = (x.as_arguments() for x in (self._peaks, self._factors))
        _judge(self.k, axes, as_expr(extent[0]), peaks, factors, self._marks, self._width)

    def apply(self, place: Sequence[Index], length: Index, row: Strided) -> None:
        """Scales the outputs from `place` in the box on. Each is whole vectors of channels."""
        for _ in self.k.when(self._marks[0] > 0):
            first = as_expr(dot(place, self._factors.strides))
            ends = (self._factors.memory, first), (row.memory, as_expr(row.start))
            _scale(self.k, *ends, as_expr(length), self._width, row.strides[0])


@shared
def _set(k: Builder, table: Memory, count: Index, value: float, width: int) -> None:
    for at in k.loop(ceil_div(count, width)):
        table[at * width] = constant(value, _DTYPE, width)


@shared
def _scale(
    k: Builder,
    factors: tuple[Memory, Index],
    row: tuple[Memory, Index],
    length: Index,
    width: int,
    cell: int,
) -> None:
    for first, lanes in k.vectors(length, width):
        few = lanes.keep(factors[0].load(factors[1] + first, Lanes(width)), 1)
        is_plain = tirx.call_llvm_pure_intrin("bool", "llvm.vector.reduce.and", few >= like(few, 1))
        for _ in k.when(tirx.Not(is_plain)):
            for at in k.loop(minimum(length - first, width)):
                factor = k.let(factors[0][factors[1] + first + at])
                for _ in k.when(tirx.isnan(factor) | (factor < like(factor, 1))):
                    for vector in k.loop(cell // width):
                        where = row[1] + (first + at) * cell + vector * width
                        scaled = row[0].load(where, Lanes(width)) * tirx.Broadcast(factor, width)
                        row[0][where] = tirx.abs(scaled)  # a sum of zeros is not -0


@shared
def _judge(
    k: Builder,
    axes: Sequence[_Axis],
    images: Index,
    peaks: Strided,
    factors: Strided,
    marks: Memory,
    width: int,
) -> None:
    """Most boxes need no look at their tiles, nor tiles at their outputs."""
    steps = [k.let(stride * x.dilation) for stride, x in zip(peaks.strides[1:], axes)]

    def extremes(corner: Sequence[Index], counts: Sequence[Index]) -> tuple[Expr, Expr]:
        start = peaks.at(k, corner).start
        return _extremes(k, (peaks.memory[start + dot(x, steps)] for x in k.grid(counts)), 1)

    def judge_outputs(image: Index, corner: Sequence[Index], most: Expr) -> None:
        for phases in k.grid([axis.stride for axis in axes]):
            # A phase lacks its first tap if that would lie beyond the kernel.
            skips = [
                k.let(minimum((phase + x.stride * (x.taps - 1)) // x.kernel, 1))
                for x, phase in zip(axes, phases)
            ]
            for output in k.grid([axis.outputs for axis in axes]):
                places = [k.let(q + n * x.dilation) for q, n, x in zip(corner, output, axes)]
                first = [q + n * x.dilation for q, n, x in zip(places, skips, axes)]
                own, _ = extremes([image, *first], [x.taps - n for x, n in zip(axes, skips)])
                for _ in k.when(_dwarfs(most, own)):
                    for _ in k.when(marks[0] < 1):
                        _set(k, factors.memory, images * factors.strides[0], 1, width)
                    marks[0] = as_expr(1)
                    spread = [q * x.stride + n for q, x, n in zip(places, axes, phases)]
                    factor = tirx.Select(like(own, 0) < own, like(own, math.nan), like(own, 0))
                    factors.memory[dot([image, *spread], factors.strides)] = factor

    for image in k.loop(images):
        vectors = (
            lanes.keep(peaks.memory.load(dot((image, *row, at), peaks.strides), lanes), math.nan)
            for row in k.grid([axis.inputs for axis in axes[:-1]])
            for at, lanes in k.vectors(axes[-1].inputs, width)
        )
        for _ in k.when(_dwarfs(*_extremes(k, vectors, width))):
            for tile in k.grid([n for axis in axes for n in (axis.spans, axis.dilation)]):
                pairs = zip(axes, tile[::2], tile[1::2])
                corner = [k.let(span * x.outputs * x.dilation + n) for x, span, n in pairs]
                most, least = extremes([image, *corner], [axis.reach for axis in axes])
                for _ in k.when(_dwarfs(most, least)):
                    judge_outputs(image, corner, most)


def _extremes(k: Builder, peaks: Iterable[Expr], width: int) -> tuple[Expr, Expr]:
    """The largest and the smallest, without NaNs. `peaks` may emit loops as it is read."""
    most, least = (k.variable(constant(x, _DTYPE, width)) for x in (0, math.inf))
    for peak in map(k.let, peaks):
        most.set(tirx.Select(most.value < peak, peak, most.value))
        least.set(tirx.Select(peak < least.value, peak, least.value))
    return across_lanes(k, most.value, tirx.max), across_lanes(k, least.value, tirx.min)


def _dwarfs(large: Expr, small: Expr) -> Expr:
    return small * like(small, _MAX_RANGE) < large
