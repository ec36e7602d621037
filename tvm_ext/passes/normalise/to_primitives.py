"""Gives our own kernels the Relax operators that TVM's get wrong, or compute slowly or in Python.

TVM's maximum drops NaN, starts from a finite number, and leaves an empty reduction unwritten.
"""

from collections.abc import Callable, Sequence

import tvm
from tvm import relax

from tvm_ext.ir import ordering, primitives, rounding
from tvm_ext.ir.compute import compute
from tvm_ext.ir.tensors import Expr, dims_of, dtype_of, has_shape, op_name, reshape
from tvm_ext.passes.graph import Graph, Rewriter, Var, inputs_of, rewrite

Rule = Callable[[relax.BlockBuilder, Expr], Expr | None]


def to_primitives(mod: tvm.IRModule, is_gpu: bool) -> tvm.IRModule:
    """Indices must have been checked."""

    def start(graph: Graph, bb: relax.BlockBuilder) -> Rewriter:
        def rewriter(var: Var) -> Expr | None:
            rule, call = _RULES.get(graph.op(var)), graph.value(var)
            if graph.op(var) == "call_pure_packed":
                return rounding.decided(bb, call, rounds=is_gpu)
            if rule is None or not all(map(has_shape, [var, *inputs_of(call)])):
                return None
            result = rule(bb, call) if call.args[0].ty.ndim else None
            if result is None:
                return None
            if dtype_of(result) != dtype_of(var):
                result = bb.emit(relax.op.astype(result, dtype_of(var)))
            return reshape(result, dims_of(var))

        return rewriter

    return rewrite(mod, start)


def _fold(bb: relax.BlockBuilder, call: Expr) -> Expr:
    """One kernel for each run of neighbouring axes."""
    result, given = call.args[0], call.attrs.axis
    dims = dims_of(result)
    axes = {*range(len(dims))} if given is None else {int(n) % len(dims) for n in given}
    while axes:
        last = first = max(axes)
        while first - 1 in axes:
            first -= 1
        lines = ordering.as_lines(bb, result, first, last)
        dims[first : last + 1] = [1] * (last + 1 - first)
        result = primitives.call(bb, "fold", [lines], dims, dtype_of(lines), combine=op_name(call))
        axes -= {*range(first, last + 1)}
    return result


def _lines(bb: relax.BlockBuilder, data: Expr, axis: int | None) -> Expr:
    rank = data.ty.ndim
    first, last = (0, rank - 1) if axis is None else (int(axis) % rank,) * 2
    return ordering.as_lines(bb, data, first, last)


def _scan(bb: relax.BlockBuilder, call: Expr) -> Expr | None:
    lines, dtype = _lines(bb, call.args[0], call.attrs.axis), str(call.ty.dtype)
    if dtype == "bool":
        return None
    lines = lines if dtype_of(lines) == dtype else bb.emit(relax.op.astype(lines, dtype))
    options = {
        "combine": op_name(call).removeprefix("cum"),
        "exclusive": bool(call.attrs.exclusive),
    }
    return primitives.call(bb, "scan", [lines], dims_of(lines), dtype, **options)


def _locate(bb: relax.BlockBuilder, call: Expr) -> Expr:
    lines, combine = _lines(bb, call.args[0], call.attrs.axis), op_name(call).removeprefix("arg")
    return primitives.call(bb, "locate", [lines], dims_of(lines)[::2], "int64", combine=combine)


def _scatter_elements(bb: relax.BlockBuilder, call: Expr) -> Expr | None:
    (data, indices, _), axis = call.args, int(call.attrs.axis) % call.args[0].ty.ndim

    def place(index: Sequence[Expr], picks: Expr, dims: list[Expr]) -> Expr:
        return ordering.flat_position([*index[:axis], picks[index], *index[axis + 1 :]], dims)

    places = compute(bb, "places", dims_of(indices), place, indices, dims_of(data))
    return _scattered(bb, call, data.ty.ndim, places)


def _scatter_nd(bb: relax.BlockBuilder, call: Expr) -> Expr | None:
    data, indices, _ = call.args
    *outer, depth = dims_of(indices)

    def place(index: Sequence[Expr], picks: Expr, dims: list[Expr]) -> Expr:
        return ordering.flat_position([picks[(*index, n)] for n in range(depth)], dims)

    places = compute(bb, "places", outer, place, indices, dims_of(data)[:depth])
    return _scattered(bb, call, depth, places)


def _scattered(bb: relax.BlockBuilder, call: Expr, axes: int, places: Expr) -> Expr | None:
    reduction = str(call.attrs.reduction)
    if reduction not in ("update", "add", "mul", "max", "min"):
        return None
    return ordering.scattered(bb, call.args[0], axes, places, call.args[2], reduction)


def _gather_nd(bb: relax.BlockBuilder, call: Expr) -> Expr:
    (data, indices), batch = call.args, int(call.attrs.batch_dims)
    *outer, depth = dims_of(indices)

    def element(index: Sequence[Expr], x: Expr, picks: Expr) -> Expr:
        picked = [picks[(*index[: len(outer)], n)] for n in range(depth)]
        return x[(*index[:batch], *picked, *index[len(outer) :])]

    return compute(bb, "gather", [*outer, *dims_of(data)[batch + depth :]], element, data, indices)


_RULES: dict[str, Rule] = {
    **dict.fromkeys(("max", "min", "prod"), _fold),
    **dict.fromkeys(("cumprod", "cumsum"), _scan),
    **dict.fromkeys(("argmax", "argmin"), _locate),
    "gather_nd": _gather_nd,
    "scatter_elements": _scatter_elements,
    "scatter_nd": _scatter_nd,
}
