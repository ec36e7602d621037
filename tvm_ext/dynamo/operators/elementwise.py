"""Arithmetic, comparisons and activations, with PyTorch's promotion of types."""

import math
from collections.abc import Callable
from typing import Any

import torch

from tvm_ext.dynamo.operators.registry import converts, working_type
from tvm_ext.dynamo.writer import Unsupported, Value, Writer, fitting, is_same, static

_UNARY = """
    Abs Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Exp Log Mish Neg Reciprocal Relu Sigmoid Sin
    Sinh Sqrt Tan Tanh HardSwish
"""
_COMPARISONS = {
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
}
_UNSIGNED = {getattr(torch, f"int{n}"): getattr(torch, f"uint{n}") for n in (8, 16, 32, 64)}


class _Arithmetic:
    """Writes nodes whose operands all have the result's working type."""

    def __init__(self, w: Writer) -> None:
        self.w, self.dtype = w, working_type(w.result.dtype)

    def __call__(self, kind: str, *operands: Any, **attributes: Any) -> str:
        w, names = self.w, [*map(self.name, operands)]
        if kind in ("Add", "Sub", "Mul") and self.dtype in _UNSIGNED:
            # PyTorch's integers wrap around, and a compiler assumes that signed ones never do.
            wrapping = (w.cast(name, _UNSIGNED[self.dtype]) for name in names)
            return w.cast(w.op(kind, *wrapping), self.dtype)
        return w.op(kind, *names, **attributes)

    def name(self, operand: Any) -> str:
        return operand if isinstance(operand, str) else self.w.number(operand, self.dtype)

    def where(self, condition: str, first: Any, second: Any) -> str:
        return self.w.op("Where", condition, self.name(first), self.name(second))

    def divisor(self, y: Any) -> Any:
        """`y`, which fails the run as in PyTorch if it is an integer and has a zero."""
        w, is_known = self.w, isinstance(y, int)
        if self.dtype.is_floating_point or (is_known and y) or is_same(w.result.numel(), 0):
            return y
        zeros = w.reshape(self("Equal", y, 0), [-1])
        checked = w.assertion(w.op("Not", w.op("ReduceMax", zeros)), "ZeroDivisionError")
        return self("Mul", y, w.cast(checked, self.dtype))

    def scaled(self, x: Any, factor: Any) -> Any:
        return x if isinstance(factor, int | float) and factor == 1 else self("Mul", x, factor)


