"""Refuses a run whose sizes are invalid or need too much memory, before it allocates.

What follows from the inputs' sizes is evaluated before the run, by the function `FOOTPRINT`. Where
a size is computed, a small host function judges all that has then become known.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import tvm
import tvm_ffi
from tvm import relax, tirx

from tvm_ext.ir import computed, guesses
from tvm_ext.ir.tensors import Expr, Requirement, constant, dims_of, shows_excess
from tvm_ext.passes.graph import content_name
from tvm_ext.passes.lower.usage import ENTRY, GPU_CLASS_BITS, Total, Usage
from tvm_ext.problems import TensorSpec
from tvm_ext.runtime.vm import FOOTPRINT, FOOTPRINT_VALUES, MAX_GPU_ELEMENTS
from tvm_ext.runtime_rules.inputs import MISFIT
from tvm_ext.schedules.dsl import failure
from tvm_ext.schedules.dsl.builder import Builder, cast
from tvm_ext.schedules.dsl.index import as_expr
from tvm_ext.support import tvm_private

_HOST = {"tirx.is_host_func": True}
_MEBIBYTE = 2.0**20


class Guarded(NamedTuple):
    """`limit` is the constant that guards read the memory limit from.

    `checked` has the node of each check of sizes that `FOOTPRINT` numbers.
    """

    mod: tvm.IRModule
    limit: Expr
    checked: tuple[str, ...]


def insert(lowered: tvm.IRModule, memory_limit: int, is_gpu: bool) -> Guarded:
    mod = relax.transform.RemovePurityChecking()(relax.transform.ToNonDataflow()(lowered))
    builder, limit = relax.BlockBuilder(mod), constant([memory_limit], "int64")
    for name, func in mod.functions_items():
        if not isinstance(func, relax.Function):
            continue
        usage, upfront = Usage(func, is_gpu), {}
        if name.name_hint == "main":
            # Sizes that were taken to be equal and are not may suit a program of their own.
            found = usage.requirements.items()
            known = {n: x for n, (x, stage) in found if stage == ENTRY}
            upfront = {
                n: x for n, x in known.items() if guesses.found_wrong(x.cause) or not x.cause
            }
            footprint, checked = _footprint(func, usage, [*upfront.values()]), upfront.values()
        guarded = _Guarding(builder, usage, limit, is_gpu).apply(
            func, upfront, name.name_hint == "main"
        )
        builder.update_func(name, guarded)
    mod = builder.get()
    mod[FOOTPRINT] = footprint.with_attrs({"global_symbol": FOOTPRINT, **_HOST})
    return Guarded(
        mod, limit, tuple(f"{x.node}: {x.cause}" if x.cause else x.node for x in checked)
    )


class _Evaluator:
    """Writes sizes and totals into a host function. Totals are float64, and cannot overflow."""

    def __init__(self, k: Builder, usage: Usage, symbol: Callable[[tirx.Var], Expr]) -> None:
        self._k, self._usage, self._symbol = k, usage, symbol
        self._sizes: dict[int, Expr] = {}

    def value(self, size: Expr) -> Expr:
        return as_expr(self._k.let(tvm_ffi.structural_map(size, (tirx.Var, self._symbol))))

    def size(self, number: int) -> Expr:
        if number not in self._sizes:
            self._sizes[number] = self.value(self._usage.sizes[number].value)
        return self._sizes[number]

    def largest(self, totals: list[Total]) -> Expr:
        result = tirx.const(0, "float64")
        for total in totals:
            added = tirx.const(0, "float64")
            for factors, count in total.items():
                term = tirx.const(float(count), "float64")
                for number in factors:
                    term *= cast(self.size(number), "float64")
                added += term
            result = self._k.let(tirx.max(result, added))
        return result

    def most_bytes(self, peaks: list[Total]) -> Expr:
        """With the most that rounding up the run-time sizes can add."""
        spare = 2.0**-GPU_CLASS_BITS if self._usage.is_gpu else 0
        return self.largest(
            [{x: n + math.ceil(n * spare) * bool(x) for x, n in y.items()} for y in peaks]
        )

    def most_elements(self, stage: int) -> Expr:
        return self.largest([{x: count} for x, count in self._usage.largest(stage).items()])


def _footprint(main: relax.Function, usage: Usage, checks: list[Requirement]) -> tirx.PrimFunc:
    """The function that `runtime.vm.FOOTPRINT` describes."""
    dims = (dim for param in main.params for dim in dims_of(param))
    symbols = list(dict.fromkeys(dim for dim in dims if isinstance(dim, tirx.Var)))
    k = Builder()
    sizes = k.parameter("sizes", TensorSpec((len(symbols) + 1,), "int64"))
    result = k.parameter("result", TensorSpec((FOOTPRINT_VALUES,), "float64"))
    evaluator = _Evaluator(k, usage, {x: k.let(sizes[n]) for n, x in enumerate(symbols)}.get)
    least = as_expr(0)
    for number, size in enumerate(usage.sizes):
        if size.stage == ENTRY:
            least = k.let(tirx.min(least, evaluator.size(number)))
    result[0], result[1] = as_expr(least), evaluator.most_bytes(usage.peaks(ENTRY))
    result[2], result[3] = as_expr(-1), evaluator.most_elements(ENTRY)
    for n, check in reversed(list(enumerate(checks))):
        for gap in check.gaps:
            for _ in k.when(evaluator.value(gap) > 0):
                result[2] = as_expr(n)
    return k.finish()


class _Guard:
    """A host function that raises the first fault noted in it. It takes the symbols it uses."""

    def __init__(self, usage: Usage) -> None:
        self.k = k = Builder()
        self.symbols: dict[tirx.Var, Expr] = {}
        self.evaluator, self.is_empty = _Evaluator(k, usage, self.parameter), True
        self._message = k.scratch(2 * failure.TEXT_BYTES + failure.NUMBER_BYTES + 1, "uint8")
        self._end, self._number = k.variable(0), k.variable(0)

    def parameter(self, symbol: tirx.Var) -> Expr:
        if symbol not in self.symbols:
            self.symbols[symbol] = self.k.scalar_parameter("size")
        return self.symbols[symbol]

    def refuse(self, excess: Expr, node: str, cause: str) -> None:
        """If `excess` is positive. It follows a cause that ends in a dash or a space."""
        k, self.is_empty = self.k, False
        for _ in k.when(tirx.all(self._end.value < 1, excess > 0)):
            text = failure.shorten(f"node {node!r}") + failure.shorten(cause)
            failure.append_text(k, self._message, self._end, text)
            self._number.set(excess if shows_excess(cause) else 0)

    def finish(self) -> tirx.PrimFunc:
        k = self.k
        for _ in k.when(self._end.value > 0):
            for _ in k.when(self._number.value > 0):
                failure.append_number(k, self._message, self._end, self._number.value)
            failure.raise_message(k, self._message, self._end)
        return k.finish().with_attrs(_HOST)


class _Guarding:
    def __init__(
        self, builder: relax.BlockBuilder, usage: Usage, limit: Expr, is_gpu: bool
    ) -> None:
        self._builder, self._usage, self._is_gpu = builder, usage, is_gpu
        self._limit_tensor, self._limit = limit, tirx.Var("memory_limit", "int64")
        self._needs_limit = False

    def apply(self, func: relax.Function, upfront: dict[int, Requirement], is_main: bool) -> Expr:
        usage = self._usage
        waiting: dict[int, list[Requirement]] = {stage: [] for stage in usage.stages}
        for position, (check, stage) in usage.requirements.items():
            if position not in upfront:
                waiting[stage].append(check)
        bindings = self._guard(ENTRY, waiting[ENTRY], judges_tensors=not is_main)
        for position, binding in enumerate(usage.bindings):
            if position in upfront or position not in usage.requirements:
                bindings.append(binding)
            if position in waiting:
                bindings += self._guard(position, waiting[position], judges_tensors=True)
        if self._needs_limit:
            ty, shape = relax.ShapeType([self._limit]), relax.ShapeType(ndim=1)
            read = tvm.ir.Call(
                relax.ExternFunc("vm.builtin.tensor_to_shape"),
                [self._limit_tensor],
                ty_args=[shape],
            )
            value = self._bound(read)
            bindings[:0] = [value, relax.MatchCast(relax.Var("lv", ty), value.var, ty)]
        body = relax.SeqExpr([relax.BindingBlock(bindings)], func.body.body)
        tvm_private.set_type(body, func.body.ty)
        return relax.Function(func.params, body, func.ret_ty, func.is_pure, func.attrs)

    def _bound(self, call: Expr) -> relax.VarBinding:
        call = self._builder.normalize(call)
        return relax.VarBinding(relax.Var("lv", call.ty), call)

    def _guard(self, stage: int, checks: list[Requirement], judges_tensors: bool) -> list[Expr]:
        guard = _Guard(self._usage)
        for check in checks:
            for gap in check.gaps:
                # Only sizes that follow from the inputs' own can suit another program.
                misfit = (
                    ": the sizes of its tensors disagree"
                    if computed.is_from_data(gap)
                    else f" {MISFIT}"
                )
                cause = f": {check.cause}" if check.cause else misfit
                guard.refuse(guard.evaluator.value(gap), check.node, cause)
        if judges_tensors:
            self._judge_tensors(guard, stage)
        if guard.is_empty:
            return []
        func = guard.finish()
        name = self._builder.add_func(func, content_name("guard", func))
        return [self._bound(tvm.ir.Call(name, list(guard.symbols)))]

    def _judge_tensors(self, guard: _Guard, stage: int) -> None:
        usage, evaluator = self._usage, guard.evaluator
        for number, size in enumerate(usage.sizes):
            if size.stage == stage and size.node and not isinstance(size.value, tirx.Var):
                cause = ": its result would have a negative size: -"
                guard.refuse(-evaluator.size(number), size.node, cause)
        peaks = [peak for peak in usage.peaks(stage) if any(peak)]
        if not peaks:
            return
        first = next(n for n, tensor in usage.tensors.items() if tensor.stage == stage)
        node, self._needs_limit = usage.names[usage.bindings[first].var], True
        needed = evaluator.most_bytes(peaks)
        is_over = needed > cast(guard.parameter(self._limit), "float64")
        mebibytes = cast(tirx.min(needed / _MEBIBYTE, tirx.const(1e18, "float64")), "int64") + 1
        cause = ": its computed sizes take the run over the memory limit. MiB needed: "
        guard.refuse(tirx.Select(is_over, mebibytes, as_expr(0)), node, cause)
        if self._is_gpu:
            is_over = evaluator.most_elements(stage) > MAX_GPU_ELEMENTS
            guard.refuse(cast(is_over, "int64"), node, ": a tensor is too large for a GPU kernel")
