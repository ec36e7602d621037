"""`relay.nn`, with Relay's argument names, order and defaults."""

import dataclasses
from typing import Any

from tvm import relax

from tvm_ext.frontend.onnx.node import Node, common_dtype
from tvm_ext.frontend.onnx.operators import losses
from tvm_ext.ir import tensors
from tvm_ext.ir.signature import FLOATS, INTEGERS
from tvm_ext.relay import missing
from tvm_ext.relay.backprop import conv2d_backprop_input, conv3d_backprop_input_v2
from tvm_ext.relay.convolutions import Convolution, Ints
from tvm_ext.relay.expr import Call, Expr

__all__ = [
    "bias_add",
    "conv1d_transpose",
    "conv2d",
    "conv2d_backprop_input",
    "conv2d_transpose",
    "conv3d_backprop_input_v2",
    "conv3d_transpose",
    "log_softmax",
    "nll_loss",
    "relu",
]
__getattr__ = missing.refusing("relay.nn", __all__)


def _convolution(rank: int, data: Expr, weight: Expr, **arguments: Any) -> Expr:
    return Convolution(rank, "output_padding" in arguments, **arguments).call(data, weight)


def conv2d(
    data: Expr,
    weight: Expr,
    strides: Ints = (1, 1),
    padding: Ints = (0, 0),
    dilation: Ints = (1, 1),
    groups: int = 1,
    channels: int | None = None,
    kernel_size: Ints | None = None,
    data_layout: str = "NCHW",
    kernel_layout: str = "OIHW",
    out_layout: str = "",
    out_dtype: str = "",
) -> Expr:
    return _convolution(2, **locals())


def conv1d_transpose(
    data: Expr,
    weight: Expr,
    strides: Ints = (1,),
    padding: Ints = (0,),
    dilation: Ints = (1,),
    groups: int = 1,
    channels: int | None = None,
    kernel_size: Ints | None = None,
    data_layout: str = "NCW",
    kernel_layout: str = "IOW",
    out_layout: str = "",
    output_padding: Ints = (0,),
    out_dtype: str = "",
) -> Expr:
    return _convolution(1, **locals())


def conv2d_transpose(
    data: Expr,
    weight: Expr,
    strides: Ints = (1, 1),
    padding: Ints = (0, 0),
    dilation: Ints = (1, 1),
    groups: int = 1,
    channels: int | None = None,
    kernel_size: Ints | None = None,
    data_layout: str = "NCHW",
    kernel_layout: str = "IOHW",
    out_layout: str = "",
    output_padding: Ints = (0, 0),
    out_dtype: str = "",
) -> Expr:
    return _convolution(2, **locals())


def conv3d_transpose(
    data: Expr,
    weight: Expr,
    strides: Ints = (1, 1, 1),
    padding: Ints = (0, 0, 0),
    dilation: Ints = (1, 1, 1),
    groups: int = 1,
    channels: int | None = None,
    kernel_size: Ints | None = None,
    data_layout: str = "NCDHW",
    kernel_layout: str = "IODHW",
    out_layout: str = "",
    output_padding: Ints = (0, 0, 0),
    out_dtype: str = "",
) -> Expr:
    return _convolution(3, **locals())


def _size_along(node: Node, axis: int) -> list[tensors.Dim]:
    dims = tensors.dims_of(node.inputs[0])
    return [dims[node.axes([axis], len(dims))[0]]]


def bias_add(data: Expr, bias: Expr, axis: int = 1) -> Expr:
    def convert(node: Node) -> tensors.Expr:
        common_dtype(node.inputs, FLOATS + INTEGERS)
        vector = node.conform(node.inputs[1], _size_along(node, axis), "bias")
        values = node.required(0, "data")
        return relax.op.add(values, tensors.along(vector, axis, values.ty.ndim))

    return Call("nn.bias_add", [data, bias], convert, lambda node: _size_along(node, axis))


def relu(data: Expr) -> Expr:
    return Call("nn.relu", [data], lambda node: relax.op.nn.relu(node.inputs[0]))


def log_softmax(data: Expr, axis: int = -1) -> Expr:
    return Call("nn.log_softmax", [data], lambda x: relax.op.nn.log_softmax(x.inputs[0], axis))


def nll_loss(
    predictions: Expr,
    targets: Expr,
    weights: Expr,
    reduction: str = "mean",
    ignore_index: int = -100,
) -> Expr:
    """`predictions` are log-probabilities, with the classes along axis 1 or as the only axis."""

    def convert(node: Node) -> tensors.Expr:
        scores, given, vector = (node.required(n, "data") for n in range(3))
        is_single = scores.ty.ndim == 1
        if is_single:
            views = (
                (scores, [1, *tensors.dims_of(scores)]),
                (node.conform(given, [], "targets"), [1]),
            )
            scores, given = (node.builder.normalize(tensors.reshape(*view)) for view in views)
        options = {"reduction": reduction, "ignore_index": int(ignore_index)}
        batch = dataclasses.replace(node, inputs=[scores, given, vector], attributes=options)
        loss = node.builder.normalize(losses.negative_log_likelihood(batch))
        return tensors.reshape(loss, []) if is_single else loss

    def weight_shape(node: Node) -> list[tensors.Dim]:
        return _size_along(node, min(1, node.required(0, "data").ty.ndim - 1))

    return Call("nn.nll_loss", [predictions, targets, weights], convert, weight_shape)
