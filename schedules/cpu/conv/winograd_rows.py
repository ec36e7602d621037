"""A Winograd kernel's rows of outputs: transposed, and computed again where they are not finite."""

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from tvm import tirx

from tvm_ext.problems import Convolution, Elementwise
from tvm_ext.schedules.common.elementwise import evaluate
from tvm_ext.schedules.cpu.conv.winograd_weights import Plain
from tvm_ext.schedules.cpu.micro.registers import across_lanes, interleave, pairwise
from tvm_ext.schedules.cpu.sinks.output import Strided
from tvm_ext.schedules.dsl.builder import Builder, Lanes, Memory, constant, like
from tvm_ext.schedules.dsl.index import Expr, Index, as_expr, ceil_div, dot, minimum
from tvm_ext.schedules.dsl.parts import shared


def turned(
    k: Builder, results: Memory, start: Index, lines: Strided, length: Index, width: int
) -> Expr:
    """Makes a line for each channel of `length` vectors. Gives whether any value is not finite."""
    total = k.scratch(1, "float32")
    _turn(k, results, as_expr(start), lines, as_expr(length), total, width)
    return _is_not_finite(total[0])


@shared
def _turn(
    k: Builder,
    results: Memory,
    start: Index,
    lines: Strided,
    length: Index,
    total: Memory,
    width: int,
) -> None:
    poison = k.variable(constant(0, "float32", width))
    for square in k.loop(ceil_div(length, width)):
        at = square * width
        cells = [results.load(start + (at + n) * width, Lanes(width)) for n in range(width)]
        for n, line in enumerate(transposed := interleave(k, cells)):
            lines.memory[n * lines.strides[0] + at] = line
        added = pairwise(k, transposed, operator.add)
        poison.add(Lanes(width, minimum(length - at, width)).keep(added, 0))
    total[0] = across_lanes(k, poison.value, operator.add)


def any_not_finite(k: Builder, results: Memory, start: Index, count: Index, width: int) -> Expr:
    """Among `count` elements, a whole number of vectors."""
    total = k.scratch(1, "float32")
    _add_up(k, results, as_expr(start), as_expr(count // width), total, width)
    return _is_not_finite(total[0])


@shared
def _add_up(
    k: Builder, results: Memory, start: Index, vectors: Index, total: Memory, width: int
) -> None:
    chains = [k.variable(constant(0, "float32", width)) for _ in range(4)]
    for first, count in k.runs(vectors, len(chains)):
        for n in range(count):
            chains[n].add(results.load(start + (first + n) * width, Lanes(width)))
    added = pairwise(k, [x.value for x in chains], operator.add)
    total[0] = across_lanes(k, added, operator.add)


class _Axis(NamedTuple):
    kernel: Index
    stride: Index
    dilation: Index
    pad: Index
    size: Index


def repair(
    k: Builder,
    problem: Convolution,
    data: Strided,
    weights: Plain,
    lines: Strided,
    first: Sequence[Index],
    extents: Sequence[Index],
) -> None:
    """`lines` has `extents` channels and positions, from the output's element `first` on.

    Whatever the layout, `first` and the grid of `data` have the channels as their second axis.
    """
    fields = problem.kernel, problem.strides, problem.dilations, problem.pads
    axes = [_Axis(*map(as_expr, x)) for x in zip(*fields, k.sizes(problem.in_size))]
    counts = [as_expr(n) for n in (*extents, problem.in_channels)]
    form, first = (problem.transposed, problem.prologue), [*map(as_expr, first)]
    data, lines = (Strided(x, as_expr(y), [*map(as_expr, z)]) for x, y, z in (data, lines))
    _repair(k, form, axes, data, weights, lines, first, counts)


@shared
def _repair(
    k: Builder,
    form: tuple[bool, Elementwise],
    axes: Sequence[_Axis],
    data: Strided,
    weights: Plain,
    lines: Strided,
    first: Sequence[Index],
    counts: Sequence[Index],
) -> None:
    transposed, prologue = form
    for lane, at in k.grid(counts[:2]):
        cell = k.let(lines.start + dot([lane, at], lines.strides))
        for _ in k.when(_is_not_finite(lines.memory[cell])):
            total, outputs = k.variable(constant(0, "float32")), [*first[2:-1], first[-1] + at]
            for taps in k.grid([axis.kernel for axis in axes]):
                positions, exists = [], tirx.Not(tirx.isnan(total.value))
                for axis, output, tap in zip(axes, outputs, taps):
                    reach = tap * axis.dilation - axis.pad
                    spread = k.let(output - reach if transposed else output + reach)
                    positions.append(k.let(spread // axis.stride) if transposed else spread)
                    exists &= tirx.EQ(positions[-1] * axis.stride, spread)
                    exists &= (positions[-1] >= 0) & (positions[-1] < axis.size)
                for _ in k.when(exists):
                    start = data.at(k, [first[0], 0, *positions]).start
                    weight = k.let(weights.locate(first[1] + lane, taps))
                    for source in k.loop(counts[2]):
                        value = evaluate(k, prologue, data.memory[start + source * data.strides[1]])
                        total.add(value * weights.memory[weight + source * weights.source])
            lines.memory[cell] = total.value


def _is_not_finite(value: Expr) -> Expr:
    return tirx.isnan(value) | (tirx.abs(value) >= like(value, math.inf))
