"""Legalises and schedules the operators that no kernel of ours took; lists all kernels."""

import dataclasses
import functools
import json
import re
from collections.abc import Callable, Iterator

import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.relax import transform

from tvm_ext.hardware.machine import Machine
from tvm_ext.ir.tensors import Expr, dims_of, for_formulas, has_shape, is_constant, op_name, reshape
from tvm_ext.passes import notes
from tvm_ext.passes.graph import (
    RESHAPES,
    Graph,
    Rewriter,
    Var,
    add_function,
    content_name,
    inputs_of,
    node_names,
    rewrite,
)
from tvm_ext.passes.lower import constants, merging, textures
from tvm_ext.passes.lower.steps import Described, Expecting
from tvm_ext.schedules.common.blocks import accept_unaligned, with_plain_names
from tvm_ext.schedules.cpu import default as cpu_default
from tvm_ext.schedules.dsl.builder import SCHEDULED
from tvm_ext.schedules.gpu import cuda, opencl
from tvm_ext.schedules.gpu import default as gpu_default


def schedule_rest(
    mod: tvm.IRModule,
    machine: Machine,
    expect: Expecting | None = None,
    described: Described | None = None,
) -> tvm.IRModule:
    """With `expect`, a CPU's constants may be recipes, which only our driver can build.

    With `described`, small steps are merged.
    """
    schedule = gpu_default.schedule if machine.is_gpu else cpu_default.schedule
    mod, defers = rewrite(mod, _as_views), bool(expect) and not machine.is_gpu
    for step in (
        relax.backend.DispatchSampling(),
        relax.backend.DispatchSortScan(),
        transform.LegalizeOps(skip_ops=["relax.reshape"], enable_warning=False),
        functools.partial(
            constants.fold, machine=machine, described=described or {}, defers=defers
        ),
        textures.place_constants,
        transform.DeadCodeElimination(),
    ):
        mod = step(mod)
    if described is not None:
        mod = merging.merge(mod, machine, described)
    listed: list[notes.Note] = []
    scheduled: dict[int, tuple[tirx.PrimFunc, tirx.PrimFunc]] = {}
    by_body: dict[tirx.Stmt, tirx.PrimFunc] = {}  # layers that share a kernel differ in their note

    def finish(name: str, func: tirx.PrimFunc, node: str) -> tirx.PrimFunc:
        note = notes.attached(func) or notes.default(name, node)
        listed.append(dataclasses.replace(note, scopes=textures.scopes(func)))
        if func.body in by_body:
            return by_body[func.body]
        func = func.without_attr(notes.NOTE)
        key = tvm_ffi.structural_hash(func)
        if key not in scheduled or not tvm_ffi.structural_equal(scheduled[key][0], func):
            done = func if func.attrs.get(SCHEDULED) else schedule(func, machine)
            if machine.kind == "opencl":
                done = opencl.printable(done)
            elif machine.kind == "cuda":
                done = cuda.printable(done)
            scheduled[key] = (
                func,
                with_plain_names(done) if machine.is_gpu else accept_unaligned(done),
            )
            if expect and not machine.is_gpu:
                expect(_kind(name), scheduled[key][1])
        return by_body.setdefault(func.body, scheduled[key][1])

    mod = _replace_kernels(mod, finish)
    names = [
        call.args[0].name_hint for func in _relax_functions(mod) for call in _kernel_calls(func)
    ]
    entries = [dataclasses.asdict(note) | {"function": name} for note, name in zip(listed, names)]
    return mod.with_attr(notes.NOTES, json.dumps(entries))


def _kind(name: str) -> str:
    return re.sub(r"\d+$", "", name)


def _as_views(graph: Graph, bb: relax.BlockBuilder) -> Rewriter:
    """Makes a `reshape`, which copies nothing, of each operator that only changes the shape."""

    def rewriter(var: Var) -> Expr | None:
        op, call = graph.op(var), graph.value(var)
        if op in RESHAPES and has_shape(var):
            return reshape(call.args[0], dims_of(var))
        if op in ("", "call_tir") or not any(map(is_constant, inputs_of(call))):
            return None
        args = tvm_ffi.structural_map(
            call.args, (tvm.ir.GenericConst, lambda x: for_formulas(bb, x))
        )
        return tvm.ir.Call(call.op, args, call.attrs, call.ty_args)

    return rewriter


def _relax_functions(mod: tvm.IRModule) -> Iterator[relax.Function]:
    return (func for _, func in mod.functions_items() if isinstance(func, relax.Function))


def _kernel_calls(func: relax.Function) -> list[Expr]:
    parts: list[Expr] = []
    relax.analysis.post_order_visit(func, parts.append)
    return [part for part in parts if op_name(part) == "call_tir"]


@relax.expr_functor.mutator
class _KernelReplacer(relax.PyExprMutator):
    def __init__(
        self, mod: tvm.IRModule, replace: Callable[[str, tirx.PrimFunc, str], tirx.PrimFunc]
    ) -> None:
        super().__init__(mod)
        self._mod, self._replace = mod, replace
        self._names: dict[Var, str] = {}
        self._added: dict[tirx.PrimFunc, tvm.ir.GlobalVar] = {}

    def visit_seq_expr_(self, body: relax.SeqExpr) -> Expr:
        self._names |= node_names([binding for block in body.blocks for binding in block.bindings])
        return super().visit_seq_expr_(body)

    def visit_var_binding_(self, binding: relax.VarBinding) -> None:
        call = binding.value
        if op_name(call) == "call_tir":
            name = call.args[0].name_hint
            func = self._replace(
                name, self._mod[name], self._names.get(binding.var, binding.var.name)
            )
            if func not in self._added:
                self._added[func] = add_function(
                    self.builder_, func, content_name(_kind(name), func)
                )
            call = tvm.ir.Call(
                call.op, [self._added[func], *call.args[1:]], call.attrs, call.ty_args
            )
            binding = relax.VarBinding(binding.var, self.builder_.normalize(call))
        super().visit_var_binding_(binding)


def _replace_kernels(
    mod: tvm.IRModule, replace: Callable[[str, tirx.PrimFunc, str], tirx.PrimFunc]
) -> tvm.IRModule:
    """Gives each call the function that `replace` makes of its name, its old one and its node."""
    replacer = _KernelReplacer(mod, replace)
    for name, func in mod.functions_items():
        if isinstance(func, relax.Function):
            replacer.builder_.update_func(name, replacer.visit_expr(func))
    return transform.DeadCodeElimination()(replacer.builder_.get())
