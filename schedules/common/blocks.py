"""What the default schedules share: inlining TVM's blocks, and working round its passes."""

import contextlib
import math
import re
from collections.abc import Callable

import tvm_ffi
from tvm import s_tir, tirx

from tvm_ext.hardware.machine import item_bytes
from tvm_ext.schedules.dsl.index import Expr

_ASSUMED_EXTENT = 64
_THREAD_AXES = {f"{kind}Idx.{axis}" for kind in ("block", "thread") for axis in "xyz"}
_NAME_LENGTH = 40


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


def with_plain_sizes(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """`func` with a variable for each size of a parameter that is a formula, such as 8 * n + 40.

    TVM's analysis of a fused loop fails on some of those.
    """
    sizes = [size for x in func.params if tirx.is_buffer_var(x) for size in x.shape]
    formulas = [size for size in sizes if not isinstance(size, tirx.IntImm | tirx.Var)]
    variables = [tirx.Var("size", "int64") for _ in formulas]

    def plain(expr: Expr) -> Expr:
        pairs = zip(formulas, variables)
        return next((var for known, var in pairs if tvm_ffi.structural_equal(known, expr)), expr)

    kinds = tuple({type(size) for size in formulas})
    return tvm_ffi.structural_map(func, (kinds, plain), order="pre") if formulas else func


def hide_divisions(body: tirx.Stmt, opaque: Callable[[Expr], Expr]) -> tirx.Stmt:
    """Keeps TVM's simplifier from the coordinates of a fused loop with symbolic extents.

    It would spend minutes on each index that they appear in. `opaque` is a call that it cannot see
    through, and that gives back any value that is not negative.
    """

    def hidden(value: Expr) -> Expr:
        is_symbolic = _has_division(value) and _has_symbolic_divisor(value)
        return opaque(_truncating(value)) if is_symbolic and value.ty == "int64" else value

    def rewritten(block: s_tir.SBlockRealize) -> s_tir.SBlockRealize:
        values = [hidden(value) for value in block.iter_values]
        return s_tir.SBlockRealize(values, block.predicate, block.block)

    return tvm_ffi.structural_map(body, (s_tir.SBlockRealize, rewritten))


def _has_symbolic_divisor(value: Expr) -> bool:
    return _has_division(value) and (
        not isinstance(value.b, tirx.IntImm) or _has_symbolic_divisor(value.a)
    )


def _has_division(value: Expr) -> bool:
    return isinstance(value, tirx.FloorDiv | tirx.FloorMod)


def _truncating(value: Expr) -> Expr:
    if not _has_division(value):
        return value
    divide = tirx.truncdiv if isinstance(value, tirx.FloorDiv) else tirx.truncmod
    return divide(_truncating(value.a), value.b)


def _is_reduction(block: s_tir.SBlock) -> bool:
    return any(axis.iter_type != tirx.IterVar.DataPar for axis in block.iter_vars)


def extents(plan: s_tir.Schedule, block: s_tir.schedule.SBlockRV) -> list[int | None]:
    sizes = (axis.dom.extent for axis in plan.get(block).iter_vars)
    return [int(extent) if isinstance(extent, tirx.IntImm) else None for extent in sizes]


def elements(sizes: list[int | None]) -> int:
    return math.prod(_ASSUMED_EXTENT if extent is None else extent for extent in sizes)


def inlined(func: tirx.PrimFunc) -> tuple[s_tir.Schedule, list[s_tir.schedule.SBlockRV]]:
    """Inlines each element-wise block that is read about once. Gives the blocks that are left."""
    plan = s_tir.Schedule(with_plain_sizes(func), error_render_level="none")
    root = plan.get_sblock(func.body.block.name_hint)
    for block in plan.get_child_blocks(root):
        consumers = plan.get_consumers(block)
        if _is_reduction(plan.get(block)) or not consumers:
            continue
        reads = sum(elements(extents(plan, consumer)) for consumer in consumers)
        if reads <= 2 * elements(extents(plan, block)):
            with contextlib.suppress(s_tir.ScheduleError):
                plan.compute_inline(block)
    return plan, list(plan.get_child_blocks(root))


def with_plain_names(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Names of nodes, inputs and sizes reach a GPU's source, where they must be new identifiers."""
    renamed: dict[tirx.Var, tirx.Var] = {}

    def plain(var: tirx.Var) -> tirx.Var:
        if var.name in _THREAD_AXES:
            return var
        if var not in renamed:
            name = "v_" + re.sub(r"[^A-Za-z0-9]+", "_", var.name)[:_NAME_LENGTH].strip("_")
            renamed[var] = tirx.Var(name, var.ty)
        return renamed[var]

    return tvm_ffi.structural_map(func, (tirx.Var, plain))
