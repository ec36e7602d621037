"""The tiles that tensor cores may use, and the estimate that ranks them.

Time is in cycles of one multiprocessor.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tvm_ext.hardware import nvidia
from tvm_ext.hardware.machine import Machine
from tvm_ext.schedules.dsl.index import ceil_div, clamp
from tvm_ext.schedules.dsl.kernel import Choice
from tvm_ext.schedules.gpu.builder import WARP
from tvm_ext.schedules.gpu.cores.copies import Route, Way
from tvm_ext.schedules.gpu.cores.formats import FORMATS
from tvm_ext.schedules.gpu.cores.tile import SIDE, WORDS, Tile

# A block's rows and columns in sixteens, and its warps.
_BLOCKS = (
    *((8, 8, 4), (8, 8, 8), (4, 16, 4), (4, 16, 8), (4, 8, 4), (4, 8, 8), (8, 4, 4), (8, 4, 8)),
    *((4, 4, 4), (4, 4, 8), (2, 16, 8), (2, 8, 4), (8, 2, 4), (2, 4, 4), (4, 2, 4), (2, 2, 4)),
    *((1, 8, 4), (1, 4, 4)),
)
MOST_THREADS = 8 * WARP
_GROUPS, _STAGES, _SPLITS = (2, 4, 8), (2, 3, 4), (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_BATCHES = {1: (1,), 2: (4, 2)}  # by the parts of a value
_MOST_REGISTERS, _MOST_RESIDENT = 255, 4
_LOOPING = 25  # the instructions that a warp spends on a step itself
_LEAST_ROOM = 64 << 10
_MOST_PRODUCTS = 768  # of a warp in one step, which is unrolled


@dataclass(frozen=True)
class Costs:
    """What a multiprocessor spends on each of these."""

    # Four units work side by side, and the busiest sets the pace.
    product: float = 1.6  # of 16 by 8 sums, on tensor cores
    instruction: float = 0.3  # of a warp
    shared_byte: float = 0.0078
    fetched_byte: float = 0.021
    strided_value: float = 0.1
    written_value: float = 0.15
    strided_write: float = 0.1
    step: float = 60
    held_latency: float = 700
    copy_latency: float = 700
    block_latency: float = 2000
    alone: float = 0.3  # how much longer its work takes a block of four warps with no neighbour
    launch: float = 3000
    part_value: float = 0.15
    rearranged_value: float = 1.0


COSTS = Costs()


@dataclass(frozen=True)
class Work:
    """One form of a problem. The sum goes `repeats` times over `depth` terms of each tap."""

    sizes: tuple[int, int, int]  # the batch, the rows and the columns
    depth: int
    routes: Sequence[Route]
    parameters: Choice
    repeats: int = 1
    # The elements from one thread's access to its neighbour's.
    write_stride: int = 1
    read_strides: Sequence[int] = (1, 1)
    rearranged: Sequence[int] = ()  # the elements of each kernel that runs first


def shared_bytes(tile: Tile, routes: Sequence[Route]) -> int:
    """The sums take the place of the slices in the end."""
    slices = sum(x.buffers(tile) * x.slice_words(tile, side) for side, x in enumerate(routes))
    return 4 * max(slices, math.prod(tile.spans))


def registers(tile: Tile, routes: Sequence[Route]) -> int:
    """A thread's, generously."""
    parts = tile.format.parts
    count = math.prod(tile.shares) // WARP + 40 + min(tile.shares) // 2 * (parts - 1)
    count += (min(tile.shares) // 4 + 4) * parts * max(tile.batch, 2) + 12 * (parts - 1)
    for span, route in zip(tile.spans, routes):
        rounds = sum(ceil_div(n * tile.groups, tile.threads) for n in (span, max(route.taps)))
        each = {
            Way.PACKED: 0,
            Way.DIRECT: 3,
            Way.HELD: tile.format.group + 3 + 2 * route.along_depth,
        }
        count += rounds * each[route.way]
    return count


def planned(tile: Tile, routes: Sequence[Route]) -> int:
    """The blocks whose registers one multiprocessor should hold."""
    return clamp(nvidia.REGISTERS // (tile.threads * registers(tile, routes)), 1, _MOST_RESIDENT)


def estimates(machine: Machine, works: Sequence[Work], held_as: int) -> list[tuple[float, Choice]]:
    found: list[tuple[float, Choice]] = []
    for work in works:
        for choice in _fitting(machine, work, held_as):
            steps = work.repeats * ceil_div(work.depth, choice["slice"])
            tile = Tile.of(choice)
            most = 4 * machine.generation.multiprocessors // _tiles(work, tile)
            for splits in (n for n in _SPLITS if n == 1 or n <= min(most, steps // 2)):
                if (splits - 1) * ceil_div(steps, splits) < max(steps, 1):
                    time = cycles(machine, work, tile, splits)
                    found.append((time, {**choice, "splits": splits, **work.parameters}))
    return sorted(found, key=lambda entry: entry[0])


def _fitting(machine: Machine, work: Work, held_as: int) -> Iterator[Choice]:
    is_queued = any(route.way is not Way.HELD for route in work.routes)
    # Two blocks hide each other's waits, but small multiprocessors cannot spare the room.
    half = machine.generation.shared_bytes // 2 - nvidia.RESERVED_BYTES
    room = min(machine.dynamic_bytes, max(half, _LEAST_ROOM))
    kind, taps = FORMATS[held_as], len(work.routes[0].taps)
    for (m, n, warps), groups, stages, batch in itertools.product(
        _BLOCKS, _GROUPS, _STAGES, _BATCHES[kind.parts]
    ):
        size = groups * kind.group
        choice = {"rows": m, "columns": n, "slice": size, "tensor_cores": held_as, "warps": warps}
        choice |= {"stages": stages} | ({"batch": batch} if batch > 1 else {})
        tile = Tile.of(choice)
        is_smallest = (m, n) == (2, 2) or (m, n) == (1, 4)
        sides = zip(tile.spans, work.sizes[1:])
        if (
            (is_smallest or all(span < 2 * total or span == 2 * SIDE for span, total in sides))
            and (batch <= 2 or taps * groups // 2 > 2)
            and (groups == _GROUPS[0] or size < 2 * work.depth)
            and (stages == 2 or (is_queued and (stages - 1) * size < work.repeats * work.depth))
            and shared_bytes(tile, work.routes) <= room
            and registers(tile, work.routes) <= _MOST_REGISTERS
            and _products(tile, work) <= _MOST_PRODUCTS * warps
        ):
            yield choice


def _tiles(work: Work, tile: Tile) -> int:
    return max(1, work.sizes[0] * math.prod(map(ceil_div, work.sizes[1:], tile.spans)))


def _products(tile: Tile, work: Work) -> int:
    """The instructions of a block's step that run on tensor cores."""
    depth = len(work.routes[0].taps) * tile.groups // 2
    return math.prod(tile.spans) // 128 * depth * (2 * tile.format.parts - 1)


def _step_cycles(work: Work, tile: Tile, costs: Costs) -> float:
    kind, products, taps = tile.format, _products(tile, work), len(work.routes[0].taps)
    batches = ceil_div(taps * tile.groups // 2, tile.batch) * (kind.parts - 1)
    instructions = 2.0 * products + batches * math.prod(tile.spans) / WARP + _LOOPING * tile.warps
    shared = fetched = strided = 0.0
    converting = 3 if kind.parts > 1 else kind.each % 2  # instructions for a value
    for side, route in enumerate(work.routes):
        words = tile.warps * tile.shares[side] * taps * tile.groups * WORDS * route.parts(tile)
        is_scalar = route.way is Way.DIRECT and not route.along_depth and kind.each == 1
        instructions += words / WARP * ((1 if is_scalar else 0.25) + converting * route.is_whole)
        stored = route.slice_words(tile, side)
        shared += 4 * (words + stored)
        if route.way is Way.HELD:
            values = (tile.spans[side] + max(route.taps)) * tile.groups * kind.group
            instructions += values / WARP * (4 + converting)
            strided += values * (min(work.read_strides[side], 8) - 1)
            fetched += 4 * stored / route.parts(tile)
        else:
            instructions += stored / WARP
            fetched += 4 * stored
    return costs.step + _slowest(
        products * costs.product,
        instructions * costs.instruction,
        shared * costs.shared_byte,
        fetched * costs.fetched_byte + strided * costs.strided_value,
    )


def _slowest(*times: float) -> float:
    """A little more than the largest, since nothing overlaps perfectly."""
    return sum(time**3 for time in times) ** (1 / 3)


def cycles(machine: Machine, work: Work, tile: Tile, splits: int, costs: Costs = COSTS) -> float:
    size, busy = tile.groups * tile.format.group, _step_cycles(work, tile, costs)
    steps = ceil_div(work.repeats * ceil_div(work.depth, size), splits)
    is_held = any(route.way is Way.HELD for route in work.routes)
    latency = costs.held_latency if is_held else costs.copy_latency / (tile.stages - 1)
    strided = (min(work.write_stride, 8) - 1) * costs.strided_write
    writing = math.prod(tile.spans) * (costs.written_value + strided * (splits == 1))
    # A multiprocessor's blocks hide each other's waits, if it has room for several.
    blocks = ceil_div(_tiles(work, tile) * splits, machine.generation.multiprocessors)
    needs = tile.threads, registers(tile, work.routes), shared_bytes(tile, work.routes)
    waves = ceil_div(blocks, max(1, machine.generation.resident(*needs)))
    slowed = 1 + costs.alone * 4 / tile.warps
    alone = costs.block_latency + steps * _slowest(busy * slowed, latency) + writing * slowed
    total = _slowest(blocks * (steps * busy + writing), waves * alone)
    results = math.prod(work.sizes) / machine.generation.multiprocessors
    if splits > 1:
        total += costs.launch + results * (splits * costs.part_value + strided)
    moved = sum(work.rearranged) / machine.generation.multiprocessors
    return total + len(work.rearranged) * costs.launch + moved * costs.rearranged_value
