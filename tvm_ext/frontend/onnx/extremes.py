"""How far a tensor's values reach on each side of zero."""

import math
from collections.abc import Callable, Sequence

from tvm import te, tirx

from tvm_ext.frontend.onnx.node import Node
from tvm_ext.ir.tensors import Expr, as_expr, dims_of, reshape


def reach(node: Node, tensor: Expr) -> Expr:
    """The largest value and the negative of the least, or zeros where those are smaller."""
    *outer, length = dims_of(tensor) or [1]
    rows = math.prod(outer)

    def in_row(index: Sequence[Expr], x: Expr) -> Expr:
        side, row = index
        return _largest(x.shape[1], lambda n: tirx.Select(side < 1, x[row, n], -x[row, n]))

    def overall(index: Sequence[Expr], x: Expr) -> Expr:
        return _largest(x.shape[1], lambda n: x[index[0], n])

    # Rows first, which threads can share.
    each = node.compute([2, rows], in_row, reshape(tensor, [rows, length]))
    return node.compute([2], overall, each)


def _largest(count: Expr, value_at: Callable[[Expr], Expr]) -> Expr:
    """TVM writes no result for an empty loop, so the loop has at least one turn."""
    turn = te.reduce_axis((as_expr(0), tirx.max(count, as_expr(1))), "turn")
    value = value_at(turn)
    zero = tirx.const(0, str(value.ty))
    larger = te.comm_reducer(lambda a, b: tirx.max(a, b), lambda dtype: zero)
    return larger(tirx.if_then_else(turn < count, value, zero), axis=turn)
