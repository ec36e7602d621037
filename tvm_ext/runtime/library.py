"""TVM's runtime library, loaded without the compiler that `import tvm` would bring."""

import ctypes
import functools
import importlib.util
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import tvm_ffi

from tvm_ext.errors import Error
from tvm_ext.hardware import host

Result = TypeVar("Result")

_ONE_CORE_EACH, _SHARE_ALL_CORES = -2, -3  # TVM's affinity modes


@functools.cache
def function(name: str) -> tvm_ffi.Function:
    """A global function of the runtime."""
    load()
    return tvm_ffi.get_global_func(name)


def package_folder() -> Path:
    spec = importlib.util.find_spec("tvm")
    if not spec or not spec.origin:
        raise Error("TVM's runtime library was not found: install apache-tvm")
    return Path(spec.origin).parent


@functools.cache
def load() -> None:
    # The second has sorting and RPC.
    for name in () if "tvm" in sys.modules else ("tvm_runtime", "tvm_runtime_extra"):
        for path in package_folder().glob(f"lib/*{name}.*"):
            ctypes.CDLL(str(path), mode=ctypes.RTLD_GLOBAL)


class _ThreadState(threading.local):
    """TVM keeps one pool for each calling thread."""

    threads = 0
    process = 0
    stand_in: tuple[int, ThreadPoolExecutor] | None = None


_STATE = _ThreadState()


def with_threads(threads: int, call: Callable[[], Result]) -> Result:
    """Runs `call` with that many threads in the calling thread's pool."""
    state, process = _STATE, os.getpid()
    if state.process not in (0, process):
        # A fork keeps the pool but not its workers, so a new thread has to make the call.
        if state.stand_in is None or state.stand_in[0] != process:
            state.stand_in = (process, ThreadPoolExecutor(1))
        return state.stand_in[1].submit(lambda: with_threads(threads, call)).result()
    if state.threads != threads:
        # Pinning only pays when the model has every core; else two processes would collide.
        mode = _ONE_CORE_EACH if threads >= host.core_count() else _SHARE_ALL_CORES
        function("runtime.config_threadpool")(mode, threads, [str(cpu) for cpu in host.cpus()])
        state.threads, state.process = threads, process
    return call()
