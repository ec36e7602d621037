"""Experimental operators that ONNX has dropped, and that old files still use."""

from tvm.relax import op

from tvm_ext.errors import Error
from tvm_ext.frontend.onnx.node import Node, common_dtype
from tvm_ext.frontend.onnx.operators import slicing
from tvm_ext.frontend.onnx.registry import operator
from tvm_ext.ir.signature import FLOATS
from tvm_ext.ir.tensors import Expr, constant, dims_of, reshape

operator("DynamicSlice")(slicing.slice_)


def _images(node: Node) -> Expr:
    data = node.required(0, "data")
    if data.ty.ndim != 4:
        raise Error(f"its input must have 4 axes, not {data.ty.ndim}")
    return data


@operator("ImageScaler")
def image_scaler(node: Node) -> Expr:
    data, bias = _images(node), node.attributes.get("bias", ())
    dtype, (batch, _, *sides) = common_dtype([data], FLOATS), dims_of(data)
    data = node.conform(data, [batch, len(bias), *sides], "data") if bias else data
    scaled = op.multiply(data, constant(node.real("scale", 1), dtype))
    return op.add(scaled, reshape(constant(bias, dtype), [len(bias), 1, 1])) if bias else scaled


@operator("Crop", folds=False)
def crop(node: Node) -> Expr:
    """`border` is left, top, right and bottom. `scale`, a height and a width, overrules two."""
    data, (left, top, right, bottom) = _images(node), node.integers("border", 4, 0, least=0)
    *outer, height, width = dims_of(data)
    sides = [height - top - bottom, width - left - right]
    if "scale" in node.attributes:
        sides = node.integers("scale", 2, 0, least=0)
    for first, count, size in zip((top, left), sides, (height, width)):
        node.require(first + count - size, "it reaches past the image")
    dims = [*outer, *map(node.as_size, sides)]
    return slicing.window(node, data, [0, 0, top, left], dims, [1] * 4)
