"""Relay's types."""

import typing
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral

from tvm import relax, tirx

from tvm_ext.errors import Error
from tvm_ext.relay import nd


@dataclass(frozen=True, repr=False)
class Any:
    """A size that is chosen at run time."""

    def __repr__(self) -> str:
        return "?"


@dataclass(init=False)
class TensorType:
    shape: tuple[int | Any, ...]
    dtype: str

    def __init__(self, shape: Iterable[int | Any], dtype: str = "float32") -> None:
        sizes = list(shape) if isinstance(shape, Iterable) else [None]
        if not all(isinstance(n, Any) or (isinstance(n, Integral) and n >= 0) for n in sizes):
            raise Error(f"a shape lists whole numbers or relay.Any(), not {shape!r}")
        self.shape = tuple(int(n) if isinstance(n, Integral) else Any() for n in sizes)
        self.dtype = nd.dtype_name(dtype)

    @property
    def concrete_shape(self) -> tuple[int, ...]:
        if Any() in self.shape:
            raise Error(f"the shape {self.shape} is not known until run time")
        return typing.cast(tuple[int, ...], self.shape)


@dataclass
class TupleType:
    fields: list[TensorType]


def type_of(ty: typing.Any) -> typing.Any:
    """The Relay type that stands for one of Relax's."""
    if isinstance(ty, relax.TupleType):
        return TupleType([type_of(field) for field in ty.fields])
    sizes = ty.shape.values if isinstance(ty.shape, relax.ShapeExpr) else [None] * ty.ndim
    shape = [int(size) if isinstance(size, tirx.IntImm) else Any() for size in sizes]
    return TensorType(shape, str(ty.dtype))
