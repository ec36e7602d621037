"""The threads that kernels run on: our pool in `native/pool.cc`, or TVM's where that is missing."""

import contextlib
import ctypes
import functools
import logging
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from tvm_ext.errors import Error, cause
from tvm_ext.hardware import host
from tvm_ext.runtime import building, library

Result = TypeVar("Result")

_log = logging.getLogger(__name__)

_SOURCE = building.SOURCES / "pool.cc"
SOURCES = (_SOURCE, building.SOURCES / "rerun.h")
_OPTIONS = ("-O2", "-pthread", "-fno-exceptions", "-Wl,--as-needed")
_SHARE_ALL_CORES = -3  # TVM's affinity mode


@dataclass(frozen=True)
class _Native:
    binary: bytes
    enter: Callable[[int], None]
    leave: Callable[[], None]
    stop_when: Callable[[Any], None]
    borrow: Callable[[Any], None]


class _Process:
    native: _Native | None = None
    has_tried = False
    lock = threading.Lock()
    runner: ThreadPoolExecutor | None = None  # the one thread that may use TVM's pool
    configured: tuple[int, list[int]] | None = None


def _after_fork() -> None:
    _Process.lock, _Process.runner, _Process.configured = threading.Lock(), None, None


os.register_at_fork(after_in_child=_after_fork)


@functools.cache
def file_name() -> str:
    """That of the pool's library, in the cache and in a saved model."""
    return building.library_name("pool", SOURCES)


def install(carried: bytes | None = None) -> bool:
    """Whether libraries that are loaded from now on use our pool.

    `carried` is its library as a saved model holds it, for a machine that cannot build one.
    """
    with _Process.lock:
        if _Process.native is None and (carried or not _Process.has_tried):
            library.load()
            try:
                _Process.native = _first_that_loads(carried)
            except (Error, OSError) as error:
                _log.warning("runs take turns on TVM's thread pool: %s", cause(error))
            _Process.has_tried = True  # not after an interrupt
        return _Process.native is not None


def binary() -> bytes | None:
    """The pool's library, if this process has it."""
    return _Process.native.binary if _Process.native else None


def _first_that_loads(carried: bytes | None) -> _Native:
    cached = building.cache_folder() / file_name()
    if building.is_whole(cached):
        with contextlib.suppress(OSError):
            return _load(cached)
    with tempfile.TemporaryDirectory() as folder:
        temporary = Path(folder, file_name())
        if carried:
            with contextlib.suppress(OSError):
                temporary.write_bytes(carried)
                return _load(temporary)
        with contextlib.suppress(Error, OSError):  # a container's cache may be read-only
            building.build(_SOURCE, cached, "the thread pool", _OPTIONS)
            return _load(cached)
        building.build(_SOURCE, temporary, "the thread pool", _OPTIONS)
        return _load(temporary)


def _load(path: Path) -> _Native:
    # These calls are too short to be worth releasing Python's lock for.
    code, loaded = path.read_bytes(), ctypes.PyDLL(str(path))
    if loaded.tvm_ext_pool_install(host.usable_threads(None)):
        raise Error("TVM refused the thread pool")
    functions = [
        getattr(loaded, f"tvm_ext_pool_{x}") for x in ("enter", "leave", "stop_when", "borrow")
    ]
    for function in functions:
        function.restype = None
    return _Native(code, *functions)


def with_threads(threads: int, call: Callable[[], Result]) -> Result:
    """Runs `call`, whose kernels may use that many threads."""
    native = _Process.native
    if native is None:
        return _on_tvms_pool(threads, call)
    native.enter(threads)
    try:
        return call()
    finally:
        native.leave()


@contextlib.contextmanager
def stopping_when(is_stopped: Callable[[], bool]) -> Iterator[None]:
    """Within, this thread's runs ask every 20 ms, and raise `Stopped` on a yes."""
    stop_when = _Process.native.stop_when if _Process.native else lambda test: None
    stop_when(test := ctypes.CFUNCTYPE(ctypes.c_int)(is_stopped))
    try:
        yield
    finally:
        stop_when(None)
        del test


@contextlib.contextmanager
def borrowing(team: Any) -> Iterator[None]:
    """Within, this thread's kernels run on OpenMP's threads, if `team` is its `GOMP_parallel`.

    Another library's threads spin for a while after their work, and would take our cores.
    """
    borrow = _Process.native.borrow if _Process.native else lambda team: None
    borrow(team)
    try:
        yield
    finally:
        borrow(None)


def dedicate(threads: int) -> None:
    """Gives all that this thread runs from now on that many threads of our pool."""
    if _Process.native:
        _Process.native.enter(threads)


def _on_tvms_pool(threads: int, call: Callable[[], Result]) -> Result:
    """TVM makes a pool for each thread that calls it, and changes that thread's affinity."""
    cpus = host.cpus()
    wanted = (min(threads, len(cpus)), cpus)

    def configured() -> Result:
        if _Process.configured != wanted:
            configure = library.function("runtime.config_threadpool")
            configure(_SHARE_ALL_CORES, wanted[0], [str(cpu) for cpu in cpus])
            _Process.configured = wanted
        return call()

    with _Process.lock:
        runner = _Process.runner = _Process.runner or ThreadPoolExecutor(1)
    return runner.submit(configured).result()
