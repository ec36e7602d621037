"""The operators that ONNX Runtime's quantiser writes, in the domain com.microsoft."""

import math
from dataclasses import replace

from tvm.relax import op

from tvm_ext.errors import Error
from tvm_ext.frontend.onnx import broadcasting, quantising
from tvm_ext.frontend.onnx.convert_as import convert_as
from tvm_ext.frontend.onnx.node import Node, common_dtype
from tvm_ext.frontend.onnx.registry import MICROSOFT, operator
from tvm_ext.ir.tensors import Expr, constant, describe, dims_of, dtype_of, reshape

_FLAT_SOFTMAX_BEFORE = 13  # until that operator set, Softmax joined the axes from `axis` on


@operator("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_to_float(node: Node) -> Expr:
    a, b = quantising.read_left(node, 0, 2, 4), quantising.read_right(node, 1, 3, 5)
    return quantising.with_bias(node, quantising.real_matmul(node, a, b), 6, dtype_of(a.scale))


@operator("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_matmul(node: Node) -> Expr:
    a, b = quantising.dynamic(node, node.required(0, "data")), quantising.read_right(node, 1, 2, 3)
    return quantising.with_bias(node, quantising.real_matmul(node, a, b), 4, "float32")


@operator("QGemm", domain=MICROSOFT)
def gemm(node: Node) -> Expr:
    def matrix(position: int, flag: str, role: str) -> Expr:
        levels = quantising.read_bytes(node, position, role)
        if levels.ty.ndim != 2:
            raise Error(f"the {role} must have 2 axes, not the shape {describe(dims_of(levels))}")
        return quantising.transposed(node, levels, [1, 0] if node.integer(flag, 0) else [0, 1])

    a = quantising.read(node, matrix(0, "transA", "left operand"), 1, 2, "left operand")
    weights = matrix(3, "transB", "right operand")
    fit = quantising.along_axis(node, dims_of(weights), 1)
    b = quantising.read(node, weights, 4, 5, "right operand", fit)
    sums = node.cast(quantising.matmul(node, a, b), "int32")
    if (bias := node.optional(6)) is not None:
        common_dtype([bias], ("int32",))
        sums = op.add(sums, broadcasting.to_shape(node, bias, dims_of(sums), "bias"))
    alpha = constant(node.real("alpha", 1), dtype_of(a.scale))
    unit = quantising.unit_of(
        node, replace(a, scale=quantising.apply(node, "multiply", alpha, a.scale)), b
    )
    if node.optional(7) is None:
        return op.multiply(node.cast(sums, "float32"), node.cast(unit, "float32"))
    return quantising.to_result(node, sums, 7, dtype_of(a.levels), unit)


def _plain_name(node: Node) -> str:
    return node.op_type.removeprefix("QLinear")


@operator("QLinearAdd", "QLinearMul", domain=MICROSOFT)
def binary(node: Node) -> Expr:
    a, b = (quantising.read_triple(node, *x) for x in ((0, "left operand"), (3, "right operand")))
    value = convert_as(node, _plain_name(node), [a.real(node), b.real(node)])
    return quantising.to_result(node, value, 6, dtype_of(a.levels))


@operator("QLinearLeakyRelu", "QLinearSigmoid", domain=MICROSOFT)
@operator("QLinearAveragePool", "QLinearGlobalAveragePool", domain=MICROSOFT)
def unary(node: Node) -> Expr:
    data = quantising.read_triple(node, 0, "data")
    order = list(range(data.levels.ty.ndim))
    if node.integer("channels_last", 0) and order[1:]:
        order.insert(1, order.pop())
    attributes = {name: x for name, x in node.attributes.items() if name != "channels_last"}
    real = quantising.transposed(node, data.real(node), order)
    value = convert_as(node, _plain_name(node), [real], attributes)
    value = quantising.transposed(node, value, [order.index(axis) for axis in sorted(order)])
    return quantising.to_result(node, value, 3, dtype_of(data.levels))


@operator("QLinearSoftmax", domain=MICROSOFT)
def softmax(node: Node) -> Expr:
    data = quantising.read_triple(node, 0, "data")
    real, dims = data.real(node), dims_of(data.levels)
    axis = node.axis(-1, len(dims))
    if node.integer("opset", _FLAT_SOFTMAX_BEFORE) < _FLAT_SOFTMAX_BEFORE:
        real = reshape(real, [*dims[:axis], math.prod(dims[axis:])])
    shares = reshape(node.emit(op.nn.softmax(real, axis)), dims)
    return quantising.to_result(node, shares, 3, dtype_of(data.levels))


@operator("QLinearConcat", domain=MICROSOFT)
def concat(node: Node) -> Expr:
    firsts = range(2, max(len(node.inputs), 3), 3)
    parts = [quantising.read_triple(node, first, f"part {n}") for n, first in enumerate(firsts)]
    value = convert_as(node, "Concat", [part.real(node) for part in parts], node.attributes)
    return quantising.to_result(node, value, 0, dtype_of(parts[0].levels))


@operator("QLinearWhere", domain=MICROSOFT)
def where(node: Node) -> Expr:
    x, y = quantising.read_triple(node, 1, "X"), quantising.read_triple(node, 4, "Y")
    value = convert_as(node, "Where", [node.required(0, "condition"), x.real(node), y.real(node)])
    return quantising.to_result(node, value, 7, dtype_of(x.levels))
