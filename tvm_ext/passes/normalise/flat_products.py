"""Undoes the flattening around a linear layer, which would keep its activation out of the kernel.

Gemm takes only matrices, so exporters write reshape(Gemm(reshape(x), w, bias)).
"""

from tvm import relax

from tvm_ext.ir.tensors import Expr, dims_of, emit_named, has_shape, same_dim
from tvm_ext.passes.graph import Graph, Rewriter, Var
from tvm_ext.passes.patterns import named, op


def _is_matrix(graph: Graph, tensor: Expr) -> bool:
    return has_shape(tensor) and tensor.ty.ndim == 2


_FLAT = op("reshape", named("data")).where(_is_matrix)
_PRODUCT = op("matmul", _FLAT, named("weights").where(_is_matrix)).where(Graph.has_one_user)
_PRODUCT = _PRODUCT.noting("product")
_BIASED = (_PRODUCT + named("bias")).where(Graph.has_one_user).noting("total")
_LAYER = op("reshape", _BIASED | _PRODUCT)


def unflatten(graph: Graph, bb: relax.BlockBuilder) -> Rewriter:
    def rewriter(var: Var) -> Expr | None:
        found = _LAYER.match(graph, var)
        if found is None or not has_shape(var) or var.ty.ndim < 3:
            return None
        data, weights, product, bias = map(found.get, ("data", "weights", "product", "bias"))
        depth, columns = dims_of(weights)
        if not has_shape(data) or data.ty.ndim != var.ty.ndim:
            return None
        pairs = [*zip(dims_of(data), [*dims_of(var)[:-1], depth]), (dims_of(var)[-1], columns)]
        if bias is not None:
            pairs.append(
                (dims_of(bias)[0], columns) if has_shape(bias) and bias.ty.ndim == 1 else (0, 1)
            )
        if not all(same_dim(*pair) for pair in pairs):
            return None
        call = graph.value(product)
        result = emit_named(
            bb, type(call)(call.op, [data, weights], call.attrs), graph.names[product]
        )
        return (
            result
            if bias is None
            else emit_named(bb, relax.op.add(result, bias), graph.names[found["total"]])
        )

    return rewriter
