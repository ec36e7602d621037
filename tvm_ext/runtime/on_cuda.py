"""Runs programs on a CUDA device of this machine."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from tvm_ext.runtime import devices, failures, library, timing
from tvm_ext.runtime.program import Program
from tvm_ext.runtime.replay import Graph, Graphs

Result = TypeVar("Result")


class OnCuda:
    def __init__(self, gpu: int) -> None:
        self._gpu = gpu
        self._graphs = weakref.WeakKeyDictionary[Program, Graphs]()

    def run(self, program: Program, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        def work() -> list[np.ndarray]:
            if (graph := self._graph(program, inputs)) is None:
                return program.run(inputs, 1, gpu=self._gpu)
            with program.machine(self._gpu) as machine:
                results = program.outputs_among(graph.run())
                program.raise_fault(machine, graph.inputs)
                return [machine.download(tensor) for tensor in results]

        return self._in_turn(work)

    def run_in_place(self, program: Program, inputs: Sequence[Any], stream: int) -> list[Any]:
        """Some inputs are on the GPU, and so are the outputs. It waits only to report bad data."""

        def work() -> list[Any]:
            with program.machine(self._gpu) as machine:
                tensors = [
                    machine.upload(x) if isinstance(x, np.ndarray) else devices.aligned(x, stream)
                    for x in inputs
                ]
                if any(isinstance(x, np.ndarray) for x in inputs):
                    devices.wait()  # TVM uploads on the default stream
                outputs = program.outputs_among(machine.launch(tensors))
                if program.faults:
                    devices.wait(stream)
                    program.raise_fault(machine, tensors)
            return [
                devices.copy(x, stream) if n in program.copied else x for n, x in enumerate(outputs)
            ]

        return self._in_turn(work, stream)

    def time(self, program: Program, inputs: Sequence[np.ndarray], seconds: float) -> float:
        """The device's milliseconds if the run is one graph, and otherwise the host's."""

        def work() -> float:
            if graph := self._graph(program, inputs, now=True):
                return timing.device_median_ms(graph.launch, seconds)
            with program.machine(self._gpu) as machine:
                tensors = program.arguments(machine, inputs)
                return timing.median_ms(functools.partial(machine.run, tensors, 1), seconds)

        return self._in_turn(work)

    def _graph(
        self, program: Program, inputs: Sequence[np.ndarray], now: bool = False
    ) -> Graph | None:
        if not program.is_replayable:
            return None
        graphs = self._graphs.setdefault(program, Graphs())
        return graphs.find(inputs, functools.partial(program.new_machine, self._gpu), now)

    def _in_turn(self, work: Callable[[], Result], stream: int = 0) -> Result:
        def attempt() -> Result:
            try:
                with devices.turn(self._gpu, stream):
                    return work()
            except failures.FROM_TVM as error:
                raise failures.of_local_run(error) from None

        try:
            return attempt()
        except failures.OutOfGpuMemory:
            # The pools may hold buffers of other sizes, from earlier runs.
            self._graphs.clear()
            library.function("vm.builtin.memory_manager.clear")()
        return attempt()
