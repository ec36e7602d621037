"""The process in which one engine is timed. It answers each line of its input with one of JSON."""

import contextlib
import importlib
import json
import os
import resource
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tvm_ext.bench.engines import EVERY_ENGINE, hide_other_packages
from tvm_ext.errors import cause
from tvm_ext.support import tensor_files
from tvm_ext.verify.reference import Inputs, Runner

_MIN_RUNS = 3
_LONG_SECONDS = 1.0  # one run of this length is measure enough
_WARM_UP_SHARE = 0.25
_MAX_IDLE_WAIT_SECONDS = 1.0


class _Session:
    def __init__(self, name: str) -> None:
        self._name = name
        self._run: Runner
        self._inputs: Inputs

    def open(
        self, model: str, inputs: str, outputs: str, threads: int, target: str
    ) -> dict[str, Any]:
        """Prepares the model, runs it once and saves its outputs."""
        arrays = tensor_files.read(inputs)
        assert isinstance(arrays, dict)
        self._inputs, start = arrays, time.perf_counter()
        self._run = EVERY_ENGINE[self._name].open(Path(model), arrays, threads, target)
        seconds = time.perf_counter() - start
        tensor_files.write(outputs, {str(n): x for n, x in enumerate(self._run(arrays))})
        return {"seconds": seconds}

    def time(self, seconds: float, callers: int = 1) -> dict[str, Any]:
        if callers > 1:
            return {"ms": self._ms_per_answer(seconds, callers), "peak_bytes": _peak_bytes()}
        self._repeat(seconds * _WARM_UP_SHARE, 1)
        ms = statistics.median(self._repeat(seconds, _MIN_RUNS)) * 1e3
        return {"ms": ms, "peak_bytes": _peak_bytes()}

    def _ms_per_answer(self, seconds: float, callers: int) -> float:
        """The inverse of the throughput, with that many threads each calling again at once."""
        with ThreadPoolExecutor(callers) as threads:
            list(threads.map(self._repeat, [seconds * _WARM_UP_SHARE] * callers, [1] * callers))
            start = time.perf_counter()
            runs = sum(
                map(len, threads.map(self._repeat, [seconds] * callers, [_MIN_RUNS] * callers))
            )
            return (time.perf_counter() - start) / runs * 1e3

    def _repeat(self, seconds: float, least: int) -> list[float]:
        times: list[float] = []
        deadline = time.perf_counter() + seconds
        while (len(times) < least and sum(times) < _LONG_SECONDS) or time.perf_counter() < deadline:
            start = time.perf_counter()
            self._run(self._inputs)
            times.append(time.perf_counter() - start)
        return times


def _peak_bytes() -> int:
    status = Path("/proc/self/status")
    # On Linux `getrusage` starts from the peak of the parent process.
    for line in status.read_text().splitlines() if status.exists() else []:
        if line.startswith("VmHWM:"):
            return int(line.split()[1]) << 10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _wait_until_idle() -> None:
    """Thread pools spin for a while after a run, and would slow the next engine down."""
    deadline = time.perf_counter() + _MAX_IDLE_WAIT_SECONDS
    while time.perf_counter() < deadline:
        used = time.process_time()
        time.sleep(0.015)
        if time.process_time() - used < 0.001:
            return


def serve(name: str) -> None:
    session, replies = _Session(name), os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # engines print as they like
    hide_other_packages(name)
    with contextlib.suppress(ImportError):  # `open` reports it
        importlib.import_module(EVERY_ENGINE[name].module)
    for line in sys.stdin:
        command, arguments = json.loads(line)
        try:
            reply = getattr(session, command)(**arguments)
        except Exception as error:
            # Engines raise anything at all.
            reply = {"error": cause(error)}
        _wait_until_idle()
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
