"""The formula of a kernel from TVM's tensor expressions: one nest of loops round one store."""

from collections.abc import Sequence

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tvm_ext.problems import accumulator_dtype
from tvm_ext.schedules.common.scalar_steps import FLAG
from tvm_ext.schedules.dsl.builder import cast, constant
from tvm_ext.schedules.dsl.index import Expr, Index
from tvm_ext.schedules.merged.formulas import Formula, Reader

_Load = tvm.ir.expr.TensorLoad
_DIVISIONS = (tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod)
_DIVISION_INSTRUCTIONS = 8


def formula(func: tirx.PrimFunc, symbols: Sequence[tirx.Var]) -> Formula | None:
    """`symbols` are the sizes that it will get from its reader."""
    block = _only_block(func)
    if block is None:
        return None
    *operands, output = (x for x in func.params if tirx.is_buffer_var(x))
    store, axes = block.body, [axis.var for axis in block.iter_vars][: len(output.shape)]
    is_whole = len(axes) == len(store.indices) and all(
        x.same_as(y) for x, y in zip(axes, store.indices)
    )
    if not is_whole or not store.buffer.same_as(output):
        return None
    loads, divisions, calls, variables, lets = found = [list[Expr]() for _ in range(5)]
    kinds = (_Load, _DIVISIONS, tvm.ir.Call, tirx.Var, tirx.Let)
    tvm_ffi.structural_walk(store.value, [(kind, x.append) for kind, x in zip(kinds, found)])
    known = {*axes, *symbols, *operands}
    if lets or not all(x in known or not _is_free(x, store.value) for x in variables):
        return None
    if any(_is_half(x.dtype) for x in (*operands, output)) and not _only_moves(store.value):
        return None
    reads = tuple(sum(x.source.same_as(buffer) for x in loads) for buffer in operands)

    def element(reader: Reader, index: Sequence[Index]) -> Expr:
        values = dict(zip(symbols, reader.sizes))
        return _Translation(reader, operands, dict(zip(axes, index)), values).held(store.value)

    return Formula(element, reads, 1 + len(calls) + _DIVISION_INSTRUCTIONS * len(divisions))


def _is_free(variable: tirx.Var, value: Expr) -> bool:
    return any(map(variable.same_as, tirx.analysis.undefined_vars(value)))


def _only_block(func: tirx.PrimFunc) -> s_tir.SBlock | None:
    if not isinstance(func.body, s_tir.SBlockRealize) or func.body.block.alloc_buffers:
        return None
    inner = func.body.block.body
    while isinstance(inner, tirx.For):
        inner = inner.body
    if not isinstance(inner, s_tir.SBlockRealize) or not isinstance(inner.predicate, tirx.IntImm):
        return None
    block, shape = inner.block, func.params[-1].shape if tirx.is_buffer_var(func.params[-1]) else ()
    is_plain = isinstance(block.body, tirx.BufferStore) and block.init is None
    is_plain &= all(axis.iter_type == tirx.IterVar.DataPar for axis in block.iter_vars)
    return block if is_plain and len(block.iter_vars) == max(len(shape), 1) else None


def _is_half(dtype: object) -> bool:
    return accumulator_dtype(str(dtype)) != str(dtype)


def _choice(expr: Expr) -> Sequence[Expr]:
    """The condition and the two values, if `expr` chooses."""
    if isinstance(expr, tirx.Select):
        return expr.condition, expr.true_value, expr.false_value
    is_call = isinstance(expr, tvm.ir.Call) and isinstance(expr.op, tvm.ir.Op)
    return list(expr.args) if is_call and expr.op.name.endswith(".if_then_else") else ()


def _only_moves(expr: Expr) -> bool:
    """Half-precision values are held as float32, in which arithmetic would round differently."""
    if choice := _choice(expr):
        return _has_no_halves(choice[0]) and all(map(_only_moves, choice[1:]))
    if isinstance(expr, _Load):
        return all(map(_has_no_halves, expr.indices))
    return isinstance(expr, tirx.FloatImm)


def _has_no_halves(expr: Expr) -> bool:
    loads: list[Expr] = []
    tvm_ffi.structural_walk(expr, [(_Load, loads.append)])
    return not any(_is_half(x.ty) for x in loads)


class _Translation:
    def __init__(
        self,
        reader: Reader,
        operands: Sequence[tirx.Var],
        coordinates: dict[tirx.Var, Index],
        symbols: dict[tirx.Var, Expr],
    ) -> None:
        self._reader, self._k, self._coordinates = reader, reader.k, coordinates
        self._operands = {buffer: n for n, buffer in enumerate(operands)}
        self._values = symbols | {x: reader.k.index(at) for x, at in coordinates.items()}

    def held(self, expr: Expr) -> Expr:
        """The value as `Memory` loads it."""
        k, dtype = self._k, str(expr.ty)
        if isinstance(expr, _Load):
            return self._reader.read(self._operands[expr.source], [*map(self._index, expr.indices)])
        if choice := _choice(expr):
            # What is not chosen may lie outside its tensor, and may be a long formula.
            result = k.variable(constant(0, FLAG if dtype == "bool" else accumulator_dtype(dtype)))
            for is_first in self._reader.scoped(k.branches(self._typed(choice[0]))):
                result.set(self.held(choice[1 if is_first else 2]))
            return k.let(result.value)
        if _is_half(dtype):
            return self._reader.steps.rounded(constant(expr.value, "float32"), dtype)
        value = self._typed(expr)
        return (
            tirx.Select(value, constant(1, FLAG), constant(0, FLAG)) if dtype == "bool" else value
        )

    def _index(self, expr: Expr) -> Index:
        if isinstance(expr, tirx.Var) and expr in self._coordinates:
            return self._coordinates[expr]
        if isinstance(expr, tirx.IntImm):
            return int(expr)
        return cast(self._typed(expr), self._k.index_dtype)

    def _typed(self, expr: Expr) -> Expr:
        """The value in the type that the loop nest gives it."""
        if isinstance(expr, _Load) or _choice(expr):
            value = self._k.index(self.held(expr))
            # TVM's simplifier fails on a branch that compares an unsigned number with zero.
            return self._k.let(cast(value, "int32")) > 0 if expr.ty == "bool" else value
        if isinstance(expr, tirx.Var):
            return cast(self._values[expr], str(expr.ty)) if expr in self._values else expr

        def part(inner: Expr) -> Expr:
            is_plain = isinstance(inner, tvm.ir.Call) and not _choice(inner)
            return inner if is_plain else self._typed(inner)

        return tvm_ffi.structural_map(
            expr, ((_Load, tirx.Select, tvm.ir.Call, tirx.Var), part), order="pre"
        )
