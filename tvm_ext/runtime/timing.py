"""Times a run, by the host's clock or by a CUDA device's."""

import ctypes
import statistics
import time
from collections.abc import Callable

from tvm_ext.runtime import cuda

_MIN_SAMPLES = 3
# Long enough to hide the latency of a first launch, and short enough for the driver's queue.
_BATCH_MS, _MAX_BATCH = 4.0, 500


def median_ms(run: Callable[[], object], seconds: float) -> float:
    def sample() -> float:
        start = time.perf_counter()
        run()
        return (time.perf_counter() - start) * 1e3

    return _median(sample, seconds)


def device_median_ms(launch: Callable[[], object], seconds: float) -> float:
    """`launch` queues a run on the default stream. Batches of them go between two events."""
    start, end = cuda.result("cudaEventCreate"), cuda.result("cudaEventCreate")
    elapsed = ctypes.c_float()

    def sample(count: int) -> float:
        cuda.call("cudaEventRecord", start, None)
        for _ in range(count):
            launch()
        cuda.call("cudaEventRecord", end, None)
        cuda.call("cudaEventSynchronize", end)
        cuda.call("cudaEventElapsedTime", ctypes.byref(elapsed), start, end)
        return elapsed.value / count

    try:
        # A graph's first launch also uploads it.
        one = max(min(sample(1), sample(1)), _BATCH_MS / _MAX_BATCH)
        return _median(lambda: sample(max(1, int(_BATCH_MS / one))), seconds)
    finally:
        for event in (start, end):
            cuda.call("cudaEventDestroy", event)


def _median(sample: Callable[[], float], seconds: float) -> float:
    samples, deadline = list[float](), time.perf_counter() + seconds
    while len(samples) < _MIN_SAMPLES or time.perf_counter() < deadline:
        samples.append(sample())
    return statistics.median(samples)
