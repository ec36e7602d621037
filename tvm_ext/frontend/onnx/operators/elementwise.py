"""Arithmetic, logic, casts and activations, as Relax's element-wise operators."""

import functools
import math
from collections.abc import Callable

import numpy as np
from tvm.relax import op

from tvm_ext.errors import Error
from tvm_ext.frontend.onnx import broadcasting
from tvm_ext.frontend.onnx.node import Node, common_dtype
from tvm_ext.frontend.onnx.registry import MICROSOFT, operator
from tvm_ext.hardware.machine import item_bytes
from tvm_ext.ir import primitives
from tvm_ext.ir.signature import DTYPES, FLOATS, INTEGERS
from tvm_ext.ir.tensors import Expr, constant, dims_of, dtype_of, reshape, value_of
from tvm_ext.problems import accumulator_dtype

_NUMBERS = FLOATS + INTEGERS

# For each operator: Relax's, and the types that it takes.
_UNARY: dict[str, tuple[Callable[..., Expr], tuple[str, ...]]] = {
    **{
        name: (getattr(op, name.lower()), FLOATS)
        for name in (
            *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cos", "Cosh", "Sin", "Sinh"),
            *("Tan", "Tanh", "Exp", "Log", "Sqrt", "Sigmoid", "Ceil", "Floor", "Round", "IsNaN"),
        )
    },
    "Abs": (op.abs, _NUMBERS),
    "BitwiseNot": (op.bitwise_not, INTEGERS),
    "Neg": (op.negative, _NUMBERS),
    "Not": (op.logical_not, ("bool",)),
    "Relu": (op.nn.relu, _NUMBERS),
    "Sign": (op.sign, _NUMBERS),
}
_BINARY: dict[str, tuple[Callable[..., Expr], tuple[str, ...]]] = {
    "Add": (op.add, _NUMBERS),
    "And": (op.logical_and, ("bool",)),
    "BitwiseAnd": (op.bitwise_and, INTEGERS),
    "BitwiseOr": (op.bitwise_or, INTEGERS),
    "BitwiseXor": (op.bitwise_xor, INTEGERS),
    "Div": (op.divide, _NUMBERS),
    "Equal": (op.equal, DTYPES),
    "Greater": (op.greater, _NUMBERS),
    "GreaterOrEqual": (op.greater_equal, _NUMBERS),
    "Less": (op.less, _NUMBERS),
    "LessOrEqual": (op.less_equal, _NUMBERS),
    "Mul": (op.multiply, DTYPES),
    "Or": (op.logical_or, ("bool",)),
    "Sub": (op.subtract, _NUMBERS),
    "Xor": (op.logical_xor, ("bool",)),
}
_VARIADIC = {"Max": op.maximum, "Mean": op.add, "Min": op.minimum, "Sum": op.add}


@operator(*_UNARY)
def unary(node: Node) -> Expr:
    function, dtypes = _UNARY[node.op_type]
    data = node.required(0, "data")
    common_dtype([data], dtypes)
    return function(data)


def _pair(node: Node, dtypes: tuple[str, ...]) -> list[Expr]:
    if len(node.inputs) != 2:
        raise Error(f"it takes 2 inputs, not {len(node.inputs)}")
    common_dtype(node.inputs, dtypes)
    return list(node.inputs)


@operator(*_BINARY, broadcasts=True)
def binary(node: Node) -> Expr:
    function, dtypes = _BINARY[node.op_type]
    return function(*_pair(node, dtypes))


@operator(*_VARIADIC, broadcasts=True)
def variadic(node: Node) -> Expr:
    dtype = common_dtype(node.inputs, _NUMBERS)
    result = functools.reduce(_VARIADIC[node.op_type], node.inputs)
    return (
        op.divide(result, constant(len(node.inputs), dtype)) if node.op_type == "Mean" else result
    )


@operator("Mod", broadcasts=True)
def modulo(node: Node) -> Expr:
    return (op.mod if node.integer("fmod", 0) else op.floor_mod)(*_pair(node, _NUMBERS))


@operator("BitShift", broadcasts=True, folds=False)
def shift(node: Node) -> Expr:
    is_left = node.text("direction", None, ("LEFT", "RIGHT")) == "LEFT"
    return (op.left_shift if is_left else op.right_shift)(*_pair(node, INTEGERS))


@operator("Pow", broadcasts=True)
def power(node: Node) -> Expr:
    base, exponent = node.required(0, "base"), node.required(1, "exponent")
    dtype, value = common_dtype([base], _NUMBERS), value_of(exponent)
    if value is not None and value.size == 1 and value.ndim <= base.ty.ndim:
        if value.item() == 2:
            return op.multiply(base, base)
        if value.item() == 3 and dtype == accumulator_dtype(dtype):
            return op.multiply(op.multiply(base, base), base)
    if dtype in INTEGERS and dtype_of(exponent) in INTEGERS:
        return node.cast(op.power(node.cast(base, "int64"), node.cast(exponent, "int64")), dtype)
    is_exact = "float" not in dtype or "64" in dtype_of(exponent)
    wide = "float64" if is_exact else accumulator_dtype(dtype)
    return node.cast(op.power(node.cast(base, wide), node.cast(exponent, wide)), dtype)


