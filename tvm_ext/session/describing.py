"""A session's inputs, outputs and metadata, in the forms that ONNX Runtime gives them."""

from dataclasses import dataclass

import onnx
from onnx import helper

from tvm_ext.frontend.onnx import interface
from tvm_ext.ir.signature import Signature, dtype_called

_OPTIONAL_INPUTS_SINCE = 4  # the IR version; before it, every initializer had to be an input
_NO_VERSION = 2**63 - 1


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: interface.Shape

    @classmethod
    def of(cls, info: onnx.ValueInfoProto) -> "NodeArg":
        return cls(info.name, _type_name(info.type), interface.shape_of(info.type) or [])


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class Description:
    """It keeps none of the model's weights."""

    def __init__(self, model: onnx.ModelProto) -> None:
        graph, constants = model.graph, {tensor.name for tensor in model.graph.initializer}
        self.outline = interface.outline(model)
        self.inputs = list(interface.declared(model).graph.input)
        self.outputs = interface.inferred_outputs(self.outline)
        is_recent = model.ir_version >= _OPTIONAL_INPUTS_SINCE
        optional = [info for info in graph.input if info.name in constants and is_recent]
        # A message that is merely referred to would keep its whole model alive.
        self.overridable = list(onnx.GraphProto(input=optional).input)
        self.metadata = ModelMetadata(
            model.producer_name,
            graph.name,
            model.domain,
            model.doc_string,
            graph.doc_string,
            model.model_version if model.HasField("model_version") else _NO_VERSION,
            {entry.key: entry.value for entry in model.metadata_props},
        )


def stand_in(signature: Signature) -> onnx.ModelProto:
    """For a saved model that says nothing of itself: its outputs have only their names."""
    inputs = [
        helper.make_tensor_value_info(
            port.name, helper.np_dtype_to_tensor_dtype(dtype_called(port.dtype)), port.shape
        )
        for port in signature.inputs
    ]
    outputs = list(map(helper.make_empty_tensor_value_info, signature.outputs))
    return helper.make_model(helper.make_graph([], "", inputs, outputs))


def _type_name(ty: onnx.TypeProto) -> str:
    if ty.HasField("sequence_type"):
        return f"seq({_type_name(ty.sequence_type.elem_type)})"
    if ty.HasField("optional_type"):
        return f"optional({_type_name(ty.optional_type.elem_type)})"
    return f"tensor({onnx.TensorProto.DataType.Name(ty.tensor_type.elem_type).lower()})"
