"""From scheduled kernels to a program for TVM's virtual machine, with its memory accounted for."""

from collections.abc import Sequence

import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.relax import transform

from tvm_ext.errors import NeedsStaticSizes
from tvm_ext.hardware.machine import item_bytes
from tvm_ext.ir.tensors import (
    Dim,
    Expr,
    Requirement,
    dims_of,
    dtype_of,
    has_shape,
    op_name,
    requirement,
)
from tvm_ext.problems import TensorSpec
from tvm_ext.runtime.vm import FOOTPRINT, FOOTPRINT_VALUES
from tvm_ext.schedules.dsl.builder import Builder, cast, constant
from tvm_ext.schedules.dsl.index import as_expr


def to_virtual_machine(mod: tvm.IRModule) -> tvm.IRModule:
    """TVM's own last passes, with storage in size classes and a function for the footprint."""
    for step in (
        transform.ToNonDataflow(),
        transform.RemovePurityChecking(),
        transform.CallTIRRewrite(),
    ):
        mod = step(mod)
    footprint = _footprint(mod["main"])
    mod = transform.LowerAllocTensor()(transform.StaticPlanBlockMemory()(mod))
    mod["main"] = _SizeClasses().visit_expr(mod["main"])
    for step in (
        transform.KillAfterLastUse(),
        transform.LowerRuntimeBuiltin(),
        transform.ComputePrimValue(),
        transform.VMShapeLower(),
        transform.AttachGlobalSymbol(),
    ):
        mod = step(mod)
    _refuse_callbacks(mod["main"])
    mod[FOOTPRINT] = footprint.with_attrs({"global_symbol": FOOTPRINT, "tirx.is_host_func": True})
    return mod


def size_checks(main: relax.Function) -> list[Requirement]:
    found = (requirement(binding) for block in main.body.blocks for binding in block.bindings)
    return [check for check in found if check]


def shared_outputs(main: relax.Function) -> tuple[int, ...]:
    """Outputs that may be a view of an input, of a constant or of an earlier output."""
    values = relax.analysis.get_var2val(main)

    def origin(expr: Expr) -> Expr:
        while True:
            if isinstance(expr, relax.Var) and expr in values:
                expr = values[expr]
            elif op_name(expr) == "reshape":
                expr = expr.args[0]
            else:
                return expr

    result = origin(main.body.body)
    count = len(main.ret_ty.fields) if isinstance(main.ret_ty, relax.TupleType) else 1
    origins = (
        [origin(x) for x in result.fields] if isinstance(result, relax.Tuple) else [result] * count
    )
    return tuple(
        n
        for n, expr in enumerate(origins)
        if op_name(expr) != "call_tir" or any(expr.same_as(other) for other in origins[:n])
    )


@relax.expr_functor.mutator
class _SizeClasses(relax.PyExprMutator):
    """Rounds run-time sizes up to a power of two.

    TVM's pool keeps a free list for each size, so ever-changing lengths would never reuse a buffer
    and never release one. The spare part of a buffer is not touched, and so costs no memory.
    """

    def visit_call_(self, call: Expr) -> Expr:
        call = self.visit_expr_post_order(call)
        if op_name(call) != "memory.alloc_storage" or not isinstance(call.args[0], relax.ShapeExpr):
            return call
        (size,) = call.args[0].values
        if isinstance(size, tirx.IntImm):
            return call
        bits = as_expr(64) - cast(tirx.clz(tirx.max(size, as_expr(4096)) - 1), "int64")
        rounded = relax.ShapeExpr([as_expr(1) << bits])
        return tvm.ir.Call(call.op, [rounded, *call.args[1:]], call.attrs, call.ty_args)


def _footprint(main: relax.Function) -> tirx.PrimFunc:
    """The function that `runtime.vm.FOOTPRINT` describes."""
    dims = (dim for param in main.params for dim in dims_of(param))
    symbols = list(dict.fromkeys(dim for dim in dims if isinstance(dim, tirx.Var)))
    k = Builder()
    sizes = k.parameter("sizes", TensorSpec((len(symbols) + 1,), "int64"))
    result = k.parameter("result", TensorSpec((FOOTPRINT_VALUES,), "float64"))
    values = {symbol: k.let(sizes[n]) for n, symbol in enumerate(symbols)}
    least, live, peak, most = (k.variable(constant(0, "float64")) for _ in range(4))

    def is_known(size: Expr) -> bool:
        """A size that depends on the data is not."""
        return all(var in values for var in tirx.analysis.undefined_vars(size))

    def substituted(size: Expr) -> Expr:
        return tvm_ffi.structural_map(size, (tirx.Var, values.get))

    def evaluated(extents: Sequence[Dim], dtype: str) -> Expr:
        total = constant(item_bytes(dtype), "float64")
        for extent in filter(is_known, map(as_expr, extents)):
            known = k.let(cast(substituted(extent), "float64"))
            least.set(tirx.min(least.value, known))
            total = total * known
        most.set(tirx.max(most.value, total / item_bytes(dtype)))
        return k.let(total)

    bindings = [binding for block in main.body.blocks for binding in block.bindings]
    owner: dict[relax.Var, relax.Var] = {}
    last_use: dict[relax.Var, int] = {}
    for n, binding in enumerate(bindings):
        read = [owner[x] for x in relax.analysis.free_vars(binding.value) if x in owner]
        last_use.update(dict.fromkeys(read, n))
        if op_name(binding.value) == "builtin.alloc_tensor" and has_shape(binding.var):
            owner[binding.var] = binding.var
        elif len(read) == 1 and has_shape(binding.var):
            owner[binding.var] = read[0]
    held = {}
    for param in main.params:
        evaluated(dims_of(param), dtype_of(param))
    for n, binding in enumerate(bindings):
        if binding.var in last_use:
            held[binding.var] = evaluated(dims_of(binding.var), dtype_of(binding.var))
            live.add(held[binding.var])
            peak.set(tirx.max(peak.value, live.value))
        for var in [var for var in held if last_use[var] == n]:
            live.set(live.value - held.pop(var))
    result[0], result[1], result[2] = least.value, peak.value, constant(-1, "float64")
    result[3] = most.value
    for n, check in reversed(list(enumerate(size_checks(main)))):
        for gap in check.gaps:
            for _ in k.when(is_known(gap) and substituted(gap) > 0):
                result[2] = constant(n, "float64")
    return k.finish()


def _refuse_callbacks(main: relax.Function) -> None:
    def visit(expr: Expr) -> None:
        if isinstance(expr, relax.ExternFunc) and expr.global_symbol.startswith("relax.run."):
            raise NeedsStaticSizes(f"TVM would call Python at run time, for {expr.global_symbol}")

    relax.analysis.post_order_visit(main, visit)
