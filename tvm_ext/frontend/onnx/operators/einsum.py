"""Einsum, as an explicit equation with no ellipsis and no broadcasting."""

from tvm import relax

from tvm_ext.errors import Error
from tvm_ext.frontend.onnx.node import Node, common_dtype
from tvm_ext.frontend.onnx.registry import operator
from tvm_ext.ir import equation
from tvm_ext.ir.signature import FLOATS, INTEGERS
from tvm_ext.ir.tensors import Expr, SizeNames, dims_of, reshape


@operator("Einsum", folds=False)
def einsum(node: Node) -> Expr:
    operands = node.tensors()
    common_dtype(operands, FLOATS + INTEGERS)
    names = SizeNames()
    parsed = equation.parse(
        node.text("equation", None), [names.shape(dims_of(x)) for x in operands]
    )
    terms = []
    for n, term in enumerate(parsed.terms):
        dims = names.dims(tuple(parsed.sizes[label] for label in term))
        operands[n] = node.conform(operands[n], dims, f"operand {n}")
        kept = [axis for axis, x in enumerate(term) if parsed.sizes[x] != 1 or x in parsed.result]
        if len(kept) < len(term):
            operands[n] = reshape(operands[n], [dims[axis] for axis in kept])
        terms.append("".join(term[axis] for axis in kept))
    text = f"{','.join(terms)}->{parsed.result}"
    if not text.isascii():
        raise Error("an equation may have at most 52 labels, the axes under '...' included")
    return relax.op.einsum(operands, text)
