"""Stockham's fast Fourier transform of a power-of-two length, for CPUs and GPUs.

The inputs are rows [count, length, 2] and the powers of the root of unity [length, 2]. The passes
write to the two halves of the result [2, count, length, 2] in turns, and the last to the first.
"""

from tvm import tirx

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Primitive
from tvm_ext.schedules.dsl.index import Index, clamp
from tvm_ext.schedules.dsl.kernel import Choice
from tvm_ext.schedules.gpu.builder import builder_for

_RUN = 256  # butterflies in a CPU's work item


def build(problem: Primitive, machine: Machine, choice: Choice) -> tirx.PrimFunc:
    k = builder_for(machine)
    rows, roots = k.parameter("rows", problem.inputs[0]), k.parameter("roots", problem.inputs[1])
    output = k.parameter("output", problem.output)
    count, length, _ = k.sizes(problem.inputs[0].shape)
    half, elements = k.let(length // 2), k.let(count * length * 2)
    counted = k.variable(0)
    for bit in k.loop(31 if machine.is_gpu else 63):
        for _ in k.when((k.index(half) >> bit) > 0):
            counted.add(1)
    passes = k.let(counted.value)
    for n in k.each(elements):
        output[passes % 2 * elements + n] = rows[n]

    def butterfly(row: Index, pair: Index, number: Index) -> None:
        """Joins two transforms of the length `span` into one."""
        span, left = k.let(k.index(1) << number), k.let(passes - 1 - number)
        frequency = k.let(k.index(pair) & (span - 1))
        source = k.let((left + 1) % 2 * elements + (row * length + pair) * 2)
        target = k.let(left % 2 * elements + (row * length + 2 * pair - frequency) * 2)
        cos, sin = (k.let(roots[(frequency << left) * 2 + part]) for part in range(2))
        even, odd = (
            [k.let(output[source + side * length + part]) for part in range(2)] for side in range(2)
        )
        turned = k.let(odd[0] * cos - odd[1] * sin), k.let(odd[0] * sin + odd[1] * cos)
        for part in range(2):
            output[target + part] = even[part] + turned[part]
            output[target + span * 2 + part] = even[part] - turned[part]

    run = 1 if machine.is_gpu else k.let(clamp(half, 1, _RUN))
    runs = k.let(half // run)
    for number in k.loop(passes):
        for item in k.each(count * runs):
            row, place = k.unravel(item, [count, runs])
            for n in k.loop(run):
                butterfly(row, k.let(place * run + n), number)
    return k.finish()
