"""Spares a process the work that Python and TVM would do for nothing."""

import contextlib
import gc
import importlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

# Python's default is 700. Each full collection walks all that has been imported.
_YOUNG_OBJECTS = 200_000


class _WithoutTorch:
    """A finder of modules for which, in the thread that made it, PyTorch is not installed."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def find_spec(self, name: str, *where: Any) -> None:
        if name == "torch" and threading.get_ident() == self._thread:
            raise ModuleNotFoundError(name=name)


def import_without_torch(module: str) -> None:
    """TVM and its FFI import PyTorch wherever that is installed: a second, and 180 MB."""
    if module not in sys.modules:
        sys.meta_path.insert(0, finder := _WithoutTorch())
        try:
            with collecting_rarely():
                importlib.import_module(module)
        finally:
            sys.meta_path.remove(finder)


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """A compile makes millions of short-lived objects, and few cycles."""
    young, *older = gc.get_threshold()
    gc.set_threshold(young and max(young, _YOUNG_OBJECTS), *older)
    try:
        yield
    finally:
        if young < _YOUNG_OBJECTS:
            gc.set_threshold(young, *older)
