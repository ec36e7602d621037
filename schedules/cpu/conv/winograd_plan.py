"""The shape of a Winograd kernel's work, and the estimate that picks one."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Convolution, accumulator_dtype, nominal
from tvm_ext.schedules.common import winograd
from tvm_ext.schedules.common.winograd import Axis
from tvm_ext.schedules.cpu import panels
from tvm_ext.schedules.cpu.registers import busiest_share, step_cycles
from tvm_ext.schedules.dsl.index import balanced, ceil_div, round_up
from tvm_ext.schedules.dsl.kernel import Choice

_MAX_GROWTH = 9.0
_MAX_POINTS = 64
_MAX_STRIDE = 8
_MAX_DILATION = 32
_MIN_CHANNELS = 8
# A symbolic batch is planned for one image and for so many, which share each pass over the weights.
_LARGER_BATCH = 16
_BOX_TILES = (12, 18, 24, 36, 48, 72, 96, 144)


def objection(problem: Convolution, machine: Machine) -> str | None:
    if accumulator_dtype(problem.dtype) != "float32":
        return "it sums in float32 only"
    if problem.groups > 1 or min(problem.in_channels, problem.out_channels) < _MIN_CHANNELS:
        return f"it needs one group, and {_MIN_CHANNELS} channels on each side"
    if not problem.constant_weights:
        return "the weights are not constant"
    if problem.exact:
        return "it rounds, and the sums are cast to integers"
    pairs = list(zip(problem.strides, problem.dilations))
    if any(s > 1 and (d > 1 or not problem.transposed) for s, d in pairs):
        return "only an undilated transposed convolution may have a stride"
    if any(s > _MAX_STRIDE or d > _MAX_DILATION for s, d in pairs):
        return f"a stride is over {_MAX_STRIDE}, or a dilation over {_MAX_DILATION}"
    if 0 in (problem.batch, *problem.in_size):
        return "the input is empty"
    return (
        None
        if estimates(problem, machine)
        else "the kernel has no form that saves work and fits the cache"
    )


def _forms(problem: Convolution) -> Iterator[tuple[list[int], int]]:
    """Outputs a tile along each axis, and whether the first axis's filter is cut."""
    rank = len(problem.kernel)
    for cut, *outputs in itertools.product((0, 1), *[range(1, 7)] * rank):
        axes = [_axis(problem, n, size, bool(cut and n == 0)) for n, size in enumerate(outputs)]
        if any(x.points not in winograd.GROWTH or (x.outputs == 1) != (x.piece == 1) for x in axes):
            continue
        products = math.prod(x.points * x.pieces * x.stride / x.outputs for x in axes)
        if (
            (not cut or axes[0].pieces > 1)
            and math.prod(winograd.GROWTH[x.points] for x in axes) <= _MAX_GROWTH
            and math.prod(x.points for x in axes) <= _MAX_POINTS
            and products < 0.8 * math.prod(problem.kernel)
        ):
            yield outputs, cut


_axis = functools.lru_cache(256)(winograd.axis)


class Plan:
    """A work item is a box of tiles, and a part: an outer phase and a block of output channels."""

    def __init__(self, problem: Convolution, machine: Machine, choice: Choice) -> None:
        rank, self.width = len(problem.kernel), machine.lanes("float32")
        self.axes: list[Axis] = [
            _axis(problem, n, choice[f"outputs{n}"], bool(choice["cut"] and n == 0))
            for n in range(rank)
        ]
        self.images, self.box = choice["images"], [choice[f"spans{n}"] for n in range(rank)]
        self.rows, self.vectors = choice["rows"], choice["vectors"]
        self.points = math.prod(axis.points for axis in self.axes)
        self.pieces, self.phases = self.axes[0].pieces, self.axes[-1].stride
        self.outer_phases = [axis.stride for axis in self.axes[:-1]]
        self.in_vectors = ceil_div(problem.in_channels, self.width)
        # A part's columns are its vectors of channels, each in every innermost phase.
        self.columns = math.lcm(self.vectors, self.phases)
        self.block = self.columns // self.phases
        self.blocks = ceil_div(problem.out_channels, self.block * self.width)
        self.parts = math.prod(self.outer_phases) * self.blocks
        self.tiles = self.count(self.images, self.box)
        self.room = round_up(self.tiles, self.rows)
        self.extra = self.count(1, [self.pieces - 1, *self.box[1:]])  # that only later pieces read
        self.depth = self.pieces * self.in_vectors * self.width

    def count(self, images: int, spans: Sequence[int]) -> int:
        return images * math.prod(n * axis.dilation for n, axis in zip(spans, self.axes))

    @property
    def packed_shape(self) -> tuple[int, ...]:
        count = self.columns // self.vectors
        return (self.parts, self.points, count, self.depth, self.vectors * self.width)


