"""Attention for a few queries over many keys, at the speed of memory.

A work item is a block of keys and values, with all the queries that read them: so heads that share
them read them once. Each item leaves a maximum, a sum and mixed values, and those are then joined.
"""

import math
import operator
from collections.abc import Iterator

from tvm import tirx

from tvm_ext.schedules.common.attention import Labels
from tvm_ext.schedules.cpu import driver
from tvm_ext.schedules.cpu.fused.attention_operands import Operands, Place
from tvm_ext.schedules.cpu.micro.registers import across_lanes, each_across_lanes
from tvm_ext.schedules.cpu.sinks.output import Strided
from tvm_ext.schedules.dsl import vector_math
from tvm_ext.schedules.dsl.builder import Builder, Lanes, Memory, constant, like, splat
from tvm_ext.schedules.dsl.index import (
    Index,
    as_expr,
    ceil_div,
    is_const,
    minimum,
    product,
    round_up,
)
from tvm_ext.schedules.dsl.parts import shared

MOST_ROWS = 24  # queries that read the same keys; more fill the lanes well enough
_KEYS = 64  # in a block, which stays in L1 for all the queries
_CHAINS = 8  # sums side by side, to cover the time of a multiply-add


def suits(labels: Labels) -> bool:
    """The keys are read along their depth or across, and the values along theirs."""
    _, keys, values, *_ = labels.terms
    return keys[-1] in (labels.depth, labels.key) and values[-1] == labels.value


class FewQueries:
    def __init__(self, io: Operands) -> None:
        self.k, self.io, labels = io.k, io, io.labels
        self._shared = [x for x in labels.batch if x not in labels.own]
        self._rows = io.k.let(product(io.size[x] for x in labels.own))
        self._blocks = io.k.let(ceil_div(io.size[labels.key], _KEYS))
        # A row of what an item leaves: the mixed values, then a vector for the maximum and the sum.
        self._values = round_up(io.size[labels.value], io.width)
        self._pitch = self._values + io.width

    def _queries(self, shared: list[Index]) -> Iterator[tuple[Index, Place]]:
        own, k = self.io.labels.own, self.k
        for row in k.loop(self._rows):
            place = k.unravel(row, [self.io.size[x] for x in own])
            yield row, dict(zip([*self._shared, *own], [*shared, *place]))

    def emit(self) -> None:
        k, io, labels = self.k, self.io, self.io.labels
        grid = [io.size[x] for x in self._shared]
        each = k.let(self._rows * self._pitch)
        left = k.scratch(product(grid) * self._blocks * each + 1, io.dtype, for_thread=False)
        for item in driver.items(k, [*grid, self._blocks]):
            *shared, block = item.tile
            first, count = k.let(block * _KEYS), k.piece(io.size[labels.key], _KEYS, block * _KEYS)
            corner = {**dict(zip(self._shared, shared)), labels.key: first}
            keys = io.keys.grid(k, corner, labels.key + labels.depth).as_arguments()
            values = io.values.grid(k, corner, labels.key + labels.value).as_arguments()
            scores = k.scratch(_KEYS, io.dtype)
            for row, place in self._queries(shared):
                query = io.queries.grid(k, place, labels.depth)
                start = item.number * each + row * self._pitch
                sizes = as_expr(count), io.size[labels.depth], io.size[labels.value]
                # The first query asks for the values, and the last for the next keys.
                _score(k, query.as_arguments(), keys, values, scores, sizes, as_expr(row), io.width)
                self._exponentiate(
                    scores, {**place, labels.key: first}, count, left, start + self._values
                )
                is_last = as_expr(row + 2 - self._rows)
                _mix(k, scores, values, keys, (left, as_expr(start)), sizes, is_last, io.width)
        for item in driver.items(k, grid):
            for row, place in self._queries(item.tile):
                self._join(
                    left, k.let(item.number * self._blocks * each + row * self._pitch), each, place
                )

    def _exponentiate(
        self, scores: Memory, place: Place, count: Index, left: Memory, at: Index
    ) -> None:
        k, io, width, key = self.k, self.io, self.io.width, self.io.labels.key
        corners = [k.let(x.offset(place)) for x in io.masks]
        steps = [x.strides[key] for x in io.masks]
        top, total = (k.variable(constant(x, io.dtype, width)) for x in (-math.inf, 0))
        for n in k.loop(ceil_div(count, width)):
            lanes = Lanes(width, as_expr(minimum(count - n * width, width)))
            offsets = [corner + n * width * step for corner, step in zip(corners, steps)]
            score = io.masking.apply(scores.load(n * width, Lanes(width)), lanes, offsets, steps)
            scores[n * width] = score = k.let(lanes.keep(k.let(score), -math.inf))
            top.set(tirx.max(top.value, score))
        left[at] = highest = k.let(across_lanes(k, top.value, tirx.max))
        shift = k.let(splat(vector_math.finite_or_zero(highest), width))
        for n in k.loop(ceil_div(count, width)):
            term = k.let(vector_math.exp_nonpositive(scores.load(n * width, Lanes(width)) - shift))
            scores[n * width] = term
            total.add(term)
        left[at + 1] = across_lanes(k, total.value, operator.add)

    def _join(self, left: Memory, start: Index, stride: Index, place: Place) -> None:
        k, io, width = self.k, self.io, self.io.width
        mixed = k.scratch(self._values, io.dtype)
        blocks = Strided(left, as_expr(start), [as_expr(stride), 1])
        _joined(k, blocks, as_expr(self._blocks), mixed, self._values, io.problem.zeroes_nan, width)
        output = io.output(place, io.labels.value)
        for at, lanes in k.vectors(io.size[io.labels.value], width):
            output.write(k, at, mixed.load(at, Lanes(width)), lanes)


