"""Recognises (x - mean) / sqrt(variance + epsilon), as `decompose` and exporters spell it."""

import math
from typing import Any, NamedTuple

from tvm import relax

from tvm_ext.ir.tensors import Expr, SizeNames, has_shape, value_of
from tvm_ext.passes.graph import Graph, Var
from tvm_ext.passes.normalise.decompose import is_average
from tvm_ext.problems import Normalisation, nominal

# A row goes to one thread and along the lanes. Otherwise separate sums are quicker.
_SHORT_ROW, _LONG_ROW, _FEW_ROWS = 8, 1 << 16, 4


class Found(NamedTuple):
    problem: Normalisation
    data: Expr
    parts: list[Var]


def recognise(graph: Graph, var: Var, names: SizeNames) -> Found | None:
    call = graph.value(var)
    parts, others = list[Var](), list[Var]()

    def unaliased(expr: Expr) -> Expr:
        while expr is not None and isinstance(graph.value(expr), relax.Var):
            others.append(expr)
            expr = graph.value(expr)
        return expr

    def args(expr: Expr, op: str, count: int = 2) -> list[Any]:
        expr = unaliased(expr)
        if expr is None or graph.op(expr) != op:
            return [None] * count
        parts.append(expr)
        return list(graph.value(expr).args)

    def averaged(expr: Expr) -> tuple[Expr, int | None]:
        """What `expr` is the mean of, and the first of the trailing axes that it is taken over."""
        expr = unaliased(expr)
        total, count = args(expr, "divide")
        if count is not None and graph.op(count) == "call_tir":
            others.append(count)
        (data,) = args(total, "sum", 1)
        if (
            data is None
            or graph.op(total) != "sum"
            or not is_average(graph, expr)
            or not graph.value(total).attrs.keepdims
        ):
            return None, None
        axes = sorted(int(axis) % data.ty.ndim for axis in graph.value(total).attrs.axis)
        return data, axes[0] if axes and axes == list(range(axes[0], data.ty.ndim)) else None

    def centred(expr: Expr) -> tuple[Expr, int | None]:
        data, mean = args(expr, "subtract")
        source, axis = averaged(mean)
        return data, axis if source is not None and source.same_as(data) else None

    data, axis = centred(call.args[0])
    variance, epsilon = args(args(call.args[1], "sqrt", 1)[0], "add")
    squares, over = averaged(variance)
    factors = [centred(factor) for factor in args(squares, "multiply")]
    if (
        axis is None
        or over != axis
        or not has_shape(data)
        or any(n != axis or not x.same_as(data) for x, n in factors)
    ):
        return None
    value, shape = value_of(epsilon), names.spec(var).shape
    if value is None or value.size != 1 or len(shape) != data.ty.ndim or 0 in shape:
        return None
    rows, length = (math.prod(nominal(n, 64) for n in x) for x in (shape[:axis], shape[axis:]))
    inner = {*parts, *others, var}
    is_shared = any(graph.escapes(x) or not {*graph.users[x]} <= inner for x in inner - {var})
    if is_shared or length < _SHORT_ROW or (rows < _FEW_ROWS and length > _LONG_ROW):
        return None
    problem = Normalisation(names.spec(var), axis, float(value.item()))
    return Found(problem, data, list(dict.fromkeys(parts)))
