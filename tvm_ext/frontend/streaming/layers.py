"""How each operator streams: its part of the step, and the delay of its results."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
from onnx import helper

from tvm_ext.frontend.streaming.facts import ratio, same
from tvm_ext.frontend.streaming.rules import Layer, Streamed, rule
from tvm_ext.frontend.streaming.step import Obstacle, Step, Track
from tvm_ext.ir import padding
from tvm_ext.ir.computed import simplified
from tvm_ext.ir.tensors import is_static
from tvm_ext.runtime_rules.streams import CLOCK

_POINTWISE = """
    Abs Acos Acosh Add And Asin Asinh Atan Atanh Cast CastLike Ceil Celu Clip Cos Cosh Div Elu Equal
    Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu
    Less LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or Pow PRelu Reciprocal Relu Round Selu
    Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Where
    Xor
"""
_REDUCTIONS = [f"Reduce{x}" for x in ("L1", "L2", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")]
_TO_THE_END = 2**31 - 1  # a slice's end from here on stands for the axis's own
_OVER_TIME = "normalises over time"

# Why the commonest operators without a rule have none.
REASONS = {
    **dict.fromkeys(["InstanceNormalization", "GroupNormalization"], _OVER_TIME),
    **dict.fromkeys(["GlobalAveragePool", "GlobalMaxPool"], "pools over all of time"),
    "DynamicQuantizeLinear": "takes its scale from all of time",
}


@rule(*_POINTWISE.split(), "Concat")
def pointwise(layer: Layer) -> Streamed:
    """The operands that are early wait for the latest."""
    step, from_end = layer.step, layer.timing().axis - layer.result.rank
    tracks = {name: step.tracks[name] for name in layer.node.input if name in step.tracks}
    for name in filter(None, layer.node.input[: 1 if layer.node.op_type == "CastLike" else None]):
        fact = step.facts[name]
        size = fact.shape[from_end] if fact.rank >= -from_end else 1
        if not (same(size, layer.result.shape[from_end]) or same(size, 1)):
            raise Obstacle(f"joins {name!r} with a tensor of another length in time")
    if (
        layer.node.op_type == "Concat"
        and layer.attribute("axis") % layer.result.rank == layer.timing().axis
    ):
        raise Obstacle("joins tensors along time")
    delay = max(track.timing.delay for track in tracks.values())
    for track in tracks.values():
        step.found.lateness.update(dict.fromkeys(track.sources, delay - track.timing.delay))
    names = [step.delayed(tracks[x], delay).name if x in tracks else x for x in layer.node.input]
    return step.copy(layer.node, names), delay


@rule("Transpose", "Unsqueeze", "Einsum")
def moved(layer: Layer) -> Streamed:
    return layer.avoids([], "")


@rule("Dropout")
def dropout(layer: Layer) -> Streamed:
    if any(layer.values(2)):
        raise Obstacle("draws random numbers")
    return layer.avoids([], "")


@rule("BatchNormalization")
def batch_normalisation(layer: Layer) -> Streamed:
    if layer.attribute("training_mode"):
        raise Obstacle(_OVER_TIME)
    return layer.avoids([1], "takes time for its channels")


@rule("LayerNormalization", "RMSNormalization")
def layer_normalisation(layer: Layer) -> Streamed:
    rank = layer.data.fact.rank
    return layer.avoids(range(layer.attribute("axis", -1) % rank, rank), _OVER_TIME)


@rule("Softmax", "LogSoftmax")
def softmax(layer: Layer) -> Streamed:
    rank = layer.data.fact.rank
    if layer.step.opset < 13:
        return layer.avoids(range(layer.attribute("axis", 1) % rank, rank), _OVER_TIME)
    return layer.avoids([layer.attribute("axis", -1)], _OVER_TIME)


@rule(*_REDUCTIONS)
def reduction(layer: Layer) -> Streamed:
    every = [] if layer.attribute("noop_with_empty_axes") else range(layer.data.fact.rank)
    return layer.avoids(layer.values(1, "axes") or every, "reduces over all of time")


@rule("DFT")
def fourier(layer: Layer) -> Streamed:
    usual = layer.attribute("axis", 1 if layer.step.opset < 20 else -2)
    return layer.avoids([*(layer.values(2) or [usual]), -1], "transforms all of time")


@rule("DepthToSpace")
def shuffle(layer: Layer) -> Streamed:
    names, delay = layer.avoids([1], "takes time for its channels")
    return names, delay * layer.timing().rate // layer.data.timing.rate


@rule("Tile")
def tile(layer: Layer) -> Streamed:
    return layer.avoids([n for n, x in enumerate(layer.values(1)) if x != 1], "repeats all of time")


@rule("Expand")
def expand(layer: Layer) -> Streamed:
    """The target is written again, since the model's may hold the whole length."""
    step, data, wanted = layer.step, layer.data, layer.result.shape
    given = (*[1] * (len(wanted) - data.fact.rank), *data.fact.shape)
    target = [1 if same(old, new) else new for old, new in zip(given, wanted)]
    if not is_static(*target):
        raise Obstacle("repeats its data for a number of times that is not fixed")
    return [step.emit("Expand", data.name, step.constant(target))], data.timing.delay


