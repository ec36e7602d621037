"""The weights of a Winograd kernel: transformed when compiling, or only rearranged."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from tvm import te

from tvm_ext.problems import Convolution
from tvm_ext.schedules.cpu.conv.geometry import weight_at
from tvm_ext.schedules.cpu.conv.winograd_plan import Plan
from tvm_ext.schedules.cpu.micro import shorts
from tvm_ext.schedules.dsl.builder import Memory
from tvm_ext.schedules.dsl.index import Expr, Index, as_expr, dot, row_major_strides
from tvm_ext.schedules.dsl.kernel import Packing

_DTYPE = "float32"


def packing(problem: Convolution, plan: Plan) -> Packing:
    if plan.is_late:
        elements = np.array(plan.axes[0].elements, np.int64)
        return Packing(lambda *tensors: _rearranged(problem, plan, *tensors), (elements,))
    tables = tuple(axis.weights(size) for axis, size in zip(plan.axes, problem.kernel))
    if not problem.constant_weights:
        return Packing(
            lambda *tensors: _transformed_quickly(problem, plan, *tensors), (_joined(tables),)
        )
    return Packing(lambda *tensors: _transformed(problem, plan, *tensors), tables)


def _unravel(flat: Expr, extents: Sequence[int]) -> list[Expr]:
    return [flat // stride % n for stride, n in zip(row_major_strides(extents), extents)]


def _column(plan: Plan, block: Expr, panel: Expr, lane: Expr) -> tuple[Expr, Expr]:
    """The output channel and the innermost phase that a lane of a panel belongs to."""
    vector, phase = _unravel(panel * plan.vectors + lane // plan.width, [plan.block, plan.phases])
    return (block * plan.block + vector) * plan.width + lane % plan.width, phase


def _transformed(
    problem: Convolution, plan: Plan, weights: te.Tensor, *factors: te.Tensor
) -> te.Tensor:
    """Constants are transformed in float64, so that each weight is rounded once."""
    sizes = [axis.points for axis in plan.axes]
    taps = [te.reduce_axis((0, size)) for size in problem.kernel]

    def element(part: Expr, point: Expr, panel: Expr, step: Expr, lane: Expr) -> Expr:
        *phase, block = _unravel(part, [*plan.outer_phases, plan.blocks])
        target, inner = _column(plan, block, panel, lane)
        piece, source = _unravel(step, [plan.pieces, plan.in_vectors * plan.width])
        flat = dot([tap.var for tap in taps], row_major_strides(problem.kernel))
        term = weight_at(problem, weights, (0, source, target), flat).astype("float64")
        places = zip([*phase, inner], [piece, 0, 0], _unravel(point, sizes), taps)
        return te.sum(math.prod((x[at] for x, at in zip(factors, places)), start=term), taps)

    shape = (*plan.packed_shape[:3], plan.depth, plan.packed_shape[-1])
    exact = te.compute(shape, element, name="transformed")
    if plan.in_16_bits:
        return shorts.weights(exact)
    return te.compute(shape, lambda *index: exact[index].astype(_DTYPE), name="packed")


def _joined(tables: Sequence[np.ndarray]) -> np.ndarray:
    """One table for all axes, by phase, piece, point and tap."""
    return functools.reduce(np.kron, tables).astype(_DTYPE)


def _transformed_quickly(
    problem: Convolution, plan: Plan, weights: te.Tensor, table: te.Tensor
) -> te.Tensor:
    """For weights that change in each run: turned first, so that the sums are of vectors."""
    parts, points, panels, depth, _ = plan.packed_shape
    sources, taps, width = plan.in_vectors * plan.width, math.prod(problem.kernel), plan.width
    tap = te.reduce_axis((0, taps))

    def turned(source: Expr, tap: Expr, target: Expr) -> Expr:
        return weight_at(problem, weights, (0, source, target), tap).astype(_DTYPE)

    plain = te.compute((sources, taps, plan.blocks * plan.block * width), turned, name="turned")

    def element(part: Expr, point: Expr, panel: Expr, step: Expr, vector: Expr, lane: Expr) -> Expr:
        target, inner = _column(plan, part % plan.blocks, panel, vector * width)
        factor = table[part // plan.blocks * plan.phases + inner, step // sources, point, tap]
        return te.sum(factor * plain[step % sources, tap, target + lane], tap)

    return te.compute((parts, points, panels, depth, plan.vectors, width), element, name="packed")


def _rearranged(
    problem: Convolution, plan: Plan, weights: te.Tensor, elements: te.Tensor
) -> te.Tensor:
    def element(block: Expr, panel: Expr, source: Expr, tap: Expr, lane: Expr) -> Expr:
        target, phase = _column(plan, block, panel, lane)
        return weight_at(problem, weights, (0, source, target), elements[phase, tap]).astype(_DTYPE)

    return te.compute(plan.packed_shape, element, name="packed")


class Plain(NamedTuple):
    """Weights that have not been transformed, whose input channels are `source` apart."""

    memory: Memory
    source: Index
    strides: Sequence[Index]  # of an output channel and the taps, or of the rearranged weights
    rearranged: tuple[bool, int, int, int, int, int] | None

    def locate(self, target: Index, taps: Sequence[Index]) -> Index:
        """Where one weight of the first input channel lies."""
        if self.rearranged is None:
            return dot([target, *taps], self.strides)
        transposed, width, count, phases, block, vectors = self.rearranged
        phase, tap = taps[0] % phases, taps[0] // phases
        column = target // width % block * phases + phase
        index = [
            target // width // block,
            column // vectors,
            0,
            count - 1 - tap if transposed else tap,
        ]
        return dot(index, self.strides) + column % vectors * width + target % width


def plain(problem: Convolution, plan: Plan, memory: Memory) -> Plain:
    if plan.is_late:
        strides = [*map(as_expr, row_major_strides(plan.packed_shape))]
        sizes = plan.width, plan.axes[0].taps, plan.phases, plan.block, plan.vectors
        return Plain(memory, strides[2], strides, (problem.transposed, *sizes))
    first, second, *strides = map(as_expr, row_major_strides(problem.inputs[1].shape))
    source, target = (first, second) if problem.transposed else (second, first)
    return Plain(memory, source, [target, *strides], None)
