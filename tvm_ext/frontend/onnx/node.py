"""What a converter is given: one node's inputs and its attributes, checked as they are read."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import onnx
from tvm import relax

from tvm_ext.errors import Error, NeedsStaticSizes, choices
from tvm_ext.frontend.onnx.sizes import Sizes, known
from tvm_ext.ir import computed, guesses
from tvm_ext.ir.compute import compute
from tvm_ext.ir.signature import DTYPES, dtype_called
from tvm_ext.ir.tensors import (
    Dim,
    Expr,
    conformed,
    constant,
    describe,
    dims_of,
    dtype_of,
    is_constant,
    is_static,
    require,
    value_of,
)


class Incomplete(Exception):
    """A graph's outputs are unknown because of a refusal that has been noted."""


class Surroundings(Protocol):
    """What a converter may ask of the graph that its node is in."""

    shared: dict[Any, Any]  # for results that nodes with the same inputs can share

    def sizes(self, name: str) -> Sizes:
        """The values of a small integer tensor, read at run time if they are not known."""

    def whole_number(self, name: str) -> Dim | None:
        """The one value of a tensor, if it is an integer or was cast from one."""

    def is_from_data(self, name: str) -> bool:
        """Whether a tensor depends on inputs' values, and not only on their sizes."""

    def filling(self, name: str) -> int | None:
        """The integer that a ConstantOfShape has filled a tensor with, if one has."""

    def guess(self, tag: str, likely: bool, is_from_data: bool) -> bool:
        """What this program takes a fact to be. See `ir.guesses`."""

    def buffer(self, output: str) -> tuple[Expr, int] | None:
        """The buffer and the axis, if a model's output is a cache that grows in place."""

    def has_4_bits(self, name: str) -> bool:
        """Whether an initializer was stored so. It is read as bytes."""

    def seed(self) -> Expr:
        """The run's seed, an int64 vector of one element."""

    def captured(self, graphs: Sequence[onnx.GraphProto]) -> dict[str, Any]:
        """The values around these graphs that they read."""

    def evaluate(
        self, graph: onnx.GraphProto, given: dict[str, Any], seed: Expr = None, opset: int = 0
    ) -> list[Any]:
        """Converts a nested graph into the function that is being built. Gives its outputs."""

    def tentatively(self) -> AbstractContextManager[list[str]]:
        """Within, invalid nodes are listed in the value, and do not make the model invalid."""


