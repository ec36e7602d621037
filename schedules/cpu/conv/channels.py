"""Convolution with output channels along the vector lanes and broadcast inputs.

A register tile takes any positions, across rows and across the batch, so a tiny image wastes no
lane and shares each pass over the weights with its neighbours. The price is a transpose on the way
out.
"""

from collections.abc import Iterator

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Convolution
from tvm_ext.schedules.cpu.conv.frame import CHANNELS_AHEAD, Frame
from tvm_ext.schedules.cpu.conv.geometry import Geometry
from tvm_ext.schedules.cpu.lookahead import Lookahead
from tvm_ext.schedules.cpu.micro.product import spaced
from tvm_ext.schedules.cpu.micro.registers import interleave
from tvm_ext.schedules.cpu.sinks.output import Strided
from tvm_ext.schedules.cpu.sinks.sums import Sums
from tvm_ext.schedules.dsl.builder import Builder, Lanes, Memory
from tvm_ext.schedules.dsl.index import (
    Index,
    as_expr,
    ceil_div,
    dot,
    minimum,
    product,
    round_up,
    row_major_strides,
)
from tvm_ext.schedules.dsl.kernel import Choice, Kernel
from tvm_ext.schedules.dsl.parts import shared

_FEW_POSITIONS = 64


def is_tiny(geometry: Geometry) -> bool:
    """Whether the first pass over the weights is too much of the time to wait for them."""
    return bool(product(geometry.nominal_outputs()) <= _FEW_POSITIONS * product(geometry.phases))


def build(problem: Convolution, machine: Machine, choice: Choice) -> Kernel:
    geometry = Geometry(problem)
    width, vectors = machine.lanes(geometry.dtype), choice["vectors"]
    channels = vectors * width
    frame = Frame(geometry, machine, {"unroll": 4, **choice}, channels, problem.inputs[1].dtype)
    k, walk, (*outer_phases, inner_phases) = frame.k, frame.walk, geometry.phases
    line_stride = (round_up(frame.plane_bound * inner_phases, width) // width + 1 | 1) * width
    lead, length = geometry.depth * channels // product(geometry.phases), choice["positions"]
    for tile, (block,) in frame.items():
        # The sums lie by output and then channel, and the lines by channel and then output.
        sums = k.scratch((line_stride + length * inner_phases) * channels, geometry.dtype)
        lines = k.scratch(channels * line_stride, geometry.dtype)
        places = k.scratch(frame.plane_bound, "int64")
        count, *dense = map(k.let, row_major_strides([1, *tile.extent]))
        for position in k.grid(tile.extent):
            places[dot(position, dense)] = as_expr(dot(position, walk.pitches))
        # Each phase's weights are fetched, at an even pace, while the phase before it runs.
        later = frame.weights_start(tile, block) + lead
        pace = ceil_div(channels, ceil_div(count, length))
        ahead = [Lookahead.paced(k, frame.weights, frame.tile.unroll, later, pace)] * is_tiny(
            geometry
        )
        for outer in k.loop(product(outer_phases)):
            for inner in k.loop(inner_phases):
                window, weights, depth = frame.sources(tile, block, outer * inner_phases + inner)
                weights = weights._replace(lines=spaced(vectors, width))
                for first, rows in _runs(k, count, length):
                    offsets = [k.let(places[minimum(first + n, count - 1)]) for n in range(rows)]
                    start = as_expr((first * inner_phases + inner) * channels)
                    sink = Sums(sums, start, range(rows), inner_phases * channels, width)
                    inputs = window._replace(lines=offsets)
                    frame.multiply(k, frame.tile, inputs, weights, depth, sink, ahead)
            squares = as_expr(ceil_div(count * inner_phases, width))
            _transpose(k, sums, lines, squares, line_stride, vectors, width)
            phase, (first, present) = k.unravel(outer, outer_phases), frame.channels(tile, block)
            extents = [present, *(walk.extent_in_phase(tile, *x) for x in enumerate(phase))]
            output, _ = frame.output(tile, first, [0] * len(dense), [*phase, 0])
            finished = Strided(lines, 0, [line_stride, *(x * inner_phases for x in dense[:-1]), 1])
            later = CHANNELS_AHEAD * frame.out_strides[1]
            frame.write(k, output, finished, [*extents, frame.row_length(tile)], width, later)
    return frame.finish()


@shared
def _transpose(
    k: Builder, sums: Memory, lines: Memory, squares: Index, stride: Index, vectors: int, width: int
) -> None:
    channels = vectors * width
    for block, column in k.grid([squares, vectors]):
        corner = k.let(block * width * channels + column * width)
        square = [sums.load(corner + n * channels, Lanes(width)) for n in range(width)]
        for n, vector in enumerate(interleave(k, square)):
            lines[(column * width + n) * stride + block * width] = vector


def _runs(k: Builder, count: Index, length: int) -> Iterator[tuple[Index, int]]:
    """If the count is symbolic, the last run is filled up: one position alone reads all weights."""
    if isinstance(count, int):
        yield from k.runs(count, length)
    else:
        yield from ((n * length, length) for n in k.loop(ceil_div(count, length)))
