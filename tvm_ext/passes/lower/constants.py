"""Computes what depends on constants alone: mostly the packing of weights.

TVM's own pass generates code for one call after another, even for a reshape. A large result may be
deferred until the model is loaded. It is then a constant that holds its recipe, and no tensor.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import tvm
import tvm_ffi
from tvm import relax, te, tirx, topi
from tvm.target import Target

from tvm_ext.errors import Error, cause
from tvm_ext.hardware import host, targets
from tvm_ext.hardware.machine import Machine, item_bytes
from tvm_ext.ir import learned
from tvm_ext.ir.tensors import (
    Expr,
    constant,
    dims_of,
    dtype_of,
    has_shape,
    is_constant,
    is_static,
    op_name,
    reshape,
    value_of,
)
from tvm_ext.passes import notes
from tvm_ext.passes.graph import Graph, Rewriter, Var, rewrite
from tvm_ext.passes.lower.steps import Described
from tvm_ext.problems import Map
from tvm_ext.runtime import pool
from tvm_ext.runtime.weights import LARGE_BYTES
from tvm_ext.schedules.common.blocks import accept_unaligned
from tvm_ext.schedules.dsl import parts
from tvm_ext.schedules.dsl.builder import SCHEDULED
from tvm_ext.schedules.portable import maps
from tvm_ext.support import parallel

# A larger tensor that is made from nothing is cheaper to make again than to store.
_MAX_CREATED_ELEMENTS = 1024
# Each function runs once, so generating it takes longer than running it.
ONCE = "tvm_ext.runs_once"
_QUICK = {"kind": "llvm", "opt-level": 1}


class Recipe(NamedTuple):
    func: tirx.PrimFunc
    operands: list[Expr]


def recipe_of(known: Expr) -> Recipe | None:
    if not isinstance(known.value, tvm_ffi.Array):
        return None
    func, *operands = known.value
    return Recipe(func, operands)


def is_loaded(known: Expr) -> bool:
    """Whether a constant stays out of the library."""
    return _is_large(known) or _is_unknown(known)


def _is_unknown(known: Expr) -> bool:
    """A hidden weight, or a recipe."""
    return is_constant(known) and isinstance(known.value, tvm_ffi.Shape | tvm_ffi.Array)


def _is_large(known: Expr) -> bool:
    is_tensor = isinstance(known.ty, relax.TensorType)
    return is_tensor and math.prod(dims_of(known)) * item_bytes(dtype_of(known)) >= LARGE_BYTES


def fold(mod: tvm.IRModule, machine: Machine, described: Described, defers: bool) -> tvm.IRModule:
    def start(graph: Graph, bb: relax.BlockBuilder) -> Rewriter:
        folded = _Folding(mod, graph, machine, described).values(defers)

        def rewriter(var: Var) -> Expr | None:
            return folded.get(var)

        return rewriter

    return relax.transform.CanonicalizeBindings()(rewrite(mod, start))


class _Folding:
    def __init__(
        self, mod: tvm.IRModule, graph: Graph, machine: Machine, described: Described
    ) -> None:
        self._mod, self._graph, self._machine = mod, graph, machine
        # A GPU's maps are built again for this process, so that a constant gets the same steps.
        self._maps = {x: y for x, y in described.items() if machine.is_gpu and isinstance(y, Map)}
        self._operands: dict[Var, list[Expr]] = {}
        for binding in graph.bindings:
            if (operands := self._constant_operands(binding.var)) is not None:
                self._operands[binding.var] = operands

    def _constant_operands(self, var: Var) -> list[Expr] | None:
        op, call = self._graph.op(var), self._graph.value(var)
        if op not in ("call_tir", "reshape") or not has_shape(var) or not is_static(*dims_of(var)):
            return None
        operands = [call.args[0]] if op == "reshape" else list(call.args[1].fields)
        operands = [
            self._graph.value(x) if is_constant(self._graph.value(x)) else x for x in operands
        ]
        if not all(is_constant(x) or x in self._operands for x in operands):
            return None
        if (
            op == "call_tir"
            and self._machine.is_gpu
            and self._mod[call.args[0]].attrs.get(SCHEDULED)
            and call.args[0].name_hint not in self._maps
        ):
            return None
        is_worth_it = operands or math.prod(dims_of(var)) <= _MAX_CREATED_ELEMENTS
        return operands if is_worth_it else None

    def values(self, defers: bool) -> dict[Var, Expr]:
        deferred = self._deferred() if defers else set()
        computed = set(self._operands) - deferred
        for var in reversed(self._operands):
            if var in computed:
                computed.update(x for x in self._operands[var] if not is_constant(x))
        funcs = {var: func for var in self._operands if (func := self._func(var, var in deferred))}
        keys = {var: tvm_ffi.StructuralKey(func) for var, func in funcs.items()}
        distinct = {keys[var]: func for var, func in funcs.items() if var in computed}
        pool.install()
        built = dict(
            zip(distinct, parallel.mapped(_runnable, [*distinct.values()], len(host.cpus())))
        )
        tensors: dict[Var, Expr] = {}
        found: dict[Var, Expr] = {}
        # Layers that share their weights, as ALBERT's do, share the packed copy too.
        results: dict[tuple[object, ...], Expr] = {}

        def shared(var: Var, values: dict[Var, Expr], make: Callable[[list[Expr]], Expr]) -> Expr:
            known = [x if is_constant(x) else values[x] for x in self._operands[var]]
            key = (values is found, keys.get(var), tuple(dims_of(var)), *map(_identity, known))
            if key not in results:
                results[key] = make(known)
            return results[key]

        for var in self._operands:
            if var in computed:
                evaluate = functools.partial(_evaluated, built.get(keys.get(var)), var)
                found[var] = tensors[var] = shared(var, tensors, evaluate)
            if var in deferred:
                found[var] = shared(var, found, functools.partial(_deferring, funcs.get(var), var))
        return found

    def _deferred(self) -> set[Var]:
        """What comes from hidden weights or is large, if its kernel refuses no data."""
        chosen = set[Var]()
        for var, operands in self._operands.items():
            call = self._graph.value(var)
            note = notes.attached(self._mod[call.args[0]]) if op_name(call) == "call_tir" else None
            is_safe = note is None or note.operator in ("other", "einsum", "concat")
            is_learned = any(x in chosen or _is_unknown(x) for x in operands)
            if is_safe and (is_learned or (_is_large(var) and any(map(_is_large, operands)))):
                chosen.add(var)
        return chosen

    def _func(self, var: Var, is_deferred: bool) -> tirx.PrimFunc | None:
        """A reshape needs none, unless its operand is yet to be made."""
        call = self._graph.value(var)
        if op_name(call) == "call_tir" and call.args[0].name_hint in self._maps:
            return _host_map(self._maps[call.args[0].name_hint])
        if op_name(call) == "call_tir":
            return self._mod[call.args[0]].without_attr(notes.NOTE)
        if not is_deferred or is_constant(call.args[0]):
            return None
        source = te.placeholder(dims_of(call.args[0]), dtype_of(var))
        return te.create_prim_func([source, topi.reshape(source, dims_of(var))], "int64")


@functools.lru_cache(maxsize=64)
def _host_map(problem: Map) -> tirx.PrimFunc:
    return maps.build(problem, targets.machine(targets.target("cpu")))


def _identity(known: Expr) -> object:
    """A kernel's small tables are made anew for each layer, so those go by their contents."""
    if (number := learned.number_of(known)) is not None:
        return number, tuple(dims_of(known))
    if _is_unknown(known) or math.prod(dims_of(known)) > _MAX_CREATED_ELEMENTS:
        return known
    return dtype_of(known), tuple(dims_of(known)), known.value.numpy().tobytes()


def _deferring(func: tirx.PrimFunc | None, var: Var, known: list[Expr]) -> Expr:
    if func is None:
        return _evaluated(None, var, known)
    func = accept_unaligned(func.without_attr("global_symbol"))
    return tvm.ir.GenericConst(
        [func.with_attr(SCHEDULED, True).with_attr(ONCE, True), *known], var.ty
    )


def _evaluated(kernel: tvm_ffi.Function | None, var: Var, known: list[Expr]) -> Expr:
    """Without a kernel it is a reshape."""
    if kernel is None:
        return reshape(known[0], dims_of(var))
    tensors = [constant(value_of(x)).value if _is_unknown(x) else x.value for x in known]
    result = tvm.runtime.empty(dims_of(var), dtype_of(var))
    try:
        pool.with_threads(1, lambda: kernel(*tensors, result))
    except ValueError as error:
        raise Error(cause(error)) from None  # a kernel refuses its data, and names its node
    return tvm.ir.GenericConst(result, var.ty)


def _runnable(func: tirx.PrimFunc) -> tvm_ffi.Function:
    mod = parts.included(tvm.IRModule({"main": func.with_attr("global_symbol", "main")}))
    return tvm.tirx.build(mod, Target(_QUICK))["main"]
