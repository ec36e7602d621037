"""Tuning over real servers and a real tracker on loopback."""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import time

import onnx
import pytest
import samples
import servers
from graphs import Graph, skip_unless_usable
from processes import command_line
from tvm import tirx

import tvm_ext
from tvm_ext.options import records
from tvm_ext.schedules.common import naive
from tvm_ext.schedules.dsl.builder import Builder
from tvm_ext.tuning import layers, tuner


@pytest.fixture
def path(tmp_path):
    return tmp_path / "records.jsonl"


@pytest.fixture(scope="module")
def remote():
    with tvm_ext.connect("local-cpu") as remote:
        yield remote


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def upsampling(size=24):
    g = Graph(opset=17)
    x = g.input(g.normal(1, 8, size, size), [1, 8, "h", "w"])
    g.ConvTranspose(x, g.normal(8, 4, 4, 4), strides=[2, 2], name="up")
    return g


def test_trials_are_repeated_for_another_thread_count(path, remote):
    for threads in (1, 3):
        tvm_ext.tune(upsampling().model(), records=path, device=remote, trials=1, threads=threads)
    assert [(x["threads"], x["status"]) for x in lines(path)] == [
        (1, "confirmed"),
        (3, "confirmed"),
    ]
    with pytest.warns(UserWarning, match="thread count is 1, and this model's is 2"):
        remote.compile(upsampling().model(), records=path, threads=2)


def register(name, build, **options):
    tvm_ext.register(tvm_ext.Implementation("conv_transpose", name, build, **options))


def plain(problem, machine, choice):
    return naive.convolution(problem)


def test_a_slow_default_is_beaten_and_compiling_uses_the_winner(own_tables, remote, path):
    register("slow", plain)
    g = upsampling()
    result = tvm_ext.tune(
        g.model(), device=remote, records=path, trials=2, shapes={"x0": (1, 8, 64, 64)}
    )
    (layer,), (kernel,) = result.layers, g.kernels(records=path)
    assert [x["implementation"] for x in lines(path)] == ["slow", layer.implementation]
    assert (kernel.implementation, kernel.parameters) == (layer.implementation, layer.parameters)
    assert "tuning record" in kernel.reason and result.history[1] < result.history[0]
    assert result.tuned_ms < result.default_ms and "the whole model" in str(result)
    g.verify(records=path)


def test_winners_that_slow_the_whole_model_are_withdrawn(own_tables, remote, path, monkeypatch):
    register("slow", plain)
    monkeypatch.setattr(tuner, "in_turns", lambda *_: (2.0, 1.0))
    g = upsampling()
    result = tvm_ext.tune(g.model(), device=remote, records=path, trials=2)
    assert "withdrawn" in result.notes[0] and result.layers[0].implementation == "slow"
    assert g.kernels(records=path)[0].implementation == "slow"


def calling(function, *arguments):
    """An implementation whose kernel calls into the C library."""

    def build(problem, machine, choice):
        k = Builder()
        for spec in (*problem.inputs, problem.output):
            k.parameter("tensor", spec)
        k.emit(tirx.Evaluate(tirx.call_extern("int32", function, *arguments)))
        return k.finish()

    return build


def test_each_kind_of_bad_candidate_costs_one_trial(own_tables, remote, path, monkeypatch):
    monkeypatch.setattr(tuner, "_MIN_BUILD_SECONDS", 8)
    shifted = lambda problem, *_: naive.convolution(dataclasses.replace(problem, pads=(1, 1)))  # noqa: E731
    faults = {
        "its result is wrong": shifted,
        "ZeroDivisionError": lambda *_: 1 / 0,
        "the compiler crashed": lambda *_: os._exit(9),
        "was not built in 8 s": lambda *_: time.sleep(600),
        "the code crashed": calling("abort"),
        "a kernel hangs": calling("sleep", 600),
    }
    for n, build in enumerate(faults.values()):
        register(f"bad{n}", build, priority=200 - n)
    g = upsampling()
    result = tvm_ext.tune(g.model(), device=remote, records=path, trials=7, timeout=3)
    *failures, last = lines(path)
    for cause, record in zip(faults, failures, strict=True):
        assert record["status"] == "failed" and cause in record["error"]
    assert last["status"] == "confirmed" and result.layers[0].failed == len(faults)
    g.verify(records=path)


