"""Rewrites composite operators as sums and element-wise steps, for which we have fast kernels.

TVM's own normalisations also take the variance as E[x^2] - E[x]^2 in one serial float32 sum, which
loses all accuracy on large or off-centre inputs.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import tvm
from tvm import relax
from tvm.relax import op

from tvm_ext.ir.compute import compute
from tvm_ext.ir.tensors import (
    Expr,
    along,
    constant,
    dims_of,
    dtype_of,
    has_shape,
    reshape,
    value_of,
)
from tvm_ext.passes.graph import Graph, Rewriter, Var, inputs_of, rewrite
from tvm_ext.passes.normalise.einsum_plan import slice_if_oversized
from tvm_ext.problems import accumulator_dtype
from tvm_ext.schedules.dsl.index import product

Builder: TypeAlias = relax.BlockBuilder

_COUNT = "tvm_ext_count"


def decompose(mod: tvm.IRModule) -> tvm.IRModule:
    return rewrite(mod, _start)


def _start(graph: Graph, bb: Builder) -> Rewriter:
    def rewriter(var: Var) -> Expr | None:
        value = graph.value(var)
        if isinstance(value, relax.TupleGetItem):
            is_result = value.index == 0 and graph.op(value.tuple_value) == "nn.batch_norm"
            return _batch_norm(graph.value(value.tuple_value)) if is_result else None
        name = graph.op(var)
        rule = _RULES.get(name) or _FLOAT_RULES.get(name)
        if rule is None or not all(map(has_shape, [var, *inputs_of(value)])):
            return None
        return rule(bb, value) if name in _RULES or "float" in dtype_of(var) else None

    return rewriter


def _batch_norm(call: Expr) -> Expr | None:
    """With constant statistics it is one scale and one shift, which a convolution absorbs."""
    data, *rest = call.args
    values = [value_of(arg) for arg in rest]
    attrs = call.attrs
    if attrs.training or not (attrs.scale and attrs.center) or any(x is None for x in values):
        return None
    gamma, beta, mean, variance = (np.asarray(x, np.float64) for x in values)
    scale = gamma / np.sqrt(variance + attrs.epsilon)
    factor, shift = (
        along(constant(x, dtype_of(data)), attrs.axis, data.ty.ndim)
        for x in (scale, beta - mean * scale)
    )
    return op.add(op.multiply(data, factor), shift)


def _as(bb: Builder, tensor: Expr, dtype: str) -> Expr:
    tensor = bb.normalize(tensor)
    return tensor if dtype_of(tensor) == dtype else bb.emit(op.astype(tensor, dtype))


def _widened(bb: Builder, tensor: Expr) -> Expr:
    return _as(bb, tensor, accumulator_dtype(dtype_of(tensor)))


def _axes(call: Expr) -> list[int]:
    given = call.attrs.axis
    return list(range(call.args[0].ty.ndim)) if given is None else [int(axis) for axis in given]


def _average(bb: Builder, data: Expr, axes: Sequence[int], keepdims: bool = True) -> Expr:
    dims, dtype = dims_of(data), dtype_of(data)
    if all(isinstance(dims[axis], int) for axis in axes):
        count = constant(math.prod(dims[axis] for axis in axes), dtype)
    else:
        sizes = [dims[axis] for axis in axes]
        count = compute(bb, _COUNT, [], lambda index, x: product(x).astype(dtype), sizes)
    return bb.emit(op.divide(op.sum(data, list(axes), keepdims), count))


def is_average(graph: Graph, quotient: Var) -> bool:
    """Whether a sum over some axes is divided by their number of elements."""
    total, count = graph.value(quotient).args
    data, axes = graph.value(total).args[0], graph.value(total).attrs.axis
    if axes is None or not has_shape(data):
        return False
    size = math.prod(dims_of(data)[int(axis)] for axis in axes)
    if (value := value_of(count)) is not None:
        return isinstance(size, int) and value.size == 1 and bool(value.item() == size)
    # Only `_average` calls a function of this name, and for the sum beside it.
    return graph.op(count) == "call_tir" and graph.value(count).args[0].name_hint.startswith(_COUNT)


def _centred(bb: Builder, data: Expr, axes: Sequence[int]) -> Expr:
    return bb.emit(op.subtract(data, _average(bb, data, axes)))


def _mean_square(bb: Builder, data: Expr, axes: Sequence[int], keepdims: bool = True) -> Expr:
    return _average(bb, bb.emit(op.multiply(data, data)), axes, keepdims)


def _standardised(bb: Builder, data: Expr, axes: Sequence[int], epsilon: float) -> Expr:
    centred = _centred(bb, _widened(bb, data), axes)
    variance = op.add(_mean_square(bb, centred, axes), constant(epsilon, dtype_of(centred)))
    return _as(bb, op.divide(centred, op.sqrt(variance)), dtype_of(data))


def _affine(call: Expr, result: Expr, shaped: Callable[[Expr], Expr]) -> Expr:
    if call.attrs.scale:
        result = op.multiply(result, shaped(call.args[1]))
    return op.add(result, shaped(call.args[2])) if call.attrs.center else result


def _mean(bb: Builder, call: Expr) -> Expr:
    data = call.args[0]
    return _as(
        bb, _average(bb, _widened(bb, data), _axes(call), call.attrs.keepdims), dtype_of(data)
    )


def _variance(bb: Builder, call: Expr) -> Expr:
    data, axes = call.args[0], _axes(call)
    centred = _centred(bb, _widened(bb, data), axes)
    return _as(bb, _mean_square(bb, centred, axes, call.attrs.keepdims), dtype_of(data))


def _layer_norm(bb: Builder, call: Expr) -> Expr | None:
    data, rank = call.args[0], call.args[0].ty.ndim
    axes = [int(axis) % rank for axis in call.attrs.axes]
    if axes != list(range(rank - len(axes), rank)):
        return None
    return _affine(call, _standardised(bb, data, axes, call.attrs.epsilon), lambda x: x)


def _group_norm(bb: Builder, call: Expr) -> Expr | None:
    data, attrs = call.args[0], call.attrs
    batch, channels, *spatial = dims = dims_of(data)
    if attrs.channel_axis != 1 or [int(n) % len(dims) for n in attrs.axes] != list(
        range(2, len(dims))
    ):
        return None
    grouped = bb.emit(
        op.reshape(data, [batch, attrs.num_groups, channels // attrs.num_groups, *spatial])
    )
    result = _standardised(bb, grouped, range(2, len(dims) + 1), attrs.epsilon)
    # Scaling before the groups are merged keeps that step in the normalisation's kernel.
    shape = [*dims_of(grouped)[1:3], *[1] * len(spatial)]
    return op.reshape(_affine(call, result, lambda x: reshape(x, shape)), dims)


def _global_pool(bb: Builder, call: Expr) -> Expr | None:
    data, attrs = call.args[0], call.attrs
    if (
        attrs.output_size is None
        or set(map(int, attrs.output_size)) != {1}
        or attrs.layout[:2] != "NC"
    ):
        return None
    return _as(bb, _average(bb, _widened(bb, data), range(2, data.ty.ndim)), dtype_of(data))


def _clip(bb: Builder, call: Expr) -> Expr | None:
    data, *bounds = call.args
    if not all(hasattr(bound, "value") for bound in bounds):
        return None
    low, high = (constant(bound.value, dtype_of(data)) for bound in bounds)
    return op.minimum(op.maximum(data, low), high)


def _prelu(bb: Builder, call: Expr) -> Expr:
    data, slope = call.args
    zero = constant(0, dtype_of(data))
    slope = (
        reshape(slope, []) if dims_of(slope) == [1] else along(slope, call.attrs.axis, data.ty.ndim)
    )
    return op.add(op.nn.relu(data), op.multiply(op.minimum(data, zero), slope))


def _compare(bb: Builder, call: Expr) -> Expr | None:
    """TVM's code generator compares booleans as if they were floats, which LLVM refuses."""
    if dtype_of(call.args[0]) != "bool":
        return None
    return type(call)(call.op, [op.astype(arg, "int8") for arg in call.args])


Rule = Callable[[Builder, Expr], Expr | None]

_RULES: dict[str, Rule] = {"einsum": slice_if_oversized, "equal": _compare, "not_equal": _compare}
_FLOAT_RULES: dict[str, Rule] = {
    "clip": _clip,
    "mean": _mean,
    "nn.adaptive_avg_pool1d": _global_pool,
    "nn.adaptive_avg_pool2d": _global_pool,
    "nn.adaptive_avg_pool3d": _global_pool,
    "nn.group_norm": _group_norm,
    "nn.layer_norm": _layer_norm,
    "nn.prelu": _prelu,
    "variance": _variance,
}
