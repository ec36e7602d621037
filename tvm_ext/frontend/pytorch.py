"""A converter for TVM's `from_exported_program`, whose own refuses some transposed convolutions.

Those are the 3-D ones, and those whose `output_padding` is under only the dilation.
"""

from typing import Any

from tvm_ext.frontend.onnx.node import Node
from tvm_ext.frontend.onnx.operators import convolution
from tvm_ext.ir.tensors import Expr

__all__ = ["CONVERTERS"]

_OPSET = 22


def _convolution(call: Any, importer: Any) -> Expr:
    *inputs, strides, pads, dilations, transposed, extras, groups = importer.retrieve_args(call)
    rank = inputs[0].ty.ndim - 2

    def per_axis(values: list[int]) -> list[int]:
        return list(values) * (rank // len(values))

    attributes = {
        "dilations": per_axis(dilations),
        "group": groups,
        "output_padding": per_axis(extras),
        "pads": per_axis(pads) * 2,
        "strides": per_axis(strides),
    }
    node = Node(call.name, importer.block_builder, inputs, attributes, 1, _OPSET)
    emit = convolution.conv_transpose if transposed else convolution.conv
    return importer.block_builder.emit(emit(node), call.name)


CONVERTERS = {"convolution.default": _convolution}
