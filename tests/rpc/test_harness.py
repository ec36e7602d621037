"""Checking, running and timing over real servers and a real tracker."""

import contextlib
import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import psutil
import pytest
import pytorch_models
import samples
import servers
from graphs import BFLOAT16, Graph, assert_agrees
from processes import command_line

import tvm_ext


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    """A device file for two servers behind a tracker."""
    with contextlib.ExitStack() as stack:
        tracker = stack.enter_context(servers.serve("--tracker"))
        for _ in range(2):
            stack.enter_context(servers.serve("--join", f"127.0.0.1:{tracker.port}", "--key=pool"))
        yield servers.device_file(tmp_path_factory.mktemp("pool"), tracker.port, "tracker", "pool")


@pytest.fixture(scope="module", params=["local", "stock", "pool"])
def remote(request, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        device = request.getfixturevalue("pool") if request.param == "pool" else "local-cpu"
        if request.param == "stock":
            port = stack.enter_context(servers.stock_server()).port
            device = servers.device_file(tmp_path_factory.mktemp("stock"), port)
        yield stack.enter_context(tvm_ext.connect(device))


@pytest.mark.parametrize("operator", samples.OPERATORS)
def test_operator(remote, operator):
    g = samples.OPERATORS[operator]()
    model = remote.compile(g.model(), threads=2)
    assert_agrees(model.run(g.feeds), g.expected())
    assert 0 < model.time(g.feeds, seconds=0.01) < 1000
    assert remote.check(model, seed=1)


def test_a_kernels_error_comes_back_and_the_session_lives_on(remote):
    g = samples.loss()
    model = remote.compile(g.model())
    with pytest.raises(tvm_ext.Error, match=r"^node 'loss': target 21 .* is not ignored$"):
        model.run(g.feeds | {"x1": np.full((3, 500), 21)})
    assert_agrees(model.run(g.feeds), g.expected())


def test_every_kind_of_tensor_makes_the_trip(remote):
    g = Graph()
    arrays = [g.normal(3, 2, dtype=BFLOAT16), g.normal(4, 6)[::2].T, g.normal(0, 3), g.normal()]
    outputs = [g.Neg(g.input(array)) for array in arrays] + [g.Not(g.input([True, False]))]
    assert_agrees(remote.compile(g.model(*outputs)).run(g.feeds), g.expected(*outputs))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", pytorch_models.MODELS)
def test_example_model_through_the_tracker(pool, name, tmp_path):
    assert tvm_ext.check(pytorch_models.export(name, tmp_path), device=pool)


def test_eight_clients_share_two_servers(pool, tmp_path):
    g = samples.einsum()
    tvm_ext.compile(g.model()).save(tmp_path / "m.tvmx")

    def client(number):
        with tvm_ext.connect(pool) as remote:
            model, results = remote.load(tmp_path / "m.tvmx"), []
            for turn in range(5):
                x = np.full((2, 1 + number, 3, 16), 10 * number + turn, np.float32)
                results.append(set(model.run({"x0": x, "x1": np.ones_like(x)})[0].flat))
                remote.release()
            return results

    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(client, range(8)))
    assert results == [[{16 * (10 * n + turn)} for turn in range(5)] for n in range(8)]


def test_a_local_device_stops_its_server():
    g, before = samples.einsum(), set(servers.descendants(os.getpid()))
    with tvm_ext.connect("local-cpu") as remote:
        remote.compile(g.model()).run(g.feeds)
        started = set(servers.descendants(os.getpid())) - before
        assert started
    assert all(map(servers.is_gone, started))


def test_serve_binds_to_loopback_and_warns():
    with servers.serve(stderr=subprocess.PIPE) as server:
        (socket,) = psutil.Process(server.process.pid).net_connections()
        assert socket.laddr.ip == "127.0.0.1"
        assert b"can run any code" in server.process.stderr.readline()
        busy = command_line("serve", "--port", server.port, status=2)
        assert "cannot listen on 127.0.0.1" in busy.stderr


def test_the_commands(pool, tmp_path):
    g = samples.conv_transpose()
    onnx.save(g.model(), tmp_path / "m.onnx")
    np.savez(tmp_path / "in.npz", **g.feeds)

    def command(words):
        done = command_line(*words.split(), "--device", pool, "--json", cwd=tmp_path)
        return json.loads(done.stdout)

    command("compile m.onnx --no-source")
    assert command("run m.tvmx -i in.npz -o out.npz")["ms"] > 0
    assert_agrees(list(np.load(tmp_path / "out.npz").values()), g.expected())
    assert command("check m.tvmx -i in.npz --expected out.npz")["reference"] == "saved"
    assert command("check m.onnx")["passed"]
    assert command("bench m.onnx --rounds 1")["results"][0]["engines"]["tvm-ext"]["ms"] > 0
