"""Models that hold a part of another: some of its nodes, or all but its weights."""

import math
from collections.abc import Iterable, Sequence

import onnx
from onnx import helper

from tvm_ext.frontend.graphs import walking

_SHAPING_ELEMENTS = 256  # a larger constant is a weight, and decides no size
_METADATA = ("producer_name", "domain", "model_version", "doc_string")


def part(
    model: onnx.ModelProto,
    nodes: Sequence[onnx.NodeProto],
    outputs: Sequence[str],
    inputs: Sequence[onnx.ValueInfoProto] | None = None,
    initializers: Iterable[onnx.TensorProto] | None = None,
) -> onnx.ModelProto:
    """A model like `model`, of the nodes and the initializers that the outputs need.

    By default it has the inputs and the initializers of `model`.
    """
    cut, nodes = declared(model), walking.needed(nodes, outputs)
    used = walking.reads(*nodes).union(outputs)
    cut.graph.node.extend(nodes)
    if inputs is not None:
        cut.graph.ClearField("input")
        cut.graph.input.extend(inputs)
    cut.graph.ClearField("output")
    cut.graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
    tensors = model.graph.initializer if initializers is None else initializers
    cut.graph.initializer.extend(x for x in tensors if x.name in used)
    return cut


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
