"""Parses a node's attributes, which MXNet stores as Python-like strings."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from tvm_ext.errors import Error
from tvm_ext.frontend.mxnet.params import MAX_RANK

MAX_SIZE = 2**31 - 1

_REQUIRED: Any = object()
_INTEGER = re.compile(r"\s*([+-]?[0-9]{1,19})L?\s*")  # Python 2 wrote 3L
_FLAGS = {"true": True, "1": True, "false": False, "0": False}
# They steer training, memory or the choice of kernel, and never change an inference's result.
_HARMLESS = {
    "cudnn_off",
    "cudnn_tune",
    "grad_scale",
    "ignore_label",
    "is_int",
    "key",
    "margin",
    "momentum",
    "ndev",
    "normalization",
    "out_grad",
    "regularization_coefficient",
    "smooth_alpha",
    "sparse_grad",
    "use_global_stats",
    "use_ignore",
    "use_linear",
    "valid_thresh",
    "workspace",
}
_HARMLESS_ENDINGS = ("__", "ctx_group", "force_mirroring", "lr_mult", "mirror_stage", "wd_mult")


class Attributes:
    """Remembers what was asked for. Without a default, an attribute is required."""

    def __init__(self, values: Mapping[str, str]) -> None:
        self._values = {key: text.strip() for key, text in values.items()}
        self._asked: set[str] = set()

    def flag(self, key: str, default: bool) -> bool:
        return self._parsed(key, default, lambda text: _FLAGS[text.lower()], "True or False")

    def number(self, key: str, default: float | None = _REQUIRED) -> Any:
        return self._parsed(key, default, float, "a number")

    def integer(self, key: str, default: int | None = _REQUIRED, least: int = -MAX_SIZE) -> Any:
        return self._parsed(key, default, lambda text: _integer(text, least), _wanted(least))

    def integers(self, key: str, default: Any = _REQUIRED, least: int = -MAX_SIZE) -> list[int]:
        def parse(text: str) -> list[int]:
            return [_integer(item, least) for item in _items(text)]

        return list(self._parsed(key, default, parse, f"a tuple, each {_wanted(least)}"))

    def bounds(self, key: str, default: Any = _REQUIRED) -> list[int | None]:
        """Those of a slice, where None is an open end and a number may lie far outside."""

        def parse(text: str) -> list[int | None]:
            return [None if x == "None" else _integer(x, -(2**63), 2**63 - 1) for x in _items(text)]

        return list(self._parsed(key, default, parse, "a tuple of whole numbers or None"))

    def per_axis(self, key: str, rank: int, default: int, least: int) -> list[int]:
        values = self.integers(key, (), least) or [default] * rank
        if len(values) != rank:
            raise Error(f"its attribute {key} = {values} needs {rank} values")
        return values

    def choice(self, key: str, known: Collection[str], default: str = _REQUIRED) -> str:
        supported = {name: name for name in known}
        return self._parsed(key, default, supported.__getitem__, f"one of {', '.join(known)}")

    def ignore(self, *keys: str) -> None:
        """For those that have no effect on this form of the layer."""
        self._asked.update(keys)

    def refuse_flag(self, key: str) -> None:
        if self.flag(key, False):
            raise Error(f"its attribute {key} = True is not supported")

    def refuse_unread(self) -> None:
        for key, text in self._values.items():
            is_harmless = key in _HARMLESS or key.endswith(_HARMLESS_ENDINGS)
            if key not in self._asked and not is_harmless and text != "None":
                raise Error(f"its attribute {key[:60]} = {text[:60]!r} is not supported")

    def _parsed(self, key: str, default: Any, parse: Callable[[str], Any], wanted: str) -> Any:
        self._asked.add(key)
        text = self._values.get(key, "None")
        if text == "None":
            if default is _REQUIRED:
                raise Error(f"its attribute {key} is missing")
            return default
        try:
            return parse(text)
        except (KeyError, ValueError):
            raise Error(f"its attribute {key} = {text[:60]!r} must be {wanted}") from None


def _wanted(least: int) -> str:
    return f"a whole number from {least} to {MAX_SIZE}"


def _integer(text: str, least: int, most: int = MAX_SIZE) -> int:
    match = _INTEGER.fullmatch(text)
    if not match or not least <= int(match[1]) <= most:
        raise ValueError(text)
    return int(match[1])


def _items(text: str) -> list[str]:
    """Of `(1, 2)`, `[1,2]`, `(1,)`, `()` or a bare `1`."""
    inside = text[1:-1].strip() if text[:1] + text[-1:] in ("()", "[]") else text
    items = inside.removesuffix(",").split(",", MAX_RANK) if inside else []
    if len(items) > MAX_RANK:
        raise ValueError(text)
    return [item.strip() for item in items]
