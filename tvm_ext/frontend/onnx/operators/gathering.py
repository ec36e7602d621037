"""Gather and GatherElements. TVM's converters need Python at run time if an axis is symbolic."""

from collections.abc import Callable

from tvm import relax

from tvm_ext.frontend.onnx import sizes
from tvm_ext.frontend.onnx.node import Node
from tvm_ext.frontend.onnx.registry import operator
from tvm_ext.ir.tensors import Expr, constant, dims_of, dtype_of, value_of


@operator("Gather")
def gather(node: Node) -> Expr:
    return _convert(node, relax.op.take)


@operator("GatherElements")
def gather_elements(node: Node) -> Expr:
    return _convert(node, relax.op.gather_elements)


def _convert(node: Node, gather: Callable[[Expr, Expr, int], Expr]) -> Expr:
    data, indices = node.required(0, "data"), node.required(1, "indices")
    (axis,) = node.axes([node.integer("axis", 0)], data.ty.ndim)
    values = value_of(indices)
    if values is None or (values < 0).any():
        extent = sizes.of([dims_of(data)[axis]], dtype_of(indices))
        extent = extent.tensor(node.builder) if isinstance(extent, sizes.Sizes) else extent
        wrapped = relax.op.add(indices, relax.op.reshape(extent, []))
        is_negative = relax.op.less(indices, constant(0, dtype_of(indices)))
        indices = relax.op.where(is_negative, wrapped, indices)
    return gather(data, indices, axis)
