"""A product of floats with constant weights of 2, 4 or 8 bits, which stay that narrow in memory.

Each lane of a panel is a column, and holds the levels of several steps of the sum in one word. A
few rows unpack them in registers, at the speed of memory. Many rows share a copy in floats.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tvm import te, tirx

from tvm_ext.hardware.machine import Machine
from tvm_ext.ir import blocks
from tvm_ext.problems import Elementwise, Primitive, TensorSpec
from tvm_ext.schedules.cpu import driver
from tvm_ext.schedules.cpu.micro import instructions
from tvm_ext.schedules.cpu.micro.product import Source, Tile, spaced, tile_product
from tvm_ext.schedules.cpu.sinks.output import Output, Strided, write
from tvm_ext.schedules.cpu.sinks.sums import Sums
from tvm_ext.schedules.dsl.builder import (
    Builder,
    Lanes,
    Memory,
    cast,
    constant,
    joined,
    like,
    splat,
    vector_type,
)
from tvm_ext.schedules.dsl.index import Expr, Index, as_expr, ceil_div, minimum, product, round_up
from tvm_ext.schedules.dsl.kernel import Choice, Kernel, Packing
from tvm_ext.schedules.dsl.parts import shared

_DTYPE, _WORD_BITS = "float32", 32
_FEW_ROWS = 4
_TILE_ROWS, _BLOCK_ROWS, _BLOCK_DEPTH = 6, 192, 768  # with many rows
_WHOLE_COLUMN = 256  # the block, if a column has one scale
_AHEAD_BYTES = 2048


class _Format(NamedTuple):
    bits: int
    block: int
    table: tuple[float, ...]
    width: int
    vectors: int  # in a panel
    permutes: bool  # one instruction looks up 16 floats

    @property
    def each(self) -> int:
        """The levels in a word."""
        return _WORD_BITS // self.bits

    @property
    def panel(self) -> int:
        return self.vectors * self.width

    def value(self, word: Expr, n: int) -> Expr:
        """Level `n` of each lane, less the middle one. Levels are stored in two's complement."""
        if self.bits == 4 and self.permutes:
            table = self.table or [(x ^ 8) - 8 for x in range(16)]
            floats = joined([constant(x, _DTYPE) for x in table])
            name, index = "llvm.x86.avx512.permvar.sf.512", word >> like(word, 4 * n)
            return tirx.call_llvm_pure_intrin(vector_type(_DTYPE, self.width), name, floats, index)
        if self.table:
            return _looked_up(self.table, word >> like(word, self.bits * n))
        raised = word << like(word, _WORD_BITS - self.bits * (n + 1))
        return cast(raised >> like(word, _WORD_BITS - self.bits), _DTYPE)


def _looked_up(table: Sequence[float], numbers: Expr) -> Expr:
    if len(table) == 1:
        return like(cast(numbers, _DTYPE), table[0])
    half = len(table) // 2
    is_high = (numbers & like(numbers, half)) > like(numbers, 0)
    return tirx.Select(
        is_high, _looked_up(table[half:], numbers), _looked_up(table[:half], numbers)
    )


