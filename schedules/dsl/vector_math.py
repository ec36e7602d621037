"""Elementary functions as branch-free arithmetic, for scalars and vectors alike.

LLVM turns a vector `exp` into one C library call a lane. The float32 versions here are accurate to
a few units in the last place; other types use the library.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from tvm import tirx

from tvm_ext.schedules.dsl.builder import cast, element_type, like, vector_type, width_of
from tvm_ext.schedules.dsl.index import Expr


def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """Coefficients, lowest first, of the Chebyshev interpolant."""
    fitted = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    return [float(c) for c in fitted.convert(kind=np.polynomial.Polynomial).coef]


def _odd_part(function: Callable[[float], float]) -> Callable[[float], float]:
    """The g for which function(x) = x * g(x * x)."""
    return lambda square: function(math.sqrt(square)) / math.sqrt(square)


def _fit_log2_erfc(degree: int) -> list[float]:
    """Of log2(erfc(t)) / t up to 4, closest where an error in it changes erfc the most."""
    points = np.linspace(1e-3, 4, 400)
    values = np.vectorize(math.erfc)(points)
    weights = values * points + 1e-7
    fitted = np.polynomial.polynomial.polyfit(points, np.log2(values) / points, degree, w=weights)
    return [float(c) for c in fitted]


_LN2_HIGH = 355 / 512  # few bits, so that its product with any exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_EXP = [1.0, *_fit(lambda r: math.expm1(r) / r, -0.35, 0.35, 5)]
_SHORT_EXP = [1.0, *_fit(lambda r: math.expm1(r) / r, -0.347, 0.348, 4)]
_ATANH = _fit(_odd_part(math.atanh), 0.0, 0.03, 3)
_TANH_SPLIT = 0.6
_TANH = _fit(_odd_part(math.tanh), 0.0, _TANH_SPLIT**2, 5)
_ERF = _fit(_odd_part(math.erf), 0.0, 1.0, 6)
_SINE = _fit(_odd_part(math.sin), 0.0, (math.pi / 2 + 0.01) ** 2, 5)
# Up to here a count of half turns has 14 bits, so its products with ten bits of pi are exact.
MAX_ANGLE = 20_000.0
_PI_PARTS = [804 / 2**8, 1014 / 2**20, 674 / 2**30]
_PI_PARTS.append(math.pi - sum(_PI_PARTS) + math.sin(math.pi))  # the sine is what a double lacks
_LOG_ERFC = _fit(lambda t: math.log(math.erfc(t + 1)), 0.0, 3.0, 9)
_LOG2_ERFC = _fit_log2_erfc(7)
_EXP2 = [1.0, *_fit(lambda r: (2**r - 1) / r, -0.5, 0.501, 5)]


class _Bindings:
    """Names sub-expressions, so that using one twice does not copy its tree."""

    def __init__(self) -> None:
        self._bound: list[tuple[tirx.Var, Expr]] = []

    def __call__(self, value: Expr) -> Expr:
        var = tirx.Var("t", value.ty)
        self._bound.append((var, value))
        return var

    def around(self, body: Expr) -> Expr:
        for var, value in reversed(self._bound):
            body = tirx.Let(var, value, body)
        return body


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result = like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + like(x, coefficient)
    return result


def _split_polynomial(let: _Bindings, x: Expr, coefficients: Sequence[float]) -> Expr:
    """The even and the odd powers apart, which halves the chain of dependent steps."""
    square = let(x * x)
    return _polynomial(square, coefficients[1::2]) * x + _polynomial(square, coefficients[::2])


def _from_bits(bits: Expr) -> Expr:
    return tirx.reinterpret(vector_type("float32", width_of(bits)), bits)


def _to_bits(x: Expr) -> Expr:
    return tirx.reinterpret(vector_type("int32", width_of(x)), x)


def _power_of_two(exponent: Expr) -> Expr:
    return _from_bits((exponent + like(exponent, 127)) << like(exponent, 23))


def _nearest_power(let: _Bindings, x: Expr) -> tuple[Expr, Expr]:
    """The exponent of the power of two nearest to exp(x), as a float and as an integer."""
    # Adding 1.5 * 2**23 rounds to an integer and leaves it in the low bits. With the exponent's
    # bias added here, `_power_of_two` reduces to a shift.
    magic = 1.5 * 2**23 + 127
    shifted = let(x * like(x, 1 / math.log(2)) + like(x, magic))
    bits = _to_bits(shifted)
    return let(shifted - like(x, magic)), let(bits - like(bits, 0x4B400000 + 127))


def at_least(x: Expr, bound: Expr) -> Expr:
    """The larger of the two; NaN if `x` is."""
    return tirx.Select(x < bound, bound, x)


def at_most(x: Expr, bound: Expr) -> Expr:
    """The smaller of the two; NaN if `x` is."""
    return tirx.Select(bound < x, bound, x)


def exp(x: Expr) -> Expr:
    if element_type(x) != "float32":
        return tirx.exp(x)
    let = _Bindings()
    x = let(at_most(let(at_least(let(x), like(x, -104))), like(x, 89)))
    whole, exponent = _nearest_power(let, x)
    factor = _polynomial(let(whole * like(x, -_LN2_LOW) + (whole * like(x, -_LN2_HIGH) + x)), _EXP)
    # Two half-sized powers reach both the subnormals and infinity.
    half = let(exponent >> like(exponent, 1))
    return let.around(factor * _power_of_two(half) * _power_of_two(exponent - half))


def exp_nonpositive(x: Expr, unless: Expr | None = None) -> Expr:
    """A cheaper `exp` for x <= 0, zero where it would be subnormal and in the lanes of `unless`.

    Its error grows with the magnitude of x, more slowly than that from rounding x does.
    """

    def masked(value: Expr) -> Expr:
        return value if unless is None else tirx.Select(unless, like(x, 0), value)

    if element_type(x) != "float32":
        return masked(tirx.exp(x))
    let = _Bindings()
    x = let(at_least(let(x), like(x, -88)))
    whole, exponent = _nearest_power(let, x)
    factor = _polynomial(let(whole * like(x, -math.log(2)) + x), _SHORT_EXP)
    return let.around(factor * masked(_power_of_two(exponent)))


def _logarithm(let: _Bindings, x: Expr, less_one: Expr) -> Expr:
    """For a positive, normal and finite float32. `less_one` is x - 1, with more digits if known."""
    bits = let(_to_bits(x))
    exponent = let((bits - like(bits, 0x3F3504F3)) >> like(bits, 23))  # the bits of sqrt(1/2)
    mantissa = _from_bits(bits - (exponent << like(bits, 23)))
    is_near_one = tirx.EQ(exponent, like(bits, 0))
    fraction = let(tirx.Select(is_near_one, less_one, mantissa - like(x, 1)))
    ratio = let(fraction / (fraction + like(x, 2)))
    logarithm = like(x, 2) * ratio * _polynomial(let(ratio * ratio), _ATANH)
    return cast(exponent, "float32") * like(x, math.log(2)) + logarithm


def log1p(x: Expr) -> Expr:
    """log(1 + x) for finite x >= 0, or NaN."""
    let = _Bindings()
    x, one = let(x), like(x, 1)
    total = let(x + one)
    if element_type(x) != "float32":
        # The quotient cancels the rounding of 1 + x.
        return let.around(tirx.Select(x < like(x, 2e-16), x, tirx.log(total) * x / (total - one)))
    return let.around(tirx.Select(tirx.isnan(x), x, _logarithm(let, total, x)))


def log(x: Expr) -> Expr:
    """For float32 only."""
    let = _Bindings()
    x = let(x)
    is_subnormal = x < like(x, 2.0**-126)
    normal = let(tirx.Select(is_subnormal, x * like(x, 2.0**24), x))
    shift = tirx.Select(is_subnormal, like(x, 24 * math.log(2)), like(x, 0))
    result = _logarithm(let, normal, normal - like(x, 1)) - shift
    undefined = tirx.Select(x < like(x, 0), like(x, math.nan), like(x, -math.inf))
    result = tirx.Select(like(x, 0) < x, result, undefined)
    return let.around(tirx.Select(x < like(x, math.inf), result, x))


def sine(x: Expr, quarter_turn: bool = False) -> Expr:
    """sin(x), or with `quarter_turn` cos(x), for a float32 of at most `MAX_ANGLE`."""
    let, magic = (
        _Bindings(),
        1.5 * 2**23,
    )  # adding it rounds, and leaves the integer in the low bits
    rest = let(x)
    turns = rest * like(x, 1 / math.pi)
    shifted = let(let(turns + like(x, 0.5) if quarter_turn else turns) + like(x, magic))
    half_turns = let(shifted - like(x, magic))
    half_turns = let(half_turns - like(x, 0.5)) if quarter_turn else half_turns
    for part in _PI_PARTS:
        rest = let(half_turns * like(x, -part) + rest)
    bits = _to_bits(rest * _polynomial(let(rest * rest), _SINE))
    return let.around(_from_bits(bits ^ (_to_bits(shifted) << like(bits, 31))))


def sigmoid(x: Expr) -> Expr:
    return like(x, 1) / (like(x, 1) + exp(x * like(x, -1)))


def _odd_function(
    x: Expr, split: float, near_zero: Sequence[float], tail: Callable[[_Bindings, Expr], Expr]
) -> Expr:
    """A polynomial below `split`, and `tail` of the magnitude above it."""
    let = _Bindings()
    x = let(x)
    magnitude = let(tirx.abs(x))
    far = let(tail(let, magnitude))
    signed = tirx.Select(x < like(x, 0), far * like(x, -1), far)
    near = x * _polynomial(let(x * x), near_zero)
    return let.around(tirx.Select(magnitude < like(x, split), near, signed))


def tanh(x: Expr) -> Expr:
    """For float32 only."""

    def tail(let: _Bindings, magnitude: Expr) -> Expr:
        decay = let(exp_nonpositive(magnitude * like(x, -2)))
        return (like(x, 1) - decay) / (like(x, 1) + decay)

    return _odd_function(x, _TANH_SPLIT, _TANH, tail)


def erf(x: Expr) -> Expr:
    """For float32 only."""

    def tail(let: _Bindings, magnitude: Expr) -> Expr:
        beyond = let(at_most(magnitude, like(x, 4)) - like(x, 1))
        return like(x, 1) - exp(_polynomial(beyond, _LOG_ERFC))

    return _odd_function(x, 1.0, _ERF, tail)


def coarse_erf(x: Expr) -> Expr:
    """For float32 only, in half the steps. Its error is absolute, which suits `1 + erf(x)`."""
    let, magic = _Bindings(), 1.5 * 2**23 + 127  # as in `_nearest_power`
    x = let(x)
    magnitude = let(at_most(let(tirx.abs(x)), like(x, 4)))
    exponent = let(magnitude * _split_polynomial(let, magnitude, _LOG2_ERFC))
    shifted = let(exponent + like(x, magic))
    factor = _split_polynomial(let, let(exponent - (shifted - like(x, magic))), _EXP2)
    bits = let(_to_bits(shifted))
    positive = like(x, 1) - factor * _from_bits(bits << like(bits, 23))
    return let.around(_from_bits(_to_bits(positive) | (_to_bits(x) & like(bits, -(2**31)))))


def finite_or_zero(maximum: Expr) -> Expr:
    """What to subtract from scores: while all are -inf, subtracting that would give NaN."""
    return tirx.Select(maximum > like(maximum, -math.inf), maximum, like(maximum, 0))
