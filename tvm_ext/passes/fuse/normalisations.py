"""Recognises (x - mean) / sqrt(variance + epsilon), as `decompose` and exporters spell it."""

import math
from typing import Any, NamedTuple

from tvm import relax

from tvm_ext.ir.tensors import Expr, SizeNames, has_shape, value_of
from tvm_ext.passes.graph import Graph, Var
from tvm_ext.passes.normalise.decompose import is_average
from tvm_ext.problems import ColumnNormalisation, Normalisation, TensorSpec, nominal

# A row goes to one thread and along the lanes. Otherwise separate sums are quicker.
_SHORT_ROW, _LONG_ROW, _FEW_ROWS = 8, 1 << 16, 4
_LONG_COLUMN = 4096  # only a few threads share one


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

    def averaged(expr: Expr) -> tuple[Expr, range | None]:
        """What `expr` is the mean of, and the neighbouring axes that it is taken over."""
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
        run = range(axes[0], axes[-1] + 1) if axes else None
        return data, run if run and axes == list(run) else None

    def centred(expr: Expr) -> tuple[Expr, range | None]:
        data, mean = args(expr, "subtract")
        source, axes = averaged(mean)
        return data, axes if source is not None and source.same_as(data) else None

    data, axes = centred(call.args[0])
    variance, epsilon = args(args(call.args[1], "sqrt", 1)[0], "add")
    squares, over = averaged(variance)
    factors = [centred(factor) for factor in args(squares, "multiply")]
    if (
        axes is None
        or over != axes
        or not has_shape(data)
        or any(n != axes or not x.same_as(data) for x, n in factors)
    ):
        return None
    value, shape = value_of(epsilon), names.spec(var).shape
    if value is None or value.size != 1 or len(shape) != data.ty.ndim or 0 in shape:
        return None
    inner = {*parts, *others, var}
    if any(graph.escapes(x) or not {*graph.users[x]} <= inner for x in inner - {var}):
        return None
    problem = _problem(names.spec(var), axes, float(value.item()))
    return Found(problem, data, list(dict.fromkeys(parts))) if problem else None


def _problem(spec: TensorSpec, axes: range, epsilon: float) -> Normalisation | None:
    sizes = spec.shape[axes.start : axes.stop]
    rows, length = (math.prod(nominal(n, 64) for n in x) for x in (spec.shape[: axes.start], sizes))
    if axes.stop < len(spec.shape):
        is_short = all(isinstance(n, int) for n in sizes) and length <= _LONG_COLUMN
        return ColumnNormalisation(spec, axes.start, epsilon, end=axes.stop) if is_short else None
    is_unsuited = length < _SHORT_ROW or (rows < _FEW_ROWS and length > _LONG_ROW)
    return None if is_unsuited else Normalisation(spec, axes.start, epsilon)
