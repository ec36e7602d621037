"""Operators that reshape, cut, pad or join tensors, for sizes that may be symbolic.

Two sizes that must be equal and cannot be proved so are checked at run time. A converter gives
None to leave its node to TVM.
"""

import math
from collections.abc import Sequence

import onnx
from tvm import relax, te, tirx

from tvm_ext.errors import Error, NeedsStaticSizes
from tvm_ext.frontend.onnx.node import Node
from tvm_ext.frontend.onnx.sizes import choose, simplified
from tvm_ext.ir.tensors import (
    Dim,
    Expr,
    as_expr,
    constant,
    corner,
    describe,
    dims_of,
    dtype_of,
    has_shape,
    require_equal,
    same_dim,
    value_of,
)

# Exporters write the largest int32 or int64 for "to the end".
_ENDLESS = 2**31 - 1


def _is(dim: Dim, number: int) -> bool:
    return isinstance(dim, int) and dim == number


def _all_static(*dims: Dim) -> bool:
    return all(isinstance(dim, int) for dim in dims)


def _factors(dim: Dim) -> list[Dim]:
    if isinstance(dim, tirx.Mul):
        return [*_factors(dim.a), *_factors(dim.b)]
    return [int(dim) if isinstance(dim, tirx.IntImm) else dim]


