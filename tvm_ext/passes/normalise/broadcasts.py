"""Applies a step of one operand before a broadcast, so that each value is computed once."""

import tvm
from tvm import relax

from tvm_ext.ir.tensors import Expr, dims_of, dtype_of, emit_named, has_shape
from tvm_ext.passes.graph import Graph, Var
from tvm_ext.schedules.common import scalar_steps


def postponed(graph: Graph, bb: relax.BlockBuilder, var: Var) -> Expr | None:
    steps, source = list[Var](), var
    while _is_unary(graph, source):
        steps.insert(0, source)
        source = graph.value(source).args[0]
    if not steps or graph.op(source) != "broadcast_to":
        return None
    value = graph.value(source).args[0]
    for step in steps:
        call = graph.value(step)
        value = emit_named(bb, tvm.ir.Call(call.op, [value], call.attrs), graph.names[step])
    return relax.op.broadcast_to(value, dims_of(var))


def _is_unary(graph: Graph, var: Expr) -> bool:
    name, call = graph.op(var).removeprefix("nn."), graph.value(var)
    if not name or len(call.args) != 1 or not has_shape(var) or not has_shape(call.args[0]):
        return False
    return scalar_steps.exists(name, dtype_of(call.args[0]))
