"""Conv and ConvTranspose. Every way of giving the output's size becomes signed pads."""

from dataclasses import dataclass

from tvm import relax

from tvm_ext.errors import Error, warn
from tvm_ext.frontend.onnx.node import Node, common_dtype, static
from tvm_ext.frontend.onnx.operators.slicing import padded
from tvm_ext.frontend.onnx.registry import operator
from tvm_ext.ir import padding
from tvm_ext.ir.computed import larger, simplified
from tvm_ext.ir.signature import FLOATS
from tvm_ext.ir.tensors import Dim, Expr, along, describe, dims_of, is_static

AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


@dataclass(frozen=True)
class _Layer:
    """What both operators have in common, validated."""

    node: Node
    data: Expr
    weights: Expr
    groups: int
    out_channels: int
    sizes: list[Dim]
    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    pads: list[tuple[int, int]]
    auto_pad: str

    def finish(self, suffix: str, pads: list[tuple[Dim, Dim]], out_sizes: list[Dim]) -> Expr:
        if any(isinstance(size, int) and size < 1 for size in out_sizes):
            raise Error(f"the output would have the spatial size {describe(out_sizes)}")
        rank = len(self.kernel)
        # Kernels take static pads. Others are applied to the larger side in a step of their own.
        fixed = [pad if is_static(*pad) else (0, 0) for pad in pads]
        rest = [(0, 0), (0, 0), *((0, 0) if is_static(*pad) else pad for pad in pads)]
        result = getattr(relax.op.nn, f"conv{rank}d{suffix}")(
            self.data if suffix else padded(self.node, self.data, rest),
            self.weights,
            strides=self.strides,
            padding=[pad[side] for side in (0, 1) for pad in fixed],
            dilation=self.dilations,
            groups=self.groups,
        )
        if suffix and not all(is_static(*pad) for pad in pads):
            dims = [dims_of(self.data)[0], self.out_channels, *out_sizes]
            result = padded(
                self.node, self.node.emit(result), [(-a, -b) for a, b in rest], dims=dims
            )
        bias = self.node.optional(2)
        if bias is None:
            return result
        bias = self.node.conform(bias, [self.out_channels], "bias")
        return relax.op.add(result, along(bias, 1, rank + 2))


def _read(node: Node, transposed: bool) -> _Layer:
    data, weights = node.required(0, "data"), node.required(1, "weights")
    common_dtype([data, weights, node.optional(2)], FLOATS)
    dims, weight_dims = dims_of(data), static(dims_of(weights), "shape of the weights")
    rank = len(dims) - 2
    if not 1 <= rank <= 3:
        raise Error(f"the data's shape {describe(dims)} must have 1, 2 or 3 spatial axes")
    if len(weight_dims) != len(dims) or 0 in weight_dims:
        raise Error(
            f"weights of shape {describe(weight_dims)} do not fit data of shape {describe(dims)}"
        )
    first, second, *kernel = weight_dims
    groups = node.integer("group", 1)
    if groups < 1 or first % groups:
        side = "input" if transposed else "output"
        raise Error(f"the weights' {first} {side} channels are not divisible by group {groups}")
    in_channels, out_channels = (first, second * groups) if transposed else (second * groups, first)
    if isinstance(dims[1], int) and dims[1] != in_channels:
        raise Error(f"the data has {dims[1]} channels but the weights take {in_channels}")
    data = node.conform(data, [dims[0], in_channels, *dims[2:]], "data")
    if node.attributes.get("kernel_shape") and node.integers("kernel_shape", rank, 1) != kernel:
        raise Error(
            f"kernel_shape {node.integers('kernel_shape', rank, 1)} is not the weights' {kernel}"
        )
    pads = node.integers("pads", 2 * rank, 0)
    auto_pad = node.text("auto_pad", "NOTSET", (*AUTO_PADS, "")) or "NOTSET"
    if auto_pad != "NOTSET" and any(pads):
        raise Error(f"pads {pads} cannot be combined with auto_pad {auto_pad}")
    return _Layer(
        node,
        data,
        weights,
        groups,
        out_channels,
        dims[2:],
        kernel,
        node.integers("strides", rank, 1, least=1),
        node.integers("dilations", rank, 1, least=1),
        list(zip(pads[:rank], pads[rank:])),
        auto_pad,
    )


