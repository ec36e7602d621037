"""Layers that normalise or reduce along axes: the norms, the softmaxes, sums and argmax."""

import numpy as np

from tvm_ext.errors import Error
from tvm_ext.frontend.mxnet.elementwise import cast
from tvm_ext.frontend.mxnet.layer import Converter, Layer, axis_of, static_size
from tvm_ext.frontend.mxnet.shaping import flattened, reshaped, swapped
from tvm_ext.frontend.mxnet.symbol import BATCH_NORMS
from tvm_ext.frontend.mxnet.writer import Tensor

_REDUCTIONS = {"max": "ReduceMax", "mean": "ReduceMean", "min": "ReduceMin", "sum": "ReduceSum"}
_WITH_CHANNELS = range(2, 7)


def _batch_norm(layer: Layer) -> Tensor:
    data = swapped(layer, layer.floats(ranks=_WITH_CHANNELS), 1, axis := layer.integer("axis", 1))
    layer.refuse_flag("output_mean_var")
    if is_fixed := layer.flag("fix_gamma", True):
        layer.skip()
    roles = ("gamma", "beta", "moving_mean", "moving_var")[is_fixed:]
    first = layer.weight(roles[0], data.shape[1:2])
    weights = [first, *(layer.weight(role, first.shape, first.dtype) for role in roles[1:])]
    if is_fixed:
        weights.insert(0, layer.writer.constant(np.ones(static_size(first, 0)), first.dtype))
    # A float16 network keeps these weights in float32.
    wide, epsilon = cast(layer, data, first.dtype), layer.number("eps", 1e-3)
    result = layer.emit("BatchNormalization", wide, *weights, epsilon=epsilon)
    return swapped(layer, cast(layer, result, data.dtype), 1, axis)


def _affine_weights(layer: Layer, data: Tensor, axis: int) -> list[Tensor]:
    return [layer.weight(role, [data.shape[axis]], data.dtype) for role in ("gamma", "beta")]


def _instance_norm(layer: Layer) -> Tensor:
    data, epsilon = layer.floats(ranks=[3, 4, 5]), layer.number("eps", 1e-3)
    weights = _affine_weights(layer, data, 1)
    return layer.emit("InstanceNormalization", data, *weights, epsilon=epsilon)


def _layer_norm(layer: Layer) -> Tensor:
    data = swapped(layer, layer.floats(), -1, axis := layer.integer("axis", -1))
    layer.refuse_flag("output_mean_var")
    weights, epsilon = _affine_weights(layer, data, -1), layer.number("eps", 1e-5)
    result = layer.emit("LayerNormalization", data, *weights, epsilon=epsilon)
    return swapped(layer, result, -1, axis)


def _l2_norm(layer: Layer) -> Tensor:
    mode = layer.choice("mode", ("instance", "channel", "spatial"), "instance")
    data = layer.floats(ranks=_WITH_CHANNELS[mode == "spatial" :])
    axes = [1] if mode == "channel" else range(2 if mode == "spatial" else 1, data.rank)
    squares = layer.emit("ReduceSum", layer.emit("Mul", data, data), layer.writer.vector(axes))
    epsilon = layer.writer.constant(layer.number("eps", 1e-10), data.dtype)
    return layer.emit("Div", data, layer.emit("Sqrt", layer.emit("Add", squares, epsilon)))


def _local_response_norm(layer: Layer) -> Tensor:
    data, size = layer.floats(ranks=[4]), layer.integer("nsize", least=1)
    if size % 2 == 0:
        raise Error(f"its nsize {size} must be odd")
    alpha, beta = layer.number("alpha", 1e-4), layer.number("beta", 0.75)
    return layer.emit(
        "LRN", data, size=size, alpha=alpha, beta=beta, bias=layer.number("knorm", 2.0)
    )


def _softmax(layer: Layer) -> Tensor:
    data = layer.floats()
    layer.refuse_flag("use_length")
    dtype = layer.choice("dtype", ("float16", "float32", "float64"), data.dtype)
    data = cast(layer, data, np.promote_types(data.dtype, dtype).name)
    divisor = layer.number("temperature", 1) * (-1 if layer.op == "softmin" else 1)
    if divisor != 1:
        data = layer.emit("Div", data, layer.writer.constant(divisor, data.dtype))
    op_type = "LogSoftmax" if layer.op == "log_softmax" else "Softmax"
    result = layer.emit(op_type, data, axis=axis_of(data, layer.integer("axis", -1)))
    return cast(layer, result, dtype)


def _old_softmax(layer: Layer) -> Tensor:
    """By default SoftmaxOutput takes all that follows the batch as one distribution."""
    data = layer.floats(ranks=_WITH_CHANNELS)
    if layer.op == "SoftmaxActivation":
        by_channel = layer.choice("mode", ("instance", "channel"), "instance") == "channel"
        by_row = True
    else:
        by_channel, by_row = layer.flag("multi_output", False), layer.flag("preserve_shape", False)
    if by_channel or by_row or data.rank == 2:
        return layer.emit("Softmax", data, axis=1 if by_channel else -1)
    return reshaped(layer, layer.emit("Softmax", flattened(layer, data)), layer.writer.sizes(data))


def _reduce(layer: Layer) -> Tensor:
    data, keeps = layer.floats(), layer.flag("keepdims", False)
    given = {axis_of(data, axis) for axis in layer.integers("axis", ())}
    excludes = layer.flag("exclude", False)
    axes = [axis for axis in range(data.rank) if not given or (axis in given) != excludes]
    if not axes:
        return data
    keeps_one = not keeps and len(axes) == data.rank  # MXNet has no scalars
    if layer.op == "sum":
        result = layer.emit("ReduceSum", data, layer.writer.vector(axes), keepdims=keeps)
    else:
        result = layer.emit(_REDUCTIONS[layer.op], data, axes=axes, keepdims=keeps)
    return reshaped(layer, result, [1]) if keeps_one else result


def _argmax(layer: Layer) -> Tensor:
    """The positions have the data's type."""
    data = layer.floats()
    keeps = layer.flag("keepdims", False) or data.rank == 1
    axis = axis_of(data, layer.integer("axis"))
    op_type = "ArgMax" if layer.op == "argmax" else "ArgMin"
    return cast(layer, layer.emit(op_type, data, axis=axis, keepdims=keeps), data.dtype)


# Each gives a result of its first input's shape.
NORMS: dict[str, Converter] = {
    **dict.fromkeys(BATCH_NORMS, _batch_norm),
    **dict.fromkeys(("Softmax", "SoftmaxActivation", "SoftmaxOutput"), _old_softmax),
    **dict.fromkeys(("log_softmax", "softmax", "softmin"), _softmax),
    "InstanceNorm": _instance_norm,
    "L2Normalization": _l2_norm,
    "LRN": _local_response_norm,
    "LayerNorm": _layer_norm,
}
CONVERTERS: dict[str, Converter] = {
    **NORMS,
    **dict.fromkeys(_REDUCTIONS, _reduce),
    **dict.fromkeys(("argmax", "argmin"), _argmax),
}
