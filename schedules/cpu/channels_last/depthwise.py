"""A channels-last depthwise convolution, which reads its input in place.

A run of neighbouring outputs shares the loads of its columns. An output whose window crosses the
left or right border is computed alone, from the taps that lie inside. Bytes are multiplied as
float32, which holds these short sums exactly.
"""

import math
from collections.abc import Iterator, Sequence

from tvm import te, tirx

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Convolution, TensorSpec
from tvm_ext.schedules.cpu import driver
from tvm_ext.schedules.cpu.channels_last.arguments import Arguments
from tvm_ext.schedules.cpu.conv.geometry import weight_at
from tvm_ext.schedules.dsl.builder import Builder, Lanes, Variable, cast, constant, splat
from tvm_ext.schedules.dsl.index import (
    Expr,
    Index,
    ceil_div,
    clamp,
    dot,
    minimum,
    product,
    row_major_strides,
)
from tvm_ext.schedules.dsl.kernel import Choice, Kernel, Packing

MAX_EXACT_TAPS = (1 << 24) // 255**2
_HELD_TAPS = 7  # a wider kernel's weights do not stay in registers
CHUNK = 256  # outputs of a row in one work item


def interior(problem: Convolution, in_size: Index, out_size: Index) -> tuple[Index, Index]:
    """The range of a row's outputs whose windows lie inside the input."""
    stride, pad, span = problem.strides[-1], problem.pads[-1], (problem.kernel[-1] - 1)
    first = clamp(ceil_div(pad, stride), 0, out_size)
    last = (in_size - 1 + pad - span * problem.dilations[-1]) // stride
    return first, clamp(last + 1, first, out_size)


def build(problem: Convolution, machine: Machine, choice: Choice) -> Kernel:
    return _Depthwise(problem, machine.lanes("float32"), choice).build()


