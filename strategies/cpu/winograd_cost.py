"""The estimated cycles of a Winograd kernel, stage by stage."""

import math
from collections.abc import Sequence

from tvm_ext.hardware.costs import Winograd
from tvm_ext.hardware.machine import Machine
from tvm_ext.schedules.cpu import driver
from tvm_ext.schedules.cpu.conv.winograd_plan import Plan
from tvm_ext.schedules.cpu.micro.instructions import of_shorts
from tvm_ext.schedules.dsl.index import ceil_div, round_up


def cycles(plan: Plan, machine: Machine, batch: int, spans: Sequence[int], evened: bool) -> float:
    """The busiest core's time for `batch` images with so many `spans` along each axis."""
    images, costs = min(plan.images, batch), machine.core.winograd
    box = [plan.evened(spans[0], machine.cores)] if evened else plan.box
    boxes = ceil_div(batch, images) * math.prod(map(ceil_div, spans, box))
    tiles = plan.count(images, box)
    transform = plan.points * (costs.point_on_axis * len(plan.forms) + costs.point) + costs.tile

    # Once for each box: read the input and transform it.
    each_tile = transform + plan.in_16_bits * plan.points * costs.quantise
    fill = plan.in_vectors * (_reading(plan, costs, images, box) + (tiles + plan.extra) * each_tile)
    # Once for each part of a box: multiply, transform back and write.
    transforming_back = tiles * plan.columns * transform
    part = (
        _multiplying(plan, machine, tiles) + transforming_back + _writing(plan, costs, images, box)
    )
    return driver.cycles(machine, boxes, plan.parts, fill, part)


def _reading(plan: Plan, costs: Winograd, images: int, box: Sequence[int]) -> float:
    """For one vector of input channels."""
    *outer, length = (axis.reach(n) for axis, n in zip(plan.axes, box))
    rows = images * math.prod(outer)
    if plan.channels_last:
        return rows * (costs.copy_row / plan.in_vectors + costs.copy_position * length)
    return rows * (costs.read_row + costs.read_position * round_up(length, plan.width))


def _multiplying(plan: Plan, machine: Machine, tiles: int) -> float:
    register_tiles = plan.points * plan.columns // plan.vectors * ceil_div(tiles, plan.rows)
    core, costs = machine.core, machine.core.winograd
    step = core.step(plan.rows, plan.vectors, core.vector_from_l2)
    step += costs.spill * core.spilled(plan.rows)
    storing = costs.store * plan.rows * plan.vectors
    if how := plan.in_16_bits and of_shorts(machine):
        step, storing = step * how.slots / how.terms, 1.5 * storing
    chunks = ceil_div(plan.in_vectors, plan.chunk) if plan.is_late else 1
    time = register_tiles * (plan.depth * step + chunks * (costs.tile_start + storing))
    time += plan.is_late * plan.points * plan.depth * plan.columns * costs.late_point

    weight_bytes = plan.packed_bytes
    scratch_bytes = plan.near_vectors * machine.vector_bytes
    if not plan.is_resident:
        per_byte = costs.byte_from_l3 if weight_bytes < core.l3_bytes else costs.byte_from_memory
        streaming = weight_bytes / plan.parts * per_byte
        time = max(time, streaming) + costs.not_overlapped * min(time, streaming)
    excess = max(0.0, scratch_bytes / machine.l2_bytes - costs.roomy_share)
    return time * (1 + costs.crowding * excess)


def _writing(plan: Plan, costs: Winograd, images: int, box: Sequence[int]) -> float:
    length = box[-1] * plan.axes[-1].span * plan.phases
    rows = images * math.prod(n * axis.span for n, axis in zip(box[:-1], plan.axes))
    if plan.channels_last:
        return rows * (costs.write_row + plan.block * costs.copy_position * length)
    return (
        plan.block * rows * (costs.write_row + costs.write_position * round_up(length, plan.width))
    )
