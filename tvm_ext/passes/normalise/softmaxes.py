"""Recognises a softmax, or its logarithm, that is spelt out as ONNX's definition has it.

The kernel is quicker, and keeps the digits of a logarithm near zero.
"""

from tvm import relax

from tvm_ext.ir.tensors import Expr, has_shape
from tvm_ext.passes.graph import Graph, Rewriter, Var
from tvm_ext.passes.patterns import named, op


def _kept_axis(graph: Graph, reduced: Expr) -> int | None:
    """The one axis that a reduction runs along and keeps."""
    attrs = graph.value(reduced).attrs
    is_single = attrs.keepdims and attrs.axis is not None and len(attrs.axis) == 1
    return int(attrs.axis[0]) % reduced.ty.ndim if is_single else None


_X = named("x")
_SHIFTED = _X - op("max", _X).noting("axis", _kept_axis)
_POWERS = op("exp", _SHIFTED)
_TOTAL = op("sum", _POWERS).noting("axis", _kept_axis)
_SPELLINGS = [
    (_POWERS / _TOTAL, relax.op.nn.softmax),
    (_SHIFTED - op("log", _TOTAL), relax.op.nn.log_softmax),
]


def recognise(graph: Graph, bb: relax.BlockBuilder) -> Rewriter:
    def rewriter(var: Var) -> Expr | None:
        for pattern, operator in _SPELLINGS if graph.op(var) else ():
            if (found := pattern.match(graph, var)) and has_shape(var):
                return operator(found["x"], found["axis"])
        return None

    return rewriter
