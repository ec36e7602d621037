"""Times each kernel within whole runs of a program."""

import contextlib
import contextvars
import math
import re
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tvm_ffi

from tvm_ext.runtime import gpu_queue
from tvm_ext.runtime.program import Program

_SECONDS = 0.5
_MIN_RUNS, _MAX_RUNS = 3, 200

Arguments = list[tuple[tuple[int, ...], str]]


# Hears of each kernel: its kind, when it began and ended in nanoseconds, and its tensors.
Listener = Callable[[str, int, int, Arguments], None]
LISTENER = contextvars.ContextVar[Listener | None]("listener", default=None)


class Call(NamedTuple):
    """The median time, and the shape and type of each tensor."""

    seconds: float
    arguments: Arguments


def calls(
    program: Program, functions: Sequence[str], inputs: Sequence[np.ndarray], threads: int
) -> list[Call | None]:
    """`functions` names the kernels in the order of their calls. One that never ran gets None."""
    with gpu_queue.of(0).turn() if program.device == "cuda" else contextlib.nullcontext():
        return _timed_calls(program, functions, inputs, threads)


def reported(
    listener: Listener, program: Program, inputs: Sequence[np.ndarray], threads: int
) -> list[np.ndarray]:
    """The outputs of one run on a CPU."""
    machine, begun = program.new_machine(), 0

    def on_call(func: Any, name: str, before: bool, result: Any, *args: Any) -> int:
        nonlocal begun
        # TVM's own functions have a dot in their name, or only compute sizes.
        if not before and not re.match(r"shape_func|.*\.", name):
            listener(re.sub(r"\d+_*$", "", name), begun, time.time_ns(), _described(args))
        begun = time.time_ns()
        return 0

    machine.watch(on_call)
    return program.run(inputs, threads, machine)


def _described(arguments: Sequence[Any]) -> Arguments:
    return [(tuple(x.shape), str(x.dtype)) for x in arguments if isinstance(x, tvm_ffi.Tensor)]


def _timed_calls(
    program: Program, functions: Sequence[str], inputs: Sequence[np.ndarray], threads: int
) -> list[Call | None]:
    machine = program.new_machine()
    recorder = _Recorder(functions, machine.waiter())
    machine.watch(recorder.on_call)
    deadline = math.inf
    for run in range(_MAX_RUNS):
        recorder.position = 0
        program.run(inputs, threads, machine)
        deadline = min(deadline, time.perf_counter() + _SECONDS)
        if run >= _MIN_RUNS and time.perf_counter() > deadline:
            break
    return [
        Call(statistics.median(times), arguments) if times else None
        for times, arguments in zip(recorder.times, recorder.arguments)
    ]


class _Recorder:
    """The virtual machine calls `on_call` before and after every function."""

    def __init__(self, functions: Sequence[str], wait: Callable[[], None]) -> None:
        self._functions, self._wait = list(functions), wait
        self.times: list[list[float]] = [[] for _ in functions]
        self.arguments: list[Arguments] = [[] for _ in functions]
        self.position, self._start = 0, 0.0

    def on_call(self, func: Any, name: str, before: bool, result: Any, *args: Any) -> int:
        self._wait()
        now = time.perf_counter()
        if not before and name in self._functions[self.position :]:
            n = self._functions.index(name, self.position)
            self.times[n].append(now - self._start)
            self.arguments[n] = self.arguments[n] or _described(args)
            self.position = n + 1
        self._start = time.perf_counter()
        return 0  # go on with the call
