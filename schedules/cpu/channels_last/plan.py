"""The sizes, the packed weights and the choices of the channels-last product."""

import dataclasses

from tvm import te, tirx

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Convolution, TensorSpec
from tvm_ext.schedules.cpu.conv.geometry import Geometry, weight_at
from tvm_ext.schedules.cpu.micro import instructions
from tvm_ext.schedules.cpu.micro.instructions import converted, shift
from tvm_ext.schedules.dsl.builder import Builder
from tvm_ext.schedules.dsl.index import Expr, Index, ceil_div, product
from tvm_ext.schedules.dsl.kernel import Packing


def _flattened(problem: Convolution) -> Convolution:
    """A pointwise layer's positions are one line, across the batch too."""
    sizes = (problem.batch, *problem.in_size)
    is_static = all(isinstance(size, int) for size in sizes)
    line = (product(sizes) if is_static else "positions",)
    flat = dataclasses.replace(problem, batch=1, in_size=line, out_size=line)
    return dataclasses.replace(flat, kernel=(1,), strides=(1,), dilations=(1,), pads=(0,))


class Plan:
    def __init__(self, problem: Convolution, machine: Machine) -> None:
        self.problem = problem
        self.instruction = instructions.choose(problem.quantisation, machine)
        self.width, self.is_flat = machine.lanes("float32"), problem.is_pointwise
        self.geometry = Geometry(_flattened(problem) if self.is_flat else problem)
        self.taps = self.geometry.tap_table()
        self.words = ceil_div(problem.group_inputs, self.instruction.terms)
        self.depth = self.words * self.instruction.terms  # the channels, with spare ones
        self.stored = "int8" if problem.quantisation else problem.inputs[1].dtype
        self.in_place = (
            self.is_flat
            and not problem.prologue.steps
            and self.depth == problem.group_inputs
            and problem.inputs[0].dtype == self.instruction.data
            and not (problem.quantisation and problem.quantisation.weights_offset)
        )

    def sizes(self, k: Builder, side: str) -> list[Index]:
        """The geometry's "in_size" or "out_size", with the batch first."""
        sizes = k.sizes([self.problem.batch, *getattr(self.problem, side)])
        return [1, k.let(product(sizes))] if self.is_flat else sizes

    def packed(self, panel: int) -> dict[int, TensorSpec]:
        """The weights, and for integers each tap's sum of them over the input channels."""
        panels = ceil_div(self.problem.group_outputs, panel)
        outer = (self.problem.groups, panels, len(self.taps.elements))
        specs = {1: TensorSpec((*outer, self.words, panel, self.instruction.terms), self.stored)}
        return specs | (
            {5: TensorSpec((*outer, panel), "int32")} if self.problem.quantisation else {}
        )

    def packings(self, panel: int) -> dict[int, Packing]:
        problem, specs, terms = self.problem, self.packed(panel), self.instruction.terms

        def weight(weights: te.Tensor, table: te.Tensor, index: tuple[Expr, ...]) -> Expr:
            group, number, tap, lane, source = index
            value = weight_at(
                problem, weights, (group, source, number * panel + lane), table[tap, 0]
            )
            value = converted(value, str(weights.dtype), self.stored)
            return tirx.Select(source < problem.group_inputs, value, tirx.const(0, self.stored))

        def pack(weights: te.Tensor, table: te.Tensor) -> te.Tensor:
            def element(*index: Expr) -> Expr:
                *outer, word, lane, term = index
                return weight(weights, table, (*outer, lane, word * terms + term))

            return te.compute(specs[1].shape, element, name="packed")

        def total(weights: te.Tensor, table: te.Tensor) -> te.Tensor:
            def element(*index: Expr) -> Expr:
                source = te.reduce_axis((0, problem.group_inputs))
                return te.sum(weight(weights, table, (*index, source)).astype("int32"), source)

            return te.compute(specs[5].shape, element, name="totals")

        return {n: Packing({1: pack, 5: total}[n], (self.taps.elements,)) for n in specs}

    @property
    def weights_shift(self) -> int:
        return shift(self.problem.inputs[1].dtype, self.stored)
