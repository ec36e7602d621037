"""What is known of a CUDA kernel's speed with no GPU: resources, loops and bank conflicts."""

import json

import cuda_stand_in
import onnx
import pytest
from graphs import Graph, kernels, skip_unless_usable
from processes import command_line

import tvm_ext
from tvm_ext.bench import workloads
from tvm_ext.bundle import variants
from tvm_ext.compiler.driver import Job
from tvm_ext.explain import machine_code
from tvm_ext.frontend.onnx import onnx_file
from tvm_ext.hardware import nvidia
from tvm_ext.passes import notes
from tvm_ext.verify.reference.inputs import generate

pytestmark = pytest.mark.usefixtures("cuda_compiler")
STANDARD = {workload.name: workload for workload in workloads.select("standard")}
# The least share of tensor instructions in a main loop, in percent. In float16, attention-scores
# takes one step, and has no loop.
SHARES = {
    "texture-1": {"float32": 35, "float16": 30},
    "texture-2": {"float32": 35, "float16": 28},
    "texture-3": {"float32": 16, "float16": 9},
    "texture-4": {"float32": 35, "float16": 32},
    "dcgan-first": {"float32": 25, "float16": 12},
    "dcgan-rgb": {"float32": 13, "float16": 9},
    "unet-up": {"float32": 20, "float16": 35},
    "vocoder-1d": {"float32": 35, "float16": 25},
    "inverse-stft": {"float32": 20, "float16": 10},
    "volume-3d": {"float32": 17, "float16": 9},
    "matmul": {"float32": 25, "float16": 35},
    "attention-scores": {"float32": 25},
    "attention-values": {"float32": 25, "float16": 28},
    "mask-head": {"float32": 20, "float16": 28},
    "coupled-cluster": {"float32": 21, "float16": 27},
    "bilinear": {"float32": 20, "float16": 32},
}


def for_gpu(architecture):
    return {"kind": "cuda", "arch": architecture}


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("form", ["float32", "float16"])
@pytest.mark.parametrize("name", STANDARD)
def test_a_standard_workload_is_lean(name, form, architecture, monkeypatch):
    model = variants.in_form(STANDARD[name].model(), form)
    job = Job(model, for_gpu(architecture))
    lowered = job.lower(job.signature)
    found = machine_code.launches(lowered, job.target)
    for note in notes.listed(lowered):
        assert found[note.function]
        for launch in found[note.function]:
            assert (launch.spilled_bytes, launch.resident >= 2) == (0, True), launch
    share = max(machine_code.tensor_share(x.main_loop) for each in found.values() for x in each)
    assert 100 * share >= SHARES.get(name, {}).get(form, 0)
    if STANDARD[name].family == "loss":
        return  # its last kernel needs every block of its first
    assert bank_conflicts(model, architecture, monkeypatch) == 0


@pytest.mark.parametrize("name", ["matmul", "attention-scores", "texture-2", "dcgan-first"])
def test_plain_multiply_adds_have_no_bank_conflicts(name, monkeypatch):
    assert bank_conflicts(STANDARD[name].model(), "sm_86", monkeypatch) == 0


def bank_conflicts(model, architecture, monkeypatch):
    skip_unless_usable("cuda")
    before = cuda_stand_in.count("bank conflicts")
    monkeypatch.setenv("STAND_IN_CAPABILITY", architecture[3:])
    monkeypatch.setenv("STAND_IN_BLOCKS", "2")
    compiled = tvm_ext.compile(model, for_gpu(architecture), cache=False)
    compiled.run(generate(onnx_file.signature(model), model, {}))
    return cuda_stand_in.count("bank conflicts") - before


def test_explain_shows_each_launch(tmp_path):
    g = Graph()
    g.MatMul(g.input(g.normal(512, 512)), g.input(g.normal(512, 512)))
    onnx.save(g.model(), tmp_path / "m.onnx")
    arguments = "explain", "m.onnx", "--target", json.dumps(for_gpu("sm_80"))
    (kernel,) = json.loads(command_line(*arguments, "--json", cwd=tmp_path).stdout)["kernels"]
    launch, tile = kernel["launches"][0], kernel["parameters"]
    # Three products, each of 16 by 8 sums and 8 terms.
    instructions = 3 * 2 * tile["rows"] * tile["columns"] * tile["slice"] // 8
    assert launch["main_loop"]["HMMA"] == instructions // tile["warps"]
    assert launch["threads"] == 32 * tile["warps"]
    assert launch["shared_bytes"] >= 4 * 16 * (tile["rows"] + tile["columns"]) * tile["slice"] * 2
    text = command_line(*arguments, cwd=tmp_path).stdout
    assert f"{launch['registers']} registers" in text and "% on tensor cores" in text


@pytest.mark.parametrize(
    ("capability", "needs", "blocks"),
    [
        (80, (256, 32, 0), 8),
        (80, (256, 33, 0), 6),
        (80, (128, 168, 48 << 10), 3),
        (80, (128, 169, 48 << 10), 2),
        (80, (128, 64, 82 << 10), 1),
        (86, (256, 32, 0), 6),
        (75, (256, 64, 32 << 10), 2),
    ],
)
def test_the_blocks_that_a_multiprocessor_holds(capability, needs, blocks):
    assert nvidia.generation(capability).resident(*needs) == blocks


@pytest.mark.parametrize(
    ("architecture", "precision", "implementation"),
    [
        ("sm_80", "split", "tensor_cores"),
        ("sm_90", "split", "tensor_cores"),
        ("sm_86", "split", "tiled"),
        ("sm_89", "split", "tiled"),
        ("sm_120", "split", "tiled"),
        ("sm_89", "tf32", "tensor_cores"),
    ],
)
def test_float32_is_split_only_where_three_products_beat_one(
    architecture, precision, implementation
):
    (kernel,) = kernels(STANDARD["matmul"].model(), for_gpu(architecture), precision=precision)
    assert kernel.implementation == implementation
