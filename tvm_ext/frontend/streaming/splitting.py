"""Finds the axis of time, and parts a voice into a front that runs once and a decoder."""

from collections.abc import Sequence
from typing import NamedTuple

import onnx
from onnx import helper

from tvm_ext.frontend.graphs import cutting, walking
from tvm_ext.frontend.onnx import onnx_file
from tvm_ext.frontend.streaming.layers import REASONS
from tvm_ext.frontend.streaming.rewriting import CannotStream, step_of
from tvm_ext.runtime_rules.streams import Plan

_UPSAMPLING = ("ConvTranspose", "Resize", "Upsample")
_BATCH, _FRAMES = "batch", "frames"


class Parts(NamedTuple):
    """The outputs of `front`, if there is one, are the inputs of the stream."""

    front: onnx.ModelProto | None
    step: onnx.ModelProto
    plan: Plan


def parts_of(model: onnx.ModelProto, allows_front: bool) -> Parts:
    try:
        return Parts(None, *_whole(model))
    except CannotStream:
        if not allows_front or not any(x.op_type in _UPSAMPLING for x in model.graph.node):
            raise
    try:
        front, decoder = _split(model, takes_all=False)
        return Parts(front, *step_of(decoder, _FRAMES))
    except CannotStream:
        # A branch that upsamples beside the first would reach the decoder with a length of its own.
        front, decoder = _split(model, takes_all=True)
        return Parts(front, *step_of(decoder, _FRAMES))


def _whole(model: onnx.ModelProto) -> tuple[onnx.ModelProto, Plan]:
    """Time is the last symbolic size along which the model streams."""
    shapes = [port.shape or () for port in onnx_file.signature(model).inputs]
    places = [(n, x) for shape in shapes for n, x in enumerate(shape) if isinstance(x, str)]
    refusals = []
    for time in dict.fromkeys(name for _, name in sorted(places, reverse=True)):
        try:
            return step_of(model, time)
        except CannotStream as refusal:
            refusals.append(refusal)
    raise refusals[0] if refusals else CannotStream("no input has a symbolic size to stream along")


def _split(model: onnx.ModelProto, takes_all: bool) -> tuple[onnx.ModelProto, onnx.ModelProto]:
    """The decoder is the first upsampling layer, or every one, and all that depends on it."""
    graph, ports = model.graph, onnx_file.signature(model).inputs
    outputs = [info.name for info in graph.output]
    nodes = walking.needed(graph.node, outputs)
    varying, decoded = {port.name for port in ports}, set[str]()
    layers: list[onnx.NodeProto] = []
    for node in nodes:
        reads = walking.reads(node)
        if reads & varying or onnx_file.is_random(node):
            varying.update(node.output)
        may_start = node.op_type in _UPSAMPLING and (takes_all or not layers)
        if reads & decoded or (may_start and reads & varying):
            decoded.update(filter(None, node.output))
            layers.append(node)
    for node in (x for x in layers if x.op_type in REASONS):
        raise CannotStream.at(node, REASONS[node.op_type])
    for name in (x for x in outputs if x not in decoded):
        raise CannotStream(f"its output {name!r} does not come from the decoder")
    passed = sorted(walking.reads(*layers) & varying - decoded)
    inputs = [info for info in graph.input if info.name in {port.name for port in ports}]
    rest = [x for x in nodes if decoded.intersection(x.output) or varying.isdisjoint(x.output)]
    return (
        cutting.part(model, nodes, passed, inputs),
        cutting.part(model, rest, outputs, _described(model, passed, layers)),
    )


def _described(
    model: onnx.ModelProto, names: Sequence[str], layers: Sequence[onnx.NodeProto]
) -> list[onnx.ValueInfoProto]:
    """The decoder's inputs. Time is the last axis of what it upsamples."""
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    firsts = [x for x in layers if x.op_type in _UPSAMPLING and x.input[0] in names]
    types = {x.name: x.type.tensor_type for x in (*graph.input, *graph.value_info)}
    known = {
        name: (ty.elem_type, [x.dim_value or None for x in ty.shape.dim])
        for name, ty in types.items()
        if ty.HasField("shape")
    }
    known |= {x.name: (x.data_type, list(x.dims)) for x in graph.initializer}
    for first in (x for x in firsts if x.op_type == "ConvTranspose" and x.input[1] in known):
        code, (channels, _, *kernel) = known[first.input[1]]
        _, (batch, _, *sizes) = known.get(
            first.input[0], (code, [None, None, *[None] * len(kernel)])
        )
        known[first.input[0]] = code, [batch, channels, *sizes]
    infos = []
    for name in names:
        if name not in known:
            reader = next(node for node in layers if name in walking.reads(node))
            raise CannotStream.at(reader, f"reads {name!r}, whose shape cannot be inferred")
        code, sizes = known[name]
        dims = [size or (f"{name}[{n}]" if n else _BATCH) for n, size in enumerate(sizes)]
        if any(name == x.input[0] for x in firsts):
            dims[-1] = _FRAMES
        infos.append(helper.make_tensor_value_info(name, code, dims))
    return infos
