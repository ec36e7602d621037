"""Which convolutions Winograd takes, and the forms, boxes and tiles that it may use for one."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Convolution, Elementwise, accumulator_dtype, nominal
from tvm_ext.schedules.common import winograd
from tvm_ext.schedules.common.winograd import Axis
from tvm_ext.schedules.cpu.conv.winograd_plan import Plan, axes_of
from tvm_ext.schedules.cpu.micro.instructions import of_shorts
from tvm_ext.schedules.dsl.index import balanced, ceil_div
from tvm_ext.schedules.dsl.kernel import Choice
from tvm_ext.strategies.cpu import winograd_cost
from tvm_ext.strategies.cpu.registers import full_tiles, tile_shapes

# How many times the direct sum's rounding error a form may have. The manual promises this.
_MAX_GROWTH = 9.0
_MAX_GROWTH_IN_16_BITS = 4.3
# A form may need at most this share of the direct sum's multiplications, to repay its transforms.
_MAX_PRODUCTS = 0.8
_MAX_OUTPUTS = 6  # along one axis: with three taps that makes the largest transform, of 8 points
_MAX_POINTS = 64
_MAX_STRIDE = 8
_MAX_DILATION = 32
_MIN_CHANNELS = 8  # with fewer, most lanes would be empty
# A symbolic batch is planned for one image and for so many, which share each pass over the weights.
_LARGER_BATCH = 16
# By the number of spatial axes: the input's size along a symbolic one, for the estimate.
_ASSUMED_SIZE = {1: 4096, 2: 64, 3: 24}
_FRAMES = 1 << 24  # along time, times the square of the channels
# Tiles in a box, mostly multiples of the register tiles' rows.
_BOX_TILES = (12, 18, 24, 36, 48, 72, 96, 144)
_PACKED_VECTOR = 8  # cycles to write one, and to read it back
# The smallest box may outgrow L2, up to so many vectors, so that a wide layer still has a plan.
_MAX_SCRATCH_VECTORS = 1 << 16


def objection(problem: Convolution, machine: Machine) -> str | None:
    if accumulator_dtype(problem.dtype) != "float32" or not problem.kernel:
        return "it sums in float32 only"
    if problem.groups > 1 or min(problem.in_channels, problem.out_channels) < _MIN_CHANNELS:
        return f"it needs one group, and {_MIN_CHANNELS} channels on each side"
    if problem.exact:
        return "it rounds, and the sums are cast to integers"
    pairs = list(zip(problem.strides, problem.dilations))
    if any(s > 1 and (d > 1 or not problem.transposed) for s, d in pairs):
        return "only an undilated transposed convolution may have a stride"
    if any(s > _MAX_STRIDE or d > _MAX_DILATION for s, d in pairs):
        return f"a stride is over {_MAX_STRIDE}, or a dilation over {_MAX_DILATION}"
    if 0 in (problem.batch, *problem.in_size):
        return "the input is empty"
    if not estimates(problem, machine):
        return "the kernel has no form that saves work and fits the cache"
    return None


def estimates(problem: Convolution, machine: Machine) -> list[tuple[float, Choice]]:
    """Every choice with its estimated cycles, the quickest first."""
    bare = dataclasses.replace(problem, prologue=Elementwise(), epilogue=Elementwise())
    return _estimates(bare, machine)


@functools.lru_cache(128)
def _estimates(problem: Convolution, machine: Machine) -> list[tuple[float, Choice]]:
    assumed = _ASSUMED_SIZE[len(problem.kernel)]
    sizes = [nominal(n, assumed * stride) for n, stride in zip(problem.out_size, problem.strides)]
    found: list[tuple[float, Choice]] = []
    for outputs, cut, nested in _forms(problem):
        axes = axes_of(problem, outputs, cut, nested)
        spans = [axis.spans(size) for axis, size in zip(axes, sizes)]
        form = {f"outputs{n}": size for n, size in enumerate(outputs)} | {"cut": cut}
        form |= {"nested": nested} if nested else {}
        tiles = [{"rows": rows, "vectors": vectors} for rows, vectors in full_tiles(machine)]
        if (how := of_shorts(machine)) and _suits_16_bits(problem, machine, axes):
            fitting = tile_shapes(machine, 12, 4, how.registers)
            tiles += [x | {"int16": 1} for x in tiles if (x["rows"], x["vectors"]) in fitting]
        for (images, *box), tile in itertools.product(_boxes(problem, axes, spans), tiles):
            shape = {f"spans{n}": size for n, size in enumerate(box)} | {"images": images}
            plan = Plan(problem, machine, choice := form | shape | tile)
            if _fits(plan, machine) and (cycles := _cycles(problem, plan, machine, spans)):
                found.append((cycles + _packing_cycles(problem, plan), choice))
    return sorted(found, key=lambda entry: entry[0])


def _packing_cycles(problem: Convolution, plan: Plan) -> float:
    """Weights that change are transformed in each run, with a multiply-add for each tap."""
    vectors = (
        0 if problem.constant_weights or plan.is_late else math.prod(plan.packed_shape) / plan.width
    )
    return vectors * (math.prod(problem.kernel) + _PACKED_VECTOR)


def _forms(problem: Convolution) -> Iterator[tuple[Sequence[int], int, int]]:
    """Outputs a tile along each axis, whether the first axis's filter is cut, and its nesting."""
    each_axis = [range(1, _MAX_OUTPUTS + 1)] * len(problem.kernel)
    cuts = [(0, 0), (1, 0), *((1, n) for n in range(2, _MAX_OUTPUTS) if len(each_axis) == 1)]
    fewest = float(math.prod(problem.kernel))
    for (cut, nested), outputs in itertools.product(cuts, itertools.product(*each_axis)):
        axes = axes_of(problem, outputs, cut, nested)
        forms = [form for axis in axes for form in axis.forms]
        if not all(map(_has_transform, forms)) or (cut and axes[0].taps <= outputs[0]):
            continue
        products = math.prod(x.products for x in axes)
        # A second form has to repay its own transforms.
        most = _MAX_PRODUCTS * (fewest if nested else math.prod(problem.kernel))
        is_small = math.prod(x.points for x in axes) <= _MAX_POINTS
        if _growth(axes) <= _MAX_GROWTH and is_small and products < most:
            fewest = fewest if nested else min(fewest, products)
            yield outputs, cut, nested


