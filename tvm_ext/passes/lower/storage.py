"""From scheduled kernels to a program for TVM's virtual machine."""

import math

import tvm
from tvm import relax, tirx
from tvm.relax import transform

from tvm_ext.errors import NeedsStaticSizes
from tvm_ext.hardware.machine import item_bytes
from tvm_ext.ir.tensors import Expr, dims_of, dtype_of, is_static, op_name
from tvm_ext.passes.lower import empty_constants
from tvm_ext.passes.lower.usage import GPU_CLASS_BITS
from tvm_ext.schedules.dsl.builder import cast
from tvm_ext.schedules.dsl.index import as_expr

_UNBOUNDED = 2**63 - 1
_SMALL_BYTES = 1 << 20


def to_virtual_machine(mod: tvm.IRModule, is_gpu: bool = False) -> tvm.IRModule:
    """TVM's own last passes, with storage in size classes. `mod` must have its guards."""
    for step in (
        empty_constants.make_loadable,
        transform.CallTIRRewrite(),
        _allocate_bounded,
        transform.StaticPlanBlockMemory(),
        transform.LowerAllocTensor(),
    ):
        mod = step(mod)
    for name, func in mod.functions_items():
        if isinstance(func, relax.Function):
            mod[name] = _SizeClasses(GPU_CLASS_BITS if is_gpu else 0).visit_expr(func)
    for step in (
        transform.KillAfterLastUse(),
        transform.LowerRuntimeBuiltin(),
        transform.ComputePrimValue(),
        transform.VMShapeLower(),
        transform.AttachGlobalSymbol(),
    ):
        mod = step(mod)
    _refuse_callbacks(mod["main"])
    return mod


def shared_outputs(main: relax.Function) -> tuple[int, ...]:
    """Outputs that may be a view of an input, of a constant or of an earlier output."""
    values = relax.analysis.get_var2val(main)

    def origin(expr: Expr) -> tuple[Expr, int]:
        """With the number of the result, where a call has several."""
        if isinstance(expr, relax.Var) and expr in values:
            return origin(values[expr])
        if isinstance(expr, relax.TupleGetItem):
            return origin(expr.tuple_value)[0], expr.index
        return origin(expr.args[0]) if op_name(expr) == "reshape" else (expr, 0)

    result, _ = origin(main.body.body)
    count = len(main.ret_ty.fields) if isinstance(main.ret_ty, relax.TupleType) else 1
    origins = [*map(origin, result.fields if isinstance(result, relax.Tuple) else [result] * count)]
    return tuple(
        n
        for n, (expr, index) in enumerate(origins)
        if op_name(expr) != "call_tir"
        or any(expr.same_as(x) and index == m for x, m in origins[:n])
    )


def with_empty_function(mod: tvm.IRModule, name: str) -> tvm.IRModule:
    builder = relax.BlockBuilder(mod)
    with builder.function(name, []):
        builder.emit_func_output(relax.Tuple([]))
    return builder.get()


def _allocate_bounded(mod: tvm.IRModule) -> tvm.IRModule:
    for name, func in mod.functions_items():
        if isinstance(func, relax.Function):
            mod[name] = _OwnStorage().visit_expr(func)
    return mod


@relax.expr_functor.mutator
class _OwnStorage(relax.PyExprMutator):
    """Keeps from TVM's planner the tensors with a size that has a large upper bound.

    The planner would always allocate that much: gigabytes for a slice that ends at 10^9.
    """

    def visit_call_(self, call: Expr) -> Expr:
        if op_name(call) != "builtin.alloc_tensor":
            return call
        analyzer, dims, dtype = tvm.sym.Analyzer(), dims_of(call), dtype_of(call)
        bounds = [analyzer.const_int_bound(as_expr(dim)).max_value for dim in dims]
        has_bound = any(not is_static(dim) and x < _UNBOUNDED for dim, x in zip(dims, bounds))
        if not has_bound or math.prod(bounds) * item_bytes(dtype) <= _SMALL_BYTES:
            return call
        shape, _, device, scope = call.args
        size = relax.ShapeExpr([as_expr(math.prod(dims) * item_bytes(dtype))])
        storage = self.builder_.emit(relax.op.memory.alloc_storage(size, device, scope, "uint8"))
        return relax.op.memory.alloc_tensor(storage, 0, shape, dtype, device)


@relax.expr_functor.mutator
class _SizeClasses(relax.PyExprMutator):
    """Rounds run-time sizes up to a power of two, or to one of the steps between two.

    TVM's pool keeps a free list for each size, so ever-changing lengths would never reuse a buffer
    and never release one. The spare part of a buffer is not touched, and so costs no memory
    on a CPU.
    """

    def __init__(self, step_bits: int) -> None:
        super().__init__()
        self._step_bits = step_bits

    def visit_call_(self, call: Expr) -> Expr:
        call = self.visit_expr_post_order(call)
        if op_name(call) != "memory.alloc_storage" or not isinstance(call.args[0], relax.ShapeExpr):
            return call
        (size,) = call.args[0].values
        if isinstance(size, tirx.IntImm):
            return call
        bits = as_expr(64) - cast(tirx.clz(tirx.max(size, as_expr(4096)) - 1), "int64")
        step = bits - (self._step_bits + 1)
        finer = (((tirx.max(size, as_expr(4096)) - 1) >> step) + 1) << step
        rounded = relax.ShapeExpr([finer if self._step_bits else as_expr(1) << bits])
        return tvm.ir.Call(call.op, [rounded, *call.args[1:]], call.attrs, call.ty_args)


def _refuse_callbacks(main: relax.Function) -> None:
    def visit(expr: Expr) -> None:
        if isinstance(expr, relax.ExternFunc) and expr.global_symbol.startswith("relax.run."):
            raise NeedsStaticSizes(f"TVM would call Python at run time, for {expr.global_symbol}")

    relax.analysis.post_order_visit(main, visit)
