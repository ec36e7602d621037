"""The estimated cycles of a Winograd kernel, stage by stage.

The constants were fitted to timings, together with those of the direct kernels, with which this
estimate competes. `registers.py` says how to change one.
"""

import math
from collections.abc import Sequence

from tvm_ext.hardware.machine import Machine, item_bytes
from tvm_ext.schedules.cpu.conv.winograd_plan import Plan
from tvm_ext.schedules.cpu.registers import (
    ADDRESS_REGISTERS,
    VECTOR_FROM_L2,
    busiest_share,
    step_cycles,
)
from tvm_ext.schedules.dsl.index import ceil_div, round_up

# Transposing a row of a vector of channels, in and out: cycles for the row, and for each position.
_READ_ROW, _READ_POSITION = 50, 7.5
_WRITE_ROW, _WRITE_POSITION = 145, 8.5
# Transforming a tile: cycles for the tile, to move each point, and for each point along each axis.
_TILE, _POINT, _POINT_ON_AXIS = 30, 3, 1.85
# A register tile: cycles to start it, to store each sum, and on each step for each spilled address.
_TILE_START, _STORE_SUM, _SPILL = 12, 3, 0.3

# Scratch beyond this share of L2 evicts weights. Each L2 more adds the second share of time.
_ROOMY_SHARE, _CROWDING = 0.5, 0.27
# Weights and scratch stay in L2 while together they take at most this share of it.
_RESIDENT_SHARE = 0.8
# Otherwise each box streams the weights: cycles for a byte from L3, and from memory.
_BYTE_FROM_L3, _BYTE_FROM_MEMORY, _L3_BYTES = 0.18, 0.28, 8 << 20
# Of streaming and arithmetic, this share of the shorter is not hidden behind the longer.
_NOT_OVERLAPPED = 0.13


def cycles(plan: Plan, machine: Machine, batch: int, spans: Sequence[int]) -> float:
    """The busiest core's time for `batch` images with so many `spans` along each axis."""
    images = min(plan.images, batch)
    boxes = ceil_div(batch, images) * math.prod(map(ceil_div, spans, plan.box))
    tiles = plan.count(images, plan.box)
    transform = plan.points * (_POINT_ON_AXIS * len(plan.axes) + _POINT) + _TILE

    # Once for each box: read the input and transform it.
    fill = plan.in_vectors * (_reading(plan, images) + (tiles + plan.extra) * transform)
    # Once for each part of a box: multiply, transform back and write.
    transforming_back = tiles * plan.columns * transform
    part = _multiplying(plan, machine, tiles) + transforming_back + _writing(plan, images)

    items = boxes * plan.parts
    all_fills = ceil_div(boxes, machine.cores) * fill
    return float(all_fills + items * part * busiest_share(items, machine.cores))


def _reading(plan: Plan, images: int) -> float:
    """For one vector of input channels."""
    *outer, length = (axis.reach(n) for axis, n in zip(plan.axes, plan.box))
    rows = images * math.prod(outer)
    return rows * (_READ_ROW + _READ_POSITION * round_up(length, plan.width))


def _multiplying(plan: Plan, machine: Machine, tiles: int) -> float:
    register_tiles = plan.points * plan.columns // plan.vectors * ceil_div(tiles, plan.rows)
    spilled = max(0, plan.rows - ADDRESS_REGISTERS)
    step = step_cycles(plan.rows, plan.vectors, VECTOR_FROM_L2) + _SPILL * spilled
    storing = _STORE_SUM * plan.rows * plan.vectors
    time = register_tiles * (plan.depth * step + _TILE_START + storing)

    weight_bytes = math.prod(plan.packed_shape) * item_bytes("float32")
    scratch_bytes = plan.scratch_vectors * machine.vector_bytes
    if weight_bytes + scratch_bytes > _RESIDENT_SHARE * machine.l2_bytes:
        per_byte = _BYTE_FROM_L3 if weight_bytes < _L3_BYTES else _BYTE_FROM_MEMORY
        streaming = weight_bytes / plan.parts * per_byte
        time = max(time, streaming) + _NOT_OVERLAPPED * min(time, streaming)
    excess = max(0.0, scratch_bytes / machine.l2_bytes - _ROOMY_SHARE)
    return time * (1 + _CROWDING * excess)


def _writing(plan: Plan, images: int) -> float:
    length = plan.box[-1] * plan.axes[-1].span * plan.phases
    rows = images * math.prod(n * axis.span for n, axis in zip(plan.box[:-1], plan.axes))
    return plan.block * rows * (_WRITE_ROW + _WRITE_POSITION * round_up(length, plan.width))
