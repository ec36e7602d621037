"""Matrix products and determinants."""

import math

from tvm.relax import op

from tvm_ext.errors import Error
from tvm_ext.frontend.onnx import broadcasting
from tvm_ext.frontend.onnx.node import Node, common_dtype
from tvm_ext.frontend.onnx.registry import operator
from tvm_ext.ir import primitives
from tvm_ext.ir.ordering import viewed
from tvm_ext.ir.signature import FLOATS, INTEGERS
from tvm_ext.ir.tensors import Expr, constant, describe, dims_of, is_number, is_static, reshape
from tvm_ext.problems import accumulator_dtype


def product(node: Node, a: Expr, b: Expr) -> Expr:
    """NumPy's `matmul`, with its sizes checked."""
    common_dtype([a, b], FLOATS + INTEGERS)
    left, right = dims_of(a), dims_of(b)
    mismatch = Error(f"the shapes {describe(left)} and {describe(right)} cannot be multiplied")
    if not left or not right:
        raise mismatch
    batch = range(-min(len(left), len(right)), -2)
    for n in batch:
        is_open = broadcasting.is_count(left[n]) or broadcasting.is_count(right[n])
        if is_open and not is_number(left[n], 1) and not is_number(right[n], 1):
            left[n] = right[n] = broadcasting.joint_size(node, left[n], right[n])
    a, b = broadcasting.expanded(node, a, left), broadcasting.expanded(node, b, right)
    pairs = [(n, n) for n in batch if not is_number(left[n], 1) and not is_number(right[n], 1)]
    for m, n in [*pairs, (-1, -min(len(right), 2))]:
        if is_static(left[m], right[n]) and left[m] != right[n]:
            raise mismatch
        left[m] = right[n] = broadcasting.simplest([left[m], right[n]])
    return node.emit(op.matmul(node.conform(a, left, "input A"), node.conform(b, right, "input B")))


@operator("MatMul", folds=False)
def matmul(node: Node) -> Expr:
    return product(node, node.required(0, "factor A"), node.required(1, "factor B"))


@operator("Gemm", folds=False)
def gemm(node: Node) -> Expr:
    a, b, c = node.required(0, "factor A"), node.required(1, "factor B"), node.optional(2)
    dtype = common_dtype([a, b, c], FLOATS + INTEGERS)
    if b.ty.ndim != 2 or (a.ty.ndim != 2 and node.opset < 29):
        raise Error(f"its factors must be matrices, not of ranks {a.ty.ndim} and {b.ty.ndim}")
    if node.integer("transA", 0) and (rank := a.ty.ndim) > 1:
        a = node.emit(op.permute_dims(a, [*range(rank - 2), rank - 1, rank - 2]))
    if node.integer("transB", 0):
        b = node.emit(op.permute_dims(b, [1, 0]))
    alpha, beta = node.real("alpha", 1), node.real("beta", 1)
    is_whole = dtype in FLOATS or (alpha, beta) == (1, 1)
    wide = dtype if is_whole else "float64"

    def scaled(term: Expr, factor: float) -> Expr:
        term = node.cast(term, wide)
        return term if factor == 1 else node.emit(op.multiply(term, constant(factor, wide)))

    result = scaled(product(node, a, b), alpha)
    if c is not None and beta:
        result = op.add(
            result, scaled(broadcasting.to_shape(node, c, dims_of(result), "bias"), beta)
        )
    return node.cast(result, dtype)


@operator("Det", folds=False)
def determinant(node: Node) -> Expr:
    data = node.required(0, "data")
    dtype = common_dtype([data], FLOATS)
    if data.ty.ndim < 2:
        raise Error("its input needs at least 2 axes")
    *outer, _, side = dims_of(data)
    count, wide = math.prod(outer), accumulator_dtype(dtype)
    square = node.cast(node.conform(data, [*outer, side, side], "matrices"), wide)
    matrices = viewed(node.builder, square, [count, side, side])
    worked = primitives.call(
        node.builder, "determinant", [matrices], [count, 1 + side * side], wide
    )
    return reshape(
        node.cast(node.compute([count], lambda at, x: x[at[0], 0], worked), dtype), outer
    )
