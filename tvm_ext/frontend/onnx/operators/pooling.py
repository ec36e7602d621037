"""Pooling over windows and over whole images, and its inverse."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from tvm import te, tirx
from tvm.relax import op

from tvm_ext.errors import Error
from tvm_ext.frontend.onnx.node import Node, common_dtype
from tvm_ext.frontend.onnx.operators.convolution import AUTO_PADS, same_pads
from tvm_ext.frontend.onnx.operators.slicing import padded
from tvm_ext.frontend.onnx.registry import operator
from tvm_ext.ir import ordering, padding
from tvm_ext.ir.computed import larger, simplified, smaller
from tvm_ext.ir.signature import FLOATS, INTEGERS
from tvm_ext.ir.tensors import (
    Dim,
    Expr,
    as_expr,
    constant,
    dims_of,
    dtype_of,
    is_number,
    is_static,
    reshape,
)
from tvm_ext.problems import accumulator_dtype
from tvm_ext.schedules.dsl.vector_math import at_least

_SMALL_PAD = 16
_LONG_SUM = 4096  # terms, beyond which one float32 sum loses digits


@dataclass(frozen=True)
class _Axis:
    """`count` windows. The pads are as declared; `ceil_mode` lets the last window pass them."""

    size: Dim
    kernel: int
    stride: int
    dilation: int
    before: Dim
    after: Dim
    count: Dim

    @property
    def borders(self) -> tuple[Dim, Dim]:
        """The pads that make every window whole."""
        reach = (self.count - 1) * self.stride + padding.span(self.kernel, self.dilation)
        return self.before, larger(reach - self.size - self.before, 0)

    def tap(self, window: Expr, number: Expr) -> Expr:
        """Its position in the padded data."""
        return window * self.stride + number * self.dilation

    @property
    def is_roomy(self) -> bool:
        """Whether the attributes may ask for far more padding than there is data."""
        span = padding.span(self.kernel, self.dilation)
        pads = [x if is_static(x) else span for x in (*self.borders, self.after)]
        return max(pads) > max(_SMALL_PAD, self.size if is_static(self.size) else 0)

    def all_taps(self, window: Expr, size: Expr, before: Expr) -> tuple[Expr, Expr, Expr]:
        """As `inner_taps`, with a loop that can be unrolled."""
        loop = te.reduce_axis((0, self.kernel))
        at = self.tap(window, loop) - (self.before if is_static(self.before) else before)
        return loop, at, tirx.all(at >= 0, at < size)

    def inner_taps(self, window: Expr, size: Expr, before: Expr) -> tuple[Expr, Expr, Expr]:
        """A loop over those of a window's taps that can meet the data, unpadded.

        Also the tap's position in the data, and whether it is in both that and the window.
        """
        start, step = window * self.stride - before, self.dilation
        most = tirx.max(tirx.min((size + step - 1) // step, as_expr(self.kernel)), as_expr(1))
        loop = te.reduce_axis((as_expr(0), most))
        number = (tirx.max(-start, as_expr(0)) + step - 1) // step + loop
        at = start + number * step
        return loop, at, tirx.all(number < self.kernel, at < size)


def _image(node: Node, dtypes: Sequence[str] = FLOATS) -> Expr:
    data = node.required(0, "data")
    common_dtype([data], dtypes)
    if data.ty.ndim < 3:
        raise Error(f"its input needs a batch, channels and further axes, and has {data.ty.ndim}")
    return data


def _axes(node: Node, data: Expr) -> list[_Axis]:
    rank = data.ty.ndim - 2
    kernel = node.integers("kernel_shape", rank, 0, least=1)
    strides, dilations = (node.integers(x, rank, 1, least=1) for x in ("strides", "dilations"))
    auto_pad = node.text("auto_pad", "NOTSET", (*AUTO_PADS, "")) or "NOTSET"
    pads = node.integers("pads", 2 * rank, 0, least=0) if auto_pad == "NOTSET" else [0] * 2 * rank
    axes = []
    for n, size in enumerate(dims_of(data)[2:]):
        window, stride = (kernel[n], strides[n], dilations[n]), strides[n]
        before, after = pads[n], pads[rank + n]
        if auto_pad.startswith("SAME"):
            before, after = same_pads(size, *window, upper=auto_pad == "SAME_UPPER")
            count = (size + stride - 1) // stride
        else:
            room = size + before + after - padding.span(kernel[n], dilations[n])
            count = room // stride + 1
            if node.integer("ceil_mode", 0):
                # A window that would start in the trailing pad is left out.
                count = smaller((room + stride - 1) // stride, (size + before - 1) // stride) + 1
        axes.append(_Axis(size, *window, before, after, node.as_size(count)))
    return axes


def _pooled(
    node: Node, data: Expr, axes: Sequence[_Axis], fill: float, reduce: Callable[..., Expr]
) -> Expr:
    if any(axis.is_roomy for axis in axes) or math.prod(x.kernel for x in axes) > _LONG_SUM:
        for n, axis in enumerate(axes, 2):
            data = _pooled_along(node, data, n, axis, fill, reduce)
        return data

    def element(index: Sequence[Expr], x: Expr) -> Expr:
        taps = [te.reduce_axis((0, axis.kernel)) for axis in axes]
        place = [axis.tap(*pair) for axis, *pair in zip(axes, index[2:], taps)]
        return reduce(x[(*index[:2], *place)], taps)

    borders = [(0, 0), (0, 0), *(_needed_borders(node, axis) for axis in axes)]
    whole = padded(node, data, borders, fill=constant(fill, dtype_of(data)))
    return node.compute([*dims_of(data)[:2], *(axis.count for axis in axes)], element, whole)


def _pooled_along(
    node: Node, data: Expr, number: int, axis: _Axis, fill: float, reduce: Callable[..., Expr]
) -> Expr:
    """Without padding, so that memory and time follow the data and not the window."""

    def element(index: Sequence[Expr], x: Expr, before: list[Expr]) -> Expr:
        loop, at, is_inside = axis.inner_taps(index[number], x.shape[number], before[0])
        value = x[(*index[:number], at, *index[number + 1 :])]
        return reduce(tirx.if_then_else(is_inside, value, tirx.const(fill, x.dtype)), [loop])

    dims = dims_of(data)
    dims[number] = axis.count
    return node.compute(dims, element, data, [axis.before])


def _needed_borders(node: Node, axis: _Axis) -> tuple[Dim, Dim]:
    """The declared pads suffice without `ceil_mode`, and are simpler if sizes are symbolic."""
    return axis.borders if node.integer("ceil_mode", 0) else (axis.before, axis.after)


def _lowest(dtype: str) -> float:
    return -math.inf if dtype in FLOATS else np.iinfo(dtype).min


def largest(value: Expr, axes: Sequence[Expr]) -> Expr:
    """A maximum, within a formula, that starts from minus infinity and lets NaN through."""
    if "float" not in str(value.ty):
        return te.max(value, axes)
    reducer = te.comm_reducer(
        lambda a, b: tirx.Select(tirx.isnan(b), b, at_least(a, b)),
        lambda dtype: tirx.const(-math.inf, str(dtype)),
    )
    return reducer(value, axis=list(axes))


@operator("MaxPool", folds=False, limits="NaN passes through; ONNX Runtime drops it.")
def max_pool(node: Node) -> list[Expr]:
    data = _image(node, FLOATS + INTEGERS)
    dtype, axes = dtype_of(data), _axes(node, data)
    wide = node.cast(data, accumulator_dtype(dtype))
    peaks = _pooled(node, wide, axes, _lowest(dtype), largest)
    places = [_peak_places(node, wide, peaks, axes)] if node.wants(1) else []
    return [node.cast(peaks, dtype), *places]


def _peak_places(node: Node, data: Expr, peaks: Expr, axes: Sequence[_Axis]) -> Expr:
    """The flat index of the first element of each window that is its peak."""

    def element(index: Sequence[Expr], x: Expr, found: Expr, befores: list[Expr]) -> Expr:
        walk = _Axis.inner_taps if any(axis.is_roomy for axis in axes) else _Axis.all_taps
        taps, place, inside = zip(*map(walk, axes, index[2:], x.shape[2:], befores))
        value, never = x[(*index[:2], *place)], as_expr(2**62)
        matches = tirx.EQ(value, found[index])
        matches = tirx.any(matches, tirx.isnan(value)) if "float" in str(x.dtype) else matches
        flat = tirx.Select(matches, ordering.flat_position([*index[:2], *place], x.shape), never)
        return te.min(tirx.if_then_else(tirx.all(*inside), flat, never), list(taps))

    def by_columns(index: Sequence[Expr], flat: Expr, dims: list[Expr]) -> Expr:
        image, channel, *place = ordering.coordinates(flat[index], dims)
        return ordering.flat_position([image, channel, *place[::-1]], [*dims[:2], *dims[:1:-1]])

    places = node.compute(dims_of(peaks), element, data, peaks, [axis.before for axis in axes])
    if not node.integer("storage_order", 0):
        return places
    return node.compute(dims_of(peaks), by_columns, places, dims_of(data))


@operator(
    "AveragePool",
    folds=False,
    limits="With `count_include_pad`, a dilated window that `ceil_mode` adds counts whole, as in "
    "ONNX's tests. ONNX Runtime counts only its part within the pads.",
)
def average_pool(node: Node) -> Expr:
    data = _image(node)
    dtype, axes = accumulator_dtype(dtype_of(data)), _axes(node, data)
    counts_pads = node.integer("count_include_pad", 0)

    def count(index: Sequence[Expr], firsts: list[Expr], ends: list[Expr]) -> Expr:
        """The taps of a window that lie from `firsts` to before `ends`."""
        result = as_expr(1)
        for axis, at, first, end in zip(axes, index, firsts, ends):
            start, step, last = at * axis.stride, axis.dilation, as_expr(axis.kernel)
            skipped = (tirx.max(first - start, as_expr(0)) + step - 1) // step
            result *= tirx.max(tirx.min((end - start + step - 1) // step, last) - skipped, 0)
        return result.astype(dtype)

    total = _pooled(node, node.cast(data, dtype), axes, 0, te.sum)
    is_unpadded = all(is_number(pad, 0) for x in axes for pad in _needed_borders(node, x))
    counts_all = not node.integer("ceil_mode", 0) or any(axis.dilation > 1 for axis in axes)
    if is_unpadded or (counts_pads and counts_all):
        counts = constant(float(math.prod(axis.kernel for axis in axes)), dtype)
    else:
        firsts = [0 if counts_pads else axis.before for axis in axes]
        ends = [simplified(x.before + x.size + (x.after if counts_pads else 0)) for x in axes]
        counts = node.compute([axis.count for axis in axes], count, firsts, ends)
    return node.cast(op.divide(total, counts), dtype_of(data))


@operator("GlobalLpPool", "LpPool", folds=False)
def lp_pool(node: Node) -> Expr:
    data, order = _image(node), node.real("p", 2)
    if order <= 0:
        raise Error(f"p must be positive, not {order}")
    dtype = accumulator_dtype(dtype_of(data))
    powers = node.emit(op.power(op.abs(node.cast(data, dtype)), constant(order, dtype)))
    if node.op_type == "LpPool":
        total = _pooled(node, powers, _axes(node, data), 0, te.sum)
    else:
        total = op.sum(powers, [*range(2, data.ty.ndim)], keepdims=True)
    return node.cast(op.power(total, constant(1 / order, dtype)), dtype_of(data))


@operator("GlobalAveragePool", "GlobalMaxPool", folds=False)
def global_pool(node: Node) -> Expr:
    data, reduce = _image(node), op.max if node.op_type == "GlobalMaxPool" else op.mean
    return reduce(data, [*range(2, data.ty.ndim)], keepdims=True)


@operator("MaxUnpool", folds=False)
def max_unpool(node: Node) -> Expr:
    data, bb = _image(node), node.builder
    dims, rank = dims_of(data), data.ty.ndim - 2
    indices = node.conform(node.cast(node.required(1, "indices"), "int64"), dims, "indices")
    kernel = node.integers("kernel_shape", rank, 0, least=1)
    strides, pads = node.integers("strides", rank, 1, least=1), node.integers("pads", 2 * rank, 0)
    natural = dims[:2] + [
        node.as_size((size - 1) * strides[n] + kernel[n] - pads[n] - pads[rank + n])
        for n, size in enumerate(dims[2:])
    ]
    wanted = [node.as_size(size) for size in node.sizes(2)] or natural
    if len(wanted) != len(dims):
        raise Error(f"output_shape has {len(wanted)} sizes for {len(dims)} axes")
    zeros = node.emit(op.broadcast_to(constant(0, dtype_of(data)), [math.prod(wanted)]))
    places = ordering.checked(bb, indices, zeros, [0], node.name)
    return reshape(ordering.scattered(bb, zeros, 1, places, data, "update"), wanted)
