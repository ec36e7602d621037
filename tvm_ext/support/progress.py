"""Shows the steps of a command with the seconds so far, and on a terminal a compile's bar."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterator
from typing import Any

_log = logging.getLogger("tvm_ext")

# Where each stage of a compile starts and ends, as shares of a large model's time.
_STAGES = {
    "importing": (0.0, 0.2),
    "simplifying": (0.2, 0.35),
    "scheduling": (0.35, 0.65),
    "planning memory": (0.65, 0.8),
    "generating": (0.8, 0.97),
    "done": (1.0, 1.0),
}
_FORMAT = "tvm-ext: {desc:15} {percentage:3.0f}%|{bar}| {elapsed} so far, {remaining} left"
_QUIET_SECONDS = 1  # a quicker compile shows no bar


def reached(stage: str, share: float = 0) -> None:
    """Tells a bar, if there is one, that so much of a stage is done."""
    start, end = _STAGES[stage]
    for handler in _log.handlers:
        if isinstance(handler, Display):
            handler.advance(stage, start + share * (end - start))


class Display(logging.StreamHandler):
    """Writes to standard error. Without `lines`, it shows only warnings and the bar."""

    def __init__(self, lines: bool) -> None:
        super().__init__(sys.stderr)
        self._start, self._lines = time.time(), lines
        self._bar: Any = None

    def format(self, record: logging.LogRecord) -> str:
        prefix = f"[{record.created - self._start:5.1f} s]"
        return f"{prefix if record.levelno < logging.WARNING else 'warning:'} {record.getMessage()}"

    def emit(self, record: logging.LogRecord) -> None:
        if self._bar is not None and record.levelno >= logging.WARNING:
            self._bar.write(self.format(record), self.stream)
        elif record.levelno >= logging.WARNING or (self._lines and self._bar is None):
            super().emit(record)

    def advance(self, stage: str, done: float) -> None:
        if not (self.stream.isatty() and _log.isEnabledFor(logging.INFO)):
            return
        if self._bar is None and done < 1:
            from tqdm import tqdm

            options: dict[str, Any] = {
                "bar_format": _FORMAT,
                "delay": _QUIET_SECONDS,
                "smoothing": 0,
                "miniters": 0,
            }
            self._bar = tqdm(total=1, file=self.stream, leave=False, **options)
        if self._bar is not None and done >= 1:
            self._bar = self._bar.close()
        elif self._bar is not None:
            self._bar.set_description_str(stage, refresh=False)
            self._bar.update(max(0, done - self._bar.n))


@contextlib.contextmanager
def of_a_compile() -> Iterator[None]:
    """A bar on a terminal, unless the program has set up our logger itself."""
    is_ours = not (_log.handlers or _log.level) and sys.stderr and sys.stderr.isatty()
    propagates = _log.propagate
    if is_ours:
        _log.handlers, _log.propagate = [Display(lines=False)], False
        _log.setLevel(logging.INFO)
    try:
        yield
    finally:
        reached("done")
        if is_ours:
            _log.handlers, _log.propagate = [], propagates
            _log.setLevel(logging.NOTSET)
