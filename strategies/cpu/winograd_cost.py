"""The estimated cycles of a Winograd kernel, stage by stage."""

import math
from collections.abc import Sequence

from tvm_ext.hardware.costs import Winograd
from tvm_ext.hardware.machine import Machine, item_bytes
from tvm_ext.schedules.cpu import driver
from tvm_ext.schedules.cpu.conv.winograd_plan import Plan
from tvm_ext.schedules.dsl.index import ceil_div, round_up


def cycles(plan: Plan, machine: Machine, batch: int, spans: Sequence[int]) -> float:
    """The busiest core's time for `batch` images with so many `spans` along each axis."""
    images, costs = min(plan.images, batch), machine.core.winograd
    boxes = ceil_div(batch, images) * math.prod(map(ceil_div, spans, plan.box))
    tiles = plan.count(images, plan.box)
    transform = plan.points * (costs.point_on_axis * len(plan.axes) + costs.point) + costs.tile

    # Once for each box: read the input and transform it.
    fill = plan.in_vectors * (_reading(plan, costs, images) + (tiles + plan.extra) * transform)
    # Once for each part of a box: multiply, transform back and write.
    transforming_back = tiles * plan.columns * transform
    part = _multiplying(plan, machine, tiles) + transforming_back + _writing(plan, costs, images)
    return driver.cycles(machine, boxes, plan.parts, fill, part)


def _reading(plan: Plan, costs: Winograd, images: int) -> float:
    """For one vector of input channels."""
    *outer, length = (axis.reach(n) for axis, n in zip(plan.axes, plan.box))
    rows = images * math.prod(outer)
    return rows * (costs.read_row + costs.read_position * round_up(length, plan.width))


def _multiplying(plan: Plan, machine: Machine, tiles: int) -> float:
    register_tiles = plan.points * plan.columns // plan.vectors * ceil_div(tiles, plan.rows)
    core, costs = machine.core, machine.core.winograd
    step = core.step(plan.rows, plan.vectors, core.vector_from_l2)
    step += costs.spill * core.spilled(plan.rows)
    storing = costs.store * plan.rows * plan.vectors
    time = register_tiles * (plan.depth * step + costs.tile_start + storing)

    weight_bytes = math.prod(plan.packed_shape) * item_bytes("float32")
    scratch_bytes = plan.scratch_vectors * machine.vector_bytes
    if not plan.is_resident:
        per_byte = costs.byte_from_l3 if weight_bytes < core.l3_bytes else costs.byte_from_memory
        streaming = weight_bytes / plan.parts * per_byte
        time = max(time, streaming) + costs.not_overlapped * min(time, streaming)
    excess = max(0.0, scratch_bytes / machine.l2_bytes - costs.roomy_share)
    return time * (1 + costs.crowding * excess)


def _writing(plan: Plan, costs: Winograd, images: int) -> float:
    length = plan.box[-1] * plan.axes[-1].span * plan.phases
    rows = images * math.prod(n * axis.span for n, axis in zip(plan.box[:-1], plan.axes))
    return (
        plan.block * rows * (costs.write_row + costs.write_position * round_up(length, plan.width))
    )
