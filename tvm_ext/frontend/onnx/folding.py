"""Evaluates, while importing, what a converter made of constants and sizes.

Only its converter says what an ONNX operator means. This knows just the plainest of Relax's
operators, and leaves the others to our kernels.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx

from tvm_ext.frontend.onnx import sizes
from tvm_ext.frontend.onnx.functions import building
from tvm_ext.frontend.onnx.sizes import Arithmetic, Sizes, Unknown
from tvm_ext.ir.signature import HALVES, dtype_called
from tvm_ext.ir.tensors import (
    Expr,
    constant,
    dims_of,
    dtype_of,
    has_shape,
    is_constant,
    is_static,
    op_name,
    value_of,
)

# A result with this many more elements than its inputs is left to run time.
_MAX_GROWTH = 1 << 20

# Emits into the builder what it makes of the tensors, and gives the results.
Convert = Callable[[relax.BlockBuilder, list[Expr | None]], Sequence[Expr]]


def fold(
    convert: Convert, inputs: Sequence[Sizes | Expr | None], arithmetic: Arithmetic | None = None
) -> list[Sizes | Expr] | None:
    """The results for inputs that are constants or `Sizes`, or None if they need a run."""
    tensors = [
        relax.Var("sizes", relax.TensorType(x.values.shape, x.dtype)) if isinstance(x, Sizes) else x
        for x in inputs
    ]
    given = {var: x.values for var, x in zip(tensors, inputs) if isinstance(x, Sizes)}
    builder = relax.BlockBuilder()
    with building(builder, list(given)) as finish:
        results = [builder.normalize(x) for x in convert(builder, tensors)]
        body = finish(relax.Tuple(results)).body
    bindings = [binding for block in body.blocks for binding in block.bindings]
    if not all(isinstance(binding, relax.VarBinding) for binding in bindings):
        return None  # it reads or checks a size during the run
    elements = sum(math.prod(dims_of(x)) for x in tensors if x is not None)
    most = sizes.MAX_ELEMENTS if given else elements + _MAX_GROWTH
    bound = {binding.var: binding.value for binding in bindings}
    evaluation = _Evaluation(builder, bound, given, most, arithmetic or Arithmetic())
    try:
        return [x if is_constant(x) else evaluation.result(x) for x in results]
    except Unknown:
        return None


class _Evaluation:
    """An array of objects holds formulas."""

    def __init__(
        self,
        builder: relax.BlockBuilder,
        bound: dict[relax.Var, Expr],
        given: dict[relax.Var, np.ndarray],
        most: int,
        arithmetic: Arithmetic,
    ) -> None:
        self._builder, self._bound, self._values = builder, bound, dict(given)
        self._most, self._arithmetic = most, arithmetic

    def result(self, expr: Expr) -> Sizes | Expr:
        array = self._value(expr)
        return sizes.of(array, dtype_of(expr)) if array.dtype == object else constant(array)

    def _value(self, expr: Expr) -> np.ndarray:
        if (array := value_of(expr)) is not None:
            return array
        if isinstance(expr, relax.Var):
            if expr not in self._values:
                self._values[expr] = self._value(self._bound[expr])
            return self._values[expr]
        if not has_shape(expr) or not is_static(*dims_of(expr)):
            raise Unknown
        if math.prod(dims_of(expr)) > self._most:
            raise Unknown
        with np.errstate(all="ignore"):
            return self._called(expr).reshape(dims_of(expr))

    def _called(self, call: Expr) -> np.ndarray:
        name, dtype = op_name(call).removeprefix("nn."), dtype_of(call)
        args = [x for arg in call.args for x in self._fields(arg)] if name else []
        arrays = [self._value(x) for x in args if has_shape(x)]
        has_formulas = any(x.dtype == object for x in arrays)
        if name in _MOVES:
            if has_formulas and name == "concat":
                arrays = [sizes.formulas(x) for x in arrays]
            return _MOVES[name](call, *arrays)
        if has_formulas:
            return self._of_formulas(name, call, [sizes.formulas(x) for x in arrays])
        if name == "call_tir":
            return _run(self._builder.get()[call.args[0]], call, arrays)
        arrays = [x.astype("float32") if x.dtype.name in HALVES else x for x in arrays]
        if name in _REDUCTIONS and arrays[0].size:
            # As in our kernels, a long sum loses no digits.
            wide = "float64" if name == "sum" and "float" in dtype else arrays[0].dtype
            result = getattr(np, _REDUCTIONS[name]).reduce(arrays[0], _axes(call), wide)
        elif name in _STEPS:
            result = _STEPS[name](*arrays)
        else:
            raise Unknown
        return np.asarray(result).astype(dtype_called(dtype), copy=False)

    def _fields(self, arg: Expr) -> list[Expr]:
        arg = self._bound.get(arg, arg) if isinstance(arg.ty, relax.TupleType) else arg
        return list(arg.fields) if isinstance(arg, relax.Tuple) else [arg]

    def _of_formulas(self, name: str, call: Expr, arrays: list[np.ndarray]) -> np.ndarray:
        if name not in _REDUCTIONS:
            return self._arithmetic.apply(name, arrays, dtype_of(call))
        if not arrays[0].size:
            raise Unknown
        axes = _axes(call) or tuple(range(arrays[0].ndim))
        terms = np.moveaxis(arrays[0], axes, range(len(axes))).reshape(-1, math.prod(dims_of(call)))
        return functools.reduce(
            lambda *pair: self._arithmetic.apply(_REDUCTIONS[name], pair, dtype_of(call)), terms
        )


def _axes(call: Expr) -> tuple[int, ...] | None:
    return None if call.attrs.axis is None else tuple(map(int, call.attrs.axis))


def _take(call: Expr, data: np.ndarray, indices: np.ndarray) -> np.ndarray:
    axis = int(call.attrs.axis)
    if indices.dtype == object or ((indices < 0) | (indices >= data.shape[axis])).any():
        raise Unknown  # the kernel refuses an index that is out of range
    return np.take(data, indices.reshape(-1), axis)


def _slice(call: Expr, data: np.ndarray) -> np.ndarray:
    cuts = [slice(None)] * data.ndim
    for axis, *bounds in zip(*(map(int, x.fields) for x in call.args[1:])):
        cuts[axis] = slice(*bounds)
    return data[tuple(cuts)]


def _unmoved(call: Expr, data: np.ndarray) -> np.ndarray:
    return data


_MOVES: dict[str, Callable[..., np.ndarray]] = {
    "expand_dims": _unmoved,
    "reshape": _unmoved,
    "squeeze": _unmoved,
    "broadcast_to": lambda call, x: np.broadcast_to(x, dims_of(call)),
    "concat": lambda call, *parts: np.concatenate(parts, int(call.attrs.axis)),
    "permute_dims": lambda call, x: x.transpose([*map(int, call.attrs.axes)]),
    "strided_slice": _slice,
    "take": _take,
    "zeros": lambda call: np.zeros(dims_of(call), dtype_called(dtype_of(call))),
}


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _power(base: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    if exponent.dtype.kind == "i" and (exponent < 0).any():
        raise Unknown
    return np.power(base, exponent)


_AS_IN_NUMPY = (
    *("abs", "add", "multiply", "negative", "sign", "subtract", "maximum", "minimum", "where"),
    *("equal", "greater", "greater_equal", "less", "less_equal", "isinf", "isnan"),
    *("ceil", "floor", "round", "sqrt", "exp", "log", "cos", "sin", "tan", "cosh", "sinh", "tanh"),
    *(f"{kind}_{x}" for kind in ("bitwise", "logical") for x in ("and", "not", "or", "xor")),
)
_STEPS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY},
    "astype": lambda x: x,
    "divide": _divide,
    "floor_mod": np.mod,
    "mod": np.fmod,
    "power": _power,
    "relu": lambda x: np.maximum(x, 0),
}
_REDUCTIONS = {"max": "maximum", "min": "minimum", "prod": "multiply", "sum": "add"}


def _run(func: tirx.PrimFunc, call: Expr, arrays: Sequence[np.ndarray]) -> np.ndarray:
    """A converter's own formula is compiled."""
    if len(arrays) < len(call.args[1].fields):
        raise Unknown
    result = tvm.runtime.empty(dims_of(call), dtype_of(call))
    _compiled(tvm_ffi.StructuralKey(func))(*(constant(x).value for x in arrays), result)
    return result.numpy()


@functools.lru_cache(maxsize=64)
def _compiled(func: tvm_ffi.StructuralKey) -> tvm_ffi.Function:
    named = func.key.with_attr("global_symbol", "main")
    return tvm.tirx.build(named, tvm.target.Target({"kind": "llvm", "opt-level": 0}))["main"]
