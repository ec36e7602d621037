"""Branches and loops, as calls to private Relax functions.

A function's body is one dataflow block, so every pass works in it as in `main`. It takes the
symbolic sizes that it may use as one shape, and then the tensors. Constants stay constants.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relax, tirx

from tvm_ext.errors import Error
from tvm_ext.frontend.onnx import sequences, sizes
from tvm_ext.frontend.onnx.functions import building
from tvm_ext.frontend.onnx.node import Node
from tvm_ext.frontend.onnx.sequences import Listed, Ragged, Shared
from tvm_ext.frontend.onnx.sizes import Sizes
from tvm_ext.ir import computed
from tvm_ext.ir.ordering import viewed
from tvm_ext.ir.tensors import Dim, Expr, as_expr, dims_of, dtype_of, has_shape, value_of

Values = list[Any]  # tensors, `Sizes` and sequences


@dataclass(frozen=True, eq=False)
class Form:
    """What is known of a value that enters or leaves a function. A size of None varies.

    A sequence has the sizes of its elements, or none while it has always been empty.
    """

    dtype: str
    dims: Shared | None
    is_sequence: bool = False

    @classmethod
    def of(cls, value: Any) -> "Form":
        if isinstance(value, sequences.Optional):
            raise Error("an optional value cannot pass through a loop or a run-time branch")
        if isinstance(value, Sizes):
            return cls(value.dtype, value.values.shape)
        if isinstance(value, Ragged):
            return cls(value.dtype, value.shared, True)
        if not isinstance(value, Listed):
            return cls(dtype_of(value), tuple(dims_of(value)))
        form = cls(value.dtype, None, True)
        for item in value.items:
            form = form.joined(cls(value.dtype, tuple(dims_of(item)), True), "a sequence's tensors")
        return form

    def joined(self, other: "Form", what: str) -> "Form":
        if (self.dtype, self.is_sequence) != (other.dtype, other.is_sequence):
            raise Error(f"{what} must have one type, not {self} and {other}")
        if self.dims is None or other.dims is None:
            return other if self.dims is None else self
        return dataclasses.replace(self, dims=sequences.common(self.dims, other.dims, what))

    def seen_from(self, symbols: Sequence[tirx.Var]) -> "Form":
        """Without the sizes that rest on other symbols."""

        def is_visible(dim: Dim | None) -> bool:
            return all(any(map(x.same_as, symbols)) for x in symbols_of([dim]))

        dims = self.dims and tuple(dim if is_visible(dim) else None for dim in self.dims)
        return dataclasses.replace(self, dims=dims)

    def is_like(self, other: "Form") -> bool:
        """For a form that was joined from `other`: whether that changed nothing."""
        known = [x.dims and [size is None for size in x.dims] for x in (self, other)]
        return known[0] == known[1]

    def ranks(self) -> list[tuple[int, str]]:
        """The rank and the type of each tensor that carries the value."""
        if self.is_sequence:
            return [(1, self.dtype), (1, "int64")]
        return [(len(self.dims or ()), self.dtype)]

    def __str__(self) -> str:
        return f"a sequence of {self.dtype}" if self.is_sequence else self.dtype


def symbols_of(values: Sequence[Any]) -> list[tirx.Var]:
    found: dict[tirx.Var, None] = {}
    for value in values:
        if isinstance(value, Sizes):
            parts = list(value.values.flat)
        elif dataclasses.is_dataclass(value):
            parts = list(vars(value).values())
        elif isinstance(value, tuple):
            parts = list(value)
        elif value is None or isinstance(value, int | str):
            continue
        elif has_shape(value):
            parts = dims_of(value)
        else:
            found |= dict.fromkeys(tirx.analysis.undefined_vars(value))
            continue
        found |= dict.fromkeys(symbols_of(parts))
    return list(found)


def _with_tensors(value: Any, replace: Callable[[Expr], Expr]) -> Any:
    """`value`, with each tensor in it that is not a constant replaced."""
    if isinstance(value, tuple):
        return tuple(_with_tensors(part, replace) for part in value)
    if isinstance(value, Listed | Ragged | sequences.Optional):
        return type(value)(*_with_tensors(tuple(vars(value).values()), replace))
    return replace(value) if isinstance(value, relax.Var) and has_shape(value) else value


def _tensors_in(values: Values) -> list[Expr]:
    found: list[Expr] = []
    _with_tensors(tuple(values), found.append)
    return found


def _carriers(node: Node, values: Values) -> list[Expr]:
    tensors = []
    for value in values:
        if isinstance(value, Listed | Ragged):
            whole = sequences.ragged(node, value)
            table = viewed(node.builder, whole.table, [math.prod(dims_of(whole.table))])
            tensors += [whole.flat, table]
        else:
            tensors.append(value.tensor(node.builder) if isinstance(value, Sizes) else value)
    return tensors


def _types(forms: Sequence[Form]) -> list[relax.TensorType]:
    return [relax.TensorType(ndim=n, dtype=dtype) for form in forms for n, dtype in form.ranks()]


def _received(node: Node, tensors: Sequence[Expr], forms: Sequence[Form]) -> Values:
    """From tensors of which only the ranks are known."""
    bb, waiting, values = node.builder, iter(tensors), Values()
    for form in forms:
        if not form.is_sequence:
            values.append(computed.with_symbols(bb, next(waiting), form.dims or ()))
            continue
        flat, table = (computed.with_symbols(bb, next(waiting), [None]) for _ in range(2))
        if form.dims is None:
            values.append(Listed((), form.dtype))
            continue
        columns = 1 + len(form.dims)
        rows = computed.named(bb, computed.simplified(dims_of(table)[0] // columns))
        values.append(Ragged(flat, viewed(bb, table, [rows, columns]), form.dims))
    return values


class Routine:
    """A function that sees `fixed` values, and takes some sizes and values of the given forms."""

    def __init__(
        self, node: Node, fixed: Values, counters: int = 0, forms: Sequence[Form] = ()
    ) -> None:
        self._node, self._fixed, self._forms = node, fixed, forms
        self.symbols = symbols_of([*fixed, *forms])
        self._counters = [computed.symbol() for _ in range(counters)]
        shape = relax.ShapeType([*self._counters, *self.symbols])
        types = [shape, *(tensor.ty for tensor in _tensors_in(fixed)), *_types(forms)]
        self._params = [relax.Var("lv", ty) for ty in types]
        self.results: list[Form] = []
        self._name: tvm.ir.GlobalVar | None = None

    def declare(self, results: Sequence[Form]) -> None:
        """Lets the function be called before it is defined, as from within itself."""
        self.results, bb = list(results), self._node.builder
        ty, name = relax.TupleType(_types(results)), bb.get_unique_name("routine")
        unknown = bb.normalize(relax.call_pure_packed(name, ty_args=ty))
        self._name = bb.add_func(relax.Function(self._params, unknown, ty), name)

    def define(
        self, body: Callable[[list[Dim], Values, Values], Values], plain: bool = True
    ) -> None:
        """`body` gets the sizes, the fixed values and the other values, as seen from inside."""
        node, params = self._node, iter(self._params[1:])
        with building(node.builder, self._params, dataflow=plain) as finish:
            fixed = list(_with_tensors(tuple(self._fixed), lambda tensor: next(params)))
            values = body(self._counters, fixed, _received(node, list(params), self._forms))
            forms = [Form.of(value).seen_from(self.symbols) for value in values]
            function = finish(relax.Tuple(_carriers(node, values)))
        if self._name is None:
            self.declare(forms)
        ty = relax.TupleType(_types(self.results))
        node.builder.update_func(self._name, relax.Function(self._params, function.body, ty))

    def invocation(
        self, fixed: Values, counters: Sequence[Dim] = (), values: Sequence[Any] = ()
    ) -> Expr:
        shape = relax.ShapeExpr([*map(as_expr, counters), *self.symbols])
        return relax.Call(
            self._name, [shape, *_tensors_in(fixed), *_carriers(self._node, [*values])]
        )

    def call(
        self, fixed: Values, counters: Sequence[Dim] = (), values: Sequence[Any] = ()
    ) -> Values:
        return _unpacked(self._node, self.invocation(fixed, counters, values), self.results)


def _unpacked(node: Node, value: Expr, forms: Sequence[Form]) -> Values:
    whole = node.builder.emit(value)
    parts = [node.builder.emit(relax.TupleGetItem(whole, n)) for n in range(len(_types(forms)))]
    return _received(node, parts, forms)


def truth(condition: Any) -> bool | None:
    """A condition's value, if it is a constant."""
    value = value_of(condition)
    return None if value is None else bool(value.all())


