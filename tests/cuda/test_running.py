"""A model on a CUDA device: its tensors, streams, graphs and errors."""

import shutil
import zipfile

import cuda_stand_in
import numpy as np
import onnx
import pytest
import tvm
import tvm_ffi
from cuda_stand_in import count
from graphs import Graph, assert_agrees, skip_unless_usable
from processes import command_line

import tvm_ext
from tvm_ext.bench.published import files, table


@pytest.fixture(autouse=True)
def on_cuda(monkeypatch):
    skip_unless_usable("cuda")
    monkeypatch.setattr(Graph, "target", "cuda")
    cuda_stand_in.for_children(monkeypatch)


def network():
    g = Graph()
    x = g.MatMul(g.input(g.normal(20, 32), ["rows", 32]), g.normal(32, 24))
    g.Softmax(g.Tanh(g.Concat(x, x, axis=0)))
    return g


def lookup():
    g = Graph()
    rows = g.Gather(g.normal(9, 12), g.input([1, 8, -2], ["n"]), name="lookup")
    g.SoftmaxCrossEntropyLoss(rows, g.input([0, 11, 3], ["n"]), name="loss")
    return g


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    skip_unless_usable("cuda")
    path = tmp_path_factory.mktemp("cuda") / "m.tvmx"
    network().compile(target={"kind": "cuda", "arch": "sm_80"}).save(path)
    return path


class Foreign:
    """Another library's tensor, which offers only DLPack."""

    def __init__(self, tensor):
        self.tensor, self.__dlpack_device__ = tensor, tensor.__dlpack_device__

    def __dlpack__(self, stream):
        self.stream = stream
        return self.tensor.__dlpack__()


def on_host(tensor):
    return tvm.runtime.from_dlpack(tensor).numpy()


def test_tensors_stay_on_the_device_and_on_the_callers_stream(saved):
    g, model, device = network(), tvm_ext.load(saved), tvm.cuda()
    given, stream = Foreign(tvm.runtime.tensor(g.feeds["x0"], device)), device.create_raw_stream()
    model.run({"x0": given})
    before = [count(name) for name in ("uploads", "downloads", "waits")]
    (result,) = model.run({"x0": given}, stream=stream)
    assert [count(name) for name in ("uploads", "downloads", "waits")] == before
    assert count("stream") == given.stream == stream
    model.run({"x0": tvm.runtime.tensor(-g.feeds["x0"], device)})
    assert_agrees([on_host(result)], g.expected())
    with pytest.raises(tvm_ext.Error, match="'x0' is float16, but the model takes float32"):
        model.run({"x0": tvm.runtime.empty((20, 32), "float16", device)})


def test_a_model_runs_on_the_gpu_that_it_is_given(saved):
    if not tvm.cuda(1).exist:
        pytest.skip("there is only one GPU")
    g, model = network(), tvm_ext.load(saved, gpu=1)
    for _ in range(4):
        assert_agrees(model.run(g.feeds), g.expected())
    (result,) = model.run({"x0": tvm.runtime.tensor(g.feeds["x0"], tvm.cuda(1))})
    assert result.device == tvm_ffi.device("cuda", 1)
    with pytest.raises(tvm_ext.Error, match="'x0' is on GPU 0, and the model on GPU 1"):
        model.run({"x0": tvm.runtime.tensor(g.feeds["x0"], tvm.cuda(0))})
    with pytest.raises(tvm_ext.Error, match="no cuda device with the number 99"):
        tvm_ext.load(saved, gpu=99).run(g.feeds)


def test_repeated_runs_replay_a_graph_that_other_runs_leave_alone(saved):
    g, model = network(), tvm_ext.load(saved)
    for rows in (20, 20, 20, 7, 20, 21, 20):
        g.feeds["x0"] = g.normal(rows, 32)
        launches, replays = count("launches"), count("graph launches")
        assert_agrees(model.run(g.feeds), g.expected())
    assert (count("launches") - launches, count("graph launches") - replays) == (0, 1)
    kept = [model.run({"x0": tvm.runtime.tensor(g.feeds["x0"], tvm.cuda())})[0] for _ in range(4)]
    expected = g.expected()
    model.run({"x0": g.normal(20, 32)})
    for tensor in kept:
        assert_agrees([on_host(tensor)], expected)
    assert model.time(g.feeds, 0.01) > 0


