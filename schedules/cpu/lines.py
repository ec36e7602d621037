"""Kernels that walk the middle axis of a tensor of the shape [outer, length, inner]."""

import math
from collections.abc import Iterator

from tvm import tirx

from tvm_ext.hardware.costs import THREADING_CYCLES
from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Primitive, accumulator_dtype
from tvm_ext.schedules.common.combining import combination
from tvm_ext.schedules.cpu.micro.registers import across_lanes
from tvm_ext.schedules.dsl.builder import SCALAR, Builder, Lanes, cast, constant, like
from tvm_ext.schedules.dsl.index import Index, ceil_div, is_const
from tvm_ext.schedules.dsl.kernel import Choice

_CHUNK = 64  # of the inner axis, in one work item
_CHAINS = 4  # independent accumulators, which hide the latency of a step
_RUN = 1024  # terms of a running float32 sum, after which it is carried into float64


class _Lines:
    def __init__(self, problem: Primitive, machine: Machine) -> None:
        (spec,) = problem.inputs
        self.k = k = Builder()
        self.data, self.output = k.parameter("data", spec), k.parameter("output", problem.output)
        self.outer, self.length, self.inner = k.sizes(spec.shape)
        self.dtype = "uint8" if spec.dtype == "bool" else accumulator_dtype(spec.dtype)
        self.width = machine.lanes(self.dtype)
        sizes = [size for size in spec.shape if isinstance(size, int)]
        self.threaded = math.prod(sizes) * 64 ** (3 - len(sizes)) > THREADING_CYCLES

    def each(self, vectors: bool = True) -> Iterator[tuple[Index, Index, Lanes]]:
        """Each line, or vector of lines: where it starts, and its number."""
        k, inner = self.k, self.inner
        chunk = _CHUNK if vectors and self.width > 1 and not is_const(inner, 1) else 1
        chunks = k.let(ceil_div(inner, chunk))
        for item in k.each(self.outer * chunks, self.threaded):
            row, part = k.unravel(item, [self.outer, chunks])
            count = k.piece(inner, chunk, part * chunk)
            for at, lanes in k.vectors(count, self.width) if chunk > 1 else [(0, SCALAR)]:
                column = k.let(part * chunk + at)
                yield k.let(row * self.length * inner + column), row * inner + column, lanes


def fold(problem: Primitive, machine: Machine, choice: Choice) -> tirx.PrimFunc:
    """The maximum, minimum or product of each line."""
    lines = _Lines(problem, machine)
    k, data, width = lines.k, lines.data, lines.width
    combine, identity = combination(problem["combine"], problem.output.dtype)
    is_contiguous = is_const(lines.inner, 1) and width > 1
    for start, number, lanes in lines.each():
        if not is_contiguous:
            total = k.variable(constant(identity, lines.dtype, lanes.width))
            for at in k.loop(lines.length):
                total.set(combine(total.value, k.let(data.load(start + at * lines.inner, lanes))))
            lines.output.store(number, total.value, lanes)
            continue
        chains = [k.variable(constant(identity, lines.dtype, width)) for _ in range(_CHAINS)]
        for first, count in k.runs(lines.length // width, _CHAINS):
            for n, chain in enumerate(chains[:count]):
                value = k.let(data.load(start + (first + n) * width, Lanes(width)))
                chain.set(combine(chain.value, value))
        for chain in chains[1:]:
            chains[0].set(combine(chains[0].value, chain.value))
        total = k.variable(across_lanes(k, chains[0].value, combine))
        for at in k.loop(lines.length % width):
            total.set(combine(total.value, k.let(data[start + lines.length - 1 - at])))
        lines.output[number] = total.value
    return k.finish()


def scan(problem: Primitive, machine: Machine, choice: Choice) -> tirx.PrimFunc:
    """The running sum or product along each line, in order."""
    lines = _Lines(problem, machine)
    k, (combine, identity) = lines.k, combination(problem["combine"], lines.dtype)
    is_short = isinstance(lines.length, int) and lines.length <= _RUN
    has_runs = problem["combine"] == "sum" and lines.dtype == "float32" and not is_short
    for start, _, lanes in lines.each():
        earlier = k.variable(constant(0, "float64", lanes.width)) if has_runs else None
        for run in k.loop(ceil_div(lines.length, _RUN) if earlier else 1):
            total = k.variable(constant(identity, lines.dtype, lanes.width))
            base = k.let(cast(earlier.value, lines.dtype)) if earlier else None
            for step in k.loop(
                k.piece(lines.length, _RUN, run * _RUN) if earlier else lines.length
            ):
                at, before = k.let(start + (run * _RUN + step) * lines.inner), k.let(total.value)
                total.set(combine(before, lines.data.load(at, lanes)))
                value = before if problem["exclusive"] else total.value
                lines.output.store(at, value if base is None else base + value, lanes)
            if earlier:
                earlier.add(cast(total.value, "float64"))
    return k.finish()


def locate(problem: Primitive, machine: Machine, choice: Choice) -> tirx.PrimFunc:
    """Where each line first has its maximum or minimum, or a NaN. An empty line gives 0."""
    lines = _Lines(problem, machine)
    k = lines.k
    kind = "int32" if isinstance(lines.length, int) and lines.length < 2**31 else "int64"
    for start, number, lanes in lines.each():
        best = k.variable(
            constant(combination(problem["combine"], lines.dtype)[1], lines.dtype, lanes.width)
        )
        place = k.variable(constant(0, kind, lanes.width))
        for at in k.loop(lines.length):
            value, old = k.let(lines.data.load(start + at * lines.inner, lanes)), k.let(best.value)
            wins = old < value if problem["combine"] == "max" else value < old
            here = like(place.value, 0) + cast(k.index(at), kind)
            new_best, new_place = (
                tirx.Select(wins, *x) for x in ((value, old), (here, place.value))
            )
            if "float" in lines.dtype:
                first_nan = tirx.Select(tirx.isnan(old), place.value, here)
                new_place = tirx.Select(tirx.isnan(value), first_nan, new_place)
                new_best = tirx.Select(tirx.isnan(value), value, new_best)
            place.set(new_place)
            best.set(new_best)
        lines.output.store(number, place.value, lanes)
    return k.finish()
