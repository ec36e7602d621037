"""Undoes the flattening around a linear layer, which would keep its activation out of the kernel.

Gemm takes only matrices, so exporters write reshape(Gemm(reshape(x), w, bias)).
"""

from tvm import relax

from tvm_ext.ir.tensors import Expr, dims_of, emit_named, has_shape, same_dim
from tvm_ext.passes.graph import Graph, Rewriter, Var


def unflatten(graph: Graph, bb: relax.BlockBuilder) -> Rewriter:
    def operands(var: Expr, op: str) -> list[Expr]:
        is_private = graph.op(var) == op and graph.has_one_user(var)
        args = list(graph.value(var).args) if is_private else []
        return args if all(map(has_shape, args)) else []

    def rewriter(var: Var) -> Expr | None:
        if graph.op(var) != "reshape" or not has_shape(var) or var.ty.ndim < 3:
            return None
        total = graph.value(var).args[0]
        product, bias = operands(total, "add") or (total, None)
        factors = operands(product, "matmul")
        if [x.ty.ndim for x in factors] != [2, 2] or graph.op(factors[0]) != "reshape":
            return None
        flat, weights = factors
        data, (depth, columns) = graph.value(flat).args[0], dims_of(weights)
        if not has_shape(data) or data.ty.ndim != var.ty.ndim:
            return None
        pairs = [*zip(dims_of(data), [*dims_of(var)[:-1], depth]), (dims_of(var)[-1], columns)]
        if bias is not None:
            pairs.append((dims_of(bias)[0], columns) if bias.ty.ndim == 1 else (0, 1))
        if not all(same_dim(*pair) for pair in pairs):
            return None
        call = graph.value(product)
        result = emit_named(
            bb, type(call)(call.op, [data, weights], call.attrs), graph.names[product]
        )
        return (
            result
            if bias is None
            else emit_named(bb, relax.op.add(result, bias), graph.names[total])
        )

    return rewriter
