"""Sizes that are known only in the middle of a run, and the conditions that they must meet.

Each is a new symbol, defined by a `match_cast`. No symbol is negative, as TVM assumes of sizes.
"""

import math
from collections.abc import Sequence

import tvm
import tvm_ffi
from tvm import relax, tirx

from tvm_ext.ir.compute import compute
from tvm_ext.ir.tensors import Dim, Expr, as_expr, dims_of, require, variable

# Larger values are read as this. No tensor is so long, and sums of a few cannot overflow.
MAX_SIZE = (1 << 40) - 1
# A symbol's name says where it comes from. The last is the negative part of a value that was read.
_FROM_DATA, _FROM_SIZES, _BELOW_ZERO = "computed", "derived", "below_zero"
# Beyond so many characters, TVM's simplifier needs long for each use of a size.
_MAX_FORMULA = 160


def simplified(value: Dim) -> Dim:
    if not isinstance(value, int | tirx.IntImm | tirx.Var):
        analyzer = tvm.sym.Analyzer()
        for var in tirx.analysis.undefined_vars(value):
            analyzer.bind(var, tvm.ir.Range(as_expr(0), as_expr(MAX_SIZE + 1)))
        value = analyzer.simplify(value)
    return int(value) if isinstance(value, tirx.IntImm) else value


def choose(condition: Expr, a: Dim, b: Dim) -> Dim:
    return simplified(tirx.Select(condition, as_expr(a), as_expr(b)))


def smaller(a: Dim, b: Dim) -> Dim:
    return simplified(tirx.min(as_expr(a), as_expr(b)))


def larger(a: Dim, b: Dim) -> Dim:
    return simplified(tirx.max(as_expr(a), as_expr(b)))


def is_from_data(dim: Dim) -> bool:
    """Whether a size follows from tensors' values, and not from the inputs' sizes alone."""
    symbols = () if isinstance(dim, int) else tirx.analysis.undefined_vars(dim)
    return any(symbol.name == _FROM_DATA for symbol in symbols)


def symbol() -> tirx.Var:
    return tirx.Var(_FROM_DATA, "int64")


def _symbols(builder: relax.BlockBuilder, shape: Expr, names: Sequence[str]) -> list[Dim]:
    symbols = [tirx.Var(name, "int64") for name in names]
    ty = relax.ShapeType(symbols)
    builder.emit_normalized(relax.MatchCast(variable(builder, "lv", ty), builder.emit(shape), ty))
    return symbols


def _read(builder: relax.BlockBuilder, vector: Expr, names: Sequence[str]) -> list[Dim]:
    ty = relax.ShapeType(ndim=len(names))
    shape = relax.call_pure_packed("vm.builtin.tensor_to_shape", vector, ty_args=ty)
    return _symbols(builder, shape, names)


def read_counts(builder: relax.BlockBuilder, vector: Expr, from_data: bool = True) -> list[Dim]:
    """The values of a short int64 vector, which must lie between 0 and `MAX_SIZE`."""
    return _read(builder, vector, [_FROM_DATA if from_data else _FROM_SIZES] * dims_of(vector)[0])


def with_symbols(
    builder: relax.BlockBuilder, tensor: Expr, dims: Sequence[Dim | None], from_data: bool = True
) -> Expr:
    """A tensor of which only the rank is known, with the sizes `dims` and symbols for the rest."""
    name = _FROM_DATA if from_data else _FROM_SIZES
    sizes = [tirx.Var(name, "int64") if dim is None else as_expr(dim) for dim in dims]
    ty = relax.TensorType(sizes, tensor.ty.dtype)
    result = variable(builder, "lv", ty)
    builder.emit_normalized(relax.MatchCast(result, tensor, ty))
    return result


