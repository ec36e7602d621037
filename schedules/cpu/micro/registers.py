"""Work inside vector registers: the tiles that fit, and shuffles of lanes."""

from collections.abc import Callable, Sequence

from tvm_ext.hardware.machine import Machine
from tvm_ext.schedules.dsl.builder import Builder, shuffle, width_of
from tvm_ext.schedules.dsl.index import Expr


def tile_shapes(machine: Machine, max_rows: int, max_vectors: int) -> list[tuple[int, int]]:
    """Every (rows, vectors) whose accumulators, held side and one streamed value fit."""
    return [
        (rows, vectors)
        for rows in range(1, max_rows + 1)
        for vectors in range(1, max_vectors + 1)
        if rows * vectors + min(rows, vectors) + 1 <= machine.registers
    ]


def full_tiles(machine: Machine) -> list[tuple[int, int]]:
    """Rows and vectors of the few register tiles that fill the registers."""
    is_roomy = machine.registers >= 32
    return [(6, 4), (8, 3), (12, 2), (12, 1)] if is_roomy else [(6, 2), (4, 3), (12, 1)]


def interleave(k: Builder, vectors: Sequence[Expr]) -> list[Expr]:
    """Lane 0 of every vector, then lane 1 and so on, cut into vectors again.

    The count is a power of two. With as many vectors as lanes, this is a transpose.
    """
    current = [k.let(vector) for vector in vectors]
    width, half = width_of(current[0]), len(current) // 2
    zipped = [lane + side * width for lane in range(width) for side in (0, 1)]
    for _ in range(half.bit_length()):
        current = [
            k.let(shuffle([current[i], current[i + half]], picks))
            for i in range(half)
            for picks in (zipped[:width], zipped[width:])
        ]
    return current


def across_lanes(k: Builder, vector: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    """Reduces a vector to a scalar, halving it each time."""
    vector = k.let(vector)
    while (width := width_of(vector)) > 1:
        low = shuffle([vector], range(width // 2))
        high = shuffle([vector], range(width // 2, width))
        vector = k.let(combine(k.let(low), k.let(high)))
    return vector


def pairwise(k: Builder, values: Sequence[Expr], combine: Callable[[Expr, Expr], Expr]) -> Expr:
    """Reduces a power of two of values, as a tree."""
    while len(values) > 1:
        values = [k.let(combine(a, b)) for a, b in zip(values[::2], values[1::2])]
    return values[0]