@rule("Split")
def split(layer: Layer) -> Streamed:
    return layer.avoids([layer.attribute("axis", 0)], "splits along time")


@rule("QuantizeLinear", "DequantizeLinear")
def quantisation(layer: Layer) -> Streamed:
    is_by_axis = not same(math.prod(layer.step.facts[layer.rest[0]].shape), 1)
    return layer.avoids([layer.attribute("axis", 1)] * is_by_axis, "has a scale for each frame")


@rule("MatMul")
def product(layer: Layer) -> Streamed:
    return layer.avoids([-1], "sums over all of time")


@rule("Gather")
def gather(layer: Layer) -> Streamed:
    table, indices = layer.node.input
    if table in layer.step.tracks:
        return layer.avoids([layer.attribute("axis", 0)], "picks positions from all of time")
    track = layer.step.tracks[indices]
    return layer.step.copy(layer.node, [table, track.name]), track.timing.delay


@rule("Reshape", "Flatten", "Squeeze")
def reshape(layer: Layer) -> Streamed:
    """The target is written again, since the model's may hold the whole length."""
    step, data, result = layer.step, layer.data, layer.result
    sizes = data.fact.shape
    if layer.node.op_type == "Squeeze" and layer.values(1, "axes"):
        return layer.avoids([], "")
    axis, old_axis = layer.timing().axis, data.timing.axis
    if layer.node.op_type == "Squeeze" and sum(not is_static(x) for x in sizes) > 1:
        raise Obstacle("names no axes, so its result's rank depends on the inputs' sizes")
    # Time may take in the axes behind it, as in a sub-pixel shuffle, or give some off.
    factor = ratio(result.shape[axis], sizes[old_axis])
    if not factor or not same(math.prod(result.shape[:axis]), math.prod(sizes[:old_axis])):
        raise Obstacle("merges time with an axis before it, or with one of no fixed size")
    data = step.delayed(data, data.timing.delay + -data.timing.delay % factor.denominator)
    shape, target = step.emit("Shape", data.name), []
    for n, size in enumerate(result.shape):
        if n == axis and factor != 1:
            length = step.emit("Gather", shape, step.constant([old_axis]))
            parts = step.emit("Div", length, step.constant([factor.denominator]))
            target.append(step.emit("Mul", parts, step.constant([factor.numerator])))
        elif is_static(size):
            target.append(step.constant([size]))
        elif places := [k for k, old in enumerate(sizes) if same(old, size)]:
            target.append(step.emit("Gather", shape, step.constant(places[:1])))
        else:
            target.append(step.constant([-1]))
    name = step.emit("Reshape", data.name, step.emit("Concat", *target, axis=0))
    return [name], int(data.timing.delay * factor)


def _shifted(layer: Layer, by: int, masks: bool) -> tuple[Track, int]:
    """The data, late enough to start `by` positions later, and its delay when it does."""
    data = layer.data
    late = layer.step.delayed(data, by + max(0, -layer.timing().extra))
    if masks and late is data:
        late = data._replace(name=layer.step.window(data, 0))
    return late, late.timing.delay - by


