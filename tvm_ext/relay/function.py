"""Functions of builder calls, their conversion to Relax, and the module that holds one."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import tvm
from tvm import relax, tirx

from tvm_ext.errors import Error, cause
from tvm_ext.frontend.onnx.node import Node
from tvm_ext.ir import tensors
from tvm_ext.ir.signature import describe
from tvm_ext.relay import expr, nd

Weights = Mapping[str, np.ndarray]

_OPSET = 22  # whose converters check and emit the builder calls


class Function:
    def __init__(
        self,
        params: Iterable[expr.Var],
        body: expr.Expr,
        ret_type: Any = None,
        type_params: Any = None,
        attrs: Any = None,
        span: Any = None,
    ) -> None:
        self.params = list(params) if isinstance(params, Iterable) else [params]
        if not isinstance(body, expr.Expr) or not all(isinstance(x, expr.Var) for x in self.params):
            raise Error("a relay.Function takes a list of variables and an expression")
        self.body, self.ret_type = body, ret_type
        for name, count in Counter(x.name_hint for x in self.params).items():
            if count > 1:
                raise Error(f"{count} of the function's parameters are called {name!r}")

    def source(self, weights: Weights) -> Any:
        """What the compiler takes, with `weights` as constants."""
        return _Conversion(weights).module(self)

    def to_relax(self) -> tvm.IRModule:
        """The function in Relax. Its expressions then know their types."""
        mod = self.source({})
        self.ret_type = type_of(mod["main"].ret_ty)
        return mod

    def weights(self, params: Mapping[str, Any] | None) -> Weights:
        """Those of `params` that the function takes, checked."""
        if not isinstance(params, Mapping | None):
            raise Error(f"params is a dict from name to array, not a {type(params).__name__}")
        found = {}
        for param in (x for x in self.params if x.name_hint in (params or {})):
            name, wanted = param.name_hint, param.type_annotation
            given, role = (params or {})[name], f"the parameter {name!r}"
            values = nd.converted(given, wanted.dtype, role) if wanted else nd.to_numpy(given, role)
            sizes = wanted.shape if wanted else values.shape
            if len(sizes) != values.ndim or any(
                a not in (b, expr.Any()) for a, b in zip(sizes, values.shape)
            ):
                raise Error(f"{role} has shape {describe(values.shape)}, not {list(sizes)}")
            found[name] = values
        return found

    def astext(self, show_meta_data: bool = True, annotate: Any = None) -> str:
        """In Relax's syntax."""
        return str(self.to_relax().script())

    __str__ = astext


class IRModule(dict[str, Function]):
    """Functions by name. Only `main` is built."""

    def __init__(self, functions: Mapping[str, Function] | None = None) -> None:
        super().__init__(functions or {})

    @staticmethod
    def from_expr(expr: Function | expr.Expr) -> "IRModule":
        return IRModule({"main": main_of(expr)})

    def astext(self, show_meta_data: bool = True, annotate: Any = None) -> str:
        return main_of(self).astext()

    __str__ = astext


def main_of(given: Any) -> Function:
    """The function that a module, a function or an expression stands for."""
    if isinstance(given, IRModule):
        if "main" not in given:
            raise Error("the module has no function called 'main'")
        given = given["main"]
    if isinstance(given, expr.Expr):
        return Function(expr.free_vars(given), given)
    if not isinstance(given, Function):
        is_relax = isinstance(given, tvm.IRModule)
        advice = ": a Relax module goes to tvm_ext.compile" if is_relax else ""
        raise Error(f"expected a Relay module or function, not {type(given).__name__}{advice}")
    return given


def type_of(ty: Any) -> Any:
    if isinstance(ty, relax.TupleType):
        return expr.TupleType([type_of(field) for field in ty.fields])
    sizes = ty.shape.values if isinstance(ty.shape, relax.ShapeExpr) else [None] * ty.ndim
    shape = [int(size) if isinstance(size, tirx.IntImm) else expr.Any() for size in sizes]
    return expr.TensorType(shape, str(ty.dtype))


class _Conversion:
    def __init__(self, weights: Weights) -> None:
        self._weights, self._bb = weights, relax.BlockBuilder()
        self._values: dict[expr.Expr, tensors.Expr] = {}
        self._counts: Counter[str] = Counter()

    def module(self, function: Function) -> tvm.IRModule:
        for var in expr.free_vars(function.body):
            if var not in function.params:
                raise Error(f"the variable {var.name_hint!r} is not a parameter of the function")
        for var in function.params:
            if var.name_hint in self._weights:
                self._values[var] = tensors.constant(self._weights[var.name_hint])
            elif var.type_annotation:
                self._declare(var, var.type_annotation.shape, var.type_annotation.dtype)
        bb = self._bb
        try:
            with bb.function("main"):
                with bb.dataflow():
                    for part in expr.in_order(function.body):
                        if not isinstance(part, expr.Var):
                            self._values[part] = self._convert(part)
                    result = bb.emit_output(self._value(function.body))
                inputs = (x for x in function.params if x.name_hint not in self._weights)
                bb.emit_func_output(result, [self._value(var) for var in inputs])
        except BaseException:
            with contextlib.suppress(Exception):
                bb._end_block()  # or TVM prints a warning
            raise
        for part, value in self._values.items():
            part.inferred = type_of(value.ty)
        return bb.get()

    def _declare(self, var: expr.Var, shape: Iterable[Any], dtype: str) -> None:
        dims = [
            size if isinstance(size, int) else tirx.Var(f"{var.name_hint}[{axis}]", "int64")
            for axis, size in enumerate(shape)
        ]
        self._values[var] = relax.Var(var.name_hint, relax.TensorType(dims, dtype))

    def _value(self, part: expr.Expr) -> tensors.Expr:
        if isinstance(part, expr.Var) and part not in self._values:
            raise Error(f"the variable {part.name_hint!r} has no shape, and none can be inferred")
        return self._values[part]

    def _convert(self, part: expr.Expr) -> tensors.Expr:
        if isinstance(part, expr.Constant):
            return tensors.constant(part.data.numpy())
        if not isinstance(part, expr.Call):
            return self._bb.normalize(relax.Tuple([self._value(x) for x in part.args]))
        operator = part.name.removeprefix("nn.")
        name = f"{operator}_{self._counts[operator]}"
        self._counts[operator] += 1
        try:
            weight = part.args[-1]
            if isinstance(weight, expr.Var) and weight not in self._values and part.weight_shape:
                known = self._node(name, part.args[:1])
                self._declare(weight, part.weight_shape(known), tensors.dtype_of(known.inputs[0]))
            return tensors.emit_named(self._bb, part.convert(self._node(name, part.args)), name)
        except (Error, ValueError, TypeError, tvm.error.InternalError) as error:
            raise Error(f"node {name!r}: {cause(error)}") from None

    def _node(self, name: str, args: Iterable[expr.Expr]) -> Node:
        return Node(name, self._bb, [self._value(x) for x in args], {}, 1, _OPSET)
