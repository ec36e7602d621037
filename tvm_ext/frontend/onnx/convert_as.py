"""Lets a converter build on those of ONNX's standard operators."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx

from tvm_ext.frontend.onnx import broadcasting, registry
from tvm_ext.frontend.onnx.node import Node
from tvm_ext.ir.tensors import Expr

_OPSET = 22


def convert_as(
    node: Node,
    op_type: str,
    tensors: Sequence[Expr | None],
    attributes: Mapping[str, Any] | None = None,
) -> Expr:
    """The first output of an `op_type` of `tensors`. Errors still name `node`."""
    entry = registry.find("", op_type)
    assert entry, f"{op_type} has no converter"
    inputs = [None if tensor is None else node.emit(tensor) for tensor in tensors]
    other = replace(
        node,
        inputs=broadcasting.aligned(node, inputs) if entry.broadcasts else inputs,
        attributes=dict(attributes or {}),
        output_count=1,
        opset=_OPSET,
        proto=onnx.helper.make_node(op_type, [], node.proto.output[:1], node.name),
    )
    result = entry.convert(other)
    return node.emit(result[0] if isinstance(result, list) else result)
