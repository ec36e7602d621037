"""The sizes, the packed weights and the choices of the channels-last product."""

import dataclasses
import math

from tvm import te, tirx

from tvm_ext.hardware.machine import Machine, item_bytes
from tvm_ext.problems import Convolution, TensorSpec, nominal
from tvm_ext.schedules.cpu import driver
from tvm_ext.schedules.cpu.channels_last.arguments import outgrows_cache
from tvm_ext.schedules.cpu.conv.geometry import Geometry
from tvm_ext.schedules.cpu.micro import instructions
from tvm_ext.schedules.cpu.micro.instructions import converted, shift
from tvm_ext.schedules.dsl.builder import Builder
from tvm_ext.schedules.dsl.index import (
    Expr,
    Index,
    ceil_div,
    product,
    round_up,
    row_major_strides,
)
from tvm_ext.schedules.dsl.kernel import Choice, Packing

_MAX_ROWS, _MAX_VECTORS = 8, 5
_WINDOWS = (24, 48, 96, 192, 384, 768)
_ASSUMED_POSITIONS = 96  # along a symbolic axis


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
        self.width, self._is_flat = machine.lanes("float32"), problem.is_pointwise
        self.geometry = Geometry(_flattened(problem) if self._is_flat else problem)
        self.taps = self.geometry.tap_table()
        self.words = ceil_div(problem.group_inputs, self.instruction.terms)
        self.depth = self.words * self.instruction.terms  # the channels, with spare ones
        self.stored = "int8" if problem.quantisation else problem.inputs[1].dtype
        self.in_place = (
            self._is_flat
            and self.depth == problem.group_inputs
            and problem.inputs[0].dtype == self.instruction.data
            and not (problem.quantisation and problem.quantisation.weights_offset)
        )

    def sizes(self, k: Builder, side: str) -> list[Index]:
        """The geometry's "in_size" or "out_size", with the batch first."""
        sizes = k.sizes([self.problem.batch, *getattr(self.problem, side)])
        return [1, k.let(product(sizes))] if self._is_flat else sizes

    def nominal_outputs(self) -> list[int]:
        if not self._is_flat:
            return self.geometry.nominal_outputs()
        spatial = [nominal(size, _ASSUMED_POSITIONS) for size in self.problem.out_size]
        return [
            1,
            nominal(self.problem.batch, 1 if spatial else _ASSUMED_POSITIONS) * product(spatial),
        ]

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
            target, strides = number * panel + lane, row_major_strides(problem.kernel)
            position = [table[tap, 0] // step % size for step, size in zip(strides, problem.kernel)]
            pair = (
                (group * problem.group_inputs + source, target)
                if problem.transposed
                else (group * problem.group_outputs + target, source)
            )
            exists = tirx.all(source < problem.group_inputs, target < problem.group_outputs)
            value = converted(weights(*pair, *position), str(weights.dtype), self.stored)
            return tirx.if_then_else(exists, value, tirx.const(0, self.stored))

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


def estimates(problem: Convolution, machine: Machine) -> list[tuple[float, Choice]]:
    """Every choice with its estimated cycles, the quickest first."""
    plan, found = Plan(problem, machine), list[tuple[float, Choice]]()
    free = machine.registers - 1 - plan.instruction.registers
    for rows in range(1, _MAX_ROWS + 1):
        for vectors in range(1, _MAX_VECTORS + 1):
            if rows * vectors + min(rows, vectors) <= free:
                choices = ({"positions": rows, "vectors": vectors, "window": n} for n in _WINDOWS)
                found += [(_cycles(plan, machine, choice), choice) for choice in choices]
    fetch = {"fetch": int(outgrows_cache(problem.output, machine))}
    return sorted(((cycles, {**x, **fetch}) for cycles, x in found), key=lambda entry: entry[0])


def _cycles(plan: Plan, machine: Machine, choice: Choice) -> float:
    rows, vectors, how, problem = (
        choice["positions"],
        choice["vectors"],
        plan.instruction,
        plan.problem,
    )
    tiling = plan.geometry.tiling(plan.nominal_outputs(), choice["window"], rows)
    tiles, phases = problem.groups * product(tiling.counts), product(plan.geometry.phases)
    panels = ceil_div(problem.group_outputs, vectors * plan.width)
    steps = plan.words * math.prod(problem.kernel)
    core, costs = machine.core, machine.core.channels_last
    multiplying = rows * vectors * how.slots / core.multiply_adds
    step = max(multiplying, (rows + vectors) / core.loads, how.latency or core.latency)
    step += costs.loop + costs.load_pressure * (rows + vectors) + costs.spill * core.spilled(rows)

    panel_bytes = steps * vectors * plan.width * how.terms * item_bytes(plan.stored)
    cells = product(tiling.window) * product(plan.geometry.planes)
    window_bytes = 4 * cells * plan.words
    output_bytes = 4 * product(tiling.tile) * phases * problem.group_outputs
    # Each tile reads all the weights, and each panel all of the window.
    is_near = panel_bytes * panels + window_bytes + output_bytes < machine.l2_bytes // 2
    waiting = panel_bytes * (costs.byte_from_l2 if is_near else costs.byte_from_afar)
    if window_bytes + panel_bytes + output_bytes > core.l1_bytes:
        is_near = window_bytes + panel_bytes < machine.l2_bytes // 2
        waiting += window_bytes * (costs.byte_from_l2 if is_near else costs.byte_from_afar)

    runs = round_up(product(tiling.tile), rows) // rows
    run = steps * step + phases * (costs.tile_start + costs.store * rows * vectors)
    item = runs * run + phases * costs.item_start + waiting
    fill = 0 if plan.in_place else cells * costs.fill_cell + window_bytes * costs.fill_byte
    return driver.cycles(machine, tiles, panels, fill, item)
