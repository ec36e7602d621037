"""Each command, as a process: its output, its JSON and its exit status."""

import json

import numpy as np
import onnx
import pytest
from graphs import Graph, assert_agrees
from processes import ROOT, command_line


@pytest.fixture(scope="module")
def g():
    g = Graph(opset=17)
    x = g.input(g.normal(1, 8, 6, 6), ["n", 8, "h", "w"], name="image")
    g.Relu(g.ConvTranspose(x, g.normal(8, 4, 4, 4), strides=[2, 2], name="up"), name="act")
    return g


@pytest.fixture(scope="module")
def folder(g, tmp_path_factory):
    folder = tmp_path_factory.mktemp("with space")
    onnx.save(g.model(), folder / "m.onnx")
    np.save(folder / "image.npy", g.feeds["image"])
    np.save(folder / "double.npy", g.feeds["image"].astype(np.float64))
    np.save(folder / "flat.npy", g.feeds["image"].ravel())
    np.save(folder / "pickled.npy", np.array([{}]))
    (folder / "text.onnx").write_text("hello")
    command_line("compile", "m.onnx", cwd=folder)
    return folder


@pytest.mark.parametrize("model", ["m.onnx", "m.tvmx"])
def test_run(g, folder, model):
    done = command_line("run", model, "-i", "image.npy", "-o", "out.npz", "--json", cwd=folder)
    assert json.loads(done.stdout)["outputs"][0]["shape"] == [1, 4, 14, 14]
    assert_agrees(list(np.load(folder / "out.npz").values()), g.expected())


@pytest.mark.parametrize("model", ["m.onnx", "m.tvmx"])
def test_check(folder, model):
    done = command_line("check", model, "--shape", "image=3,8,5,9", cwd=folder)
    assert "float32[3, 4, 12, 20]: agrees" in done.stdout
    assert done.stdout.endswith("PASSED against the onnxruntime reference\n")
    assert "reference" in done.stderr


def test_check_exits_with_one_on_a_mismatch(folder):
    plugin = ROOT / "tests/wrong_implementation.py"
    done = command_line(
        "check",
        "m.onnx",
        "--plugin",
        plugin,
        "--json",
        "--failure-folder=" + str(folder),
        cwd=folder,
        status=1,
    )
    report = json.loads(done.stdout)
    assert not report["passed"]
    assert "elements differ" in report["outputs"][0]["fault"]
    saved = report["culprit"]["folder"]
    again = f"{saved}/model.onnx", "-i", f"{saved}/test_data_set_0", *report["culprit"]["options"]
    command_line("check", *again, "--no-locate", status=1)


def test_explain_with_a_profile(folder):
    arguments = "explain", "m.onnx", "--profile", "--force", "up=spatial_lanes"
    (kernel,) = json.loads(command_line(*arguments, "--json", cwd=folder).stdout)["kernels"]
    assert (kernel["nodes"], kernel["implementation"]) == (["up", "act"], "spatial_lanes")
    assert kernel["timing"]["ms"] > 0 < kernel["timing"]["share_of_limit"] <= 1
    text = command_line("explain", "m.onnx", "--profile", cwd=folder).stdout
    assert all(words in text for words in ("why: highest priority", "not naive: lower", "of limit"))


def test_a_trace_counts_the_multiplications_that_winograd_makes(tmp_path):
    g = Graph()
    x = g.Conv(g.input(g.normal(1, 32, 24, 24)), g.normal(32, 32, 3, 3), pads=[1] * 4, name="layer")
    g.Transpose(x, perm=[0, 3, 2, 1], name="turn")
    onnx.save(g.model(), tmp_path / "m.onnx")
    command_line("explain", "m.onnx", "--force", "conv=winograd", "--trace", "t.json", cwd=tmp_path)
    layer, turn = json.loads((tmp_path / "t.json").read_text())
    assert (layer["name"], turn["name"], turn["ts"]) == ("layer", "transpose at turn", layer["dur"])
    rows, columns = (layer["args"]["parameters"][f"outputs{n}"] for n in range(2))
    products = 32 * 32 * (rows + 2) * (columns + 2) * (24 / rows) * (24 / columns)
    assert layer["args"]["gflops"] * layer["dur"] * 1e3 == pytest.approx(2 * products)
    assert turn["args"]["gbps"] * turn["dur"] * 1e3 == pytest.approx(2 * 4 * 32 * 24 * 24)


