"""Runs programs on a CUDA device of this machine."""

import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import numpy as np

from tvm_ext.runtime import failures, gpu_queue, library, timing, transfers
from tvm_ext.runtime.device_tensors import Borrowed, DeviceTensor
from tvm_ext.runtime.gpu_queue import DEFAULT_STREAM
from tvm_ext.runtime.program import Program
from tvm_ext.runtime.runner import Launched, Runner

Result = TypeVar("Result")


class OnCuda:
    def __init__(self, gpu: int) -> None:
        self._gpu = gpu
        self._runners = weakref.WeakKeyDictionary[Program, Runner]()

    def run(self, program: Program, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        def work(runner: Runner) -> list[np.ndarray]:
            launched = _launch(program, runner, inputs, DEFAULT_STREAM, stays=False)
            results = transfers.download(launched.results, DEFAULT_STREAM)
            if program.faults:
                program.raise_noted(results[-1])
            return program.outputs_among(results)

        return self._in_turn(program, work)

    def run_in_place(
        self, program: Program, inputs: Sequence[Any], borrowed: Borrowed
    ) -> list[DeviceTensor]:
        """Some inputs are on the GPU, and so are the outputs. It waits only where it must read."""
        queue = gpu_queue.of(self._gpu)
        # TVM reads a size or a condition on the default stream, whichever one wrote it.
        stream = borrowed.stream if program.is_replayable else DEFAULT_STREAM
        after = borrowed.after if stream == borrowed.stream else {borrowed.stream, *borrowed.after}
        # An upload from pinned memory would read it after the caller has it back.
        inputs = [x.copy() if isinstance(x, np.ndarray) else x for x in inputs]

        def work(runner: Runner) -> list[DeviceTensor]:
            results, in_graphs, _ = _launch(program, runner, inputs, stream, stays=True)
            if program.faults:
                program.raise_noted(*transfers.download(results[-1:], stream))
            outputs = [
                transfers.copy(x, runner.machine, stream)
                if n in program.copied or x.data_ptr() in in_graphs
                else x
                for n, x in enumerate(program.outputs_among(results))
            ]
            return [DeviceTensor(x, queue) for x in outputs]

        outputs = self._in_turn(program, work, stream, after, borrowed.held)
        if stream != borrowed.stream:
            queue.precede(borrowed.stream)
        return outputs

    def time(self, program: Program, inputs: Sequence[np.ndarray], seconds: float) -> float:
        """The device's milliseconds if the host never waits for it, and otherwise the host's."""

        def work(runner: Runner) -> float:
            values = runner.values(inputs)
            if graph := runner.launch(dict(values), DEFAULT_STREAM, now=True).graph:
                return timing.device_median_ms(graph.launch, seconds)
            runner.place(values, list(values), DEFAULT_STREAM)

            def launch() -> None:
                runner.launch(dict(values), DEFAULT_STREAM)

            def run() -> None:
                launch()
                gpu_queue.wait()

            if program.is_replayable:
                return timing.device_median_ms(launch, seconds)
            return timing.median_ms(run, seconds)

        return self._in_turn(program, work)

    def _runner(self, program: Program) -> Runner:
        if (runner := self._runners.get(program)) is None:
            queue = gpu_queue.of(self._gpu)
            with queue.turn():
                if (runner := self._runners.get(program)) is None:
                    runner = self._runners[program] = Runner(program, self._gpu)
                    weakref.finalize(runner, queue.release).atexit = False
        return runner

    def _in_turn(
        self,
        program: Program,
        work: Callable[[Runner], Result],
        stream: int = DEFAULT_STREAM,
        after: Collection[int] = (),
        holding: Any = None,
    ) -> Result:
        queue = gpu_queue.of(self._gpu)

        def attempt() -> Result:
            try:
                runner = self._runner(program)
                with queue.turn(stream, after, holding):
                    return work(runner)
            except failures.FROM_TVM as error:
                raise failures.of_local_run(error) from None

        try:
            return attempt()
        except failures.OutOfGpuMemory:
            pass  # the error holds the buffers of the run
        # Graphs and pools may hold buffers of other sizes, from earlier runs.
        with queue.turn():
            for runner in list(self._runners.values()):
                runner.forget()
            library.function("vm.builtin.memory_manager.clear")()
        return attempt()


def _launch(
    program: Program, runner: Runner, inputs: Sequence[Any], stream: int, stays: bool
) -> Launched:
    values = runner.values(inputs)
    try:
        return runner.launch(values, stream, stays)
    except failures.FROM_TVM:
        # The error may only follow from a fault that a kernel noted before it.
        if program.faults and not isinstance(record := values[len(inputs) - 1], np.ndarray):
            program.raise_noted(*transfers.download([record], stream))
        raise