class _Panel(NamedTuple):
    """Its weights from the block `first` on, counted over all panels."""

    form: _Format
    levels: Memory
    scales: Memory
    zeros: Memory | None
    first: Index

    def line(self, k: Builder, memory: Memory, block: Index) -> list[Expr]:
        start, form = (self.first + block) * self.form.panel, self.form
        return [
            k.let(memory.load(start + at, Lanes(form.width)))
            for at in range(0, form.panel, form.width)
        ]

    def steps(self, k: Builder, block: Index) -> Iterator[tuple[Index, int, list[Expr]]]:
        """Of a block: a word's first step, each level's number in it, and the unscaled values."""
        form = self.form
        middle, words = 2 ** (form.bits - 1), form.block // form.each
        zeros = (
            [k.let(x - like(x, middle)) for x in self.line(k, self.zeros, block)]
            if self.zeros
            else []
        )
        for word in k.loop(words):
            start = k.let(((self.first + block) * words + word) * form.panel)
            self.levels.prefetch_run(start + _AHEAD_BYTES // 4, form.panel)
            loaded = [
                k.let(self.levels.load(start + at, Lanes(form.width)))
                for at in range(0, form.panel, form.width)
            ]
            for n in range(form.each):
                values = [form.value(x, n) for x in loaded]
                values = [x - zero for x, zero in zip(values, zeros)] or values
                yield block * form.block + word * form.each, n, values


@shared
def _one_row(k: Builder, panel: _Panel, data: Strided, count: Index, sums: Strided) -> None:
    form, zero = panel.form, constant(0, _DTYPE, panel.form.width)
    totals = [k.variable(zero) for _ in range(form.vectors)]
    for block in k.loop(count):
        panel.scales.prefetch_run((panel.first + block + 4) * form.panel, form.panel)
        # Two sets of sums cover the time of a multiply-add.
        sets = [[k.variable(zero) for _ in totals] for _ in range(2)]
        for step, n, values in panel.steps(k, block):
            factor = k.let(splat(data.memory[data.start + step + n], form.width))
            for total, value in zip(sets[n % 2], values):
                total.add(factor * value)
        for total, a, b, scale in zip(totals, *sets, panel.line(k, panel.scales, block)):
            total.add((a.value + b.value) * scale)
    for n, total in enumerate(totals):
        sums.memory[sums.start + n * form.width] = total.value


@shared
def _unpack(k: Builder, panel: _Panel, count: Index, floats: Memory) -> None:
    form = panel.form
    for block in k.loop(count):
        scales = panel.line(k, panel.scales, block)
        for step, n, values in panel.steps(k, block):
            for vector, (value, scale) in enumerate(zip(values, scales)):
                floats[(step + n) * form.panel + vector * form.width] = value * scale


def build(problem: Primitive, machine: Machine, choice: Choice) -> Kernel:
    k, width = Builder(choice), machine.lanes(_DTYPE)
    (*outer, depth), columns = k.sizes(problem.inputs[0].shape), k.size(problem.output.shape[-1])
    permutes = width == 16 and "avx512f" in machine.features
    block = problem["block"] or min(_WHOLE_COLUMN, round_up(depth, 16))
    form = _Format(
        problem["bits"], block, problem["table"], width, machine.registers // 8, permutes
    )
    panels, count = ceil_div(columns, form.panel), ceil_div(depth, block)
    shapes = [(panels, count * block // form.each, form.panel), *[(panels, count, form.panel)] * 2]
    data = k.parameter("data", problem.inputs[0])
    levels, scales, *zeros = (
        k.parameter("weights", TensorSpec(shape, "int32" if x.dtype == "uint8" else x.dtype))
        for shape, x in zip(shapes, problem.inputs[1:])
    )
    output = Output(
        Elementwise(), [Strided(k.parameter("output", problem.output), 0, [columns, 1])]
    )
    rows = k.let(product(outer))
    for item in driver.items(k, [ceil_div(rows, _BLOCK_ROWS), panels]):
        first, number = k.let(item.tile[0] * _BLOCK_ROWS), item.tile[1]
        present = k.piece(rows, _BLOCK_ROWS, first)
        panel = _Panel(form, levels, scales, next(iter(zeros), None), as_expr(number * count))
        sums = Strided(k.scratch(_BLOCK_ROWS * form.panel, _DTYPE), 0, [form.panel, 1])
        source = Strided(data, first * depth, [depth, 1])
        for is_few in k.branches(rows <= _FEW_ROWS):
            (_few_rows if is_few else _many_rows)(k, panel, source, present, sums)
        extents = [present, k.piece(columns, form.panel, number * form.panel)]
        write(k, output.at(k, [first, number * form.panel]), sums, extents, width)
    packings = {n: _packing(problem, form, shapes[n - 1], n) for n in range(1, len(problem.inputs))}
    return Kernel(k.finish(), packings)


def _few_rows(k: Builder, panel: _Panel, data: Strided, rows: Index, sums: Strided) -> None:
    depth, form = data.strides[0], panel.form
    for row in k.loop(rows):
        source = data.at(k, [row])
        if depth % form.block:  # the last block reads on
            copy = k.scratch(round_up(depth, form.block) + form.width, _DTYPE)
            for at, _ in k.vectors(round_up(round_up(depth, form.block), form.width), form.width):
                copy[at] = constant(0, _DTYPE, form.width)
            for at, lanes in k.vectors(depth, form.width):
                copy.store(at, source.memory.load(source.start + at, lanes), lanes)
            source = Strided(copy, 0, [depth, 1])
        count = as_expr(ceil_div(depth, form.block))
        _one_row(k, panel, source.as_arguments(), count, sums.at(k, [row]).as_arguments())


def _many_rows(k: Builder, panel: _Panel, data: Strided, rows: Index, sums: Strided) -> None:
    depth, form = data.strides[0], panel.form
    chunk = round_up(_BLOCK_DEPTH, form.block)
    tile = Tile(instructions.plain(_DTYPE), form.width, 4)
    floats = k.scratch(chunk * form.panel, _DTYPE)
    columns = Source(floats, 0, spaced(form.vectors, form.width), [form.panel])
    for turn in k.loop(ceil_div(depth, chunk)):
        steps = k.piece(depth, chunk, turn * chunk)
        part = panel._replace(first=panel.first + turn * (chunk // form.block))
        _unpack(k, part, as_expr(ceil_div(steps, form.block)), floats)
        for run in k.loop(ceil_div(rows, _TILE_ROWS)):
            # Missing rows repeat the last.
            lines = [
                as_expr(minimum(run * _TILE_ROWS + n, rows - 1) * depth) for n in range(_TILE_ROWS)
            ]
            start = as_expr(run * _TILE_ROWS * form.panel)
            sink = Sums(
                sums.memory, start, range(_TILE_ROWS), form.panel, form.width, as_expr(turn)
            )
            tile_product(
                k,
                tile,
                Source(data.memory, data.start + turn * chunk, lines, [1]),
                columns,
                [as_expr(steps)],
                sink,
            )


def _packing(problem: Primitive, form: _Format, shape: Sequence[int], position: int) -> Packing:
    depth, columns = problem.inputs[0].shape[-1], problem.output.shape[-1]

    def pack(given: te.Tensor) -> te.Tensor:
        def element(panel: Expr, row: Expr, lane: Expr) -> Expr:
            column = tirx.min(panel * form.panel + lane, as_expr(columns) - 1)
            if position > 1:
                return given[column, tirx.min(row, given.shape[1] - 1)]
            word, sign = tirx.const(0, "int32"), 0 if form.table else 2 ** (form.bits - 1)
            for n in range(form.each):
                at = tirx.min(row * form.each + n, as_expr(depth) - 1)
                level = blocks.level(given, [column], at, form.bits, high_first=bool(form.table))
                word |= (level ^ sign) << (n * form.bits)
            return word

        return te.compute(shape, element, name="packed")

    return Packing(pack)
