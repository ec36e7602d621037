"""Resize and Upsample, one axis at a time, from a table of taps."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from tvm import relax, te, tirx

from tvm_ext.errors import Error
from tvm_ext.frontend.onnx.node import Node
from tvm_ext.frontend.onnx.registry import operator
from tvm_ext.ir import computed
from tvm_ext.ir.signature import FLOATS
from tvm_ext.ir.tensors import (
    Dim,
    Expr,
    along,
    as_expr,
    constant,
    dims_of,
    dtype_of,
    is_static,
    same_dim,
    value_of,
)
from tvm_ext.problems import accumulator_dtype
from tvm_ext.schedules.dsl.builder import like

_REACH = {"linear": 1, "bilinear": 1, "trilinear": 1, "cubic": 2}
_UNROLLED_TAPS = 16
_CROPPING = "tf_crop_and_resize"
_TIE = 1e-6  # a scale such as 2 / 7 is rounded, which moves a tie by about this much
_ROUNDINGS = {
    "round_prefer_floor": lambda x: tirx.floor(x) + _real(x - tirx.floor(x) > 0.5 + _TIE),
    "round_prefer_ceil": lambda x: tirx.floor(x) + _real(x - tirx.floor(x) > 0.5 - _TIE),
    "floor": tirx.floor,
    "ceil": tirx.ceil,
}


def _real(value: Expr) -> Expr:
    """Positions are float32, as in ONNX Runtime and PyTorch, so that ties round alike."""
    is_number = isinstance(value, int | float)
    return tirx.const(value, "float32") if is_number else value.astype("float32")


class _Span(NamedTuple):
    """One axis within a formula, in float32. `start` and `end` bound the region that is cropped."""

    old: Expr
    new: Expr
    scale: Expr
    start: Expr
    end: Expr


# From an output position to an input position.
_COORDINATES = {
    "half_pixel": lambda at, x: (at + 0.5) / x.scale - 0.5,
    "half_pixel_symmetric": lambda at, x: (
        x.old / 2 * (1 - x.new / (x.scale * x.old)) + (at + 0.5) / x.scale - 0.5
    ),
    "pytorch_half_pixel": lambda at, x: tirx.Select(
        x.new > 1, (at + 0.5) / x.scale - 0.5, _real(0)
    ),
    "align_corners": lambda at, x: at * (x.old - 1) / tirx.max(x.new - 1, _real(1)),
    "asymmetric": lambda at, x: at / x.scale,
    "tf_half_pixel_for_nn": lambda at, x: (at + 0.5) / x.scale,
    _CROPPING: lambda at, x: tirx.Select(
        x.new > 1,
        x.start * (x.old - 1)
        + at * (x.end - x.start) * (x.old - 1) / tirx.max(x.new - 1, _real(1)),
        (x.start + x.end) * 0.5 * (x.old - 1),
    ),
}


def cubic_weight(distance: Expr, a: float) -> Expr:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return tirx.Select(distance <= 1, near, tirx.Select(distance < 2, far, like(distance, 0)))


@dataclass(frozen=True)
class _Axis:
    """`scales` and `region` hold the `number`-th axis's scale, and its start and end."""

    number: int
    old: Dim
    new: Dim
    scales: Expr
    region: Expr

    def table(self, node: Node, dims: Sequence[Dim], entry: Expr) -> Expr:
        """A tensor whose element at `index` is `entry(index, span)`."""

        def element(index: Sequence[Expr], scales: Expr, region: Expr, sizes: list[Expr]) -> Expr:
            start, end = (region[self.number + n * scales.shape[0]] for n in (0, 1))
            old, new = map(_real, sizes)
            return entry(index, _Span(old, new, scales[self.number], start, end))

        return node.compute(dims, element, self.scales, self.region, [self.old, self.new])


