"""The schedule for every operator that has no kernel of ours: a thread for each output element."""

import contextlib

import tvm_ffi
from tvm import s_tir, tirx

from tvm_ext.hardware.machine import Machine
from tvm_ext.schedules.common import blocks
from tvm_ext.schedules.dsl.builder import SCHEDULED
from tvm_ext.schedules.dsl.index import Expr, as_expr


def schedule(func: tirx.PrimFunc, machine: Machine) -> tirx.PrimFunc:
    """`func` scheduled. What the primitives refuse runs in a single thread."""
    if not isinstance(func.body, s_tir.SBlockRealize):
        return func.with_body(_in_one_thread(func.body)).with_attr(SCHEDULED, True)
    plan, children = blocks.inlined(func)
    for block in children:
        with contextlib.suppress(s_tir.ScheduleError):
            _bind(plan, block, machine.threads)
    func = plan.mod["main"]
    root = func.body.block
    nests = root.body.seq if isinstance(root.body, tirx.SeqStmt) else [root.body]
    nests = [blocks.hide_divisions(_in_one_thread(nest), _opaque) for nest in nests]
    body = tirx.SeqStmt(nests) if nests[1:] else nests[0]
    block = s_tir.SBlock([], [], [], root.name_hint, body, alloc_buffers=root.alloc_buffers)
    return func.with_body(s_tir.SBlockRealize([], True, block)).with_attr(SCHEDULED, True)


def _opaque(value: Expr) -> Expr:
    return tirx.call_pure_extern("int64", "max", value, as_expr(0))


def _bind(plan: s_tir.Schedule, block: s_tir.schedule.SBlockRV, threads: int) -> None:
    loops, axes = plan.get_loops(block), plan.get(block).iter_vars
    spatial = [x for x, axis in zip(loops, axes) if axis.iter_type == tirx.IterVar.DataPar]
    if len(loops) != len(axes) or not spatial or 0 in blocks.extents(plan, block):
        return
    plan.reorder(*spatial, *(loop for loop in loops if not any(map(loop.same_as, spatial))))
    outer, inner = plan.split(plan.fuse(*spatial) if spatial[1:] else spatial[0], [None, threads])
    plan.bind(outer, "blockIdx.x")
    plan.bind(inner, "threadIdx.x")


def _in_one_thread(statement: tirx.Stmt) -> tirx.Stmt:
    """Leaves alone a statement that launches kernels itself."""
    loops: list[tirx.For] = []
    marks: list[tirx.AttrStmt] = []
    tvm_ffi.structural_walk(statement, [(tirx.For, loops.append), (tirx.AttrStmt, marks.append)])
    if any(x.thread_binding is not None for x in loops) or any(
        x.attr_key == "thread_extent" for x in marks
    ):
        return statement
    serial = tvm_ffi.structural_map(
        statement,
        (tirx.For, lambda x: tirx.For(x.loop_var, x.min, x.extent, tirx.ForKind.SERIAL, x.body)),
    )
    axis = tirx.IterVar(None, tirx.Var("threadIdx.x", "int32"), 1, "threadIdx.x")
    return tirx.For(tirx.Var("only", "int32"), 0, 1, tirx.ForKind.THREAD_BINDING, serial, axis)