def test_a_model_with_computed_sizes_is_never_replayed():
    g = Graph()
    g.NonZero(g.input(np.float32([0, 1, 1, 0])))
    model = g.compile()
    for g.feeds["x0"] in np.float32([[0, 1, 1, 0]] * 4 + [[1, 1, 1, 0]]):
        assert_agrees(model.run(g.feeds), g.expected())


def test_bad_indices_are_reported_when_the_run_has_ended():
    g = lookup()
    model = g.verify()
    downloads = count("downloads")
    model.run(g.feeds)
    assert count("downloads") - downloads == 2  # the faults of both nodes, and the output
    for _ in range(3):
        with pytest.raises(tvm_ext.Error, match="'lookup': index 9 is outside an axis of size 9"):
            model.run({"x0": np.array([1, 9, 0]), "x1": np.array([0, 12, 0])})
        with pytest.raises(tvm_ext.Error, match="'loss': target 12 at flat index 1"):
            model.run(g.feeds | {"x1": tvm.runtime.tensor(np.array([0, 12, 0]), tvm.cuda())})
        assert_agrees(model.run(g.feeds), g.expected())


@pytest.mark.parametrize(
    ("setting", "value", "message"),
    [
        ("STAND_IN_DRIVER", "12040", "the NVIDIA driver supports CUDA 12.4, not 13"),
        ("STAND_IN_DEVICES", "0", "no cuda device was found"),
        ("STAND_IN_CAPABILITY", "75", "the model holds no code for this GPU"),
        ("LD_PRELOAD", "", "install an NVIDIA driver"),
    ],
)
def test_an_unfit_machine_gets_a_clear_error(saved, setting, value, message, monkeypatch):
    count("launches")
    monkeypatch.setenv(setting, value)
    assert message in command_line("run", saved, status=2).stderr


def test_running_out_of_device_memory(saved, monkeypatch):
    g, model = network(), tvm_ext.load(saved, memory_limit=1 << 40)
    with monkeypatch.context() as patch:
        patch.setenv("STAND_IN_MEMORY", str(count("bytes") + (1 << 20)))
        with pytest.raises(tvm_ext.Error, match="the GPU's memory ran out"):
            model.run({"x0": np.zeros((1 << 22, 32), np.float32)})
    assert_agrees(model.run(g.feeds), g.expected())


def test_over_rpc(tmp_path):
    (tmp_path / "gpu.toml").write_text(
        'version = 1\ntarget = "cuda"\n[connection]\nkind = "local"\n'
    )
    g = lookup()
    with tvm_ext.connect(tmp_path / "gpu.toml") as remote:
        model = remote.compile(g.model())
        assert_agrees(model.run(g.feeds), g.expected())
        with pytest.raises(tvm_ext.Error, match="'lookup': index 9 is outside"):
            model.run(g.feeds | {"x0": np.array([1, 9, 0])})


def test_explain_times_each_kernel(tmp_path):
    onnx.save(network().model(), tmp_path / "m.onnx")
    done = command_line("explain", "m.onnx", "--target", "cuda", "--profile", cwd=tmp_path)
    assert "tensor_cores" in done.stdout and "all kernels" in done.stdout


@pytest.mark.timeout(1800)
def test_piper_speaks_a_short_sentence():
    report = tvm_ext.check(files.path("piper"), "cuda", inputs=table.MODELS["piper"].inputs(1))
    assert report, report


@pytest.mark.skipif(not shutil.which("aarch64-linux-gnu-g++"), reason="needs a cross compiler")
def test_a_file_for_an_arm_host_links_without_a_setting_or_a_warning(tmp_path, capfd):
    g = Graph()
    g.Relu(g.input(g.normal(8)))
    target = '{"kind": "cuda", "host": {"kind": "llvm", "mtriple": "aarch64-linux-gnu"}}'
    tvm_ext.compile(g.model(), target).save(tmp_path / "orin.tvmx")
    assert "sm_50" not in capfd.readouterr().err
    with zipfile.ZipFile(tmp_path / "orin.tvmx") as archive:
        assert archive.read("program-0.so")[18] == 183  # ELF's number for aarch64
