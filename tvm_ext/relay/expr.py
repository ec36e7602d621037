"""Relay's expressions: a small graph that knows no shapes until it is converted to Relax."""

import contextlib
import typing
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import tvm
from tvm import relax, tirx

from tvm_ext.errors import Error, cause
from tvm_ext.frontend.onnx import broadcasting
from tvm_ext.frontend.onnx.node import Node, common_dtype
from tvm_ext.ir import tensors
from tvm_ext.ir.signature import FLOATS, INTEGERS, dtype_called
from tvm_ext.relay import missing, nd
from tvm_ext.relay.ty import Any, TensorType, TupleType, type_of
from tvm_ext.support import tvm_private

Weights = Mapping[str, np.ndarray]

_OPSET = 22  # whose converters check and emit the builder calls


class Expr:
    args: Sequence["Expr"] = ()
    inferred: TensorType | TupleType | None = None

    @property
    def checked_type(self) -> typing.Any:
        if self.inferred is None:
            raise Error("the type is not known yet: apply relay.transform.InferType first")
        return self.inferred

    def __add__(self, other: "Expr") -> "Expr":
        return add(self, other)

    def _other_arithmetic(self, *others: object) -> "Expr":
        raise Error(f"of arithmetic, tvm_ext.relay offers only `+`: {missing.EXPORT}")

    __mul__ = __sub__ = __truediv__ = __neg__ = _other_arithmetic

    def astext(self, show_meta_data: bool = True, annotate: object = None) -> str:
        """In Relax's syntax."""
        return str(to_relax(free_vars(self), self, {}).script())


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


def add(lhs: Expr, rhs: Expr) -> Expr:
    def convert(node: Node) -> tensors.Expr:
        common_dtype(node.inputs, FLOATS + INTEGERS)
        return relax.op.add(*broadcasting.aligned(node, node.tensors()))

    return Call("add", [lhs, rhs], convert)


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


def to_relax(params: Sequence[Var], body: Expr, weights: Weights) -> tvm.IRModule:
    """A `main` with `weights` as constants. The expressions then know their types."""
    return _Conversion(weights).module(params, body)


class _Conversion:
    def __init__(self, weights: Weights) -> None:
        self._weights, self._bb = weights, relax.BlockBuilder()
        self._values: dict[Expr, tensors.Expr] = {}
        self._counts: Counter[str] = Counter()

    def module(self, params: Sequence[Var], body: Expr) -> tvm.IRModule:
        for var in free_vars(body):
            if var not in params:
                raise Error(f"the variable {var.name_hint!r} is not a parameter of the function")
        for var in params:
            if var.name_hint in self._weights:
                self._values[var] = tensors.constant(self._weights[var.name_hint])
            elif var.type_annotation:
                self._declare(var, var.type_annotation.shape, var.type_annotation.dtype)
        bb = self._bb
        try:
            with bb.function("main"):
                with bb.dataflow():
                    for part in in_order(body):
                        if not isinstance(part, Var):
                            self._values[part] = self._convert(part)
                    result = bb.emit_output(self._value(body))
                inputs = (x for x in params if x.name_hint not in self._weights)
                bb.emit_func_output(result, [self._value(var) for var in inputs])
        except BaseException:
            with contextlib.suppress(Exception):
                tvm_private.end_block(bb)  # or TVM prints a warning
            raise
        for part, value in self._values.items():
            part.inferred = type_of(value.ty)
        return bb.get()

    def _declare(self, var: Var, shape: Iterable[int | Any], dtype: str) -> None:
        dims = [
            size if isinstance(size, int) else tirx.Var(f"{var.name_hint}[{axis}]", "int64")
            for axis, size in enumerate(shape)
        ]
        self._values[var] = relax.Var(var.name_hint, relax.TensorType(dims, dtype))

    def _value(self, part: Expr) -> tensors.Expr:
        if isinstance(part, Var) and part not in self._values:
            raise Error(f"the variable {part.name_hint!r} has no shape, and none can be inferred")
        return self._values[part]

    def _convert(self, part: Expr) -> tensors.Expr:
        if isinstance(part, Constant):
            return tensors.constant(part.data.numpy())
        if not isinstance(part, Call):
            return self._bb.normalize(relax.Tuple([self._value(x) for x in part.args]))
        operator = part.name.removeprefix("nn.")
        name = f"{operator}_{self._counts[operator]}"
        self._counts[operator] += 1
        try:
            weight = part.args[-1]
            if isinstance(weight, Var) and weight not in self._values and part.weight_shape:
                known = self._node(name, part.args[:1])
                self._declare(weight, part.weight_shape(known), tensors.dtype_of(known.inputs[0]))
            return tensors.emit_named(self._bb, part.convert(self._node(name, part.args)), name)
        except (Error, ValueError, TypeError, tvm.error.InternalError) as error:
            raise Error(f"node {name!r}: {cause(error)}") from None

    def _node(self, name: str, args: Iterable[Expr]) -> Node:
        return Node(name, self._bb, [self._value(x) for x in args], {}, 1, _OPSET)