def _formula(names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Registers a function of an `_Arithmetic` and the arguments."""

    def register(formula: Callable[..., Any]) -> Callable[..., Any]:
        @converts(names)
        def convert(w: Writer, *arguments: Any) -> str:
            f = _Arithmetic(w)
            name = f.name(formula(f, *arguments))
            return name if f.dtype == w.result.dtype else w.cast(name, w.result.dtype)

        return formula

    return register


for _kind in _UNARY.split():
    _formula(_kind.lower())(lambda f, x, kind=_kind: f(kind, x))
for _kind in ("Ceil", "Floor", "Round"):
    _formula(_kind.lower())(lambda f, x, kind=_kind: f(kind, x) if f.dtype.is_floating_point else x)

_formula("add.Tensor add.Scalar")(lambda f, x, y, alpha: f("Add", x, f.scaled(y, alpha)))
_formula("sub.Tensor sub.Scalar")(lambda f, x, y, alpha: f("Sub", x, f.scaled(y, alpha)))
_formula("mul.Tensor mul.Scalar")(lambda f, x, y: f("Mul", x, y))
_formula("div.Tensor div.Scalar true_divide.Tensor")(lambda f, x, y: f("Div", x, y))
_formula("maximum")(lambda f, x, y: f("Max", x, y))
_formula("minimum")(lambda f, x, y: f("Min", x, y))
_formula("fmod.Tensor fmod.Scalar")(lambda f, x, y: f("Mod", x, f.divisor(y), fmod=1))
_formula("rsqrt")(lambda f, x: f("Reciprocal", f("Sqrt", x)))
_formula("silu")(lambda f, x: f("Mul", x, f("Sigmoid", x)))
_formula("gelu")(lambda f, x, approximate: f("Gelu", x, approximate=approximate))
_formula("_prelu_kernel")(lambda f, x, slope: f("PRelu", x, slope))


# In float64 these are spelt out, since ONNX would round their coefficients to float32.
@_formula("leaky_relu")
def _leaky_relu(f: _Arithmetic, x: Value, slope: Any) -> str:
    if f.dtype == torch.float64:
        return f.where(f("Greater", x, 0), x, f("Mul", x, slope))
    return f("LeakyRelu", x, alpha=float(slope))


@_formula("hardsigmoid")
def _hard_sigmoid(f: _Arithmetic, x: Value) -> str:
    if f.dtype == torch.float64:
        return f("Div", f("Min", f("Max", f("Add", x, 3), 0), 6), 6)
    return f("HardSigmoid", x, alpha=1 / 6, beta=0.5)


def _logarithm(w: Writer, x: Value, base: int) -> str:
    """It is exact for a power of the base, whose floor or ceiling is often taken."""
    wide = w.cast(w.number(x, working_type(w.result.dtype)), torch.float64)
    result = w.op("Div", w.op("Log", wide), w.number(math.log(base), torch.float64))
    if w.result.dtype != torch.float64:
        return w.cast(result, w.result.dtype)
    nearest = w.op("Round", result)
    is_power = w.op("Equal", w.op("Pow", w.number(base, torch.float64), nearest), wide)
    return w.op("Where", is_power, nearest, result)


converts("log2")(lambda w, x: _logarithm(w, x, 2))
converts("log10")(lambda w, x: _logarithm(w, x, 10))


@_formula("sign")
def _sign(f: _Arithmetic, x: Value) -> str:
    """PyTorch gives 0 for NaN, and ONNX gives NaN."""
    return f.where(f("Greater", x, 0), 1, f.where(f("Less", x, 0), -1, 0))


@_formula("trunc")
def _truncate(f: _Arithmetic, x: Any) -> Any:
    if not f.dtype.is_floating_point:
        return x
    return f.where(f("Less", x, 0), f("Ceil", x), f("Floor", x))


def _float_rest(f: _Arithmetic, x: Any, y: Any) -> tuple[str, str]:
    """What a division toward zero leaves, and whether its sign is not the divisor's."""
    rest = f("Mod", x, y, fmod=1)
    return rest, f("Less", f("Mul", f("Sign", rest), f("Sign", y)), 0)


@_formula("remainder.Tensor remainder.Scalar")
def _remainder(f: _Arithmetic, x: Any, y: Any) -> str:
    if not f.dtype.is_floating_point:
        return f("Mod", x, f.divisor(y))
    rest, has_other_sign = _float_rest(f, x, y)
    return f.where(has_other_sign, f("Add", rest, y), rest)


@_formula("div.Tensor_mode div.Scalar_mode")
def _divide(f: _Arithmetic, x: Any, y: Any, rounding: str | None) -> Any:
    y = f.divisor(y)
    quotient = f("Div", x, y)
    if rounding != "floor":
        return _truncate(f, quotient) if rounding else quotient
    if not f.dtype.is_floating_point:
        # Taking the remainder off first could leave the type's range.
        is_inexact = f("Not", f("Equal", f("Mul", quotient, y), x))
        is_negative = f("Xor", f("Less", x, 0), f("Less", y, 0))
        return f("Sub", quotient, f.w.cast(f("And", is_inexact, is_negative), f.dtype))
    # The rounded quotient may be a whole number that the exact one lies just under.
    rest, is_under = _float_rest(f, x, y)
    exact = f("Round", f("Div", f("Sub", x, rest), y))
    return f.where(f("Equal", y, 0), quotient, f.where(is_under, f("Sub", exact, 1), exact))


_formula("floor_divide")(lambda f, x, y: _divide(f, x, y, "floor"))


@_formula("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def _power(f: _Arithmetic, x: Any, exponent: Any) -> str:
    if isinstance(exponent, float) and exponent == 0.5:
        return f("Sqrt", x)
    if isinstance(exponent, int) and exponent < 0 and not f.dtype.is_floating_point:
        raise Unsupported("it raises integers to a negative power")
    return f("Pow", x, exponent)


@_formula("clamp clamp.Tensor hardtanh")
def _clamp(f: _Arithmetic, x: Any, low: Any, high: Any) -> Any:
    low, high = (fitting(bound, f.w.result.dtype) for bound in (low, high))
    x = x if low is None else f("Max", x, low)
    return x if high is None else f("Min", x, high)


@_formula("log1p")
def _log1p(f: _Arithmetic, x: Value) -> str:
    """Scaling by what the sum lost keeps the digits of a small `x`."""
    total = f("Add", x, 1)
    corrected = f("Mul", f("Log", total), f("Div", x, f("Sub", total, 1)))
    return f.where(f("Equal", total, 1), x, f.where(f("Greater", x, 1), f("Log", total), corrected))


@_formula("expm1")
def _expm1(f: _Arithmetic, x: Value) -> str:
    near_zero = f("Mul", f("Tanh", f("Mul", x, 0.5)), f("Add", f("Exp", x), 1))
    return f.where(f("Less", f("Abs", x), 1), near_zero, f("Sub", f("Exp", x), 1))


@_formula("atan2")
def _angle(f: _Arithmetic, y: Value, x: Value) -> str:
    def has_sign_bit(value: Any) -> str:
        return f("Or", f("Less", value, 0), f("Less", f("Reciprocal", value), 0))

    # The quotient is undefined for two zeros and for two infinities.
    height, width = f("Abs", y), f("Abs", x)
    diagonal = f.where(f("Equal", height, 0), 0, math.pi / 4)
    acute = f.where(f("Equal", height, width), diagonal, f("Atan", f("Div", height, width)))
    angle = f.where(has_sign_bit(x), f("Sub", math.pi, acute), acute)
    return f.where(has_sign_bit(y), f("Neg", angle), angle)


@_formula("elu")
def _elu(f: _Arithmetic, x: Value, alpha: Any, scale: Any, input_scale: Any) -> Any:
    if f.dtype == torch.float64:
        below = f("Mul", f("Elu", f("Mul", x, input_scale)), alpha)
        return f.scaled(f.where(f("Greater", x, 0), x, below), scale)
    is_plain = static(input_scale) == 1
    inner = x if is_plain else f.where(f("Greater", x, 0), x, f("Mul", x, input_scale))
    return f.scaled(f("Elu", inner, alpha=float(alpha)), scale)


@_formula("softplus")
def _softplus(f: _Arithmetic, x: Value, beta: Any, threshold: Any) -> str:
    inner = f.scaled(x, beta)
    return f.where(f("Greater", inner, threshold), x, f.scaled(f("Softplus", inner), 1 / beta))


@converts("where.self")
def _where(w: Writer, condition: Value, x: Value, y: Value) -> str:
    choices = (w.number(value, w.result.dtype) for value in (x, y))
    return w.op("Where", w.number(condition, torch.bool), *choices)


def _compare(w: Writer, kind: str, x: Value, y: Any) -> str:
    if isinstance(y, Value):
        dtype = torch.result_type(x.fake, y.fake)
    else:
        dtype = torch.result_type(x.fake, y.node.pytype() if hasattr(y, "node") else y)
    dtype = torch.int32 if dtype == torch.bool else dtype
    return w.op(kind, w.number(x, dtype), w.number(y, dtype))


for _name, _kind in _COMPARISONS.items():
    converts(f"{_name}.Tensor {_name}.Scalar")(lambda w, x, y, kind=_kind: _compare(w, kind, x, y))
converts("ne.Tensor ne.Scalar")(lambda w, x, y: w.op("Not", _compare(w, "Equal", x, y)))


def _bitwise(w: Writer, kind: str, *operands: Any) -> str:
    dtype = w.result.dtype
    names = (w.number(operand, dtype) for operand in operands)
    return w.op(kind if dtype == torch.bool else f"Bitwise{kind}", *names)


for _kind in ("And", "Or", "Xor"):
    converts("logical_{0} bitwise_{0}.Tensor bitwise_{0}.Scalar".format(_kind.lower()))(
        lambda w, x, y, kind=_kind: _bitwise(w, kind, x, y)
    )
converts("logical_not bitwise_not")(lambda w, x: _bitwise(w, "Not", x))
converts("isnan")(lambda w, x: w.op("IsNaN", w.number(x, _floating(x))))
converts("isinf")(lambda w, x: w.op("IsInf", w.number(x, _floating(x))))


def _floating(x: Value) -> Any:
    return x.dtype if x.dtype.is_floating_point else torch.float32
