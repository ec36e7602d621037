"""Makes an interrupt end a block, even if TVM's bindings swallow it or turn it into an error."""

import _thread
import contextlib
import functools
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGALRM)
_REPEAT_SECONDS = 1


class _Watch:
    def __init__(self) -> None:
        self.raised: BaseException | None = None
        self.ended = threading.Event()

    def handle(self, handler: Callable[..., Any], number: int, frame: Any) -> None:
        if self.raised:
            raise self.raised
        try:
            handler(number, frame)
        except BaseException as error:
            self.raised = error
            threading.Thread(target=self._repeat, args=[number], daemon=True).start()
            raise

    def _repeat(self, number: signal.Signals) -> None:
        while not self.ended.wait(_REPEAT_SECONDS):
            _thread.interrupt_main(number)


@contextlib.contextmanager
def honoured() -> Iterator[None]:
    """What a signal's handler raises is raised again each second, and when the block ends.

    So nothing that the block made after an interrupt is ever used.
    """
    is_main, watch = threading.current_thread() is threading.main_thread(), _Watch()
    handlers = {x: y for x in _SIGNALS if is_main and callable(y := signal.getsignal(x))}
    try:
        for number, handler in handlers.items():
            signal.signal(number, functools.partial(watch.handle, handler))
        yield
    finally:
        watch.ended.set()
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if watch.raised:
            raise watch.raised from None
