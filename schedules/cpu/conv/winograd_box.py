"""A thread's box of Winograd tiles, and the way from the input to their transforms."""

from collections.abc import Sequence

from tvm_ext.problems import Convolution, TensorSpec
from tvm_ext.schedules.cpu.conv.winograd_plan import Plan
from tvm_ext.schedules.cpu.conv.winograd_range import Ranges
from tvm_ext.schedules.cpu.micro import transforms
from tvm_ext.schedules.cpu.micro.transforms import FORWARD, Points
from tvm_ext.schedules.cpu.sinks.output import Strided
from tvm_ext.schedules.cpu.sources import window
from tvm_ext.schedules.dsl.builder import Builder, Memory, constant
from tvm_ext.schedules.dsl.index import Index, as_expr, ceil_div, dot, product, row_major_strides

DTYPE = "float32"


def channels_second(problem: Convolution) -> list[int]:
    """The axes of the data, or of the output, in the order batch, channels, positions."""
    rank = len(problem.kernel) + 2
    return [0, rank - 1, *range(1, rank - 1)] if problem.channels_last else [*range(rank)]


def strides_of(k: Builder, spec: TensorSpec) -> list[Index]:
    return [k.let(x) for x in row_major_strides(k.sizes(spec.shape))]


class Box:
    """`first` and `extent` count images, and then spans along each axis."""

    def __init__(
        self,
        k: Builder,
        problem: Convolution,
        plan: Plan,
        first: Sequence[Index],
        extent: Sequence[Index],
    ) -> None:
        self.k, self.problem, self.plan, self.first, self.extent = k, problem, plan, first, extent
        # Quantising reads on, to a whole number of vectors of tiles.
        self.tiles = k.scratch(plan.points * plan.tiles_stride + plan.width**2, DTYPE)
        self.sums = k.scratch(plan.points * plan.sums_stride, DTYPE)
        self.ranges = Ranges(k, problem, plan)
        self.grid = [extent[0], *(k.let(n * x.dilation) for n, x in zip(extent[1:], plan.axes))]
        # The register tiles that the box's Winograd tiles fill.
        self.turns = k.let(ceil_div(product(self.grid), plan.rows))

    def fill(self, data: Strided) -> None:
        """Transforms every tile, one vector of input channels at a time."""
        k, plan, problem, width = self.k, self.plan, self.problem, self.plan.width
        cells, *pitches = row_major_strides([1, *plan.window])
        planes = plan.in_vectors if problem.channels_last else 1
        copy = k.scratch(planes * (cells | 1) * width, DTYPE)
        sizes = k.sizes(problem.in_size)
        reaches = [
            window.Reach(k.let(first * x.span + x.origin), 1, k.let(x.reach(n)), *rest)
            for x, first, n, *rest in zip(
                plan.axes, self.first[1:], self.extent[1:], sizes, data.strides[2:], pitches
            )
        ]
        self.ranges.start(self.extent[0])
        common = data.memory, copy, problem.prologue, width
        for image in k.loop(self.extent[0]):
            peaks = self.ranges.peaks, as_expr(image * cells)
            source = k.let((self.first[0] + image) * data.strides[0])
            if problem.channels_last:
                apart = as_expr((cells | 1) * width)
                whole = window.Vectors(*common, problem.in_channels, apart, *peaks)
                window.fill(k, whole, reaches, source, 0)
            for vector in k.loop(plan.in_vectors):
                if not problem.channels_last:
                    present = k.piece(problem.in_channels, width, vector * width)
                    one = window.Turned(
                        *common, present, data.strides[1], plan.in_vectors > 1, *peaks
                    )
                    window.fill(k, one, reaches, source + vector * width * data.strides[1], 0)
                self._transform(copy, vector * (cells | 1) * width * (planes > 1), image, vector)
        # The last register tile reads on, and a stale subnormal there would be slow.
        used = k.let(self.extent[0] * product(self._tiles()) * width)
        spares = -product(self.grid) % plan.rows
        for spare, point, vector in k.grid([spares, plan.points, plan.in_vectors]):
            cell = dot([spare, point, vector], [width, plan.tiles_stride, plan.block_stride])
            self.tiles[used + cell] = constant(0, DTYPE, width)
        self.ranges.judge(self.extent)

    def _tiles(self) -> list[Index]:
        """Along each axis, the tiles lie by span and then by their place among those of one."""
        spans = [self.extent[1] + self.plan.pieces - 1, *self.extent[2:]]
        return [n for count, x in zip(spans, self.plan.axes) for n in (count, x.dilation)]

    def _transform(self, copy: Memory, start: Index, image: Index, vector: Index) -> None:
        k, plan, width, axes = self.k, self.plan, self.plan.width, self.plan.axes
        pitches, grid = row_major_strides(plan.window), self._tiles()
        count, *moves = (k.let(x * width) for x in row_major_strides([1, *grid]))
        steps = plan.strides([pitch * x.dilation * width for pitch, x in zip(pitches, axes)])
        reads = [n * pitch * width for pitch, axis in zip(pitches, axes) for n in (axis.span, 1)]
        corner = vector * plan.block_stride + image * count
        target = Points(self.tiles, corner, plan.point_strides(plan.tiles_stride), moves)
        ends = Points(copy, start, steps, reads), target
        transforms.transform(k, FORWARD, plan.forms, ends, grid, width, len(axes))
