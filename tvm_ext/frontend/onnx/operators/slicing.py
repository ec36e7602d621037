"""Operators that cut or pad a tensor."""

import itertools
from collections.abc import Sequence

from tvm import relax, tirx

from tvm_ext.errors import Error
from tvm_ext.frontend.onnx.axes import Chosen
from tvm_ext.frontend.onnx.node import Node, static
from tvm_ext.frontend.onnx.operators.shaping import steps_between
from tvm_ext.frontend.onnx.registry import operator
from tvm_ext.ir import primitives
from tvm_ext.ir.compute import compute
from tvm_ext.ir.computed import MAX_SIZE, choose, is_signed, larger, settled, simplified, smaller
from tvm_ext.ir.tensors import (
    Dim,
    Expr,
    as_expr,
    constant,
    corner,
    dims_of,
    dtype_of,
    is_number,
    is_static,
    require_equal,
    same_dim,
    value_of,
)
from tvm_ext.schedules.portable import padding

# Exporters write the largest int32 or int64 for "to the end".
_ENDLESS = (2**31 - 1, 1 - 2**31, -(2**31), MAX_SIZE, -MAX_SIZE)


def _bound(bound: Dim, size: Dim, low: int, high: Dim) -> Dim:
    is_forward = same_dim(high, size)
    if is_static(bound) and not is_static(size) and bound in _ENDLESS:
        return high if bound > 0 else low
    if is_number(bound, 0) and is_forward:
        return 0
    return smaller(larger(choose(as_expr(bound) < 0, bound + size, bound), low), high)


