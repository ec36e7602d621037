"""Small runs that are repeated without the virtual machine give what the machine gives."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
import pytest
from graphs import assert_agrees

import tvm_ext
from tvm_ext.runtime import reruns
from tvm_ext.runtime.program import Program
from tvm_ext.verify.reference.ort import onnx_runtime

GRAPHS = {
    "plain": "y = Softmax(x) z = Identity(x)",
    "branch": """s = ReduceSum<keepdims = 0>(x) c = Greater(s, three) z = Neg(x) y = If(c)
        <then_branch = a () => (float[] p) { p = Tanh(x) },
         else_branch = b () => (float[] q) { q = Concat<axis = 0>(x, z) }>""",
    "computed size": "c = Greater(x, three) y = Compress(x, c) z = Exp(y)",
    "loop": """m = ReduceMax<keepdims = 0>(x) k = Cast<to = 7>(m) z = Abs(x) y = Loop(k, go, x)
        <body = b (int64 i, bool c, float[] a) => (bool d, float[] e)
        { d = Identity(c) e = Sin(a) }>""",
    "index": "i = Cast<to = 7>(x) y = Gather(x, i) z = Neg(y)",
}


@pytest.fixture
def machine_runs(monkeypatch):
    made, run = [], Program.run
    monkeypatch.setattr(Program, "run", lambda *x: made.append(1) or run(*x))
    monkeypatch.setattr(reruns, "_MAX_SECONDS", 60)  # however busy the machine is
    return made


def both(body):
    header = '<ir_version: 9, opset_import: ["": 18]> g (float[n] x) => (float[] y, float[] z)'
    proto = onnx.parser.parse_model(f"{header} <float three = {{3}}, bool go = {{1}}> {{ {body} }}")
    return tvm_ext.compile(proto), onnx_runtime(proto.SerializeToString(), 1)


def calls(count, seed=0):
    """Mostly alike in what decides branches and sizes, and now and then not."""
    random = np.random.default_rng(seed)
    for n in range(count):
        x = random.uniform(0, 0.2, 12).astype("f")[::2]
        x[0] += 4 if n % 23 == 22 else 1
        yield {"x": x[: 5 if n % 50 == 49 else 6]}


@pytest.mark.parametrize("name", GRAPHS)
def test_each_run_follows_its_own_inputs(name, machine_runs):
    model, peer = both(GRAPHS[name])
    kept = [(model.run(x), peer(x)) for x in calls(200)]
    for ours, theirs in kept:
        assert_agrees(ours, theirs)
    assert len(machine_runs) < 40


def test_wrong_inputs_are_still_named(machine_runs):
    model, peer = both(GRAPHS["index"])
    for feeds in calls(20):
        model.run(feeds)
    x = feeds["x"]
    for wrong, message in (
        ({"x": x + 9}, "Gather|'y'"),
        ({"x": x, "w": x}, "'w'"),
        ({}, "input x"),
    ):
        with pytest.raises(tvm_ext.Error, match=message):
            model.run(wrong)
    assert_agrees(model.run(feeds), peer(feeds))


def test_threads_do_not_share_a_recording(machine_runs):
    model, peer = both(GRAPHS["branch"])

    def work(seed):
        for feeds in calls(300, seed):
            assert_agrees(model.run(feeds), peer(feeds))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))


def test_random_numbers_are_drawn_anew(machine_runs):
    model, _ = both("y = RandomNormalLike(x) z = Neg(y)")
    assert len({model.run(x)[0][0] for x in calls(30)}) == 30
