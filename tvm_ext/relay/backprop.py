"""TensorFlow's gradients of a convolution with respect to its input: transposed convolutions."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from tvm_ext.errors import Error, choices
from tvm_ext.frontend.onnx.node import Node, static
from tvm_ext.ir import padding as borders
from tvm_ext.ir import tensors
from tvm_ext.ir.tensors import describe, dims_of
from tvm_ext.relay.convolutions import Convolution, integers
from tvm_ext.relay.expr import Call, Constant, Expr


def conv2d_backprop_input(
    input_sizes: Sequence[int] | Constant,
    filter: Expr,
    out_backprop: Expr,
    strides: Sequence[int],
    padding: str,
    use_cudnn_on_gpu: bool = True,
    explicit_paddings: Sequence[int] = (),
    data_format: str = "NHWC",
    dilations: Sequence[int] = (1, 1, 1, 1),
) -> Expr:
    """`tf.raw_ops.Conv2DBackpropInput`."""
    layer = _Layer("HW", input_sizes, strides, padding, explicit_paddings, data_format, dilations)
    return Call("nn.conv2d_backprop_input", [out_backprop, filter], layer.convert)


def conv3d_backprop_input_v2(
    input_sizes: Sequence[int] | Constant,
    filter: Expr,
    out_backprop: Expr,
    strides: Sequence[int],
    padding: str,
    data_format: str = "NDHWC",
    dilations: Sequence[int] = (1, 1, 1, 1, 1),
) -> Expr:
    """`tf.raw_ops.Conv3DBackpropInputV2`."""
    layer = _Layer("DHW", input_sizes, strides, padding, (), data_format, dilations)
    return Call("nn.conv3d_backprop_input_v2", [out_backprop, filter], layer.convert)


class _Layer:
    def __init__(
        self,
        axes: str,
        sizes: Any,
        strides: Sequence[int],
        padding: str,
        explicit: Sequence[int],
        layout: str,
        dilations: Sequence[int],
    ) -> None:
        modes = ["SAME", "VALID", "EXPLICIT"][: 3 if axes == "HW" else 2]
        options = ("data_format", layout, [f"N{axes}C", f"NC{axes}"]), ("padding", padding, modes)
        for role, value, allowed in options:
            if value not in allowed:
                raise Error(f"{role} cannot be {value!r}: {choices(str(value), allowed)}")
        self._axes, self._layout, self._is_same = axes, layout, padding == "SAME"
        self._strides = self._spatial("strides", strides, 1)
        self._dilations = self._spatial("dilations", dilations, 1)
        pads = [0] * 2 * len(layout)
        if padding == "EXPLICIT":
            pads = integers("explicit_paddings", explicit, len(pads))
        elif len(explicit):
            raise Error(f"explicit_paddings needs the padding 'EXPLICIT', not {padding!r}")
        self._pads = list(zip(*(self._spatial("explicit_paddings", pads[n::2], 0) for n in (0, 1))))
        if isinstance(sizes, Expr) and not isinstance(sizes, Constant):
            raise Error("input_sizes must be a list or a relay.const")
        sizes = sizes.data.numpy() if isinstance(sizes, Constant) else sizes
        sizes = integers("input_sizes", sizes, len(layout), len(axes))
        self._sizes = dict(zip(layout if len(sizes) == len(layout) else axes, sizes))

    def _spatial(self, role: str, given: Sequence[int], neutral: int) -> list[int]:
        values = dict(zip(self._layout, integers(role, given, len(self._layout))))
        if {values["N"], values["C"]} != {neutral} or min(values.values()) < neutral:
            raise Error(
                f"{role} in {self._layout} must be {neutral} for the batch and the channels, "
                f"and no less elsewhere, not {list(values.values())}"
            )
        return [values[axis] for axis in self._axes]

    def convert(self, node: Node) -> tensors.Expr:
        gradient, weights = node.inputs
        layout, shape = self._layout, static(dims_of(weights), "shape of the filter")
        if not len(dims_of(gradient)) == len(shape) == len(layout) or 0 in shape:
            raise Error(f"the filter and out_backprop must have {len(layout)} axes, none empty")
        *kernel, in_channels, out_channels = shape
        channels = self._sizes.get("C", in_channels)
        if channels < 1 or channels % in_channels:
            raise Error(f"the filter's {in_channels} input channels do not divide {channels}")
        expected: dict[str, Any] = {
            "N": self._sizes.get("N", dims_of(gradient)[0]),
            "C": out_channels,
        }
        begins, ends = [], []
        layers = zip(self._axes, kernel, self._strides, self._dilations, self._pads)
        for axis, taps, stride, dilation, pads in layers:
            size = self._sizes[axis]
            if self._is_same:
                pads = borders.same_pads(size % stride, taps, stride, dilation, upper=True)
            expected[axis] = (size + sum(pads) - borders.span(taps, dilation)) // stride + 1
            if expected[axis] < 1:
                raise Error(f"a filter of {describe(kernel)} does not fit in the size {size}")
            # Inputs that no window of the convolution reached have a gradient of zero.
            full = borders.uncropped_size(expected[axis], taps, stride, dilation)
            begins.append(pads[0])
            ends.append(full - pads[0] - size)
        gradient = node.conform(gradient, [expected[axis] for axis in layout], "out_backprop")
        layer = Convolution(
            len(kernel),
            transposed=True,
            strides=self._strides,
            padding=begins + ends,
            dilation=self._dilations,
            groups=channels // in_channels,
            data_layout=layout,
            kernel_layout=f"{self._axes}OI",
        )
        return layer.convert(dataclasses.replace(node, inputs=[gradient, weights]))
