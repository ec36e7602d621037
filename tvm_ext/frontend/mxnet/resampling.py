"""Layers that shrink or enlarge an image: pooling, upsampling and resizing."""

import functools
import math
from fractions import Fraction

import numpy as np

from tvm_ext.errors import Error, NeedsStaticSizes
from tvm_ext.frontend.mxnet.borders import padded
from tvm_ext.frontend.mxnet.layer import Converter, Layer, static_size
from tvm_ext.frontend.mxnet.linear import Sliding, require_channels_first
from tvm_ext.frontend.mxnet.writer import Size, Tensor, check_shape, known

_MAX_AVERAGING_ELEMENTS = 1 << 24
# What each adds to an even size and to an odd one.
_PARITIES = {
    "to_even_down": (0, -1),
    "to_even_up": (0, 1),
    "to_odd_down": (-1, 0),
    "to_odd_up": (1, 0),
}


def _pooling(layer: Layer) -> Tensor:
    kind = layer.choice("pool_type", ("max", "avg", "sum"), "max")
    convention = layer.choice("pooling_convention", ("valid", "full", "same"), "valid")
    counts_pad = layer.flag("count_include_pad", True)
    layer.ignore("p_value")
    if layer.flag("global_pool", False):
        return _global_pooling(layer, kind)
    sliding = Sliding.of(layer)
    data, kernel, before = sliding.data, sliding.kernel, sliding.pads
    sliding.require_room(kernel)
    overhang = _overhang(sliding, convention, kind)
    after = [pad + extra for pad, extra in zip(before, overhang)]
    pool = functools.partial(layer.emit, kernel_shape=kernel, strides=sliding.strides)
    if kind == "sum":
        mean = pool("AveragePool", padded(layer, data, before, after))
        return layer.emit("Mul", mean, layer.writer.constant(math.prod(kernel), data.dtype))
    if kind == "avg" and counts_pad:
        if not any(overhang) and _are_under(before, kernel):
            return pool("AveragePool", data, pads=before * 2, count_include_pad=1)
        # The padding counts towards the divisor, and the overhang does not.
        data, before, after = padded(layer, data, before, before), [0] * len(kernel), overhang
    if _are_under(after, kernel):
        return pool("MaxPool" if kind == "max" else "AveragePool", data, pads=before + after)
    if kind == "max":
        return pool("MaxPool", padded(layer, data, before, after, float(np.finfo(data.dtype).min)))
    for axis in range(2, data.rank):
        static_size(data, axis)
    raise Error(f"a window would lie wholly outside {sliding.data}, and has no average")


def _overhang(sliding: Sliding, convention: str, kind: str) -> list[int]:
    """The padding at the end that gives the convention's size. ONNX's `ceil_mode` gives less."""
    if convention == "same":
        if kind != "max" or sliding.pads != [0]:
            raise Error("the convention 'same' is only for max pooling of one axis, with no pad")
        return [sliding.kernel[0] - 1]
    if convention == "valid":
        return [0] * len(sliding.kernel)
    axes = zip(sliding.data.shape[2:], sliding.kernel, sliding.strides, sliding.pads)
    return [
        stride - 1 if size is None else (kernel - size - 2 * pad) % stride
        for size, kernel, stride, pad in axes
    ]


def _are_under(pads: list[int], kernel: list[int]) -> bool:
    """ONNX Runtime requires it of a pooling's own pads."""
    return all(pad < size for pad, size in zip(pads, kernel))


def _global_pooling(layer: Layer, kind: str) -> Tensor:
    data = layer.floats(ranks=[3, 4, 5])
    require_channels_first(layer, data.rank - 2)
    layer.ignore("kernel", "stride", "pad")
    if kind == "sum":
        return layer.emit("ReduceSum", data, layer.writer.vector(range(2, data.rank)))
    return layer.emit("GlobalMaxPool" if kind == "max" else "GlobalAveragePool", data)


def _adaptive_pooling(layer: Layer) -> Tensor:
    data, wanted = layer.floats(ranks=[4]), layer.integers("output_size", (), least=1) or [1]
    if len(wanted) > 2:
        raise Error(f"its output_size {wanted} needs 1 or 2 values")
    if max(wanted) == 1:
        return layer.emit("GlobalAveragePool", data)
    rows = _averaging(static_size(data, 2), wanted[0])
    columns = _averaging(static_size(data, 3), wanted[-1])
    narrowed = layer.emit("MatMul", data, layer.writer.constant(columns.T, data.dtype))
    return layer.emit("MatMul", layer.writer.constant(rows, data.dtype), narrowed)


