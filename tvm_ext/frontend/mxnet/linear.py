"""The layers that apply a matrix of weights: convolutions, FullyConnected and Embedding."""

from dataclasses import dataclass
from typing import Any

from tvm_ext.errors import Error
from tvm_ext.frontend.mxnet.borders import window
from tvm_ext.frontend.mxnet.layer import Converter, Layer
from tvm_ext.frontend.mxnet.shaping import flattened, reshaped
from tvm_ext.frontend.mxnet.writer import Tensor, type_code
from tvm_ext.ir import padding

_LAYOUTS = {1: "NCW", 2: "NCHW", 3: "NCDHW"}


@dataclass(frozen=True)
class Sliding:
    """How a convolution's or a pooling's kernel moves over its data."""

    data: Tensor
    kernel: list[int]
    strides: list[int]
    pads: list[int]

    @classmethod
    def of(cls, layer: Layer) -> "Sliding":
        kernel = layer.integers("kernel", least=1)
        if (rank := len(kernel)) not in _LAYOUTS:
            raise Error(f"its kernel {kernel} must have 1, 2 or 3 axes")
        require_channels_first(layer, rank)
        strides = layer.per_axis("stride", rank, 1, least=1)
        # Under the convention "same", MXNet wants three zeros whatever the rank.
        is_padded = any(layer.integers("pad", (), least=0))
        pads = layer.per_axis("pad", rank, 0, least=0) if is_padded else [0] * rank
        return cls(layer.floats(ranks=[rank + 2]), kernel, strides, pads)

    def require_room(self, spans: list[int]) -> None:
        for size, pad, span in zip(self.data.shape[2:], self.pads, spans):
            if size and size + 2 * pad < span:
                raise Error(f"its kernel covers {spans}, more than {self.data} with its padding")


def require_channels_first(layer: Layer, spatial_rank: int) -> None:
    layer.choice("layout", [_LAYOUTS[spatial_rank]], "")


def _operands(layer: Layer, sliding: Sliding, transposed: bool) -> tuple[list[Any], dict[str, Any]]:
    """The inputs and the attributes that Conv and ConvTranspose share."""
    data, kernel = sliding.data, sliding.kernel
    filters, groups = layer.integer("num_filter", least=1), layer.integer("num_group", 1, least=1)
    channels = data.shape[1]
    for count, side in ((channels, "input"), (filters, "output")):
        if count and count % groups:
            raise Error(f"its {count} {side} channels are not divisible by num_group {groups}")
    leading = (
        (channels, filters // groups) if transposed else (filters, channels and channels // groups)
    )
    inputs = [data, layer.weight("weight", [*leading, *kernel], data.dtype)]
    if not layer.flag("no_bias", transposed):
        inputs.append(layer.weight("bias", [filters], data.dtype))
    dilations = layer.per_axis("dilate", len(kernel), 1, least=1)
    attributes = {"strides": sliding.strides, "dilations": dilations, "group": groups}
    return inputs, {"kernel_shape": kernel, **attributes}


def _convolution(layer: Layer) -> Tensor:
    sliding = Sliding.of(layer)
    inputs, attributes = _operands(layer, sliding, transposed=False)
    sliding.require_room(list(map(padding.span, sliding.kernel, attributes["dilations"])))
    return layer.emit("Conv", *inputs, pads=sliding.pads * 2, **attributes)


def _deconvolution(layer: Layer) -> Tensor:
    sliding = Sliding.of(layer)
    inputs, attributes = _operands(layer, sliding, transposed=True)
    rank = len(sliding.kernel)
    extras, target = layer.per_axis("adj", rank, 0, least=0), layer.integers("target_shape", (), 0)
    # Old files write an unset target as (0, 0), whatever the rank.
    if not any(target):
        if any(extra >= stride for extra, stride in zip(extras, sliding.strides)):
            raise Error(f"its adj {extras} must be under its stride {sliding.strides}")
        pads = sliding.pads * 2
        return layer.emit("ConvTranspose", *inputs, pads=pads, output_padding=extras, **attributes)
    target = layer.per_axis("target_shape", rank, 0, least=1)
    sizes = layer.writer.sizes(sliding.data)[2:]
    geometry = sizes, sliding.kernel, sliding.strides, attributes["dilations"]
    full = list(map(padding.uncropped_size, *geometry))
    if any(isinstance(size, int) and size < wanted for size, wanted in zip(full, target)):
        raise Error(f"its target_shape {target} is larger than what {sliding.data} can give")
    if None not in sliding.data.shape[2:]:
        begins, ends = zip(*(padding.crop(size - n, False) for size, n in zip(full, target)))
        return layer.emit("ConvTranspose", *inputs, pads=[*begins, *ends], **attributes)
    extents = [((size - wanted + 1) // 2, wanted) for size, wanted in zip(full, target)]
    uncropped = layer.emit("ConvTranspose", *inputs, **attributes)
    return window(layer, uncropped, dict(enumerate(extents, 2)))


def _fully_connected(layer: Layer) -> Tensor:
    data, units = layer.floats(ranks=range(1, 7)), layer.integer("num_hidden", least=1)
    weight = layer.weight("weight", [units, None], data.dtype)
    bias = [] if layer.flag("no_bias", False) else [layer.weight("bias", [units], data.dtype)]
    width = weight.shape[1] or -1
    if layer.flag("flatten", True):
        return layer.emit("Gemm", flattened(layer, data, width), weight, *bias, transB=1)
    data = reshaped(layer, data, [*layer.writer.sizes(data)[:-1], width])
    product = layer.emit("MatMul", data, layer.emit("Transpose", weight))
    return layer.emit("Add", product, *bias) if bias else product


def _embedding(layer: Layer) -> Tensor:
    data = layer.take()
    rows, width = (layer.integer(key, least=1) for key in ("input_dim", "output_dim"))
    table = layer.weight("weight", [rows, width])
    layer.choice("dtype", ("float32", table.dtype), "")
    # MXNet's indices may be floats, and it moves those out of range to the nearest row.
    limits = (layer.writer.constant(limit, "int64") for limit in (0, rows - 1))
    indices = layer.emit("Clip", layer.emit("Cast", data, to=type_code("int64")), *limits)
    return layer.emit("Gather", table, indices)


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(("Convolution", "Convolution_v1"), _convolution),
    "Deconvolution": _deconvolution,
    "Embedding": _embedding,
    "FullyConnected": _fully_connected,
}
