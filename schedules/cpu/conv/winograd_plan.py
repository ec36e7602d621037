"""The shape of a Winograd kernel's work, for one choice of its parameters."""

import functools
import math
from collections.abc import Sequence

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Convolution
from tvm_ext.schedules.common import winograd
from tvm_ext.schedules.common.winograd import Axis
from tvm_ext.schedules.dsl.index import ceil_div, round_up
from tvm_ext.schedules.dsl.kernel import Choice

# Ranking the choices asks for the same few axes thousands of times.
_axis = functools.lru_cache(256)(winograd.axis)

# From here on, the weights of a layer along time are transformed during the run.
LATE_BYTES = 1 << 20


def axes_of(problem: Convolution, outputs: Sequence[int], cut: int) -> list[Axis]:
    """For tiles of so many `outputs` along each axis. `cut` cuts the first axis's filter."""
    return [_axis(problem, n, size, bool(cut and n == 0)) for n, size in enumerate(outputs)]


class Plan:
    """A work item is a box of tiles, and a part: an outer phase and a block of output channels."""

    def __init__(self, problem: Convolution, machine: Machine, choice: Choice) -> None:
        rank = len(problem.kernel)
        self.width = machine.lanes("float32")
        self.axes = axes_of(problem, [choice[f"outputs{n}"] for n in range(rank)], choice["cut"])
        self.points = math.prod(axis.points for axis in self.axes)  # of one transformed tile
        self.pieces = self.axes[0].pieces
        self.phases = self.axes[-1].stride  # those of the innermost axis
        self.outer_phases = [axis.stride for axis in self.axes[:-1]]

        # The register tile of the matrix product: Winograd tiles by vectors of output channels.
        self.rows, self.vectors = choice["rows"], choice["vectors"]
        self.in_vectors = ceil_div(problem.in_channels, self.width)
        self.depth = self.pieces * self.in_vectors * self.width

        # A part's columns are its vectors of channels, each in every innermost phase.
        self.columns = math.lcm(self.vectors, self.phases)
        self.block = self.columns // self.phases
        self.blocks = ceil_div(problem.out_channels, self.block * self.width)
        self.parts = math.prod(self.outer_phases) * self.blocks

        self.images, self.box = choice["images"], [choice[f"spans{n}"] for n in range(rank)]
        self.tiles = self.count(self.images, self.box)
        self.room = round_up(self.tiles, self.rows)  # the tiles, in whole register tiles
        self.extra = self.count(1, [self.pieces - 1, *self.box[1:]])  # that only later pieces read

        # Transformed weights are about three times as large. A speech model has many such layers,
        # often over few frames, so they would fill its memory and be slow to stream from there.
        is_along_time = rank == 1 and isinstance(problem.in_size[0], str)
        size = 4 * math.prod(map(int, problem.inputs[1].shape))
        self.is_late = is_along_time and self.points > 1 and size >= LATE_BYTES
        held = 4 * math.prod(self.packed_shape) + self.scratch_vectors * machine.vector_bytes
        self.is_resident = held <= machine.core.winograd.resident_share * machine.l2_bytes

    def count(self, images: int, spans: Sequence[int]) -> int:
        """The tiles in a box of so many images, and spans along each axis."""
        return images * math.prod(n * axis.dilation for n, axis in zip(spans, self.axes))

    @property
    def window(self) -> list[int]:
        """The cells that a box reads of one image. A row's last square of lanes runs over."""
        *outer, inner = (axis.reach(n) for axis, n in zip(self.axes, self.box))
        return [*outer, inner + self.width - 1 | 1]

    @property
    def scratch_vectors(self) -> int:
        """A thread's transformed tiles and their sums."""
        transformed = (self.room + self.extra) * self.in_vectors
        return self.points * (transformed + self.room * self.columns)

    @property
    def packed_shape(self) -> tuple[int, ...]:
        panels = self.columns // self.vectors
        if self.is_late:
            sources = self.in_vectors * self.width
            return (self.parts, panels, sources, self.axes[0].taps, self.vectors * self.width)
        return (self.parts, self.points, panels, self.depth, self.vectors * self.width)
