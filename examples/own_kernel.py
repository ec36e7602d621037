"""A vectorised, threaded matrix product in a few lines. docs/writing-a-kernel.md explains it.

tvm-ext check MODEL --plugin examples/own_kernel.py
"""

from typing import Any

from tvm import te, tirx

import tvm_ext
from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Contraction, TensorSpec
from tvm_ext.schedules.common.elementwise import Epilogue
from tvm_ext.schedules.cpu import driver
from tvm_ext.schedules.cpu.micro import instructions
from tvm_ext.schedules.cpu.micro.product import Source, Tile, spaced, tile_product
from tvm_ext.schedules.cpu.sinks.output import Output, Strided, write
from tvm_ext.schedules.cpu.sinks.sums import Sums
from tvm_ext.schedules.dsl.builder import Builder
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
    epilogue = Epilogue(k, problem.epilogue)
    output = Output.of(epilogue, k.parameter("output", problem.output), [columns, 1])

    tile = Tile(instructions.plain("float32"), width, unroll=4)
    for item in driver.items(k, [panels]):
        (panel,) = item.tile
        sums = k.scratch(choice["rows"] * width, "float32")
        for first, count in k.runs(rows, choice["rows"]):
            left = Source(data, first * depth, lines=spaced(count, depth), moves=[1])
            right = Source(weights, panel * depth * width, lines=[0], moves=[width])
            tile_product(k, tile, left, right, [depth], Sums(sums, 0, range(count), width, width))
            extents = [count, k.piece(columns, width, panel * width)]
            corner = output.at(k, [first, panel * width])
            write(k, corner, Strided(sums, 0, [width, 1]), extents, width)
    return Kernel(k.finish(), packings={1: packing(width)})


tvm_ext.register(
    tvm_ext.Implementation(
        "einsum", "panels", build, condition=objection, choices=choices, fuses=True
    )
)
