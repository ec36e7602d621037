"""Patterns over a block's graph, written as the formulas that they stand for.

    x = named("x")
    softplus = op("log", op("exp", x) + number(1))
    found = softplus.match(graph, var)    # None, or a match with found["x"]

`a | b` is either. Sums and products match in both orders, aliases are seen through, and a name must
mean the same wherever it stands.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tvm import relax

from tvm_ext.ir.tensors import Expr, dims_of, has_shape, is_constant, is_number, value_of
from tvm_ext.passes.graph import Graph, Var

_COMMUTATIVE = ("add", "multiply", "maximum", "minimum")

# Gives what a name is to stand for, or None if the tensor does not suit.
Reading = Callable[[Graph, Expr], Any]


@dataclass(frozen=True)
class Found:
    """`members` are the bindings that the pattern covers, its result first."""

    names: Mapping[str, Any] = field(default_factory=dict)
    members: tuple[Var, ...] = ()

    def __getitem__(self, name: str) -> Any:
        return self.names[name]

    def get(self, name: str) -> Any:
        return self.names.get(name)

    def is_private(self, graph: Graph) -> bool:
        """Whether nothing but its result is needed elsewhere."""
        inner = set(self.members)
        return not any(
            graph.escapes(x) or {*graph.users[x]} - inner for x in inner - {self.members[0]}
        )


@dataclass(frozen=True)
class Pattern:
    ways: Callable[[Graph, Expr, Found], Iterator[Found]]

    def match(self, graph: Graph, expr: Expr) -> Found | None:
        return next(self.ways(graph, expr, Found()), None)

    def noting(self, name: str, read: Reading = lambda graph, expr: expr) -> "Pattern":
        """Also gives `name` to the tensor that matches, or to what `read` finds in it."""

        def ways(graph: Graph, expr: Expr, before: Found) -> Iterator[Found]:
            for found in self.ways(graph, expr, before):
                value = read(graph, _unaliased(graph, expr)[-1])
                if value is not None and _is_same(found.names.get(name, value), value):
                    yield Found({**found.names, name: value}, found.members)

        return Pattern(ways)

    def where(self, holds: Callable[[Graph, Expr], bool]) -> "Pattern":
        def ways(graph: Graph, expr: Expr, before: Found) -> Iterator[Found]:
            found = self.ways(graph, expr, before)
            return (x for x in found if holds(graph, _unaliased(graph, expr)[-1]))

        return Pattern(ways)

    def __or__(self, other: "Pattern") -> "Pattern":
        return Pattern(lambda *given: (x for own in (self, other) for x in own.ways(*given)))

    def __add__(self, other: "Pattern") -> "Pattern":
        return op("add", self, other)

    def __sub__(self, other: "Pattern") -> "Pattern":
        return op("subtract", self, other)

    def __mul__(self, other: "Pattern") -> "Pattern":
        return op("multiply", self, other)

    def __truediv__(self, other: "Pattern") -> "Pattern":
        return op("divide", self, other)


ANYTHING = Pattern(lambda graph, expr, found: iter([found]))


def named(name: str) -> Pattern:
    return ANYTHING.noting(name)


def scalar(name: str) -> Pattern:
    """A constant of one element. The name stands for its number."""
    return ANYTHING.noting(name, _scalar)


def number(value: float) -> Pattern:
    return ANYTHING.where(lambda graph, expr: _scalar(graph, expr) == value)


def op(name: str, *operands: Pattern) -> Pattern:
    """A call to one of Relax's operators, such as "nn.relu", with these first arguments."""

    def ways(graph: Graph, expr: Expr, before: Found) -> Iterator[Found]:
        chain = _unaliased(graph, expr)
        if graph.op(chain[-1]) == name:
            found = Found(before.names, (*before.members, *chain))
            args = [*graph.value(chain[-1]).args]
            for order in (args, args[::-1]) if name in _COMMUTATIVE else (args,):
                yield from _each(graph, operands, order, found)

    return Pattern(ways)


def _each(
    graph: Graph, patterns: Sequence[Pattern], args: Sequence[Expr], before: Found
) -> Iterator[Found]:
    if not patterns:
        yield before
        return
    for found in patterns[0].ways(graph, args[0], before):
        yield from _each(graph, patterns[1:], args[1:], found)


def _unaliased(graph: Graph, expr: Expr) -> list[Expr]:
    """`expr`, and each variable that it is only another name for."""
    chain = [expr]
    while isinstance(graph.value(chain[-1]), relax.Var):
        chain.append(graph.value(chain[-1]))
    return chain


def _is_same(a: Any, b: Any) -> bool:
    return bool(a.same_as(b) if hasattr(a, "same_as") else a is b or a == b)


def _scalar(graph: Graph, expr: Expr) -> float | None:
    is_single = (
        is_constant(expr) and has_shape(expr) and all(is_number(n, 1) for n in dims_of(expr))
    )
    return float(value.item()) if is_single and (value := value_of(expr)) is not None else None
