"""Shape arithmetic on symbolic sizes, done while importing."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from tvm import relax, tirx

from tvm_ext.errors import Error
from tvm_ext.frontend.onnx import folding
from tvm_ext.ir.compute import compute
from tvm_ext.ir.computed import choose, simplified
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

_MAX_ELEMENTS = 64
_DTYPES = ("int64", "int32", "bool")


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
    array = _mapped(simplified, values if isinstance(values, np.ndarray) else objects(values))
    return constant(array.astype(dtype)) if is_static(*array.flat) else Sizes(array, dtype)


def known(value: Sizes | Expr | None, most: int = _MAX_ELEMENTS) -> Sizes | None:
    """`value`, if it is a `Sizes` or a small integer constant."""
    if value is None or isinstance(value, Sizes):
        return value
    array = value_of(value) if is_short_list(value, most) else None
    if array is None:
        return None
    return Sizes(array.astype(np.int64).astype(object), array.dtype.name)


def is_short_list(value: object, most: int = _MAX_ELEMENTS) -> bool:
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


def _divisor(value: Expr) -> Expr:
    """Dividing by zero would end the process."""
    if isinstance(value, tirx.IntImm) and int(value) == 0:
        raise Error("it divides a size by zero")
    return as_expr(choose(tirx.EQ(value, as_expr(0)), 1, value))


def _divide(a: Expr, b: Expr) -> Dim:
    """Rounds towards zero. Where no sign is in doubt, that is the division that layers use too."""
    b = _divisor(b)
    is_plain = is_number(choose(tirx.all(a >= 0, b > 0), 1, 0), 1)
    return a // b if is_plain else tirx.truncdiv(a, b)


_ARITHMETIC: dict[str, Callable[..., Dim]] = {
    "Abs": lambda a: tirx.max(a, -a),
    "Add": operator.add,
    "And": tirx.min,
    "Div": _divide,
    "Max": lambda *values: functools.reduce(tirx.max, values),
    "Min": lambda *values: functools.reduce(tirx.min, values),
    "Mod": lambda a, b: tirx.floormod(a, _divisor(b)),
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Not": lambda a: 1 - a,
    "Or": tirx.max,
    "Sub": operator.sub,
    "Where": lambda condition, a, b: choose(tirx.NE(condition, as_expr(0)), a, b),
}
_COMPARISONS = {
    "Equal": tirx.EQ,
    "Greater": tirx.GT,
    "GreaterOrEqual": tirx.GE,
    "Less": tirx.LT,
    "LessOrEqual": tirx.LE,
    "Xor": tirx.NE,
}
# Each only moves the elements of its first input, or of all for Concat.
_MOVES = {"Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split"}
_MOVES |= {"Squeeze", "Tile", "Transpose", "Unsqueeze"}


# Values that are read at run time are capped, which these steps tolerate and division does not.
_TRACEABLE = _MOVES | {"Add", "Cast", "Equal", "Max", "Min", "Mul", "Neg", "Sub", "Where"}


def is_traceable(node: onnx.NodeProto) -> bool:
    return node.op_type in _TRACEABLE


def is_move(node: onnx.NodeProto) -> bool:
    return node.op_type in _MOVES


def moved_inputs(node: onnx.NodeProto) -> int:
    return len(node.input) if node.op_type == "Concat" else 1


def evaluate(
    node: onnx.NodeProto, inputs: Sequence[Sizes | Expr | None], opset: int
) -> list[Sizes | Expr] | None:
    """The node's outputs, if it does arithmetic on sizes."""
    op, attributes = node.op_type, {attribute.name: attribute.i for attribute in node.attribute}
    if node.domain not in ("", "ai.onnx") or not any(isinstance(value, Sizes) for value in inputs):
        return None
    if op in _MOVES:
        return _move(node, inputs, opset)
    operands = [operand for value in inputs if (operand := known(value))]
    if len(operands) < len(inputs) or attributes.get("fmod"):
        return None
    arrays, dtype = [_mapped(as_expr, x.values) for x in operands], operands[-1].dtype
    if op in _ARITHMETIC:
        return [of(_mapped(_ARITHMETIC[op], *arrays), dtype)]
    if op in _COMPARISONS:
        return [of(_mapped(lambda a, b: choose(_COMPARISONS[op](a, b), 1, 0), *arrays), "bool")]
    if op == "Cast" and attributes.get("to") in (onnx.TensorProto.INT32, onnx.TensorProto.INT64):
        return [
            Sizes(operands[0].values, onnx.helper.tensor_dtype_to_np_dtype(attributes["to"]).name)
        ]
    if op == "ReduceProd" and arrays[0].ndim == 1 and not attributes.get("noop_with_empty_axes"):
        return [product(arrays[0], (1,) * attributes.get("keepdims", 1), operands[0].dtype)]
    return None


def product(values: Iterable[Dim], shape: tuple[int, ...], dtype: str = "int64") -> Sizes | Expr:
    return of(objects([functools.reduce(operator.mul, values, 1)]).reshape(shape), dtype)


def _move(
    node: onnx.NodeProto, inputs: Sequence[Sizes | Expr | None], opset: int
) -> list[Sizes | Expr] | None:
    """Has ONNX's evaluator move a number for each element."""
    count = moved_inputs(node)
    moved = [operand for value in inputs[:count] if (operand := known(value))]
    if len(moved) < count or any(isinstance(value, Sizes) for value in inputs[count:]):
        return None
    elements: list[Dim] = []
    numbered = []
    for operand in moved:
        first, shape = len(elements), operand.values.shape
        elements += operand.values.flat
        numbered.append(constant(np.arange(first, len(elements)).reshape(shape)))
    renamed = onnx.NodeProto()
    renamed.CopyFrom(node)
    renamed.input[:] = [name and f"input{n}" for n, name in enumerate(node.input)]
    results = folding.fold(renamed, [*numbered, *inputs[count:]], opset) or []
    numbers = [places.values for result in results if (places := known(result))]
    if len(numbers) < len(node.output):
        return None
    return [of(_mapped(elements.__getitem__, places), moved[0].dtype) for places in numbers]
