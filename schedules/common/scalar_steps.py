"""Every element-wise step, in every type, for one element.

Booleans are the bytes 0 and 1, so that TVM's simplifier never sees the negation of a comparison,
which it would rewrite in a way that is wrong for NaN.
"""

import math
import operator
from collections.abc import Callable, Sequence

from tvm import tirx

from tvm_ext.hardware.machine import item_bytes
from tvm_ext.schedules.common import elementwise
from tvm_ext.schedules.dsl import vector_math
from tvm_ext.schedules.dsl.builder import Builder, cast, element_type, like
from tvm_ext.schedules.dsl.index import Expr

FLAG = "uint8"

Function = Callable[..., Expr]


def _flag(condition: Expr) -> Expr:
    return tirx.Select(condition, tirx.const(1, FLAG), tirx.const(0, FLAG))


def _not(flag: Expr) -> Expr:
    return flag ^ like(flag, 1)


def is_nonzero(x: Expr) -> Expr:
    """NaN is, and TVM's own `!=` says that it is not."""
    return _not(_flag(tirx.EQ(x, like(x, 0))))


def _sign(x: Expr) -> Expr:
    return tirx.Select(like(x, 0) < x, like(x, 1), tirx.Select(x < like(x, 0), -like(x, 1), x))


def _softplus(x: Expr, beta: Expr, threshold: Expr) -> Expr:
    scaled = x * beta
    tail = vector_math.log1p(vector_math.exp(tirx.abs(scaled) * like(x, -1)))
    smooth = (vector_math.at_least(scaled, like(x, 0)) + tail) / beta
    return tirx.Select(threshold < scaled, x, smooth)


def _floored(k: Builder, remainder: Expr, b: Expr) -> Expr:
    """From the remainder with the sign of the dividend to the one with that of the divisor `b`."""
    zero = like(b, 0)
    is_opposite = tirx.any(
        tirx.all(remainder < zero, zero < b), tirx.all(zero < remainder, b < zero)
    )
    result = tirx.Select(is_opposite, remainder + b, remainder)
    if "float" not in element_type(b):
        return result
    # TVM's copysign does not build on OpenCL.
    return tirx.Select(tirx.EQ(remainder, zero), _library("copysign")(k, zero, b), result)


_ANY_TYPE: dict[str, Function] = {
    "equal": lambda a, b: _flag(tirx.EQ(a, b)),
    "greater": lambda a, b: _flag(b < a),
    "greater_equal": lambda a, b: _flag(b < a) | _flag(tirx.EQ(a, b)),
    "less": lambda a, b: _flag(a < b),
    "less_equal": lambda a, b: _flag(a < b) | _flag(tirx.EQ(a, b)),
    "logical_and": lambda a, b: is_nonzero(a) & is_nonzero(b),
    "logical_not": lambda a: _not(is_nonzero(a)),
    "logical_or": lambda a, b: is_nonzero(a) | is_nonzero(b),
    "logical_xor": lambda a, b: is_nonzero(a) ^ is_nonzero(b),
    "not_equal": lambda a, b: _not(_flag(tirx.EQ(a, b))),
    "square": lambda x: x * x,
    "where": lambda flag, a, b: tirx.Select(tirx.EQ(flag, like(flag, 0)), b, a),
}
_LIBRARY = ("acos", "acosh", "asin", "asinh", "atan", "atanh", "cos", "cosh", "sin", "sinh", "tan")
_LIBRARY_TOO = ("erf", "exp", "log", "tanh")


def _library(name: str) -> Function:
    """TVM would expand most of these into formulas that overflow or lose digits."""

    def call(k: Builder, *args: Expr) -> Expr:
        dtype = element_type(args[0])
        suffix = "f" if dtype == "float32" and not k.has_math_library else ""
        return tirx.call_pure_extern(dtype, name + suffix, *args)

    return call


_FLOATS: dict[str, Function] = {
    **elementwise.CHEAP,
    "ceil": tirx.ceil,
    "floor": tirx.floor,
    "floor_divide": lambda a, b: tirx.floor(a / b),
    "isfinite": lambda x: _flag(tirx.abs(x) < like(x, math.inf)),
    "isinf": lambda x: _flag(tirx.EQ(tirx.abs(x), like(x, math.inf))),
    "isnan": lambda x: _flag(tirx.isnan(x)),
    "rsqrt": lambda x: like(x, 1) / tirx.sqrt(x),
    "sigmoid": vector_math.sigmoid,
    "sign": _sign,
    "silu": elementwise.COSTLY["silu"],
    "softplus": _softplus,
    "sqrt": tirx.sqrt,
    "trunc": tirx.trunc,
}


