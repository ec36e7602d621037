"""A run on CUDA, captured as a graph: one call then launches all its kernels."""

import ctypes
import logging
import weakref
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import tvm_ffi

from tvm_ext.runtime import arrays, cuda, devices, failures, library
from tvm_ext.runtime.vm import VirtualMachine

_log = logging.getLogger(__name__)

_REPEATS = 3  # of one set of sizes, before it is captured
_MAX_GRAPHS, _MAX_COUNTED = 4, 256
# A graph keeps all its buffers. A run that needs more is long enough not to gain from one.
_MAX_BYTES = 256 << 20
_NON_BLOCKING, _STRICT_IN_THIS_THREAD = 1, 1


class Graph:
    """Its kernels read `inputs` and write `outputs`, at fixed addresses."""

    def __init__(self, machine: VirtualMachine, inputs: Sequence[np.ndarray]) -> None:
        self._machine, self.inputs = machine, [machine.upload(array) for array in inputs]
        self._buffers: list[Any] = []
        self._sizes: list[int] = []
        machine.watch(_keeping(self._buffers, self._sizes))
        # Kernels take their workspaces from a pool of the calling thread, which must not change.
        self._thread, self._ready = ThreadPoolExecutor(1), ctypes.c_void_p()
        self.outputs: list[Any] = []

    def capture(self) -> bool:
        """False if it would keep too much memory."""
        return self._thread.submit(self._capture).result()

    def _capture(self) -> bool:
        # Nothing may be allocated in a capture, so earlier runs fill the pools.
        for _ in range(2):
            self._machine.run(self.inputs, 1)
            is_small = sum(self._sizes) <= _MAX_BYTES
            del self._buffers[:], self._sizes[:]
            if not is_small:
                return False
        stream, graph = ctypes.c_void_p(), ctypes.c_void_p()
        cuda.call("cudaStreamCreateWithFlags", ctypes.byref(stream), _NON_BLOCKING)
        cuda.call("cudaStreamBeginCapture", stream, _STRICT_IN_THIS_THREAD)
        try:
            with tvm_ffi.use_raw_stream(self._machine.device, stream.value):
                self.outputs = self._machine.launch(self.inputs)
        finally:
            cuda.call("cudaStreamEndCapture", stream, ctypes.byref(graph))
            cuda.call("cudaStreamDestroy", stream)
        cuda.call("cudaGraphInstantiate", ctypes.byref(self._ready), graph, ctypes.c_uint64(0))
        cuda.call("cudaGraphDestroy", graph)
        weakref.finalize(self, cuda.call, "cudaGraphExecDestroy", self._ready).atexit = False
        return True

    def set_inputs(self, inputs: Sequence[np.ndarray]) -> None:
        for array, tensor in zip(inputs, self.inputs):
            library.function("runtime.TVMTensorCopyFromTo")(arrays.to_tensor(array), tensor)

    def launch(self) -> None:
        cuda.call("cudaGraphLaunch", self._ready, None)

    def run(self) -> list[Any]:
        self.launch()
        devices.wait()
        return self.outputs


def _keeping(buffers: list[Any], sizes: list[int]) -> Callable[..., int]:
    def on_call(func: Any, name: str, before: bool, result: Any, *args: Any) -> int:
        if name == "vm.builtin.alloc_storage" and not before:
            buffers.append(result)
            sizes.extend(x[0] for x in args if isinstance(x, tvm_ffi.Shape))
        return 0

    return on_call


class Graphs:
    """A program's graphs, by the sizes of their inputs. Use it only in a GPU's `turn`."""

    def __init__(self) -> None:
        self._runs: dict[Hashable, int] = {}
        self._graphs: dict[Hashable, Graph | None] = {}

    def find(
        self, inputs: Sequence[np.ndarray], machine: Callable[[], VirtualMachine], now: bool = False
    ) -> Graph | None:
        """A graph that holds these inputs, once their sizes have come often enough or `now`."""
        key = tuple(array.shape for array in inputs)
        if key not in self._graphs:
            if len(self._runs) >= _MAX_COUNTED:
                self._runs.clear()
            self._runs[key] = self._runs.get(key, 0) + 1
            if (self._runs[key] < _REPEATS and not now) or len(self._graphs) >= _MAX_GRAPHS:
                return None
            self._graphs[key] = _captured(machine(), inputs)
        if graph := self._graphs[key]:
            graph.set_inputs(inputs)
        return graph


def _captured(machine: VirtualMachine, inputs: Sequence[np.ndarray]) -> Graph | None:
    try:
        graph = Graph(machine, inputs)
        return graph if graph.capture() else None
    except failures.FROM_TVM as error:
        reason = failures.read(error, remote=False).message
        _log.warning(
            "the run could not be captured, so its kernels are launched singly: %s", reason
        )
        return None
