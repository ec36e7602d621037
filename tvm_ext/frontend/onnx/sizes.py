"""Small integer tensors that are formulas of symbolic sizes, and the arithmetic on those."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import tvm_ffi
from tvm import relax, tirx

from tvm_ext.ir.compute import compute
from tvm_ext.ir.computed import choose, is_signed, larger, simplified
from tvm_ext.ir.tensors import (
    Dim,
    Expr,
    as_expr,
    constant,
    dims_of,
    dtype_of,
    is_number,
    is_static,
    value_of,
)

MAX_ELEMENTS = 64
_DTYPES = ("int64", "int32", "bool")
_DIVISIONS = (tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod)
_INT32_MAX = 2**31 - 1
# Sizes that are multiplied together are not all larger than this.
_USUAL_SIZE = 2**15


class Unknown(Exception):
    """A value cannot be found while importing, and is left to a kernel."""


@dataclass(frozen=True)
class Sizes:
    """A small integer tensor whose elements are expressions. Booleans are 0 or 1."""

    values: np.ndarray
    dtype: str

    def tensor(self, builder: relax.BlockBuilder) -> Expr:
        """The values, computed at run time."""
        shape = self.values.shape

        def element(index: Sequence[Expr], values: Sequence[Expr]) -> Expr:
            flat = functools.reduce(lambda a, b: a * b[1] + b[0], zip(index, shape), as_expr(0))
            result = values[0]
            for n, value in enumerate(values[1:], 1):
                result = tirx.Select(tirx.EQ(flat, as_expr(n)), value, result)
            return result.astype(self.dtype)

        return compute(builder, "sizes", shape, element, list(self.values.flat))


def of(values: Sequence[Dim] | np.ndarray, dtype: str = "int64") -> Sizes | Expr:
    """A constant if every value is a number."""
    array = values if isinstance(values, np.ndarray) else objects(values)
    if any(isinstance(x, Fraction) for x in array.flat):
        raise Unknown
    array = _mapped(simplified, array)
    return constant(array.astype(dtype)) if is_static(*array.flat) else Sizes(array, dtype)


def known(value: Sizes | Expr | None, most: int = MAX_ELEMENTS) -> Sizes | None:
    """`value`, if it is a `Sizes` or a small integer constant."""
    if value is None or isinstance(value, Sizes):
        return value
    array = value_of(value) if is_short_list(value, most) else None
    return None if array is None else Sizes(formulas(array), array.dtype.name)


def formulas(array: np.ndarray) -> np.ndarray:
    if array.dtype == object:
        return array
    if array.dtype.kind in "biu":
        return array.astype(np.int64).astype(object)
    if not np.isfinite(array).all():
        raise Unknown
    exact = map(Fraction, array.astype(np.float64).flat)
    return objects([x if x.denominator > 1 else int(x) for x in exact]).reshape(array.shape)


def is_short_list(value: object, most: int = MAX_ELEMENTS) -> bool:
    """Whether `value` is a tensor of a few integers."""
    if isinstance(value, Sizes):
        return True
    if not hasattr(value, "ty") or dtype_of(value) not in _DTYPES:
        return False
    return is_static(*dims_of(value)) and math.prod(dims_of(value)) <= most


def objects(values: Sequence[Dim]) -> np.ndarray:
    array = np.empty(len(values), object)
    for n, value in enumerate(values):
        array[n] = value
    return array


def _mapped(function: Callable[..., Dim], *arrays: np.ndarray) -> np.ndarray:
    spread = np.broadcast_arrays(*arrays)
    results = [function(*elements) for elements in zip(*(array.flat for array in spread))]
    return objects(results).reshape(spread[0].shape)


def product(values: Iterable[Dim], shape: tuple[int, ...], dtype: str = "int64") -> Sizes | Expr:
    return of(objects([functools.reduce(operator.mul, values, 1)]).reshape(shape), dtype)


def _divisor(value: Expr) -> Expr:
    """Dividing by zero would end the process. As in a kernel, it gives 0."""
    return as_expr(choose(tirx.EQ(value, as_expr(0)), 1, value))


def _divide(a: Expr, b: Expr) -> Expr:
    """Rounds towards zero. Where no sign is in doubt, that is the division that layers use too."""
    a, b = as_expr(choose(tirx.EQ(b, as_expr(0)), 0, a)), _divisor(b)
    is_plain = is_number(choose(tirx.all(a >= 0, b > 0), 1, 0), 1)
    return a // b if is_plain else tirx.truncdiv(a, b)


def _where(condition: Expr, a: Expr, b: Expr) -> Dim:
    """Both sides are evaluated, yet TVM drops a divisor's guard where the condition implies it."""
    divisions: list[Expr] = []
    for side in (a, b):
        tvm_ffi.structural_walk(side, [(kind, divisions.append) for kind in _DIVISIONS])
    if not isinstance(condition, tirx.IntImm) and any(
        not isinstance(x.b, tirx.IntImm) for x in divisions
    ):
        raise Unknown
    return choose(tirx.NE(condition, as_expr(0)), a, b)