class _Filter:
    def __init__(self, node: Node) -> None:
        self._node, is_old = node, node.opset < 11
        self.mode = node.text("mode", "nearest", ("nearest", *_REACH))
        usual = "asymmetric" if is_old else "half_pixel"
        self.coordinates = node.text("coordinate_transformation_mode", usual, list(_COORDINATES))
        self._source = _COORDINATES[self.coordinates]
        self._rounding = node.text("nearest_mode", "round_prefer_floor", list(_ROUNDINGS))
        self._antialias = bool(node.integer("antialias", 0))

    def _nearest(self, at: Expr, span: _Span) -> Expr:
        x = self._source(_real(at), span)
        if self._node.opset < 11:
            return tirx.Select(span.scale < 1, tirx.ceil(x), tirx.floor(x))
        return _ROUNDINGS[self._rounding](x)

    def _reach(self, axis: _Axis) -> Dim:
        """Half the taps. Under `antialias` the filter widens as the axis shrinks."""
        plain = _REACH[self.mode]
        if not self._antialias:
            return plain
        if (scales := value_of(axis.scales)) is not None:
            return math.ceil(plain * max(1, 1 / float(scales[axis.number])))
        # The scale is at least new / old, or under a kept aspect ratio half of that.
        ratio = 2 * axis.old // computed.larger(axis.new, 1) + 1
        return self._node.as_size(plain * ratio)

    def tables(self, axis: _Axis) -> list[Expr]:
        """For each tap and output position: the input position and, if blended, its weight."""
        node = self._node

        def inside(position: Expr, span: _Span) -> Expr:
            is_inside = tirx.Select(position > 0, tirx.min(position, span.old - 1), _real(0))
            return is_inside.astype("int32")

        if self.mode == "nearest":
            return [
                axis.table(node, [1, axis.new], lambda at, x: inside(self._nearest(at[1], x), x))
            ]
        reach = self._reach(axis)
        dims = [2 * reach, axis.new]
        sources = axis.table(node, [axis.new], lambda at, x: self._source(_real(at[0]), x))
        facts = axis.table(node, [2], lambda at, x: tirx.Select(at[0] < 1, x.old, x.scale))

        def position(index: Sequence[Expr], source: Expr, reach: list[Expr]) -> Expr:
            return tirx.floor(source[index[1]]) + _real(index[0] + 1 - reach[0])

        def clamped(index: Sequence[Expr], source: Expr, known: Expr, reach: list[Expr]) -> Expr:
            here = position(index, source, reach)
            return tirx.Select(here > 0, tirx.min(here, known[0] - 1), _real(0)).astype("int32")

        def weight(index: Sequence[Expr], source: Expr, known: Expr, reach: list[Expr]) -> Expr:
            here = position(index, source, reach)
            distance = tirx.abs(here - source[index[1]])
            distance = distance * tirx.min(known[1], _real(1)) if self._antialias else distance
            result = tirx.max(1 - distance, _real(0))
            if self.mode == "cubic":
                result = cubic_weight(distance, node.real("cubic_coeff_a", -0.75))
            counts = tirx.all(here >= 0, here < known[0])
            return (
                tirx.Select(counts, result, _real(0))
                if node.integer("exclude_outside", 0)
                else result
            )

        positions, raw = (node.compute(dims, x, sources, facts, [reach]) for x in (clamped, weight))
        return [positions, node.emit(relax.op.divide(raw, relax.op.sum(raw, [0])))]

    def is_inside(self, axis: _Axis) -> Expr:
        def entry(index: Sequence[Expr], span: _Span) -> Expr:
            x = self._source(_real(index[0]), span)
            return tirx.all(x >= 0, x <= span.old - 1)

        return axis.table(self._node, [axis.new], entry)


@operator(
    "Resize",
    "Upsample",
    folds=False,
    limits="A scale applies even if no size changes; ONNX Runtime then copies the data.",
)
def resize(node: Node) -> Expr:
    data, how = node.required(0, "data"), _Filter(node)
    dtype, dims = dtype_of(data), dims_of(data)
    if how.mode != "nearest":
        data = node.cast(data, accumulator_dtype(dtype) if dtype in FLOATS else "float64")
    axes, is_cropped = _axes(node, dims, how.coordinates == _CROPPING), how.coordinates == _CROPPING
    # The innermost axis is a gather, so it goes first, while an enlarged tensor is still small.
    for number, axis in sorted(axes.items(), reverse=True):
        data = _resampled(node, data, number, how.tables(axis))
    for number, axis in axes.items() if is_cropped else ():
        outside = constant(node.real("extrapolation_value", 0), dtype_of(data))
        data = node.emit(
            relax.op.where(along(how.is_inside(axis), number, len(dims)), data, outside)
        )
    if how.mode != "nearest" and dtype not in FLOATS:
        low, high = (constant(x, "float64") for x in (np.iinfo(dtype).min, np.iinfo(dtype).max))
        data = relax.op.round(relax.op.minimum(relax.op.maximum(data, low), high))
    return node.cast(data, dtype)


def _axes(node: Node, dims: list[Dim], is_cropped: bool) -> dict[int, _Axis]:
    """Those that change."""
    listed = node.axes(node.attributes.get("axes") or range(len(dims)), len(dims))
    old, count = [dims[axis] for axis in listed], len(listed)
    region = constant([0] * count + [1] * count, "float32")
    if is_cropped:
        region = node.cast(node.conform(node.required(1, "roi"), [2 * count], "roi"), "float32")
    if sizes := node.sizes(3):
        if len(sizes) != count:
            raise Error(f"it needs {count} sizes, not {len(sizes)}")
        new, scales = _from_sizes(node, old, [node.as_size(size) for size in sizes])
        is_stretched = node.text("keep_aspect_ratio_policy", "stretch") == "stretch"
        is_kept = [is_stretched and same_dim(*pair) for pair in zip(old, new)]
    else:
        new, scales = _from_scales(node, old)
        is_kept = [False] * count if (known := value_of(scales)) is None else list(known == 1)
    return {
        axis: _Axis(n, old[n], new[n], scales, region)
        for n, axis in enumerate(listed)
        if is_cropped or not is_kept[n]
    }