def _first_and_count(node: Node, size: Dim, start: Dim, end: Dim, step: Dim) -> list[Dim]:
    if is_static(step):
        backwards = int(step < 0)
        first = _bound(start, size, 0, size - backwards)
        last = _bound(end, size, -backwards, size - backwards)
        if is_signed(start) and is_signed(end):
            first, last = settled(node.builder, [first, last])
        return [first, steps_between(first, last, step)]
    ways = [_first_and_count(node, size, start, end, sign) for sign in (-1, 1)]
    chosen = [tirx.Select(step < 0, *map(as_expr, pair)) for pair in zip(*ways)]
    first, length, stride = settled(node.builder, [*chosen, tirx.max(step, -step)], signed=False)
    return [first, simplified((length + stride - 1) // larger(stride, 1))]


@operator("Slice")
def slice_(node: Node) -> Expr:
    data = node.required(0, "data")
    names = ("starts", "ends", "axes", "steps")
    starts, ends, axes, steps = (node.sizes(n, name) for n, name in enumerate(names, 1))
    old, steps, axes = dims_of(data), steps or [1] * len(starts), axes or [*range(len(starts))]
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise Error("starts, ends, axes and steps must have one length, and no step may be 0")
    for step in steps:
        node.require(choose(tirx.EQ(as_expr(step), as_expr(0)), 1, 0), "no step may be 0")
    chosen, rank = Chosen(node, axes, len(old)), len(old)
    steps = [max(-MAX_SIZE, min(x, MAX_SIZE)) if is_static(x) else x for x in steps]
    strides = chosen.spread(steps, [1] * rank, signed=True)
    starts, ends = (
        [max(-MAX_SIZE, min(x, MAX_SIZE)) if is_static(x) else x for x in side]
        for side in (starts, ends)
    )
    starts, ends = (
        chosen.spread(x, [n] * rank, signed=True) for x, n in ((starts, 0), (ends, MAX_SIZE))
    )
    bounds = zip(old, starts, ends)
    pairs = [_first_and_count(node, *axis, stride) for axis, stride in zip(bounds, strides)]
    dims = [node.as_size(count) for _, count in pairs]
    return window(node, data, [first for first, _ in pairs], dims, strides)


def window(
    node: Node, data: Expr, firsts: Sequence[Dim], dims: Sequence[Dim], strides: Sequence[Dim]
) -> Expr:
    """`dims` elements along each axis, every `strides` from `firsts`. They must exist."""
    old = dims_of(data)
    if any(is_number(dim, 0) for dim in dims):
        return node.emit(relax.op.zeros(list(dims), dtype_of(data)))
    cut = [
        n for n in range(len(old)) if not (is_number(strides[n], 1) and same_dim(old[n], dims[n]))
    ]
    if not cut:
        return data
    if all(is_static(old[n], dims[n], firsts[n], strides[n]) for n in cut):
        # A transpose can be moved past Relax's own operator, and a map reads through it.
        begins, steps = [firsts[n] for n in cut], [strides[n] for n in cut]
        lasts = [firsts[n] + (dims[n] - 1) * strides[n] for n in cut]
        # Going backwards, the stop is counted from the end, so that it can lie before the start.
        stops = [x + 1 if strides[n] > 0 else x - 1 - old[n] for n, x in zip(cut, lasts)]
        return node.emit(relax.op.strided_slice(data, cut, begins, stops, steps))
    if all(is_number(strides[n], 1) and same_dim(firsts[n], 0) for n in cut):
        return corner(node.builder, data, dims)

    def element(index: Sequence[Expr], x: Expr, origin: list[Expr], steps: list[Expr]) -> Expr:
        return x[tuple(first + at * step for first, at, step in zip(origin, index, steps))]

    return compute(node.builder, "slice", dims, element, data, list(firsts), list(strides))


def part(node: Node, data: Expr, axis: int, first: Dim, count: Dim) -> Expr:
    """`count` elements along one axis, from `first`."""
    firsts, dims = [0] * data.ty.ndim, dims_of(data)
    firsts[axis], dims[axis] = simplified(first), count
    return window(node, data, firsts, dims, [1] * len(dims))


def parts(node: Node, data: Expr, axis: int, lengths: Sequence[Dim]) -> list[Expr]:
    lengths, size = [node.as_size(length) for length in lengths], dims_of(data)[axis]
    total = simplified(sum(lengths))
    if is_static(total, size) and total != size:
        raise Error(f"parts of the lengths {lengths} do not add up to the axis's {size}")
    require_equal(node.builder, [total], [size], node.name)
    firsts = itertools.accumulate(lengths, initial=0)
    return [part(node, data, axis, first, length) for first, length in zip(firsts, lengths)]


@operator("Split")
def split(node: Node) -> list[Expr]:
    data, count = node.required(0, "data"), node.output_count
    axis, lengths = node.axis(0, data.ty.ndim), node.sizes(1, "split")
    if not lengths:
        size = dims_of(data)[axis]
        length = simplified((size + count - 1) // count)
        last = size - length * (count - 1) if node.opset >= 18 else length
        lengths = [length] * (count - 1) + [last]
    if len(lengths) != count or node.integer("num_outputs", count) != count:
        raise Error(f"its {count} outputs are not as many as the parts that it asks for")
    return parts(node, data, axis, lengths)


@operator("Pad", folds=False, limits="A reflection may be wider than its axis, as in NumPy.")
def pad(node: Node) -> Expr:
    data = node.required(0, "data")
    pads, axes = node.sizes(1, "pads") or node.sizes(1, "paddings"), node.sizes(3)
    rank, dtype = data.ty.ndim, dtype_of(data)
    axes = axes or [*range(rank)]
    if len(pads) != 2 * len(axes):
        raise Error(f"pads has {len(pads)} values where {2 * len(axes)} are needed")
    chosen = Chosen(node, axes, rank)
    borders = [
        chosen.spread(side, [0] * rank, signed=True)
        for side in (pads[: len(axes)], pads[len(axes) :])
    ]
    fill = constant(node.real("value", 0), dtype)
    if node.given(2) is not None and dims_of(node.required(2, "value")) != [0]:
        fill = node.cast(node.scalar(2, "value"), dtype)
    mode = node.text("mode", "constant", ("constant", "reflect", "edge", "wrap"))
    for size, *pair in zip(dims_of(data), *borders) if mode != "constant" else ():
        is_lacking = tirx.all(as_expr(size) < 1, as_expr(larger(*pair)) > 0)
        node.require(choose(is_lacking, 1, 0), f"the mode {mode!r} cannot pad an empty axis")
    return padded(node, data, list(zip(*borders)), mode, fill)


def padded(
    node: Node,
    data: Expr,
    borders: Sequence[Sequence[Dim]],
    mode: str = "constant",
    fill: Expr | None = None,
    dims: Sequence[Dim] = (),
) -> Expr:
    """`borders` has each axis's signed pads. `dims` may give a simpler form of the new sizes."""
    changed = [n for n, pair in enumerate(borders) if not all(is_number(x, 0) for x in pair)]
    if not changed:
        return data
    fill = constant(0, dtype_of(data)) if fill is None else fill
    dims = dims or [node.as_size(size + a + b) for size, (a, b) in zip(dims_of(data), borders)]
    flat = [size for pair in borders for size in pair]
    is_zero = (value := value_of(fill)) is not None and not any(value.tobytes())
    if mode == "constant" and is_zero and is_static(*flat) and min(flat) >= 0:
        # A transpose can be moved past Relax's own operator.
        return node.emit(relax.op.nn.pad(data, flat))
    before = borders[-1][0]
    if changed == [len(dims) - 1] and is_static(before) and dtype_of(data) == "float32":
        return primitives.call(
            node.builder, "pad", [data, fill], dims, "float32", mode=mode, before=before
        )

    def element(index: Sequence[Expr], x: Expr, value: Expr, pads: list[Expr]) -> Expr:
        place, conditions = list(index), []
        for axis in changed:
            before, after = pads[2 * axis : 2 * axis + 2]
            place[axis], exists = padding.source(mode, index[axis], x.shape[axis], before, after)
            conditions.append(exists)
        return tirx.if_then_else(tirx.all(*conditions), x[tuple(place)], value[()])

    return compute(node.builder, "pad", dims, element, data, fill, flat)


@operator("CenterCropPad", folds=False)
def center_crop_pad(node: Node) -> Expr:
    data, wanted = node.required(0, "data"), [node.as_size(x) for x in node.sizes(1)]
    old = dims_of(data)
    axes = static(node.attributes.get("axes") or range(len(old)), "axes")
    if len(wanted) != len(axes):
        raise Error(f"its shape has {len(wanted)} sizes for {len(axes)} axes")
    dims, borders = Chosen(node, axes, len(old)).spread(wanted, old), []
    for size, new in zip(old, dims):
        before = simplified(larger(new - size, 0) // 2 - larger(size - new, 0) // 2)
        borders.append((before, simplified(new - size - before)))
    return padded(node, data, borders, dims=dims)


@operator("Trilu")
def trilu(node: Node) -> Expr:
    data, is_upper = node.required(0, "data"), node.integer("upper", 1)
    if data.ty.ndim < 2:
        raise Error("its input needs at least 2 axes")
    shift = constant(0, "int64") if node.given(1) is None else node.scalar(1, "diagonal")

    def is_kept(index: Sequence[Expr], diagonal: Expr) -> Expr:
        distance, limit = index[1] - index[0], diagonal[()].astype("int64")
        return distance >= limit if is_upper else distance <= limit

    kept = node.compute(dims_of(data)[-2:], is_kept, shift)
    return relax.op.where(kept, data, constant(0, dtype_of(data)))
