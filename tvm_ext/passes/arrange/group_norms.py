"""Instance and group normalisation with the channels last, in steps that neighbours can take.

`moments` sums each channel over blocks of positions, `statistics` joins those, and a map applies
them. A chain computes the first behind its producer, and the last before its consumer.
"""

from typing import NamedTuple

import tvm
from tvm import relax

from tvm_ext.ir import primitives
from tvm_ext.ir.tensors import (
    Dim,
    Expr,
    SizeNames,
    dims_of,
    dtype_of,
    emit_named,
    has_shape,
    is_number,
    reshape,
    same_dim,
)
from tvm_ext.passes.fuse import normalisations
from tvm_ext.passes.graph import Graph, Var
from tvm_ext.schedules.dsl.index import ceil_div

_BLOCK = 64  # positions along time; with more axes, a block is one row


class GroupNorm(NamedTuple):
    """`affine` has the operators that follow it while the groups are apart, and their operands."""

    data: Expr
    groups: int
    epsilon: float
    affine: list[tuple[Expr, Expr]]
    parts: list[Var]


def _same_shape(a: Expr, b: Expr) -> bool:
    return a.ty.ndim == b.ty.ndim and all(map(same_dim, dims_of(a), dims_of(b)))


def recognise(graph: Graph, var: Var) -> GroupNorm | None:
    """Where `var` has the shape of the data, as it is or reshaped back from its groups."""
    inner = graph.value(var).args[0] if graph.op(var) == "reshape" else var
    parts, affine = list[Var](), list[tuple[Expr, Expr]]()
    while not inner.same_as(var) and graph.op(inner) and graph.has_one_user(inner):
        call = graph.value(inner)
        parts.append(inner)
        if graph.op(inner) not in ("add", "multiply") or not graph.is_constant(call.args[1]):
            break
        affine.insert(0, (call.op, call.args[1]))
        inner = call.args[0]
    is_private = inner.same_as(var) or any(map(inner.same_as, parts))
    if not (is_private and graph.op(inner) in ("divide", "multiply") and has_shape(inner)):
        return None
    found = normalisations.recognise(graph, inner, SizeNames())
    if found is None or found.problem.operator != "normalisation" or dtype_of(var) != "float32":
        return None
    data, axis, (batch, channels, *_) = found.data, found.problem.axis, dims_of(var)
    if not inner.same_as(var):
        if graph.op(data) != "reshape":
            return None
        is_own = not graph.escapes(data) and set(graph.users[data]) <= {inner, *found.parts}
        parts, data = [*parts, *[data] * is_own], graph.value(data).args[0]
    if axis not in (1, 2) or not (has_shape(data) and _same_shape(data, var)):
        return None
    groups = dims_of(inner)[1] if axis == 2 else 1
    if not (isinstance(channels, int) and isinstance(groups, int)) or channels % groups:
        return None
    shapes = [_padded(x, inner.ty.ndim) for _, x in affine]
    has_members = inner.ty.ndim > 2 and is_number(dims_of(inner)[2], channels // groups)
    sizes = [1, groups, *[channels // groups] * has_members]
    if not same_dim(dims_of(inner)[0], batch) or (affine and axis == 1):
        return None
    if any(size not in (1, *sizes[n : n + 1]) for x in shapes for n, size in enumerate(x)):
        return None
    operands = [(op, reshape(x, [*shape, 1][1:3])) for (op, x), shape in zip(affine, shapes)]
    return GroupNorm(data, groups, found.problem.epsilon, operands, [*parts, *found.parts])


def _padded(tensor: Expr, rank: int) -> list[Dim]:
    return [1] * (rank - tensor.ty.ndim) + dims_of(tensor)


def emit(bb: relax.BlockBuilder, norm: GroupNorm, data: Expr, node: str) -> Expr:
    """`data` has its channels last, and so has the result."""
    batch, rows, *rest, channels = dims_of(data)
    block = 1 if rest else _BLOCK
    dims = [batch, ceil_div(rows, block), *[1] * len(rest), 3 * channels]
    moments = primitives.call(bb, "moments", [data], dims, "float32", block=block)
    each = [batch, *[1] * (1 + len(rest)), channels], "float32"
    mean, scale = primitives.call_for_several(
        bb,
        "statistics",
        [emit_named(bb, moments, node)],
        [each, each],
        groups=norm.groups,
        epsilon=norm.epsilon,
    )
    value = bb.emit(relax.op.multiply(relax.op.subtract(data, mean), scale))
    for op, operand in norm.affine:
        spread = relax.op.broadcast_to(operand, [norm.groups, channels // norm.groups])
        value = bb.emit(tvm.ir.Call(op, [value, reshape(bb.normalize(spread), [channels])]))
    return value
