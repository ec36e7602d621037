"""How operators stream whose context is all of the past: they carry a state from step to step."""

import dataclasses

import onnx

from tvm_ext.frontend.streaming.rules import Layer, Streamed, rule
from tvm_ext.frontend.streaming.step import Obstacle
from tvm_ext.runtime_rules.streams import CLOCK

RECURRENT = ("GRU", "LSTM", "RNN")
_BACKWARDS = "runs backwards in time"
_FLOATS = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16


@rule("CumSum")
def running_sum(layer: Layer) -> Streamed:
    """In float64, so that a phase does not drift by a rounding in each step."""
    step, data, (axis,) = layer.step, layer.data, layer.values(1)
    if axis % data.fact.rank != data.timing.axis:
        return layer.avoids([], "")
    if layer.attribute("reverse"):
        raise Obstacle(_BACKWARDS)
    code = onnx.TensorProto.DOUBLE if data.fact.code in _FLOATS else data.fact.code
    before, after = step.state(dataclasses.replace(data.fact, code=code), {data.timing.axis: 1})
    terms = step.emit("Cast", step.window(data, 0), to=code)

    def sums(exclusive: int) -> str:
        return step.emit(
            "Add", before, *step.copy(layer.node, [terms, *layer.rest], exclusive=exclusive)
        )

    whole = sums(0)
    step.assign(after, step.emit("Gather", whole, step.constant([-1]), axis=data.timing.axis))
    result = sums(1) if layer.attribute("exclusive") else whole
    return [step.emit("Cast", result, to=data.fact.code)], data.timing.delay


@rule(*RECURRENT)
def recurrent(layer: Layer) -> Streamed:
    """Positions before the start must not reach the state, so they are turned to the back."""
    step, data, node = layer.step, layer.data, layer.node
    if not node.output[0]:
        raise Obstacle("gives only its last state")
    axis, given = data.timing.axis, [*node.input, *[""] * 4]
    if layer.attribute("direction", "forward") != "forward":
        raise Obstacle(_BACKWARDS)
    if axis != layer.attribute("layout", 0) or given[4]:
        raise Obstacle("does not run over just the stream's positions")
    emit, shape = step.emit, step.emit("Shape", data.name)
    zero, one, rate, delay = map(step.constant, (0, 1, data.timing.rate, data.timing.delay))
    count = emit("Gather", shape, step.constant(axis))
    first = emit("Sub", emit("Mul", emit("Gather", CLOCK, zero), rate), delay)
    early = emit("Min", emit("Max", emit("Neg", first), zero), emit("Sub", count, one))
    places = emit("Range", zero, count, one)

    def turned(tensor: str, by: str) -> str:
        if not data.timing.delay:
            return tensor
        return emit("Gather", tensor, emit("Mod", emit("Add", places, by), count), axis=axis)

    if data.timing.delay:
        real = emit("Cast", emit("Sub", count, early), to=onnx.TensorProto.INT32)
        given[4] = emit("Expand", real, emit("Gather", shape, step.constant([1 - axis])))
    result = layer.result
    like = dataclasses.replace(result, shape=result.shape[:axis] + result.shape[axis + 1 :])
    states = [step.state(like, {}) for _ in range(1 + (node.op_type == "LSTM"))]
    has_begun, nothing = emit("Greater", first, zero), emit("Cast", zero, to=result.code)
    for n, (old, _) in enumerate(states, 5):
        given[n] = emit("Where", has_begun, old, given[n] or nothing)
    inputs = [turned(data.name, early), *given[1 : 8 if node.op_type == "LSTM" else 6]]
    (sequence, *_) = step.copy(node, inputs)
    step.nodes[-1].output[:] = [sequence, *(new for _, new in states)]
    return [turned(sequence, emit("Sub", count, early))], data.timing.delay