@dataclass(frozen=True)
class Node:
    """Other frontends borrow converters, and give them no `proto` and no `graph`."""

    name: str
    builder: relax.BlockBuilder
    inputs: Sequence[Any]
    attributes: dict[str, Any]
    output_count: int
    opset: int
    proto: onnx.NodeProto = field(default_factory=onnx.NodeProto)
    graph: Surroundings | None = None

    @property
    def op_type(self) -> str:
        return self.proto.op_type

    @property
    def around(self) -> Surroundings:
        assert self.graph, "only a node of an ONNX graph has surroundings"
        return self.graph

    def wants(self, output: int) -> bool:
        """Whether the node names that output."""
        return output < len(self.proto.output) and bool(self.proto.output[output])

    # Inputs

    def given(self, position: int) -> Any:
        """An input as it is: a tensor, `Sizes`, a sequence, or None."""
        return self.inputs[position] if position < len(self.inputs) else None

    def optional(self, position: int) -> Expr | None:
        found = self.given(position)
        if isinstance(found, Sizes):
            return found.tensor(self.builder)
        if found is not None and not isinstance(getattr(found, "ty", None), relax.TensorType):
            raise Error(f"its input {position} is not a tensor")
        return found

    def required(self, position: int, role: str) -> Expr:
        found = self.optional(position)
        if found is None:
            raise Error(f"the input that holds the {role} is missing")
        return found

    def tensors(self) -> list[Expr]:
        """All the inputs of an operator that takes any number of them."""
        return [self.required(n, "operand") for n in range(max(1, len(self.inputs)))]

    def value(self, position: int) -> np.ndarray | None:
        """An input's contents, if it is a constant."""
        return value_of(self.given(position))

    def sizes(self, position: int, attribute: str = "") -> list[Dim]:
        """An input, or an older opset's attribute, as sizes. The list is empty if it is absent."""
        if self.given(position) is None:
            given = self.attributes.get(attribute, [])
            return [given] if isinstance(given, int) else list(given)
        found = known(self.given(position)) or self.around.sizes(self.proto.input[position])
        return list(found.values.flat)

    def size(self, position: int, role: str, attribute: str = "") -> Dim:
        """An input of one integer."""
        values = self.sizes(position, attribute)
        if len(values) != 1:
            raise Error(f"the {role} must be one integer, not {len(values)}")
        return values[0]

    def scalar(self, position: int, role: str) -> Expr:
        """An input of one element, without axes."""
        tensor = self.required(position, role)
        dims = dims_of(tensor)
        if is_static(*dims) and math.prod(dims) != 1:
            raise Error(f"the {role} must be one value, not of shape {describe(dims)}")
        if (value := value_of(tensor)) is not None:
            return constant(value.reshape(()))
        single = self.conform(tensor, [1] * len(dims), role)
        return self.emit(relax.op.reshape(single, [])) if dims else tensor

    # Attributes

    def axes(self, given: Sequence[Dim], rank: int) -> list[int]:
        axes = static(given, "axes")
        if not all(-rank <= axis < rank for axis in axes):
            raise Error(f"the axes {axes} do not fit a tensor of rank {rank}")
        if len({axis % rank for axis in axes}) < len(axes):
            raise Error(f"the axes {axes} name an axis twice")
        return [axis % rank for axis in axes]

    def axis(self, default: int, rank: int) -> int:
        """The attribute `axis`, counted from the front."""
        return self.axes([self.integer("axis", default)], rank)[0]

    def integer(self, name: str, default: Any) -> Any:
        value = self.attributes.get(name, default)
        if name in self.attributes and not isinstance(value, int):
            raise Error(f"{name} must be an integer, not {value!r}")
        return value

    def real(self, name: str, default: float) -> float:
        value = self.attributes.get(name, default)
        if not isinstance(value, int | float):
            raise Error(f"{name} must be a number, not {value!r}")
        return float(value)

    def integers(self, name: str, count: int, default: int, least: int | None = None) -> list[int]:
        values = self.attributes.get(name) or [default] * count
        if not isinstance(values, list | tuple) or not all(isinstance(x, int) for x in values):
            raise Error(f"{name} must be a list of integers, not {values!r}")
        if len(values) != count:
            raise Error(f"{name} has {len(values)} values where {count} are needed")
        if least is not None and min(values, default=least) < least:
            raise Error(f"{name} must be at least {least}, not {list(values)}")
        if max(map(abs, values), default=0) >= 2**31:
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

    def dtype(self, name: str, default: str | None) -> str:
        """An attribute that holds ONNX's code of a type."""
        code = self.integer(name, None)
        if code is None and default is None:
            raise Error(f"the attribute {name} must be given")
        return dtype_with_code(code) if code is not None else str(default)

    # Emitting

    def emit(self, value: Expr) -> Expr:
        """`value` with its type known."""
        value = self.builder.normalize(value)
        return (
            value
            if isinstance(value, relax.Var) or is_constant(value)
            else self.builder.emit(value)
        )

    def cast(self, tensor: Expr, dtype: str) -> Expr:
        """A cast to the same type would keep its neighbours from fusing, so it is left out."""
        tensor = self.emit(tensor)
        if dtype_of(tensor) == dtype:
            return tensor
        if (value := value_of(tensor)) is not None:
            with np.errstate(all="ignore"):
                return constant(value.astype(dtype_called(dtype)))
        return self.emit(relax.op.astype(tensor, dtype))

    def compute(self, dims: Sequence[Dim], element: Any, *arguments: Any) -> Expr:
        """See `ir.compute`."""
        return compute(self.builder, self.op_type.lower() or "compute", dims, element, *arguments)

    def as_size(self, value: Dim) -> Dim:
        """`value` as the size of an axis. It is an error, now or at run time, if it is negative."""
        size = computed.as_size(self.builder, value, self.name)
        if isinstance(size, int) and size < 0:
            raise Error(f"a size that it computes is negative: {size}")
        return size

    def require(self, excess: Dim, cause: str) -> None:
        """It is an error, now or at run time, if `excess` is above zero. See `tensors.require`."""
        require(self.builder, computed.larger(excess, 0), self.name, cause)

    def guess(self, fact: Dim, likely: bool, subject: str) -> bool:
        """Whether `fact`, which is 0 or 1, is taken to be 1. The run checks that.

        Guesses about one `subject` are made alike.
        """
        if isinstance(fact, int):
            return bool(fact)
        tag = guesses.tag(subject)
        taken = self.around.guess(tag, likely, computed.is_from_data(fact))
        self.require(1 - fact if taken else fact, guesses.complaint(tag))
        return taken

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


def supported(dtype: str) -> str:
    if dtype not in DTYPES:
        raise Error(f"the type {'string' if dtype == 'object' else dtype} is not supported")
    return dtype


def dtype_with_code(code: int) -> str:
    if code not in onnx.helper.get_all_tensor_dtypes():
        raise Error(f"no type has the code {code}")
    return supported(onnx.helper.tensor_dtype_to_np_dtype(code).name)


def static(dims: Sequence[Dim], role: str) -> list[int]:
    """Fixing the inputs' sizes cannot help if the data decides."""
    if any(map(computed.is_from_data, dims)):
        raise Error(f"the {role} must be known when compiling, and here the data decides")
    if not is_static(*dims):
        raise NeedsStaticSizes(f"the {role} must be static, not {describe(dims)}")
    return list(dims)
