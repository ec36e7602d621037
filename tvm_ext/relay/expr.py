"""Relay's expressions: a small graph that knows no shapes until it is converted to Relax."""

import typing
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral

import numpy as np

from tvm_ext.errors import Error
from tvm_ext.frontend.onnx.node import Node
from tvm_ext.ir import tensors
from tvm_ext.ir.signature import dtype_called
from tvm_ext.relay import missing, nd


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


class Expr:
    args: Sequence["Expr"] = ()
    inferred: TensorType | TupleType | None = None

    @property
    def checked_type(self) -> typing.Any:
        if self.inferred is None:
            raise Error("the type is not known yet: apply relay.transform.InferType first")
        return self.inferred

    def __add__(self, other: "Expr") -> "Expr":
        from tvm_ext.relay.op import add  # it is built on this module

        return add(self, other)

    def _other_arithmetic(self, *others: object) -> "Expr":
        raise Error(f"of arithmetic, tvm_ext.relay offers only `+`: {missing.EXPORT}")

    __mul__ = __sub__ = __truediv__ = __neg__ = _other_arithmetic

    def astext(self, show_meta_data: bool = True, annotate: object = None) -> str:
        from tvm_ext.relay.function import main_of  # it is built on this module

        return main_of(self).astext()


class Var(Expr):
    def __init__(self, name_hint: str, type_annotation: TensorType | None = None) -> None:
        if not isinstance(name_hint, str) or not isinstance(type_annotation, TensorType | None):
            raise Error("a variable takes a name and a relay.TensorType: did you mean shape=...?")
        self.name_hint, self.type_annotation = name_hint, type_annotation
        self.inferred = type_annotation


class Constant(Expr):
    def __init__(self, data: nd.NDArray) -> None:
        self.data, self.inferred = data, TensorType(data.shape, data.dtype)


class Tuple(Expr):
    def __init__(self, fields: Iterable[Expr]) -> None:
        self.args = self.fields = _expressions("Tuple", fields)


class Call(Expr):
    """`convert` emits the operator. `weight_shape` gives a last argument's from the first's."""

    def __init__(
        self,
        name: str,
        args: Iterable[Expr],
        convert: Callable[[Node], tensors.Expr],
        weight_shape: Callable[[Node], Sequence[tensors.Dim]] | None = None,
    ) -> None:
        self.name, self.args = name, _expressions(name, args)
        self.convert, self.weight_shape = convert, weight_shape


def _expressions(user: str, given: Iterable[Expr]) -> list[Expr]:
    parts = list(given)
    for part in parts:
        if not isinstance(part, Expr) or isinstance(part, Tuple):
            raise Error(f"{user} takes tensors from relay.var or relay.const, not a {type(part)}")
    return parts


def var(
    name_hint: str,
    type_annotation: TensorType | str | None = None,
    shape: Iterable[int | Any] | None = None,
    dtype: str = "float32",
    span: object = None,
) -> Var:
    """With no shape it is a weight, whose type follows from the layer that uses it."""
    if shape is not None and type_annotation is not None:
        raise Error(f"the variable {name_hint!r} has both a type_annotation and a shape")
    if isinstance(type_annotation, str):
        return Var(name_hint, TensorType((), type_annotation))
    return Var(name_hint, type_annotation if shape is None else TensorType(shape, dtype))


def const(value: object, dtype: str | None = None, span: object = None) -> Constant:
    """Without a dtype, 64-bit numbers become 32-bit ones, as in Relay."""
    values = nd.to_numpy(value, "a constant")
    if dtype is not None:
        values = values.astype(dtype_called(nd.dtype_name(dtype)))
    elif values.dtype in (np.int64, np.float64) and not isinstance(value, nd.NDArray):
        values = nd.converted(values, values.dtype.name.replace("64", "32"), "a constant")
    return Constant(nd.array(values))


def in_order(root: Expr) -> Iterator[Expr]:
    """Each expression once, after its arguments. A deep network would overflow a recursion."""
    seen, waiting = {root}, [(root, iter(root.args))]
    while waiting:
        following = next((x for x in waiting[-1][1] if x not in seen), None)
        if following is None:
            yield waiting.pop()[0]
        else:
            seen.add(following)
            waiting.append((following, iter(following.args)))


def free_vars(expr: Expr) -> list[Var]:
    return [x for x in in_order(expr) if isinstance(x, Var)]
