"""Writes ONNX nodes, with PyTorch's types and symbolic sizes."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import sympy
import torch
from onnx import helper

from tvm_ext.frontend.graphs.writing import GraphWriter
from tvm_ext.ir.signature import DTYPES, dtype_called

OPSET = 23
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

# By the name of sympy's class.
_INTEGER_FORMULAS = {"Add": "Add", "Mul": "Mul", "Max": "Max", "Min": "Min"}
_REMAINDERS = ("Mod", "PythonMod")
_FLOAT_FORMULAS = {
    **_INTEGER_FORMULAS,
    **dict.fromkeys(("FloatTrueDiv", "IntTrueDiv"), "Div"),
    **dict.fromkeys(("FloatPow", "Pow"), "Pow"),
    "OpaqueUnaryFn_sqrt": "Sqrt",
    "ToFloat": "Identity",
}
_ROUNDINGS = {"TruncToInt": "Identity", "FloorToInt": "Floor", "CeilToInt": "Ceil"}


class Unsupported(Exception):
    """A node, or the graph, is left to PyTorch. The message follows the word "since"."""


class TracedOtherwise(Unsupported):
    """Eager may refuse what the traced nodes accept, so the whole graph is left to it."""


class Value(NamedTuple):
    """A tensor of the ONNX graph, and the tracer's fake tensor for it."""

    name: str
    fake: Any

    @property
    def shape(self) -> list[Any]:
        return [plain(size) for size in self.fake.shape]

    @property
    def rank(self) -> int:
        return int(self.fake.ndim)

    @property
    def dtype(self) -> Any:
        return self.fake.dtype


def plain(number: Any) -> Any:
    """A Python number in place of a symbolic one that has only one value."""
    if not isinstance(number, SYMBOLIC) or not number.node.expr.is_number:
        return number
    return number.node.pytype(number.node.expr)


def static(number: Any) -> Any:
    """PyTorch guards the value, and traces again if it changes."""
    if isinstance(number, list | tuple):
        return [static(x) for x in number]
    return number.node.pytype(number) if isinstance(number, SYMBOLIC) else number


def is_same(first: Any, second: Any) -> bool:
    """Whether two sizes are equal in every call. It adds no guard."""
    return str(first) == str(second)


def numpy_type(dtype: Any) -> np.dtype:
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise Unsupported(f"it has a tensor of the type {name}")
    return dtype_called(name)


def onnx_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(numpy_type(dtype))


def fitting(value: Any, dtype: Any) -> Any:
    """Where a number is to be stored and not computed with, PyTorch refuses one that overflows."""
    if isinstance(value, int | float) and dtype != torch.bool:
        limits = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype)
        is_special = dtype.is_floating_point and not math.isfinite(value)
        if not (is_special or limits.min <= value <= limits.max):
            raise TracedOtherwise(f"the number {value} does not fit {dtype}")
    return value


def _refuse_rounded(attributes: dict[str, Any]) -> None:
    """ONNX keeps an attribute as a float32."""
    for value in attributes.values():
        if isinstance(value, float) and float(np.float32(value)) != value:
            raise Unsupported(f"it is in float64, and its coefficient {value} would be rounded")