@rule("Slice")
def crop(layer: Layer) -> Streamed:
    step, data, starts = layer.step, layer.data, layer.values(1, "starts")
    axes = [x % data.fact.rank for x in layer.values(3, "axes") or range(len(starts))]
    strides = layer.values(4) or [1] * len(starts)
    if data.timing.axis not in axes:
        layer.values(2, "ends")
        return layer.avoids([], "")
    at = axes.index(data.timing.axis)
    given = step.facts[layer.rest[1]].values if layer.rest else layer.attribute("ends")
    ends: Any = np.asarray([0] * len(axes) if given is None else given).astype(object)
    rate, extra = step.facts.line(ends[at]) or (None, 0)
    is_fixed_end = rate == 0 and 0 <= extra < _TO_THE_END
    # An end that moves at another rate passes the axis's own at some length.
    is_drifting = rate not in (0, data.timing.rate)
    if (
        starts[at] < 0
        or is_drifting
        or strides[at] != 1
        or is_fixed_end
        or layer.timing().rate != data.timing.rate
    ):
        raise Obstacle("does more along time than to cut a fixed length off each end")
    late, delay = _shifted(layer, -starts[at], masks=False)
    others = [n for n in range(len(axes)) if n != at]
    if not others:
        return [late.name], delay
    if not is_static(*ends[others]):
        raise Obstacle("has ends that are not constant")
    lists = {"starts": starts, "ends": ends, "axes": axes, "steps": strides}
    lists = {name: [values[n] for n in others] for name, values in lists.items()}
    if layer.rest:
        return step.copy(layer.node, [late.name, *map(step.constant, lists.values())]), delay
    return step.copy(layer.node, [late.name], **lists | {"steps": None}), delay


def _bordered(step: Step, data: Track, pads: tuple[int, int], mode: str, fill: Any = 0) -> Track:
    # A reflection reads as far inside the tensor as it writes outside.
    reach, timing = 2 if mode == "reflect" else 1, data.timing
    lag, kept = reach * pads[0], reach * sum(pads)
    step.needs_length(timing, max(pads) + 1 if mode == "reflect" else 1)
    value = step.constant(fill, helper.tensor_dtype_to_np_dtype(data.fact.code))
    inputs = (step.window(data, kept), CLOCK, step.timing_of(data), value)
    where = {"axis": timing.axis, "kept": kept, "lag": lag}
    name = step.emit("Border", *inputs, mode=mode, **where)
    extra, delay = timing.extra + sum(pads), timing.delay + lag - pads[0]
    return Track(name, name, data.fact, dataclasses.replace(timing, extra=extra, delay=delay))


@rule("Pad")
def pad(layer: Layer) -> Streamed:
    step, data, mode = layer.step, layer.data, layer.attribute("mode", "constant")
    rank, axis, given = data.fact.rank, data.timing.axis, layer.values(1, "pads")
    pads = np.zeros((2, rank), np.int64)
    pads[:, layer.values(3) or slice(None)] = np.reshape(given, (2, -1))
    before, after = pads[:, axis].tolist()
    pads[:, axis] = 0
    fill = (layer.values(2) or [layer.attribute("value", 0)])[0]
    if (mode, fill) == ("constant", 0) or before == after == 0:
        late, delay = _shifted(layer, before, masks=max(before, after) > 0)
        name = late.name
    elif mode == "wrap" or min(before, after) < 0:
        raise Obstacle(f"pads time in the mode {mode!r} with {before} and {after}")
    else:
        padded = _bordered(step, data, (before, after), mode, fill)
        name, delay = padded.name, padded.timing.delay
    if not pads.any():
        return [name], delay
    if layer.rest:
        return step.copy(layer.node, [name, step.constant(pads.ravel()), *layer.rest[1:2]]), delay
    return step.copy(layer.node, [name], pads=pads.ravel().tolist()), delay


@rule("Resize", "Upsample")
def resize(layer: Layer) -> Streamed:
    """Only by a whole number, so that every position is treated alike."""
    step, data, timing = layer.step, layer.data, layer.timing()
    is_old, mode = step.opset < 11, layer.attribute("mode", "nearest")
    usual = "asymmetric" if is_old else "half_pixel"
    transform = layer.attribute("coordinate_transformation_mode", usual)
    factor, scales = timing.rate // data.timing.rate, layer.values(1 if is_old else 2, "scales")
    axes = [x % data.fact.rank for x in layer.attribute("axes", range(data.fact.rank))]
    rest = layer.rest
    if any(rest[2:]):  # the sizes hold the whole length, so scales take their place
        ratios = [ratio(layer.result.shape[n], data.fact.shape[n]) for n in axes]
        scales = [int(x) for x in ratios if x and x.denominator == 1]
        scales = scales * (len(scales) == len(axes))
        rest = [rest[0], step.constant(scales, np.float32)]
    is_even = transform == "asymmetric" or "half_pixel" in transform
    is_whole = dict(zip(axes, scales)).get(timing.axis) == factor
    if (
        not (is_even and is_whole)
        or layer.attribute("exclude_outside")
        or layer.attribute("antialias")
    ):
        raise Obstacle("does more along time than to stretch it evenly by a whole number")
    rounding = layer.attribute("nearest_mode", "floor" if is_old else "round_prefer_floor")
    is_centred = transform.endswith("half_pixel") and rounding.startswith("round")
    if mode == "nearest" and (is_centred or (transform, rounding) == ("asymmetric", "floor")):
        return step.copy(layer.node, [data.name, *rest]), data.timing.delay * factor
    # Beyond its ends, an interpolation reads the first and the last position again.
    reach = 2 if mode == "cubic" else 1
    padded = _bordered(step, data, (reach, reach), "edge")
    (wide,) = step.copy(layer.node, [step.window(padded, 2 * reach), *rest])
    where = {"axis": timing.axis, "kept": 2 * reach * factor, "first": reach * factor}
    delay = (padded.timing.delay + 2 * reach) * factor
    return [step.emit("Cut", wide, **where)], delay


