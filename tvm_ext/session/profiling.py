"""The trace that `enable_profiling` asks for, in the format that ONNX Runtime writes."""

import contextlib
import time
from collections.abc import Iterator

from tvm_ext.support import traces

_MAX_EVENTS = 1_000_000


class Profile:
    def __init__(self, prefix: str) -> None:
        self.start = time.time_ns()
        moment = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{self.start // 10**6 % 1000:03}"
        self._path, self._events = f"{prefix}_{moment}.json", list[traces.Event]()

    @contextlib.contextmanager
    def event(self, name: str) -> Iterator[None]:
        begun = time.time_ns()
        yield
        if len(self._events) < _MAX_EVENTS:
            times = (begun - self.start) // 1000, (time.time_ns() - begun) // 1000
            self._events.append(traces.event("Session", name, *times))

    def write(self) -> str:
        traces.write(self._path, self._events)
        return self._path
