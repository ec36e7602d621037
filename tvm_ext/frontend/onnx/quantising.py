"""Quantised tensors, and exact sums of their products. Small constants stay constants."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from tvm.relax import op

from tvm_ext.errors import Error
from tvm_ext.frontend.onnx import broadcasting
from tvm_ext.frontend.onnx.convert_as import convert_as
from tvm_ext.frontend.onnx.node import Node, common_dtype
from tvm_ext.ir import primitives
from tvm_ext.ir.signature import FLOATS
from tvm_ext.ir.tensors import (
    Dim,
    Expr,
    along,
    constant,
    describe,
    dims_of,
    dtype_of,
    is_number,
    is_static,
    value_of,
)

BYTES = ("int8", "uint8")
_BYTE_SPAN = 255
_PARTS = 64  # of a tensor, whose ranges are found side by side
_EXACT_IN_FLOAT32 = 1 << 24  # it holds every integer up to this

# Checks a scale or a zero point of several values, which it gets with its role, and shapes it to
# broadcast against the tensor.
Fit = Callable[[Expr, str], Expr]


@dataclass(frozen=True)
class Quantised:
    """Stands for `(levels - zero) * scale`. The operators that give integers have no scale."""

    levels: Expr
    scale: Expr | None
    zero: Expr | None

    def centred(self, node: Node, dtype: str = "float32") -> Expr:
        """Weights are not cast here, so that the passes can give them to an integer kernel."""
        are_weights = dtype_of(self.levels) in BYTES and self.levels.ty.ndim > 1
        cast = op.astype(self.levels, dtype) if are_weights else node.cast(self.levels, dtype)
        levels = node.emit(cast)
        if self.zero is None or _is_zero(self.zero):
            return levels
        return apply(node, "subtract", levels, node.cast(self.zero, dtype))

    def real(self, node: Node) -> Expr:
        """In float32."""
        return apply(node, "multiply", self.centred(node), node.cast(self.scale, "float32"))


def _is_zero(tensor: Expr) -> bool:
    return (value := value_of(tensor)) is not None and not value.any()


def apply(node: Node, name: str, *operands: Expr) -> Expr:
    """An operation that NumPy and Relax both call `name`. TVM compiles what it folds itself."""
    values = [value_of(operand) for operand in operands]
    if any(value is None for value in values):
        return node.emit(getattr(op, name)(*operands))
    with np.errstate(all="ignore"):
        return constant(getattr(np, name)(*values))


def transposed(node: Node, tensor: Expr, order: Sequence[int]) -> Expr:
    if list(order) == sorted(order):
        return tensor
    if (value := value_of(tensor)) is not None:
        return constant(np.ascontiguousarray(value.transpose(order)))
    return node.emit(op.permute_dims(tensor, list(order)))


# Reading the inputs


def parameter(
    node: Node, position: int, role: str, dtypes: Sequence[str], fit: Fit | None = None
) -> Expr | None:
    """A scale or a zero point. Without `fit` it must be one value."""
    tensor = node.optional(position)
    if tensor is None:
        return None
    if dtype_of(tensor) not in dtypes:
        raise Error(f"the {role} must be {' or '.join(dtypes)}, not {dtype_of(tensor)}")
    return node.scalar(position, role) if is_single(tensor) or fit is None else fit(tensor, role)


def is_single(tensor: Expr) -> bool:
    return all(is_number(size, 1) for size in dims_of(tensor))


def read_scale(node: Node, position: int, role: str, fit: Fit | None = None) -> Expr:
    node.required(position, f"scale of the {role}")
    return parameter(node, position, f"scale of the {role}", FLOATS, fit)


def read(
    node: Node, levels: Expr, scale: int | None, zero: int, role: str, fit: Fit | None = None
) -> Quantised:
    """`levels` with the scale and the zero point that the inputs at those positions hold."""
    return Quantised(
        levels,
        None if scale is None else read_scale(node, scale, role, fit),
        parameter(node, zero, f"zero point of the {role}", [dtype_of(levels)], fit),
    )


def read_bytes(node: Node, position: int, role: str) -> Expr:
    levels = node.required(position, role)
    if dtype_of(levels) not in BYTES:
        raise Error(f"the {role} must be int8 or uint8, not {dtype_of(levels)}")
    return levels


def read_triple(node: Node, first: int, role: str) -> Quantised:
    """Bytes, followed by one scale and one zero point."""
    return read(node, read_bytes(node, first, role), first + 1, first + 2, role)


def read_left(node: Node, position: int, scale: int | None, zero: int) -> Quantised:
    """Of a matrix product. Each row may have its own scale and zero point."""
    levels = read_bytes(node, position, "left operand")
    return read(node, levels, scale, zero, "left operand", _across_sum(node, dims_of(levels), -1))


def read_right(node: Node, position: int, scale: int | None, zero: int) -> Quantised:
    """Of a matrix product. Each column may have its own scale and zero point."""
    levels = read_bytes(node, position, "right operand")
    return read(node, levels, scale, zero, "right operand", _across_sum(node, dims_of(levels), -2))


def along_axis(node: Node, dims: Sequence[Dim], axis: int) -> Fit:
    def fit(tensor: Expr, role: str) -> Expr:
        (index,) = node.axes([axis], len(dims))
        return node.emit(along(node.conform(tensor, [dims[index]], role), index, len(dims)))

    return fit


def _across_sum(node: Node, dims: Sequence[Dim], summed: int) -> Fit:
    """For an operand of a matrix product, which sums along its axis -1 or -2."""

    def fit(tensor: Expr, role: str) -> Expr:
        if len(dims) < 2:
            raise Error(f"the {role} must be one value, not of shape {describe(dims_of(tensor))}")
        if tensor.ty.ndim == 1:
            return along_axis(node, dims, -3 - summed)(tensor, role)
        wanted = [1 if axis == summed else size for axis, size in enumerate(dims, -len(dims))]
        return broadcasting.to_shape(node, tensor, wanted, role)

    return fit


# Rounding


def rounded(node: Node, steps: Expr, zero: Expr | None, dtype: str) -> Expr:
    """`steps`, which is real values over their scale, as levels."""
    limits, wide = np.iinfo(dtype), "float64" if dtype_of(steps) == "float64" else "float32"
    levels = apply(node, "round", node.cast(steps, wide))
    if zero is not None and not _is_zero(zero):
        levels = apply(node, "add", levels, node.cast(zero, wide))
    levels = apply(node, "maximum", levels, constant(limits.min, wide))
    return node.cast(apply(node, "minimum", levels, constant(limits.max, wide)), dtype)


def to_result(node: Node, value: Expr, first: int, dtype: str, unit: Expr | None = None) -> Expr:
    """Quantises with the result's scale and zero point, the inputs from `first` on.

    `value` counts in `unit` if that is given. `dtype` holds unless a zero point has another.
    """
    scale = read_scale(node, first, "result")
    zero = parameter(node, first + 1, "zero point of the result", BYTES)
    value = node.cast(value, "float32")
    if unit is None:
        steps = op.divide(value, node.cast(scale, "float32"))
    else:
        ratio = apply(node, "divide", unit, node.cast(scale, dtype_of(unit)))
        steps = op.multiply(value, node.cast(ratio, "float32"))
    return rounded(node, node.emit(steps), zero, dtype if zero is None else dtype_of(zero))


def dynamic(node: Node, data: Expr) -> Quantised:
    """Unsigned bytes that span the data's range, and zero."""
    if dtype_of(data) != "float32":
        raise Error(f"the data must be float32, not {dtype_of(data)}")
    parts = primitives.call(node.builder, "extremes", [data], [_PARTS, 2], "float32")
    scale, zero = (
        primitives.call(node.builder, "spread", [parts], [], dtype)
        for dtype in ("float32", "uint8")
    )
    return Quantised(rounded(node, node.emit(op.divide(data, scale)), zero, "uint8"), scale, zero)