def _growth(axes: Sequence[Axis]) -> float:
    return math.prod(winograd.GROWTH[n] for axis in axes for n in axis.sizes)


def _suits_16_bits(problem: Convolution, machine: Machine, axes: Sequence[Axis]) -> bool:
    """Each tile has a scale of its own, so a sum cannot run over the tiles of several pieces."""
    is_wanted = (
        machine.precision == "int16" and problem.constant_weights and not problem.decides_sizes
    )
    return is_wanted and axes[0].pieces == 1 and _growth(axes) <= _MAX_GROWTH_IN_16_BITS


def _has_transform(form: winograd.Form) -> bool:
    """One output of one tap is the direct sum. One of either alone would save nothing."""
    return sum(form) - 1 in winograd.GROWTH and (form[0] == 1) == (form[1] == 1)


def _boxes(
    problem: Convolution, axes: Sequence[Axis], spans: Sequence[int]
) -> set[tuple[int, ...]]:
    """Images and spans along each axis: as wide as they can be, or less for a smaller halo."""
    found = set()
    tiles_in_span = math.prod(axis.dilation for axis in axes)
    for tiles, narrowing in itertools.product(_BOX_TILES, (1, 2, 4)):
        # The box's spans are dealt out from the innermost axis on. Those left over go to images.
        left, box = max(1, tiles // tiles_in_span), list[int]()
        for n in reversed(range(len(axes))):
            limit = max(1, left // narrowing) if n else left
            is_static = isinstance(problem.out_size[n], int)
            box.insert(0, balanced(spans[n], limit) if is_static else min(limit, spans[n]))
            left = max(1, left // box[0])
        holds_whole_images = axes[0].pieces == 1 and box == list(spans)
        images = left if holds_whole_images else 1
        if isinstance(problem.batch, int):
            images = balanced(problem.batch, images)
        found.add((images, *box))
    return found


def _fits(plan: Plan, machine: Machine) -> bool:
    room = machine.l2_bytes // machine.vector_bytes
    if plan.near_vectors <= room and plan.scratch_vectors <= 2 * room:
        return True
    return plan.tiles <= _BOX_TILES[0] and plan.scratch_vectors <= _MAX_SCRATCH_VECTORS


def _cycles(problem: Convolution, plan: Plan, machine: Machine, spans: Sequence[int]) -> float:
    """Where sizes are symbolic, the geometric mean of some likely ones, each scaled to `spans`."""
    is_along_time = len(spans) == 1 and isinstance(problem.out_size[0], str)
    cases = [(nominal(problem.batch, 1), spans, 1.0)]
    if is_along_time:
        # The wider a layer is, the fewer frames it usually gets.
        length = _FRAMES // max(problem.in_channels, problem.out_channels) ** 2
        counts = {min(spans[0], ceil_div(max(length, n), plan.axes[0].span)) for n in (100, 230)}
        cases += [(cases[0][0], [n], spans[0] / n) for n in counts if n < spans[0]]
    elif isinstance(problem.batch, str):
        cases.append((_LARGER_BATCH, spans, 1 / _LARGER_BATCH))
    times = [winograd_cost.cycles(plan, machine, n, x, is_along_time) * y for n, x, y in cases]
    return float(math.prod(times) ** (1 / len(times)))
