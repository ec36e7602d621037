"""Normalisations, spelt out in the form that the fused kernel recognises."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from tvm import te
from tvm.relax import op

from tvm_ext.errors import Error
from tvm_ext.frontend.onnx import broadcasting
from tvm_ext.frontend.onnx.node import Node, common_dtype, static
from tvm_ext.frontend.onnx.operators.slicing import padded
from tvm_ext.frontend.onnx.registry import operator
from tvm_ext.ir.computed import smaller
from tvm_ext.ir.ordering import viewed
from tvm_ext.ir.signature import FLOATS
from tvm_ext.ir.tensors import (
    Dim,
    Expr,
    along,
    as_expr,
    constant,
    dims_of,
    dtype_of,
    reshape,
    value_of,
)
from tvm_ext.problems import accumulator_dtype

_SHORT = 16  # a reach of LRN's window that is never worth cutting


class Standardised(NamedTuple):
    result: Expr  # in the data's type
    mean: Expr
    variance: Expr
    deviation: Expr  # with epsilon


def _data(node: Node, least_rank: int = 0) -> Expr:
    data = node.required(0, "data")
    common_dtype([data], FLOATS)
    if data.ty.ndim < least_rank:
        raise Error(f"its input needs at least {least_rank} axes, not {data.ty.ndim}")
    return data


def _widened(node: Node, data: Expr) -> Expr:
    return node.cast(data, accumulator_dtype(dtype_of(data)))


def standardised(node: Node, data: Expr, axes: Sequence[int], epsilon: float) -> Standardised:
    wide = _widened(node, data)

    def average(tensor: Expr) -> Expr:
        return node.emit(op.mean(tensor, list(axes), keepdims=True) if axes else tensor)

    mean = average(wide)
    centred = node.emit(op.subtract(wide, mean))
    variance = average(op.multiply(centred, centred))
    deviation = node.emit(op.sqrt(op.add(variance, constant(epsilon, dtype_of(wide)))))
    result = node.cast(op.divide(centred, deviation), dtype_of(data))
    return Standardised(result, mean, variance, deviation)


def _affine(node: Node, data: Expr, scale: Expr, bias: Expr | None) -> Expr:
    for operand, role, step in ((scale, "scale", op.multiply), (bias, "bias", op.add)):
        if operand is not None:
            operand = node.cast(operand, dtype_of(data))
            data = node.emit(step(data, broadcasting.to_shape(node, operand, dims_of(data), role)))
    return data


def _vector(node: Node, position: int, role: str, size: Dim) -> Expr:
    return node.conform(node.required(position, role), [size], role)


@operator("LayerNormalization", folds=False)
def layer_norm(node: Node) -> list[Expr]:
    data = _data(node)
    axes = range(node.axis(-1, data.ty.ndim), data.ty.ndim)
    found = standardised(node, data, axes, node.real("epsilon", 1e-5))
    results = [_affine(node, found.result, node.required(1, "scale"), node.optional(2))]
    if node.wants(1) or node.wants(2):
        inverse = op.divide(constant(1, dtype_of(found.mean)), found.deviation)
        results += [
            node.cast(x, node.dtype("stash_type", "float32")) for x in (found.mean, inverse)
        ]
    return results


@operator("RMSNormalization", "SimplifiedLayerNormalization", folds=False)
def rms_norm(node: Node) -> Expr:
    data, scale = _data(node), node.required(1, "scale")
    wide, axes = _widened(node, data), [*range(node.axis(-1, data.ty.ndim), data.ty.ndim)]
    power = op.mean(op.multiply(wide, wide), axes, keepdims=True)
    root = op.sqrt(op.add(power, constant(node.real("epsilon", 1e-5), dtype_of(wide))))
    return _affine(node, node.cast(op.divide(wide, root), dtype_of(scale)), scale, None)


@operator("InstanceNormalization", folds=False)
def instance_norm(node: Node) -> Expr:
    data = _data(node, 2)
    rank, channels = data.ty.ndim, dims_of(data)[1]
    scale, bias = (_vector(node, n, x, channels) for n, x in ((1, "scale"), (2, "bias")))
    result = standardised(node, data, range(2, rank), node.real("epsilon", 1e-5)).result
    return _affine(node, result, along(scale, 1, rank), along(bias, 1, rank))


@operator("GroupNormalization", folds=False)
def group_norm(node: Node) -> Expr:
    data, groups = _data(node, 2), node.integer("num_groups", 0)
    batch, _, *spatial = dims = dims_of(data)
    (channels,) = static(dims_of(node.required(1, "scale"))[:1] or [0], "length of the scale")
    # Before operator set 21, the scale and the bias have a value for each group.
    is_per_group = node.opset < 21 and channels == groups
    channels = static(dims[1:2], "number of channels")[0] if is_per_group else channels
    if groups < 1 or channels % groups:
        raise Error(f"num_groups must divide the {channels} channels, and is {groups}")
    data = node.conform(data, [batch, channels, *spatial], "data")
    grouped = viewed(node.builder, data, [batch, groups, channels // groups, *spatial])
    result = standardised(node, grouped, range(2, len(dims) + 1), node.real("epsilon", 1e-5)).result
    # Scaling before the groups are merged keeps that step in the normalisation's kernel.
    shape = [groups, 1 if is_per_group else channels // groups, *[1] * len(spatial)]
    vectors = (_vector(node, n, x, shape[0] * shape[1]) for n, x in ((1, "scale"), (2, "bias")))
    return reshape(_affine(node, result, *(reshape(x, shape) for x in vectors)), dims_of(data))


@operator("BatchNormalization", folds=False)
def batch_norm(node: Node) -> list[Expr]:
    if not node.integer("spatial", 1) and node.required(1, "scale").ty.ndim > 1:
        # Each position has statistics of its own, as if it were a channel.
        data, *vectors = node.tensors()
        batch, *dims = dims_of(data)
        flat = [node.conform(x, dims, "statistics") for x in vectors]
        flat = [viewed(node.builder, x, [math.prod(dims)]) for x in flat]
        rows = viewed(node.builder, data, [batch, math.prod(dims)])
        (result,) = batch_norm(dataclasses.replace(node, inputs=[rows, *flat]))
        return [viewed(node.builder, result, [batch, *dims])]
    data, epsilon = _data(node, 1), node.real("epsilon", 1e-5)
    rank, dtype = data.ty.ndim, dtype_of(data)
    axis, channels = min(1, rank - 1), dims_of(data)[1] if rank > 1 else 1
    roles = enumerate(("scale", "bias", "mean", "variance"), 1)
    vectors = [_vector(node, n, role, channels) for n, role in roles]
    is_training = node.integer("training_mode", 0)
    if node.opset < 14 and any(map(node.wants, range(1, 5))):
        raise Error("its training mode is not supported before operator set 14")
    if not is_training and all(value_of(x) is not None for x in vectors):
        # One scale and one shift, which a convolution absorbs.
        scale, bias, mean, variance = (np.asarray(value_of(x), np.float64) for x in vectors)
        with np.errstate(all="ignore"):
            scale = scale / np.sqrt(variance + epsilon)
            terms = [along(constant(x, dtype), axis, rank) for x in (scale, bias - mean * scale)]
        return [_affine(node, data, *terms)]
    wide = accumulator_dtype(dtype)
    scale, bias, mean, variance = (along(node.cast(x, wide), axis, rank) for x in vectors)
    if not is_training:
        deviation = op.sqrt(op.add(variance, constant(epsilon, wide)))
        result = node.emit(op.divide(op.subtract(_widened(node, data), mean), deviation))
        return [node.cast(_affine(node, result, scale, bias), dtype)]
    found = standardised(node, _widened(node, data), [0, *range(2, rank)], epsilon)
    results, momentum = [_affine(node, found.result, scale, bias)], node.real("momentum", 0.9)
    for old, new in ((mean, found.mean), (variance, found.variance)):
        terms = [
            op.multiply(x, constant(y, wide)) for x, y in ((old, momentum), (new, 1 - momentum))
        ]
        results.append(viewed(node.builder, op.add(*terms), [channels]))
    return [node.cast(x, dtype_of(like)) for x, like in zip(results, (data, *vectors[2:]))]


@operator("MeanVarianceNormalization", folds=False)
def mean_variance_norm(node: Node) -> Expr:
    data = _data(node)
    axes = node.axes(node.attributes.get("axes", (0, 2, 3)), data.ty.ndim)
    wide = _widened(node, data)
    found = standardised(node, wide, axes, 0)
    # Here epsilon is added after the root is taken.
    deviation = op.add(found.deviation, constant(node.real("epsilon", 1e-9), dtype_of(wide)))
    return node.cast(op.divide(op.subtract(wide, found.mean), deviation), dtype_of(data))


@operator("LpNormalization", folds=False)
def lp_norm(node: Node) -> Expr:
    data, order = _data(node), node.integer("p", 2)
    if order not in (1, 2):
        raise Error(f"p must be 1 or 2, not {order}")
    wide, axis = _widened(node, data), node.axis(-1, data.ty.ndim)
    total = op.sum(op.abs(wide) if order == 1 else op.multiply(wide, wide), [axis], keepdims=True)
    norm, zero = node.emit(total if order == 1 else op.sqrt(total)), constant(0, dtype_of(wide))
    return node.cast(op.where(op.equal(norm, zero), zero, op.divide(wide, norm)), dtype_of(data))


@operator("LRN", folds=False)
def local_response_norm(node: Node) -> Expr:
    data, size = _data(node, 2), node.integer("size", 0)
    if size < 1:
        raise Error(f"size must be positive, not {size}")
    wide, borders = _widened(node, data), [(0, 0)] * data.ty.ndim
    channels = dims_of(data)[1]
    # A window need not reach further than there are channels.
    borders[1] = tuple(
        smaller(x, channels) if x > _SHORT else x for x in ((size - 1) // 2, size // 2)
    )

    def total(index: Sequence[Expr], x: Expr, taps: list[Expr]) -> Expr:
        tap = te.reduce_axis((as_expr(0), taps[0]))
        return te.sum(x[(index[0], index[1] + tap, *index[2:])], tap)

    squares = padded(node, node.emit(op.multiply(wide, wide)), borders)
    numbers = (node.real("alpha", 1e-4) / size, node.real("bias", 1), node.real("beta", 0.75))
    alpha, bias, beta = (constant(x, dtype_of(wide)) for x in numbers)
    sums = node.compute(dims_of(data), total, squares, [sum(borders[1]) + 1])
    base = op.add(op.multiply(sums, alpha), bias)
    return node.cast(op.divide(wide, op.power(base, beta)), dtype_of(data))
