"""`Model.run`: what it accepts, what it hands back, and from where it may be called."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from graphs import Graph, assert_agrees
from processes import python

import tvm_ext
from tvm_ext.runtime import arrays


@pytest.fixture(scope="module")
def g():
    g = Graph()
    x = g.input(g.normal(2, 8, 300), ["n", 8, "length"], name="audio")
    y = g.ConvTranspose(g.Sin(x), g.normal(8, 8, 4), strides=[2], pads=[1, 1])
    g.Mul(g.Concat(y, x, axis=2), g.input(g.normal(2, 1, 1), ["n", 1, 1], name="gain"))
    return g


@pytest.fixture(scope="module")
def model(g):
    return g.verify()


def shifted(array, offset):
    """A copy at `offset` bytes from a 64-byte boundary."""
    memory = np.zeros(array.nbytes + 128, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, memory, -memory.ctypes.data % 64 + offset)
    copy[...] = array
    return copy


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


FORMS = {
    "unaligned": lambda x: shifted(x, 4),
    "odd address": lambda x: shifted(x, 1),
    "read-only": read_only,
    "column-major": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, -1)[..., ::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
}


@pytest.mark.parametrize("form", FORMS)
def test_any_layout_of_input(g, model, form):
    feeds = {name: FORMS[form](x) for name, x in g.feeds.items()}
    assert_agrees(model.run(feeds), g.expected())
    np.testing.assert_array_equal(feeds["audio"], g.feeds["audio"])


@pytest.mark.parametrize("form", ["unaligned", "read-only"])
def test_contiguous_inputs_are_used_in_place(g, form):
    array = FORMS[form](g.feeds["audio"])
    assert arrays.to_array(arrays.to_tensor(array)).ctypes.data == array.ctypes.data


def test_outputs_outlive_later_runs(g, model):
    first = model.run(g.feeds)
    for _ in range(3):
        model.run({name: x + 1 for name, x in g.feeds.items()})
    assert_agrees(first, g.expected())


def test_a_dropped_output_is_reused_by_the_next_run():
    g = Graph()
    model = g.verify(g.Relu(g.input(g.normal(999, 1001))))
    assert len({model.run(g.feeds)[0].ctypes.data for _ in range(4)}) == 1


def test_outputs_share_no_memory():
    g = Graph()
    x = g.input(g.normal(2, 3))
    y = g.Relu(x)
    outputs = x, g.Flatten(x, axis=0), y, g.Identity(y), g.Flatten(y), g.Identity(g.normal(2))
    model = g.verify(*outputs)
    results = [g.feeds[x], *model.run(g.feeds), *model.run(g.feeds)]
    assert not any(np.shares_memory(a, b) for n, a in enumerate(results) for b in results[:n])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"audoi": 0}, "no input called 'audoi': did you mean 'audio'"),
        ({"gain": None}, r"no value was given for the input gain: float32\[n, 1, 1\]"),
        ({"gain": np.ones((2, 1, 1))}, "input 'gain' is float64, but the model takes float32"),
        ({"audio": np.ones((2, 7, 5), "f")}, r"\[2, 7, 5\], but the model takes \[n, 8, length\]"),
        ({"audio": np.ones((2, 8), "f")}, r"input 'audio' has shape \[2, 8\]"),
        ({"gain": np.ones((3, 1, 1), "f")}, "and n is 2 in input 'audio'"),
    ],
)
def test_wrong_input(g, model, change, message):
    with pytest.raises(tvm_ext.Error, match=message):
        model.run({name: x for name, x in (g.feeds | change).items() if x is not None})


def test_pinned_shapes(g):
    model = g.verify(shapes={"audio": (2, 8, 300)})
    assert [port.shape for port in model.inputs] == [(2, 8, 300), (2, 1, 1)]
    with pytest.raises(tvm_ext.Error, match=r"the model takes \[n, 8, length\]"):
        tvm_ext.compile(g.model(), shapes={"audio": (2, 9, 300)})


def test_the_thread_count_does_not_change_the_result(g):
    model, results = g.verify(threads=1), []
    for model.threads in (1, 2, 1000):
        results.append(model.run(g.feeds)[0].tobytes())
    assert len(set(results)) == 1
    with pytest.raises(tvm_ext.Error, match="threads must be a positive integer"):
        model.threads = 0


def test_calls_from_several_threads(g, model):
    feeds = [g.feeds | {"audio": g.normal(2, 8, 200 + n)} for n in range(200)]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(model.run, feeds))
    for inputs, (result,) in zip(feeds, results):
        np.testing.assert_array_equal(result, model.run(inputs)[0])


def test_call_from_a_forked_worker(g, model):
    (expected,) = model.run(g.feeds)
    worker = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_array_equal(model.run(g.feeds)[0], expected), daemon=True
    )
    worker.start()
    worker.join(30)
    worker.kill()
    assert worker.exitcode == 0


def test_memory_limit(g):
    model = tvm_ext.compile(g.model(), memory_limit=1 << 20)
    model.run(g.feeds)
    with pytest.raises(tvm_ext.Error, match=r"needs [\d.]+ MiB, over the memory limit of 1.0 MiB"):
        model.run(g.feeds | {"audio": g.normal(2, 8, 5000)})


def test_an_absurd_output_is_refused_before_it_is_allocated():
    g = Graph()
    g.ConvTranspose(g.input(g.normal(1, 1, 2, 2)), g.normal(1, 1, 1, 1), pads=[-(10**9)] * 4)
    with pytest.raises(tvm_ext.Error, match="over the memory limit"):
        g.run()


def test_ten_thousand_runs_at_varying_sizes_do_not_grow_memory(model, tmp_path):
    model.save(tmp_path / "m.tvmx")
    code = """
        import resource, sys, numpy as np, tvm_ext
        model, random = tvm_ext.load(sys.argv[1], threads=1), np.random.default_rng(0)
        def resident_after(runs):
            for length in random.integers(1, 3000, runs):
                model.run({"audio": np.ones((1, 8, length), "f"), "gain": np.ones((1, 1, 1), "f")})
            return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
        print(-resident_after(1000) + resident_after(10_000))
    """
    assert int(python(code, tmp_path / "m.tvmx")) < 2 << 20
