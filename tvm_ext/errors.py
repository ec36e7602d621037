"""The error raised for bad input, and helpers that word its messages."""

import contextlib
import contextvars
import difflib
import re
import traceback
import warnings
from collections.abc import Iterable, Iterator

_LIBRARY = re.compile(r"/(tvm|tvm_ffi|numpy|onnx)/|/python3[.\d]*/\w+\.py")


class Error(Exception):
    """Base of every error that tvm-ext raises for bad input."""


def choices(given: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, then all of them."""
    names = list(known)
    nearest = difflib.get_close_matches(given, names, n=1)
    hint = f"did you mean {nearest[0]!r}? " if nearest else ""
    listed = ", ".join(map(repr, names[:12])) + (", ..." if len(names) > 12 else "")
    return f"{hint}(known: {listed or 'none'})"


def cause(error: BaseException) -> str:
    """A library's exception as one line of bounded length."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= 400 else text[:400] + " ..."


class NeedsStaticSizes(Error):
    """The model may well be valid, but cannot be compiled while these sizes are symbolic."""


class SizeError(Error):
    """These input sizes do not fit this program, though one compiled for them might run."""


class OverMemoryLimit(Error):
    """A run would need more memory than it may have."""


class OutOfOrder(Error):
    """A stream is called in a way that its earlier calls rule out."""


class NoSuchFile(Error):
    """A path leads nowhere."""


class Unreadable(Error):
    """The bytes of a model cannot be parsed."""


class InternalError(Error):
    """A fault of tvm-ext or of a plugin, not of the input."""

    @classmethod
    def of(cls, error: Exception, doing: str) -> "InternalError":
        """Names the last place that the exception passed outside TVM and the standard library."""
        frames = traceback.extract_tb(error.__traceback__)
        own = [x for x in frames if x.filename.endswith(".py") and not _LIBRARY.search(x.filename)]
        place = f", at {own[-1].filename}:{own[-1].lineno}" if own else ""
        detail = f"{type(error).__name__}: {cause(error)}"
        return cls(f"a fault in tvm-ext or a plugin, while {doing}{place}: {detail}")


_noted = contextvars.ContextVar[list[str]]("warnings")


def warn(message: str) -> None:
    _noted.get([]).append(message)
    warnings.warn(message, stacklevel=2)


@contextlib.contextmanager
def noting_warnings() -> Iterator[list[str]]:
    """Lists what `warn` says within, so that a cached program can say it again."""
    token = _noted.set(noted := list[str]())
    try:
        yield noted
    finally:
        _noted.reset(token)
        _noted.get([]).extend(noted)


def amount(size: float) -> str:
    """A number of bytes."""
    return f"{size / 2**20:,.1f} MiB" if size >= 2**20 else f"{size:,.0f} bytes"