def _averaging(old: int, new: int) -> np.ndarray:
    """A matrix whose rows average the bins, which may overlap and differ in length."""
    if old * new > _MAX_AVERAGING_ELEMENTS:
        raise Error(f"pooling {old:,} elements into {new:,} bins is over the limit")
    bins, at = np.arange(new)[:, None], np.arange(old)
    inside = (at >= bins * old // new) & (at * new < (bins + 1) * old)
    return inside / inside.sum(1, keepdims=True)


def _upsampling(layer: Layer) -> Tensor:
    scale = layer.integer("scale", least=1)
    mode = layer.choice("multi_input_mode", ("concat", "sum"), "concat")
    if layer.choice("sample_type", ("nearest", "bilinear")) == "bilinear":
        return _learnt_upsampling(layer, scale)
    layer.ignore("num_filter")
    parts = layer.rest()
    if any(part.rank != 4 for part in parts):
        raise Error("its inputs must have 4 axes")
    # Each later input is enlarged to the size that the first one reaches.
    scales = [scale]
    for part in parts[1:]:
        ratios = {Fraction(static_size(parts[0], n) * scale, static_size(part, n)) for n in (2, 3)}
        if len(ratios) > 1 or min(ratios).denominator > 1:
            raise Error(f"no whole factor enlarges {part} to {scale} times {parts[0]}")
        scales.append(int(min(ratios)))
    enlarged = [_repeated(layer, part, factor) for part, factor in zip(parts, scales)]
    if mode == "concat" and len(parts) > 1:
        return layer.emit("Concat", *enlarged, axis=1)
    return functools.reduce(functools.partial(layer.emit, "Add"), enlarged)


def _repeated(layer: Layer, data: Tensor, scale: int) -> Tensor:
    scales = layer.writer.constant([1, 1, scale, scale], "float32")
    # The default coordinates lie mid-pixel, so rounding cannot move one into its neighbour.
    return layer.emit("Resize", data, None, scales, mode="nearest")


def _learnt_upsampling(layer: Layer, scale: int) -> Tensor:
    """MXNet's "bilinear" is a depthwise Deconvolution, with whatever weights were saved."""
    layer.ignore("num_args")
    data, channels = layer.floats(ranks=[4]), layer.integer("num_filter", least=1)
    if data.shape[1] not in (channels, None):
        raise Error(f"its num_filter {channels} is not the number of channels of {data}")
    kernel = [2 * scale - scale % 2] * 2
    weight = layer.weight("weight", [channels, 1, *kernel], data.dtype)
    geometry = {"kernel_shape": kernel, "strides": [scale] * 2, "pads": [scale // 2] * 4}
    return layer.emit("ConvTranspose", data, weight, group=channels, **geometry)


def _bilinear_resize(layer: Layer) -> Tensor:
    data = layer.floats(ranks=[4])
    mode = layer.choice("mode", ("size", "like", "odd_scale", *_PARITIES), "size")
    sizes, names = layer.writer.sizes(data), ("height", "width")
    given = [layer.integer(name, 1) for name in names]
    scales = [layer.number(f"scale_{name}", None) for name in names]
    if mode == "like":
        sizes[2:] = layer.writer.sizes(layer.take("like", [4]))[2:]
    elif mode == "size" and scales[0] is None:
        sizes[2:] = given
    elif mode == "size":
        sizes[2:] = map(_scaled, sizes[2:], scales)
    elif mode == "odd_scale":
        sizes[2:] = [_scaled(n // 2 * 2, x) + _odd(n) for n, x in zip(sizes[2:], scales)]
    else:
        even, odd = _PARITIES[mode]
        sizes[2:] = [n + even + _odd(n) * (odd - even) for n in sizes[2:]]
    check_shape(Tensor("", data.dtype, known(sizes)), "its result")
    corners = "align_corners" if layer.flag("align_corners", True) else "pytorch_half_pixel"
    operands = data, None, None, layer.writer.vector(sizes)
    options = {"mode": "linear", "coordinate_transformation_mode": corners}
    return layer.emit("Resize", *operands, result_shape=known(sizes), **options)


def _odd(size: Size) -> Size:
    return size - size // 2 * 2


def _scaled(size: Size, scale: float | None) -> Size:
    if scale is None or not 0 < scale < 2**15:
        raise Error("its scale_height and scale_width must both lie between 0 and 32768")
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(scale))
    exact = Fraction(scale)
    if exact.denominator > 64:
        raise NeedsStaticSizes(
            f"the size that the scale {scale} gives depends on its rounding: "
            "give the shapes of the model's inputs"
        )
    return size * exact.numerator // exact.denominator


CONVERTERS: dict[str, Converter] = {
    "Pooling": _pooling,
    "UpSampling": _upsampling,
    "_contrib_AdaptiveAvgPooling2D": _adaptive_pooling,
    "_contrib_BilinearResize2D": _bilinear_resize,
}
