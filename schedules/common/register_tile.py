"""The outer-product tile behind every matrix product."""

from collections.abc import Callable, Iterator, Sequence

from tvm_ext.schedules.dsl.builder import Builder, constant, splat, width_of
from tvm_ext.schedules.dsl.index import Expr


class RegisterTile:
    """`rows` by `vectors` accumulators, updated by one outer product a step."""

    def __init__(
        self,
        k: Builder,
        rows: int,
        vectors: int,
        width: int,
        dtype: str,
        add: Callable[[Expr, Expr, Expr], Expr] = lambda total, a, b: total + a * b,
    ) -> None:
        """`add` gets an accumulator, a row's value and a vector."""
        self._k, self._add = k, add
        self._width = width
        zero = constant(0, dtype, width)
        self._cells = [[k.variable(zero) for _ in range(vectors)] for _ in range(rows)]

    def step(self, scalars: Sequence[Expr], vectors: Sequence[Expr]) -> None:
        """Adds the outer product. The shorter side is held while the other streams past it.

        `scalars` may be vectors too, for a separate product in each lane.
        """
        rows = [splat(x, self._width) if width_of(x) == 1 else x for x in scalars]
        holds_vectors = len(vectors) <= len(rows)
        if holds_vectors:
            held, streamed, lines = list(vectors), rows, self._cells
        else:
            held, streamed, lines = rows, list(vectors), [list(line) for line in zip(*self._cells)]
        held = [self._k.let(value) for value in held]
        for value, cells in zip(streamed, lines):
            value = self._k.let(value)
            for cell, factor in zip(cells, held):
                pair = (value, factor) if holds_vectors else (factor, value)
                cell.set(self._add(cell.value, *pair))

    def __iter__(self) -> Iterator[tuple[int, int, Expr]]:
        for row, cells in enumerate(self._cells):
            for column, cell in enumerate(cells):
                yield row, column, cell.value
