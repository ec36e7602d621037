"""Whether the streaming einsum's lanes run along its sum."""

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Contraction
from tvm_ext.schedules.common.einsum_nest import Nest
from tvm_ext.schedules.cpu.einsum.stream import sum_loops
from tvm_ext.schedules.dsl.index import ceil_div
from tvm_ext.schedules.dsl.kernel import Choice

# Cycles to add up the lanes of a vector: a shuffle and an addition for each halving.
_ACROSS_LANES = 10


def estimates(problem: Contraction, machine: Machine) -> list[tuple[float, Choice]]:
    """Both choices with their estimated cycles, the quicker first."""
    nest = Nest(problem)
    width, inputs = machine.lanes(nest.dtype), range(len(nest.inputs))
    elements = nest.nominal(nest.result) * nest.nominal(nest.summed)
    found: list[tuple[float, Choice]] = []
    output_loop = (nest.loops(nest.result) or [""])[-1]
    for along_sum, loop in ((0, output_loop), (1, sum_loops(nest)[-1])):
        extent = max(1, nest.nominal(loop))
        vectors = elements / extent * ceil_div(extent, width)
        # A cycle for each access to memory, and a strided vector is loaded lane by lane.
        loads = sum(1 if nest.is_vector(n, loop) else width for n in inputs)
        if along_sum:
            cycles = vectors * loads + _ACROSS_LANES * nest.nominal(nest.result)
        else:
            cycles = vectors * (loads + 1)  # the running sums are in memory
        found.append((cycles / machine.cores, {"along_sum": along_sum}))
    return sorted(found, key=lambda entry: entry[0])
