"""Gives the reference the numbers that our random nodes draw.

They depend only on the seed, the name of the node's output and the element's position, so a
compiled model of the node alone draws the same ones as the whole model does.
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tvm_ext.errors import Error
from tvm_ext.frontend.graphs import walking
from tvm_ext.frontend.onnx import onnx_file
from tvm_ext.verify import parts
from tvm_ext.verify.parts import Reference
from tvm_ext.verify.reference import Inputs, Runner


def is_random(model: onnx.ModelProto) -> bool:
    return any(onnx_file.is_random(node) for node in walking.all_nodes(model.graph))


def drawn(model: onnx.ModelProto, feeds: Inputs, ours: Reference, reference: Reference) -> Inputs:
    """The output of each random node, by name."""
    outer = {name for node in model.graph.node for name in node.output}
    for node in walking.all_nodes(model.graph):
        if onnx_file.is_random(node) and node.output[0] not in outer:
            raise Error(
                f"nothing was checked: {onnx_file.node_name(node)!r} draws random numbers inside "
                "a branch or a loop, where the reference cannot be given the same ones"
            )
    noise: dict[str, np.ndarray] = {}
    for node in walking.needed(model.graph.node, parts.output_names(model)):
        if onnx_file.is_random(node):
            # One node's noise may decide the size of the next one's.
            fed = parts.intermediates(model, node.input, feeds, knowing(noise, reference))
            alone = parts.part(model, [node], node.output, fed)
            alone.graph.ClearField("initializer")  # a constant input is fed too
            (noise[node.output[0]],) = ours(alone)(fed)
    return noise


def knowing(noise: Inputs, reference: Reference) -> Reference:
    """A reference that takes `noise` in place of its own."""

    def fixed(node: onnx.NodeProto) -> onnx.NodeProto:
        if not onnx_file.is_random(node) or node.output[0] not in noise:
            return node
        value = numpy_helper.from_array(noise[node.output[0]])
        return helper.make_node("Constant", [], node.output, value=value)

    def prepare(model: onnx.ModelProto) -> Runner:
        nodes = [fixed(node) for node in model.graph.node]
        return reference(parts.part(model, nodes, parts.output_names(model)) if noise else model)

    return prepare