# Products


def unit_of(node: Node, a: Quantised, b: Quantised) -> Expr:
    """What a 1 in the product of two tensors' levels stands for."""
    return apply(node, "multiply", a.scale, node.cast(b.scale, dtype_of(a.scale)))


def matmul(node: Node, a: Quantised, b: Quantised) -> Expr:
    """Exact sums, in float32 if that holds them and otherwise in int32."""
    if min(a.levels.ty.ndim, b.levels.ty.ndim) < 1:
        raise Error("a matrix product needs operands with at least one axis")
    has_vector = min(a.levels.ty.ndim, b.levels.ty.ndim) == 1
    if has_vector and any(x.scale is not None and x.scale.ty.ndim for x in (a, b)):
        raise Error("each scale must be one value where an operand is a vector")
    dtype = "float32" if _fits_float32(b, [max(b.levels.ty.ndim - 2, 0)]) else "int32"
    return convert_as(node, "MatMul", [x.centred(node, dtype) for x in (a, b)])


def real_matmul(node: Node, a: Quantised, b: Quantised) -> Expr:
    """What the product stands for, in float32."""
    sums, unit = matmul(node, a, b), unit_of(node, a, b)
    return node.emit(op.multiply(node.cast(sums, "float32"), node.cast(unit, "float32")))


def convolution(node: Node, data: Quantised, weights: Quantised) -> Expr:
    """Exact sums, in int32. The cast keeps away the kernels that round, such as Winograd's."""
    dtype = "float32" if _fits_float32(weights, range(1, weights.levels.ty.ndim)) else "float64"
    operands = [x.centred(node, dtype) for x in (data, weights)]
    sums = convert_as(node, "Conv", operands, node.attributes)
    # Through int64, so that a sum that overflows wraps around.
    return node.cast(sums if dtype == "float32" else node.cast(sums, "int64"), "int32")


def _fits_float32(weights: Quantised, summed: Sequence[int]) -> bool:
    """Whether every partial sum of their products with centred bytes does.

    Those bytes lie in a range that holds zero. So no sum exceeds that range's width times the
    total of the positive weights, or of the negative ones.
    """
    levels, zero = value_of(weights.levels), 0 if weights.zero is None else value_of(weights.zero)
    if levels is not None and zero is not None:
        centred = levels.astype(np.int16) - zero
        sides = (np.maximum(x, 0).sum(tuple(summed), np.int64) for x in (centred, -centred))
        return all(_BYTE_SPAN * np.max(side, initial=0) <= _EXACT_IN_FLOAT32 for side in sides)
    sizes = [dims_of(weights.levels)[axis] for axis in summed]
    return is_static(*sizes) and math.prod(sizes) * _BYTE_SPAN**2 <= _EXACT_IN_FLOAT32


def with_bias(node: Node, product: Expr, position: int, dtype: str) -> Expr:
    if (bias := node.optional(position)) is not None:
        common_dtype([bias], FLOATS)
        bias = node.conform(bias, dims_of(product)[-1:], "bias")
        product = op.add(product, node.cast(bias, dtype_of(product)))
    return node.cast(product, dtype)
