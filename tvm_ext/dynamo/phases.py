"""Cuts an ATen graph into phases, which tvm-ext and PyTorch run in turn.

A node that we lack is in an odd phase, and one of ours in an even one. Views and numbers cost
PyTorch nothing and keep their strides there, so they go with what they are made from.
"""

import operator
from collections.abc import Mapping

from torch import fx

from tvm_ext.dynamo import translating


def of(graph: fx.Graph, lacking: Mapping[fx.Node, str]) -> dict[fx.Node, int]:
    """Each node is as early as it can be. Those with effects keep their order."""
    phases, last_effect = dict[fx.Node, int](), 0
    for node in graph.nodes:
        inputs = node.all_input_nodes
        if not (node in lacking or is_free(node, lacking)):
            inputs = [x for x in inputs if not translating.is_number(x)]
        phase = max(map(phases.__getitem__, inputs), default=0)
        if node in lacking:
            phase |= 1
            if node.is_impure():
                phase = last_effect = max(phase, last_effect)
        elif not is_free(node, lacking):
            phase += phase % 2
        phases[node] = phase
    return phases


def is_free(node: fx.Node, lacking: Mapping[fx.Node, str]) -> bool:
    """Whether PyTorch makes it from its inputs, if anything but our kernels needs it."""
    if node.op != "call_function" or node in lacking or translating.is_number(node):
        return True
    if node.target is operator.getitem:
        return is_free(node.args[0], lacking)
    return getattr(node.target, "is_view", False)