class _Depthwise:
    def __init__(self, problem: Convolution, width: int, choice: Choice) -> None:
        self.k, self._problem = Builder(choice), problem
        self._width, self._run, self._fetches = width, choice["positions"], choice["fetch"]
        self._channels, self._taps = problem.out_channels, math.prod(problem.kernel)
        self._packed = (ceil_div(self._channels, width), self._taps, width)
        specs = {1: TensorSpec(self._packed, problem.inputs[1].dtype)}
        self.io = Arguments(self.k, problem, specs)
        self._output = self.io.output()
        self._in_size = self.k.sizes(self._problem.in_size)

    def build(self) -> Kernel:
        k, problem = self.k, self._problem
        *outer, length = sizes = k.sizes([problem.batch, *problem.out_size])
        inner = [k.let(x) for x in interior(self._problem, self._in_size[-1], length)]
        cycles = product(sizes) * self._channels * self._taps // self._width
        for item in driver.items(k, [*outer, ceil_div(length, CHUNK)], cycles=cycles):
            *row, chunk = item.tile
            self._aim(row, k.let(dot(row, row_major_strides(sizes))))
            start = k.let(chunk * CHUNK)
            stop = k.let(start + k.piece(length, CHUNK, start))
            first, end = (k.let(clamp(bound, start, stop)) for bound in inner)
            run = min(self._run, end - first) if isinstance(end - first, int) else self._run
            # The last run overlaps the one before it. Too few for a run go with the border's.
            end = end if isinstance(end - first, int) else self._enough(first, end)
            for n in k.loop(ceil_div(end - first, run) if run else 0):
                self._outputs(k.let(clamp(first + n * run, first, end - run)), run)
            for n in k.loop((stop - start) - (end - first)):
                self._outputs(k.let(start + n + clamp(start + n - first + 1, 0, 1) * (end - first)))
        return Kernel(k.finish(), {1: Packing(self._pack)})

    def _enough(self, first: Index, end: Index) -> Index:
        return self.k.let(first + (end - first) * clamp(end - first - self._run + 1, 0, 1))

    def _aim(self, row: Sequence[Index], target: Index) -> None:
        """Lists the rows of the input that a row of the output reads, with their first taps."""
        k, problem, (batch, *place) = self.k, self._problem, row
        strides = row_major_strides([*self._in_size, self._channels])
        self._target, self._count = target, k.variable(0)
        self._rows = k.scratch(2 * math.prod(problem.kernel[:-1]), "int64")
        for taps in k.grid(problem.kernel[:-1]):
            at = [
                k.index(n * stride + tap * dilation - pad)
                for n, tap, stride, dilation, pad in zip(
                    place, taps, problem.strides, problem.dilations, problem.pads
                )
            ]
            inside = [(n >= 0) & (n < size) for n, size in zip(at, self._in_size)]
            for _ in k.when(tirx.all(*inside) if inside else True):
                source = batch * strides[0] * self._in_size[0] + dot(at, strides)
                self._rows[2 * self._count.value] = k.index(source)
                first = dot(taps, row_major_strides(problem.kernel))
                self._rows[2 * self._count.value + 1] = k.index(first)
                self._count.add(1)

    def _outputs(self, first: Index, run: int | None = None) -> None:
        """A run of interior outputs, or without `run` any one output."""
        k, problem, io, width = self.k, self._problem, self.io, self._width
        column = k.let(first * problem.strides[-1] - problem.pads[-1])
        taps: tuple[Index, Index] = (0, problem.kernel[-1])
        if run is None:
            reaches = (-column, self._in_size[-1] - column)
            low, high = (k.let(clamp(ceil_div(x, problem.dilations[-1]), *taps)) for x in reaches)
            taps = (low, high)
        count, is_direct = run or 1, io.is_short or run is None
        places = [self._output.at(k, self._target + first + n) for n in range(count * is_direct)]
        for channel, lanes in k.vectors(self._channels, width):
            sums = [k.variable(constant(0, "float32", width)) for _ in range(count)]
            if run and self._fetches:
                self._fetch_next(first + run, channel)
            self._accumulate(sums, column, taps, k.let(channel), lanes)
            for place, total in zip(places, sums):
                place.write(k, channel, self._finished(total.value, channel), lanes)
            if not is_direct:
                held = k.scratch(count * width, "float32")
                for n, total in enumerate(sums):
                    held[n * width] = total.value
                for n in k.loop(count):
                    value = self._finished(held.load(n * width, Lanes(width)), channel)
                    self._output.at(k, self._target + first + n).write(k, channel, value, lanes)

    def _fetch_next(self, first: Index, channel: Index) -> None:
        """Each vector of channels asks for its share of what the next run is first to touch."""
        k, problem, run = self.k, self._problem, self._run
        column, span = first * problem.strides[-1] - problem.pads[-1], run * problem.strides[-1]
        for row in k.loop(minimum(self._count.value, problem.strides[0])):
            start = self._rows[2 * (self._count.value - 1 - row)] + column * self._channels
            self.io.data.prefetch_run(k.let(start + channel * span), span * self._width)
        start = (self._target + first) * self._channels + channel * run
        self._output.output.tensors[-1].memory.prefetch_run(k.let(start), run * self._width)

    def _accumulate(
        self,
        sums: list[Variable],
        column: Index,
        taps: tuple[Index, Index],
        channel: Index,
        lanes: Lanes,
    ) -> None:
        k, stride, dilation = self.k, self._problem.strides[-1], self._problem.dilations[-1]
        for row in k.loop(self._count.value):
            source = k.let(self._rows[2 * row] + column * self._channels + channel)
            start = k.let(channel * self._taps + self._rows[2 * row + 1] * self._width)
            for first, count in self._tap_runs(*taps):
                weights = [
                    self._weight(start + (first + n) * self._width, channel) for n in range(count)
                ]
                readers: dict[int, list[tuple[Variable, Expr]]] = {}
                for n, total in enumerate(sums):
                    for tap, weight in enumerate(weights):
                        readers.setdefault(n * stride + tap * dilation, []).append((total, weight))
                for at in sorted(readers):
                    value = self._value(source + (first * dilation + at) * self._channels, lanes)
                    for total, weight in readers[at]:
                        total.add(value * weight)

    def _tap_runs(self, first: Index, end: Index) -> Iterator[tuple[Index, int]]:
        length = _HELD_TAPS if isinstance(end - first, int) else 1
        for n, count in self.k.runs(end - first, length):
            yield first + n, count

    def _value(self, offset: Index, lanes: Lanes) -> Expr:
        value = self.io.data.load(offset, lanes)
        if self._problem.quantisation:
            zero = splat(cast(self.io.data_zero[0], "int32"), self._width)
            value = cast(cast(value, "int32") - zero, "float32")
        return self.k.let(value)

    def _weight(self, offset: Index, channel: Index) -> Expr:
        value = self.io.weights.load(offset, Lanes(self._width))
        if self._problem.quantisation:
            zero = self.io.weights_zero.load(channel, Lanes(self._width))
            value = cast(cast(value, "int32") - zero, "float32")
        return self.k.let(value)

    def _finished(self, sums: Expr, channel: Index) -> Expr:
        if not self._problem.quantisation:
            return sums
        return cast(sums, "int32") + self.io.bias.load(channel, Lanes(self._width))

    def _pack(self, weights: te.Tensor) -> te.Tensor:
        def element(vector: Expr, tap: Expr, lane: Expr) -> Expr:
            channel = tirx.min(vector * self._width + lane, self._channels - 1)
            return weight_at(self._problem, weights, (channel, 0, 0), tap)

        return te.compute(self._packed, element, name="packed")
