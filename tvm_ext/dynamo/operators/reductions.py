"""Sums, extremes, softmax and their relatives."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from tvm_ext.dynamo.operators.registry import converts, working_type
from tvm_ext.dynamo.writer import Value, Writer

Axes = Sequence[int] | int | None


def _axes(x: Value, axes: Axes) -> list[int]:
    """No axes stand for all of them."""
    listed = [axes] if isinstance(axes, int) else axes or range(x.rank)
    return [axis % x.rank for axis in listed] if x.rank else []


def _reduce(w: Writer, kind: str, x: Value, axes: Axes, keeps: bool, dtype: Any) -> str:
    """`x` is first rounded to `dtype`, as PyTorch does."""
    working = working_type(dtype)
    name = w.cast(w.number(x, dtype), working)
    reduced = w.op(kind, name, w.vector(_axes(x, axes)), keepdims=int(keeps))
    return w.cast(reduced, dtype)


for _kind, _along, _whole in (
    ("ReduceSum", "sum.dim_IntList", "sum"),
    ("ReduceMean", "mean.dim", "mean"),
    ("ReduceProd", "prod.dim_int", "prod"),
    ("ReduceMax", "amax", "max"),
    ("ReduceMin", "amin", "min"),
):
    converts(_along)(
        lambda w, x, axes, keeps, *_, kind=_kind: _reduce(w, kind, x, axes, keeps, w.result.dtype)
    )
    converts(_whole)(lambda w, x, *_, kind=_kind: _reduce(w, kind, x, None, False, w.result.dtype))


@converts("any any.dim any.dims")
def _any(w: Writer, x: Value, axes: Axes = None, keeps: bool = False) -> str:
    flags = w.number(x, torch.bool)
    if axes is None or isinstance(axes, int) or axes:
        flags = w.op("ReduceMax", flags, w.vector(_axes(x, axes)), keepdims=int(keeps))
    return w.cast(flags, w.result.dtype)


def _position(w: Writer, kind: str, x: Value, axis: int | None, shape: Sequence[Any]) -> str:
    name = w.number(x, working_type(x.dtype))
    if axis is None or not x.rank:
        name, axis = w.reshape(name, [-1]), 0
    return w.reshape(w.op(kind, name, axis=axis), shape)


def _extreme(w: Writer, end: str, x: Value, axis: int, keeps: bool) -> list[str]:
    values = _reduce(w, f"Reduce{end}", x, axis, keeps, x.dtype)
    return [values, _position(w, f"Arg{end}", x, axis, w.result[1].shape)]


converts("argmax")(lambda w, x, axis, _: _position(w, "ArgMax", x, axis, w.result.shape))
converts("argmin")(lambda w, x, axis, _: _position(w, "ArgMin", x, axis, w.result.shape))
converts("max.dim")(lambda w, *arguments: _extreme(w, "Max", *arguments))
converts("min.dim")(lambda w, *arguments: _extreme(w, "Min", *arguments))


def _variance(w: Writer, x: Value, axes: Axes, correction: Any, keeps: bool) -> list[str]:
    """With the mean."""
    working, chosen = working_type(x.dtype), _axes(x, axes)
    name, along = w.number(x, working), w.vector(chosen)
    centred = w.op("Sub", name, w.op("ReduceMean", name, along))
    squares = w.op("ReduceSum", w.op("Mul", centred, centred), along, keepdims=int(keeps))
    count = w.number(math.prod(x.shape[axis] for axis in chosen), working)
    freedom = w.op("Sub", count, w.number(1 if correction is None else correction, working))
    variance = w.op("Div", squares, w.op("Relu", freedom))
    mean = w.op("ReduceMean", name, along, keepdims=int(keeps))
    return [w.cast(variance, x.dtype), w.cast(mean, x.dtype)]


converts("var_mean.correction")(_variance)
converts("var.correction")(lambda *arguments: _variance(*arguments)[0])


@converts("cumsum")
def _cumulative_sum(w: Writer, x: Value, axis: int, _: Any) -> str:
    """PyTorch keeps the running sum of float32 in float64."""
    dtype = w.result.dtype
    running = torch.float64 if dtype == torch.float32 else working_type(dtype)
    name = w.cast(w.number(x, dtype), running)
    return w.cast(w.op("CumSum", name, w.number(axis)) if x.rank else name, dtype)


@converts("topk")
def _top(w: Writer, x: Value, count: Any, axis: int, largest: bool, _: bool) -> list[str]:
    return w.ops(2, "TopK", x, w.vector([count]), axis=axis, largest=int(largest))


converts("sort")(lambda w, x, axis, down: _top(w, x, x.shape[axis], axis, down, True))
converts("sort.stable")(lambda w, x, _, axis, down: _top(w, x, x.shape[axis], axis, down, True))


def _shares(w: Writer, kind: str, x: Value, axis: int) -> str:
    return w.op(kind, x, axis=axis) if x.rank else w.reshape(w.op(kind, w.reshape(x, [1])), [])


converts("_softmax")(lambda w, x, axis, _: _shares(w, "Softmax", x, axis))
converts("_log_softmax")(lambda w, x, axis, _: _shares(w, "LogSoftmax", x, axis))
