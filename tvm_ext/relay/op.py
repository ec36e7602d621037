"""The builder calls outside `relay.nn`."""

import dataclasses
from collections.abc import Sequence

from tvm_ext.errors import Error
from tvm_ext.frontend.onnx.node import Node
from tvm_ext.frontend.onnx.operators import einsum as onnx_einsum
from tvm_ext.ir import tensors
from tvm_ext.relay import missing, nn
from tvm_ext.relay.expr import Call, Expr, Tuple, add

__all__ = ["add", "einsum", "nn"]
__getattr__ = missing.refusing("relay.op", __all__)


def einsum(data: Sequence[Expr] | Tuple, equation: str) -> Expr:
    def convert(node: Node) -> tensors.Expr:
        return onnx_einsum.einsum(dataclasses.replace(node, attributes={"equation": equation}))

    operands = data.fields if isinstance(data, Tuple) else data
    if not isinstance(operands, Sequence) or not operands:
        raise Error("einsum takes a list of tensors, and then the equation")
    return Call("einsum", operands, convert)