def test_bench_of_a_model_beside_stock_tvm(folder):
    done = command_line("bench", "m.onnx", "--peers", "tvm,pytorch", "--rounds", "1", cwd=folder)
    header, row = done.stdout.splitlines()[:2]
    assert header.split()[:4] == ["tvm-ext", "ms", "tvm", "ms"]
    assert all(float(ms) > 0 for ms in row.split()[1:3])


def test_bench_of_concurrent_callers(folder):
    arguments = "m.onnx", "--peers=onnxruntime,openvino", "--callers=3", "--rounds=1", "--json"
    data = json.loads(command_line("bench", *arguments, cwd=folder).stdout)
    assert data["callers"] == 3
    assert [x["ms"] > 0 for x in data["results"][0]["engines"].values()] == [True] * 3


def test_bench_of_workloads_beside_every_peer():
    only = "texture-6,ce-imagenet,chain"
    data = json.loads(command_line("bench", "--only", only, "--rounds", "1", "--json").stdout)
    assert set(data["geometric_means"]) == {"conv_transpose", "einsum", "loss"}
    for result in data["results"]:
        engines = result["engines"]
        ours = engines.pop("tvm-ext")
        assert ours["compile_seconds"] > 0 < ours["peak_bytes"]
        assert list(engines) == ["onnxruntime", "openvino", "pytorch"]
        assert result["speedup"] == min(x["ms"] for x in engines.values() if x["ms"]) / ours["ms"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("check absent.onnx", "absent.onnx: no such file"),
        ("compile text.onnx", "text.onnx: is not an ONNX model"),
        ("compile m.onnx -o m.onnx", "is one of the files being read"),
        ("compile m.onnx -o absent/m.tvmx", "the folder absent does not exist"),
        ("explain m.tvmx", "looks like a compiled model"),
        ("run m.tvmx -i imgae=image.npy", "did you mean 'image'"),
        ("run m.tvmx -i double.npy", "input 'image' is float64, but the model takes float32"),
        ("run m.tvmx -i flat.npy", "has shape [288], but the model takes [n, 8, h, w]"),
        ("run m.tvmx -i pickled.npy", "pickled.npy: cannot be read"),
        ("run m.tvmx -i text.onnx", "is not a NumPy .npy or .npz file"),
        ("check m.onnx --shape image=1,7,2,2", "the model takes [n, 8, h, w]"),
        ("compile m.onnx --force conv_transpose=niave", "did you mean 'naive'"),
        ("run m.tvmx --bogus", "unrecognized arguments: --bogus"),
        ("run m.tvmx -o out.npy", "must be a .npz file"),
        ("check m.tvmx -i image.npy --shape image=2,8,6,6", "a shape other than"),
        ("check m.onnx --target local-cpu", "is a device, not a target"),
        ("bench --only matmull", "did you mean 'matmul'"),
    ],
)
def test_bad_input_gets_one_message(folder, arguments, message):
    done = command_line(*arguments.split(), "-q", "--json", cwd=folder, status=2)
    assert message in json.loads(done.stdout)["error"]
    assert len(done.stderr.splitlines()) == 1


def test_bench_times_a_peer_beside_a_rougher_precision(tmp_path):
    g = Graph()
    x = g.input(g.normal(1, 256, 300))
    for _ in range(6):
        x = g.Conv(x, g.normal(256, 256, 3) / 32, pads=[1, 1])
    onnx.save(g.model(), tmp_path / "m.onnx")
    flags = "--precision=int16", "--peers=onnxruntime", "--rounds=1", "--json"
    (result,) = json.loads(command_line("bench", "m.onnx", *flags, cwd=tmp_path).stdout)["results"]
    assert [x["fault"] for x in result["engines"].values()] == ["", ""]