def test_identical_layers_are_tuned_once_and_the_largest_gets_most(remote, path):
    g = Graph()
    x = g.input(g.normal(200, 200))
    small = g.MatMul(g.input(g.normal(4, 4)), g.normal(4, 4))
    large = g.MatMul(g.MatMul(x, g.normal(200, 200), name="a"), g.normal(200, 200), name="b")
    result = tvm_ext.tune(g.model(small, large), device=remote, records=path, trials=5)
    assert [(x.nodes[1:], x.trials) for x in result.layers] == [([], 1), (["b"], 4)]


def test_a_small_budget_is_not_spent_on_defaults_alone():
    dearest_first = list(range(60))
    assert layers.affordable(dearest_first, 48) == dearest_first[:8]
    assert layers.affordable(dearest_first, 160) == dearest_first[:20]
    assert layers.affordable(dearest_first, 1000) == dearest_first


@pytest.mark.parametrize("device", ["local-opencl", "local-adreno"])
def test_on_opencl(device, path):
    skip_unless_usable("opencl")
    g, options = upsampling(8), {"shapes": {"x0": (1, 8, 8, 8)}}
    tvm_ext.tune(g.model(), device=device, records=path, trials=3, pin=True, **options)
    tried = {x["implementation"] for x in lines(path) if x["status"] != "failed"}
    assert len(tried) == 3  # one trial for each, before any has a second
    assert ("texture" in tried) == (device == "local-adreno")
    g.verify(target=device.removeprefix("local-"), records=path, **options)


def test_every_device_of_a_pool_is_used(tmp_path, path):
    logs = [tmp_path / f"{n}.log" for n in range(2)]
    with contextlib.ExitStack() as stack:
        port = stack.enter_context(servers.serve("--tracker")).port
        for log in logs:
            command = sys.executable, "-m", "tvm_ext", "serve", "--port=0", "--json", "--key=pool"
            file = stack.enter_context(log.open("w"))
            stack.enter_context(servers.running(*command, f"--join=127.0.0.1:{port}", stderr=file))
        device = servers.device_file(tmp_path, port, "tracker", "pool")
        tvm_ext.tune(samples.loss().model(), device=device, records=path, trials=5)
    assert all("serving 127.0.0.1" in log.read_text() for log in logs)
    assert len({x.candidate for x in records.Records(path) if x.status != "failed"}) == 5


def test_a_device_that_is_away_fails_no_candidate(tmp_path, path):
    device = servers.device_file(tmp_path, servers.free_port())
    with pytest.raises(tvm_ext.Error, match="refused the connection"):
        tvm_ext.tune(upsampling().model(), device=device, records=path, trials=3)
    assert not lines(path)


def test_a_killed_tuner_leaves_no_process_and_resumes(tmp_path, path):
    onnx.save(samples.einsum().model(), model := tmp_path / "m.onnx")
    words = ["tune", model, "--device=local-cpu", "--records", path, "--shape=x0=2,45,3,16"]
    process = subprocess.Popen([sys.executable, "-m", "tvm_ext", *words, "--time=5m", "-q"])
    try:
        servers.eventually(lambda: path.exists() and path.read_text().count("\n") >= 2, 120)
        children = servers.descendants(process.pid)
    finally:
        process.kill()
        process.wait()
    assert len(children) >= 3
    servers.eventually(lambda: all(map(servers.is_gone, children)))
    before = path.read_text()
    path.write_text(before + before[:40])
    done = command_line(*words, "--trials=2")
    assert "is cut short" in done.stderr and "best so far" in done.stderr
    assert "default ms" in done.stdout and "<svg" in path.with_suffix(".svg").read_text()
    with pytest.warns(UserWarning, match="cut short"):
        tried = [x.candidate for x in records.Records(path) if x.status != "withdrawn"]
    assert len(set(tried)) == len(tried) == before.count("\n") + 2
    assert "why: tuning record" in command_line("explain", model, "--records", path).stdout


def test_a_file_that_holds_something_else_is_left_alone(path):
    path.write_text("my notes\n")
    with pytest.raises(tvm_ext.Error, match="line 1 is not a tuning record"):
        tvm_ext.tune(upsampling().model(), records=path, trials=1)
    assert path.read_text() == "my notes\n"
