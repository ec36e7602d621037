"""What a model says of itself: its inputs, its outputs and its metadata."""

import contextlib
import copy
from collections.abc import Collection
from typing import Any

import onnx
from onnx import helper

from tvm_ext.frontend.graphs import cutting
from tvm_ext.ir.signature import Shapes, Signature, dtype_called

Shape = list[int | str | None]

_OPTIONAL_INPUTS_SINCE = 4  # the IR version; before it, every initializer had to be an input
_NO_VERSION = 2**63 - 1
_UNINFERABLE = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError)


def inferred_outputs(light: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """The outputs of an outline, with what inference adds to their declarations."""
    graph = light.graph
    infos = (*graph.input, *graph.output, *graph.value_info)
    named = {dim.dim_param for info in infos for dim in info.type.tensor_type.shape.dim}
    with contextlib.suppress(*_UNINFERABLE):
        graph = onnx.shape_inference.infer_shapes(light).graph
    for dim in (dim for info in graph.output for dim in info.type.tensor_type.shape.dim):
        if dim.dim_param and dim.dim_param not in named:  # inference made the name up
            dim.Clear()
    return list(graph.output)


def facts(model: onnx.ModelProto) -> dict[str, Any]:
    """What a session says of the model, as JSON holds it."""
    graph, constants = model.graph, {tensor.name for tensor in model.graph.initializer}
    is_recent = model.ir_version >= _OPTIONAL_INPUTS_SINCE
    ports = {
        "inputs": [info for info in graph.input if info.name not in constants],
        "outputs": inferred_outputs(cutting.outline(model)),
        "overridable": [info for info in graph.input if info.name in constants and is_recent],
    }
    texts = [model.producer_name, graph.name, model.domain, model.doc_string, graph.doc_string]
    version = model.model_version if model.HasField("model_version") else _NO_VERSION
    switches = {node.input[0] for node in graph.node if node.op_type == "If" and node.input}
    return {
        **{
            part: [[x.name, _type_name(x.type), shape_of(x.type) or []] for x in infos]
            for part, infos in ports.items()
        },
        "metadata": [*texts, version, {entry.key: entry.value for entry in model.metadata_props}],
        # Two models in one, between which the caller chooses.
        "is_merged": any(info.name in switches for info in graph.input),
    }


def _type_name(ty: onnx.TypeProto) -> str:
    if ty.HasField("sequence_type"):
        return f"seq({_type_name(ty.sequence_type.elem_type)})"
    if ty.HasField("optional_type"):
        return f"optional({_type_name(ty.optional_type.elem_type)})"
    return f"tensor({onnx.TensorProto.DataType.Name(ty.tensor_type.elem_type).lower()})"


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


def without_defaults(model: onnx.ModelProto, names: Collection[str]) -> onnx.ModelProto:
    """A copy in which these inputs have no initializers."""
    changed = copy.deepcopy(model)
    for n in reversed(range(len(changed.graph.initializer))):
        if changed.graph.initializer[n].name in names:
            del changed.graph.initializer[n]
    return changed


def may_fit(light: onnx.ModelProto, shapes: Shapes) -> bool:
    """False if inference shows that an outline cannot run on inputs of these shapes."""
    pinned = onnx.ModelProto()
    pinned.CopyFrom(light)
    del pinned.graph.value_info[:], pinned.graph.output[:], pinned.graph.node[:]
    # A branch that is not taken need not fit, so nothing is known of what follows from one.
    unknown: set[str] = set()
    for node in light.graph.node:
        if any(x.HasField("g") for x in node.attribute) or unknown.intersection(node.input):
            unknown.update(filter(None, node.output))
        else:
            pinned.graph.node.append(node)
    for info in pinned.graph.input:
        if info.name in shapes:
            code = info.type.tensor_type.elem_type
            info.type.CopyFrom(helper.make_tensor_type_proto(code, shapes[info.name]))
    try:
        onnx.shape_inference.infer_shapes(pinned, strict_mode=True, data_prop=True)
    except _UNINFERABLE:
        return False
    return True


def shape_of(ty: onnx.TypeProto) -> Shape | None:
    """None stands for an unknown rank, and for a size with neither a value nor a name."""
    if not ty.tensor_type.HasField("shape"):
        return None
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in ty.tensor_type.shape.dim
    ]
