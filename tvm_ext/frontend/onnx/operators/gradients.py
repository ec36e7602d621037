"""Operators that our backend of `torch.compile` writes for a backward pass. No file has them."""

from tvm_ext.frontend.graphs.writing import DOMAIN
from tvm_ext.frontend.onnx.node import Node
from tvm_ext.frontend.onnx.registry import operator
from tvm_ext.ir import gradients, primitives
from tvm_ext.ir.tensors import Expr, dims_of, dtype_of


@operator("FilterGradient", domain=DOMAIN, folds=False)
def of_filters(node: Node) -> Expr:
    small, large = node.tensors()
    rank, groups = small.ty.ndim - 2, node.integer("group", 1)
    sizes = (node.integers(name, rank, 1) for name in gradients.Geometry._fields[:-1])
    return gradients.of_filters(
        node.builder, small, large, gradients.Geometry._make([*sizes, groups])
    )


@operator("HeadGradients", domain=DOMAIN, folds=False)
def of_head(node: Node) -> list[Expr]:
    """Of the data, the weights and the bias, which are its first inputs.

    The others have for each row its label, its log-sum-exp and its loss's gradient.
    """
    tensors = node.tensors()
    rows = dims_of(tensors[0])[:1]
    tensors[3:] = (node.conform(x, rows, "rows") for x in tensors[3:])
    results = [(dims_of(x), dtype_of(x)) for x in tensors[:3]]
    smoothing = float(node.text("smoothing", None))  # as text, since a float would be rounded
    return primitives.call_for_several(
        node.builder, "head_gradients", tensors, results, smoothing=smoothing
    )
