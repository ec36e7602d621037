"""Gives a product with quantised weights, and data that is not, to a kernel that reads them so."""

import tvm
from tvm import relax

from tvm_ext.ir import blocks, primitives
from tvm_ext.ir.tensors import Expr, dims_of, dtype_of, has_shape, is_static, reshape
from tvm_ext.passes.graph import Graph, Rewriter, Var
from tvm_ext.passes.patterns import named, op

_WORD_BITS = 32
_LEVELS = op("astype", named("levels"))
_BY_COLUMN = _LEVELS * named("scales") | (_LEVELS - named("zeros")) * named("scales")
_FEWEST_WEIGHTS = 1 << 12


def recognise(mod: tvm.IRModule, graph: Graph, bb: relax.BlockBuilder) -> Rewriter:
    def rewriter(var: Var) -> Expr | None:
        if graph.op(var) != "matmul" or not has_shape(var) or dtype_of(var) != "float32":
            return None
        data, weights = graph.value(var).args
        if graph.is_constant(data) or not graph.is_constant(weights) or weights.ty.ndim != 2:
            return None
        if given := blocks.parameters_of(mod, graph.value(weights)):
            tensors = list(graph.value(weights).args[1].fields)
            if given["block"] % (_WORD_BITS // given["bits"]):
                return None
        elif found := _bytes(graph, bb, weights):
            tensors, given = found, {"bits": 8, "block": 0, "table": []}
        else:
            return None
        return primitives.call(
            bb, "narrow_product", [data, *tensors], dims_of(var), "float32", **given
        )

    return rewriter


def _bytes(graph: Graph, bb: relax.BlockBuilder, weights: Var) -> list[Expr] | None:
    """Bytes with a scale for each column or for all, as one block of each column."""
    found, (depth, columns) = _BY_COLUMN.match(graph, weights), dims_of(weights)
    if not found or not is_static(depth, columns) or depth * columns < _FEWEST_WEIGHTS:
        return None
    levels = found["levels"]
    parameters = [found[x] for x in ("scales", "zeros") if x in found.names]
    if dtype_of(levels) not in ("int8", "uint8") or dims_of(levels) != [depth, columns]:
        return None
    if any(dims_of(x) not in ([], [1], [1, 1], [columns], [1, columns]) for x in parameters):
        return None
    scales, *zeros = (
        reshape(bb.normalize(relax.op.broadcast_to(x, [1, columns])), [columns, 1])
        for x in parameters
    )
    shift = relax.const(128.0 * (dtype_of(levels) == "int8"))
    unsigned = relax.op.astype(relax.op.add(relax.op.astype(levels, "float32"), shift), "uint8")
    zero = relax.op.add(zeros[0], shift) if zeros else relax.op.broadcast_to(shift, [columns, 1])
    return [bb.emit(x) for x in (relax.op.permute_dims(unsigned), scales, zero)]
