"""One entry for each ONNX operator: all that the importer knows of it, and its converter."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tvm_ext.frontend.onnx.node import Node

MICROSOFT = "com.microsoft"

# Gives the node's one output, or a list of them.
Converter = Callable[[Node], Any]
Decorated = TypeVar("Decorated", bound=Converter)


@dataclass(frozen=True)
class Operator:
    """An operator of the default domain, unless `domain` names another.

    Attributes:
        since: The first operator set whose meaning the converter follows.
        ignored: Attributes that the converter does not honour. They must be at their defaults.
        constants: The inputs, by position, whose values must be known when compiling.
        outputs: How many of its outputs can be computed; all of them if None.
        folds: Whether what the converter makes of constants and sizes may be evaluated while
            importing. The converter may then be called twice.
        broadcasts: Whether its inputs broadcast against each other. They reach the converter
            with equal sizes wherever they are not 1.
        limits: What is refused, or differs from ONNX Runtime, in a sentence for the manual.
    """

    name: str
    convert: Converter
    domain: str = ""
    since: int = 1
    ignored: Sequence[str] = ()
    constants: Sequence[int] = ()
    outputs: int | None = None
    folds: bool = True
    broadcasts: bool = False
    limits: str = ""


_OPERATORS: dict[tuple[str, str], Operator] = {}


def operator(*names: str, **facts: Any) -> Callable[[Decorated], Decorated]:
    """Registers a converter under each name. `facts` are the fields of `Operator`."""

    def add(convert: Decorated) -> Decorated:
        for name in names:
            entry = Operator(name, convert, **facts)
            assert (entry.domain, name) not in _OPERATORS, f"{name} has two converters"
            _OPERATORS[entry.domain, name] = entry
        return convert

    return add


def find(domain: str, name: str) -> Operator | None:
    return _OPERATORS.get(("" if domain == "ai.onnx" else domain, name))


def are_built_in() -> bool:
    """False once a user has added an operator."""
    return all(x.convert.__module__.startswith("tvm_ext.") for x in _OPERATORS.values())


def entries() -> Iterator[Operator]:
    return (_OPERATORS[key] for key in sorted(_OPERATORS))