@operator("Where", broadcasts=True)
def where(node: Node) -> Expr:
    condition, *values = (node.required(n, x) for n, x in enumerate(("condition", "X", "Y")))
    common_dtype([condition], ("bool",))
    common_dtype(values, DTYPES)
    return op.where(condition, *values)


@operator("IsInf")
def is_infinite(node: Node) -> Expr:
    data = node.required(0, "data")
    dtype = common_dtype([data], FLOATS)
    above, below = (node.integer(f"detect_{x}", 1) for x in ("positive", "negative"))
    if above and below:
        return op.isinf(data)
    return op.equal(data, constant(math.inf if above else -math.inf if below else math.nan, dtype))


@operator("Cast")
def cast(node: Node) -> Expr:
    return node.cast(node.required(0, "data"), node.dtype("to", None))


@operator("CastLike")
def cast_like(node: Node) -> Expr:
    return node.cast(node.required(0, "data"), dtype_of(node.required(1, "target type")))


@operator("Clip", folds=False)
def clip(node: Node) -> Expr:
    result = node.required(0, "data")
    dtype = common_dtype([result], _NUMBERS)
    for position, name, limit, sign in ((1, "min", op.maximum, -1), (2, "max", op.minimum, 1)):
        if name in node.attributes or (node.opset < 11 and dtype in FLOATS):
            bound = node.real(name, sign * float(np.finfo(np.float32).max))
            with np.errstate(over="ignore"):
                result = limit(result, constant(bound, dtype))
        elif node.given(position) is not None:
            result = limit(result, node.cast(node.scalar(position, name), dtype))
    return result


@operator("BitCast", folds=False)
def bit_cast(node: Node) -> Expr:
    data, dtype = node.required(0, "data"), node.dtype("to", None)
    if item_bytes(dtype) != item_bytes(dtype_of(data)):
        raise Error(f"{dtype_of(data)} and {dtype} differ in width")
    if "bool" in (dtype, dtype_of(data)):
        return node.cast(data, dtype)
    return primitives.call(node.builder, "bits", [data], dims_of(data), dtype)


@operator("PRelu", folds=False)
def prelu(node: Node) -> Expr:
    data, slope = node.required(0, "data"), node.required(1, "slope")
    zero = constant(0, common_dtype([data, slope], _NUMBERS))
    if node.opset < 7 and slope.ty.ndim == 1 and data.ty.ndim > 2:
        slope = node.emit(reshape(slope, [*dims_of(slope), *[1] * (data.ty.ndim - 2)]))
    slope = broadcasting.to_shape(node, slope, dims_of(data), "slope")
    return op.add(op.nn.relu(data), op.multiply(op.minimum(data, zero), slope))


class _Formula:
    """An activation's input `x`, in float32 at least, and numbers of its type."""

    def __init__(self, node: Node) -> None:
        data = node.required(0, "data")
        self.node, self.dtype = node, accumulator_dtype(common_dtype([data], FLOATS))
        self.x = node.cast(data, self.dtype)

    def number(self, value: float) -> Expr:
        return constant(value, self.dtype)

    def attribute(self, name: str, default: float) -> Expr:
        return self.number(self.node.real(name, default))

    def exponential_unit(self, alpha: Expr, is_scaled: bool = False) -> Expr:
        exponent = op.minimum(self.x, self.number(0))
        exponent = op.divide(exponent, alpha) if is_scaled else exponent
        below = op.subtract(op.exp(exponent), self.number(1))
        is_one = value_of(alpha) == 1
        return op.add(op.nn.relu(self.x), below if is_one else op.multiply(below, alpha))

    def ramp(self, slope: Expr, offset: Expr) -> Expr:
        line = op.add(op.multiply(self.x, slope), offset)
        return op.minimum(op.maximum(line, self.number(0)), self.number(1))

    def log1p(self) -> Expr:
        """The quotient cancels the rounding of 1 + x."""
        total = self.node.emit(op.add(self.x, self.number(1)))
        rounded = self.node.emit(op.subtract(total, self.number(1)))
        is_exact = op.logical_or(op.equal(rounded, self.number(0)), op.isinf(total))
        logarithm = self.node.emit(op.log(total))
        plain = op.where(op.isinf(total), logarithm, self.x)
        return op.where(is_exact, plain, op.multiply(logarithm, op.divide(self.x, rounded)))

    def expm1(self) -> Expr:
        """Near 0 this is 2t / (1 - t), where t is the tanh of half of x."""
        half = self.node.emit(op.tanh(op.multiply(self.x, self.number(0.5))))
        near = op.divide(op.add(half, half), op.subtract(self.number(1), half))
        far = op.subtract(op.exp(self.x), self.number(1))
        is_tiny = op.less(op.abs(self.x), self.number(1e-20))
        return op.where(
            is_tiny, self.x, op.where(op.less(op.abs(self.x), self.number(1)), near, far)
        )

    def softplus(self, of: Expr = None) -> Expr:
        # Beyond the threshold the result is x, which at 40 is exact in float64 too.
        return op.nn.softplus(self.x if of is None else of, threshold=40.0)


