"""ONNX's operators that make, read and multiply quantised tensors."""

from collections.abc import Sequence
from dataclasses import replace

from tvm.relax import op

from tvm_ext.errors import Error
from tvm_ext.frontend.onnx import quantising
from tvm_ext.frontend.onnx.node import Node, common_dtype, dtype_with_code
from tvm_ext.frontend.onnx.operators import blocked
from tvm_ext.frontend.onnx.quantising import BYTES, Fit, Quantised
from tvm_ext.frontend.onnx.registry import MICROSOFT, operator
from tvm_ext.ir.signature import FLOATS
from tvm_ext.ir.tensors import Expr, along, constant, describe, dims_of, dtype_of, reshape, value_of

_LEVELS = (*BYTES, "int16", "uint16")
_TYPES = "Only weights may have 4 bits. Fewer, and floats of 8 bits or fewer, are refused."
_EXACT = "The sums are exact. On a CPU, constant weights get integer kernels."


@operator("QuantizeLinear", folds=False, limits=_TYPES)
@operator("QuantizeLinear", domain=MICROSOFT, limits=_TYPES)
def quantise(node: Node) -> Expr:
    data = node.required(0, "data")
    common_dtype([data], (*FLOATS, "int32"))
    given = node.optional(2)
    dtype = _named_type(node, "output_dtype") or ("uint8" if given is None else dtype_of(given))
    if dtype not in _LEVELS:
        raise Error(f"it cannot quantise to {dtype}, only to {', '.join(_LEVELS)}")
    fit = _granularity(node, data)
    scale = quantising.read_scale(node, 1, "result", fit)
    zero = quantising.parameter(node, 2, "zero point of the result", [dtype], fit)
    precision = _named_type(node, "precision") or dtype_of(scale)
    if precision not in FLOATS:
        raise Error(f"precision must be a floating-point type, not {precision}")
    steps = quantising.apply(
        node, "divide", node.cast(data, precision), node.cast(scale, precision)
    )
    return quantising.rounded(node, steps, zero, dtype)


@operator("DequantizeLinear", folds=False, limits=_TYPES)
@operator("DequantizeLinear", domain=MICROSOFT, limits=_TYPES)
def dequantise(node: Node) -> Expr:
    levels = node.required(0, "data")
    common_dtype([levels], (*_LEVELS, "int32"))
    wanted = _named_type(node, "output_dtype")
    if (matrix := blocked.dequantised_matrix(node)) is not None:
        return node.cast(matrix, wanted or dtype_of(matrix))
    data = quantising.read(node, levels, 1, 2, "data", _granularity(node, levels))
    return node.cast(data.real(node), wanted or dtype_of(data.scale))


def _named_type(node: Node, attribute: str) -> str | None:
    code = node.integer(attribute, 0)
    return dtype_with_code(code) if code else None


def _granularity(node: Node, data: Expr) -> Fit:
    """A scale for each position along the axis, or for each block of positions."""
    dims, block = dims_of(data), node.integer("block_size", 0)
    scale, zero = node.required(1, "scale"), node.optional(2)
    if block < 0:
        raise Error(f"block_size must not be negative, and is {block}")
    if zero is not None and quantising.is_single(scale) != quantising.is_single(zero):
        shapes = " and ".join(describe(dims_of(x)) for x in (scale, zero))
        raise Error(f"the scale and the zero point must have one shape, not {shapes}")
    if not block:
        return quantising.along_axis(node, dims, node.integer("axis", 1))

    def fit(tensor: Expr, role: str) -> Expr:
        axis = node.axis(1, len(dims))
        blocks = [(size + block - 1) // block if n == axis else size for n, size in enumerate(dims)]

        def element(index: Sequence[Expr], x: Expr) -> Expr:
            return x[tuple(at // block if n == axis else at for n, at in enumerate(index))]

        tensor = node.conform(tensor, blocks, role)
        if (value := value_of(tensor)) is not None and isinstance(dims[axis], int):
            return constant(value.take([at // block for at in range(dims[axis])], axis))
        return node.compute(dims, element, tensor)

    return fit


@operator("DynamicQuantizeLinear", folds=False)
def quantise_dynamically(node: Node) -> list[Expr]:
    result = quantising.dynamic(node, node.required(0, "data"))
    return [result.levels, result.scale, result.zero]


@operator("MatMulInteger", folds=False, limits=_EXACT)
def integer_matmul(node: Node) -> Expr:
    a, b = quantising.read_left(node, 0, None, 2), quantising.read_right(node, 1, None, 3)
    return node.cast(quantising.matmul(node, a, b), "int32")


@operator("QLinearMatMul", folds=False, limits=_EXACT)
def quantised_matmul(node: Node) -> Expr:
    a, b = quantising.read_left(node, 0, 1, 2), quantising.read_right(node, 3, 4, 5)
    sums = quantising.matmul(node, a, b)
    return quantising.to_result(node, sums, 6, dtype_of(a.levels), quantising.unit_of(node, a, b))


@operator("ConvInteger", folds=False, limits=_EXACT)
def integer_convolution(node: Node) -> Expr:
    data = quantising.read(node, quantising.read_bytes(node, 0, "data"), None, 2, "data")
    return quantising.convolution(node, data, _filters(node, 1, None, 3))


@operator("QLinearConv", folds=False, limits=_EXACT)
def quantised_convolution(node: Node) -> Expr:
    data, weights = quantising.read_triple(node, 0, "data"), _filters(node, 3, 4, 5)
    sums = quantising.convolution(node, data, weights)
    channels, rank = dims_of(sums)[1], sums.ty.ndim
    if (bias := node.optional(8)) is not None:
        if dtype_of(bias) != "int32":
            raise Error(f"the bias must be int32, not {dtype_of(bias)}")
        sums = node.emit(op.add(sums, along(node.conform(bias, [channels], "bias"), 1, rank)))
    if weights.scale is not None and weights.scale.ty.ndim:
        by_channel = reshape(weights.scale, [channels, *[1] * (rank - 2)])
        weights = replace(weights, scale=node.emit(by_channel))
    unit = quantising.unit_of(node, data, weights)
    return quantising.to_result(node, sums, 6, dtype_of(data.levels), unit)


def _filters(node: Node, position: int, scale: int | None, zero: int) -> Quantised:
    levels = quantising.read_bytes(node, position, "weights")
    fit = quantising.along_axis(node, dims_of(levels), 0)
    return quantising.read(node, levels, scale, zero, "weights", fit)
