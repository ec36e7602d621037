"""Relay's convolutions, checked and emitted by the converters of ONNX's."""

import dataclasses
from collections.abc import Iterable
from numbers import Integral
from typing import Any

from tvm import relax

from tvm_ext.errors import Error
from tvm_ext.frontend.onnx.node import Node, static
from tvm_ext.frontend.onnx.operators import convolution
from tvm_ext.ir import tensors
from tvm_ext.ir.tensors import describe, dims_of, dtype_of
from tvm_ext.passes.normalise import layouts
from tvm_ext.relay import nd
from tvm_ext.relay.expr import Call, Expr

Ints = int | Iterable[int]


def integers(role: str, given: Any, *counts: int) -> list[int]:
    """`given` as a list of one of these lengths. A single number is repeated to the first."""
    values = list(given) if isinstance(given, Iterable) else [given] * counts[0]
    if len(values) not in counts or not all(isinstance(x, Integral) for x in values):
        raise Error(f"{role} must be {' or '.join(map(str, counts))} whole numbers, not {given!r}")
    return [int(x) for x in values]


class Convolution:
    """Takes the arguments of Relay's calls."""

    def __init__(
        self,
        rank: int,
        transposed: bool,
        *,
        strides: Ints,
        padding: Ints,
        dilation: Ints,
        groups: int,
        data_layout: str,
        kernel_layout: str,
        channels: int | None = None,
        kernel_size: Ints | None = None,
        out_layout: str | None = None,
        out_dtype: str | None = None,
        output_padding: Ints = 0,
    ) -> None:
        (self._groups,) = integers("groups", groups, 1)
        if self._groups < 1:
            raise Error(f"groups must be at least 1, not {groups}")
        self._rank, self._transposed = rank, transposed
        self._channels, self._dtype = channels, out_dtype
        self._kernel = None if kernel_size is None else integers("kernel_size", kernel_size, rank)
        pads = integers("padding", padding, rank, 2 * rank)
        self._attributes = {
            "dilations": integers("dilation", dilation, rank),
            "group": self._groups,
            "output_padding": integers("output_padding", output_padding, rank),
            "pads": pads * (2 * rank // len(pads)),
            "strides": integers("strides", strides, rank),
        }
        self._data, self._weights, self._out = layouts.of_convolution(
            rank, self._transposed, data_layout, kernel_layout, out_layout or data_layout
        )

    def call(self, data: Expr, weight: Expr) -> Expr:
        name = f"nn.conv{self._rank}d{'_transpose' * self._transposed}"
        return Call(name, [data, weight], self.convert, self._weight_shape)

    def _weight_shape(self, node: Node) -> list[int]:
        if self._channels is None or self._kernel is None:
            raise Error("a weight with no shape needs channels and kernel_size")
        data = self._data.read(node.builder, node.inputs[0])
        (whole,), split = static(dims_of(data)[1:2], "number of channels"), int(self._channels)
        if not self._transposed:
            whole, split = split, whole
        return self._weights.dims([whole, split // self._groups, *self._kernel])

    def convert(self, node: Node) -> tensors.Expr:
        bb = node.builder
        data, weights = (x.read(bb, y) for x, y in zip((self._data, self._weights), node.inputs))
        first, second, *kernel = static(dims_of(weights), "shape of the weights")
        if not self._transposed and 1 < self._groups == first == dims_of(data)[1]:
            # Relay gives a depthwise layer's multiplier as the second axis.
            first, second = first * second, 1
            weights = bb.normalize(tensors.reshape(weights, [first, second, *kernel]))
        channels = second * self._groups if self._transposed else first
        if self._channels not in (None, channels) or self._kernel not in (None, kernel):
            raise Error(
                f"weights of shape {describe(dims_of(node.inputs[1]))} have "
                f"{channels} output channels and a kernel of {kernel}, not channels="
                f"{self._channels} and kernel_size={self._kernel}"
            )
        inputs = [data, weights]
        if self._dtype:
            dtype = nd.dtype_name(self._dtype)
            inputs = [
                x if dtype_of(x) == dtype else bb.emit(relax.op.astype(x, dtype)) for x in inputs
            ]
        emit = convolution.conv_transpose if self._transposed else convolution.conv
        result = emit(dataclasses.replace(node, inputs=inputs, attributes=self._attributes))
        return self._out.write(bb, bb.emit(result))
