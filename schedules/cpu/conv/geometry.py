"""Recasts any convolution as unit-stride ones over a window of its input.

Output position `o = stride * q + r` of a transposed convolution is an ordinary convolution over
`q` with the taps that reach phase `r`, so no inserted zero is ever multiplied. A strided ordinary
convolution has one phase, and reads its input as planes of every `stride`-th element. The batch is
treated as one more axis, with a single tap.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from tvm import te, tirx

from tvm_ext.problems import Convolution, Size, accumulator_dtype, nominal
from tvm_ext.schedules.dsl.index import (
    Expr,
    Index,
    balanced,
    ceil_div,
    minimum,
    product,
    round_up,
    row_major_strides,
)
from tvm_ext.schedules.dsl.kernel import Packing


class Tap(NamedTuple):
    """Kernel element `number` meets element `q + shift` of `plane`."""

    number: int
    plane: int
    shift: int


@dataclass(frozen=True)
class Axis:
    """Element `j` of plane `p` is input position `j * step + origins[p]`.

    The phases start `crop` positions before the first output.
    """

    in_size: Size
    out_size: Size
    step: int
    origins: tuple[int, ...]
    phases: tuple[tuple[Tap, ...], ...]
    crop: int = 0

    @functools.cached_property
    def halo(self) -> int:
        return max(tap.shift for taps in self.phases for tap in taps)


def _axis(problem: Convolution, axis: int, aligned: bool) -> Axis:
    stride, dilation = problem.strides[axis], problem.dilations[axis]
    if problem.transposed and problem.in_size[axis] == 1:
        # With one input any stride gives the same result, and this one multiplies no padding.
        stride = max(stride, (problem.kernel[axis] - 1) * dilation + 1)
    crop = problem.pads[axis] % stride if aligned and problem.transposed else 0
    reaches = [n * dilation - problem.pads[axis] + crop for n in range(problem.kernel[axis])]
    step = 1 if problem.transposed else stride
    # For each phase, the input position that each of its taps reads when q is 0.
    reads: list[dict[int, int]] = [{} for _ in range(stride // step)]
    for index, reach in enumerate(reaches):
        if problem.transposed:
            reads[reach % stride][index] = -(reach // stride)
        else:
            reads[0][index] = reach
    # Taps share a plane unless they lie so far apart that its halo would be mostly unused.
    widest_gap = 128 if len(problem.kernel) == 1 else 5
    origins: list[int] = []
    place: dict[int, tuple[int, int]] = {}
    for position in sorted({position for phase in reads for position in phase.values()}):
        near = (position - gap * step for gap in range(1, widest_gap + 1))
        plane = next((place[other][0] for other in near if other in place), len(origins))
        if plane == len(origins):
            origins.append(position)
        place[position] = (plane, (position - origins[plane]) // step)
    phases = tuple(
        tuple(Tap(index, *place[position]) for index, position in phase.items()) for phase in reads
    )
    return Axis(problem.in_size[axis], problem.out_size[axis], step, tuple(origins), phases, crop)


@dataclass(frozen=True)
class Tiling:
    """How the positions `q` are cut into tiles, and the window of input that one tile reads."""

    positions: list[Index]
    tile: list[Index]
    counts: list[Index]
    window: list[Index]  # extents of one plane as laid out; the last is the row pitch


class Geometry:
    """The axes of a problem, and the order in which a kernel walks channels and taps."""

    def __init__(self, problem: Convolution, aligned: bool = False) -> None:
        """`aligned` starts the innermost phases at the kernel's first tap, so that they read alike.

        That takes up to one more position.
        """
        self.problem = problem
        batch = Axis(problem.batch, problem.batch, 1, (0,), ((Tap(0, 0, 0),),))
        last = len(problem.kernel) - 1
        self.axes = [batch, *(_axis(problem, n, aligned and n == last) for n in range(last + 1))]
        self.planes = [len(axis.origins) for axis in self.axes]
        self.phases = [len(axis.phases) for axis in self.axes]
        self.dtype = accumulator_dtype(problem.dtype)
        self.static = all(isinstance(axis.out_size, int) for axis in self.axes[1:])
        # Every tap of a block of channels runs before the next block, whose rows then stay in L1.
        channels = problem.group_inputs
        self.block = min(
            range(1, min(channels, 16) + 1), key=lambda n: ceil_div(channels, n) * (n + 0.5)
        )
        self.blocks = ceil_div(channels, self.block)
        self.window_planes = self.blocks * self.block * math.prod(self.planes)

    def nominal_outputs(self) -> list[int]:
        """Output sizes to plan for."""
        assumed = {1: 4096, 2: 64, 3: 24}[len(self.axes) - 1]
        spatial = (nominal(axis.out_size, assumed * len(axis.phases)) for axis in self.axes[1:])
        return [nominal(self.problem.batch, 1), *spatial]

    def tiling(
        self,
        outputs: Sequence[Index],
        capacity: int,
        width: int,
        let: Callable[[Index], Index] = lambda value: value,
    ) -> Tiling:
        """The widest tiles whose plane holds about `capacity` elements, filled from the inside."""
        positions = [let(ceil_div(n + x.crop, len(x.phases))) for n, x in zip(outputs, self.axes)]
        halos = [axis.halo for axis in self.axes]
        tile: list[Index] = []
        window: list[Index] = []
        for axis in reversed(range(len(self.axes))):
            reserved = product(halo + (2 if halo else 1) for halo in halos[:axis])
            limit = capacity // (reserved * product(window)) - halos[axis]
            if window:
                size = let(balanced(positions[axis], limit))
                window.insert(0, let(size + halos[axis]))
            else:
                whole_vectors = balanced(positions[axis], max(limit, 2 * width), width)
                size = let(minimum(whole_vectors, balanced(positions[axis], positions[axis])))
                window.append(let(size + halos[axis] - self._shared_padding(size, width)))
            tile.insert(0, size)
        counts = [let(ceil_div(total, size)) for total, size in zip(positions, tile)]
        return Tiling(positions, tile, counts, window)

    def _shared_padding(self, tile: Index, width: int) -> int:
        """Columns saved when a row's right padding can be the next row's left padding."""
        axis = self.axes[-1]
        known = isinstance(axis.in_size, int) and isinstance(axis.out_size, int)
        if not known or axis.step > 1 or len(axis.origins) > 1:
            return 0
        if tile * len(axis.phases) < int(axis.out_size) + axis.crop:
            return 0
        left = -axis.origins[0]
        right = tile + axis.halo - left - int(axis.in_size)
        return max(0, min(left, right, axis.halo, width))

    def plane_bound(self, capacity: int, width: int) -> int:
        """The most elements that a plane of `tiling` can hold, whatever the run-time sizes."""
        sizes = [axis.out_size for axis in self.axes]
        if all(isinstance(size, int) for size in sizes):
            return product(self.tiling(sizes, capacity, width).window)
        outer = [axis.halo for axis in self.axes[:-1]]
        limit = capacity // product(halo + (2 if halo else 1) for halo in outer)
        halo = self.axes[-1].halo
        row = round_up(max(limit - halo, 2 * width), width)
        if isinstance(sizes[-1], int):
            row = min(row, max(1, ceil_div(sizes[-1] + self.axes[-1].crop, self.phases[-1])))
        # Only tiles of one row, which cannot shrink, can exceed the capacity.
        return max(capacity, (row + halo) * product(halo + 1 for halo in outer))

    def can_merge(self, count: int) -> bool:
        """Whether each run of `count` innermost phases reads the same window elements."""
        reads = [sorted(tap[1:] for tap in taps) for taps in self.axes[-1].phases]
        return len(reads) % count == 0 and all(
            read == reads[phase - phase % count] for phase, read in enumerate(reads)
        )

    def tap_table(self, merged: int = 1) -> "TapTable":
        """The taps of every phase, with `merged` innermost phases counted as one."""
        kernel_strides = [0, *row_major_strides(self.problem.kernel)]
        plane_strides = row_major_strides(self.planes)
        inner = [sorted(taps, key=lambda tap: tap[1:]) for taps in self.axes[-1].phases]
        starts, places, elements = [0], [], []
        for outer in itertools.product(*(axis.phases for axis in self.axes[:-1])):
            for phase in range(0, len(inner), merged):
                lasts = list(zip(*inner[phase : phase + merged]))
                for taps, last in itertools.product(itertools.product(*outer), lasts):
                    every = [*taps, last[0]]
                    plane = sum(tap.plane * stride for tap, stride in zip(every, plane_strides))
                    places.append([plane, *(tap.shift for tap in every)])
                    base = sum(tap.number * stride for tap, stride in zip(taps, kernel_strides))
                    elements.append([base + tap.number for tap in last])
                starts.append(len(places))
        return TapTable(*(np.array(table, np.int64) for table in (starts, places, elements)))

    def weight_packing(self, taps: "TapTable", channels: int, dtype: str) -> Packing:
        """Weights in the order that kernels read them, `channels` output channels at a time."""
        problem, merged = self.problem, taps.elements.shape[1]
        steps = np.array(
            [
                [block, *taps.elements[tap]]
                for start, end in itertools.pairwise(taps.starts)
                for block in range(self.blocks)
                for tap in range(start, end)
            ],
            np.int64,
        )

        def pack(weights: te.Tensor, table: te.Tensor) -> te.Tensor:
            def element(group: Expr, tile: Expr, step: Expr, inner: Expr, row: Expr) -> Expr:
                source = table[step, 0] * self.block + inner
                target = tile * channels + row // merged
                tap = table[step, 1 + row % merged]
                return weight_at(problem, weights, (group, source, target), tap).astype(dtype)

            return te.compute(self.packed_shape(taps, channels), element, name="packed")

        return Packing(pack, (steps,))

    def packed_shape(self, taps: "TapTable", channels: int) -> tuple[int, ...]:
        count, merged = taps.elements.shape
        tiles = ceil_div(self.problem.group_outputs, channels)
        return (self.problem.groups, tiles, self.blocks * count, self.block, channels * merged)

    @property
    def depth(self) -> int:
        """Multiply-adds for one position `q` of one output channel, over all phases."""
        return self.blocks * self.block * math.prod(self.problem.kernel)


def weight_at(
    problem: Convolution, weights: te.Tensor, channels: Sequence[Expr], tap: Expr
) -> Expr:
    """By group, input and output channel, and flat tap. It is zero where one does not exist."""
    (group, source, target), strides = channels, row_major_strides(problem.kernel)
    position = [tap // stride % size for stride, size in zip(strides, problem.kernel)]
    pair = (
        (group * problem.group_inputs + source, target)
        if problem.transposed
        else (group * problem.group_outputs + target, source)
    )
    exists = tirx.all(source < problem.group_inputs, target < problem.group_outputs, tap >= 0)
    return tirx.if_then_else(exists, weights(*pair, *position), tirx.const(0, weights.dtype))


class TapTable(NamedTuple):
    """Phase `p` owns taps `starts[p]` up to `starts[p + 1]`."""

    starts: np.ndarray
    places: np.ndarray  # for each tap: its plane, then its shift along each axis
    elements: np.ndarray  # for each tap: its flat kernel index in each merged phase
