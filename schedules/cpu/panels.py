"""Panels with a row of some matrix in each lane, for kernels whose softmax runs down the lanes."""

from collections.abc import Callable

from tvm_ext.hardware.machine import Machine
from tvm_ext.schedules.cpu.registers import interleave
from tvm_ext.schedules.dsl.builder import Builder, Lanes, Memory
from tvm_ext.schedules.dsl.index import Index, is_const


def tiles(machine: Machine) -> list[tuple[int, int]]:
    """Rows and vectors of the register tiles that fill the registers."""
    return (
        [(6, 4), (8, 3), (12, 2), (12, 1)] if machine.registers >= 32 else [(6, 2), (4, 3), (12, 1)]
    )


def pack(
    k: Builder,
    source: Memory,
    row: Callable[[Index], Index],
    depth: tuple[int, Index],
    panel: Memory,
    start: Index,
    shape: tuple[int, int],
) -> None:
    """Element `step` of the row at offset `row(lane)` goes to `start + step * lanes + lane`.

    `depth` is a row's length and stride, and `shape` the panel's vectors and their width.
    """
    (length, stride), (vectors, width) = depth, shape
    if not is_const(stride, 1):
        for lane in k.loop(vectors * width):
            first = k.let(row(lane))
            for step in k.loop(length):
                panel[start + step * vectors * width + lane] = source[first + step * stride]
        return
    for vector in k.loop(vectors):
        firsts = [k.let(row(vector * width + lane)) for lane in range(width)]
        for at, lanes in k.vectors(length, width):
            square = interleave(k, [source.load(first + at, lanes) for first in firsts])
            for n, value in enumerate(square[: lanes.count]):
                panel.store(start + ((at + n) * vectors + vector) * width, value, Lanes(width))
