"""The tiles that tensor cores may use, and the estimate that ranks them.

Time is in cycles of one multiprocessor.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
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
_MOST_WAVES = 4  # a sum is not split into more blocks than so many for each multiprocessor
_LOOPING = 25  # the instructions that a warp spends on a step itself
_DIVIDING = 8  # and on a division, with the use of its results
_LEAST_ROOM = 64 << 10
_MOST_PRODUCTS = 768  # of a warp in one step, which is unrolled


@dataclass(frozen=True)
class Costs:
    """What a multiprocessor spends on each of these."""

    instruction: float = 0.6  # of a warp, other than a product. So few warps cannot hide them.
    # Three units work side by side, and the busiest sets the pace.
    product: float = 1.6  # of 16 by 8 sums, on tensor cores
    shared_byte: float = 0.0078
    fetched_byte: float = 0.04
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
    divisions: int = 0  # that finding one term of the sum takes
    rearranged: Sequence[int] = ()  # the elements of each kernel that runs first


def shared_bytes(tile: Tile, routes: Sequence[Route]) -> int:
    """The sums take the place of the slices in the end."""
    slices = sum(x.buffers(tile) * x.slice_words(tile, side) for side, x in enumerate(routes))
    return 4 * max(slices, math.prod(tile.spans))


def registers(tile: Tile, routes: Sequence[Route]) -> int:
    """A thread's, generously."""
    parts = tile.format.parts
    count = math.prod(tile.shares) // WARP + 40 + min(tile.shares) // 2 * (parts - 1)
    count += (min(tile.shares) // 4 + 4) * parts * max(tile.batch, 2) + 4 * (parts - 1)
    count += 4 * tile.batch * all(route.parts(tile) > 1 for route in routes)
    for span, route in zip(tile.spans, routes):
        rounds = sum(ceil_div(n * tile.groups, tile.threads) for n in (span, max(route.taps)))
        each = {
            Way.PACKED: 0,
            Way.DIRECT: 2,
            Way.HELD: tile.format.group + 3 + 2 * route.along_depth,
        }
        count += rounds * each[route.way]
    return count


def planned(tile: Tile, routes: Sequence[Route]) -> int:
    """The blocks whose registers one multiprocessor should hold."""
    # ptxas splits weights early, and would rather spill than wait.
    needed = registers(tile, routes) + 6 * tile.batch * any(x.is_unsplit for x in routes)
    return clamp(nvidia.REGISTERS // (tile.threads * needed), 2, _MOST_RESIDENT)


def estimates(machine: Machine, works: Sequence[Work], held_as: int) -> list[tuple[float, Choice]]:
    found: list[tuple[float, Choice]] = []
    for work in works:
        for choice, tile in _fitting(machine, work, held_as):
            steps = work.repeats * ceil_div(work.depth, choice["slice"])
            most = min(
                steps // 2, _MOST_WAVES * machine.generation.multiprocessors // _tiles(work, tile)
            )
            time = cycles(machine, work, tile)
            for splits in _SPLITS:
                if splits == 1 or (
                    splits <= most and (splits - 1) * ceil_div(steps, splits) < steps
                ):
                    found.append((time(splits), {**choice, "splits": splits, **work.parameters}))
    return sorted(found, key=lambda entry: entry[0])


def _fitting(machine: Machine, work: Work, held_as: int) -> Iterator[tuple[Choice, Tile]]:
    """Those that the GPU can hold, and that would not be mostly empty."""
    kind, routes = FORMATS[held_as], work.routes
    is_queued = any(route.way is not Way.HELD for route in routes)
    # Two blocks hide each other's waits, but small multiprocessors cannot spare the room.
    half = machine.generation.shared_bytes // 2 - nvidia.RESERVED_BYTES
    room = min(machine.dynamic_bytes, max(half, _LEAST_ROOM))
    blocks = [
        x
        for x in _BLOCKS
        if all(n <= 2 or SIDE * n < 2 * total for n, total in zip(x, work.sizes[1:]))
    ]
    for (m, n, warps), groups, stages, batch in itertools.product(
        blocks, _GROUPS, _STAGES, _BATCHES[kind.parts]
    ):
        size, tile = (
            groups * kind.group,
            Tile(kind, (SIDE * m, SIDE * n), groups, warps, stages, batch),
        )
        if (
            (groups == _GROUPS[0] or size < 2 * work.depth)
            and (batch <= 2 or len(routes[0].taps) * groups // 2 > 2)
            and (stages == 2 or (is_queued and (stages - 1) * size < work.repeats * work.depth))
            and _products(tile, work) <= _MOST_PRODUCTS * warps
            and shared_bytes(tile, routes) <= room
            and registers(tile, routes)
            <= min(_MOST_REGISTERS, nvidia.REGISTERS // 2 // tile.threads)
        ):
            choice = {"rows": m, "columns": n, "slice": size, "tensor_cores": held_as}
            yield choice | {"warps": warps, "stages": stages, "batch": batch}, tile


def _tiles(work: Work, tile: Tile) -> int:
    return max(1, work.sizes[0] * math.prod(map(ceil_div, work.sizes[1:], tile.spans)))


def _products(tile: Tile, work: Work) -> int:
    """The instructions of a block's step that run on tensor cores."""
    depth = len(work.routes[0].taps) * tile.groups // 2
    return math.prod(tile.spans) // 128 * depth * (2 * tile.format.parts - 1)


def _step_cycles(work: Work, tile: Tile, costs: Costs) -> float:
    kind, products, taps = tile.format, _products(tile, work), len(work.routes[0].taps)
    batches = ceil_div(taps * tile.groups // 2, tile.batch) * (kind.parts - 1)
    instructions = batches * math.prod(tile.spans) / WARP + _LOOPING * tile.warps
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
            instructions += values / WARP * (4 + converting + _DIVIDING * work.divisions)
            strided += values * (min(work.read_strides[side], 8) - 1)
            fetched += 4 * stored / route.parts(tile)
        else:
            instructions += stored / WARP
            fetched += 4 * stored
    return (
        costs.step
        + instructions * costs.instruction
        + _slowest(
            products * costs.product,
            shared * costs.shared_byte,
            fetched * costs.fetched_byte + strided * costs.strided_value,
        )
    )


def _slowest(*times: float) -> float:
    """A little more than the largest, since nothing overlaps perfectly."""
    return sum(time**3 for time in times) ** (1 / 3)


def cycles(
    machine: Machine, work: Work, tile: Tile, costs: Costs = COSTS
) -> Callable[[int], float]:
    """By the parts that the sum is split into."""
    busy, count = _step_cycles(work, tile, costs), machine.generation.multiprocessors
    steps = work.repeats * ceil_div(work.depth, tile.groups * tile.format.group)
    is_held = any(route.way is Way.HELD for route in work.routes)
    latency = costs.held_latency if is_held else costs.copy_latency / (tile.stages - 1)
    strided = (min(work.write_stride, 8) - 1) * costs.strided_write
    # A multiprocessor's blocks hide each other's waits, if it has room for several.
    needs = tile.threads, registers(tile, work.routes), shared_bytes(tile, work.routes)
    resident, slowed = max(1, machine.generation.resident(*needs)), 1 + costs.alone * 4 / tile.warps
    before = sum(costs.launch + n / count * costs.rearranged_value for n in work.rearranged)
    tiles, results = _tiles(work, tile), math.prod(work.sizes) / count

    def total(splits: int) -> float:
        blocks, own = ceil_div(tiles * splits, count), ceil_div(steps, splits)
        writing = math.prod(tile.spans) * (costs.written_value + strided * (splits == 1))
        alone = costs.block_latency + own * _slowest(busy * slowed, latency) + writing * slowed
        after = costs.launch + results * (splits * costs.part_value + strided) if splits > 1 else 0
        waves = ceil_div(blocks, resident)
        return before + _slowest(blocks * (own * busy + writing), waves * alone) + after

    return total
