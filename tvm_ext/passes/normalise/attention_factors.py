"""Lets an attention read its queries and keys where they lie, as PyTorch's exporters prevent.

They transpose the keys between two reshapes, and scale both factors before the product.
"""

from tvm import relax

from tvm_ext.ir.tensors import Expr, constant, dims_of, dtype_of, emit_named, has_shape, same_dim
from tvm_ext.passes.graph import Graph, Rewriter, Var
from tvm_ext.passes.patterns import named, op, scalar

_SCALED = named("x") * scalar("scale")
_TURNED = op("reshape", op("permute_dims", op("reshape", named("x"))))
_STEPS_TO_SOFTMAX = 3  # a scale and two masks


def simplify(graph: Graph, bb: relax.BlockBuilder) -> Rewriter:
    def rewriter(var: Var) -> Expr | None:
        if graph.op(var) != "matmul" or not has_shape(var) or not _are_scores(graph, var):
            return None
        factors, scale, call = [], 1.0, graph.value(var)
        for factor in call.args:
            found = _SCALED.match(graph, factor) if graph.has_one_user(factor) else None
            if found and 0 < abs(found["scale"]) <= 1 and found["x"].ty.ndim == factor.ty.ndim:
                factor, scale = found["x"], scale * found["scale"]
            factors.append(_plainly_transposed(graph, bb, factor))
        if all(a.same_as(b) for a, b in zip(factors, call.args)):
            return None
        product = emit_named(bb, relax.op.matmul(*factors), graph.names[var])
        return relax.op.multiply(product, constant(scale, "float32"))

    return rewriter


def _are_scores(graph: Graph, var: Var) -> bool:
    if any(not has_shape(x) or dtype_of(x) != "float32" for x in (var, *graph.value(var).args)):
        return False
    for _ in range(_STEPS_TO_SOFTMAX + 1):
        if not graph.has_one_user(var):
            return False
        var = graph.users[var][0]
        if graph.op(var) not in ("add", "divide", "multiply", "subtract", "where"):
            break
    return graph.op(var) == "nn.softmax"


def _plainly_transposed(graph: Graph, bb: relax.BlockBuilder, factor: Expr) -> Expr:
    """If its leading axes were only merged for a transpose of the last two."""
    found = _TURNED.match(graph, factor)
    if not found or not all(map(has_shape, [found["x"], *found.members])):
        return factor
    source, turned = found["x"], graph.value(factor).args[0]
    axes, rank = graph.value(turned).attrs.axes, source.ty.ndim
    if axes is None or [*map(int, axes)] != [0, 2, 1] or rank != factor.ty.ndim or rank < 3:
        return factor
    *outer, rows, columns = dims_of(source)
    pairs = zip([*outer, columns, rows, columns, rows], [*dims_of(factor), *dims_of(turned)[1:]])
    if not all(same_dim(a, b) for a, b in pairs):
        return factor
    order = [*range(rank - 2), rank - 1, rank - 2]
    return emit_named(bb, relax.op.permute_dims(source, order), graph.names[factor])
