"""Recognises a softmax, or its logarithm, that is spelt out as ONNX's definition has it.

The kernel is quicker, and keeps the digits of a logarithm near zero.
"""

from tvm import relax

from tvm_ext.ir.tensors import Expr, has_shape
from tvm_ext.passes.graph import Graph, Rewriter, Var


def recognise(graph: Graph, bb: relax.BlockBuilder) -> Rewriter:
    def operand(expr: Expr, op: str) -> Expr | None:
        while isinstance(graph.value(expr), relax.Var):
            expr = graph.value(expr)
        return graph.value(expr).args[0] if graph.op(expr) == op else None

    def axis_of(reduced: Expr) -> int | None:
        """The one axis that a reduction runs along and keeps."""
        while isinstance(graph.value(reduced), relax.Var):
            reduced = graph.value(reduced)
        attrs = graph.value(reduced).attrs
        is_single = attrs.keepdims and attrs.axis is not None and len(attrs.axis) == 1
        return int(attrs.axis[0]) % reduced.ty.ndim if is_single else None

    def rewriter(var: Var) -> Expr | None:
        op = graph.op(var)
        if op not in ("divide", "subtract") or not has_shape(var):
            return None
        first, second = graph.value(var).args
        total = second if op == "divide" else operand(second, "log")
        powers = operand(total, "sum")
        shifted = operand(powers, "exp")
        if shifted is None or not first.same_as(powers if op == "divide" else shifted):
            return None
        if (data := operand(shifted, "subtract")) is None or graph.op(shifted) != "subtract":
            return None
        peak = graph.value(shifted).args[1]
        if (source := operand(peak, "max")) is None or not source.same_as(data):
            return None
        if (axis := axis_of(total)) is None or axis != axis_of(peak):
            return None
        return (relax.op.nn.softmax if op == "divide" else relax.op.nn.log_softmax)(data, axis)

    return rewriter
