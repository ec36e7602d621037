"""Relay's convolutions, checked and emitted by the converters of ONNX's."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from tvm import relax

from tvm_ext import tensors
from tvm_ext.errors import Error
from tvm_ext.frontend import convolution
from tvm_ext.frontend.node import Node, static
from tvm_ext.passes import layouts
from tvm_ext.relay import nd
from tvm_ext.relay.expr import Call, Expr
from tvm_ext.tensors import describe, dims_of, dtype_of

Ints = int | Iterable[int]


def integers(role: str, given: Any, *counts: int) -> list[int]:
    """`given` as a list of one of these lengths. A single number is repeated to the first."""
    values = list(given) if isinstance(given, Iterable) else [given] * counts[0]
    if len(values) not in counts or not all(isinstance(x, Integral) for x in values):
        raise Error(f"{role} must be {' or '.join(map(str, counts))} whole numbers, not {given!r}")
    return [int(x) for x in values]


@dataclass
class Convolution:
    """Its fields are the arguments of Relay's calls."""

    rank: int
    transposed: bool
    strides: Ints
    padding: Ints
    dilation: Ints
    groups: int
    channels: int | None
    kernel_size: Ints | None
    data_layout: str
    kernel_layout: str
    out_layout: str | None
    out_dtype: str | None
    output_padding: Ints = 0

    def __post_init__(self) -> None:
        rank, size = self.rank, self.kernel_size
        if not isinstance(self.groups, Integral) or self.groups < 1:
            raise Error(f"groups must be a positive whole number, not {self.groups!r}")
        self._kernel = None if size is None else integers("kernel_size", size, rank)
        pads = integers("padding", self.padding, rank, 2 * rank)
        self._attributes = {
            "dilations": integers("dilation", self.dilation, rank),
            "group": int(self.groups),
            "output_padding": integers("output_padding", self.output_padding, rank),
            "pads": pads * (2 * rank // len(pads)),
            "strides": integers("strides", self.strides, rank),
        }
        names = self.data_layout, self.kernel_layout, self.out_layout or self.data_layout
        self._data, self._weights, self._out = layouts.of_convolution(rank, self.transposed, *names)

    def call(self, data: Expr, weight: Expr) -> Expr:
        name = f"nn.conv{self.rank}d{'_transpose' * self.transposed}"
        return Call(name, [data, weight], self.convert, self._weight_shape)

    def _weight_shape(self, node: Node) -> list[int]:
        if self.channels is None or self._kernel is None:
            raise Error("a weight with no shape needs channels and kernel_size")
        data = self._data.read(node.builder, node.inputs[0])
        (whole,), split = static(dims_of(data)[1:2], "number of channels"), int(self.channels)
        if not self.transposed:
            whole, split = split, whole
        return self._weights.dims([whole, split // int(self.groups), *self._kernel])

    def convert(self, node: Node) -> tensors.Expr:
        bb = node.builder
        data, weights = (x.read(bb, y) for x, y in zip((self._data, self._weights), node.inputs))
        first, second, *kernel = static(dims_of(weights), "shape of the weights")
        if not self.transposed and 1 < self.groups == first == dims_of(data)[1]:
            # Relay gives a depthwise layer's multiplier as the second axis.
            first, second = first * second, 1
            weights = bb.normalize(tensors.reshape(weights, [first, second, *kernel]))
        channels = second * self.groups if self.transposed else first
        if self.channels not in (None, channels) or self._kernel not in (None, kernel):
            raise Error(
                f"{self.kernel_layout} weights of shape {describe(dims_of(node.inputs[1]))} have "
                f"{channels} output channels and a kernel of {kernel}, not channels="
                f"{self.channels} and kernel_size={self._kernel}"
            )
        inputs = [data, weights]
        if self.out_dtype:
            dtype = nd.dtype_name(self.out_dtype)
            inputs = [
                x if dtype_of(x) == dtype else bb.emit(relax.op.astype(x, dtype)) for x in inputs
            ]
        emit = convolution.conv_transpose if self.transposed else convolution.conv
        result = emit(dataclasses.replace(node, inputs=inputs, attributes=self._attributes))
        return self._out.write(bb, bb.emit(result))
