"""Events in Chrome's trace format, which Perfetto opens and ONNX Runtime writes."""

import json
import os
import threading
from collections.abc import Sequence
from typing import Any

from tvm_ext.support import files

Event = dict[str, Any]


def event(category: str, name: str, start: float, duration: float, **facts: Any) -> Event:
    """The times are in microseconds."""
    place = {"pid": os.getpid(), "tid": threading.get_native_id()}
    times = {"ph": "X", "ts": start, "dur": duration}
    return {"cat": category, "name": name, **place, **times, "args": facts}


def write(path: files.PathLike, events: Sequence[Event]) -> None:
    with files.atomic(path) as temporary:
        temporary.write_text(json.dumps(events))
