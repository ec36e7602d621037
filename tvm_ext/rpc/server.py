"""TVM's RPC server and tracker, in this process, with sessions that cannot take the server down."""

import contextlib
import logging
import multiprocessing
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import tvm_ffi

from tvm_ext.errors import Error, cause
from tvm_ext.hardware import host
from tvm_ext.rpc.config import MEMORY_FUNCTION
from tvm_ext.runtime import gpus, pool
from tvm_ext.runtime_rules.limits import default_threads, usable_memory
from tvm_ext.support import tvm_private

_log = logging.getLogger(__name__)

_HANDSHAKE_SECONDS = 5
_WATCH_SECONDS = 0.02
_BACKLOG = 128


def listen(address: str, port: int) -> socket.socket:
    try:
        family = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0][0]
        return socket.create_server((address, port), family=family, backlog=_BACKLOG)
    except (OSError, OverflowError, ValueError) as error:
        raise Error(f"cannot listen on {address}:{port}: {cause(error)}") from None


def prepare() -> None:
    """Call it before TVM is imported: a server needs no compiler, and should use every core."""
    os.environ.setdefault("TVM_USE_RUNTIME_LIB", "1")
    os.environ.setdefault("TVM_NUM_THREADS", str(default_threads()))
    import tvm.rpc.server

    tvm.rpc.server.logger.setLevel(logging.ERROR)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))


def track(listener: socket.socket) -> None:
    tvm_private.run_tracker(listener)


def serve(listener: socket.socket, key: str, tracker: tuple[str, int] | None) -> None:
    # A client that connects and says nothing would block all others.
    socket.setdefaulttimeout(_HANDSHAKE_SECONDS)
    pool.install()
    while True:
        try:
            tvm_private.accept_sessions(listener, key, tracker, _supervise)
        except Exception as error:
            # A malformed greeting, or a tracker that stays away.
            _log.warning("%s; still serving", cause(error))
            time.sleep(0.1)


def exit_when(wait: Callable[[], object], leave: Callable[[], object]) -> None:
    threading.Thread(target=lambda: (wait(), leave()), daemon=True).start()


def _set_threads(mode: int, threads: int, *cpus: object) -> None:
    """A client chooses how many threads it gets, but not where they run."""
    pool.dedicate(host.usable_threads(threads or None))


def _session(client: socket.socket, folder: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if parent := multiprocessing.parent_process():
        exit_when(parent.join, lambda: (folder.remove(), os._exit(1)))
    os.chdir(folder.path)
    tvm_ffi.register_global_func(MEMORY_FUNCTION, usable_memory)
    if pool.install():
        tvm_ffi.register_global_func("runtime.config_threadpool", _set_threads, override=True)
        pool.dedicate(host.usable_threads(None))
    # Here and not in the server, since a driver does not survive a fork.
    with contextlib.suppress(Error):
        gpus.require("cuda")
    # A client that leaves without a goodbye makes TVM raise.
    with contextlib.suppress(Exception):
        tvm_private.run_session(client, folder)


def _supervise(client: socket.socket, peer: Any, options: dict[str, float], libraries: Any) -> None:
    """Runs one session in a child, until it ends, its client leaves or its time is up.

    TVM's own ends the server when a session crashes, and outlives a client whose kernel hangs.
    """
    from tvm.support import utils

    _log.info("serving %s:%d", *peer[:2])
    client.settimeout(None)
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    deadline, folder = time.monotonic() + options.get("timeout", float("inf")), utils.tempdir()
    hangup = select.poll()
    hangup.register(client, getattr(select, "POLLRDHUP", select.POLLHUP))
    child = multiprocessing.get_context("fork").Process(target=_session, args=(client, folder))
    child.start()
    try:
        while child.is_alive() and not hangup.poll(0) and time.monotonic() < deadline:
            child.join(_WATCH_SECONDS)
        if child.exitcode:
            _log.warning("a session crashed with status %d; still serving", child.exitcode)
    finally:
        child.kill()
        child.join()
        client.close()
        folder.remove()
