"""Activations that TVM's importer writes in a form that cannot be fused."""

from tvm import relax

from tvm_ext.frontend.node import Node
from tvm_ext.tensors import Expr, constant, dtype_of


def clip(node: Node) -> Expr:
    result = node.required(0, "data")
    dtype = dtype_of(result)
    for position, name, limit in ((1, "min", relax.op.maximum), (2, "max", relax.op.minimum)):
        bound = node.optional(position)
        if name in node.attributes:
            bound = constant(node.attributes[name], dtype)
        if bound is not None:
            result = limit(result, bound)
    return result
