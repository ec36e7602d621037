"""Functions of builder calls, and the module that holds one."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import tvm

from tvm_ext.errors import Error
from tvm_ext.ir.signature import describe
from tvm_ext.relay import expr, nd, ty
from tvm_ext.relay.expr import Weights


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
        return expr.to_relax(self.params, self.body, weights)

    def to_relax(self) -> tvm.IRModule:
        """The function in Relax. Its expressions then know their types."""
        mod = self.source({})
        self.ret_type = ty.type_of(mod["main"].ret_ty)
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
                a not in (b, ty.Any()) for a, b in zip(sizes, values.shape)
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
