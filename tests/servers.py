"""Real servers and trackers on loopback, and device files that lead to them."""

import contextlib
import json
import signal
import socket
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil


@contextlib.contextmanager
def running(*command, **options):
    """A process that prints its port as JSON, and is gone afterwards with all its children."""
    process = subprocess.Popen([str(x) for x in command], stdout=subprocess.PIPE, **options)
    try:
        yield SimpleNamespace(process=process, port=json.loads(process.stdout.readline())["port"])
    finally:
        left = descendants(process.pid)
        process.send_signal(signal.SIGTERM)
        process.wait(20)
        for child in left:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        process.stdout.close()


def serve(*arguments, **options):
    command = sys.executable, "-m", "tvm_ext", "serve", "--port=0", "--json", "-q"
    return running(*command, *arguments, **options)


def stock_server():
    code = """
import os, sys, time
os.environ["TVM_USE_RUNTIME_LIB"] = "1"
sys.modules["torch"] = None
from tvm.rpc import server
port = int(sys.argv[1])
state = server.PopenRPCServerState("127.0.0.1", port, port + 100, silent=True)
print('{"port": %d}' % state.port, flush=True)
time.sleep(300)
"""
    return running(sys.executable, "-c", code, free_port())


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def descendants(pid):
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.NoSuchProcess:
        return []


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
    return result


def device_file(folder, port, kind="server", key="", connect=60, run=60, top='target = "cpu"'):
    path = folder / f"device-{port}-{key}.toml"
    path.write_text(
        f'version = 1\n{top}\n[connection]\nkind = "{kind}"\nport = {port}\nkey = "{key}"\n'
        f"[timeouts]\nconnect = {connect}\nrun = {run}\n"
    )
    return path
