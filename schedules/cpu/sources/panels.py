"""Packs an operand into panels, in which the lanes of each step of the sum lie side by side."""

from collections.abc import Callable, Sequence

from tvm import tirx

from tvm_ext.schedules.cpu.micro.registers import interleave
from tvm_ext.schedules.cpu.sinks.output import Strided
from tvm_ext.schedules.dsl.builder import Builder, Lanes, Memory, lane_numbers, splat
from tvm_ext.schedules.dsl.index import Index, as_expr, dot, is_const, minimum
from tvm_ext.schedules.dsl.parts import shared


def evenly(first: Index, count: Index, stride: Index) -> Callable[[Index], Index]:
    """Lanes for the items from `first` on, of `count`. Spare lanes repeat the last."""
    return lambda lane: minimum(first + lane, count - 1) * stride


def pack(
    k: Builder,
    source: Strided,
    lane: Callable[[Index], Index],
    target: Strided,
    depth: Sequence[Index],
    width: int,
) -> None:
    """One vector at each point of the grid `depth`. `lane` gives each lane's offset in `source`."""
    offsets = k.scratch(width, "int64")
    for n in k.loop(width):
        offsets[n] = as_expr(source.start + lane(n))
    turned = next((n for n, x in enumerate(source.strides) if is_const(x, 1)), None)
    order = sorted(range(len(depth)), key=lambda n: n == turned)
    steps, pitches, depth = ([as_expr(x[n]) for n in order] for x in (source[2], target[2], depth))
    target = Strided(target.memory, as_expr(target.start), pitches)
    (_gather if turned is None else _turn)(k, source.memory, offsets, steps, target, depth, width)


@shared
def _turn(
    k: Builder,
    source: Memory,
    offsets: Memory,
    steps: Sequence[Index],
    target: Strided,
    depth: Sequence[Index],
    width: int,
) -> None:
    """Each lane is contiguous along the last axis, so squares are transposed in registers."""
    pitch = target.strides[-1]
    for position in k.grid(depth[:-1]):
        here, there = k.let(dot(position, steps)), target.at(k, position).start
        for at, lanes in k.vectors(depth[-1], width):
            square = [source.load(offsets[n] + here + at, lanes) for n in range(width)]
            for n, vector in enumerate(interleave(k, square)):
                for _ in k.when(lanes.count is None or lanes.count > n):
                    target.memory[there + (at + n) * pitch] = vector


@shared
def _gather(
    k: Builder,
    source: Memory,
    offsets: Memory,
    steps: Sequence[Index],
    target: Strided,
    depth: Sequence[Index],
    width: int,
) -> None:
    spread, first = k.let(offsets.load(0, Lanes(width))), k.let(offsets[0])
    in_order = tirx.EQ(spread, splat(first, width) + lane_numbers(width, "int64"))
    for adjacent in k.branches(
        tirx.call_llvm_pure_intrin("bool", "llvm.vector.reduce.and", in_order)
    ):
        for position in k.grid(depth):
            here = as_expr(dot(position, steps))
            target.memory[target.start + dot(position, target.strides)] = (
                source.load(first + here, Lanes(width))
                if adjacent
                else source.gather(spread + splat(here, width))
            )
