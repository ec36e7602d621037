"""Our errors, made so that an `except` clause for ONNX Runtime's catches them too."""

import functools
import sys
from typing import Any

from tvm_ext.errors import Error, NoSuchFile, Unreadable

# Which of these it raises differs from one operator to the next, so ours are all of them.
_LOADING = ("Fail", "InvalidArgument", "InvalidGraph", "NotImplemented")
_RUNNING = ("Fail", "InvalidArgument", "RuntimeException", "NotImplemented", "RuntimeError")


class BadArgument(Error, ValueError, TypeError):
    """What ONNX Runtime's Python layer refuses."""


def of_loading(error: Error) -> Error:
    for kind, name in ((NoSuchFile, "NoSuchFile"), (Unreadable, "InvalidProtobuf")):
        if isinstance(error, kind):
            return _also(type(error), (name, "Fail"), *error.args)
    return _also(type(error), _LOADING, *error.args)


def of_running(error: Error) -> Error:
    return _also(type(error), _RUNNING, *error.args)


def _also(kind: type[Error], names: tuple[str, ...], *args: Any) -> Error:
    plain: Any = getattr(kind, "plain", kind)
    # A program that has not imported ONNX Runtime has no clause for its errors.
    return _joined(plain, names, sys.modules.get("onnxruntime.capi._pybind_state"))(*args)


@functools.cache
def _joined(kind: type[Error], names: tuple[str, ...], module: Any) -> type[Error]:
    found = (RuntimeError if x == "RuntimeError" else getattr(module, x, None) for x in names)
    bases = [base for base in found if base and not issubclass(kind, base)]

    def reduce(error: Error) -> tuple[Any, ...]:
        """A worker process can send it to its parent."""
        return _also, (kind, names, *error.args)

    members = {"plain": kind, "__reduce__": reduce, "__module__": kind.__module__}
    return type(kind.__name__, (kind, *bases), members)
