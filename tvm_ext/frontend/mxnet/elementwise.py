"""Layers that work on each element alone: activations, arithmetic and casts."""

import functools
import math

from tvm_ext.errors import Error
from tvm_ext.frontend.mxnet.layer import Converter, Layer, fits
from tvm_ext.frontend.mxnet.params import DTYPES
from tvm_ext.frontend.mxnet.shaping import reshaped
from tvm_ext.frontend.mxnet.writer import Tensor, type_code

_ACTIVATIONS = {
    "relu": "Relu",
    "sigmoid": "Sigmoid",
    "softrelu": "Softplus",
    "softsign": "Softsign",
    "tanh": "Tanh",
}
_FUNCTIONS = {
    **{name: name.title() for name in ("relu", "sigmoid", "softsign", "tanh", "abs", "ceil")},
    **{name: name.title() for name in ("cos", "erf", "exp", "floor", "log", "reciprocal")},
    **{name: name.title() for name in ("sign", "sin", "sqrt")},
    "LogisticRegressionOutput": "Sigmoid",
    "negative": "Neg",
}
_IDENTITIES = ["BlockGrad", "LinearRegressionOutput", "MAERegressionOutput", "MakeLoss"]
_IDENTITIES += ["SVMOutput", "_copy", "identity", "make_loss", "stop_gradient"]
_ARITHMETIC = {
    "div": "Div",
    "maximum": "Max",
    "minimum": "Min",
    "minus": "Sub",
    "mul": "Mul",
    "plus": "Add",
    "power": "Pow",
}
_SHORT_NAMES = {"add": "Add", "div": "Div", "mul": "Mul", "sub": "Sub"}
BROADCASTING = {f"broadcast_{name}": op for name, op in (_ARITHMETIC | _SHORT_NAMES).items()}
# Before 0.9 the names were like `_Plus` and `_RMinusScalar`.
_SAME_SHAPE = {
    **{f"elemwise_{name}": op for name, op in _SHORT_NAMES.items()},
    **{f"_{x}": op for name, op in _ARITHMETIC.items() for x in (name, name.title())},
}
_WITH_SCALAR = {
    spelling: (op, is_reversed)
    for name, op in _ARITHMETIC.items()
    for is_reversed in ((False, True) if op in ("Div", "Pow", "Sub") else (False,))
    for spelling in (
        f"_{'r' * is_reversed}{name}_scalar",
        f"_{'R' * is_reversed}{name.title()}Scalar",
    )
}


def cast(layer: Layer, data: Tensor, dtype: str) -> Tensor:
    return data if data.dtype == dtype else layer.emit("Cast", data, to=type_code(dtype))


def _with(layer: Layer, op_type: str, data: Tensor, number: float) -> Tensor:
    return layer.emit(op_type, data, layer.writer.constant(number, data.dtype))


def _activation(layer: Layer) -> Tensor:
    return layer.emit(_ACTIVATIONS[layer.choice("act_type", _ACTIVATIONS)], layer.floats())


def _leaky_relu(layer: Layer) -> Tensor:
    data = layer.floats()
    kind = layer.choice("act_type", ("leaky", "elu", "gelu", "prelu", "rrelu", "selu"), "leaky")
    slope = layer.number("slope", 0.25)
    middle = (layer.number("lower_bound", 0.125) + layer.number("upper_bound", 0.334)) / 2
    if kind == "prelu":
        gamma = layer.weight("gamma", [None], data.dtype)
        if gamma.shape != (1,) and not fits(gamma.shape, data.shape[:2][-1:]):
            raise Error(f"its gamma is {gamma}, which does not fit the channels of {data}")
        return layer.emit("PRelu", data, reshaped(layer, gamma, [-1, *[1] * (data.rank - 2)]))
    if kind == "gelu":
        curve = layer.emit("Erf", _with(layer, "Mul", data, math.sqrt(0.5)))
        return layer.emit("Mul", _with(layer, "Mul", data, 0.5), _with(layer, "Add", curve, 1))
    if kind == "selu":
        return layer.emit("Selu", data)
    op_type = "Elu" if kind == "elu" else "LeakyRelu"
    return layer.emit(op_type, data, alpha=middle if kind == "rrelu" else slope)


def _hard_sigmoid(layer: Layer) -> Tensor:
    alpha, beta = layer.number("alpha", 0.2), layer.number("beta", 0.5)
    return layer.emit("HardSigmoid", layer.floats(), alpha=alpha, beta=beta)


def _clip(layer: Layer) -> Tensor:
    data = layer.floats()
    limits = (layer.writer.constant(layer.number(key), data.dtype) for key in ("a_min", "a_max"))
    return layer.emit("Clip", data, *limits)


def _dropout(layer: Layer) -> Tensor:
    layer.choice("mode", ["training"], "training")  # "always" is random in inference too
    layer.ignore("p", "axes")
    return layer.take()


def _same_shape(layer: Layer, op_type: str, a: Tensor, b: Tensor) -> Tensor:
    if not fits(a.shape, b.shape):
        raise Error(f"its inputs are {a} and {b}, and must have one shape")
    shape = [x or y for x, y in zip(a.shape, b.shape)]
    return layer.emit(op_type, a, b, result_shape=shape)


def _binary(layer: Layer) -> Tensor:
    a, b = layer.floats("lhs"), layer.floats("rhs")
    if layer.op in BROADCASTING:
        return layer.emit(BROADCASTING[layer.op], a, b)
    return _same_shape(layer, _SAME_SHAPE[layer.op], a, b)


def _with_scalar(layer: Layer) -> Tensor:
    data, (op_type, is_reversed) = layer.floats(), _WITH_SCALAR[layer.op]
    scalar = layer.writer.constant(layer.number("scalar"), data.dtype)
    return layer.emit(op_type, *((scalar, data) if is_reversed else (data, scalar)))


def _sum(layer: Layer) -> Tensor:
    return functools.reduce(functools.partial(_same_shape, layer, "Add"), layer.rest())


def _square(layer: Layer) -> Tensor:
    data = layer.floats()
    return layer.emit("Mul", data, data)


CASTS = ("Cast", "cast")
CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(_FUNCTIONS, lambda layer: layer.emit(_FUNCTIONS[layer.op], layer.floats())),
    **dict.fromkeys(_IDENTITIES, Layer.take),
    **dict.fromkeys([*BROADCASTING, *_SAME_SHAPE], _binary),
    **dict.fromkeys(_WITH_SCALAR, _with_scalar),
    **dict.fromkeys(CASTS, lambda layer: cast(layer, layer.take(), layer.choice("dtype", DTYPES))),
    **dict.fromkeys(("ElementWiseSum", "add_n"), _sum),
    "Activation": _activation,
    "Dropout": _dropout,
    "LeakyReLU": _leaky_relu,
    "clip": _clip,
    "hard_sigmoid": _hard_sigmoid,
    "rsqrt": lambda layer: layer.emit("Reciprocal", layer.emit("Sqrt", layer.floats())),
    "square": _square,
}