class _Geometry(NamedTuple):
    """A convolution's along time. `pads` are those of every axis, and `at` is time's among them."""

    stride: int
    span: int
    pads: np.ndarray
    at: int


def _geometry(layer: Layer) -> _Geometry:
    data, is_transposed = layer.data, layer.node.op_type == "ConvTranspose"
    kernel, at = layer.step.facts[layer.rest[0]].shape[2:], data.timing.axis - 2
    if at < 0 or layer.attribute("output_shape") or not is_static(*kernel):
        raise Obstacle("does not slide along time")
    strides, dilations = (layer.attribute(x, [1] * len(kernel)) for x in ("strides", "dilations"))
    extras = layer.attribute("output_padding", [0] * len(kernel))
    pads = np.reshape(layer.attribute("pads", [0] * 2 * len(kernel)), (2, -1))
    auto_pad = layer.attribute("auto_pad", "NOTSET")
    for n, size in enumerate(kernel if auto_pad.startswith("SAME") else ()):
        stride, upper = strides[n], auto_pad == "SAME_UPPER"
        remainder = simplified(data.fact.shape[2 + n] % stride)
        if is_transposed:
            pads[:, n] = padding.crop(padding.span(size, dilations[n]) + extras[n] - stride, upper)
        elif is_static(remainder):
            pads[:, n] = padding.same_pads(remainder, size, stride, dilations[n], upper)
        else:
            raise Obstacle("has pads that depend on its input's size")
    return _Geometry(strides[at], padding.span(kernel[at], dilations[at]), pads, at)


def _context(layer: Layer, least: int) -> tuple[str, int]:
    """The data after at least so many old positions, and their number.

    An activation that the last layer could not absorb comes after the window, where this one can.
    """
    step, activation = layer.step, layer.step.activations.get(layer.node.input[0])
    if activation is None:
        return step.shared_window(layer.data, least)
    window, kept = step.shared_window(step.tracks[activation.input[0]], least)
    return step.copy(activation, [window])[0], kept


@rule("Conv")
def convolution(layer: Layer) -> Streamed:
    data, (stride, span, pads, at) = layer.data, _geometry(layer)
    if data.timing.rate % stride:
        raise Obstacle(f"has the stride {stride}, which does not divide the length of a frame")
    before, is_padded = int(pads[0, at]), pads[:, at].any()
    # An output waits for the last position that it reads.
    delay = -((stride + before - span - data.timing.delay) // stride)
    delay = max(delay, 0, -layer.timing().extra) + layer.step.known.lateness[layer.node.output[0]]
    read = delay * stride + before - data.timing.delay
    name, kept = _context(layer, max(read, 0)) if read > 0 or is_padded else (data.name, 0)
    pads[:, at] = read - kept, -((read - span + stride) // stride * stride)
    changes = {"pads": pads.ravel().tolist(), "auto_pad": None}
    return layer.step.copy(layer.node, [name, *layer.rest], **changes), delay


@rule("ConvTranspose")
def transposed_convolution(layer: Layer) -> Streamed:
    data, (stride, span, pads, at) = layer.data, _geometry(layer)
    # An output is complete once no later input can add to it.
    soonest = data.timing.delay * stride + int(pads[0, at])
    delay = max(soonest, 0, -layer.timing().extra)
    lag = delay - soonest
    name, kept = _context(layer, max((span - 1 + lag) // stride, -(-lag // stride)))
    extra = layer.attribute("output_padding", [0] * pads.shape[1])[at]
    pads[:, at] = kept * stride - lag, span - stride + lag + extra
    changes = {"pads": pads.ravel().tolist(), "auto_pad": None}
    return layer.step.copy(layer.node, [name, *layer.rest], **changes), delay
