"""The trace that `enable_profiling` asks for, in the format that ONNX Runtime writes."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from tvm_ext.runtime import kernel_timer
from tvm_ext.support import traces

_MAX_EVENTS = 1_000_000


class Profile:
    def __init__(self, prefix: str) -> None:
        self.start = time.time_ns()
        moment = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{self.start // 10**6 % 1000:03}"
        self._path, self._events = f"{prefix}_{moment}.json", list[traces.Event]()

    @contextlib.contextmanager
    def event(self, name: str) -> Iterator[None]:
        """With one for each kernel that a CPU runs meanwhile."""
        begun, token = time.time_ns(), kernel_timer.LISTENER.set(self._kernel)
        try:
            yield
        finally:
            kernel_timer.LISTENER.reset(token)
        self._add("Session", name, begun, time.time_ns())

    def _kernel(self, kind: str, begun: int, ended: int, tensors: kernel_timer.Arguments) -> None:
        shapes = [{dtype: list(shape)} for shape, dtype in tensors]
        facts = {"input_type_shape": shapes[:-1], "output_type_shape": shapes[-1:]}
        self._add("Node", f"{kind}_kernel_time", begun, ended, op_name=kind, **facts)

    def _add(self, category: str, name: str, begun: int, ended: int, **facts: Any) -> None:
        if len(self._events) < _MAX_EVENTS:
            times = (begun - self.start) // 1000, (ended - begun) // 1000
            self._events.append(traces.event(category, name, *times, **facts))

    def write(self) -> str:
        traces.write(self._path, self._events)
        return self._path
