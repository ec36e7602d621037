"""Recognises (x - mean) / sqrt(variance + epsilon), as `decompose` and exporters spell it.

It may also lack the mean.
"""

import math
from typing import NamedTuple

from tvm_ext.ir.tensors import Expr, SizeNames, has_shape
from tvm_ext.passes.graph import Graph, Var
from tvm_ext.passes.normalise.decompose import is_average
from tvm_ext.passes.patterns import ANYTHING, Pattern, named, number, op, scalar
from tvm_ext.problems import ColumnNormalisation, Normalisation, RootMeanSquare, TensorSpec, nominal

# A row goes to one thread and along the lanes. Otherwise separate sums are quicker.
_SHORT_ROW, _LONG_ROW, _FEW_ROWS = 8, 1 << 16, 4
_LONG_COLUMN = 4096  # only a few threads share one


class Found(NamedTuple):
    problem: Normalisation
    data: Expr
    parts: list[Var]


def _averaged_axes(graph: Graph, quotient: Expr) -> range | None:
    """The neighbouring axes that a sum, divided by its count, runs along and keeps."""
    total = graph.value(quotient).args[0]
    if graph.op(total) != "sum" or not is_average(graph, quotient):
        return None
    attrs = graph.value(total).attrs
    axes = sorted(int(axis) % total.ty.ndim for axis in attrs.axis) if attrs.keepdims else []
    return range(axes[0], axes[-1] + 1) if axes and axes[-1] - axes[0] < len(axes) else None


def _mean(terms: Pattern) -> Pattern:
    return (op("sum", terms) / (op("call_tir") | ANYTHING)).noting("axes", _averaged_axes)


_X = named("x")
_CENTRED = _X - _mean(_X)


def _scaled(terms: Pattern) -> Pattern:
    spread = _mean(terms * terms) + scalar("epsilon")
    inverse = op("rsqrt", spread) | number(1) / op("sqrt", spread)
    return terms / op("sqrt", spread) | terms * inverse


_STANDARDISED, _BY_ROOT_MEAN_SQUARE = _scaled(_CENTRED), _scaled(_X)


def recognise(graph: Graph, var: Var, names: SizeNames) -> Found | None:
    centred = _STANDARDISED.match(graph, var)
    found = centred or _BY_ROOT_MEAN_SQUARE.match(graph, var)
    if found is None or not has_shape(found["x"]) or not found.is_private(graph):
        return None
    spec = names.spec(var)
    if len(spec.shape) != found["x"].ty.ndim or 0 in spec.shape:
        return None
    problem = _problem(spec, found["axes"], found["epsilon"])
    if problem and not centred:
        is_by_rows = type(problem) is Normalisation
        problem = RootMeanSquare(spec, problem.axis, problem.epsilon) if is_by_rows else None
    parts = [x for x in dict.fromkeys(found.members[1:]) if graph.op(x) not in ("", "call_tir")]
    return Found(problem, found["x"], parts) if problem else None


def _problem(spec: TensorSpec, axes: range, epsilon: float) -> Normalisation | None:
    sizes = spec.shape[axes.start : axes.stop]
    rows, length = (math.prod(nominal(n, 64) for n in x) for x in (spec.shape[: axes.start], sizes))
    if axes.stop < len(spec.shape):
        is_short = all(isinstance(n, int) for n in sizes) and length <= _LONG_COLUMN
        return ColumnNormalisation(spec, axes.start, epsilon, end=axes.stop) if is_short else None
    is_unsuited = length < _SHORT_ROW or (rows < _FEW_ROWS and length > _LONG_ROW)
    return None if is_unsuited else Normalisation(spec, axes.start, epsilon)
