"""Makes indexing safe. TVM's gathers and scatters take their indices on trust.

An index that is out of range is an error, unless the graph masks out what it reads.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tvm
from tvm import relax, tirx

from tvm_ext.errors import Error
from tvm_ext.ir import losses, ordering
from tvm_ext.ir.compute import compute
from tvm_ext.ir.tensors import (
    Dim,
    Expr,
    constant,
    dims_of,
    dtype_of,
    emit_named,
    has_shape,
    is_static,
    op_name,
    reshape,
    same_size,
    value_of,
)
from tvm_ext.passes.graph import RESHAPES, Graph, Rewriter, Var, inputs_of, rewrite
from tvm_ext.passes.normalise.known_indices import KnownIndices

# Steps through which a value may pass, position for position, on its way to a mask.
_PASSING = (*RESHAPES, "add", "astype", "divide", "multiply", "negative", "subtract")
_ALONG_ONE_AXIS = ("gather_elements", "scatter_elements", "take")


def make_safe(mod: tvm.IRModule, is_gpu: bool) -> tvm.IRModule:
    mod = rewrite(mod, _skip_masked)
    return rewrite(mod, functools.partial(_check_bounds, mod, is_gpu))


def _with_argument(call: Expr, old: Expr, new: Expr) -> Expr:
    return tvm.ir.Call(call.op, [new if x.same_as(old) else x for x in call.args], call.attrs)


def _depends_on(graph: Graph, expr: Expr, source: Expr, depth: int = 8) -> bool:
    leaves = inputs_of(graph.value(expr)) if depth and graph.op(expr) else []
    return expr.same_as(source) or any(_depends_on(graph, x, source, depth - 1) for x in leaves)


def _skip_masked(graph: Graph, bb: relax.BlockBuilder) -> Rewriter:
    def rewriter(var: Var) -> Expr | None:
        op, call = graph.op(var), graph.value(var)
        if op not in ("where", "multiply") or not all(map(has_shape, [var, *call.args])):
            return None
        for n in (1, 2) if op == "where" else (0, 1):
            mask, value = call.args[0 if op == "where" else 1 - n], call.args[n]
            if same_size(mask, var) and sum(x.same_as(value) for x in call.args) == 1:
                safe = _Mask(graph, bb, mask, n == 2, op == "where").apply(value)
                if safe is not None:
                    return _with_argument(call, value, safe)
        return None

    return rewriter


@dataclass(frozen=True)
class _Mask:
    """Hides the positions where `mask` is zero, or where it is not if `inverted`."""

    graph: Graph
    bb: relax.BlockBuilder
    mask: Expr
    inverted: bool
    selects: bool  # rather than multiplies

    def apply(self, expr: Expr) -> Expr | None:
        """`expr` again, with no invalid index at a hidden position. None if it looks nothing up."""
        graph, call = self.graph, self.graph.value(expr)
        is_private = graph.op(expr) and graph.has_one_user(expr) and has_shape(expr)
        if not is_private or not same_size(expr, self.mask):
            return None
        if graph.op(expr) in _PASSING:
            changed = [(x, new) for x in call.args if (new := self.apply(x)) is not None]
            value = None
            for old, new in changed:
                value = call = _with_argument(call, old, new)
        else:
            value = self._lookup(graph.op(expr), call)
        return None if value is None else emit_named(self.bb, value, graph.names[expr])

    def _lookup(self, op: str, call: Expr) -> Expr | None:
        if op not in ("gather_elements", "nn.nll_loss", "take"):
            return None
        graph, (data, given, *weights) = self.graph, call.args
        if not has_shape(data):
            return None
        if op == "nn.nll_loss":
            if call.attrs.reduction != "none":
                return None
            ignored = max(int(call.attrs.ignore_index), losses.NO_IGNORE_INDEX + 1)
            safe = self._replaced(
                given, ignored, dims_of(data)[min(1, data.ty.ndim - 1)], wraps=False
            )
            return losses.nll_loss(data, safe, next(iter(weights), None), "none", ignored)
        indices = graph.unwrapped(given)
        if graph.is_constant(indices) or not has_shape(given) or not same_size(given, self.mask):
            return None
        # Zero times an infinity is not zero, so a product counts only if it is plainly a mask.
        masks_a_table = data.ty.ndim == 1 and _depends_on(graph, self.mask, graph.origin(indices))
        if not self.selects and not masks_a_table:
            return None
        size = dims_of(data)[int(call.attrs.axis or 0)]
        return _with_argument(call, given, self._replaced(indices, 0, size, wraps=True))

    def _replaced(self, indices: Expr, harmless: int, size: Dim, wraps: bool) -> Expr:
        """A valid index stays, since what it reads may still show, as NaN times zero does."""
        compare = relax.op.equal if self.inverted else relax.op.not_equal
        shown = self.bb.emit(compare(self.mask, constant(0, dtype_of(self.mask))))

        def element(index: Sequence[Expr], given: Expr, is_shown: Expr, count: list[Expr]) -> Expr:
            value = given[index].astype("int64")
            is_valid = tirx.all(value >= (-count[0] if wraps else 0), value < count[0])
            other = tirx.const(harmless, given.dtype)
            return tirx.Select(tirx.any(is_shown[index], is_valid), given[index], other)

        dims = dims_of(indices)
        return compute(self.bb, "unmasked", dims, element, indices, reshape(shown, dims), [size])


def _check_bounds(
    mod: tvm.IRModule, is_gpu: bool, graph: Graph, bb: relax.BlockBuilder
) -> Rewriter:
    known, checked = KnownIndices(mod, graph, bb, is_gpu), dict[tuple[object, ...], Expr]()

    def checked_once(indices: Expr, data: Expr, axes: list[int], node: str) -> Expr:
        """Of the nodes that would refuse the same index, only the first is ever heard."""
        sizes = [dims_of(data)[axis] for axis in axes]
        if not is_static(*sizes):
            return ordering.checked(bb, indices, data, axes, node)
        key = (graph.origin(indices), dtype_of(indices), *sizes)
        if key not in checked:
            checked[key] = ordering.checked(bb, indices, data, axes, node)
        return ordering.viewed(bb, checked[key], dims_of(indices))

    def rewriter(var: Var) -> Expr | None:
        op, call = graph.op(var), graph.value(var)
        if op not in (*_ALONG_ONE_AXIS, "gather_nd", "scatter_nd"):
            return None
        (data, given), node = call.args[:2], f"node {graph.names[var]!r}"
        if (
            not has_shape(data)
            or not has_shape(given)
            or getattr(call.attrs, "mode", "fast") != "fast"
        ):
            return None
        indices, sizes = graph.unwrapped(given), dims_of(data)
        if op in _ALONG_ONE_AXIS:
            axes = [int(call.attrs.axis or 0) % len(sizes)]
        else:
            first = int(getattr(call.attrs, "batch_dims", 0))
            axes = list(range(first, first + dims_of(indices)[-1]))
        if op.endswith("elements"):
            _refuse_oversized(node, dims_of(indices), sizes, axes[0])
        if not axes:
            return None
        if op.endswith("_nd") and (direct := known.direct(op, call)) is not None:
            return direct
        values, limits = value_of(indices), [sizes[axis] for axis in axes]
        if values is not None and is_static(*limits):
            return _reading(call, constant(_from_front(node, values, limits), dtype_of(given)))
        return _reading(call, checked_once(indices, data, axes, graph.names[var]))

    return rewriter


def _from_front(node: str, indices: np.ndarray, sizes: list[int]) -> np.ndarray:
    """Successive indices belong to each of the sizes in turn."""
    limits = np.broadcast_to(sizes if sizes[1:] else sizes[0], indices.shape)
    if (outside := (indices < -limits) | (indices >= limits)).any():
        raise Error(
            f"{node}: index {indices[outside][0]} is outside an axis of size {limits[outside][0]}"
        )
    return indices % np.maximum(limits, 1)


def _reading(call: Expr, checked: Expr) -> Expr:
    if op_name(call) == "take":
        # Its default mode prints a warning that indices are taken on trust.
        return relax.op.take(call.args[0], checked, call.attrs.axis, "clip")
    return tvm.ir.Call(call.op, [call.args[0], checked, *call.args[2:]], call.attrs)


def _refuse_oversized(node: str, indices: list[Expr], data: list[Expr], axis: int) -> None:
    for n, (count, size) in enumerate(zip(indices, data)):
        if n != axis and isinstance(count, int) and isinstance(size, int) and count > size:
            raise Error(f"{node}: indices of shape {indices} do not fit data of shape {data}")
