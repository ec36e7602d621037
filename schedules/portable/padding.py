"""Pads the last axis. The middle is copied in vectors, which a formula's conditions prevent."""

from tvm import tirx

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Primitive
from tvm_ext.schedules.dsl.builder import splat
from tvm_ext.schedules.dsl.index import Expr, ceil_div, clamp, maximum, product
from tvm_ext.schedules.dsl.kernel import Choice
from tvm_ext.schedules.gpu.builder import builder_for

_CHUNK = 4096


def source(mode: str, at: Expr, size: Expr, before: Expr, after: Expr) -> tuple[Expr, Expr]:
    """The input position that an output takes, and whether it exists. Negative pads crop first."""
    if mode == "constant":
        return at - before, tirx.all(at >= before, at - before < size)
    first = maximum(-before, 0)
    length, at = size - first - maximum(-after, 0), at - before - first
    if mode == "edge":
        return first + clamp(at, 0, length - 1), length > 0
    period = maximum(length if mode == "wrap" else 2 * length - 2, 1)
    outside = at % period if mode == "wrap" else tirx.min(at % period, period - at % period)
    return first + tirx.if_then_else(tirx.all(at >= 0, at < length), at, outside), length > 0


def build(problem: Primitive, machine: Machine, choice: Choice) -> tirx.PrimFunc:
    """From the data and the value to fill with. The pad after follows from the output's size."""
    k, dtype = builder_for(machine), problem.output.dtype
    data, fill = (k.parameter("input", spec) for spec in problem.inputs)
    output, (*outer, length) = k.parameter("output", problem.output), k.sizes(problem.output.shape)
    size, before = k.index(k.size(problem.inputs[0].shape[-1])), problem["before"]
    chunk = 1 if machine.is_gpu else _CHUNK
    extents = [k.let(product(outer)), k.let(ceil_div(length, chunk))]
    for item in k.each(product(extents)):
        row, part = k.unravel(item, extents)
        start = k.let(part * chunk)
        stop = k.let(start + k.piece(length, chunk, start))
        first, end = start, start
        if not machine.is_gpu:
            first, end = (k.let(clamp(x, start, stop)) for x in (before, before + size))
            for at, lanes in k.vectors(end - first, machine.lanes(dtype)):
                value = data.load(row * size + first + at - before, lanes)
                output.store(row * length + first + at, value, lanes)
        for n in k.loop((stop - start) - (end - first)):
            at = k.index(k.let(start + n + clamp(start + n - first + 1, 0, 1) * (end - first)))
            pads = (k.index(x) for x in (before, length - size - before))
            place, exists = source(problem["mode"], at, size, *pads)
            output[row * length + at] = tirx.if_then_else(exists, data[row * size + place], fill[0])
    return k.finish()


def of_rows(problem: Primitive, machine: Machine, choice: Choice) -> tirx.PrimFunc:
    """As `build`, on a CPU, along the axis before the last."""
    k, width = builder_for(machine), machine.lanes(problem.output.dtype)
    data, fill = (k.parameter("input", spec) for spec in problem.inputs)
    output = k.parameter("output", problem.output)
    *outer, length, channels = k.sizes(problem.output.shape)
    size, before = k.index(k.size(problem.inputs[0].shape[-2])), k.index(problem["before"])
    chunk = max(1, _CHUNK // max(channels, 1)) if isinstance(channels, int) else 1
    for row, part in k.parallel([product(outer), ceil_div(length, chunk)], threaded=True):
        for n in k.loop(k.piece(length, chunk, part * chunk)):
            at = k.index(k.let(part * chunk + n))
            place, exists = source(problem["mode"], at, size, before, length - size - before)
            start = k.let((row * size + place) * channels)
            for is_copied in k.branches(exists):
                for first, lanes in k.vectors(channels, width):
                    value = data.load(start + first, lanes) if is_copied else splat(fill[0], width)
                    output.store((row * length + at) * channels + first, value, lanes)
    return k.finish()
