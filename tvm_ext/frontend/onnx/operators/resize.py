"""Resize and Upsample, one axis at a time, from a table of taps.

TVM's converter derives the scale from the rounded output size, which moves every sample when the
product of size and scale is not whole, and it passes over `antialias`.
"""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from tvm import relax, te, tirx

from tvm_ext.errors import Error, NeedsStaticSizes
from tvm_ext.frontend.onnx import registry
from tvm_ext.frontend.onnx.node import Node, static
from tvm_ext.ir.computed import simplified
from tvm_ext.ir.tensors import Dim, Expr, as_expr, dims_of, dtype_of, has_shape, same_dim, value_of
from tvm_ext.problems import accumulator_dtype

_REACH = {"linear": 1, "bilinear": 1, "cubic": 2}
_ROUNDINGS = {
    "round_prefer_floor": lambda x: tirx.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: tirx.floor(x + 0.5),
    "floor": tirx.floor,
    "ceil": tirx.ceil,
}
# From an output position, the scale and the two sizes to an input position.
_COORDINATES = {
    "half_pixel": lambda at, scale, old, new: (at + 0.5) / scale - 0.5,
    "half_pixel_symmetric": lambda at, scale, old, new: (
        old / 2 * (1 - new / (scale * old)) + (at + 0.5) / scale - 0.5
    ),
    "pytorch_half_pixel": lambda at, scale, old, new: tirx.Select(
        new > 1, (at + 0.5) / scale - 0.5, _real(0)
    ),
    "align_corners": lambda at, scale, old, new: at * (old - 1) / tirx.max(new - 1, _real(1)),
    "asymmetric": lambda at, scale, old, new: at / scale,
    "tf_half_pixel_for_nn": lambda at, scale, old, new: (at + 0.5) / scale,
}


def _real(value: Expr) -> Expr:
    """Positions are float32, as in ONNX Runtime and PyTorch, so that ties round alike."""
    is_number = isinstance(value, int | float)
    return tirx.const(value, "float32") if is_number else value.astype("float32")


@dataclass(frozen=True)
class _Filter:
    mode: str
    coordinates: str
    rounding: str
    cubic_a: float
    exclude_outside: bool
    antialias: bool

    def weight(self, distance: Expr) -> Expr:
        if self.mode != "cubic":
            return tirx.max(1 - distance, _real(0))
        a, d = self.cubic_a, distance
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
        return tirx.Select(d <= 1, near, tirx.Select(d < 2, far, _real(0)))

    def tables(self, sizes: Sequence[Expr], given: float | None, stretch: float) -> list[te.Tensor]:
        """For each tap and output position: the input position and, if blended, its weight."""
        old, new = sizes
        scale = _real(new) / _real(old) if given is None else _real(given)

        def source(at: Expr) -> Expr:
            return _COORDINATES[self.coordinates](_real(at), scale, _real(old), _real(new))

        def inside(position: Expr) -> Expr:
            return tirx.max(tirx.min(position.astype("int64"), old - 1), as_expr(0)).astype("int32")

        if self.mode == "nearest":
            rounded = _ROUNDINGS[self.rounding]
            return [te.compute((1, new), lambda tap, at: inside(rounded(source(at))))]
        reach = math.ceil(_REACH[self.mode] * stretch)

        def position(tap: Expr, at: Expr) -> Expr:
            return tirx.floor(source(at)) + _real(tap + 1 - reach)

        def raw_weight(tap: Expr, at: Expr) -> Expr:
            here = position(tap, at)
            weight = self.weight(tirx.abs(here - source(at)) / stretch)
            counts = tirx.all(here >= 0, here < _real(old))
            return tirx.Select(counts, weight, _real(0)) if self.exclude_outside else weight

        shape = (as_expr(2 * reach), new)
        raw, every = te.compute(shape, raw_weight), te.reduce_axis((0, shape[0]))
        total = te.compute((new,), lambda at: te.sum(raw[every, at], every))
        positions = te.compute(shape, lambda tap, at: inside(position(tap, at)))
        return [positions, te.compute(shape, lambda tap, at: raw[tap, at] / total[at])]


