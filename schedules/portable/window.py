"""The copies in a stream's step: new positions are joined to old ones, and parts are cut out."""

from tvm import tirx

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Primitive
from tvm_ext.schedules.dsl.builder import cast, constant
from tvm_ext.schedules.dsl.index import ceil_div, clamp, product
from tvm_ext.schedules.dsl.kernel import Choice
from tvm_ext.schedules.gpu.builder import builder_for

_CHUNK = 1024


def _width_and_chunk(machine: Machine, dtype: str) -> tuple[int, int]:
    if machine.is_gpu:
        return 1, 1
    return machine.lanes(dtype) if dtype == "float32" else 1, _CHUNK


def join(problem: Primitive, machine: Machine, choice: Choice) -> tirx.PrimFunc:
    """From the data, the clock, the timing's rate, extra and delay, and the state if there is one.

    The joined row is the state and then the data, with zeros where the data's tensor has no
    positions. The output is all of it or, with the parameter "last", its end.
    """
    k, axis, dtype = builder_for(machine), problem["axis"], problem.output.dtype
    data, clock, timing, *states = (k.parameter("input", spec) for spec in problem.inputs)
    output, sizes = k.parameter("output", problem.output), k.sizes(problem.output.shape)
    rows, inner = k.let(product(sizes[:axis])), k.let(product(sizes[axis + 1 :]))
    count = k.size(problem.inputs[0].shape[axis])
    kept = k.let(k.size(problem.inputs[3].shape[axis]) * inner) if states else 0
    fresh, length = k.let(count * inner), k.let(sizes[axis] * inner)
    shift = k.let(kept + fresh - length) if problem["last"] else 0
    width, chunk = _width_and_chunk(machine, dtype)
    zero_type = {"bfloat16": "float32", "bool": "uint8"}.get(dtype, dtype)

    # Time is outermost, since a convolution also gives each thread one stretch of it.
    extents = [k.let(ceil_div(length, chunk)), rows]
    for item in k.each(product(extents), threaded=not problem["last"]):
        part, row = k.unravel(item, extents)
        start = k.let(part * chunk + shift)
        stop = k.let(start + k.piece(length, chunk, part * chunk))
        first = timing[0] * clock[0] - timing[2]
        real = [-first, timing[0] * clock[1] + timing[1] - first]
        real = [cast(clamp(x, 0, cast(k.index(count), "int64")), k.index_dtype) for x in real]
        borders = [kept, *(kept + x * inner for x in real)]
        cuts = [start, *(k.let(clamp(x, start, stop)) for x in borders), stop]
        sources = [(states[0], row * kept) if states else None, None, (data, row * fresh - kept)]
        for begin, end, source in zip(cuts, cuts[1:], [*sources, None]):
            for at, lanes in k.vectors(end - begin, width):
                value = constant(0, zero_type, lanes.width)
                if source:
                    value = source[0].load(source[1] + begin + at, lanes)
                output.store(row * length + begin + at - shift, value, lanes)
    return k.finish()


def cut(problem: Primitive, machine: Machine, choice: Choice) -> tirx.PrimFunc:
    """The positions along "axis" from "first" on, as many as the output has."""
    k, axis = builder_for(machine), problem["axis"]
    data, output = k.parameter("input", problem.inputs[0]), k.parameter("output", problem.output)
    sizes = k.sizes(problem.output.shape)
    rows, inner = k.let(product(sizes[:axis])), k.let(product(sizes[axis + 1 :]))
    length, whole = k.let(sizes[axis] * inner), k.size(problem.inputs[0].shape[axis]) * inner
    width, chunk = _width_and_chunk(machine, problem.output.dtype)
    extents = [k.let(ceil_div(length, chunk)), rows]
    for item in k.each(product(extents)):
        part, row = k.unravel(item, extents)
        source = k.let(row * whole + problem["first"] * inner + part * chunk)
        for at, lanes in k.vectors(k.piece(length, chunk, part * chunk), width):
            output.store(row * length + part * chunk + at, data.load(source + at, lanes), lanes)
    return k.finish()
