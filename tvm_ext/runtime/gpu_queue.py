"""The order of the runs on a CUDA device, among themselves and with the work of their callers.

All runs share one pool, which hands a buffer on while its last kernel may still be running. So each
run is queued behind the one before it, whatever their streams.
"""

import collections
import contextlib
import ctypes
import threading
from collections.abc import Collection, Iterator
from typing import Any

import tvm_ffi

from tvm_ext.errors import Error
from tvm_ext.runtime import cuda

DEFAULT_STREAM = 0
UNKNOWN_STREAM = -1
_LEGACY, _PER_THREAD = 1, 2  # CUDA's and DLPack's names for the default streams
_UNTIMED = 2


def normal(stream: int) -> int:
    """The one handle of a stream that has two."""
    return DEFAULT_STREAM if stream == _LEGACY else stream


def wait(stream: int = DEFAULT_STREAM) -> None:
    cuda.call("cudaStreamSynchronize", stream)


class Queue:
    def __init__(self, gpu: int) -> None:
        self.gpu, self.device = gpu, tvm_ffi.device("cuda", gpu)
        self._lock = threading.Lock()
        self._last_run = self._marker = 0  # events, made in the first turn
        self._returned = collections.deque[tuple[Any, Collection[int]]]()
        self._held = collections.deque[tuple[int, Any]]()

    @contextlib.contextmanager
    def turn(
        self, stream: int = DEFAULT_STREAM, after: Collection[int] = (), holding: Any = None
    ) -> Iterator[None]:
        """Work in the block goes to `stream`, behind earlier runs and the streams `after`.

        `holding` is kept alive until that work has ended.
        """
        with self._lock, tvm_ffi.use_raw_stream(self.device, stream):
            callers = self._select()
            try:
                self._begin(stream, after)
                try:
                    yield
                finally:
                    cuda.call("cudaEventRecord", self._last_run, stream)
                    if holding:
                        self._held.append((_new_event(), holding))
                        cuda.call("cudaEventRecord", self._held[-1][0], stream)
            finally:
                self._restore(callers)

    def precede(self, stream: int) -> None:
        """What `stream` is given from now on waits for every run so far."""
        callers = self._select()
        try:
            cuda.call("cudaStreamWaitEvent", stream, self._last_run, 0)
        finally:
            self._restore(callers)

    def take_back(self, tensor: Any, readers: Collection[int]) -> None:
        """Keeps an output from the pool until a run is queued behind the streams that read it."""
        self._returned.append((tensor, readers))

    def release(self) -> None:
        """Lets go of the tensors that wait for a next run. It may be called from a finaliser."""
        if (self._returned or self._held) and self._lock.acquire(blocking=False):
            callers = self._select()
            try:
                returned = self._take_returned()
                cuda.call("cudaDeviceSynchronize")
                self._drop_held()
                returned.clear()
            finally:
                self._lock.release()
                self._restore(callers)

    def _begin(self, stream: int, after: Collection[int]) -> None:
        if not self._last_run:
            self._marker, self._last_run = _new_event(), _new_event()
        for other in (stream, *after):
            _refuse_capture(other)
        cuda.call("cudaStreamWaitEvent", stream, self._last_run, 0)
        for other in after:
            if other != stream:
                cuda.call("cudaEventRecord", self._marker, other)
                cuda.call("cudaStreamWaitEvent", stream, self._marker, 0)
        if self._returned:
            returned = self._take_returned()
            if any(x != stream or x == _PER_THREAD for _, readers in returned for x in readers):
                # A reader's stream may have been destroyed since, so it cannot be named.
                context = cuda.result("cuCtxGetCurrent")
                cuda.call("cuCtxRecordEvent", context, self._marker)
                cuda.call("cudaStreamWaitEvent", stream, self._marker, 0)
        self._drop_held()

    def _take_returned(self) -> list[tuple[Any, Collection[int]]]:
        """Other threads may add to them meanwhile."""
        return [self._returned.popleft() for _ in range(len(self._returned))]

    def _drop_held(self) -> None:
        while self._held and cuda.is_reached(self._held[0][0]):
            cuda.call("cudaEventDestroy", self._held.popleft()[0])

    def _select(self) -> int:
        """Makes this GPU the thread's, and gives the one that was."""
        callers = cuda.result("cudaGetDevice", kind=ctypes.c_int)
        cuda.call("cudaSetDevice", self.gpu)
        return callers

    def _restore(self, callers: int) -> None:
        """A thread that chose no GPU has number 0, and selecting one makes a context on it."""
        if callers != self.gpu and _has_context(callers):
            cuda.call("cudaSetDevice", callers)


_QUEUES: dict[int, Queue] = {}


def of(gpu: int) -> Queue:
    return _QUEUES.get(gpu) or _QUEUES.setdefault(gpu, Queue(gpu))


def _new_event() -> int:
    return cuda.result("cudaEventCreateWithFlags", _UNTIMED)


def _has_context(gpu: int) -> bool:
    device = cuda.result("cuDeviceGet", gpu, kind=ctypes.c_int)
    flags, is_active = ctypes.c_uint(), ctypes.c_int()
    cuda.call("cuDevicePrimaryCtxGetState", device, ctypes.byref(flags), ctypes.byref(is_active))
    return bool(is_active.value)


def _refuse_capture(stream: int) -> None:
    """A caller's graph would go on using buffers that have returned to the pool."""
    if stream != DEFAULT_STREAM:
        status = ctypes.c_int()
        cuda.call("cudaStreamIsCapturing", stream, ctypes.byref(status))
        if status.value:
            raise Error("a run cannot be captured in a CUDA graph: the model replays its own")
