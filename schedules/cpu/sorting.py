"""A stable merge sort of each row, which gives positions."""

from tvm import tirx

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Primitive
from tvm_ext.schedules.common.comparing import is_less
from tvm_ext.schedules.dsl.builder import Builder, cast
from tvm_ext.schedules.dsl.index import Expr, Index, ceil_div, minimum
from tvm_ext.schedules.dsl.kernel import Choice


def build(problem: Primitive, machine: Machine, choice: Choice) -> tirx.PrimFunc:
    """From keys [rows, length, width], which compare as words do, to [rows, 2, length].

    The first half of a row has the positions, and the second is room to merge in. If the parameter
    `keep` is not 0, only that many positions are wanted, and no merge goes further.
    """
    k, (spec,) = Builder(), problem.inputs
    keys, output = k.parameter("keys", spec), k.parameter("order", problem.output)
    rows, length, width = k.sizes(spec.shape)
    length, keep = k.index(length), problem["keep"] or length
    for row in k.each(rows, threaded=rows != 1 if isinstance(rows, int) else True):
        base = k.let(row * 2 * length)
        for at in k.loop(length):
            output[base + at] = k.index(at)

        def position(at: Index, half: Index, base: Index = base) -> Expr:
            return k.let(cast(output[base + half * length + at], k.index_dtype))

        run, side = k.variable(1), k.variable(0)
        for _ in k.while_(run.value < length):
            size, half = k.let(run.value), k.let(side.value)
            for pair in k.loop(ceil_div(length, 2 * size)):
                first = k.let(pair * 2 * size)
                middle, end = (k.let(minimum(first + n * size, length)) for n in (1, 2))
                left, right = k.variable(first), k.variable(middle)
                for at in k.loop(minimum(end - first, keep)):
                    takes_right = k.variable(cast(middle <= left.value, k.index_dtype))
                    for _ in k.when(tirx.all(left.value < middle, right.value < end)):
                        a, b = (row * length + position(x.value, half) for x in (left, right))
                        a, b = (b, a) if problem["descending"] else (a, b)
                        takes_right.set(is_less(k, keys, b * width, a * width, width))
                    source = tirx.Select(takes_right.value > 0, right.value, left.value)
                    output[base + (1 - half) * length + first + at] = position(source, half)
                    right.add(takes_right.value)
                    left.add(1 - takes_right.value)
            run.set(size * 2)
            side.set(1 - half)
        for _ in k.when(side.value > 0):
            for at in k.loop(minimum(length, keep)):
                output[base + at] = position(at, 1)
    return k.finish()