def as_condition(test: Expr) -> Any:
    """A comparison of sizes, as a boolean scalar."""
    return sizes.of(sizes.objects([computed.choose(test, 1, 0)]).reshape(()), "bool")


def branch(node: Node, fixed: Values, body: Callable[[Values], Values]) -> Routine:
    routine = Routine(node, fixed)
    routine.define(lambda counters, inside, values: body(inside))
    return routine


def either(node: Node, condition: Any, fixed: Values, branches: Sequence[Routine]) -> Values:
    """The results of the first of two branches if the condition holds, else of the second."""
    first, second = (routine.results for routine in branches)
    if len(first) != len(second):
        raise Error(f"its branches have {len(first)} and {len(second)} outputs")
    forms = [
        a.joined(b, f"output {n} of its branches") for n, (a, b) in enumerate(zip(first, second))
    ]
    (flag,) = _carriers(node, [condition])
    tensors = [flag, *_tensors_in(fixed)]
    symbols, bb = branches[0].symbols, node.builder
    params = [relax.Var("lv", ty) for ty in (relax.ShapeType(symbols), *(x.ty for x in tensors))]
    with building(bb, params, dataflow=False) as finish:
        rest = iter(params[2:])
        inside = list(_with_tensors(tuple(fixed), lambda tensor: next(rest)))
        function = finish(relax.If(params[1], *(x.invocation(inside) for x in branches)))
    name = bb.add_func(
        relax.Function(params, function.body, relax.TupleType(_types(forms))), "choice"
    )
    return _unpacked(node, relax.Call(name, [relax.ShapeExpr(symbols), *tensors]), forms)


def select(
    node: Node, condition: Any, fixed: Values, *bodies: Callable[[Values], Values]
) -> Values:
    """As `either`. Under a constant condition, only the branch that is taken is converted."""
    if (known := truth(condition)) is not None:
        return bodies[0 if known else 1](fixed)
    return either(node, condition, fixed, [branch(node, fixed, body) for body in bodies])
