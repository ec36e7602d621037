"""What a model says of itself: its inputs, its outputs and its metadata."""

import contextlib
import math

import onnx
from onnx import helper

from tvm_ext.ir.signature import Shapes

Shape = list[int | str | None]

_SHAPING_ELEMENTS = 256  # a larger constant is a weight, and decides no size
_METADATA = ("producer_name", "domain", "model_version", "doc_string")
_UNINFERABLE = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError)


def outline(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model without its weights' values, which is enough for shape inference."""
    light, graph = declared(model), model.graph
    light.graph.node.extend(graph.node)
    light.graph.value_info.extend(graph.value_info)
    for tensor in graph.initializer:
        if math.prod(tensor.dims) <= _SHAPING_ELEMENTS:
            light.graph.initializer.append(tensor)
        else:
            info = helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            light.graph.input.append(info)
    return light


def declared(model: onnx.ModelProto) -> onnx.ModelProto:
    """A model with no nodes, and with the inputs, outputs and metadata of this one."""
    graph, constants = model.graph, {tensor.name for tensor in model.graph.initializer}
    inputs = [info for info in graph.input if info.name not in constants]
    bare = helper.make_graph([], graph.name, inputs, graph.output, doc_string=graph.doc_string)
    return onnx.ModelProto(
        graph=bare,
        ir_version=max(4, model.ir_version),
        opset_import=model.opset_import,
        metadata_props=model.metadata_props,
        **{name: getattr(model, name) for name in _METADATA if model.HasField(name)},
    )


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


def may_fit(light: onnx.ModelProto, shapes: Shapes) -> bool:
    """False if inference shows that an outline cannot run on inputs of these shapes."""
    pinned = onnx.ModelProto()
    pinned.CopyFrom(light)
    del pinned.graph.value_info[:], pinned.graph.output[:]
    for info in pinned.graph.input:
        for dim, size in zip(info.type.tensor_type.shape.dim, shapes.get(info.name, ())):
            dim.dim_value = size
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
