"""Each way in which a device can fail ends in time, with its cause and no process left behind."""

import contextlib
import socket
import subprocess
import sys
import threading
import time

import pytest
import samples
import servers
from graphs import assert_agrees
from tvm import tirx

import tvm_ext
from tvm_ext.schedules.dsl.builder import Builder


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A sound model, one whose kernel never returns, and one whose kernel crashes."""
    from tvm_ext.strategies import table

    def calling(function):
        def build(problem, machine, choice):
            k = Builder()
            for spec in (*problem.inputs, problem.output):
                k.parameter("tensor", spec)
            k.emit(tirx.Evaluate(tirx.call_extern("int32", function)))
            return k.finish()

        return tvm_ext.Implementation("einsum", function, build)

    folder, model = tmp_path_factory.mktemp("models"), samples.einsum().model()
    tvm_ext.compile(model).save(folder / "sound")
    for function in ("pause", "abort"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(table._TABLES, "einsum", [calling(function)])
            tvm_ext.compile(model).save(folder / function)
    return folder


def run(device, path):
    with tvm_ext.connect(device) as remote:
        return remote.load(path).run(samples.einsum().feeds)


@contextlib.contextmanager
def fails(cause, within):
    start = time.monotonic()
    with pytest.raises(tvm_ext.Error, match=cause):
        yield
    assert time.monotonic() - start < within + 10


def assert_idle_and_sound(server, device, saved):
    servers.eventually(lambda: all(map(servers.is_gone, servers.descendants(server.process.pid))))
    assert_agrees(run(device, saved / "sound"), samples.einsum().expected())


@pytest.mark.parametrize("kind", ["server", "tracker"])
def test_refused_connection(saved, tmp_path, kind):
    port = servers.free_port()
    with fails(f"the {kind} at 127.0.0.1:{port} refused the connection", 0):
        run(servers.device_file(tmp_path, port, kind, "key"), saved / "sound")


def test_unknown_key_and_wrong_kind(saved, tmp_path):
    with (
        servers.serve("--tracker") as tracker,
        servers.serve("--join", f"127.0.0.1:{tracker.port}", "--key=pool"),
        servers.serve("--key=board") as server,
    ):
        with fails("has no server with the key 'pol': did you mean 'pool'", 2):
            run(servers.device_file(tmp_path, tracker.port, "tracker", "pol"), saved / "sound")
        with fails("does not have the key 'bored'", 0):
            run(servers.device_file(tmp_path, server.port, key="bored"), saved / "sound")
        with fails("not a tracker", 0):
            run(servers.device_file(tmp_path, server.port, "tracker", "board"), saved / "sound")
        with fails("not .*an RPC server", 0):
            run(servers.device_file(tmp_path, tracker.port), saved / "sound")


@pytest.mark.parametrize("kind", ["server", "tracker"])
def test_busy_server(saved, tmp_path, kind):
    with contextlib.ExitStack() as stack:
        join = []
        if kind == "tracker":
            tracker = stack.enter_context(servers.serve("--tracker"))
            join = ["--join", f"127.0.0.1:{tracker.port}"]
        server = stack.enter_context(servers.serve("--key=one", *join))
        port = tracker.port if join else server.port
        patient = tvm_ext.device(servers.device_file(tmp_path, port, kind, "one"))
        with tvm_ext.connect(patient) as first:
            first.load(saved / "sound").run(samples.einsum().feeds)
            with fails("in 1 s: .*busy", 1):
                run(servers.device_file(tmp_path, port, kind, "one", connect=1), saved / "sound")
        assert_idle_and_sound(server, patient, saved)


@pytest.mark.parametrize("start", [servers.serve, servers.stock_server], ids=["ours", "stock"])
def test_kernel_that_hangs(saved, tmp_path, start):
    with start() as server:
        with fails("did not finish running the model in 2 s: a kernel hangs", 2):
            run(servers.device_file(tmp_path, server.port, run=2), saved / "pause")
        assert_idle_and_sound(server, servers.device_file(tmp_path, server.port), saved)


def test_the_server_survives_a_crash_and_a_stranger(saved, tmp_path):
    with servers.serve() as server:
        device = servers.device_file(tmp_path, server.port)
        with fails("closed the connection while running the model: .*crashed", 0):
            run(device, saved / "abort")
        for greeting in (b"GET / HTTP/1.0\r\n\r\n", b"\x71\xf2\x0f\x00\x00\x00\x00\x00"):
            with socket.create_connection(("127.0.0.1", server.port)) as stranger:
                stranger.sendall(greeting)
        assert_idle_and_sound(server, device, saved)


def test_server_killed_mid_run(saved, tmp_path):
    with servers.serve() as server:
        sessions = []

        def kill():
            sessions.extend(servers.eventually(lambda: servers.descendants(server.process.pid)))
            time.sleep(0.5)
            server.process.kill()

        threading.Thread(target=kill).start()
        with fails("closed the connection while .*: it was stopped", 1):
            run(servers.device_file(tmp_path, server.port), saved / "pause")
        servers.eventually(lambda: all(map(servers.is_gone, sessions)))


def test_a_killed_client_takes_its_local_server_with_it(saved):
    code = f"""
import numpy as np, tvm_ext
x = np.ones((2, 1, 3, 16), "f")
tvm_ext.connect("local-cpu").load({str(saved / "pause")!r}).run({{"x0": x, "x1": x}})
"""
    with subprocess.Popen([sys.executable, "-c", code]) as client:
        try:
            servers.eventually(lambda: len(servers.descendants(client.pid)) == 3, 100)
            started = servers.descendants(client.pid)
        finally:
            client.kill()
    servers.eventually(lambda: all(map(servers.is_gone, started)))


def test_missing_cross_compiler(tmp_path):
    top = 'target = { kind = "llvm", mtriple = "aarch64-linux-gnu" }\ncross_compiler = "absent-g++"'
    with fails(r"the cross compiler 'absent-g\+\+' was not found", 0):
        tvm_ext.check(samples.einsum().model(), device=servers.device_file(tmp_path, 1, top=top))


def test_a_model_for_another_machine_is_not_sent(saved):
    with fails("compiled for .* and the device is aarch64", 0):
        run("aarch64-board", saved / "sound")
