"""A function of a program, captured as a CUDA graph: one call then launches all its kernels."""

import contextlib
import ctypes
import gc
import logging
import weakref
from collections.abc import Iterator, Sequence
from concurrent import futures
from typing import Any

import tvm_ffi

from tvm_ext.runtime import cuda, failures, gpu_queue, transfers
from tvm_ext.runtime.vm import VirtualMachine

_log = logging.getLogger(__name__)

# A graph keeps all its buffers. A run that needs more is long enough not to gain from one.
MAX_BYTES = 256 << 20
_NON_BLOCKING, _STRICT_IN_THIS_THREAD = 1, 1


class Graph:
    """Its kernels read and write at fixed addresses. Use it only in its GPU's turn."""

    def __init__(self, machine: VirtualMachine, function: str) -> None:
        self._machine, self._function = machine, function
        self._inputs: list[Any] = []
        self._places: list[tuple[int, int]] = []  # each input's address and bytes
        self._buffers: list[Any] = []
        # Kernels take their workspaces from a pool of the calling thread, which must not change.
        self._thread, self._ready = futures.ThreadPoolExecutor(1), 0
        self.outputs: list[Any] = []
        self.addresses = set[int]()  # of the outputs
        self.size = self.launches = 0

    def capture(self, values: Sequence[Any], are_fixed: Sequence[bool], stream: int) -> bool:
        """False if it would keep too much memory, or if the function fails on these values.

        A value that is fixed will be at the same address in most runs, and is read where it is.
        """
        if _bytes_of(values) > MAX_BYTES:
            return False
        try:
            self._inputs = [
                x if is_fixed or _is_shape(x) else transfers.copy(x, self._machine, stream)
                for x, is_fixed in zip(values, are_fixed)
            ]
        except failures.FROM_TVM:
            return False
        self._places = [
            (0, 0) if _is_shape(x) else (x.data_ptr(), transfers.size_of(x)) for x in self._inputs
        ]
        gpu_queue.wait(stream)
        try:
            captured = self._thread.submit(self._capture)
        except RuntimeError:  # no thread can be started, as when the interpreter is ending
            return False
        try:
            return captured.result()
        finally:
            futures.wait([captured])  # after Ctrl-C too, since it is using the machine

    def set_inputs(self, values: Sequence[Any], stream: int) -> None:
        for value, (address, size) in zip(values, self._places):
            transfers.write(value, address, size, stream)

    def launch(self, stream: int = gpu_queue.DEFAULT_STREAM) -> None:
        cuda.call("cudaGraphLaunch", self._ready, stream)

    def _capture(self) -> bool:
        cuda.call("cudaSetDevice", self._machine.device.index)
        stream = cuda.result("cudaStreamCreateWithFlags", _NON_BLOCKING)
        try:
            with tvm_ffi.use_raw_stream(self._machine.device, stream):
                return self._rehearse(stream) and self._record(stream)
        finally:
            cuda.call("cudaStreamDestroy", stream)

    def _rehearse(self, stream: int) -> bool:
        """Nothing may be allocated in a capture, so two runs fill the pools.

        The second is needed because the machine keeps a run's results until the next has ended.
        """
        for _ in range(2):
            try:
                try:
                    self._run()
                finally:
                    gpu_queue.wait(stream)
            except failures.FROM_TVM:
                self._buffers.clear()
                return False  # it is too large, or the run itself will say why
        return True

    def _record(self, stream: int) -> bool:
        graph, count = ctypes.c_void_p(), ctypes.c_size_t()
        try:
            with _without_collection():
                cuda.call("cudaStreamBeginCapture", stream, _STRICT_IN_THIS_THREAD)
                try:
                    self.outputs = self._run()
                finally:
                    cuda.call("cudaStreamEndCapture", stream, ctypes.byref(graph))
            cuda.call("cudaGraphGetNodes", graph, None, ctypes.byref(count))
            self._ready = cuda.result("cudaGraphInstantiate", graph, 0)
        except failures.FROM_TVM as error:
            reason = failures.read(error, remote=False).message
            _log.warning("a run was not captured, so its kernels are launched singly: %s", reason)
            return False
        finally:
            if graph:
                cuda.call("cudaGraphDestroy", graph)
        self.launches = count.value
        self.addresses = {x.data_ptr() for x in self.outputs if not _is_shape(x)}
        weakref.finalize(self, cuda.call, "cudaGraphExecDestroy", self._ready).atexit = False
        return True

    def _run(self) -> list[Any]:
        """Keeps every buffer that the function allocates."""
        self._buffers.clear()
        self.size = _bytes_of(self._inputs)
        self._machine.watch(self._on_call)
        try:
            return self._machine.launch(self._inputs, self._function)
        finally:
            self._machine.watch(None)

    def _on_call(self, func: Any, name: str, before: bool, result: Any, *args: Any) -> int:
        if name == "vm.builtin.alloc_storage" and before:
            self.size += args[1][0]
            if self.size > MAX_BYTES:
                raise MemoryError("the graph would keep too much")
        elif name == "vm.builtin.alloc_storage":
            self._buffers.append(result)
        return 0


def _bytes_of(values: Sequence[Any]) -> int:
    return sum(transfers.size_of(x) for x in values if not _is_shape(x))


def _is_shape(value: Any) -> bool:
    return isinstance(value, tvm_ffi.Shape)


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Garbage may hold device memory, and freeing that in a capture ends the process."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
