"""Operators that are converted from the function bodies that define them in ONNX."""

from collections.abc import Mapping
from typing import Any

import onnx
from onnx import helper

from tvm_ext.errors import Error, cause
from tvm_ext.frontend.onnx.node import Node
from tvm_ext.frontend.onnx.registry import operator
from tvm_ext.ir.signature import dtype_called
from tvm_ext.ir.tensors import dims_of, dtype_of

_DEFINED_BY_BODY = (
    *("CausalConvWithState", "GeGLU", "GroupedMatMul", "LinearAttention"),
    *("LogCumSumExp", "Pack", "RotaryEmbedding", "SwiGLU", "Unpack"),
)


@operator(*_DEFINED_BY_BODY, folds=False)
@operator("FlexAttention", domain="ai.onnx.preview", folds=False)
def from_body(node: Node) -> list[Any]:
    schema, body = _definition(node)
    values = {
        name: x.default_value for name, x in schema.attributes.items() if x.default_value.type
    }
    values |= {attribute.name: attribute for attribute in node.proto.attribute}
    outputs = [*node.proto.output, *[""] * len(body.output)]
    names = dict(zip(body.input, [*node.proto.input, *[""] * len(body.input)]))
    names |= {formal: actual for formal, actual in zip(body.output, outputs) if actual}
    wanted = [helper.make_empty_tensor_value_info(x) for x in body.output if x in names]
    graph = helper.make_graph(body.node, node.name, [], wanted)
    _Instance(node.name, names, values).apply(graph)
    given = {name: value for name, value in zip(node.proto.input, node.inputs) if name}
    graphs = [x.g for x in node.proto.attribute if x.HasField("g")]
    opset = next((entry.version for entry in body.opset_import if not entry.domain), node.opset)
    results = iter(node.around.evaluate(graph, given | node.around.captured(graphs), opset=opset))
    return [next(results) if name else None for name in node.proto.output]


def _definition(node: Node) -> tuple[onnx.defs.OpSchema, onnx.FunctionProto]:
    try:
        schema = onnx.defs.get_schema(node.op_type, node.opset, node.proto.domain)
        if schema.has_function:  # type: ignore[attr-defined]
            return schema, schema.function_body
        types = [_type(node, n).SerializeToString() for n in range(len(node.inputs))]
        build = schema.get_context_dependent_function  # type: ignore[attr-defined]
        text = build(node.proto.SerializeToString(), types)
    except (onnx.defs.SchemaError, RuntimeError, ValueError) as error:
        raise Error(f"the installed ONNX cannot define it: {cause(error)}") from None
    body = onnx.FunctionProto.FromString(text)
    if not body.node:
        raise Error("ONNX defines no result for these attributes and inputs")
    return schema, body


def _type(node: Node, position: int) -> onnx.TypeProto:
    if (tensor := node.optional(position)) is None:
        return onnx.TypeProto()
    code = helper.np_dtype_to_tensor_dtype(dtype_called(dtype_of(tensor)))
    shape = [size if isinstance(size, int) else None for size in dims_of(tensor)]
    return helper.make_tensor_type_proto(code, shape)


class _Instance:
    """Gives a body one node's inputs, outputs, attributes and name."""

    def __init__(
        self, name: str, names: Mapping[str, str], values: Mapping[str, onnx.AttributeProto]
    ) -> None:
        self._name, self._names, self._values = name, names, values

    def apply(self, graph: onnx.GraphProto) -> None:
        for info in (*graph.input, *graph.output, *graph.initializer):
            info.name = self._renamed(info.name)
        for node in graph.node:
            node.name = self._name
            node.input[:] = map(self._renamed, node.input)
            node.output[:] = map(self._renamed, node.output)
            for attribute in list(node.attribute):
                name, reference = attribute.name, attribute.ref_attr_name
                if reference in self._values:
                    attribute.CopyFrom(self._values[reference])
                    attribute.name = name
                elif reference:
                    node.attribute.remove(attribute)
                elif attribute.HasField("g"):
                    self.apply(attribute.g)

    def _renamed(self, name: str) -> str:
        return name and self._names.get(name, f"{self._name}/{name}")
