"""What a converter is given: one node's inputs and its attributes, checked as they are read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm import relax

from tvm_ext.errors import Error, NeedsStaticSizes, choices
from tvm_ext.frontend.onnx.sizes import Sizes, known
from tvm_ext.ir.tensors import Dim, Expr, conformed, describe, dims_of, dtype_of


@dataclass(frozen=True)
class Node:
    name: str
    builder: relax.BlockBuilder
    inputs: Sequence[Expr | Sizes | None]
    attributes: dict[str, Any]
    output_count: int
    opset: int

    def optional(self, position: int) -> Expr | None:
        found = self.inputs[position] if position < len(self.inputs) else None
        return found.tensor(self.builder) if isinstance(found, Sizes) else found

    def sizes(self, position: int, attribute: str = "") -> list[Dim] | None:
        """An input, or an older opset's attribute, as sizes: none if absent, None if unknown."""
        if position >= len(self.inputs) or self.inputs[position] is None:
            return list(self.attributes.get(attribute, []))
        found = known(self.inputs[position])
        return None if found is None else list(found.values.flat)

    def axes(self, given: Sequence[Dim], rank: int) -> list[int]:
        axes = static(given, "axes")
        if not all(-rank <= axis < rank for axis in axes):
            raise Error(f"the axes {axes} do not fit a tensor of rank {rank}")
        return [axis % rank for axis in axes]

    def required(self, position: int, role: str) -> Expr:
        found = self.optional(position)
        if found is None:
            raise Error(f"the input that holds the {role} is missing")
        return found

    def integer(self, name: str, default: Any) -> Any:
        value = self.attributes.get(name, default)
        if name in self.attributes and not isinstance(value, int):
            raise Error(f"{name} must be an integer, not {value!r}")
        return value

    def integers(self, name: str, count: int, default: int, least: int | None = None) -> list[int]:
        values = self.attributes.get(name) or [default] * count
        if not isinstance(values, list | tuple) or not all(isinstance(x, int) for x in values):
            raise Error(f"{name} must be a list of integers, not {values!r}")
        if len(values) != count:
            raise Error(f"{name} has {len(values)} values where {count} are needed")
        if least is not None and min(values) < least:
            raise Error(f"{name} must be at least {least}, not {list(values)}")
        if max(map(abs, values)) >= 2**31:
            raise Error(f"{name} must be under 2**31, not {list(values)}")
        return list(values)

    def text(self, name: str, default: str | None, allowed: Sequence[str] = ()) -> str:
        value = self.attributes.get(name, default)
        text = value.decode(errors="replace") if isinstance(value, bytes) else value
        if not isinstance(text, str):
            raise Error(f"the attribute {name} must be given, as a string")
        if allowed and text not in allowed:
            raise Error(f"{name} cannot be {text!r}: {choices(text, allowed)}")
        return text

    def conform(self, tensor: Expr, dims: Sequence[Dim], role: str) -> Expr:
        """`tensor` with the shape `dims`. What cannot be settled now is checked at run time."""
        actual = dims_of(tensor)
        static = [(a, b) for a, b in zip(actual, dims) if isinstance(a, int) and isinstance(b, int)]
        if len(actual) != len(dims) or any(a != b for a, b in static):
            raise Error(f"the shape of the {role} is {describe(actual)}, not {describe(dims)}")
        return conformed(self.builder, tensor, dims, self.name)


def common_dtype(tensors: Sequence[Expr | None], allowed: Sequence[str]) -> str:
    dtypes = sorted({dtype_of(tensor) for tensor in tensors if tensor is not None})
    if len(dtypes) != 1:
        raise Error(f"its inputs must have one type, not {' and '.join(dtypes) or 'none'}")
    if dtypes[0] not in allowed:
        raise Error(f"{dtypes[0]} is not among its types: {', '.join(allowed)}")
    return dtypes[0]


def static(dims: Sequence[Dim], role: str) -> list[int]:
    if not all(isinstance(dim, int) for dim in dims):
        raise NeedsStaticSizes(f"the {role} must be static, not {describe(dims)}")
    return list(dims)
