"""Sorting, selecting and scattering, as calls to primitives."""

import math
from collections.abc import Sequence

from tvm import relax, tirx

from tvm_ext.ir import computed, primitives
from tvm_ext.ir.compute import compute
from tvm_ext.ir.tensors import Dim, Expr, as_expr, constant, dims_of, dtype_of, is_static, reshape

_NAME_BYTES = 200  # as many as a kernel's message has room for
COUNTING, COORDINATES = "counting", "coordinates"  # the marks of two kernels


def viewed(bb: relax.BlockBuilder, tensor: Expr, dims: Sequence[Dim]) -> Expr:
    result = bb.normalize(reshape(bb.normalize(tensor), dims))
    return bb.emit(result) if isinstance(result, relax.Call) else result


def as_lines(bb: relax.BlockBuilder, tensor: Expr, first: int, last: int) -> Expr:
    """`tensor` as [outer, length, inner], where the axes from `first` to `last` are the length."""
    dims = dims_of(tensor)
    parts = (dims[:first], dims[first : last + 1], dims[last + 1 :])
    return viewed(bb, tensor, [math.prod(part) for part in parts])


def order(
    bb: relax.BlockBuilder, keys: Expr, descending: bool = False, keep: Dim | None = None
) -> Expr:
    """The first `keep` positions that sort each row of keys [rows, length, width], stably."""
    rows, length, _ = dims_of(keys)
    limit = keep if isinstance(keep, int) else 0
    options = {"descending": descending, "keep": limit}
    both = primitives.call(bb, "sort", [keys], [rows, 2, length], "int64", **options)
    dims = [rows, length if keep is None else keep]
    return compute(bb, "order", dims, lambda at, x: x[at[0], 0, at[1]], both)


def positions(bb: relax.BlockBuilder, flags: Expr) -> Expr:
    """The flat positions at which a boolean tensor is true. Their count is a new symbol."""
    flat = viewed(bb, flags, [math.prod(dims_of(flags))])
    running = bb.emit(relax.op.cumsum(relax.op.astype(flat, "int64"), 0))

    def last(index: Sequence[Expr], x: Expr) -> Expr:
        return tirx.if_then_else(x.shape[0] > 0, x[x.shape[0] - 1], as_expr(0))

    (count,) = computed.read_counts(bb, compute(bb, "count", [1], last, running))
    return primitives.call(bb, "compact", [running], [count], "int64")


def counting(bb: relax.BlockBuilder, count: Dim) -> Expr:
    """The int64 numbers from 0."""
    return compute(bb, "range", [count], lambda at: at[0], mark=COUNTING)


def listed_coordinates(bb: relax.BlockBuilder, places: Expr, tensor: Expr) -> Expr:
    """A row for each axis of `tensor`, with the coordinates of the flat positions `places`."""

    def element(index: Sequence[Expr], flat: Expr, x: Expr) -> Expr:
        result = as_expr(0)
        for axis, value in enumerate(coordinates(flat[index[1]], x.shape)):
            result = tirx.Select(tirx.EQ(index[0], as_expr(axis)), value, result)
        return result

    dims = [tensor.ty.ndim, *dims_of(places)]
    return compute(bb, "nonzero", dims, element, places, tensor, mark=COORDINATES)


def coordinates(flat: Expr, dims: Sequence[Expr]) -> list[Expr]:
    """Those of a flat position that is not negative, within a formula."""
    found = []
    for size in dims[:0:-1]:
        size = tirx.max(size, as_expr(1))
        found.append(tirx.truncmod(flat, size))
        flat = tirx.truncdiv(flat, size)
    return [flat, *found[::-1]][: len(dims)]


def flat_position(index: Sequence[Expr], dims: Sequence[Expr]) -> Expr:
    result = as_expr(0)
    for at, size in zip(index, dims):
        result = result * size + at.astype("int64")
    return result


def checked(
    bb: relax.BlockBuilder, indices: Expr, data: Expr, axes: Sequence[int], node: str
) -> Expr:
    """`indices`, counted from the front. Successive ones belong to each of `axes` in turn.

    A run in which one lies outside its axis of `data` fails, and names `node`.
    """
    dims, options = dims_of(indices), {"axes": list(axes), "node": f"node {node!r}", "sizes": []}
    name = f"node {node!r}".encode()[:_NAME_BYTES].decode(errors="ignore").encode()
    sizes = [dims_of(data)[axis] for axis in axes]
    if is_static(*sizes) and all(sizes):
        # Data that is passed only for its shape would have to be written first.
        data, options = constant(0, "uint8"), options | {"sizes": sizes}
    tensors = [indices, data, constant([*name.ljust(_NAME_BYTES + 1, b"\0")], "uint8")]
    return primitives.call(bb, "bounds", tensors, dims, dtype_of(indices), **options)


def scattered(
    bb: relax.BlockBuilder, data: Expr, axes: int, places: Expr, updates: Expr, reduction: str
) -> Expr:
    """`data` with updates at valid `places`, which are flat positions in its first `axes` axes."""
    dims, count = dims_of(data), math.prod(dims_of(places))
    rows, width = math.prod(dims[:axes]), math.prod(dims[axes:])
    shapes = ([rows, width], [count], [count, width])
    tensors = [viewed(bb, *pair) for pair in zip((data, places, updates), shapes)]
    result = primitives.call(bb, "scatter", tensors, shapes[0], dtype_of(data), reduction=reduction)
    return viewed(bb, result, dims)
