"""Attention with many queries.

Queries lie along the lanes, so keys and values are broadcast from where they are, in any layout,
and the softmax needs no sum across lanes. Keys come in blocks, under a running maximum.
"""

import math
from collections.abc import Sequence

from tvm import tirx

from tvm_ext.schedules.cpu import driver
from tvm_ext.schedules.cpu.fused.attention_operands import Operands
from tvm_ext.schedules.cpu.micro.product import Source, multiply, spaced
from tvm_ext.schedules.cpu.micro.registers import interleave
from tvm_ext.schedules.cpu.sinks.output import Strided, write
from tvm_ext.schedules.cpu.sinks.sums import Rescaled, Sums
from tvm_ext.schedules.cpu.sources import panels
from tvm_ext.schedules.dsl import vector_math
from tvm_ext.schedules.dsl.builder import Lanes, Memory, constant, like
from tvm_ext.schedules.dsl.index import Index, as_expr, ceil_div, minimum, product, round_up


class ManyQueries:
    def __init__(self, io: Operands) -> None:
        self.k, self.io, self.labels, self.size = io.k, io, io.labels, io.size
        self.dtype, self.width, self.vectors = io.dtype, io.width, io.choice["vectors"]
        self.whole, self.panel = Lanes(self.width), self.vectors * self.width

    def emit(self) -> None:
        k, io, labels, panel = self.k, self.io, self.labels, self.panel
        zero = constant(0, self.dtype, self.width)
        depth, length, block = self.size[labels.depth], self.size[labels.key], io.choice["keys"]
        work, queries = product(k.sizes(io.problem.work)), self.size[labels.query]
        grid = [*(self.size[x] for x in labels.batch), k.let(ceil_div(queries, panel))]
        for item in driver.items(k, grid, cycles=work // (4 * self.width)):
            *batch, number = item.tile
            self._place = dict(zip([*labels.batch, labels.query], [*batch, k.let(number * panel)]))
            self._count = k.piece(queries, panel, number * panel)
            packed = k.scratch(depth * panel, self.dtype)
            scores = k.scratch(block * panel, self.dtype)
            rows = round_up(self.size[labels.value], self.width)
            mixed, state = k.scratch(rows * panel, self.dtype), k.scratch(3 * panel, self.dtype)
            source = io.queries.grid(k, self._place, labels.depth)
            for at, _ in k.vectors(panel, self.width):
                lanes = panels.evenly(at, self._count, io.queries.strides[labels.query])
                panels.pack(k, source, lanes, Strided(packed, at, [panel]), [depth], self.width)
            for at in k.loop(rows * self.vectors):
                mixed[at * self.width] = zero
            # For each query: the maximum, the sum, and the factor by which the maximum shrank it.
            for at in range(0, panel, self.width):
                state[at], state[panel + at] = like(zero, -math.inf), zero
            for part in k.loop(ceil_div(length, block)):
                first, count = k.let(part * block), k.piece(length, block, part * block)
                corner = {**self._place, labels.key: first}
                keys = io.keys.grid(k, corner, labels.key + labels.depth)
                self._product(keys, [count, depth], packed, scores, None)
                self._exponentiate(scores, state, first, count)
                values = io.values.grid(k, corner, labels.value + labels.key)
                self._product(values, [self.size[labels.value], count], scores, mixed, state)
            self._write(mixed, state)

    def _line(self, memory: Memory, row: Index) -> list[tirx.Expr]:
        return [
            memory.load(row * self.panel + at, self.whole)
            for at in range(0, self.panel, self.width)
        ]

    def _product(
        self,
        source: Strided,
        sizes: Sequence[Index],
        panel: Memory,
        sums: Memory,
        decays: Memory | None,
    ) -> None:
        """A grid of keys or values by the steps of the sum, times a panel of queries."""
        k, (pitch, move) = self.k, map(self.k.let, source.strides)
        columns = Source(panel, 0, spaced(self.vectors, self.width), [self.panel])
        for first, count in k.runs(sizes[0], self.io.choice["rows"]):
            rows = Source(source.memory, source.start + first * pitch, spaced(count, pitch), [move])
            target = Sums(sums, as_expr(first * self.panel), range(count), self.panel, self.width)
            sink = Rescaled(target, decays, 2 * self.panel) if decays else target
            multiply(k, self.io.tile, rows, columns, sizes[1:], sink)

    def _exponentiate(self, scores: Memory, state: Memory, first: Index, count: Index) -> None:
        k, labels, panel, width = self.k, self.labels, self.panel, self.width
        masks = [x.strides for x in self.io.masks]
        corners = [k.let(x.offset(self._place)) for x in self.io.masks]
        steps = [x[labels.query] for x in masks]
        before = [k.let(x) for x in self._line(state, 0)]
        tops = [k.variable(x) for x in before]
        starts = [k.let(minimum(at, self._count - 1)) for at in range(0, panel, width)]
        for key in k.loop(count):
            for n, (score, top) in enumerate(zip(self._line(scores, key), tops)):
                lanes = Lanes(width, as_expr(minimum(self._count - starts[n], width)))
                offsets = [
                    corner + (first + key) * x[labels.key] + starts[n] * x[labels.query]
                    for corner, x in zip(corners, masks)
                ]
                score = k.let(self.io.masking.apply(score, lanes, offsets, steps))
                scores[key * panel + n * width] = score
                top.set(tirx.max(top.value, score))
        shifts = [k.let(vector_math.finite_or_zero(top.value)) for top in tops]
        totals = [k.variable(like(shift, 0)) for shift in shifts]
        for key in k.loop(count):
            for n, score in enumerate(self._line(scores, key)):
                term = k.let(vector_math.exp_nonpositive(score - shifts[n]))
                scores[key * panel + n * width] = term
                totals[n].add(term)
        for n, total in enumerate(self._line(state, 1)):
            decay = k.let(vector_math.exp_nonpositive(before[n] - shifts[n]))
            state[panel + n * width] = total * decay + totals[n].value
            state[n * width], state[2 * panel + n * width] = tops[n].value, decay

    def _write(self, mixed: Memory, state: Memory) -> None:
        k, labels, width = self.k, self.labels, self.width
        size = self.size[labels.value]
        output = self.io.output(self._place, labels.query + labels.value)
        pitch = round_up(size, width)
        rows = Strided(k.scratch(width * pitch, self.dtype), 0, [pitch, 1])
        for vector in k.loop(ceil_div(self._count, width)):
            total = k.let(state.load(self.panel + vector * width, self.whole))
            # With no keys the sum is empty, and so zero.
            has_keys = as_expr(self.size[labels.key]) > 0
            scale = k.let(tirx.Select(has_keys, like(total, 1) / total, total))
            for square in k.loop(pitch // width):
                cells = ((square * width + n) * self.panel + vector * width for n in range(width))
                means = [mixed.load(x, self.whole) * scale for x in cells]
                if self.io.problem.zeroes_nan:
                    zero = like(total, 0)
                    means = [tirx.Select(total > zero, mean, zero) for mean in means]
                for n, row in enumerate(interleave(k, means)):
                    rows.memory[n * pitch + square * width] = row
            extents = [k.piece(self._count, width, vector * width), size]
            write(k, output.at(k, [vector * width]), rows, extents, width)
