"""Has ONNX's evaluator keep float32 between half-precision nodes, as ONNX Runtime does.

On its own it rounds after each node, and overflows where published files do not.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tvm_ext.frontend.graphs import walking
from tvm_ext.frontend.onnx import onnx_file
from tvm_ext.ir.signature import HALVES

_CODES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_TYPE_ATTRIBUTES = ("dtype", "output_datatype", "output_dtype", "to")


def widened(model: onnx.ModelProto) -> onnx.ModelProto:
    """A model with the same inputs and outputs, whose other half-precision tensors are float32."""
    reads_bits = any(node.op_type == "BitCast" for node in walking.all_nodes(model.graph))
    if reads_bits or onnx_file.element_types(model).isdisjoint(HALVES):
        return model
    wide = onnx.shape_inference.infer_shapes(model)
    graph, constants = wide.graph, {x.name for x in wide.graph.initializer}
    if not all(x.type.tensor_type.elem_type for x in (*graph.input, *graph.output)):
        return model
    inputs = [x.name for x in graph.input if _is_half(x) and x.name not in constants]
    outputs = {x.name: x.type.tensor_type.elem_type for x in graph.output if _is_half(x)}
    inner = {name: f"{name}:wide" for name in (*inputs, *outputs)}
    _widen(graph, inner)
    for tensor in graph.initializer:
        tensor.name = inner.get(tensor.name, tensor.name)
    nodes = [_cast(name, inner[name], TensorProto.FLOAT) for name in inputs]
    nodes += graph.node
    nodes += [_cast(inner[x], x, code) for x, code in outputs.items() if x not in inputs]
    graph.CopyFrom(helper.make_graph(nodes, "wide", graph.input, graph.output, graph.initializer))
    return wide


def _is_half(info: onnx.ValueInfoProto) -> bool:
    return info.type.tensor_type.elem_type in _CODES


def _cast(source: str, result: str, code: int) -> onnx.NodeProto:
    return helper.make_node("Cast", [source], [result], to=code)


def _widen(graph: onnx.GraphProto, names: dict[str, str]) -> None:
    readers, nodes = onnx_file.readers(graph), list[onnx.NodeProto]()
    constants = {x.name for x in graph.initializer}
    constants.update(x.output[0] for x in graph.node if x.op_type == "Constant")
    for tensor in graph.initializer:
        _widen_tensor(tensor)
    for node in graph.node:
        code = next((x.i for x in node.attribute if x.name == "to"), None)
        rounds = code == TensorProto.BFLOAT16 or (
            code == TensorProto.FLOAT16
            and (node.input[0] in constants or onnx_file.is_cast_kept(readers[node.output[0]]))
        )
        node.input[:] = [names.get(x, x) for x in node.input]
        node.output[:] = [names.get(x, x) for x in node.output]
        if code and rounds:
            nodes.append(_cast(node.input[0], f"{node.output[0]}:rounded", code))
            node.input[0] = nodes[-1].output[0]
        for attribute in node.attribute:
            if attribute.name in _TYPE_ATTRIBUTES and attribute.i in _CODES:
                attribute.i = TensorProto.FLOAT
            elif attribute.HasField("t"):
                _widen_tensor(attribute.t)
            elif attribute.HasField("g"):
                _widen(attribute.g, names)
                for info in (*attribute.g.input, *attribute.g.output):
                    info.name = names.get(info.name, info.name)
        nodes.append(node)
    ordered = onnx.GraphProto(node=nodes)
    graph.ClearField("node")
    graph.MergeFrom(ordered)


def _widen_tensor(tensor: onnx.TensorProto) -> None:
    if tensor.data_type in _CODES:
        values = numpy_helper.to_array(tensor).astype(np.float32)
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