def read(builder: relax.BlockBuilder, tensor: Expr, from_data: bool = True) -> list[Dim]:
    """The values of a small integer tensor, each as the difference of two symbols."""
    count = math.prod(dims_of(tensor))
    if count == 0:
        return []

    def part(index: Sequence[Expr], values: Expr) -> Expr:
        value = values[index[0] % count].astype("int64")
        value = tirx.max(tirx.min(value, as_expr(MAX_SIZE)), as_expr(-MAX_SIZE))
        return tirx.max(tirx.Select(index[0] < count, value, -value), as_expr(0))

    flat = builder.emit(relax.op.reshape(tensor, [count]))
    names = [_FROM_DATA if from_data else _FROM_SIZES] * count + [_BELOW_ZERO] * count
    parts = _read(builder, compute(builder, "parts", [2 * count], part, flat), names)
    return [above - below for above, below in zip(parts[:count], parts[count:])]


def as_size(builder: relax.BlockBuilder, value: Dim, node: str) -> Dim:
    """`value` as a tensor's size. A run in which it is negative fails, and names `node`."""
    value = simplified(value)
    if isinstance(value, int | tirx.Var):
        return value
    if is_as_read(value):
        require(builder, value.b, node, "a size that it computes is negative: -")
        return value.a
    is_long = len(str(value)) > _MAX_FORMULA
    if is_long or is_signed(value):
        require(builder, larger(-value, 0), node, "a size that it computes is negative: -")
        return named(builder, larger(value, 0))
    return value


def named(builder: relax.BlockBuilder, size: Dim) -> Dim:
    """A new symbol for a size."""
    if isinstance(size, int | tirx.Var):
        return size
    return _copied(builder, [size], [_FROM_DATA if is_from_data(size) else _FROM_SIZES])[0]


def settled(builder: relax.BlockBuilder, values: Sequence[Dim], signed: bool = True) -> list[Dim]:
    """New symbols for the values that rest on ones that were read, or that are a choice.

    A formula that chooses among such values several times over takes TVM minutes to simplify.
    """
    chosen = [
        n
        for n, x in enumerate(values)
        if is_from_data(x) or is_signed(x) or isinstance(x, tirx.Select)
    ]
    chosen = [
        n for n in chosen if not isinstance(values[n], tirx.Var) and not is_as_read(values[n])
    ]
    if not chosen:
        return list(values)
    parts = [tirx.max(values[n], as_expr(0)) for n in chosen]
    names = [_FROM_DATA if is_from_data(values[n]) else _FROM_SIZES for n in chosen]
    parts += [tirx.max(-values[n], as_expr(0)) for n in chosen if signed]
    symbols = _copied(builder, parts, names + [_BELOW_ZERO] * (len(parts) - len(chosen)))
    results = list(values)
    for k, n in enumerate(chosen):
        results[n] = symbols[k] - symbols[len(chosen) + k] if signed else symbols[k]
    return results


def _copied(builder: relax.BlockBuilder, sizes: Sequence[Dim], names: Sequence[str]) -> list[Dim]:
    """The copy keeps TVM from putting the formulas back."""
    ty = relax.ShapeType(ndim=len(sizes))
    copy = relax.call_pure_packed("vm.builtin.copy", relax.ShapeExpr(list(sizes)), ty_args=ty)
    return _symbols(builder, copy, names)


def is_signed(value: Dim) -> bool:
    """Whether `value` rests on one that `read` gave, and so may be anything."""
    symbols = () if isinstance(value, int) else tirx.analysis.undefined_vars(value)
    return any(symbol.name == _BELOW_ZERO for symbol in symbols)


def if_not_negative(value: Dim) -> Dim:
    """What `value` is if none of the values that were read is negative."""
    if not is_signed(value):
        return value
    zeroed = tvm_ffi.structural_map(
        value, (tirx.Var, lambda symbol: as_expr(0) if symbol.name == _BELOW_ZERO else symbol)
    )
    return simplified(zeroed)


def is_as_read(value: Dim) -> bool:
    parts = (value.a, value.b) if isinstance(value, tirx.Sub) else (None, None)
    return all(isinstance(x, tirx.Var) for x in parts) and [*map(is_signed, parts)] == [False, True]
