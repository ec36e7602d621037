"""Starts `tvm-ext serve` on loopback, in a process that cannot outlive this one."""

import json
import secrets
import select
import subprocess
import sys
import tempfile
import weakref

from tvm_ext.rpc.config import LOOPBACK, Connection
from tvm_ext.rpc.session import DeviceError

_START_SECONDS, _STOP_SECONDS = 60, 5


class LocalServer:
    """Its key is random, so that other users of the machine cannot run code through it."""

    def __init__(self) -> None:
        key, pipe = secrets.token_hex(16), subprocess.PIPE
        command = [
            sys.executable,
            "-m",
            "tvm_ext",
            "serve",
            "--port=0",
            "--attached",
            "--json",
            "-q",
        ]
        with tempfile.TemporaryFile("w+") as log:
            process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=log, text=True, start_new_session=True
            )
            self.close = weakref.finalize(self, _stop, process)
            assert process.stdin and process.stdout
            print(key, file=process.stdin, flush=True)
            ready = select.select([process.stdout], [], [], _START_SECONDS)[0]
            port = json.loads((ready and process.stdout.readline()) or "{}").get("port")
            if port is None:
                self.close()
                log.seek(0)
                raise DeviceError(f"the local server did not start: {log.read()[-300:].strip()}")
        self.connection = Connection("server", LOOPBACK, port, key)


def _stop(process: "subprocess.Popen[str]") -> None:
    process.terminate()
    try:
        process.communicate(timeout=_STOP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