Sizes = tuple[Index, int, int]  # the keys, their depth and the length of a value


def _fetch(k: Builder, tensor: Strided, key: Index, count: int, length: int) -> None:
    if is_const(tensor.strides[1], 1):
        for n in k.loop(count):
            tensor.memory.prefetch_run(
                k.let(tensor.start + (key + n) * tensor.strides[0]), length, 2
            )


@shared
def _score(
    k: Builder,
    query: Strided,
    keys: Strided,
    values: Strided,
    scores: Memory,
    sizes: Sizes,
    row: Index,
    width: int,
) -> None:
    (count, depth, length), zero = sizes, constant(0, scores.dtype, width)
    for n in k.loop(ceil_div(count, width)):
        first = k.let(n * width)
        for _ in k.when(row < 1):
            _fetch(k, values, first, width, length)
        if not is_const(keys.strides[1], 1):
            lanes = Lanes(width, minimum(count - first, width))
            totals = [k.variable(zero) for _ in range(4)]
            for step, run in k.runs(depth, len(totals)):
                for m, total in enumerate(totals[:run]):
                    key = keys.memory.load(keys.start + first + (step + m) * keys.strides[1], lanes)
                    total.add(
                        key
                        * splat(query.memory[query.start + (step + m) * query.strides[0]], width)
                    )
            scores[first] = sum((x.value for x in totals[1:]), totals[0].value)
            continue
        # Spare lanes repeat the last key.
        starts = [
            k.let(keys.start + minimum(first + m, count - 1) * keys.strides[0])
            for m in range(width)
        ]
        totals = [k.variable(zero) for _ in starts]
        for at, lanes in k.vectors(depth, width):
            step = query.strides[0]
            factor = k.let(lanes.keep(query.memory.load(query.start + at * step, lanes, step), 0))
            for start, total in zip(starts, totals):
                total.add(lanes.keep(keys.memory.load(start + at, lanes), 0) * factor)
        scores[first] = each_across_lanes(k, [x.value for x in totals], operator.add)


@shared
def _mix(
    k: Builder,
    weights: Memory,
    values: Strided,
    keys: Strided,
    target: tuple[Memory, Index],
    sizes: Sizes,
    is_last: Index,
    width: int,
) -> None:
    count, depth, length = sizes
    for first in range(0, length, _CHAINS * width):
        spans = [
            (at, Lanes(width, None if length - at >= width else length - at))
            for at in range(first, length, width)
        ]
        spans = spans[:_CHAINS]
        zero, side = constant(0, weights.dtype, width), _CHAINS // len(spans)
        totals = [[k.variable(zero) for _ in spans] for _ in range(side)]
        for key, run in k.runs(count, side):
            for _ in k.when(first == 0 and is_last > 0):
                _fetch(k, keys, key + count, run, depth)
            for n, sums in enumerate(totals[:run]):
                weight = k.let(splat(weights[key + n], width))
                start = k.let(values.start + (key + n) * values.strides[0])
                for (at, lanes), total in zip(spans, sums):
                    total.add(weight * values.memory.load(start + at, lanes))
        for (at, _), column in zip(spans, zip(*totals)):
            target[0][target[1] + at] = sum((x.value for x in column[1:]), column[0].value)


@shared
def _joined(
    k: Builder,
    blocks: Strided,
    count: Index,
    mixed: Memory,
    length: int,
    zeroes_nan: bool,
    width: int,
) -> None:
    memory, dtype = blocks.memory, mixed.dtype
    top, total = (k.variable(constant(x, dtype)) for x in (-math.inf, 0))
    for block in k.loop(count):
        top.set(tirx.max(top.value, memory[blocks.at(k, [block, length]).start]))
    shift = k.let(vector_math.finite_or_zero(top.value))
    for at, _ in k.vectors(length, width):
        mixed[at] = constant(0, dtype, width)
    for block in k.loop(count):
        start = blocks.at(k, [block]).start
        weight = k.let(vector_math.exp_nonpositive(memory[start + length] - shift))
        total.add(weight * memory[start + length + 1])
        for at, lanes in k.vectors(length, width):
            mixed[at] = mixed.load(at, lanes) + splat(weight, width) * memory.load(
                start + at, lanes
            )
    # With no keys the sum is empty, and so zero.
    scale = k.let(splat(tirx.Select(count > 0, like(shift, 1) / total.value, total.value), width))
    for at, lanes in k.vectors(length, width):
        mean, zero = k.let(mixed.load(at, lanes) * scale), like(scale, 0)
        mixed[at] = (
            tirx.Select(splat(total.value, width) > zero, mean, zero) if zeroes_nan else mean
        )
