"""The table of converters.

Each takes a `Writer`, then the operator's arguments in the order of its schema. It gives the name
of the result, or a list of names for the first of several results.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

Converter = TypeVar("Converter", bound=Callable[..., Any])

aten = torch.ops.aten
CONVERTERS: dict[Any, Callable[..., Any]] = {}
REWRITES: dict[Any, Callable[..., Any]] = {}  # these call simpler operators, while PyTorch traces


def converts(*targets: Any, table: dict[Any, Any] = CONVERTERS) -> Callable[[Converter], Converter]:
    """A string lists operators of ATen, as in "relu add.Tensor"."""

    def register(converter: Converter) -> Converter:
        for target in targets:
            for overload in map(_overload, target.split()) if isinstance(target, str) else [target]:
                table[overload] = converter
        return converter

    return register


rewrites = functools.partial(converts, table=REWRITES)


def _overload(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def working_type(dtype: Any) -> Any:
    """As in PyTorch, halves are computed in float32. ONNX has no arithmetic on bools."""
    wider = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.bool: torch.int32}
    return wider.get(dtype, dtype)
