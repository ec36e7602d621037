"""The schedule for every operator that has no kernel of ours: inlined, parallel, vectorised.

Loops are put in the order that LLVM's loop vectoriser wants, with a unit-stride spatial loop
innermost and no library call in it. Unlike TVM's vectoriser, LLVM's copes with symbolic extents
and with the branches of padding and concatenation.
"""

import contextlib
import math

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tvm_ext.machine import item_bytes
from tvm_ext.schedules import vector_math
from tvm_ext.schedules.builder import SCHEDULED
from tvm_ext.schedules.index import Expr

_INLINE_MATH = {
    "tirx.exp": vector_math.exp,
    "tirx.sigmoid": vector_math.sigmoid,
    "tirx.tanh": vector_math.tanh,
    "tirx.erf": vector_math.erf,
}
# Fewer elements than this take less time than waking the other threads.
_THREADING_ELEMENTS = 16_384
_ENOUGH_ITEMS = 64
_CHUNK = 2048


def schedule(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """`func` scheduled. Blocks that the primitives refuse stay serial."""
    if isinstance(func.body, s_tir.SBlockRealize):
        plan = s_tir.Schedule(func, error_render_level="none")
        root = plan.get_sblock(func.body.block.name_hint)
        _inline(plan, root)
        for block in plan.get_child_blocks(root):
            with contextlib.suppress(s_tir.ScheduleError):
                _order_loops(plan, block)
        func = plan.mod["main"]
    body = tvm_ffi.structural_map(func.body, (tvm.ir.Call, _inline_math))
    body = tvm_ffi.structural_map(body, (s_tir.SBlockRealize, _hide_divisions))
    return func.with_body(body).with_attr(SCHEDULED, True)


def accept_unaligned(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """`func` without the promise of 64-byte alignment, which callers' arrays do not keep."""
    relaxed = {
        param: tirx.decl_buffer(
            param.shape,
            param.dtype,
            param.name,
            strides=param.strides,
            elem_offset=param.elem_offset,
            data_alignment=item_bytes(str(param.dtype)),
            layout=param.layout,
        )
        for param in func.params
        if tirx.is_buffer_var(param) and param.data_alignment > item_bytes(str(param.dtype))
    }
    if not relaxed:
        return func
    return tvm_ffi.structural_map(func, (tirx.Var, lambda var: relaxed.get(var, var)))


def _inline_math(call: tvm.ir.Call) -> Expr:
    inline = _INLINE_MATH.get(call.op.name) if isinstance(call.op, tvm.ir.Op) else None
    return inline(call.args[0]) if inline and call.ty == "float32" else call


def _hide_divisions(block: s_tir.SBlockRealize) -> s_tir.SBlockRealize:
    """Keeps TVM's simplifier from the coordinates of a fused loop with symbolic extents.

    It would spend minutes on each index that they appear in. LLVM computes them once a row.
    """

    def hidden(value: Expr) -> Expr:
        if len(tirx.analysis.undefined_vars(value)) < 2 or not _has_division(value):
            return value
        zero = tirx.const(0, "int64")
        return tirx.call_llvm_pure_intrin("int64", "llvm.smax", _truncating(value), zero)

    values = [hidden(value) if value.ty == "int64" else value for value in block.iter_values]
    return s_tir.SBlockRealize(values, block.predicate, block.block)


def _has_division(value: Expr) -> bool:
    return isinstance(value, tirx.FloorDiv | tirx.FloorMod)


def _truncating(value: Expr) -> Expr:
    if not _has_division(value):
        return value
    divide = tirx.truncdiv if isinstance(value, tirx.FloorDiv) else tirx.truncmod
    return divide(_truncating(value.a), value.b)


def _is_reduction(block: s_tir.SBlock) -> bool:
    return any(axis.iter_type != tirx.IterVar.DataPar for axis in block.iter_vars)


def _extents(plan: s_tir.Schedule, block: s_tir.schedule.SBlockRV) -> list[int | None]:
    extents = (axis.dom.extent for axis in plan.get(block).iter_vars)
    return [int(extent) if isinstance(extent, tirx.IntImm) else None for extent in extents]


def _elements(extents: list[int | None]) -> int:
    return math.prod(_ENOUGH_ITEMS if extent is None else extent for extent in extents)


def _inline(plan: s_tir.Schedule, root: s_tir.schedule.SBlockRV) -> None:
    """Inlines each element-wise block that its one consumer reads about once."""
    for block in plan.get_child_blocks(root):
        consumers = plan.get_consumers(block)
        if _is_reduction(plan.get(block)) or not consumers:
            continue
        reads = sum(_elements(_extents(plan, consumer)) for consumer in consumers)
        if reads <= 2 * _elements(_extents(plan, block)):
            with contextlib.suppress(s_tir.ScheduleError):
                plan.compute_inline(block)


def _order_loops(plan: s_tir.Schedule, block: s_tir.schedule.SBlockRV) -> None:
    loops, axes, extents = plan.get_loops(block), plan.get(block).iter_vars, _extents(plan, block)
    if len(loops) != len(axes) or 0 in extents:
        return
    spatial = [n for n, axis in enumerate(axes) if axis.iter_type == tirx.IterVar.DataPar]
    reduced = [loops[n] for n in range(len(loops)) if n not in spatial]
    long = [n for n in spatial if extents[n] != 1]
    if not long:
        return
    outer, inner = [loops[n] for n in spatial if n != long[-1]], loops[long[-1]]
    if _elements([extents[n] for n in long[:-1]]) < _ENOUGH_ITEMS:
        pieces, inner = plan.split(inner, [None, min(_CHUNK, _chunk(extents[long[-1]]))])
        outer.append(pieces)
    # A short window, as in pooling, goes outside the vector loop; a long sum stays inside it.
    window = _elements([extents[n] for n in range(len(loops)) if n not in spatial])
    plan.reorder(*outer, *([*reduced, inner] if window < _ENOUGH_ITEMS else [inner, *reduced]))
    if None in extents or _elements(extents) >= _THREADING_ELEMENTS:
        plan.parallel(plan.fuse(*outer) if len(outer) > 1 else outer[0])
    if reduced and window < _ENOUGH_ITEMS:
        plan.decompose_reduction(block, reduced[0])


def _chunk(extent: int | None) -> int:
    """Elements of the innermost loop that one work item takes."""
    return _CHUNK if extent is None else max(min(extent, 16), extent // 8)