def _quotient(dividend: Sequence[Dim], divisor: Sequence[Dim]) -> Dim:
    """Cancels common factors, which TVM's simplifier cannot."""
    above, below = [x for dim in dividend for x in _factors(dim)], []
    for factor in (x for dim in divisor for x in _factors(dim)):
        shared = [n for n, x in enumerate(above) if not _all_static(x) and same_dim(x, factor)]
        if shared:
            del above[shared[0]]
        else:
            below.append(factor)
    return simplified(as_expr(math.prod(above)) // tirx.max(as_expr(math.prod(below)), as_expr(1)))


def reshape(node: Node) -> Expr | None:
    data, dims = node.required(0, "data"), node.sizes(1)
    if dims is None or not has_shape(data):
        return None
    old = dims_of(data)
    if not node.integer("allowzero", 0):
        dims = [old[n] if _is(dim, 0) and n < len(old) else dim for n, dim in enumerate(dims)]
    rest = [dim for dim in dims if not _is(dim, -1)]
    if len(rest) < len(dims) - 1 or any(_all_static(dim) and dim < 0 for dim in rest):
        raise Error(f"{describe(dims)} is not a shape")
    dims = [_quotient(old, rest) if _is(dim, -1) else dim for dim in dims]
    before, after = (simplified(math.prod(sizes)) for sizes in (old, dims))
    if _all_static(before, after) and before != after:
        raise Error(f"data of shape {describe(old)} cannot take the shape {describe(dims)}")
    if _is(after, 0):
        return relax.op.zeros(dims, dtype_of(data))
    require_equal(node.builder, [before], [after], node.name)
    return relax.op.reshape(data, dims)


def squeeze(node: Node) -> Expr | None:
    data, axes = node.required(0, "data"), node.sizes(1, "axes")
    if not has_shape(data) or _all_static(*dims_of(data)):
        return None
    if not axes or not _all_static(*axes):
        raise NeedsStaticSizes("without axes, its result's rank depends on the sizes")
    axes = node.axes(axes, data.ty.ndim)
    dims = [1 if n in axes else dim for n, dim in enumerate(dims_of(data))]
    return relax.op.squeeze(node.conform(data, dims, "data"), axes)


def unsqueeze(node: Node) -> Expr | None:
    """PyTorch may give one axis as a scalar, which TVM refuses."""
    data, axes = node.required(0, "data"), node.sizes(1, "axes")
    if not axes or not has_shape(data) or not _all_static(*axes):
        return None
    return relax.op.expand_dims(data, sorted(node.axes(axes, data.ty.ndim + len(axes))))


def expand(node: Node) -> Expr | None:
    data, wanted = node.required(0, "data"), node.sizes(1)
    if wanted is None or not has_shape(data):
        return None
    old, rank = dims_of(data), max(len(wanted), data.ty.ndim)
    pairs = list(zip([1] * (rank - len(old)) + old, [1] * (rank - len(wanted)) + wanted))
    dims = [
        a if _is(b, 1) or (_all_static(a) and a != 1 and not _all_static(b)) else b
        for a, b in pairs
    ]
    assumed = [1 if _is(a, 1) else b for a, b in zip(old, dims[rank - len(old) :])]
    return relax.op.broadcast_to(node.conform(data, assumed, "data"), dims)


def constant_of_shape(node: Node) -> Expr | None:
    dims, given = node.sizes(0), node.attributes.get("value")
    if dims is None:
        return None
    fill = constant(0, "float32")
    if given is not None:
        fill = constant(onnx.numpy_helper.to_array(given).reshape(()))
    return relax.op.full(dims, fill, dtype_of(fill))


def arange(node: Node) -> Expr | None:
    bounds = [size for n in range(3) for size in node.sizes(n) or []]
    if len(bounds) != 3 or not _all_static(bounds[2]) or bounds[2] == 0:
        return None
    start, limit, step = bounds
    dtype = dtype_of(node.required(2, "step"))

    def compute(sizes: Sequence[Expr]) -> te.Tensor:
        return te.compute((sizes[0],), lambda i: (sizes[1] + i * step).astype(dtype))

    sizes = relax.ShapeExpr([as_expr(_count(start, limit, step)), as_expr(start)])
    return node.builder.emit_te(compute, sizes, primfunc_name_hint="range")


def _count(start: Dim, end: Dim, step: int) -> Dim:
    distance = as_expr(end - start if step > 0 else start - end)
    return simplified(tirx.max((distance + (abs(step) - 1)) // abs(step), as_expr(0)))


def concat(node: Node) -> Expr | None:
    tensors = [node.required(n, "data") for n in range(len(node.inputs))]
    if not all(map(has_shape, tensors)) or len({x.ty.ndim for x in tensors}) != 1:
        return None
    (axis,) = node.axes([node.integer("axis", 0)], tensors[0].ty.ndim)
    shared = [min(dims, key=_complexity) for dims in zip(*map(dims_of, tensors))]
    parts = [
        node.conform(x, [*shared[:axis], dims_of(x)[axis], *shared[axis + 1 :]], f"input {n}")
        for n, x in enumerate(tensors)
    ]
    return relax.op.concat(parts, axis)


def _complexity(dim: Dim) -> int:
    return 0 if isinstance(dim, int) else len(str(dim))


def align(node: Node) -> list[Expr | None]:
    """The inputs of an operator that broadcasts, their symbolic sizes taken to be equal."""
    tensors = [node.optional(n) for n in range(len(node.inputs))]
    if not all(x is not None and has_shape(x) for x in tensors):
        return tensors
    shared: dict[int, Dim] = {}
    for dims in map(dims_of, tensors):
        for axis, dim in enumerate(dims, -len(dims)):
            if not _is(dim, 1):
                shared[axis] = min(shared.get(axis, dim), dim, key=_complexity)
    return [
        node.conform(
            x, [1 if _is(dim, 1) else shared[n] for n, dim in enumerate(dims, -len(dims))], "input"
        )
        for x, dims in zip(tensors, map(dims_of, tensors))
    ]


def _slice_bound(bound: Dim, size: Dim, low: int, high: Dim) -> Dim:
    if _all_static(bound) and abs(bound) >= _ENDLESS:
        return high if bound > 0 else low
    wrapped = as_expr(choose(as_expr(bound) < 0, bound + size, bound))
    return simplified(tirx.min(tirx.max(wrapped, as_expr(low)), as_expr(high)))


def slice_(node: Node) -> Expr | None:
    data = node.required(0, "data")
    starts, ends, axes, steps = (
        node.sizes(n, name) for n, name in enumerate(("starts", "ends", "axes", "steps"), 1)
    )
    if starts is None or ends is None or axes is None or steps is None or not has_shape(data):
        return None
    dims, steps = dims_of(data), steps or [1] * len(starts)
    axes = node.axes(axes or range(len(starts)), len(dims))
    if not _all_static(*steps):
        return None
    if 0 in steps or not len(starts) == len(ends) == len(axes) == len(steps):
        raise Error("starts, ends, axes and steps must have one length, and no step may be 0")
    firsts, strides = [0] * len(dims), [1] * len(dims)
    for axis, start, end, step in zip(axes, starts, ends, steps):
        size, backwards = dims[axis], step < 0
        firsts[axis], strides[axis] = _slice_bound(start, size, 0, size - backwards), step
        dims[axis] = _count(
            firsts[axis], _slice_bound(end, size, -backwards, size - backwards), step
        )

    if any(_is(dim, 0) for dim in dims):
        return relax.op.zeros(dims, dtype_of(data))
    if min(steps, default=1) > 0 and all(map(same_dim, dims, dims_of(data))):
        return data
    if min(steps) > 0 and _all_static(*(x[n] for x in (dims_of(data), dims, firsts) for n in axes)):
        # A transpose can be moved past Relax's own operator.
        begins = [firsts[n] for n in axes]
        stops = [firsts[n] + (dims[n] - 1) * strides[n] + 1 for n in axes]
        return relax.op.strided_slice(data, axes, begins, stops, [strides[n] for n in axes])
    if set(strides) == {1} and all(same_dim(first, 0) for first in firsts):
        return corner(node.builder, data, dims)

    def compute(x: te.Tensor, shape: Sequence[Expr], origin: Sequence[Expr]) -> te.Tensor:
        return te.compute(
            shape, lambda *index: x[tuple(a + i * n for a, i, n in zip(origin, index, strides))]
        )

    return node.builder.emit_te(
        compute, data, _shape(dims), _shape(firsts), primfunc_name_hint="slice"
    )


def _shape(dims: Sequence[Dim]) -> Expr:
    return relax.ShapeExpr([as_expr(dim) for dim in dims])


def pad(node: Node) -> Expr | None:
    data, axes = node.required(0, "data"), node.sizes(3)
    pads = node.sizes(1, "pads") or node.sizes(1, "paddings")
    if pads is None or axes is None or not has_shape(data):
        return None
    mode = node.text("mode", "constant", ("constant", "reflect", "edge", "wrap"))
    dims, fill = dims_of(data), node.optional(2)
    axes = node.axes(axes or range(len(dims)), len(dims))
    if len(pads) != 2 * len(axes):
        raise Error(f"pads has {len(pads)} values where {2 * len(axes)} are needed")
    if fill is None:
        fill = constant(node.attributes.get("value", 0), dtype_of(data))
    borders = {
        n: pair
        for n, *pair in zip(axes, pads, pads[len(axes) :])
        if not all(_is(x, 0) for x in pair)
    }
    if not borders:
        return data
    for axis, (before, after) in borders.items():
        dims[axis] = simplified(dims[axis] + before + after)
    if any(_all_static(dim) and dim < 0 for dim in dims):
        raise Error(f"the output would have the shape {describe(dims)}")
    is_zero = (value := value_of(fill)) is not None and not any(value.tobytes())
    if mode == "constant" and is_zero and _all_static(*pads) and min(pads) >= 0:
        # A transpose can be moved past Relax's own operator.
        return relax.op.nn.pad(data, [x for n in range(len(dims)) for x in borders.get(n, (0, 0))])

    def compute(
        x: te.Tensor, value: te.Tensor, shape: Sequence[Expr], flat: Sequence[Expr]
    ) -> te.Tensor:
        def element(*index: Expr) -> Expr:
            place, conditions = list(index), []
            for axis, before, after in zip(borders, flat[::2], flat[1::2]):
                place[axis], exists = _padded(mode, index[axis], x.shape[axis], before, after)
                conditions.append(exists)
            return tirx.if_then_else(
                tirx.all(*conditions), x[tuple(place)], value[(0,) * value.ndim]
            )

        return te.compute(shape, element)

    flat = _shape([size for pair in borders.values() for size in pair])
    return node.builder.emit_te(compute, data, fill, _shape(dims), flat, primfunc_name_hint="pad")


def _padded(mode: str, at: Expr, size: Expr, before: Expr, after: Expr) -> tuple[Expr, Expr]:
    """The input position that an output takes, and whether it exists. Negative pads crop first."""
    if mode == "constant":
        return at - before, tirx.all(at >= before, at - before < size)
    zero, one = as_expr(0), as_expr(1)
    first = tirx.max(-before, zero)
    length, at = size - first - tirx.max(-after, zero), at - before - first
    if mode == "edge":
        return first + tirx.min(tirx.max(at, zero), length - 1), length > 0
    period = tirx.max(length if mode == "wrap" else 2 * length - 2, one)
    outside = at % period if mode == "wrap" else tirx.min(at % period, period - at % period)
    return first + tirx.if_then_else(tirx.all(at >= 0, at < length), at, outside), length > 0
