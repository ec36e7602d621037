"""Convolution with positions along the vector lanes and broadcast weights.

The rows of a window are treated as one long line, so narrow and odd widths waste only their halo.
A register tile holds several output channels, or several phases when channels are few. Depthwise
convolution is the tile of one row.
"""

from collections.abc import Sequence

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Convolution
from tvm_ext.schedules.cpu.conv.frame import Frame
from tvm_ext.schedules.cpu.conv.geometry import Geometry
from tvm_ext.schedules.cpu.micro.product import spaced
from tvm_ext.schedules.cpu.micro.registers import interleave
from tvm_ext.schedules.cpu.sinks.output import Strided, write_grid
from tvm_ext.schedules.cpu.sinks.sums import Sums
from tvm_ext.schedules.dsl.builder import Builder, Lanes, Memory
from tvm_ext.schedules.dsl.index import Index, as_expr, ceil_div, dot, is_const, minimum, product
from tvm_ext.schedules.dsl.kernel import Choice, Kernel
from tvm_ext.schedules.dsl.parts import shared

_MAX_CHUNK = 16


def phase_chunk(geometry: Geometry, width: int) -> int:
    """Innermost phases that one work item computes: all, or one vector's worth of a long stride."""
    phases = geometry.phases[-1]
    return phases if phases <= _MAX_CHUNK else width


def build(problem: Convolution, machine: Machine, choice: Choice) -> Kernel:
    geometry = Geometry(problem, aligned=not Geometry(problem).can_merge(choice["phases"]))
    return _Kernel(Frame(geometry, machine, choice, choice["channels"]), choice).build()


class _Kernel:
    """A work item is a tile, a block of channels and a chunk of the innermost phases."""

    def __init__(self, frame: Frame, choice: Choice) -> None:
        self.frame, self.k, self.width, self.choice = frame, frame.k, frame.width, choice
        self.chunk = phase_chunk(frame.geometry, frame.width)
        *self.outer_phases, self.phases = frame.geometry.phases
        self.stride = (ceil_div(frame.plane_bound, self.width) + 1 | 1) * self.width  # of a line

    def build(self) -> Kernel:
        k, frame, walk, chunk = self.k, self.frame, self.frame.walk, self.chunk
        merged, dtype = self.choice["phases"], frame.geometry.dtype
        for tile, (block, part) in frame.items([ceil_div(self.phases, chunk)]):
            self.tile, self.block = tile, block
            self.sums = k.scratch(self.choice["channels"] * chunk * self.stride, dtype)
            present = k.piece(self.phases, chunk, part * chunk)
            for outer in k.loop(product(self.outer_phases)):
                phase = k.unravel(outer, self.outer_phases)
                *planes, rows = (walk.extent_in_phase(self.tile, *x) for x in enumerate(phase))
                length = (rows - 1) * walk.tiling.window[-1] + self.tile.extent[-1]
                count = k.let(ceil_div(length, self.width))
                for _ in k.when(rows > 0):
                    for plane in k.grid(planes):
                        for run in k.loop(present // merged):
                            number = (outer * self.phases + part * chunk) // merged + run
                            self._multiply(plane, phase, run, k.let(number), count)
                        self._write(plane, [*phase, part * chunk], (rows, count, present))
        return frame.finish()

    def _multiply(
        self,
        plane: Sequence[Index],
        phase: Sequence[Index],
        run: Index,
        number: Index,
        count: Index,
    ) -> None:
        """A plane as one line of `count` vectors, in a run of merged phases."""
        k, frame, width, merged = self.k, self.frame, self.width, self.choice["phases"]
        window, weights, depth = frame.sources(self.tile, self.block, number)
        rows = range(self.choice["channels"] * merged)
        lines = [row // merged * self.chunk + row % merged for row in rows]
        for at, vectors in k.runs(count, self.choice["vectors"]):
            if self.chunk == self.phases:
                self._prefetch(plane, phase, at * width, vectors * width * merged, run)
            start = k.let(dot(plane, frame.walk.pitches) + at * width)
            inputs = window._replace(start=start, lines=spaced(vectors, width))
            corner = as_expr(run * merged * self.stride + at * width)
            sink = Sums(self.sums, corner, lines, as_expr(self.stride), width)
            frame.multiply(k, frame.tile, weights._replace(lines=[*rows]), inputs, depth, sink)

    def _prefetch(
        self, plane: Sequence[Index], phase: Sequence[Index], at: Index, share: int, run: Index
    ) -> None:
        """Each run of phases asks for its share of what a register tile's positions will touch."""
        k, frame = self.k, self.frame
        position = k.unravel(k.let(at), frame.walk.tiling.window[-2:])
        first, present = frame.channels(self.tile, self.block)
        output, _ = frame.output(self.tile, first, [*plane, *position], [*phase, run * share])
        for channel in k.loop(present):
            for memory, start, strides in output.at(k, [channel]).tensors:
                memory.prefetch_run(start, 0 if is_const(strides[-1], 0) else share)

    def _write(
        self, plane: Sequence[Index], phase: Sequence[Index], sizes: tuple[Index, Index, Index]
    ) -> None:
        """`sizes` are the plane's rows and vectors, and the phases that the chunk has."""
        k, frame, chunk, (rows, count, present) = self.k, self.frame, self.chunk, sizes
        first, channels = frame.channels(self.tile, self.block)
        length = frame.row_length(self.tile)
        whole, column = frame.output(self.tile, first, [*plane, 0, 0], phase)
        pitch = frame.walk.tiling.window[-1] * chunk
        lines = (chunk, self.stride) if self.phases in (2, 4) and chunk < self.width else (1, 0)
        for channel in k.loop(channels):
            output = whole.at(k, [channel]).along((-2, 1), (-1, 1))
            sums = Strided(self.sums, channel * chunk * self.stride, [pitch, 1])
            if lines[0] > 1:
                sums = sums._replace(start=sums.start * chunk)
            elif chunk > 1:
                woven = k.scratch(chunk * self.stride, self.sums.dtype)
                apart = Strided(self.sums, as_expr(sums.start), [self.stride])
                _weave(k, apart, woven, as_expr(count), chunk, self.width)
                sums = Strided(woven, 0, sums.strides)
            if chunk == self.phases:
                grid = frame.cropped(output, column, sums, [rows, length])
                frame.write(k, *grid, self.width, 0, lines)
                continue
            for row, n in k.grid([rows, ceil_div(length - phase[-1], self.phases)]):
                at, size = n * self.phases, minimum(present, length - n * self.phases - phase[-1])
                ends = output.at(k, [row, at]), column + at, sums.at(k, [row, n * chunk])
                write_grid(k, *frame.cropped(*ends, [1, size]), self.width)


@shared
def _weave(
    k: Builder, lines: Strided, woven: Memory, count: Index, phases: int, width: int
) -> None:
    """Interleaves the lines of `phases` phases, each `count` vectors long, into output order."""
    sums, starts = lines.memory, [lines.at(k, [n]).start for n in range(phases)]
    if phases & (phases - 1):
        for at in k.loop(count * width):
            for phase, start in enumerate(starts):
                woven[at * phases + phase] = sums[start + at]
        return
    for at in k.loop(count):
        vectors = [sums.load(start + at * width, Lanes(width)) for start in starts]
        for n, vector in enumerate(interleave(k, vectors)):
            woven[(at * phases + n) * width] = vector
