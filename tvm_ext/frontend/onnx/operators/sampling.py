"""Operators that read an image between its pixels, or in regions that the data gives."""

import math
from collections.abc import Sequence

from tvm import te, tirx
from tvm.relax import op

from tvm_ext.errors import Error
from tvm_ext.frontend.onnx.node import Node, common_dtype, static
from tvm_ext.frontend.onnx.operators.pooling import largest
from tvm_ext.frontend.onnx.operators.resize import cubic_weight
from tvm_ext.frontend.onnx.registry import operator
from tvm_ext.ir import computed, ordering, padding
from tvm_ext.ir.ordering import viewed
from tvm_ext.ir.signature import DTYPES, FLOATS
from tvm_ext.ir.tensors import Expr, along, as_expr, constant, dims_of, dtype_of, reshape
from tvm_ext.problems import accumulator_dtype
from tvm_ext.schedules.dsl.builder import like

_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
_FAR = 2.0**30  # beyond any image, and still an int32
_MAX_SAMPLES = 1 << 14  # along one axis of a bin


def _whole(x: Expr) -> Expr:
    """As an index that is safe to compute with, whatever `x` is."""
    bounded = tirx.Select(
        tirx.abs(x) < like(x, _FAR), x, tirx.Select(x > 0, like(x, _FAR), like(x, -_FAR))
    )
    return bounded.astype("int64")


def _reflected(x: Expr, low: Expr, high: Expr) -> Expr:
    span = high - low
    turns = (x - low) / tirx.max(span + span, like(x, 1e-30))
    phase = (x - low) - tirx.floor(turns) * (span + span)
    return tirx.Select(span > 0, low + tirx.min(phase, span + span - phase), low)