# By the names of Relax's operators.
_COMPARISONS = {
    "equal": tirx.EQ,
    "greater": tirx.GT,
    "greater_equal": tirx.GE,
    "less": tirx.LT,
    "less_equal": tirx.LE,
    "logical_xor": tirx.NE,
}
_CHOICES: dict[str, Callable[..., Dim]] = {
    "logical_and": tirx.min,
    "logical_not": lambda a: 1 - a,
    "logical_or": tirx.max,
    "maximum": tirx.max,
    "minimum": tirx.min,
    "where": _where,
}
_OVERFLOWING: dict[str, Callable[..., Dim]] = {
    "abs": lambda a: tirx.max(a, -a),
    "add": operator.add,
    "astype": lambda a: a,
    "divide": _divide,
    "floor_mod": lambda a, b: tirx.floormod(a, _divisor(b)),
    "multiply": operator.mul,
    "negative": operator.neg,
    "subtract": operator.sub,
}


class Arithmetic:
    """A tensor's integers wrap round and a formula's do not, so what may wrap is `Unknown`.

    Any size may exceed an int32, so those formulas are only assumed to fit. `excesses` has sizes
    that are zero if they do. With `as_sizes` the results are wanted as sizes, and more is assumed.
    """

    def __init__(self, as_sizes: bool = False) -> None:
        self._as_sizes = as_sizes
        self.excesses: list[Dim] = []

    def apply(self, name: str, arrays: Sequence[np.ndarray], dtype: str) -> np.ndarray:
        """One of Relax's element-wise operators. Its result has the type `dtype`."""
        if dtype not in _DTYPES:
            raise Unknown
        return _mapped(lambda *values: self._step(name, [*map(as_expr, values)], dtype), *arrays)

    def _step(self, name: str, args: list[Expr], dtype: str) -> Dim:
        if name in _CHOICES:
            return _CHOICES[name](*args)
        if name == "astype" and dtype == "bool":
            return choose(tirx.NE(args[0], as_expr(0)), 1, 0)
        if name in _COMPARISONS:
            if any(map(is_signed, args)) and max(_magnitude(x, 1) for x in args) > _INT32_MAX:
                raise Unknown  # a value that was read is capped
            return choose(_COMPARISONS[name](*args), 1, 0)
        if name not in _OVERFLOWING:
            raise Unknown
        if name == "astype" and dtype == "int64":
            return args[0]

        def largest(size: int) -> int:
            parts = [_magnitude(x, size) for x in args]
            return math.prod(parts) if name == "multiply" else sum(parts)

        if largest(_USUAL_SIZE) >= 2**62 or largest(1) > _INT32_MAX:
            raise Unknown
        result = _OVERFLOWING[name](*args)
        if dtype == "int32":
            is_likely = largest(1) <= 2**24 if self._as_sizes else largest(2**29) <= _INT32_MAX
            if not is_likely:
                raise Unknown
            self.excesses += [larger(result - _INT32_MAX, 0), larger(-1 - _INT32_MAX - result, 0)]
        return result


class ExactArithmetic(Arithmetic):
    """It follows floats too, as if they were never rounded, for as long as they stay whole."""

    def __init__(self) -> None:
        super().__init__(as_sizes=True)

    def apply(self, name: str, arrays: Sequence[np.ndarray], dtype: str) -> np.ndarray:
        if dtype in ("float32", "float64") and name in ("multiply", "divide"):
            return _mapped(functools.partial(self._scaled, name == "divide"), *arrays)
        if any(isinstance(x, Fraction) for array in arrays for x in array.flat):
            raise Unknown
        if name in ("ceil", "floor", "round"):
            return arrays[0]
        return super().apply(name, arrays, "int64" if dtype in ("float32", "float64") else dtype)

    def _scaled(self, divides: bool, a: Dim | Fraction, b: Dim | Fraction) -> Dim:
        (top, bottom), second = (
            x.as_integer_ratio() if isinstance(x, Fraction) else (x, 1) for x in (a, b)
        )
        above, below = second[::-1] if divides else second
        whole, divisor = as_expr(top * above), as_expr(bottom * below)
        if is_number(divisor, 0) or not is_number(simplified(whole % divisor), 0):
            raise Unknown
        return whole // divisor


def _magnitude(value: Expr, size: int) -> int:
    """A bound on the absolute value, if no symbol exceeds `size`."""
    if isinstance(value, tirx.IntImm):
        return abs(int(value))
    if isinstance(value, tirx.Select):
        return max(_magnitude(x, size) for x in (value.true_value, value.false_value))
    if not hasattr(value, "b"):
        return size
    a, b = _magnitude(value.a, size), _magnitude(value.b, size)
    if isinstance(value, tirx.Add | tirx.Sub | tirx.Mul):
        return a * b if isinstance(value, tirx.Mul) else a + b
    if isinstance(value, tirx.FloorDiv | tirx.Div):
        return a // max(b, 1) + 1 if isinstance(value.b, tirx.IntImm) else a
    return b if isinstance(value, tirx.FloorMod | tirx.Mod) else max(a, b)