@functools.lru_cache(64)
def estimates(problem: Convolution, machine: Machine) -> list[tuple[float, Choice]]:
    """Every choice with its estimated cycles, the quickest first."""
    rank, found = len(problem.kernel), list[tuple[float, Choice]]()
    assumed, batch = {1: 4096, 2: 64, 3: 24}[rank], nominal(problem.batch, 1)
    sizes = [nominal(n, assumed * s) for n, s in zip(problem.out_size, problem.strides)]
    for outputs, cut in _forms(problem):
        axes = [_axis(problem, n, size, bool(cut and n == 0)) for n, size in enumerate(outputs)]
        spans = [axis.spans(size) for axis, size in zip(axes, sizes)]
        form = {f"outputs{n}": size for n, size in enumerate(outputs)} | {"cut": cut}
        for images, *box in _boxes(problem, axes, spans):
            shape = {f"spans{n}": size for n, size in enumerate(box)} | {"images": images}
            for rows, vectors in panels.tiles(machine):
                choice = form | shape | {"rows": rows, "vectors": vectors}
                plan = Plan(problem, machine, choice)
                cycles = _cycles(plan, machine, batch, spans)
                if cycles and not isinstance(problem.batch, int):
                    larger = _cycles(plan, machine, _LARGER_BATCH, spans) or math.inf
                    cycles = math.sqrt(cycles * larger / _LARGER_BATCH)
                if cycles:
                    found.append((cycles, choice))
    return sorted(found, key=lambda entry: entry[0])


def _boxes(
    problem: Convolution, axes: Sequence[Axis], spans: Sequence[int]
) -> set[tuple[int, ...]]:
    """Images and spans along each axis: as wide as they can be, or less for a smaller halo."""
    found = set()
    for tiles, narrowing in itertools.product(_BOX_TILES, (1, 2, 4)):
        left, box = max(1, tiles // math.prod(axis.dilation for axis in axes)), list[int]()
        for n in reversed(range(len(axes))):
            limit = max(1, left // narrowing) if n else left
            is_static = isinstance(problem.out_size[n], int)
            box.insert(0, balanced(spans[n], limit) if is_static else min(limit, spans[n]))
            left = max(1, left // box[0])
        images = left if axes[0].pieces == 1 and box == list(spans) else 1
        found.add(
            (balanced(problem.batch, images) if isinstance(problem.batch, int) else images, *box)
        )
    return found


def _cycles(plan: Plan, machine: Machine, batch: int, spans: Sequence[int]) -> float | None:
    """None if the scratch would not fit in cache."""
    axes, width, vector = plan.axes, plan.width, machine.vector_bytes
    images = min(plan.images, batch)
    boxes = ceil_div(batch, images) * math.prod(map(ceil_div, spans, plan.box))
    tiles = plan.count(images, plan.box)
    scratch = plan.points * ((plan.room + plan.extra) * plan.in_vectors + plan.room * plan.columns)
    if scratch * vector > machine.l2_bytes and (plan.tiles > _BOX_TILES[0] or scratch > 1 << 16):
        return None
    weights = math.prod(plan.packed_shape) * 4
    *outer, inner = (axis.reach(n) for axis, n in zip(axes, plan.box))
    reading = images * math.prod(outer) * (50 + 7.5 * round_up(inner, width))
    transform = plan.points * (1.85 * len(axes) + 3) + 30
    fill = plan.in_vectors * (reading + (tiles + plan.extra) * transform)
    steps = plan.points * plan.columns // plan.vectors * ceil_div(tiles, plan.rows)
    step = step_cycles(plan.rows, plan.vectors, 2.5) + 0.3 * max(0, plan.rows - 6)
    multiply = steps * (plan.depth * step + 12 + 3 * plan.rows * plan.vectors)
    crowding = max(0.0, scratch * vector / machine.l2_bytes - 0.5)
    if weights + scratch * vector > 0.8 * machine.l2_bytes:
        # Each box streams the weights again, and that overlaps the arithmetic only in part.
        streaming = weights / plan.parts * (0.18 if weights < 8 << 20 else 0.28)
        multiply = max(multiply, streaming) + 0.13 * min(multiply, streaming)
    row = plan.box[-1] * axes[-1].span * plan.phases
    lines = images * math.prod(n * axis.span for n, axis in zip(plan.box[:-1], axes))
    writing = plan.block * lines * (145 + 8.5 * round_up(row, width))
    part = multiply * (1 + 0.27 * crowding) + tiles * plan.columns * transform + writing
    items = boxes * plan.parts
    return float(
        ceil_div(boxes, machine.cores) * fill + items * part * busiest_share(items, machine.cores)
    )
