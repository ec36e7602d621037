"""Cuts the rows of a wide matrix product before it is computed, as in a language model's shift.

The rows that were cut off then cost nothing, and a loss can join the product.
"""

from collections.abc import Callable

import tvm
from tvm import relax

from tvm_ext.ir.tensors import CORNER, Expr, corner, dims_of, emit_named, has_shape, same_dim
from tvm_ext.passes.graph import Graph, Rewriter, Var

# What lies between a head and its logits: a bias, a scale, a soft cap and a cast.
_STEPS = ("add", "astype", "divide", "multiply", "tanh")


def hoist(mod: tvm.IRModule) -> Callable[[Graph, relax.BlockBuilder], Rewriter]:
    def start(graph: Graph, bb: relax.BlockBuilder) -> Rewriter:
        def rewriter(var: Var) -> Expr | None:
            source = _source_of_rows(mod, graph, var)
            chain = None if source is None else _from_product(graph, source)
            if not chain:
                return None
            old = graph.value(chain[0]).args[0]
            if graph.op(var) == "strided_slice":
                cut = graph.value(var)
                new = bb.emit(tvm.ir.Call(cut.op, [old, *cut.args[1:]], cut.attrs))
            else:
                new = corner(bb, old, [*dims_of(var)[:-1], dims_of(old)[-1]])
            for member in chain:
                call = graph.value(member)
                args = [new if arg.same_as(old) else arg for arg in call.args]
                value = tvm.ir.Call(call.op, args, call.attrs)
                old, new = member, emit_named(bb, value, graph.names[member])
            return new

        return rewriter

    return start


def _source_of_rows(mod: tvm.IRModule, graph: Graph, var: Var) -> Expr | None:
    """The tensor that `var` is a slice of, if that leaves its last axis whole."""
    call = graph.value(var)
    if graph.op(var) not in ("strided_slice", "call_tir") or not has_shape(var):
        return None
    if graph.op(var) == "strided_slice":
        axes, rank = call.args[1], var.ty.ndim
        is_of_rows = isinstance(axes, relax.Tuple) and all(
            int(axis) % rank != rank - 1 for axis in axes.fields
        )
        return call.args[0] if is_of_rows else None
    attrs = mod[call.args[0]].attrs
    if not attrs or CORNER not in attrs:
        return None
    source = call.args[1][0]
    return source if same_dim(dims_of(source)[-1], dims_of(var)[-1]) else None


def _from_product(graph: Graph, last: Expr) -> list[Var]:
    """The product and the steps that lead to `last`, if they treat all rows alike."""
    chain = [last]
    while graph.op(chain[0]) in ("matmul", *_STEPS) and graph.has_one_user(chain[0]):
        args = graph.value(chain[0]).args
        if not all(map(has_shape, args)):
            break
        if graph.op(chain[0]) == "matmul":
            data, weights = args
            sizes = dims_of(weights)
            is_matrix = len(sizes) == 2 and all(isinstance(size, int) for size in sizes)
            is_wide = is_matrix and sizes[1] >= sizes[0] and not weights.same_as(data)
            return chain if is_wide and data.ty.ndim == last.ty.ndim else []
        varying = [x for x in args if not all(same_dim(size, 1) for size in dims_of(x)[:-1])]
        if len(varying) != 1 or varying[0].ty.ndim != last.ty.ndim:
            break
        chain.insert(0, varying[0])
    return []
