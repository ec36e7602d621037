"""The trace that `enable_profiling` asks for, in the format that ONNX Runtime writes."""

import contextlib
import json
import os
import threading
import time
from collections.abc import Iterator
from typing import Any

from tvm_ext.support import files

_MAX_EVENTS = 1_000_000


class Profile:
    def __init__(self, prefix: str) -> None:
        self.start = time.time_ns()
        moment = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{self.start // 10**6 % 1000:03}"
        self._path, self._events = f"{prefix}_{moment}.json", list[dict[str, Any]]()

    @contextlib.contextmanager
    def event(self, name: str) -> Iterator[None]:
        begun = time.time_ns()
        yield
        times = {"ts": (begun - self.start) // 1000, "dur": (time.time_ns() - begun) // 1000}
        place = {"pid": os.getpid(), "tid": threading.get_native_id()}
        if len(self._events) < _MAX_EVENTS:
            event = {"cat": "Session", "name": name, "ph": "X", "args": {}}
            self._events.append(event | times | place)

    def write(self) -> str:
        with files.atomic(self._path) as temporary:
            temporary.write_text(json.dumps(self._events))
        return self._path
