"""`tvm.rpc`: TVM's own sessions, but waits end, and a file name can be used twice."""

import contextlib
import dataclasses
import os
import time
import uuid
from collections.abc import Iterator
from typing import Any

import tvm.rpc
from tvm.rpc import client

from tvm_ext.errors import Error, cause
from tvm_ext.relay.library import Library
from tvm_ext.relay.missing import namespace
from tvm_ext.rpc import session
from tvm_ext.rpc.config import Connection, Timeouts
from tvm_ext.runtime import failures
from tvm_ext.support import files

__all__ = ["LocalSession", "connect", "connect_tracker"]
__getattr__ = namespace("tvm.rpc", tvm.rpc).__getattr__

# Scripts queue for shared devices, and time many runs in one call, so both are generous.
_CONNECT_SECONDS, _CALL_SECONDS = 300, 1800
_TRACKER_SECONDS = 60
_MAX_SECONDS = 2_000_000  # `poll` counts milliseconds in 32 bits


class _Session:
    def __init__(self, session: client.RPCSession) -> None:
        self._session = session
        self._stored: dict[str, str] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._session, name)

    def upload(self, data: files.PathLike | bytearray, target: str | None = None) -> None:
        if not isinstance(data, bytearray):
            path = files.existing_file(data)
            data, target = bytearray(path.read_bytes()), target or path.name
        if target and target.endswith((".so", ".tar")):
            # A server keeps each library loaded, and would hand back the earlier one.
            self._stored[target] = uuid.uuid4().hex + os.path.splitext(target)[1]
            target = self._stored[target]
        with _transferring():
            self._session.upload(data, target)

    def load_module(self, path: str) -> Library:
        try:
            return Library.of(self._session.load_module(self._stored.get(path, path)))
        except (Error, RuntimeError, ValueError, OSError) as error:
            reason = failures.read(error, remote=True).message
            raise Error(f"the server cannot load {path}: {reason}") from None

    def download(self, path: str) -> Any:
        with _transferring():
            return self._session.download(self._stored.get(path, path))

    def remove(self, path: str) -> None:
        with _transferring():
            self._session.remove(self._stored.pop(path, path))


@contextlib.contextmanager
def _transferring() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if failures.read(error, remote=True).kind is failures.Kind.SESSION_CLOSED:
            raise Error(failures.SESSION_LOST) from None
        raise


class _Tracker(client.TrackerSession):
    def __init__(self, url: str, port: int, timeouts: Timeouts) -> None:
        self._timeouts, self._tracker = timeouts, Connection("tracker", url, port)
        super().__init__((url, port))

    def _connect(self) -> None:
        seconds = min(self._timeouts.connect, _TRACKER_SECONDS)
        self._sock = session.greeted_tracker(self._tracker, seconds)

    def summary(self) -> Any:
        try:
            return super().summary()
        except OSError as error:
            raise Error(f"the tracker did not answer: {cause(error)}") from None

    def request(
        self,
        key: str,
        priority: int = 1,
        session_timeout: float = 0,
        max_retry: int = 5,
        session_constructor_args: Any = None,
    ) -> _Session:
        """A server that the tracker names may have gone, and then another is asked for."""
        tracker, attempts = dataclasses.replace(self._tracker, key=key), max_retry
        deadline = time.monotonic() + self._timeouts.connect
        while True:
            left = max(1.0, deadline - time.monotonic())
            server = session.request(tracker, left, priority, joining=left)
            try:
                return _opened(server, self._timeouts, session_timeout, session_constructor_args)
            except Error:
                attempts -= 1
                if attempts < 1 or time.monotonic() > deadline:
                    raise


def LocalSession() -> _Session:
    return _Session(client.LocalSession())


def connect(
    url: str,
    port: int,
    key: str = "",
    *args: Any,
    connect_timeout: float = _CONNECT_SECONDS,
    call_timeout: float = _CALL_SECONDS,
    **kwargs: Any,
) -> _Session:
    """The timeouts are the seconds to wait for a free server, and for each of its answers."""
    timeouts = _timeouts(connect_timeout, call_timeout)
    try:
        return _opened(Connection("server", url, port, key), timeouts, *args, **kwargs)
    except Error as error:
        raise Error(f"cannot connect to {url}:{port}: {error}") from None


def connect_tracker(
    url: str,
    port: int,
    *,
    connect_timeout: float = _CONNECT_SECONDS,
    call_timeout: float = _CALL_SECONDS,
) -> _Tracker:
    return _Tracker(url, port, _timeouts(connect_timeout, call_timeout))


def _timeouts(*seconds: float) -> Timeouts:
    for value in seconds:
        if not (isinstance(value, int | float) and 0 < value <= _MAX_SECONDS):
            raise Error(f"a timeout must be over 0 and at most {_MAX_SECONDS} s, not {value!r}")
    return Timeouts(*seconds)


def _opened(
    server: Connection,
    timeouts: Timeouts,
    session_timeout: float = 0,
    session_constructor_args: Any = None,
    enable_logging: bool = False,
) -> _Session:
    opened = session.Session(
        server,
        timeouts,
        session_timeout or 0,
        session_constructor_args=session_constructor_args,
        enable_logging=enable_logging,
    )
    opened.detach()
    return _Session(opened.tvm)
