"""A process that runs trials, so that a compiler that crashes or hangs costs only one of them.

It is forked, and so has the implementations that the user registered.
"""

import ctypes
import logging
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

from tvm_ext.errors import Error, cause
from tvm_ext.rpc.session import Unreachable
from tvm_ext.tuning.trial import Request, Result, Rig

LOST = "lost"  # the status of a trial that the device, not the candidate, let down
_BUILT = "built"
_SIGNAL_ON_PARENTS_DEATH = 1  # PR_SET_PDEATHSIG


class Worker:
    """`request` is the trial under way, which must be built by `deadline`."""

    def __init__(self, rig: Callable[[], Rig], build_seconds: float) -> None:
        self._rig, self._build_seconds = rig, build_seconds
        self._process: multiprocessing.process.BaseProcess | None = None
        self.request: Request | None = None
        self.deadline, self.losses = float("inf"), 0

    def start(self, request: Request) -> None:
        if self._process is None:
            context = multiprocessing.get_context("fork")
            self.pipe, theirs = context.Pipe()
            self._folder = tempfile.mkdtemp()
            arguments = (theirs, self._rig, os.getpid(), self._folder)
            self._process = context.Process(target=_serve, args=arguments)
            self._process.start()
            theirs.close()
        self.request, self.deadline = request, time.monotonic() + self._build_seconds
        self.pipe.send(request)

    def poll(self) -> Result | None:
        """The trial's result, if it has ended."""
        assert self._process
        try:
            while self.pipe.poll():
                message = self.pipe.recv()
                if isinstance(message, Result):
                    return message
                self.deadline = float("inf")  # the session has deadlines of its own
            if time.monotonic() < self.deadline:
                return None
            reason = f"it was not built in {self._build_seconds:g} s"
        except (EOFError, ConnectionError):
            self._process.join()
            reason = f"the compiler crashed with status {self._process.exitcode}"
        self.stop()
        return Result("failed", error=reason)

    def stop(self) -> None:
        if self._process and self._process.pid:
            try:
                os.killpg(self._process.pid, signal.SIGKILL)
            except ProcessLookupError:
                self._process.kill()
            self._process.join()
            self.pipe.close()
            shutil.rmtree(self._folder, ignore_errors=True)
        self._process = None


def _serve(pipe: Connection, make_rig: Callable[[], Rig], parent: int, folder: str) -> None:
    # A group of its own, so that its linker and its relay end with it.
    os.setpgid(0, 0)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SIGNAL_ON_PARENTS_DEATH, signal.SIGKILL)
    if os.getppid() != parent:
        return
    logging.getLogger("tvm_ext").setLevel(logging.ERROR)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    tempfile.tempdir, rig = folder, make_rig()
    while True:
        request = pipe.recv()
        try:
            result = rig.run(request, lambda: pipe.send(_BUILT))
        except Unreachable as error:
            result = Result(LOST, error=str(error))
        except Exception as error:
            # TVM raises anything at all on a kernel that it cannot build.
            result = Result(
                "failed", error=str(error) if isinstance(error, Error) else cause(error)
            )
        pipe.send(result)
