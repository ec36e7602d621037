"""Has a matrix product, or a sum of them, write its result transposed. It saves a launch.

A CPU's products write rows best, so there only an attention does it.
"""

import itertools
from collections.abc import Sequence

from tvm import relax

from tvm_ext.ir.equation import spare_labels
from tvm_ext.ir.tensors import Expr, dims_of, dtype_of, emit_named, has_shape, same_dim
from tvm_ext.passes.graph import Graph, Rewriter, Var


def absorb(graph: Graph, bb: relax.BlockBuilder, only_attention: bool) -> Rewriter:
    def can_turn(var: Expr) -> bool:
        if graph.op(var) not in ("add", "matmul") or not graph.has_one_user(var):
            return False
        args = graph.value(var).args
        if not all(map(has_shape, [var, *args])) or graph.is_constant(var):
            return False
        if graph.op(var) == "matmul":
            is_plain = all(x.ty.ndim > 1 and dtype_of(x) == dtype_of(var) for x in args)
            is_plain &= not only_attention or graph.op(args[0]) in ("nn.softmax", "where")
            return is_plain and "float" in dtype_of(var) and _agree(*map(dims_of, args))
        return all(x.ty.ndim == var.ty.ndim and can_turn(x) for x in args)

    def turned(var: Var, order: Sequence[int]) -> Expr:
        args = list(graph.value(var).args)
        if graph.op(var) == "add":
            return emit_named(bb, relax.op.add(*(turned(x, order) for x in args)), graph.names[var])
        summed, *result = itertools.islice(spare_labels(), var.ty.ndim + 1)
        terms = [*result[:-1], summed], [*result[:-2], summed, result[-1]]
        given = ",".join("".join(term[-x.ty.ndim :]) for term, x in zip(terms, args))
        equation = f"{given}->{''.join(result[axis] for axis in order)}"
        return emit_named(bb, relax.op.einsum(args, equation), graph.names[var])

    def rewriter(var: Var) -> Expr | None:
        call = graph.value(var)
        if graph.op(var) != "permute_dims" or call.attrs.axes is None or not can_turn(call.args[0]):
            return None
        return turned(call.args[0], [int(axis) for axis in call.attrs.axes])

    return rewriter


def _agree(left: list[Expr], right: list[Expr]) -> bool:
    """Whether an einsum is sure to infer the sizes that the product has."""
    pairs = zip(left[-3::-1], right[-3::-1])
    return same_dim(left[-1], right[-2]) and all(
        same_dim(a, b) or same_dim(a, 1) or same_dim(b, 1) for a, b in pairs
    )
