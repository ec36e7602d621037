"""`tvm.rpc`: TVM's own sessions, but a library can be uploaded twice under one name."""

import os
import uuid
from typing import Any

import tvm.rpc
from tvm.rpc import client

from tvm_ext.errors import Error, cause
from tvm_ext.relay.library import Library
from tvm_ext.relay.missing import namespace
from tvm_ext.runtime import failures
from tvm_ext.support import files

__all__ = ["LocalSession", "connect", "connect_tracker"]
__getattr__ = namespace("tvm.rpc", tvm.rpc).__getattr__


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
        self._session.upload(data, target)

    def load_module(self, path: str) -> Library:
        try:
            return Library.of(self._session.load_module(self._stored.get(path, path)))
        except (Error, RuntimeError, ValueError, OSError) as error:
            reason = failures.read(error, remote=True).message
            raise Error(f"the server cannot load {path}: {reason}") from None

    def download(self, path: str) -> Any:
        return self._session.download(self._stored.get(path, path))

    def remove(self, path: str) -> None:
        self._session.remove(self._stored.pop(path, path))


class _Tracker(client.TrackerSession):
    def request(self, *args: Any, **kwargs: Any) -> _Session:
        return _Session(super().request(*args, **kwargs))


def LocalSession() -> _Session:
    return _Session(client.LocalSession())


def connect(url: str, port: int, key: str = "", *args: Any, **kwargs: Any) -> _Session:
    try:
        return _Session(client.connect(url, port, key, *args, **kwargs))
    except RuntimeError as error:
        raise Error(f"cannot connect to {url}:{port}: {cause(error)}") from None


def connect_tracker(url: str, port: int) -> _Tracker:
    return _Tracker((url, port))
