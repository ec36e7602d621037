"""Sequences of tensors: a list while importing if the length is known, else two tensors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tvm import relax, te, tirx

from tvm_ext.errors import Error
from tvm_ext.frontend.onnx.node import Node
from tvm_ext.frontend.onnx.sizes import Sizes, objects
from tvm_ext.ir import computed
from tvm_ext.ir.ordering import viewed
from tvm_ext.ir.tensors import Dim, Expr, as_expr, constant, dims_of, dtype_of, same_dim

# For each axis, the size that every element has, or None.
Shared = tuple[Dim | None, ...]


@dataclass(frozen=True, eq=False)
class Listed:
    items: tuple[Expr, ...]
    dtype: str

    @property
    def length(self) -> int:
        return len(self.items)


@dataclass(frozen=True, eq=False)
class Ragged:
    """`flat` has the elements end to end. A row of `table` has one's count and then its sizes."""

    flat: Expr
    table: Expr
    shared: Shared

    @property
    def dtype(self) -> str:
        return dtype_of(self.flat)

    @property
    def length(self) -> Dim:
        return dims_of(self.table)[0]

    @property
    def is_uniform(self) -> bool:
        return all(size is not None for size in self.shared)


@dataclass(frozen=True, eq=False)
class Optional:
    """ONNX's optional type. Whether it holds something is known while importing."""

    content: object | None


class RanksDiffer(Error):
    """Values that one variable must hold in turn."""


def common(a: Sequence[Dim | None], b: Sequence[Dim | None], what: str) -> Shared:
    if len(a) != len(b):
        raise RanksDiffer(f"{what} must have one rank, not {len(a)} and {len(b)}")
    return tuple(
        x if x is not None and y is not None and same_dim(x, y) else None for x, y in zip(a, b)
    )


def ragged(node: Node, sequence: Listed | Ragged, rank: int = 0) -> Ragged:
    """`rank` is that of an empty list's elements."""
    if isinstance(sequence, Ragged):
        return sequence
    if not sequence.items:
        table = constant(np.zeros((0, 1 + rank), "int64"))
        return Ragged(constant([], sequence.dtype), table, (None,) * rank)
    shapes = [dims_of(item) for item in sequence.items]
    shared: Shared = tuple(shapes[0])
    for dims in shapes:
        shared = common(shared, dims, "the tensors of a sequence whose length varies")
    rows = objects([size for dims in shapes for size in (math.prod(dims), *dims)])
    table = Sizes(rows.reshape(len(shapes), -1), "int64").tensor(node.builder)
    parts = [viewed(node.builder, x, [math.prod(dims_of(x))]) for x in sequence.items]
    return Ragged(node.emit(relax.op.concat(parts)) if parts[1:] else parts[0], table, shared)


def offset(node: Node, sequence: Ragged, position: Dim) -> Dim:
    """Where the element at `position`, which may be the length, starts in `flat`."""
    if sequence.is_uniform:
        return position * math.prod(sequence.shared)  # type: ignore[arg-type]

    def before(index: Sequence[Expr], table: Expr, limit: list[Expr]) -> Expr:
        row = te.reduce_axis((0, limit[0] + 1))
        return te.sum(tirx.if_then_else(row < limit[0], table[row, 0], as_expr(0)), row)

    return computed.read_counts(
        node.builder, node.compute([1], before, sequence.table, [position])
    )[0]


def sizes_at(node: Node, sequence: Ragged, position: Dim) -> list[Dim]:
    """The shape of the element at a valid `position`."""
    if sequence.is_uniform:
        return list(sequence.shared)

    def size(index: Sequence[Expr], table: Expr, row: list[Expr]) -> Expr:
        return table[row[0], index[0] + 1]

    found = node.compute([len(sequence.shared)], size, sequence.table, [position])
    read = computed.read_counts(node.builder, found)
    return [own if known is None else known for own, known in zip(read, sequence.shared)]