@registry.operator("Resize", "Upsample")
def resize(node: Node) -> Expr:
    data, is_old = node.required(0, "data"), node.opset < 11
    coordinates = node.text(
        "coordinate_transformation_mode", "asymmetric" if is_old else "half_pixel"
    )
    wanted = _wanted(node, dims_of(data)) if has_shape(data) else None
    if wanted is None or coordinates not in _COORDINATES:
        raise Error("its scales must be constants, and it cannot crop")
    settings = _Filter(
        node.text("mode", "nearest", ("nearest", *_REACH)),
        coordinates,
        node.text("nearest_mode", "floor" if is_old else "round_prefer_floor", list(_ROUNDINGS)),
        node.attributes.get("cubic_coeff_a", -0.75),
        bool(node.integer("exclude_outside", 0)),
        bool(node.integer("antialias", 0)),
    )
    dtype = dtype_of(data)
    if settings.mode != "nearest":
        if "float" not in dtype:
            raise Error(f"{dtype} data can only be resized in the mode 'nearest'")
        data = _as(node, data, accumulator_dtype(dtype))
    # The innermost axis is a gather, so it goes first, while an enlarged tensor is still small.
    for axis, (size, scale) in sorted(wanted.items(), reverse=True):
        old = dims_of(data)[axis]
        if scale in (1, None) and same_dim(size, old):
            continue
        stretch = 1.0
        if settings.antialias and settings.mode != "nearest":
            ratio = scale or operator.truediv(*static([size, old], "size under antialias"))
            stretch = max(1, 1 / ratio)
        data = _resample(node, data, axis, size, (settings, scale, stretch))
    return _as(node, data, dtype)


def _as(node: Node, tensor: Expr, dtype: str) -> Expr:
    same = dtype_of(tensor) == dtype
    return tensor if same else node.builder.emit(relax.op.astype(tensor, dtype))


def _wanted(node: Node, dims: list[Dim]) -> dict[int, tuple[Dim, float | None]] | None:
    """For each axis: its new size, and its scale unless that is the ratio of the sizes."""
    axes = node.axes(node.attributes.get("axes") or range(len(dims)), len(dims))
    sizes, given = node.sizes(3), node.optional(1 if node.opset < 11 else 2)
    scales = node.attributes.get("scales") if given is None else value_of(given)
    values = sizes or ([] if scales is None else [float(scale) for scale in scales])
    if not values:
        return None
    numbers = [x for x in values if isinstance(x, int | float)]
    if len(values) != len(axes) or not all(0 < x < math.inf for x in numbers):
        raise Error(f"it needs {len(axes)} positive sizes or scales, not {values}")
    if not sizes:
        return {axis: (_scaled(dims[axis], x), x) for axis, x in zip(axes, values)}
    policy = node.text(
        "keep_aspect_ratio_policy", "stretch", ("stretch", "not_larger", "not_smaller")
    )
    if policy == "stretch":
        return {axis: (size, None) for axis, size in zip(axes, sizes)}
    ratios = [operator.truediv(*static([x, dims[n]], "sizes")) for n, x in zip(axes, sizes)]
    scale = (min if policy == "not_larger" else max)(ratios)
    return {axis: (int(scale * dims[axis] + 0.5), scale) for axis in axes}


def _scaled(size: Dim, scale: float) -> Dim:
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(scale))
    exact = Fraction(scale)
    if exact.denominator > 64:
        raise NeedsStaticSizes(f"the size that the scale {scale} gives depends on its rounding")
    return simplified(size * exact.numerator // exact.denominator)


def _resample(
    node: Node, data: Expr, axis: int, size: Dim, how: tuple[_Filter, float | None, float]
) -> Expr:
    settings, scale, stretch = how
    sizes = relax.ShapeExpr([as_expr(dims_of(data)[axis]), as_expr(size)])
    # Opaque, or fusion would compute a table's entry again for every element.
    options = {"primfunc_name_hint": "taps", "primfunc_attrs": {"op_pattern": 8}}
    tables = [
        node.builder.emit_te(lambda x, n=n: settings.tables(x, scale, stretch)[n], sizes, **options)
        for n in range(1 if settings.mode == "nearest" else 2)
    ]

    def compute(x: te.Tensor, positions: te.Tensor, weights: te.Tensor | None = None) -> te.Tensor:
        def element(*index: Expr) -> Expr:
            terms = []
            for tap in range(int(positions.shape[0])):
                source = positions[tap, index[axis]].astype("int64")
                value = x[(*index[:axis], source, *index[axis + 1 :])]
                if weights is not None:
                    value *= weights[tap, index[axis]].astype(x.dtype)
                terms.append(value)
            total = functools.reduce(operator.add, terms)
            return tirx.if_then_else(x.shape[axis] > 0, total, tirx.const(0, x.dtype))

        return te.compute([*x.shape[:axis], positions.shape[1], *x.shape[axis + 1 :]], element)

    return node.builder.emit_te(
        compute, data, *tables, **options | {"primfunc_name_hint": "resize"}
    )
