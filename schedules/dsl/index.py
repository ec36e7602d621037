"""Index arithmetic that stays in Python integers for as long as sizes are static."""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from tvm import tirx

Expr = Any  # a TIR expression
Index = Any  # an int or an int64 TIR expression


def as_expr(value: Index) -> Expr:
    return tirx.IntImm("int64", value) if isinstance(value, int) else value


def alike(a: Index, b: Index) -> tuple[Expr, Expr]:
    """Both as expressions; a number takes the type of the other."""
    if isinstance(a, int) != isinstance(b, int):
        dtype = str((b if isinstance(a, int) else a).ty)
        a, b = (tirx.const(x, dtype) if isinstance(x, int) else x for x in (a, b))
    return as_expr(a), as_expr(b)


def is_const(value: Index, number: int) -> bool:
    return isinstance(value, int) and value == number


def minimum(a: Index, b: Index) -> Index:
    if isinstance(a, int) and isinstance(b, int):
        return min(a, b)
    return tirx.min(*alike(a, b))


def maximum(a: Index, b: Index) -> Index:
    if isinstance(a, int) and isinstance(b, int):
        return max(a, b)
    return tirx.max(*alike(a, b))


def clamp(value: Index, low: Index, high: Index) -> Index:
    return minimum(maximum(value, low), high)


def both(a: Expr, b: Expr) -> Expr:
    """`a and b`, where either may be a Python bool."""
    if isinstance(a, bool):
        return a and b
    return (b and a) if isinstance(b, bool) else a & b


def ceil_div(a: Index, b: Index) -> Index:
    return (a + (b - 1)) // b


def round_up(a: Index, b: Index) -> Index:
    return ceil_div(a, b) * b


def product(factors: Iterable[Index]) -> Index:
    return functools.reduce(operator.mul, factors, 1)


def dot(coordinates: Iterable[Index], strides: Iterable[Index]) -> Index:
    pairs = zip(coordinates, strides)
    return sum(c * s for c, s in pairs if not is_const(c, 0) and not is_const(s, 0))


def row_major_strides(shape: Sequence[Index]) -> list[Index]:
    return [product(shape[axis + 1 :]) for axis in range(len(shape))]


def balanced(extent: Index, limit: Index, multiple: int = 1) -> Index:
    """The size of the fewest equal pieces, about `limit` at most, that cover `extent`."""
    extent = maximum(extent, 1)
    return round_up(ceil_div(extent, ceil_div(extent, maximum(limit, 1))), multiple)