# Never folded: ONNX's evaluator does not check these, and gets some of their forms wrong.
@operator("Conv", folds=False)
def conv(node: Node) -> Expr:
    layer = _read(node, transposed=False)
    pads, out_sizes = [], []
    axes = zip(layer.sizes, layer.kernel, layer.strides, layer.dilations, layer.pads)
    for size, kernel, stride, dilation, pad in axes:
        if layer.auto_pad.startswith("SAME"):
            pad = same_pads(size, kernel, stride, dilation, layer.auto_pad == "SAME_UPPER")
        pads.append(pad)
        out_sizes.append((size + sum(pad) - padding.span(kernel, dilation)) // stride + 1)
    return layer.finish("", pads, out_sizes)


@operator("ConvTranspose", folds=False)
def conv_transpose(node: Node) -> Expr:
    layer = _read(node, transposed=True)
    wanted = _output_shape(layer)
    extras = node.integers("output_padding", len(layer.kernel), 0, least=0)
    pads, out_sizes = [], []
    for axis, (size, extra) in enumerate(zip(layer.sizes, extras)):
        kernel, stride, dilation = layer.kernel[axis], layer.strides[axis], layer.dilations[axis]
        if extra >= max(stride, dilation):
            raise Error(
                f"output_padding {extra} must be under the stride {stride} "
                f"or the dilation {dilation}"
            )
        full = padding.uncropped_size(size, kernel, stride, dilation) + extra
        begin, end = layer.pads[axis]
        if wanted:
            begin, end = _crop(full - wanted[axis], layer.auto_pad == "SAME_UPPER")
        elif layer.auto_pad.startswith("SAME"):
            excess = padding.span(kernel, dilation) + extra - stride
            begin, end = padding.crop(excess, layer.auto_pad == "SAME_UPPER")
            if excess < 0:
                warn(
                    "ConvTranspose with SAME padding and a kernel shorter than the stride: the "
                    "output has the specification's size, input * stride; ONNX Runtime's is less",
                )
        pads.append((begin, end - extra))
        out_sizes.append(wanted[axis] if wanted else simplified(full - begin - end))
    return layer.finish("_transpose", pads, out_sizes)


def _output_shape(layer: _Layer) -> list[int]:
    node, rank = layer.node, len(layer.kernel)
    given = node.attributes.get("output_shape")
    if not given:
        return []
    # Some exporters write the batch and the channels too.
    if isinstance(given, tuple) and len(given) == rank + 2:
        leading = [dims_of(layer.data)[0], layer.out_channels]
        if any(isinstance(size, int) and size != value for size, value in zip(leading, given)):
            raise Error(
                f"output_shape {list(given)} does not start with "
                f"batch and channels {describe(leading)}"
            )
        return node.integers("output_shape", rank + 2, 1, least=1)[2:]
    return node.integers("output_shape", rank, 1, least=1)


def _crop(excess: Dim, extra_at_end: bool) -> tuple[Dim, Dim]:
    """`padding.crop`, for an excess that may be symbolic."""
    begin = larger(excess // 2 if extra_at_end else excess - excess // 2, 0)
    return begin, simplified(excess - begin)


def same_pads(size: Dim, kernel: int, stride: int, dilation: int, upper: bool) -> tuple[Dim, Dim]:
    """Pads that leave ceil(size / stride) windows."""
    last_stride = 1 if stride == 1 else (size + stride - 1) % stride + 1
    return _crop(larger(padding.span(kernel, dilation) - last_stride, 0), upper)