class Writer(GraphWriter):
    """`scope` is the ATen node that is being written, and `result` its fake tensor."""

    def __init__(self, widens: bool = False) -> None:
        """If it `widens`, a tensor that PyTorch has in bfloat16 is in float32 within the model."""
        self.widens = widens
        super().__init__(OPSET, "input")
        self.result: Any = None
        self.inputs: list[onnx.ValueInfoProto] = []
        self._formulas: dict[Any, str] = {}

    def input(self, name: str, dtype: Any, shape: Sequence[Any]) -> None:
        sizes = [plain(size) for size in shape]
        dims = [size if isinstance(size, int) else str(size) for size in sizes]
        self.inputs.append(helper.make_tensor_value_info(name, onnx_type(dtype), dims))
        for axis, size in enumerate(sizes):
            if not isinstance(size, int) and not self.knows(size):
                self.define(size, self.op("Gather", self.op("Shape", name), self.number(axis)))

    def knows(self, size: Any) -> bool:
        return size.node.expr in self._formulas

    def define(self, size: Any, name: str) -> None:
        self._formulas[size.node.expr] = name

    def op(self, kind: str, *inputs: Value | str | None, **attributes: Any) -> str:
        return self.ops(1, kind, *inputs, **attributes)[0]

    def ops(self, count: int, kind: str, *inputs: Value | str | None, **named: Any) -> list[str]:
        """A node with that many outputs."""
        names = [x.name if isinstance(x, Value) else x or "" for x in inputs]
        attributes = {key: static(value) for key, value in named.items()}
        first = self.result[0] if isinstance(self.result, list | tuple) else self.result
        if getattr(first, "dtype", None) == torch.float64:
            _refuse_rounded(attributes)
        return list(self.add_node(kind, names, count, **attributes).output)

    def cast(self, name: str, dtype: Any) -> str:
        return self.op("Cast", name, to=onnx_type(self.held(dtype)))

    def held(self, dtype: Any) -> Any:
        return torch.float32 if self.widens and dtype == torch.bfloat16 else dtype

    def rounded(self, name: str, dtype: Any) -> str:
        """In that very type."""
        return self.op("Cast", name, to=onnx_type(dtype))

    def number(self, value: Any, dtype: Any = torch.int64) -> str:
        """A tensor of that type, from a tensor or a number."""
        if isinstance(value, Value):
            return value.name if value.dtype == dtype else self.cast(value.name, dtype)
        if isinstance(value, complex | torch.SymBool):
            raise Unsupported(f"it computes with {value}")
        if not isinstance(value := plain(value), SYMBOLIC):
            return self.add_constant(
                np.array(value).astype(numpy_type(dtype)).astype(numpy_type(self.held(dtype)))
            )
        is_integer = isinstance(value, torch.SymInt)
        name = self._integer(value.node.expr) if is_integer else self._float(value.node.expr)
        return name if is_integer and dtype == torch.int64 else self.cast(name, dtype)

    def vector(self, sizes: Sequence[Any]) -> str:
        sizes = [plain(size) for size in sizes]
        if all(isinstance(size, int) for size in sizes):
            return self.add_constant(np.array(sizes, np.int64))
        parts = [self.op("Unsqueeze", self.number(size), self.vector([0])) for size in sizes]
        return self.op("Concat", *parts, axis=0)

    def reshape(self, x: Value | str, shape: Sequence[Any]) -> str:
        return self.op("Reshape", x, self.vector(shape), allowzero=1)

    def expand(self, x: Value | str, shape: Sequence[Any]) -> str:
        return self.op("Expand", x, self.vector(shape))

    def transpose(self, x: Value | str, order: Sequence[int]) -> str:
        if list(order) == sorted(order):
            return x.name if isinstance(x, Value) else x
        return self.op("Transpose", x, perm=order)

    def assertion(self, condition: str, message: str) -> str:
        """A true scalar. ONNX cannot assert, but a bad index fails with its node's name."""
        holds, title = self.reshape(condition, [1]), self.scope
        index, self.scope = self.cast(self.op("Not", holds), torch.int64), f"{title}: {message}"
        checked, self.scope = self.op("Gather", holds, index), title
        return self.reshape(checked, [])

    def _integer(self, formula: Any) -> str:
        if formula not in self._formulas:
            self._formulas[formula] = self._new_integer(formula)
        return self._formulas[formula]

    def _new_integer(self, formula: Any) -> str:
        kind, terms = type(formula).__name__, formula.args
        if formula.is_Integer:
            return self.number(int(formula))
        if kind in _ROUNDINGS:
            return self.cast(self.op(_ROUNDINGS[kind], self._float(terms[0])), torch.int64)
        if kind == "Pow" and terms[1].is_Integer and terms[1] > 0:
            return self._chain("Mul", [self._integer(terms[0])] * int(terms[1]))
        if kind in _INTEGER_FORMULAS:
            return self._chain(kind, [*map(self._integer, terms)])
        if kind in _REMAINDERS:
            return self.op("Mod", *map(self._integer, terms))
        if kind in ("FloorDiv", "CleanDiv"):
            dividend, divisor = map(self._integer, terms)
            if not (terms[0].is_nonnegative and terms[1].is_nonnegative):  # Div rounds to zero
                dividend = self.op("Sub", dividend, self.op("Mod", dividend, divisor))
            return self.op("Div", dividend, divisor)
        raise Unsupported(f"the size {formula} cannot be computed from its inputs' shapes")

    def _float(self, formula: Any) -> str:
        kind = type(formula).__name__
        if isinstance(formula, sympy.Number):
            return self.number(float(formula), torch.float64)
        if formula.is_integer and kind != "ToFloat":
            return self.cast(self._integer(formula), torch.float64)
        if kind not in _FLOAT_FORMULAS:
            raise Unsupported(f"the number {formula} cannot be computed from its inputs' shapes")
        return self._chain(_FLOAT_FORMULAS[kind], [*map(self._float, formula.args)])

    def _chain(self, kind: str, names: Sequence[str]) -> str:
        if len(names) == 1 and kind in ("Sqrt", "Identity"):
            return self.op(kind, *names)
        return functools.reduce(functools.partial(self.op, kind), names)