_SELU_ALPHA, _SELU_GAMMA = 1.67326319217681884765625, 1.05070102214813232421875
_ACTIVATIONS: dict[str, Callable[[_Formula], Expr]] = {
    "Celu": lambda f: f.exponential_unit(f.attribute("alpha", 1), is_scaled=True),
    "Elu": lambda f: f.exponential_unit(f.attribute("alpha", 1)),
    "Expm1": _Formula.expm1,
    "Log1p": _Formula.log1p,
    "HardSigmoid": lambda f: f.ramp(f.attribute("alpha", 0.2), f.attribute("beta", 0.5)),
    "HardSwish": lambda f: op.multiply(f.x, f.ramp(f.number(1 / 6), f.number(0.5))),
    "Mish": lambda f: op.multiply(f.x, op.tanh(f.softplus())),
    "Reciprocal": lambda f: op.divide(f.number(1), f.x),
    "Selu": lambda f: op.multiply(
        f.exponential_unit(f.attribute("alpha", _SELU_ALPHA)),
        f.attribute("gamma", _SELU_GAMMA),
    ),
    "Softplus": lambda f: f.softplus(),
    # ONNX has dropped these three.
    "Affine": lambda f: op.add(op.multiply(f.x, f.attribute("alpha", 1)), f.attribute("beta", 0)),
    "ParametricSoftplus": lambda f: op.multiply(
        f.softplus(op.multiply(f.x, f.attribute("beta", 1))), f.attribute("alpha", 1)
    ),
    "ScaledTanh": lambda f: op.multiply(
        op.tanh(op.multiply(f.x, f.attribute("beta", 1))), f.attribute("alpha", 1)
    ),
    "Softsign": lambda f: op.divide(f.x, op.add(op.abs(f.x), f.number(1))),
    "Swish": lambda f: op.multiply(f.x, op.sigmoid(op.multiply(f.x, f.attribute("alpha", 1)))),
    "ThresholdedRelu": lambda f: op.where(
        op.greater(f.x, f.attribute("alpha", 1)), f.x, f.number(0)
    ),
}


@operator(*_ACTIVATIONS, folds=False)
def activation(node: Node) -> Expr:
    result = _ACTIVATIONS[node.op_type](_Formula(node))
    return node.cast(result, dtype_of(node.required(0, "data")))


@operator("LeakyRelu")
def leaky_relu(node: Node) -> Expr:
    data = node.required(0, "data")
    common_dtype([data], FLOATS)
    return op.nn.leakyrelu(data, node.real("alpha", 0.01))


@operator("Erf")
def erf(node: Node) -> Expr:
    data = node.required(0, "data")
    dtype = common_dtype([data], _NUMBERS)
    return node.cast(op.erf(node.cast(data, dtype if dtype in FLOATS else "float32")), dtype)


@operator("Shrink", folds=False)
def shrink(node: Node) -> Expr:
    data = node.required(0, "data")
    dtype = common_dtype([data], _NUMBERS)
    wide = accumulator_dtype(dtype) if dtype in FLOATS else "float64"
    x, bias, limit = node.cast(data, wide), node.real("bias", 0), node.real("lambd", 0.5)
    result = constant(0, wide)
    for beyond, sign in ((op.greater, 1), (op.less, -1)):
        moved = op.subtract(x, constant(sign * bias, wide))
        result = op.where(beyond(x, constant(sign * limit, wide)), moved, result)
    return node.cast(result, dtype)


@operator("Gelu")
@operator("Gelu", "BiasGelu", "FastGelu", domain=MICROSOFT)
def gelu(node: Node) -> Expr:
    data, bias = node.required(0, "data"), node.optional(1)
    common_dtype([data, bias], FLOATS)
    if bias is not None:
        data = op.add(data, broadcasting.to_shape(node, bias, dims_of(data), "bias"))
    usual = "tanh" if node.op_type == "FastGelu" else "none"
    is_exact = node.text("approximate", usual, ("none", "tanh")) == "none"
    return op.nn.gelu(data) if is_exact else op.nn.gelu_tanh(data)


@operator("QuickGelu", domain=MICROSOFT)
def quick_gelu(node: Node) -> Expr:
    data = node.required(0, "data")
    alpha = constant(node.real("alpha", 1.702), common_dtype([data], FLOATS))
    return op.multiply(data, op.sigmoid(op.multiply(data, alpha)))
