"""Recognises the indices with which PyTorch exports `x[mask]` and `x[..., 0] = y`.

They are valid by construction, so they need neither a check nor to be written out.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tvm
from tvm import relax, tirx

from tvm_ext.ir import ordering, primitives
from tvm_ext.ir.compute import compute, mark_of
from tvm_ext.ir.tensors import (
    Dim,
    Expr,
    as_expr,
    dims_of,
    has_shape,
    is_number,
    is_static,
    same_dim,
    value_of,
)
from tvm_ext.passes.graph import RESHAPES, Graph


class _Along(NamedTuple):
    """Each element is its own position along that axis."""

    axis: int


_Column = int | _Along


class KnownIndices:
    def __init__(
        self, mod: tvm.IRModule, graph: Graph, bb: relax.BlockBuilder, is_gpu: bool
    ) -> None:
        self._mod, self._graph, self._bb = mod, graph, bb
        # A CPU is quicker to copy all the data and then write the updates, than to choose for each.
        self._chooses = is_gpu

    def direct(self, op: str, call: Expr) -> Expr | None:
        """The result of a `gather_nd` or `scatter_nd`, if its indices are known."""
        found = self._masked(op, call)
        may_assign = found is None and op == "scatter_nd" and self._chooses
        return self._assigned(call) if may_assign else found

    def _masked(self, op: str, call: Expr) -> Expr | None:
        """At a mask's coordinates, from their flat positions."""
        graph, (data, indices) = self._graph, call.args[:2]
        indices = self._unaliased(indices)
        if graph.op(indices) != "permute_dims" or indices.ty.ndim != 2:
            return None
        turned = graph.value(indices)
        source = graph.value(self._unaliased(turned.args[0]))
        is_turned = turned.attrs.axes is None or int(turned.attrs.axes[0]) % 2 == 1
        if not is_turned or mark_of(self._mod, source) != ordering.COORDINATES:
            return None
        (places, mask), dims = source.args[1].fields[:2], dims_of(data)
        depth = mask.ty.ndim
        if not 0 < depth <= len(dims) or not all(map(same_dim, dims_of(mask), dims)):
            return None
        if op == "scatter_nd":
            return (
                self._filled(data, depth, places, call.args[2])
                if call.attrs.reduction == "update"
                else None
            )
        if call.attrs.batch_dims:
            return None
        rows = ordering.viewed(self._bb, data, [math.prod(dims[:depth]), *dims[depth:]])
        shape = [*dims_of(places), *dims[depth:]]
        return compute(
            self._bb, "gather", shape, lambda at, x, n: x[(n[at[0]], *at[1:])], rows, places
        )

    def _filled(self, data: Expr, depth: int, places: Expr, updates: Expr) -> Expr:
        """The mask's running count tells both whether an element has an update, and which."""
        compacting = self._graph.value(self._unaliased(places))
        if not self._chooses or primitives.parse(compacting) != ("compact", ()):
            return ordering.scattered(self._bb, data, depth, places, updates, "update")

        def element(index: Sequence[Expr], old: Expr, new: Expr, running: Expr) -> Expr:
            at = ordering.flat_position(index[:depth], old.shape)
            before = tirx.if_then_else(at > 0, running[at - 1], as_expr(0))
            return tirx.if_then_else(
                before < running[at], new[(running[at] - 1, *index[depth:])], old[index]
            )

        return compute(
            self._bb, "assign", dims_of(data), element, data, updates, compacting.args[1]
        )

    def _assigned(self, call: Expr) -> Expr | None:
        """A `scatter_nd` into a box of the data, as a choice for each element."""
        data, indices, updates = call.args
        (*outer, depth), dims = dims_of(indices), dims_of(data)
        if call.attrs.reduction != "update" or not is_static(depth) or not depth:
            return None
        columns: list[_Column] = []
        for n, size in enumerate(dims[:depth]):
            column = self._column(indices, n)
            if column is None or not _fits(column, outer, size):
                return None
            columns.append(column + size if isinstance(column, int) and column < 0 else column)
        sources = {x.axis: n for n, x in enumerate(columns) if isinstance(x, _Along)}
        axes = sorted(x.axis for x in columns if isinstance(x, _Along))
        if axes != _long_axes(outer):
            return None  # a diagonal, or several updates of one element

        def element(index: Sequence[Expr], old: Expr, new: Expr) -> Expr:
            is_inside = [
                at < new.shape[x.axis] if isinstance(x, _Along) else tirx.EQ(at, as_expr(x))
                for at, x in zip(index, columns)
            ]
            place = [index[sources[n]] if n in sources else as_expr(0) for n in range(len(outer))]
            return tirx.if_then_else(
                tirx.all(*is_inside), new[(*place, *index[depth:])], old[index]
            )

        return compute(self._bb, "assign", dims, element, data, updates)

    def _unaliased(self, expr: Expr) -> Expr:
        while isinstance(self._graph.value(expr), relax.Var):
            expr = self._graph.value(expr)
        return expr

    def _column(self, expr: Expr, pick: int | None) -> _Column | None:
        """What the tensor holds, or its elements at `pick` on the last axis."""
        expr = self._unaliased(expr)
        if not has_shape(expr):
            return None
        op, call, dims = self._graph.op(expr), self._graph.value(expr), dims_of(expr)
        if pick is not None and is_number(dims[-1], 1):
            pick = None
        if (value := value_of(expr)) is not None:
            return _of_array(value if pick is None else value[..., pick : pick + 1])
        if pick is not None:
            return self._part(call, pick) if op == "concat" else None
        if mark_of(self._mod, call) == ordering.COUNTING:
            return _Along(0)
        if op not in ("broadcast_to", *RESHAPES):
            return None
        column = self._column(call.args[0], None)
        if not isinstance(column, _Along):
            return column
        old = dims_of(call.args[0])
        if op == "broadcast_to":
            axis = column.axis + len(dims) - len(old)
            return _Along(axis) if same_dim(old[column.axis], dims[axis]) else None
        before, after = _long_axes(old), _long_axes(dims)
        if len(before) != len(after) or not all(
            same_dim(old[a], dims[b]) for a, b in zip(before, after)
        ):
            return None
        return _Along(after[before.index(column.axis)])

    def _part(self, concat: Expr, pick: int) -> _Column | None:
        parts, rank = concat.args[0], concat.ty.ndim
        if not isinstance(parts, relax.Tuple) or int(concat.attrs.axis or 0) % rank != rank - 1:
            return None
        for part in parts.fields:
            if not has_shape(part) or not is_static(width := dims_of(part)[-1]):
                break
            if pick < width:
                return self._column(part, pick)
            pick -= width
        return None


def _long_axes(dims: Sequence[Dim]) -> list[int]:
    return [n for n, size in enumerate(dims) if not is_number(size, 1)]


def _of_array(value: np.ndarray) -> _Column | None:
    if not value.size:
        return None
    if (value == value.flat[0]).all():
        return int(value.flat[0])
    grids: list[np.ndarray] = list(np.indices(value.shape, sparse=True))
    return next((_Along(axis) for axis, grid in enumerate(grids) if (value == grid).all()), None)


def _fits(column: _Column, outer: Sequence[Dim], size: Dim) -> bool:
    if isinstance(column, int):
        return is_static(size) and -size <= column < size
    count = outer[column.axis]
    return same_dim(count, size) or (is_static(count, size) and count <= size)
