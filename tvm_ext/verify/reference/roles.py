"""Guesses what an input means, from the nodes that read it and from its name."""

import enum
import re
from collections.abc import Iterator

import onnx

from tvm_ext.ir.signature import Port


class Role(enum.Enum):
    DATA = enum.auto()  # floats, or indices
    MASK = enum.auto()
    LENGTH = enum.auto()
    FACTOR = enum.auto()  # a positive number near one
    COUNT = enum.auto()
    SAMPLE_RATE = enum.auto()
    SHAPE = enum.auto()  # sizes or axes, which no guess is likely to fit


# Their outputs hold the values of their first input, or of any.
_CARRIERS = {"Cast", "Expand", "Flatten", "Gather", "Identity", "Pad", "Reshape", "Slice", "Split"}
_CARRIERS |= {"Squeeze", "Tile", "Transpose", "Unsqueeze"}
_MIXERS = {"Concat", "Where"}

# By operator and position.
_INTEGER_USES = {
    **dict.fromkeys([("LSTM", 4), ("GRU", 4), ("RNN", 4), ("ReverseSequence", 1)], Role.LENGTH),
    **dict.fromkeys([("Range", 1), ("Range", 2), ("Tile", 1), ("TopK", 1)], Role.COUNT),
    **dict.fromkeys([("Loop", 0), ("ConstantOfShape", 0), ("Resize", 3)], Role.COUNT),
    **dict.fromkeys([("Reshape", 1), ("Expand", 1), ("Split", 1)], Role.SHAPE),
}
_FLOAT_USES = dict.fromkeys(
    [("Div", 1), ("Log", 0), ("Reciprocal", 0), ("Sqrt", 0), ("Resize", 2), ("Range", 2)],
    Role.FACTOR,
)
_INTEGER_WORDS = {
    **dict.fromkeys(["len", "lens", "length", "lengths", "seqlen", "seqlens"], Role.LENGTH),
    **dict.fromkeys(["sr", "rate"], Role.SAMPLE_RATE),
}
_FLOAT_WORDS = dict.fromkeys(["scale", "scales", "speed", "temperature", "pace"], Role.FACTOR)


def role(port: Port, graph: onnx.GraphProto | None) -> Role:
    is_real = "float" in port.dtype
    by_use = _FLOAT_USES if is_real else _INTEGER_USES
    by_word = _FLOAT_WORDS if is_real else _INTEGER_WORDS
    for node, position in uses(graph, port.name) if graph else ():
        if (node.op_type, position) in by_use:
            return by_use[node.op_type, position]
    words = [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", port.name)]
    if {"mask", "masks"}.intersection(words):
        return Role.MASK
    return next((by_word[word] for word in words if word in by_word), Role.DATA)


def uses(graph: onnx.GraphProto, name: str) -> Iterator[tuple[onnx.NodeProto, int]]:
    """Each node that reads the input's values, perhaps rearranged, and at which position."""
    copies = {name}
    for node in graph.node:
        for position in [n for n, read in enumerate(node.input) if read in copies]:
            if node.op_type in _MIXERS or (node.op_type in _CARRIERS and position == 0):
                copies.update(node.output)
            else:
                yield node, position
