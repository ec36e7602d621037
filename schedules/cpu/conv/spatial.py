"""Convolution with positions along the vector lanes and broadcast weights.

The rows of a window are treated as one long line, so narrow and odd widths waste only their halo.
A register tile holds several output channels, or several phases when channels are few. Depthwise
convolution is the tile of one row.
"""

from collections.abc import Sequence

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Convolution
from tvm_ext.schedules.cpu import driver
from tvm_ext.schedules.cpu.conv.frame import (
    Frame,
    capacities,
    fill_cycles,
    window_share,
)
from tvm_ext.schedules.cpu.conv.geometry import Geometry, Tiling
from tvm_ext.schedules.cpu.micro.product import spaced
from tvm_ext.schedules.cpu.micro.registers import interleave, tile_shapes
from tvm_ext.schedules.cpu.sinks.output import (
    Strided,
    write_grid,
)
from tvm_ext.schedules.cpu.sinks.sums import Sums
from tvm_ext.schedules.dsl.builder import Builder, Lanes, Memory
from tvm_ext.schedules.dsl.index import (
    Index,
    as_expr,
    ceil_div,
    dot,
    is_const,
    minimum,
    product,
)
from tvm_ext.schedules.dsl.kernel import Choice, Kernel
from tvm_ext.schedules.dsl.parts import shared

_MAX_ROWS, _MAX_VECTORS = 12, 8
_MAX_CHUNK = 16


def _phase_chunk(geometry: Geometry, width: int) -> int:
    """Innermost phases that one work item computes: all, or one vector's worth of a long stride."""
    phases = geometry.phases[-1]
    return phases if phases <= _MAX_CHUNK else width


def _merges(geometry: Geometry, width: int) -> list[int]:
    """How many innermost phases can share a register tile."""
    chunk = _phase_chunk(geometry, width)
    return [n for n in range(1, chunk + 1) if chunk % n == 0 and geometry.can_merge(n)]


def estimates(problem: Convolution, machine: Machine) -> list[tuple[float, Choice]]:
    """Every choice with its estimated cycles, the quickest first."""
    plain, aligned = Geometry(problem), Geometry(problem, aligned=True)
    width = machine.lanes(plain.dtype)
    further = [n for n in _merges(aligned, width) if not plain.can_merge(n)]
    found = _estimates(plain, _merges(plain, width), machine)
    return sorted(found + _estimates(aligned, further, machine), key=lambda entry: entry[0])


def _estimates(
    geometry: Geometry, merges: Sequence[int], machine: Machine
) -> list[tuple[float, Choice]]:
    problem, width = geometry.problem, machine.lanes(geometry.dtype)
    chunks = ceil_div(geometry.phases[-1], _phase_chunk(geometry, width))
    widest = dict(tile_shapes(machine, _MAX_ROWS, _MAX_VECTORS))  # the most vectors, by rows
    found: list[tuple[float, Choice]] = []
    for capacity in capacities(geometry, machine):
        tiling = geometry.tiling(geometry.nominal_outputs(), capacity, width)
        tiles = problem.groups * product(tiling.counts)
        fill = fill_cycles(geometry, tiling, machine)
        crowding = 1 + machine.core.spatial_lanes.crowding * window_share(geometry, tiling, machine)
        for merged in merges:
            for channels in range(1, min(problem.group_outputs, max(widest) // merged) + 1):
                parts = ceil_div(problem.group_outputs, channels) * chunks
                most = widest[channels * merged]
                for vectors in range(max(1, most - 1), most + 1):
                    tile = {"channels": channels, "phases": merged, "vectors": vectors}
                    item = _item_cycles(geometry, tiling, machine, tile) * crowding / chunks
                    cycles = driver.cycles(machine, tiles, parts, fill, item)
                    found.append((cycles, tile | {"window": capacity}))
    return found


def _item_cycles(geometry: Geometry, tiling: Tiling, machine: Machine, tile: Choice) -> float:
    """One tile of positions times one block of output channels, in all phases."""
    width, phases = machine.lanes(geometry.dtype), product(geometry.phases)
    channels, merged = tile["channels"], tile["phases"]
    rows, core, costs = channels * merged, machine.core, machine.core.spatial_lanes
    # The vectors of a plane, taken as one line with the halo between its rows.
    line = ceil_div((tiling.tile[-2] - 1) * tiling.window[-1] + tiling.tile[-1], width)
    sums_bytes = line * machine.vector_bytes * (channels + 1) * _phase_chunk(geometry, width)
    storing = costs.store if sums_bytes <= core.l1_bytes else costs.store_in_l2

    def register_tile(vectors: int) -> float:
        waiting = costs.wait + costs.wait_each * vectors
        steps = geometry.depth * (core.step(rows, vectors, core.vector_astride) + waiting)
        return (steps + phases * (costs.tile_start + storing * rows * vectors)) / merged

    is_exact = geometry.static and all(n % t == 0 for n, t in zip(tiling.positions, tiling.tile))
    plane = driver.run_cycles(line, tile["vectors"], register_tile, is_exact)
    streaming = geometry.depth * channels * core.window.weight
    return core.window.item_start + streaming + product(tiling.tile[:-2]) * plane


def build(problem: Convolution, machine: Machine, choice: Choice) -> Kernel:
    geometry = Geometry(problem, aligned=not Geometry(problem).can_merge(choice["phases"]))
    return _Kernel(Frame(geometry, machine, choice, choice["channels"]), choice).build()


class _Kernel:
    """A work item is a tile, a block of channels and a chunk of the innermost phases."""

    def __init__(self, frame: Frame, choice: Choice) -> None:
        self.frame, self.k, self.width, self.choice = frame, frame.k, frame.width, choice
        self.chunk = _phase_chunk(frame.geometry, frame.width)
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
        (first, channels), length = (
            frame.channels(self.tile, self.block),
            frame.row_length(self.tile),
        )
        whole, column = frame.output(self.tile, first, [*plane, 0, 0], phase)
        pitch = frame.walk.tiling.window[-1] * chunk
        for channel in k.loop(channels):
            output = whole.at(k, [channel]).along((-2, 1), (-1, 1))
            sums = Strided(self.sums, channel * chunk * self.stride, [pitch, 1])
            if chunk > 1:
                woven = k.scratch(chunk * self.stride, self.sums.dtype)
                lines = Strided(self.sums, as_expr(sums.start), [self.stride])
                _weave(k, lines, woven, as_expr(count), chunk, self.width)
                sums = Strided(woven, 0, sums.strides)
            if chunk == self.phases:
                frame.write(k, *frame.cropped(output, column, sums, [rows, length]), self.width)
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
