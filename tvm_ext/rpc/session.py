"""One session with a server, found directly or through a tracker. Every wait has a deadline."""

import contextlib
import math
import socket
import struct
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

from tvm import rpc
from tvm.rpc import base

from tvm_ext.errors import Error, cause, choices
from tvm_ext.rpc import forwarder
from tvm_ext.rpc.config import LOOPBACK, Connection, Timeouts
from tvm_ext.runtime import failures
from tvm_ext.runtime.failures import Kind

# A server that has just started, or has just dropped a client, needs a moment to join its tracker.
_JOINING_SECONDS = 2.0
_EXIT_SECONDS = 1.0
_MAX_LIFETIME = 2**31 - 1


class DeviceError(Error):
    """The device or the connection failed, whatever the model."""


class Unreachable(DeviceError):
    """None of the model's code got to run."""


class Session:
    """`tvm` is TVM's own session. Use it only within `call`."""

    def __init__(
        self,
        connection: Connection,
        timeouts: Timeouts,
        lifetime: float | None = None,
        **options: Any,
    ) -> None:
        """The server ends it after `lifetime` seconds, or never for 0. `options` go to TVM."""
        self._timeouts, deadline = timeouts, time.monotonic() + timeouts.connect
        if connection.kind == "tracker":
            connection = request(connection, timeouts.connect)
        self._server, left = connection, max(1.0, deadline - time.monotonic())
        with _open(connection, left) as link, socket.create_server((LOOPBACK, 0)) as listener:
            port, files = listener.getsockname()[1], [listener.fileno(), link.fileno()]
            command = [sys.executable, "-I", "-S", forwarder.__file__, *files, left, timeouts.run]
            self._forwarder = subprocess.Popen(
                list(map(str, command)), pass_fds=files, stderr=subprocess.DEVNULL
            )
        self.close = weakref.finalize(self, _stop, self._forwarder)
        # A stock server stops a kernel that hangs only when the whole session expires.
        lifetime = 2 * timeouts.run + 1 if lifetime is None else lifetime
        # TVM's C++ server aborts unless this is a whole number that fits an int.
        lifetime = math.ceil(min(lifetime, _MAX_LIFETIME))
        silence = f"did not answer in {timeouts.connect:g} s: it is busy with another client"
        with self._guarded(silence, "closed the connection: it may not be an RPC server"):
            self.tvm = rpc.connect(LOOPBACK, port, connection.key, lifetime, **options)
        self._expiry = time.monotonic() + lifetime

    @property
    def has_time(self) -> bool:
        """Whether a call could take its whole timeout before the server ends the session."""
        return (
            self._forwarder.poll() is None and time.monotonic() + self._timeouts.run < self._expiry
        )

    def detach(self) -> None:
        """Keeps the connection until TVM's last object of it is gone, and not only this one."""
        self.close.detach()
        threading.Thread(target=self._forwarder.wait, daemon=True).start()

    def call(self, doing: str) -> contextlib.AbstractContextManager[None]:
        return self._guarded(
            f"did not finish {doing} in {self._timeouts.run:g} s: a kernel hangs, or "
            "timeouts.run is too short",
            f"closed the connection while {doing}: it was stopped, or the code crashed, as code "
            "for another CPU would",
        )

    @contextlib.contextmanager
    def _guarded(self, silence: str, loss: str) -> Iterator[None]:
        try:
            yield
        except Error:
            raise
        except Exception as error:
            # TVM raises whichever kind of exception the server names.
            failure = failures.read(error, remote=True)
            if failure.kind is Kind.KERNEL:
                raise Error(failure.message) from None
            if failure.kind is Kind.WORK_GROUP:
                raise failures.GroupTooLarge(failure.message) from None
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._forwarder.wait(_EXIT_SECONDS)
            by_forwarder = {forwarder.SERVER_SILENT: silence, forwarder.SERVER_LEFT: loss}
            by_kind = {
                Kind.WRONG_KEY: f"does not have the key {self._server.key!r}: set connection.key",
                Kind.NOT_A_SERVER: "is not an RPC server of TVM's",
                Kind.SESSION_EXPIRED: silence,
            }
            usual = by_forwarder.get(self._forwarder.returncode, f"failed: {failure.message}")
            reason = by_kind.get(failure.kind, usual)
            self.close()
            raise DeviceError(f"{self._server} {reason}") from None
        except BaseException:
            self.close()
            raise


def _stop(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    process.wait()


def _open(connection: Connection, seconds: float) -> socket.socket:
    try:
        return socket.create_connection((connection.host, connection.port), seconds)
    except ConnectionRefusedError:
        reason = "refused the connection: is `tvm-ext serve` running, and the tunnel open?"
    except TimeoutError:
        reason = f"did not accept a connection in {seconds:.3g} s: it is busy or out of reach"
    except (OSError, ValueError) as error:
        reason = f"cannot be reached: {cause(error)}"
    raise DeviceError(f"{connection} {reason}")


class _Tracker:
    """TVM's own client retries for a minute and then waits for ever, so its messages are used."""

    def __init__(self, link: socket.socket) -> None:
        self._link = link
        greeting = struct.pack("<i", base.RPC_TRACKER_MAGIC)
        link.sendall(greeting)
        if base.recvall(link, len(greeting)) != greeting:
            raise ValueError("it is not a tracker")

    def ask(self, *message: Any) -> Any:
        base.sendjson(self._link, list(message))
        return base.recvjson(self._link)[1]

    def keys(self) -> list[str]:
        servers = self.ask(base.TrackerCode.SUMMARY)["server_info"]
        return [server["key"].removeprefix("server:") for server in servers]


def greeted_tracker(connection: Connection, seconds: float) -> socket.socket:
    """A socket that is ready for requests. A tracker that is just starting is waited for."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            link = _open(connection, seconds)
            break
        except DeviceError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)
    try:
        _Tracker(link)
    except (OSError, ValueError) as error:
        link.close()
        raise DeviceError(f"{connection} did not answer as a tracker: {cause(error)}") from None
    return link


def request(
    connection: Connection, seconds: float, priority: int = 1, joining: float = _JOINING_SECONDS
) -> Connection:
    """Waits in the tracker's queue for a free server, and up to `joining` for any at all."""
    start, key, count = time.monotonic(), connection.key, 0
    with _open(connection, seconds) as link:
        try:
            tracker = _Tracker(link)
            while not (count := (keys := tracker.keys()).count(key)):
                if time.monotonic() - start > min(seconds, joining):
                    known = choices(key, sorted(set(keys)))
                    raise DeviceError(f"{connection} has no server with the key {key!r}: {known}")
                time.sleep(0.1)
            link.settimeout(max(0.1, start + seconds - time.monotonic()))
            host, port, match = tracker.ask(base.TrackerCode.REQUEST, key, "", priority)
            return Connection("server", host, port, match)
        except TimeoutError:
            reason = f"all {count} with the key {key!r} are busy" if count else "it does not answer"
            raise DeviceError(f"{connection} gave no server in {seconds:g} s: {reason}") from None
        except (OSError, ValueError, LookupError, TypeError) as error:
            reason = f"it stopped, or is not a tracker: {cause(error)}"
            raise DeviceError(f"{connection} closed the connection: {reason}") from None


def pool_size(connection: Connection, seconds: float) -> int:
    """How many servers a connection may lead to; 1 if a tracker does not say."""
    if connection.kind == "tracker":
        with _open(connection, seconds) as link, contextlib.suppress(OSError, ValueError):
            return max(1, _Tracker(link).keys().count(connection.key))
    return 1
