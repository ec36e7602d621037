"""Runs programs on a device over RPC."""

import contextlib
import functools
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tvm

from tvm_ext.hardware import host
from tvm_ext.rpc.config import MEMORY_FUNCTION, Connection, Device
from tvm_ext.rpc.session import DeviceError, Session, Unreachable
from tvm_ext.runtime import vm
from tvm_ext.runtime.program import Platform, Program

_BIG_CORES = 1  # TVM's default affinity mode
_REPEATS = 3
_UNKNOWN_MEMORY = 2**62


@dataclass
class _Loaded:
    program: Program
    module: Any
    machine: vm.VirtualMachine
    weights: list[Any]
    inputs: Sequence[np.ndarray] | None = None
    arguments: list[Any] = field(default_factory=list)  # `inputs` on the device, then `weights`


class RemoteExecutor:
    """Takes a session when it needs one, and keeps the last two programs loaded in it."""

    def __init__(self, device: Device, connection: Callable[[], Connection]) -> None:
        self._device, self._connection = device, connection
        self._session: Session | None = None
        self._loaded: list[_Loaded] = []
        self._threads = 0
        self._lock = threading.RLock()

    def accept(self, platform: Platform) -> None:
        """TVM's server cannot say what its CPU is."""

    def threads(self, count: int | None) -> int:
        """0 leaves the number to the server."""
        return host.checked_threads(count) or self._device.threads or 0

    def memory(self, program: Program) -> int:
        with self._using(program, "asking for its memory") as (remote, _):
            if program.device == "cpu":
                with contextlib.suppress(AttributeError):  # a stock server lacks the function
                    return int(remote.get_function(MEMORY_FUNCTION)())
            return int(remote.device(program.device).total_global_memory or _UNKNOWN_MEMORY)

    def release(self) -> None:
        """Lets another client have the device."""
        with self._lock:
            if self._session:
                self._session.close()
            self._session, self._loaded, self._threads = None, [], 0

    def footprint(self, program: Program, sizes: np.ndarray) -> np.ndarray:
        with self._using(program, "checking the sizes") as (_, loaded):
            return vm.footprint(loaded.module, sizes)

    def run(self, program: Program, inputs: Sequence[np.ndarray], threads: int) -> list[np.ndarray]:
        with self._using(program, "running the model") as (remote, loaded):
            results = self._start(remote, loaded, inputs, threads)
            return [loaded.machine.download(tensor) for tensor in results]

    def time(
        self, program: Program, inputs: Sequence[np.ndarray], threads: int, seconds: float
    ) -> float:
        with self._using(program, "timing the model") as (remote, loaded):
            if loaded.inputs is not inputs:
                self._start(remote, loaded, inputs, threads)
            each_ms = int(seconds * 1e3 / _REPEATS)
            result = loaded.machine.time(loaded.arguments, threads, 1, _REPEATS, each_ms)
            return float(result.median * 1e3)

    def _start(
        self, remote: Any, loaded: _Loaded, inputs: Sequence[np.ndarray], threads: int
    ) -> list[Any]:
        """Sends the inputs and runs the model once."""
        if threads != self._threads:
            remote.get_function("runtime.config_threadpool")(_BIG_CORES, threads)
            self._threads = threads
        loaded.arguments = [*map(loaded.machine.upload, inputs), *loaded.weights]
        loaded.inputs = inputs
        results = loaded.machine.run(loaded.arguments, threads)
        loaded.program.raise_fault(loaded.machine, results)
        return loaded.program.outputs_among(results)

    def _connected(self) -> Session:
        if self._session is None or not self._session.has_time:
            self.release()
            try:
                self._session = Session(self._connection(), self._device.timeouts)
            except DeviceError as error:
                raise Unreachable(str(error)) from None
        return self._session

    @contextlib.contextmanager
    def _using(self, program: Program, doing: str) -> Iterator[tuple[Any, _Loaded]]:
        binary = program.binary()  # linking takes a while, so it comes before the queue
        with self._lock:
            try:
                session = self._connected()
                loaded = next((x for x in self._loaded if x.program is program), None)
                if loaded is None:
                    del self._loaded[:-1]
                    with session.call("loading the model"):
                        loaded = _load(session.tvm, program, binary)
                self._loaded = [*(x for x in self._loaded if x is not loaded), loaded]
                with session.call(doing):
                    yield session.tvm, loaded
            except DeviceError as error:
                self.release()
                raise type(error)(f"{self._device.name}: {error}") from None


def _load(remote: Any, program: Program, binary: bytes) -> _Loaded:
    # The server's loader would hand back an earlier library of the same name.
    name = f"{uuid.uuid4().hex}.so"
    if not remote.device(program.device).exist:
        raise Unreachable(f"the server has no {program.device} device")
    remote.upload(bytearray(binary), name)
    module = remote.load_module(name)
    remote.remove(name)
    machine = vm.VirtualMachine.start(module, program.device)
    kernel, empty = (
        functools.partial(vm.kernel, module),
        functools.partial(tvm.runtime.empty, device=remote.cpu()),
    )
    return _Loaded(program, module, machine, program.weights.send(kernel, machine.upload, empty))
