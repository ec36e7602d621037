"""Determinants, by Gaussian elimination with partial pivoting."""

from tvm import tirx

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Primitive
from tvm_ext.schedules.dsl.builder import constant
from tvm_ext.schedules.dsl.kernel import Choice
from tvm_ext.schedules.gpu.builder import builder_for


def build(problem: Primitive, machine: Machine, choice: Choice) -> tirx.PrimFunc:
    """From [count, side, side] to [count, 1 + side * side]: the result, then room to work in."""
    k, (spec,) = builder_for(machine), problem.inputs
    data, output = k.parameter("data", spec), k.parameter("output", problem.output)
    count, side, _ = k.sizes(spec.shape)
    for number in k.each(count):
        matrix = k.let(number * (1 + side * side) + 1)
        for at in k.loop(side * side):
            output[matrix + at] = data[number * side * side + at]
        result = k.variable(constant(1, spec.dtype))
        for step in k.loop(side):
            corner, left = k.let(matrix + step * side + step), k.let(side - step)
            best = k.variable(0)
            for row in k.loop(left):
                here, largest = (tirx.abs(output[corner + x * side]) for x in (row, best.value))
                best.set(tirx.Select(largest < here, k.index(row), best.value))
            for _ in k.when(best.value > 0):
                result.set(result.value * constant(-1, spec.dtype))
                for column in k.loop(left):
                    places = corner + column, corner + best.value * side + column
                    output[places[1]], output[places[0]] = [k.let(output[at]) for at in places]
            pivot = k.let(output[corner])
            result.set(result.value * pivot)
            for _ in k.when(constant(0, spec.dtype) < tirx.abs(pivot)):
                for row in k.loop(left - 1):
                    start = k.let(corner + (row + 1) * side)
                    factor = k.let(output[start] / pivot)
                    for column in k.loop(left):
                        output[start + column] -= factor * output[corner + column]
        output[matrix - 1] = result.value
    return k.finish()
