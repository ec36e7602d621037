"""Hides a model's learned weights from the passes, so that their result suits other weights too.

A hidden weight is a constant that holds only its number. A pass that needs its values still gets
them from `tensors.value_of`, which notes that the result depends on them.
"""

import contextlib
import contextvars
import hashlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

# A smaller tensor of integers is a list of sizes or indices, and a single float is an attribute.
_FEWEST_INTEGERS, _FEWEST_FLOATS = 4096, 2

# What a pass may ask about a weight. A program is used again where all answers stay the same.
QUESTIONS: dict[str, Callable[[np.ndarray], Any]] = {
    "digest": lambda x: hashlib.sha256(x.reshape(-1).view(np.uint8).data).hexdigest(),
    "is_small": lambda x: bool(
        np.abs(x.astype(np.int16) - 128 * (x.dtype == np.uint8)).max() <= 64
    ),
}

_current = contextvars.ContextVar["Learned"]("learned")


class Learned:
    """`hidden` is the module without its weights. `answers` are by number and question."""

    def __init__(self, mod: tvm.IRModule) -> None:
        self.tensors: list[tvm_ffi.Tensor] = []
        self.answers: dict[tuple[int, str], Any] = {}
        self._constants: dict[Any, Any] = {}
        self.hidden = mod.clone()
        for name, func in mod.functions_items():
            if isinstance(func, relax.Function):
                self.hidden[name] = tvm_ffi.structural_map(func, (tvm.ir.GenericConst, self._hide))

    def _hide(self, known: Any) -> Any:
        tensor = known.value
        if not isinstance(tensor, tvm_ffi.Tensor):
            return known
        if math.prod(tensor.shape) < (
            _FEWEST_FLOATS if "float" in tensor.dtype else _FEWEST_INTEGERS
        ):
            return known
        if known not in self._constants:
            self._constants[known] = tvm.ir.GenericConst(
                tvm_ffi.Shape([len(self.tensors)]), known.ty
            )
            self.tensors.append(tensor)
        return self._constants[known]

    def answer(self, number: int, question: str) -> Any:
        if (number, question) not in self.answers:
            self.answers[number, question] = QUESTIONS[question](self.tensors[number].numpy())
        return self.answers[number, question]

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Within, the hidden weights can be read."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


def number_of(known: Any) -> int | None:
    """If the constant is a hidden weight."""
    return int(known.value[0]) if isinstance(known.value, tvm_ffi.Shape) else None


def values(known: Any) -> np.ndarray:
    """A constant's contents, hidden or not."""
    if (number := number_of(known)) is None:
        return np.asarray(known.value.numpy())
    _current.get().answer(number, "digest")
    return np.asarray(_current.get().tensors[number].numpy()).reshape([*map(int, known.ty.shape)])


def ask(known: Any, question: str) -> Any:
    """One of `QUESTIONS`, which ties a program to less than all of a constant's contents."""
    number = number_of(known)
    if number is None:
        return QUESTIONS[question](known.value.numpy())
    return _current.get().answer(number, question)
