"""Shows the steps of a compile, each with the seconds so far."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterator

_log = logging.getLogger("tvm_ext")


class Elapsed(logging.Formatter):
    def __init__(self, source: str = "") -> None:
        super().__init__()
        self._start, self._source = time.time(), source

    def format(self, record: logging.LogRecord) -> str:
        prefix = f"[{self._source}{record.created - self._start:5.1f} s]"
        return f"{prefix if record.levelno < logging.WARNING else 'warning:'} {record.getMessage()}"


@contextlib.contextmanager
def on_a_terminal() -> Iterator[None]:
    """Unless the program has set up our logger itself."""
    if _log.handlers or _log.level or not (sys.stderr and sys.stderr.isatty()):
        yield
        return
    handler, propagates = logging.StreamHandler(sys.stderr), _log.propagate
    handler.setFormatter(Elapsed("tvm-ext "))
    _log.handlers, _log.propagate = [handler], False
    _log.setLevel(logging.INFO)
    try:
        yield
    finally:
        _log.handlers, _log.propagate = [], propagates
        _log.setLevel(logging.NOTSET)
