"""Operators that make a tensor, or give one another shape or order."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from tvm import relax, tirx

from tvm_ext.errors import Error
from tvm_ext.frontend.onnx import broadcasting, caches, folding, sizes, stored_tensors
from tvm_ext.frontend.onnx.axes import Chosen
from tvm_ext.frontend.onnx.concat import joined
from tvm_ext.frontend.onnx.node import Node, common_dtype, supported
from tvm_ext.frontend.onnx.registry import operator
from tvm_ext.ir import computed, ordering, tensors
from tvm_ext.ir.compute import compute
from tvm_ext.ir.computed import choose, simplified
from tvm_ext.ir.signature import DTYPES
from tvm_ext.ir.tensors import (
    Dim,
    Expr,
    as_expr,
    constant,
    describe,
    dims_of,
    dtype_of,
    is_constant,
    is_number,
    is_static,
    require_equal,
    same_dim,
    value_of,
)

# A Range's length is a formula only for such bounds and, if one of them is read, such steps.
_MAX_BOUND, _MAX_STEP = 2**31, 16


@operator("Identity")
def identity(node: Node) -> object:
    if node.given(0) is None:
        raise Error("its input is missing")
    return node.given(0)


@operator("Constant", folds=False)
def constant_(node: Node) -> Expr:
    if len(node.attributes) != 1:
        empty = [x.name for x in node.proto.attribute if x.name in ("value_ints", "value_floats")]
        if not empty:
            raise Error("it needs exactly one attribute, which holds its value")
    name = next(iter(node.attributes)) if node.attributes else empty[0]
    value: Any = node.attributes.get(name, ())
    if name == "value":
        array = onnx.numpy_helper.to_array(value)
    elif name == "sparse_value":
        array = stored_tensors.dense(value)
    else:
        array = np.array(value, {"int": "int64", "flo": "float32"}.get(name[6:9], "object"))
    return constant(array, supported(array.dtype.name))


@operator("Shape", "Size", folds=False)
def shape(node: Node) -> object:
    data = node.given(0)
    dims = data.values.shape if isinstance(data, sizes.Sizes) else dims_of(node.required(0, "data"))
    if node.op_type == "Size":
        return sizes.product(dims, ())
    return sizes.of(list(dims)[node.integer("start", None) : node.integer("end", None)])


def _factors(dim: Dim) -> list[Dim]:
    if isinstance(dim, tirx.Mul):
        return [*_factors(dim.a), *_factors(dim.b)]
    return [int(dim) if isinstance(dim, tirx.IntImm) else dim]


def _quotient(dividend: Sequence[Dim], divisor: Sequence[Dim]) -> Dim:
    """Cancels common factors, which TVM's simplifier cannot."""
    above, below = [x for dim in dividend for x in _factors(dim)], []
    for factor in (x for dim in divisor for x in _factors(dim)):
        shared = [n for n, x in enumerate(above) if not is_static(x) and same_dim(x, factor)]
        if shared:
            del above[shared[0]]
        else:
            below.append(factor)
    return simplified(as_expr(math.prod(above)) // tirx.max(as_expr(math.prod(below)), as_expr(1)))


@operator("Reshape")
def reshape(node: Node) -> Expr:
    data, dims = node.required(0, "data"), node.sizes(1, "shape")
    old = dims_of(data)
    copies = [] if node.integer("allowzero", 0) else old
    dims = [
        copies[n] if is_number(dim, 0) and n < len(copies) else dim for n, dim in enumerate(dims)
    ]
    rest = [dim for dim in dims if not is_number(dim, -1)]
    if len(rest) < len(dims) - 1 or any(is_static(dim) and dim < 0 for dim in rest):
        raise Error(f"{describe(dims)} is not a shape")
    if any(_may_be_code(dim, old) for dim in dims):
        dims = _read_shape(node, old, dims, copies)
    else:
        dims = [_quotient(old, rest) if is_number(dim, -1) else dim for dim in dims]
    return reshaped(node, data, [node.as_size(dim) for dim in dims])


def _may_be_code(dim: Dim, old: Sequence[Dim]) -> bool:
    """Whether a size may turn out to be one of the codes 0 and -1, other than by being empty.

    Where the data has no say, that fails a check, and the model is compiled for those sizes.
    """
    if is_static(dim) or computed.is_signed(dim):
        return not is_static(dim)
    return any(map(computed.is_from_data, [dim, *old])) and not is_number(choose(dim < 0, 1, 0), 0)


def _read_shape(node: Node, old: list[Dim], dims: list[Dim], copies: list[Dim]) -> list[Dim]:
    plain = [computed.if_not_negative(dim) for dim in dims]
    if same_dim(math.prod(plain), math.prod(old)):
        return plain
    dims = [
        choose(tirx.EQ(dim, as_expr(0)), copies[n], dim)
        if _may_be_code(dim, old) and n < len(copies)
        else dim
        for n, dim in enumerate(dims)
    ]
    is_rest = [tirx.EQ(as_expr(dim), as_expr(-1)) for dim in dims]
    node.require(sum(choose(x, 1, 0) for x in is_rest) - 1, "its shape has -1 more than once")
    known = math.prod(choose(x, 1, dim) for x, dim in zip(is_rest, dims))
    rest = as_expr(math.prod(old)) // tirx.max(as_expr(known), as_expr(1))
    return [choose(x, rest, dim) for x, dim in zip(is_rest, dims)]


def reshaped(node: Node, data: Expr, dims: Sequence[Dim]) -> Expr:
    """`data` with the shape `dims`, checked to have as many elements."""
    old = dims_of(data)
    before, after = (simplified(math.prod(x)) for x in (old, dims))
    if is_static(before, after) and before != after:
        raise Error(f"data of shape {describe(old)} cannot take the shape {describe(dims)}")
    require_equal(node.builder, [before], [after], node.name)
    return node.emit(tensors.reshape(data, dims))


@operator("Flatten")
def flatten(node: Node) -> Expr:
    data, axis = node.required(0, "data"), node.integer("axis", 1)
    dims = dims_of(data)
    if not -len(dims) <= axis <= len(dims):
        raise Error(f"the axis {axis} does not fit a tensor of rank {len(dims)}")
    return tensors.reshape(data, [simplified(math.prod(x)) for x in (dims[:axis], dims[axis:])])


@operator("Squeeze")
def squeeze(node: Node) -> Expr:
    data, axes = node.required(0, "data"), node.sizes(1, "axes")
    dims = dims_of(data)
    if not axes:
        axes = [n for n, dim in enumerate(dims) if _is_one(node, dim, n)]
    if not is_static(*axes):
        kept = Chosen(node, axes, len(dims)).without(dims)
        return reshaped(node, data, [node.as_size(dim) for dim in kept])
    axes = node.axes(axes, len(dims))
    single = node.conform(data, [1 if n in axes else dim for n, dim in enumerate(dims)], "data")
    return relax.op.squeeze(single, axes) if axes else data


def _is_one(node: Node, dim: Dim, axis: int) -> bool:
    """A batch usually is, in a model that squeezes it. A length usually is not."""
    if is_static(dim):
        return bool(dim == 1)
    is_computed = computed.is_from_data(dim)
    subject = f"{node.proto.output[0]} {axis}" if is_computed else str(dim)
    is_batch = axis == 0 and isinstance(dim, tirx.Var) and not is_computed
    return node.guess(choose(tirx.EQ(dim, as_expr(1)), 1, 0), is_batch, subject)


@operator("Unsqueeze")
def unsqueeze(node: Node) -> Expr:
    data, axes = node.required(0, "data"), node.sizes(1, "axes")
    rank = data.ty.ndim + len(axes)
    if not is_static(*axes):
        dims = Chosen(node, axes, rank).with_ones(dims_of(data))
        return reshaped(node, data, [node.as_size(dim) for dim in dims])
    return relax.op.expand_dims(data, sorted(node.axes(axes, rank))) if axes else data


@operator("Transpose")
def transpose(node: Node) -> Expr:
    data = node.required(0, "data")
    rank = data.ty.ndim
    order = node.axes(node.attributes.get("perm") or range(rank)[::-1], rank)
    if len(order) != rank:
        raise Error(f"perm {order} does not list the {rank} axes of its input")
    return data if order == sorted(order) else relax.op.permute_dims(data, order)


@operator("Expand")
def expand(node: Node) -> Expr:
    data, wanted = node.required(0, "data"), [node.as_size(x) for x in node.sizes(1)]
    old, rank = dims_of(data), max(len(wanted), data.ty.ndim)
    dims = []
    for own, asked in zip([1] * (rank - len(old)) + old, [1] * (rank - len(wanted)) + wanted):
        is_from_data = computed.is_from_data(own) or computed.is_from_data(asked)
        if is_static(own) or is_number(asked, 1) or (is_from_data and not is_static(asked)):
            dims.append(broadcasting.joint_size(node, own, asked))
            continue
        # Going on with the size that was asked for keeps it comparable with others.
        if not same_dim(own, asked):
            gap = choose(tirx.EQ(own, as_expr(1)), 0, computed.larger(own - asked, asked - own))
            require_equal(node.builder, [gap], [0], node.name)
        dims.append(asked)
    return broadcasting.expanded(node, data, dims)


@operator("Tile", since=6)
def tile(node: Node) -> Expr:
    data, repeats = node.required(0, "data"), [node.as_size(x) for x in node.sizes(1)]
    old = dims_of(data)
    if len(repeats) != len(old):
        raise Error(f"it has {len(repeats)} repeats for a tensor of rank {len(old)}")
    pairs = [pair for count, size in zip(repeats, old) for pair in ((1, count), (size, size))]
    spread = node.emit(tensors.reshape(data, [own for own, _ in pairs]))
    copies = broadcasting.expanded(node, spread, [wanted for _, wanted in pairs])
    return tensors.reshape(copies, [simplified(count * size) for count, size in zip(repeats, old)])


@operator("ConstantOfShape")
def constant_of_shape(node: Node) -> Expr:
    dims, given = [node.as_size(x) for x in node.sizes(0)], node.attributes.get("value")
    fill = np.float32(0) if given is None else onnx.numpy_helper.to_array(given)
    if fill.size != 1:
        raise Error(f"its value must have one element, not {fill.size}")
    return relax.op.broadcast_to(constant(fill.reshape(()), supported(fill.dtype.name)), dims)


@operator("EyeLike")
def eye_like(node: Node) -> Expr:
    data, shift = node.required(0, "data"), node.integer("k", 0)
    if data.ty.ndim != 2:
        raise Error(f"its input must be a matrix, not of rank {data.ty.ndim}")
    ones = node.compute(dims_of(data), lambda at: tirx.EQ(at[0] + shift, at[1]))
    return node.cast(ones, node.dtype("dtype", dtype_of(data)))


@operator("Range")
def arange(node: Node) -> Expr:
    start, limit, step = (node.scalar(n, x) for n, x in enumerate(("start", "limit", "delta")))
    dtype = common_dtype([start, limit, step], DTYPES)
    if (value := node.value(2)) is not None and not value.all():
        raise Error("delta must not be 0")
    wide = dtype if dtype == "float64" else "float32" if "float" in dtype else "int64"
    start, limit, step = (node.cast(x, wide) for x in (start, limit, step))
    if (count := _whole_count(node)) is None:
        count = _counted(node, [start, limit, step])
    if wide == "int64" and [node.value(0), node.value(2)] == [0, 1]:
        return node.cast(ordering.counting(node.builder, count), dtype)
    values = node.compute([count], lambda at, a, d: a[()] + at[0].astype(wide) * d[()], start, step)
    return node.cast(values, dtype)


def _whole_count(node: Node) -> Dim | None:
    """The length as a formula, which stays comparable with other sizes, if delta is static."""
    step = node.value(2)
    if step is None or step != np.round(step) or abs(step.item()) > _MAX_BOUND:
        return None
    start, limit = (node.around.whole_number(name) for name in node.proto.input[:2])
    if start is None or limit is None:
        return None
    if any(is_static(x) and abs(x) > _MAX_BOUND for x in (start, limit)):
        return None
    # Values that were read are capped. That is harmless only if the range is then too long anyway.
    is_safe = abs(step.item()) <= _MAX_STEP and not all(map(computed.is_signed, (start, limit)))
    if computed.is_signed(simplified(limit - start)) and not is_safe:
        return None
    if is_static(start) and start >= 0 and step > 0 and computed.is_as_read(limit):
        limit = computed.if_not_negative(limit)
    return node.as_size(steps_between(start, limit, int(step.item())))


def _counted(node: Node, scalars: Sequence[Expr]) -> Dim:
    """The length, as a kernel finds it from the start, the limit and delta."""

    def convert(builder: relax.BlockBuilder, tensors: Sequence[Expr]) -> list[Expr]:
        return [compute(builder, "range", [2], _count_and_fault, *tensors)]

    if all(map(is_constant, scalars)) and (known := folding.fold(convert, scalars)):
        count, fault = map(int, np.asarray(value_of(known[0])))
    else:
        is_from_data = any(map(node.around.is_from_data, node.proto.input))
        (found,) = convert(node.builder, scalars)
        count, fault = computed.read_counts(node.builder, found, is_from_data)
    node.require(fault, "delta is 0, or one of its inputs is not finite")
    return count


def _count_and_fault(index: Sequence[Expr], *scalars: Expr) -> Expr:
    start, limit, step = (x[()] for x in scalars)
    zero = tirx.const(0, scalars[0].dtype)
    if "float" in str(scalars[0].dtype):
        steps = (limit - start) / step
        is_fault = tirx.isnan(steps - steps)
        count = tirx.min(tirx.ceil(steps), tirx.const(computed.MAX_SIZE // 2, scalars[0].dtype))
        count = tirx.Select(is_fault, zero, count)
    else:
        is_fault = tirx.EQ(step, zero)
        low, high = tirx.Select(step < 0, limit, start), tirx.Select(step < 0, start, limit)
        # Only unsigned numbers hold every distance.
        distance = high.astype("uint64") - low.astype("uint64")
        one, most = (tirx.const(x, "uint64") for x in (1, computed.MAX_SIZE))
        stride = tirx.max(tirx.abs(step).astype("uint64"), one)
        count = tirx.min(tirx.truncdiv(distance - one, stride) + one, most).astype("int64")
        count = tirx.Select(low < high, count, zero)
    count = tirx.max(count, zero).astype("int64")
    return tirx.Select(index[0] < 1, count, is_fault.astype("int64"))


def steps_between(start: Dim, end: Dim, step: int) -> Dim:
    distance = as_expr(end - start if step > 0 else start - end)
    return computed.larger((distance + (abs(step) - 1)) // abs(step), 0)


@operator("Concat")
def concat(node: Node) -> Expr:
    parts, axis = node.tensors(), node.integer("axis", 1 if node.opset < 4 else 0)
    if len(parts) == 2:
        return caches.extended(node, 0, parts[0], parts[1], axis)
    return joined(node, parts, axis)


@operator("DepthToSpace", "SpaceToDepth")
def move_blocks(node: Node) -> Expr:
    data, block = node.required(0, "data"), node.integer("blocksize", 0)
    if data.ty.ndim != 4 or block < 1:
        raise Error("it needs data of 4 axes and a positive blocksize")
    batch, channels, height, width = dims_of(data)
    is_block_first = node.text("mode", "DCR", ("DCR", "CRD")) == "DCR"
    if node.op_type == "DepthToSpace":
        depth = simplified(channels // block**2)
        split = [block, block, depth] if is_block_first else [depth, block, block]
        parts = [batch, *split, height, width]
        order = [0, 3, 4, 1, 5, 2] if is_block_first else [0, 1, 4, 2, 5, 3]
        dims = [batch, depth, height * block, width * block]
    else:
        rows, columns = simplified(height // block), simplified(width // block)
        parts = [batch, channels, rows, block, columns, block]
        order = [0, 3, 5, 1, 2, 4] if is_block_first else [0, 1, 3, 5, 2, 4]
        dims = [batch, channels * block**2, rows, columns]
    moved = node.emit(relax.op.permute_dims(reshaped(node, data, parts), order))
    return tensors.reshape(moved, dims)
