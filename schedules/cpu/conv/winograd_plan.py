"""The shape of a Winograd kernel's work, for one choice of its parameters."""

import functools
import math
from collections.abc import Sequence

from tvm_ext.hardware.machine import Machine, item_bytes
from tvm_ext.problems import Convolution
from tvm_ext.schedules.common import winograd
from tvm_ext.schedules.common.winograd import Axis, Form
from tvm_ext.schedules.dsl.index import (
    Index,
    balanced,
    ceil_div,
    maximum,
    minimum,
    round_up,
    row_major_strides,
)
from tvm_ext.schedules.dsl.kernel import Choice

# Ranking the choices asks for the same few axes thousands of times.
_axis = functools.lru_cache(256)(winograd.axis)

# Weights along time are transformed during the run if they are this large, or if they would
# become half as large again.
_LATE_BYTES = 1 << 20


def axes_of(problem: Convolution, outputs: Sequence[int], cut: int, nested: int) -> list[Axis]:
    """For tiles of so many `outputs` along each axis. Only the first is `cut` or `nested`."""
    first = _axis(problem, 0, outputs[0], bool(cut), nested)
    return [first, *(_axis(problem, n, size, False) for n, size in enumerate(outputs) if n)]


class Plan:
    """A work item is a box of tiles, and a part: an outer phase and a block of output channels."""

    def __init__(self, problem: Convolution, machine: Machine, choice: Choice) -> None:
        rank = len(problem.kernel)
        self.width = machine.lanes("float32")
        outputs = [choice[f"outputs{n}"] for n in range(rank)]
        self.axes = axes_of(problem, outputs, choice["cut"], choice.get("nested", 0))
        self.in_16_bits, self.channels_last = bool(choice.get("int16")), problem.channels_last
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
        grown = size * self.points * self.pieces // self.axes[0].taps
        is_large = size >= _LATE_BYTES or 2 * grown >= 3 * _LATE_BYTES
        self.is_late = is_along_time and self.points > 1 and is_large and not self.in_16_bits
        # The vectors of input channels whose weights are transformed at once, and stay in L2.
        each = self.points * self.pieces * self.width * self.vectors * machine.vector_bytes
        self.chunk = balanced(self.in_vectors, machine.l2_bytes // 3 // each)
        self.packed_dtype = "int16" if self.in_16_bits else "float32"
        self.packed_bytes = math.prod(self.packed_shape) * item_bytes(self.packed_dtype)
        held = self.packed_bytes + self.scratch_vectors * machine.vector_bytes
        self.is_resident = held <= machine.core.winograd.resident_share * machine.l2_bytes

    @property
    def forms(self) -> list[Form]:
        return [form for axis in self.axes for form in axis.forms]

    def strides(self, steps: Sequence[Index]) -> list[Index]:
        """Along each form, from the step between a tile's inputs or outputs along each axis."""
        return [x for axis, step in zip(self.axes, steps) for x in axis.strides(step)]

    def point_strides(self, stride: int) -> list[int]:
        """Along each form of a transformed tile, if neighbouring points are `stride` apart."""
        return [x * stride for x in row_major_strides([n for x in self.axes for n in x.sizes])]

    # In elements. An odd number of vectors spreads a tile's points over all cache sets.
    @property
    def block_stride(self) -> int:
        return (self.room + self.extra) * self.width

    @property
    def tiles_stride(self) -> int:
        return (self.in_vectors * (self.room + self.extra) | 1) * self.width

    @property
    def sums_stride(self) -> int:
        return (self.columns * self.room | 1) * self.width

    def evened(self, spans: Index, cores: int) -> Index:
        """Along the only axis: the size of equal boxes, of whole register tiles, for all cores."""
        boxes = ceil_div(maximum(spans, 1), self.box[0])
        if self.parts % cores:
            shared = round_up(boxes, cores // math.gcd(cores, self.parts))
            boxes = shared if self.parts == 1 else minimum(shared, 2 * boxes - 1)
        size = round_up(ceil_div(maximum(spans, 1), boxes), self.fewest_spans)
        return minimum(size, self.box[0])

    @property
    def fewest_spans(self) -> int:
        """Along the only axis, those whose tiles are whole register tiles."""
        return self.rows // math.gcd(self.rows, self.axes[0].dilation)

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
    def near_vectors(self) -> int:
        """Those that should stay in L2. A late kernel passes over each chunk of tiles only once."""
        if not self.is_late:
            return self.scratch_vectors
        return self.points * (self.room * self.columns + (self.room + self.extra) * self.chunk)

    @property
    def packed_shape(self) -> tuple[int, ...]:
        panels = self.columns // self.vectors
        if self.is_late:
            sources = self.in_vectors * self.width
            return (self.parts, panels, sources, self.axes[0].taps, self.vectors * self.width)
        # In 16 bits a lane has two steps side by side, and after the last its scale.
        depth = self.depth + 2 * self.in_16_bits
        return (self.parts, self.points, panels, depth, self.vectors * self.width)
