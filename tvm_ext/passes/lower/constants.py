"""Computes, while compiling, what depends on constants alone: mostly the packing of weights.

TVM's own pass generates code for one call after another, even for a reshape.
"""

import math

import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.target import Target

from tvm_ext.errors import Error, cause
from tvm_ext.hardware import host
from tvm_ext.hardware.machine import Machine
from tvm_ext.ir.tensors import Expr, constant, dims_of, dtype_of, has_shape, is_constant, is_static
from tvm_ext.passes import notes
from tvm_ext.passes.graph import Graph, Rewriter, Var, rewrite
from tvm_ext.runtime import pool
from tvm_ext.schedules.dsl.builder import SCHEDULED
from tvm_ext.support import parallel

# A larger tensor that is made from nothing is cheaper to make again than to store.
_MAX_CREATED_ELEMENTS = 1024
# Each function runs once, so generating it takes longer than running it.
_QUICK = {"kind": "llvm", "opt-level": 1}


def fold(mod: tvm.IRModule, machine: Machine) -> tvm.IRModule:
    def start(graph: Graph, bb: relax.BlockBuilder) -> Rewriter:
        folded = _Folding(mod, graph, machine).values()

        def rewriter(var: Var) -> Expr | None:
            return folded.get(var)

        return rewriter

    return relax.transform.CanonicalizeBindings()(rewrite(mod, start))


class _Folding:
    def __init__(self, mod: tvm.IRModule, graph: Graph, machine: Machine) -> None:
        self._mod, self._graph, self._machine = mod, graph, machine
        self._operands: dict[Var, list[Expr]] = {}
        for binding in graph.bindings:
            if (operands := self._constant_operands(binding.var)) is not None:
                self._operands[binding.var] = operands

    def _constant_operands(self, var: Var) -> list[Expr] | None:
        op, call = self._graph.op(var), self._graph.value(var)
        if op not in ("call_tir", "reshape") or not has_shape(var) or not is_static(*dims_of(var)):
            return None
        operands = [call.args[0]] if op == "reshape" else list(call.args[1].fields)
        if not all(is_constant(x) or x in self._operands for x in operands):
            return None
        if (
            op == "call_tir"
            and self._machine.is_gpu
            and self._mod[call.args[0]].attrs.get(SCHEDULED)
        ):
            return None
        is_worth_it = operands or math.prod(dims_of(var)) <= _MAX_CREATED_ELEMENTS
        return operands if is_worth_it else None

    def values(self) -> dict[Var, Expr]:
        graph = self._graph
        calls = [var for var in self._operands if graph.op(var) == "call_tir"]
        funcs = {x: self._mod[graph.value(x).args[0]].without_attr(notes.NOTE) for x in calls}
        keys = {var: tvm_ffi.structural_hash(func) for var, func in funcs.items()}
        distinct = {keys[var]: func for var, func in funcs.items()}
        pool.install()
        built = dict(
            zip(distinct, parallel.mapped(_runnable, [*distinct.values()], len(host.cpus())))
        )
        found: dict[Var, Expr] = {}
        # Layers that share their weights, as ALBERT's do, share the packed copy too.
        results: dict[tuple[object, ...], Expr] = {}
        for var, operands in self._operands.items():
            known = [x if is_constant(x) else found[x] for x in operands]
            key = (keys.get(var), tuple(dims_of(var)), *map(_identity, known))
            if key not in results:
                results[key] = _evaluated(built.get(keys.get(var, 0)), known, var)
            found[var] = results[key]
        return found


def _identity(known: Expr) -> object:
    """A kernel's small tables are made anew for each layer, so those go by their contents."""
    if math.prod(dims_of(known)) > _MAX_CREATED_ELEMENTS:
        return known
    return dtype_of(known), tuple(dims_of(known)), known.value.numpy().tobytes()


def _evaluated(kernel: tvm_ffi.Function | None, known: list[Expr], var: Var) -> Expr:
    """Without a kernel it is a reshape."""
    tensors = [x.value for x in known]
    if kernel is None:
        return constant(tensors[0].numpy().reshape(dims_of(var)))
    result = tvm.runtime.empty(dims_of(var), dtype_of(var))
    try:
        pool.with_threads(1, lambda: kernel(*tensors, result))
    except ValueError as error:
        raise Error(cause(error)) from None  # a kernel refuses its data, and names its node
    return tvm.ir.GenericConst(result, var.ty)


def _runnable(func: tirx.PrimFunc) -> tvm_ffi.Function:
    return tvm.tirx.build(func.with_attr("global_symbol", "main"), Target(_QUICK))["main"]