def _pick(values: Sequence[Expr], number: Expr) -> Expr:
    result = values[0]
    for n, value in enumerate(values[1:], 1):
        result = tirx.Select(tirx.EQ(number, as_expr(n)), value, result)
    return result


def _from_sizes(node: Node, old: list[Dim], new: list[Dim]) -> tuple[list[Dim], Expr]:
    policies = ("stretch", "not_larger", "not_smaller")
    policy = node.text("keep_aspect_ratio_policy", "stretch", policies)
    if is_static(*old, *new):
        before, after = np.array([old, new], np.float32)
        ratios = after / np.maximum(before, 1)
        if policy != "stretch":
            ratios[:] = ratios.min() if policy == "not_larger" else ratios.max()
            new = [int(x) for x in np.floor(ratios * before + np.float32(0.5))]
        return new, constant(ratios)

    def scale(index: Sequence[Expr], olds: list[Expr], news: list[Expr]) -> Expr:
        ratios = [_real(b) / tirx.max(_real(a), _real(1)) for a, b in zip(olds, news)]
        if policy == "stretch":
            return _pick(ratios, index[0])
        return functools.reduce(tirx.min if policy == "not_larger" else tirx.max, ratios)

    scales = node.compute([len(old)], scale, old, new)
    return (new if policy == "stretch" else _read_sizes(node, old, scales, 0.5)), scales


def _from_scales(node: Node, old: list[Dim]) -> tuple[list[Dim], Expr]:
    scales = node.optional(1 if node.opset < 11 else 2)
    if scales is None:
        scales = constant(node.attributes.get("scales", ()), "float32")
    if scales.ty.ndim != 1 or (is_static(*dims_of(scales)) and dims_of(scales) != [len(old)]):
        raise Error(f"it needs {len(old)} sizes or scales")
    scales = node.cast(node.conform(scales, [len(old)], "scales"), "float32")
    if (values := value_of(scales)) is None:
        return _read_sizes(node, old, scales, 0), scales
    if not all(0 < x < math.inf for x in values):
        raise Error(f"it needs {len(old)} positive sizes or scales, not {values.tolist()}")
    new = [_scaled(size, float(x)) for size, x in zip(old, values)]
    if any(size is None for size in new):
        new = [a if b is None else b for a, b in zip(_read_sizes(node, old, scales, 0), new)]
    return new, scales


def _scaled(size: Dim, scale: float) -> Dim | None:
    """None if the size depends on how a product rounds."""
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(scale))
    exact = Fraction(scale)
    is_exact = exact.denominator <= 64
    return computed.simplified(size * exact.numerator // exact.denominator) if is_exact else None


def _read_sizes(node: Node, old: list[Dim], scales: Expr, rounding: float) -> list[Dim]:
    def size(index: Sequence[Expr], factors: Expr, olds: list[Expr]) -> Expr:
        values = [_real(x) * factors[n] + rounding for n, x in enumerate(olds)]
        fits = [tirx.all(factors[n] > 0, x < computed.MAX_SIZE / 2) for n, x in enumerate(values)]
        sizes = [tirx.Select(ok, x, _real(0)).astype("int64") for ok, x in zip(fits, values)]
        return _pick([*sizes, 1 - tirx.all(*fits).astype("int64")], index[0])

    is_from_data = any(map(computed.is_from_data, old)) or any(
        map(node.around.is_from_data, filter(None, node.proto.input[1:]))
    )
    found = node.compute([len(old) + 1], size, scales, old)
    *new, fault = computed.read_counts(node.builder, found, is_from_data)
    node.require(fault, "a scale is not positive, or is enormous")
    return new


def _resampled(node: Node, data: Expr, axis: int, tables: Sequence[Expr]) -> Expr:
    taps, size = dims_of(tables[0])

    def element(index: Sequence[Expr], x: Expr, positions: Expr, weights: Expr = None) -> Expr:
        def term(tap: Expr) -> Expr:
            source = positions[tap, index[axis]].astype("int64")
            value = x[(*index[:axis], source, *index[axis + 1 :])]
            value = value if weights is None else value * weights[tap, index[axis]].astype(x.dtype)
            return tirx.if_then_else(x.shape[axis] > 0, value, tirx.const(0, x.dtype))

        if is_static(taps) and taps <= _UNROLLED_TAPS:
            return functools.reduce(lambda a, b: a + b, map(term, range(taps)))
        every = te.reduce_axis((0, positions.shape[0]))
        return te.sum(term(every), every)

    dims = dims_of(data)
    return node.compute([*dims[:axis], size, *dims[axis + 1 :]], element, data, *tables)
