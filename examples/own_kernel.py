"""A vectorised, threaded matrix product in a few lines. docs/writing-a-kernel.md explains it.

tvm-ext check MODEL --plugin examples/own_kernel.py
"""

from typing import Any

from tvm import te, tirx

import tvm_ext
from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Contraction, TensorSpec
from tvm_ext.schedules.dsl.builder import Builder, Lanes, constant, splat
from tvm_ext.schedules.dsl.index import ceil_div
from tvm_ext.schedules.dsl.kernel import Choice, Kernel, Packing


def objection(problem: Contraction, machine: Machine) -> str | None:
    if [len(term) for term in (*problem.terms, problem.result)] != [2, 2, 2]:
        return "it is not a product of two matrices"
    (row, term), (same_term, column) = (tuple(term) for term in problem.terms)
    if term != same_term or problem.result != row + column or len({row, term, column}) != 3:
        return "it is not of the form ik,kj->ij"
    if not problem.constant[1] or problem.dtype != "float32":
        return "the second matrix is not a constant of float32"
    return None


def choices(problem: Contraction, machine: Machine) -> list[Choice]:
    return [{"rows": rows} for rows in (8, 4, 2)]


def packing(width: int) -> Packing:
    """Cuts the weights into panels of `width` columns, the last one filled up with zeros."""

    def pack(weights: te.Tensor) -> te.Tensor:
        depth, columns = weights.shape

        def element(panel: Any, step: Any, lane: Any) -> Any:
            column = panel * width + lane
            return tirx.if_then_else(column < columns, weights[step, column], 0.0)

        return te.compute((ceil_div(columns, width), depth, width), element)

    return Packing(pack)


def build(problem: Contraction, machine: Machine, choice: Choice) -> Kernel:
    k, width = Builder(choice), machine.lanes("float32")
    rows, depth = k.sizes(problem.inputs[0].shape)
    columns = k.size(problem.output.shape[1])
    panels = ceil_div(columns, width)

    data = k.parameter("data", problem.inputs[0])
    weights = k.parameter("weights", TensorSpec((panels, depth, width), "float32"))
    output = k.parameter("output", problem.output)

    for panel in k.each(panels):
        present = Lanes(width, k.piece(columns, width, panel * width))
        for first, count in k.runs(rows, choice["rows"]):
            sums = [k.variable(constant(0, "float32", width)) for _ in range(count)]
            for step in k.loop(depth):
                vector = k.let(weights.load((panel * depth + step) * width, Lanes(width)))
                for n, total in enumerate(sums):
                    total.add(splat(data[(first + n) * depth + step], width) * vector)
            for n, total in enumerate(sums):
                output.store((first + n) * columns + panel * width, total.value, present)
    return Kernel(k.finish(), packings={1: packing(width)})


tvm_ext.register(
    tvm_ext.Implementation("einsum", "panels", build, condition=objection, choices=choices)
)