def _interpolated(
    node: Node, data: Expr, points: Sequence[Expr], mode: str, outside: str, corners: bool = False
) -> Expr:
    """From data [images, channels, ...] and a tensor [images, count] of positions for each axis."""
    taps, dtype, tables = _TAPS[mode], dtype_of(points[0]), []

    def centre(x: Expr, size: Expr) -> Expr:
        last, margin = (size - 1).astype(dtype), 0 if corners else 0.5
        if mode == "cubic" or outside == "zeros":
            return x
        x = _reflected(x, like(x, -margin), last + margin) if outside == "reflection" else x
        return tirx.max(tirx.min(x, last), like(x, 0))

    def pixel(x: Expr, tap: Expr) -> Expr:
        first = tirx.nearbyint(x) if mode == "nearest" else tirx.floor(x) - (taps // 2 - 1)
        return first + tap.astype(dtype)

    def position(index: Sequence[Expr], given: Expr, size: list[Expr]) -> Expr:
        at = pixel(centre(given[index[:2]], size[0]), index[2])
        if outside == "reflection":
            margin = 0 if corners else 0.5
            at = tirx.nearbyint(
                _reflected(at, like(at, -margin), (size[0] - 1).astype(dtype) + margin)
            )
        return _whole(at) if outside == "zeros" else tirx.min(tirx.max(_whole(at), 0), size[0] - 1)

    def weight(index: Sequence[Expr], given: Expr, size: list[Expr]) -> Expr:
        x = centre(given[index[:2]], size[0])
        distance = tirx.abs(pixel(x, index[2]) - x)
        if mode == "nearest":
            return like(x, 1)
        return cubic_weight(distance, -0.75) if mode == "cubic" else 1 - distance

    for given, size in zip(points, dims_of(data)[2:]):
        tables += [
            node.compute([*dims_of(given), taps], x, given, [size]) for x in (position, weight)
        ]

    def element(index: Sequence[Expr], x: Expr, *parts: Expr) -> Expr:
        numbers = [te.reduce_axis((0, taps)) for _ in points]
        place, weights = (
            [t[index[0], index[2], n] for t, n in zip(parts[s::2], numbers)] for s in (0, 1)
        )
        inside = [tirx.all(at >= 0, at < size) for at, size in zip(place, x.shape[2:])]
        value = math.prod(weights, start=x[(*index[:2], *place)])
        return te.sum(tirx.if_then_else(tirx.all(*inside), value, tirx.const(0, dtype)), numbers)

    dims = [*dims_of(data)[:2], dims_of(points[0])[1]]
    return node.compute(dims, element, node.cast(data, dtype), *tables)


@operator("GridSample", folds=False)
def grid_sample(node: Node) -> Expr:
    data, grid = node.required(0, "data"), node.required(1, "grid")
    dtypes = common_dtype([data], DTYPES), common_dtype([grid], FLOATS)
    wide = "float32" if {*map(accumulator_dtype, dtypes)} == {"float32"} else "float64"
    rank = data.ty.ndim - 2
    if rank < 1 or grid.ty.ndim != data.ty.ndim:
        raise Error("its data and its grid need the same number of axes, at least 3")
    images, channels, *sizes = dims_of(data)
    shape, corners = dims_of(grid)[1:-1], bool(node.integer("align_corners", 0))
    grid = node.cast(node.conform(grid, [images, *shape, rank], "grid"), wide)
    grid = viewed(node.builder, grid, [images, math.prod(shape), rank])
    mode = node.text("mode", "linear", (*_TAPS, "bilinear", "bicubic")).removeprefix("bi")
    outside = node.text("padding_mode", "zeros", ("zeros", "border", "reflection"))

    def in_pixels(index: Sequence[Expr], x: Expr, numbers: list[Expr]) -> Expr:
        value, size = x[(*index, numbers[0])] + 1, numbers[1].astype(wide)
        return value / 2 * (size - 1) if corners else (value * size - 1) / 2

    # The grid lists the last axis first.
    points = [
        node.compute(dims_of(grid)[:2], in_pixels, grid, [rank - 1 - n, x])
        for n, x in enumerate(sizes)
    ]
    result = node.cast(_interpolated(node, data, points, mode, outside, corners), dtypes[0])
    return reshape(result, [images, channels, *shape])


@operator("AffineGrid", folds=False)
def affine_grid(node: Node) -> Expr:
    theta, size = node.required(0, "matrices"), node.sizes(1)
    dtype, rank = common_dtype([theta], FLOATS), len(size) - 2
    if rank not in (2, 3):
        raise Error(f"its size must have 4 or 5 values, not {len(size)}")
    images, *shape = (node.as_size(x) for x in (size[0], *size[2:]))
    wide, corners = accumulator_dtype(dtype), node.integer("align_corners", 0)
    theta = node.cast(node.conform(theta, [images, rank, rank + 1], "matrices"), wide)

    def element(index: Sequence[Expr], matrix: Expr, sizes: list[Expr]) -> Expr:
        result = matrix[index[0], index[-1], rank]
        for column, (at, count) in enumerate(zip(index[-2:0:-1], sizes[::-1])):
            twice, steps = (2 * at + 1 - corners).astype(wide), tirx.max(count - corners, 1)
            result += matrix[index[0], index[-1], column] * (twice / steps.astype(wide) - 1)
        return result

    return node.cast(node.compute([images, *shape, rank], element, theta, shape), dtype)


@operator("DeformConv", folds=False)
def deform_conv(node: Node) -> Expr:
    data, weights, offsets = (node.required(*x) for x in enumerate(("data", "weights", "offsets")))
    dtype, bb = common_dtype(list(map(node.optional, range(5))), FLOATS), node.builder
    wide, rank = accumulator_dtype(dtype), data.ty.ndim - 2
    if rank < 1 or weights.ty.ndim != rank + 2:
        raise Error("its data and its weights need the same number of axes, at least 3")
    outputs, per_group, *kernel = static(dims_of(weights), "shape of the weights")
    groups, shifts = node.integer("group", 1), node.integer("offset_group", 1)
    if min(groups, shifts) < 1 or outputs % groups or per_group * groups % shifts:
        raise Error("group and offset_group must divide the channels")
    images, _, *sizes = dims_of(data)
    data = node.conform(data, [images, per_group * groups, *sizes], "data")
    strides, dilations = (node.integers(x, rank, 1, least=1) for x in ("strides", "dilations"))
    pads, taps = node.integers("pads", 2 * rank, 0), math.prod(kernel)
    shape = [
        node.as_size(
            (size + pads[n] + pads[rank + n] - padding.span(kernel[n], dilations[n])) // strides[n]
            + 1
        )
        for n, size in enumerate(sizes)
    ]
    offsets = node.cast(
        node.conform(offsets, [images, shifts * taps * rank, *shape], "offsets"), wide
    )
    offsets, count = viewed(bb, offsets, [images * shifts, *kernel, rank, *shape]), math.prod(shape)
    points = []
    for n in range(rank):

        def position(index: Sequence[Expr], x: Expr, n: int = n) -> Expr:
            regular = index[1 + n] * dilations[n] + index[1 + rank + n] * strides[n] - pads[n]
            return regular.astype(wide) + x[(*index[: 1 + rank], n, *index[1 + rank :])]

        moved = node.compute([images * shifts, *kernel, *shape], position, offsets)
        points.append(viewed(bb, moved, [images * shifts, taps * count]))
    parts = viewed(bb, data, [images * shifts, per_group * groups // shifts, *sizes])
    columns = _interpolated(node, parts, points, "linear", "zeros")
    if (mask := node.optional(4)) is not None:
        mask = node.cast(node.conform(mask, [images, shifts * taps, *shape], "mask"), wide)
        columns = op.multiply(columns, viewed(bb, mask, [images * shifts, 1, taps * count]))
    columns = viewed(bb, columns, [images, groups, per_group * taps, count])
    filters = viewed(bb, node.cast(weights, wide), [groups, outputs // groups, per_group * taps])
    result = viewed(bb, op.matmul(filters, columns), [images, outputs, *shape])
    if (bias := node.optional(3)) is not None:
        result = op.add(
            result, along(node.cast(node.conform(bias, [outputs], "bias"), wide), 1, rank + 2)
        )
    return node.cast(result, dtype)


def _regions(node: Node, columns: int) -> tuple[Expr, Expr]:
    """The image and the regions, in float32 at least."""
    data, regions = node.required(0, "data"), node.required(1, "regions")
    wide = accumulator_dtype(common_dtype([data, regions], FLOATS))
    if data.ty.ndim != 4 or regions.ty.ndim != 2:
        raise Error("it needs data of 4 axes and a matrix of regions")
    regions = node.conform(regions, [dims_of(regions)[0], columns], "regions")
    return node.cast(data, wide), node.cast(regions, wide)


@operator("RoiAlign", folds=False)
def roi_align(node: Node) -> Expr:
    data, regions = _regions(node, 4)
    count, dtype, bb = dims_of(regions)[0], dtype_of(data), node.builder
    images = node.conform(node.cast(node.required(2, "images"), "int64"), [count], "batch_indices")
    images = ordering.checked(bb, images, data, [0], node.name)
    bins = [node.integer(f"output_{side}", 1) for side in ("height", "width")]
    ratio, scale = node.integer("sampling_ratio", 0), node.real("spatial_scale", 1)
    modes = ("half_pixel", "output_half_pixel")
    is_shifted = (
        node.text("coordinate_transformation_mode", modes[node.opset < 16], modes) == modes[0]
    )
    is_max = node.text("mode", "avg", ("avg", "max")) == "max"
    if min(bins) < 1 or ratio < 0:
        raise Error("its output sizes must be positive, and sampling_ratio not negative")
    node.require(1 - computed.smaller(*dims_of(data)[2:]), "its image is empty")

    def geometry(index: Sequence[Expr], boxes: Expr) -> Expr:
        """For each region and axis: its start, the size of a bin, and the samples in one."""
        start, end = (boxes[index[0], n - index[1]] * scale - 0.5 * is_shifted for n in (1, 3))
        extent = end - start if is_shifted else tirx.max(end - start, like(end, 1))
        size = extent / tirx.Select(index[1] < 1, like(end, bins[0]), like(end, bins[1]))
        samples = like(end, ratio) if ratio else _whole(tirx.ceil(size)).astype(dtype)
        return tirx.Select(index[2] < 1, start, tirx.Select(index[2] < 2, size, samples))

    shapes, most = node.compute([count, 2, 3], geometry, regions), [ratio, ratio]
    if not ratio:
        samples = node.compute([count, 2], lambda at, x: x[(*at, 2)].astype("int64"), shapes)
        most = computed.read_counts(
            bb, node.emit(op.maximum(op.max(samples, [0]), constant(1, "int64")))
        )
        node.require(computed.larger(*most) - _MAX_SAMPLES, "a region is far larger than any image")

    def element(
        index: Sequence[Expr], x: Expr, image: Expr, shape: Expr, limits: list[Expr]
    ) -> Expr:
        loops, place, conditions = list[Expr](), list[Expr](), list[Expr]()
        weight = total = tirx.const(1, dtype)
        for axis, size in enumerate(x.shape[2:]):
            sample, tap = te.reduce_axis((0, limits[axis])), te.reduce_axis((0, 2))
            start, step, samples = (shape[index[0], axis, n] for n in range(3))
            at = (
                start
                + index[2 + axis].astype(dtype) * step
                + (sample.var.astype(dtype) + 0.5) * step / samples
            )
            conditions.append(
                tirx.all(sample.var.astype(dtype) < samples, at >= -1, at <= size.astype(dtype))
            )
            at = tirx.min(tirx.max(at, like(at, 0)), (size - 1).astype(dtype))
            place.append(tirx.min(_whole(at) + tap, size - 1))
            weight *= tirx.Select(tap > 0, at - tirx.floor(at), 1 - (at - tirx.floor(at)))
            loops, total = [*loops, sample, tap], total * samples
        value = x[(image[index[0]], index[1], *place)] * weight
        if not is_max:
            return te.sum(
                tirx.if_then_else(tirx.all(*conditions), value / total, like(value, 0)), loops
            )
        # A sample outside the image counts as 0, and a bin without samples gives 0.
        counts = [
            tirx.any(loops[2 * n] < 1, loops[2 * n].var.astype(dtype) < shape[index[0], n, 2])
            for n in (0, 1)
        ]
        absent = tirx.Select(tirx.all(*counts), like(value, 0), like(value, -math.inf))
        return largest(tirx.if_then_else(tirx.all(*conditions), value, absent), loops)

    result = node.compute([count, dims_of(data)[1], *bins], element, data, images, shapes, most)
    return node.cast(result, dtype_of(node.required(0, "data")))


@operator("MaxRoiPool", folds=False)
def max_roi_pool(node: Node) -> Expr:
    data, regions = _regions(node, 5)
    bins, scale = node.integers("pooled_shape", 2, 0, least=1), node.real("spatial_scale", 1)
    count, dtype = dims_of(regions)[0], dtype_of(data)
    images = node.compute([count], lambda at, x: _whole(x[at[0], 0]), regions)
    images = ordering.checked(node.builder, images, data, [0], node.name)

    def edges(axis: int) -> Expr:
        """For each region and bin: its first pixel, and the one after its last."""

        def edge(index: Sequence[Expr], boxes: Expr, size: list[Expr]) -> Expr:
            scaled = (boxes[index[0], n - axis] * scale for n in (2, 4))
            start, end = (
                tirx.Select(x < 0, tirx.ceil(x - 0.5), tirx.floor(x + 0.5)) for x in scaled
            )
            at = (index[1] + index[2]).astype(dtype) * (
                tirx.max(end - start + 1, like(end, 1)) / bins[axis]
            )
            at = _whole(tirx.Select(index[2] < 1, tirx.floor(at), tirx.ceil(at)) + start)
            return tirx.min(tirx.max(at, as_expr(0)), size[0])

        return node.compute([count, bins[axis], 2], edge, regions, [dims_of(data)[2 + axis]])

    def element(index: Sequence[Expr], x: Expr, image: Expr, *tables: Expr) -> Expr:
        loops = [te.reduce_axis((0, tirx.max(size, as_expr(1)))) for size in x.shape[2:]]
        bounds = [[table[index[0], at, n] for n in (0, 1)] for table, at in zip(tables, index[2:])]
        inside = tirx.all(*(tirx.all(at >= a, at < b) for at, (a, b) in zip(loops, bounds)))
        is_empty, value = (
            tirx.any(*(b <= a for a, b in bounds)),
            x[(image[index[0]], index[1], *loops)],
        )
        absent = tirx.Select(is_empty, like(value, 0), like(value, -math.inf))
        return largest(tirx.if_then_else(inside, value, absent), loops)

    result = node.compute(
        [count, dims_of(data)[1], *bins], element, data, images, edges(0), edges(1)
    )
    return node.cast(result, dtype_of(node.required(0, "data")))
