"""Keeps the rounding error of a Winograd kernel's output in proportion to its own window.

A transform spreads the error of its largest input over the whole tile. That would bury ordinary
values beside a mask of -1e9, and turn zeros into noise. So each output gets a factor: 0 if its
window holds only zeros, NaN if the tile's inputs dwarf the window's, and otherwise 1. The kernel
computes an output that is not finite from the definition.
"""

import math
from collections.abc import Iterable, Sequence

from tvm import tirx

from tvm_ext.problems import Convolution
from tvm_ext.schedules.cpu.conv.winograd_plan import Plan
from tvm_ext.schedules.cpu.registers import across_lanes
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

_DTYPE = "float32"
# How many times a tile's largest input may exceed a window's. The manual promises this.
_MAX_RANGE = 32


class Ranges:
    """For one thread's box. A position's peak is the largest magnitude among its channels."""

    def __init__(self, k: Builder, problem: Convolution, plan: Plan) -> None:
        self.k, self.kernel, self.axes, self.width = k, problem.kernel, plan.axes, plan.width
        *outer, inner = (axis.reach(n) for axis, n in zip(plan.axes, plan.box))
        inputs = [plan.images, *outer, inner + plan.width]  # a row's last vector runs over
        outputs = [plan.images, *(n * x.span * x.stride for x, n in zip(plan.axes, plan.box))]
        self.peak_strides, self.factor_strides = map(row_major_strides, (inputs, outputs))
        self.peaks, self.factors = (
            k.scratch(math.prod(shape) + plan.width, _DTYPE) for shape in (inputs, outputs)
        )
        self.marks = k.variable(0)  # the factors that are not 1; with none, the table is stale

    def start(self, images: Index) -> None:
        self.images = images
        self.marks.set(0)
        self._set_all(self.peaks, self.peak_strides, 0)

    def note(self, place: Sequence[Index], peaks: Expr) -> None:
        """The peaks of some channels, from `place` on along the last axis."""
        where = self.k.let(dot(place, self.peak_strides))
        self.peaks[where] = tirx.max(self.peaks.load(where, Lanes(self.width)), peaks)

    def judge(self, spans: Sequence[Index]) -> None:
        """Finds the factors. Most boxes need no look at their tiles, nor tiles at their outputs."""
        k, axes, strides = self.k, self.axes, self.peak_strides
        *rows, length = (k.let(axis.reach(n)) for axis, n in zip(axes, spans))
        for image in k.loop(self.images):
            vectors = (
                lanes.keep(self.peaks.load(dot((image, *row, at), strides), lanes), math.nan)
                for row in k.grid(rows)
                for at, lanes in k.vectors(length, self.width)
            )
            for _ in k.when(_dwarfs(*_extremes(k, vectors, self.width))):
                for tile in k.grid([n * axis.dilation for axis, n in zip(axes, spans)]):
                    self._judge_tile(image, [k.let(x.start(n)) for x, n in zip(axes, tile)])

    def apply(self, place: Sequence[Index], length: Index, row: Memory, start: Index) -> None:
        """Scales the outputs from `place` in the box on. Each is a vector of channels."""
        k, width = self.k, self.width
        for _ in k.when(self.marks.value > 0):
            first = k.let(dot(place, self.factor_strides))
            for at in k.loop(length):
                factor = k.let(self.factors[first + at])
                for _ in k.when(tirx.isnan(factor) | (factor < like(factor, 1))):
                    where = start + at * width
                    scaled = row.load(where, Lanes(width)) * tirx.Broadcast(factor, width)
                    row[where] = tirx.abs(scaled)  # a sum of zeros is not -0

    def _judge_tile(self, image: Index, corner: Sequence[Index]) -> None:
        k, axes = self.k, self.axes
        reach = [axis.pieces * axis.piece + axis.outputs - 1 for axis in axes]
        most, least = self._extremes_from(image, corner, reach)
        for _ in k.when(_dwarfs(most, least)):
            for phases in k.grid([axis.stride for axis in axes]):
                # A phase lacks its first tap if that would lie beyond the kernel.
                skips = [
                    k.let(minimum((phase + axis.stride * (axis.taps - 1)) // size, 1))
                    for axis, phase, size in zip(axes, phases, self.kernel)
                ]
                for output in k.grid([axis.outputs for axis in axes]):
                    places = [k.let(q + n * x.dilation) for q, n, x in zip(corner, output, axes)]
                    first = [q + n * x.dilation for q, n, x in zip(places, skips, axes)]
                    taps = [axis.taps - n for axis, n in zip(axes, skips)]
                    own, _ = self._extremes_from(image, first, taps)
                    for _ in k.when(_dwarfs(most, own)):
                        spread = [q * x.stride + n for q, x, n in zip(places, axes, phases)]
                        self._mark([image, *spread], own)

    def _mark(self, place: Sequence[Index], peak: Expr) -> None:
        for _ in self.k.when(self.marks.value < 1):
            self._set_all(self.factors, self.factor_strides, 1)
        self.marks.add(as_expr(1))
        factor = tirx.Select(like(peak, 0) < peak, like(peak, math.nan), like(peak, 0))
        self.factors[dot(place, self.factor_strides)] = factor

    def _extremes_from(
        self, image: Index, first: Sequence[Index], counts: Sequence[Index]
    ) -> tuple[Expr, Expr]:
        start = self.k.let(dot([image, *first], self.peak_strides))
        steps = [stride * x.dilation for stride, x in zip(self.peak_strides[1:], self.axes)]
        return _extremes(
            self.k, (self.peaks[start + dot(x, steps)] for x in self.k.grid(counts)), 1
        )

    def _set_all(self, table: Memory, strides: Sequence[int], value: float) -> None:
        for at in self.k.loop(ceil_div(self.images * strides[0], self.width)):
            table[at * self.width] = constant(value, _DTYPE, self.width)


def _extremes(k: Builder, peaks: Iterable[Expr], width: int) -> tuple[Expr, Expr]:
    """The largest and the smallest, without NaNs. `peaks` may emit loops as it is read."""
    most, least = (k.variable(constant(x, _DTYPE, width)) for x in (0, math.inf))
    for peak in map(k.let, peaks):
        most.set(tirx.Select(most.value < peak, peak, most.value))
        least.set(tirx.Select(peak < least.value, peak, least.value))
    return across_lanes(k, most.value, tirx.max), across_lanes(k, least.value, tirx.min)


def _dwarfs(large: Expr, small: Expr) -> Expr:
    return small * like(small, _MAX_RANGE) < large
