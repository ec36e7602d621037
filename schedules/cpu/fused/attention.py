"""Einsum, softmax, einsum, with the scores never leaving the cache.

Many queries lie along the vector lanes. With a few, as in a step of decoding, the keys do. Where
the number is symbolic, the kernel has both ways and chooses during the run.
"""

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Attention
from tvm_ext.schedules.cpu.fused import attention_few
from tvm_ext.schedules.cpu.fused.attention_lanes import ManyQueries
from tvm_ext.schedules.cpu.fused.attention_operands import Operands
from tvm_ext.schedules.dsl.builder import Builder
from tvm_ext.schedules.dsl.index import product
from tvm_ext.schedules.dsl.kernel import Choice, Kernel


def build(problem: Attention, machine: Machine, choice: Choice) -> Kernel:
    k = Builder(choice)
    io = Operands(k, problem, machine, choice)
    rows = product(io.size[label] for label in io.labels.own)
    for is_few in k.branches(attention_few.suits(io.labels) and rows <= attention_few.MOST_ROWS):
        (attention_few.FewQueries if is_few else ManyQueries)(io).emit()
    return Kernel(k.finish())
