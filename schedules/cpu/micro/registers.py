"""Moves and combines the lanes of vector registers."""

from collections.abc import Callable, Sequence

from tvm_ext.schedules.dsl.builder import Builder, shuffle, width_of
from tvm_ext.schedules.dsl.index import Expr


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


def each_across_lanes(
    k: Builder, vectors: Sequence[Expr], combine: Callable[[Expr, Expr], Expr]
) -> Expr:
    """Lane n is the reduction of vector n. There are as many vectors as lanes."""
    width = len(vectors)

    def halved(a: Expr, b: Expr) -> Expr:
        return combine(*(k.let(shuffle([a, b], range(n, 2 * width, 2))) for n in (0, 1)))

    return pairwise(k, [k.let(x) for x in vectors], halved)


def pairwise(k: Builder, values: Sequence[Expr], combine: Callable[[Expr, Expr], Expr]) -> Expr:
    """Reduces a power of two of values, as a tree."""
    while len(values) > 1:
        values = [k.let(combine(a, b)) for a, b in zip(values[::2], values[1::2])]
    return values[0]
