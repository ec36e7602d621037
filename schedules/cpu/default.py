"""The schedule for every operator that has no kernel of ours: inlined, parallel, vectorised.

Loops are put in the order that LLVM's loop vectoriser wants, with a unit-stride spatial loop
innermost and no library call in it. Unlike TVM's vectoriser, LLVM's copes with symbolic extents
and with the branches of padding and concatenation.
"""

import contextlib

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tvm_ext.hardware.machine import Machine
from tvm_ext.schedules.common import blocks
from tvm_ext.schedules.dsl import vector_math
from tvm_ext.schedules.dsl.builder import SCHEDULED
from tvm_ext.schedules.dsl.index import Expr

_INLINE_MATH = {
    "tirx.exp": vector_math.exp,
    "tirx.sigmoid": vector_math.sigmoid,
    "tirx.tanh": vector_math.tanh,
    "tirx.erf": vector_math.erf,
}
# Fewer elements than this take less time than waking the other threads.
_THREADING_ELEMENTS = 16_384
_ENOUGH_ITEMS = 64
_UNROLLED_WINDOW = 9
_CHUNK = 2048


def schedule(func: tirx.PrimFunc, machine: Machine) -> tirx.PrimFunc:
    """`func` scheduled. Blocks that the primitives refuse stay serial."""
    if isinstance(func.body, s_tir.SBlockRealize):
        plan, children = blocks.inlined(func)
        for block in children:
            with contextlib.suppress(s_tir.ScheduleError):
                _order_loops(plan, block)
        func = plan.mod["main"]
    body = tvm_ffi.structural_map(func.body, (tvm.ir.Call, _inline_math))
    body = blocks.hide_divisions(body, _opaque)
    return func.with_body(body).with_attr(SCHEDULED, True)


def _opaque(value: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin("int64", "llvm.smax", value, tirx.const(0, "int64"))


def _inline_math(call: tvm.ir.Call) -> Expr:
    inline = _INLINE_MATH.get(call.op.name) if isinstance(call.op, tvm.ir.Op) else None
    return inline(call.args[0]) if inline and call.ty == "float32" else call


def _order_loops(plan: s_tir.Schedule, block: s_tir.schedule.SBlockRV) -> None:
    loops, axes, extents = (
        plan.get_loops(block),
        plan.get(block).iter_vars,
        blocks.extents(plan, block),
    )
    if len(loops) != len(axes) or 0 in extents:
        return
    spatial = [n for n, axis in enumerate(axes) if axis.iter_type == tirx.IterVar.DataPar]
    reduced = [loops[n] for n in range(len(loops)) if n not in spatial]
    long = [n for n in spatial if extents[n] != 1]
    if not long:
        return
    outer, inner = [loops[n] for n in spatial if n != long[-1]], loops[long[-1]]
    if blocks.elements([extents[n] for n in long[:-1]]) < _ENOUGH_ITEMS:
        pieces, inner = plan.split(inner, [None, min(_CHUNK, _chunk(extents[long[-1]]))])
        outer.append(pieces)
    # A tiny window, as in pooling, is unrolled in the vector loop, whose strided loads then leave
    # no gaps. A short one goes outside that loop, and a long sum stays inside it.
    window = blocks.elements([extents[n] for n in range(len(loops)) if n not in spatial])
    is_outside = _UNROLLED_WINDOW < window < _ENOUGH_ITEMS
    plan.reorder(*outer, *([*reduced, inner] if is_outside else [inner, *reduced]))
    for loop in reduced if window <= _UNROLLED_WINDOW else ():
        plan.unroll(loop)
    if None in extents or blocks.elements(extents) >= _THREADING_ELEMENTS:
        plan.parallel(plan.fuse(*outer) if len(outer) > 1 else outer[0])
    if reduced and window < _ENOUGH_ITEMS:
        plan.decompose_reduction(block, reduced[0])


def _chunk(extent: int | None) -> int:
    """Elements of the innermost loop that one work item takes."""
    return _CHUNK if extent is None else max(min(extent, 16), extent // 8)