def _float_step(k: Builder, name: str, args: Sequence[Expr]) -> Expr:
    x, is_single = args[0], element_type(args[0]) == "float32"
    if is_single and name in (*elementwise.COSTLY, *elementwise.PERIODIC):
        return elementwise.step_value(k, name, args)
    if is_single and name == "log" and not k.has_math_library:
        return vector_math.log(x)
    if name in _FLOATS:
        return _FLOATS[name](*args)
    if name == "gelu":
        return like(x, 0.5) * x * _library("erfc")(k, x * like(x, -math.sqrt(0.5)))
    if name == "gelu_tanh":
        return elementwise.COSTLY[name](x)
    if name == "round":
        return _library("rint")(k, x) if k.has_math_library else tirx.nearbyint(x)
    if name in ("mod", "floor_mod"):
        remainder = k.let(_library("fmod")(k, *args))
        return remainder if name == "mod" else _floored(k, remainder, args[1])
    return _library("pow" if name == "power" else name)(k, *args)


def _is_signed(x: Expr) -> bool:
    return not element_type(x).startswith("u")


def _division(k: Builder, name: str, a: Expr, b: Expr) -> Expr:
    """A divisor of 0 gives 0. It would end the process, and so would -1 under the least integer."""
    zero = like(a, 0)
    is_zero = tirx.EQ(b, zero)
    is_minus_one = tirx.EQ(b, like(a, -1)) if _is_signed(a) else is_zero
    safe = k.let(tirx.Select(tirx.any(is_zero, is_minus_one), like(a, 1), b))
    remainder = k.let(tirx.truncmod(a, safe))
    if name.endswith("mod"):
        return remainder if name == "mod" else _floored(k, remainder, b)
    quotient = tirx.truncdiv(a, safe)
    if name == "floor_divide":
        quotient -= cast(_flag(tirx.NE(_floored(k, remainder, b), remainder)), element_type(a))
    if _is_signed(a):
        quotient = tirx.Select(is_minus_one, zero - a, quotient)
    return tirx.Select(is_zero, zero, quotient)


def _shift(name: str, a: Expr, count: Expr) -> Expr:
    """A count that is negative or too large leaves only the sign."""
    bits = 8 * item_bytes(element_type(a))
    fits = tirx.all(like(a, 0) <= count, count < like(a, bits))
    safe = count & like(a, bits - 1)
    if name == "left_shift":
        return tirx.Select(fits, a << safe, like(a, 0))
    return tirx.Select(fits, a >> safe, a >> like(a, bits - 1) if _is_signed(a) else like(a, 0))


def _whole_power(k: Builder, base: Expr, exponent: Expr) -> Expr:
    """By repeated squaring, which is exact. Under a negative exponent only 1 and -1 survive."""
    result, square, rest = k.variable(like(base, 1)), k.variable(base), k.variable(exponent)
    zero, one = like(exponent, 0), like(exponent, 1)
    for _ in k.when(exponent < zero):
        is_unit = tirx.EQ(tirx.abs(base), like(base, 1))
        result.set(tirx.Select(is_unit, like(base, 1), like(base, 0)))
        rest.set(exponent & one)
    for _ in k.while_(zero < rest.value):
        is_even = tirx.EQ(rest.value & one, zero)
        result.set(tirx.Select(is_even, result.value, result.value * square.value))
        square.set(square.value * square.value)
        rest.set(rest.value >> one)
    return result.value


_INTEGERS: dict[str, Function] = {
    "abs": lambda x: tirx.Select(x < like(x, 0), like(x, 0) - x, x) if _is_signed(x) else x,
    "add": operator.add,
    "bitwise_and": operator.and_,
    "bitwise_not": operator.invert,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "maximum": tirx.max,
    "minimum": tirx.min,
    "multiply": operator.mul,
    "negative": lambda x: like(x, 0) - x,
    "relu": lambda x: tirx.max(x, like(x, 0)),
    "sign": lambda x: _sign(x) if _is_signed(x) else tirx.min(x, like(x, 1)),
    "subtract": operator.sub,
}
_DIVISIONS, _SHIFTS = ("divide", "floor_divide", "floor_mod", "mod"), ("left_shift", "right_shift")
_OF_FLOATS = {
    *_FLOATS,
    *_LIBRARY,
    *_LIBRARY_TOO,
    *elementwise.COSTLY,
    *_DIVISIONS,
    "power",
    "round",
}
_OF_INTEGERS = {*_INTEGERS, *_DIVISIONS, *_SHIFTS, "power"}


def exists(name: str, dtype: str) -> bool:
    """Whether there is such a step for a first argument of that type."""
    if name in _ANY_TYPE or name == "astype":
        return True
    if dtype == "bool":
        return name in ("maximum", "minimum", "multiply")
    return name in (_OF_FLOATS if "float" in dtype else _OF_INTEGERS)


def value(k: Builder, name: str, args: Sequence[Expr]) -> Expr:
    if name in _ANY_TYPE:
        return _ANY_TYPE[name](*args)
    if "float" in element_type(args[0]):
        return k.unnested(_float_step(k, name, args))
    if name in _DIVISIONS:
        return _division(k, name, *args)
    if name in _SHIFTS:
        return _shift(name, *args)
    return _whole_power(k, *args) if name == "power" else _INTEGERS[name](*args)
