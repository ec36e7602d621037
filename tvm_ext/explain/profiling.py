"""Times each kernel of a program, and measures what the machine could do at best."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import tvm
import tvm_ffi
from tvm.target import Target

from tvm_ext.hardware import targets
from tvm_ext.hardware.machine import item_bytes
from tvm_ext.passes.notes import Note
from tvm_ext.problems import accumulator_dtype
from tvm_ext.runtime import kernel_timer, pool
from tvm_ext.runtime.program import Program
from tvm_ext.schedules.cpu import probes

_MAX_PROBE_BYTES = 256 << 20
_PICKING = {"bounds", "gather_elements", "gather_nd", "slice", "strided_slice", "take"}


@dataclass(frozen=True)
class Timing:
    """`share_of_limit` is the least time that `bound`, "compute" or "memory", allows over `ms`.

    A GPU has no probes of its limits, so it has neither.
    """

    ms: float
    gflops: float
    gbps: float
    bound: str | None = None
    share_of_limit: float | None = None


class Limits:
    """The rates of two probe kernels on this machine."""

    def __init__(self, target: Target, threads: int) -> None:
        self._target, self._threads, self._machine = target, threads, targets.machine(target)
        pool.install()
        self._read = tvm.compile(probes.read(self._machine), target).jit().main
        self.flops = functools.cache(self._flops)
        self._bandwidth = functools.cache(self._read_rate)

    def bandwidth(self, size: int = _MAX_PROBE_BYTES) -> float:
        """Bytes a second when reading about `size` bytes, from whichever cache holds that much."""
        return self._bandwidth(min(_MAX_PROBE_BYTES, 1 << max(18, size.bit_length() - 1)))

    def _flops(self, dtype: str) -> float:
        func, operations = probes.multiply_add(self._machine, dtype)
        kernel = tvm.compile(func, self._target).jit().main
        return operations / self._best_time(kernel, *np.zeros((2, probes.PARTS), dtype))

    def _read_rate(self, size: int) -> float:
        arrays = np.ones(size // 4, np.float32), np.zeros(probes.PARTS, np.float32)
        return size / self._best_time(self._read, *arrays)

    def _best_time(self, kernel: Callable[..., None], *arrays: np.ndarray) -> float:
        call = functools.partial(kernel, *map(tvm_ffi.from_dlpack, arrays))
        times = []
        for _ in range(12):
            start = time.perf_counter()
            pool.with_threads(self._threads, call)
            times.append(time.perf_counter() - start)
        return min(times)


def profile(
    program: Program,
    notes: Sequence[Note],
    inputs: Sequence[np.ndarray],
    threads: int,
    limits: Limits | None,
) -> list[Timing | None]:
    """For each note, its kernel's median time within whole runs; None if it never ran."""
    calls = kernel_timer.calls(program, [note.function for note in notes], inputs, threads)
    return [_timing(note, *call, limits) if call else None for note, call in zip(notes, calls)]


def _timing(
    note: Note, seconds: float, arguments: kernel_timer.Arguments, limits: Limits | None
) -> Timing:
    factors = [x if isinstance(x, int) else arguments[x[0]][0][x[1]] for x in note.work]
    operations = math.prod(factors) * note.work_share if factors else 0
    size = _bytes_moved(note, arguments)
    rates = (seconds * 1e3, operations / seconds / 1e9, size / seconds / 1e9)
    if limits is None:
        return Timing(*rates)
    dtype = "float64" if accumulator_dtype(arguments[-1][1]) == "float64" else "float32"
    floors = {"compute": operations / limits.flops(dtype), "memory": size / limits.bandwidth(size)}
    bound = max(floors, key=floors.__getitem__)
    # Bytes multiply faster than the probe's floats, and a tensor may lie in a nearer cache.
    return Timing(*rates, bound, min(1.0, floors[bound] / seconds))


def _bytes_moved(note: Note, arguments: kernel_timer.Arguments) -> int:
    """Each tensor once. Of its data, a step that only picks elements reads what it writes."""
    sizes = [math.prod(shape) * item_bytes(dtype) for shape, dtype in arguments]
    if note.fused and _PICKING.issuperset(note.fused):
        return sum(min(size, sizes[-1]) for size in sizes)
    return sum(size for n, size in enumerate(sizes) if n not in note.spare)
