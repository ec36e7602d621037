"""The OpenCL runtime, CUDA's machine code, and what happens without a GPU."""

import json
import os
import re
import shutil
import sys
import zipfile
from types import SimpleNamespace

import cases
import numpy as np
import onnx
import pytest
import pytorch_models
import samples
import tvm
import tvm_ffi
from graphs import Graph, skip_unless_usable
from processes import ROOT, command_line, execute, python

import tvm_ext
from tvm_ext.bench import workloads
from tvm_ext.compiler.codegen import Build
from tvm_ext.compiler.driver import Job
from tvm_ext.hardware import nvcc
from tvm_ext.options import Options
from tvm_ext.passes.fuse.choosing import holds, target_key
from tvm_ext.passes.lower import storage
from tvm_ext.runtime import gpus, plugin


@pytest.fixture
def opencl():
    skip_unless_usable("opencl")


def device_module(model, target, force=None):
    job = Job(model, target, Options(force))
    final = storage.to_virtual_machine(job.lower(job.signature), is_gpu=True)
    (module,) = Build(final, job.target, ()).device_modules()
    return module


@pytest.mark.parametrize("limit", ["name", "kernel", "device"])
def test_a_device_with_small_work_groups(opencl, limit, tmp_path):
    """A name has the device asked first. TVM's own target finds out when a kernel is refused."""
    if "pocl" not in gpus.describe("opencl")["version"].lower():
        pytest.skip("only PoCL can be told to allow less")
    g = Graph()
    g.Softmax(g.MatMul(g.input(g.normal(64, 64)), g.normal(64, 64)))
    onnx.save(g.model(), tmp_path / "m.onnx")
    code = """
        import json, tvm_ext
        from tvm_ext.runtime.model import target_of
        path, limit = sys.argv[1:]
        threads = lambda: json.loads(target_of(model))["max_num_threads"]
        if limit == "device":
            with tvm_ext.connect("local-opencl") as remote:
                model = remote.compile(path)
                print(threads(), bool(remote.check(model)), threads())
        else:
            model = tvm_ext.compile(path, "opencl" if limit == "name" else {"kind": "opencl"})
            print(threads(), bool(tvm_ext.check(model)), threads())
    """
    small = os.environ | {"POCL_MAX_WORK_GROUP_SIZE": "128"}
    expected = "256 True 64\n" if limit == "kernel" else "128 True 128\n"
    assert python(code, tmp_path / "m.onnx", limit, env=small) == expected


def test_only_the_name_of_a_device_that_is_a_cpu_gets_its_kernels(opencl):
    if not gpus.describe("opencl")["is_cpu"]:
        pytest.skip("the OpenCL device is no CPU")
    g = Graph()
    g.MatMul(g.input(g.normal(64, 64)), g.normal(64, 64))
    named = ["opencl", "adreno", {"kind": "opencl"}]
    assert [g.kernels(target=x)[0].implementation for x in named] == [
        "private_tiles",
        "tiled",
        "tiled",
    ]
    made_for, used_for = (target_key(Job(g.model(), x).target) for x in named[::2])
    assert holds(SimpleNamespace(target=made_for, threads=None), used_for, None)


def test_tvms_own_calls_work_with_nothing_but_the_package_installed(opencl):
    code = """
        import numpy as np, tvm
        from tvm import relax
        x = relax.Var("x", relax.TensorType([8], "float32"))
        bb, device = relax.BlockBuilder(), tvm.opencl(0)
        with bb.function("main", [x]):
            bb.emit_func_output(relax.op.add(x, x))
        vm = relax.VirtualMachine(tvm.compile(bb.get(), "opencl"), device)
        ones = tvm.runtime.tensor(np.ones(8, "f"), device)
        print(vm["main"](ones).numpy().sum(), vm.time_evaluator("main", device)(ones).mean > 0)
    """
    assert python(code) == "16.0 True\n"


@pytest.mark.parametrize("scope", ["global", "global.texture", "global.texture-weight"])
def test_copies_in_and_out_of_each_scope(opencl, scope):
    array = Graph().normal(2, 3, 5, 7, 4)
    tensor = tvm.runtime.tensor(array, tvm.opencl(0), mem_scope=scope)
    np.testing.assert_array_equal(tensor.copyto(tvm.opencl(0)).numpy(), array)


def test_modules_are_stored_in_tvms_own_format(opencl, monkeypatch):
    ours = device_module(samples.einsum().model(), "opencl")
    monkeypatch.setenv("TVM_COMPILE_FORCE_FALLBACK", "1")
    theirs = device_module(samples.einsum().model(), "opencl")
    assert ours.is_runnable() and not theirs.is_runnable()
    assert plugin.native().saved(ours) == plugin.native().saved(theirs)


def test_a_kernel_that_does_not_build(opencl):
    tvm.register_global_func("tvm_callback_opencl_postproc", lambda source, _: f"{source} oops")
    try:
        model = tvm_ext.compile(samples.einsum().model(), "opencl")
    finally:
        tvm_ffi.remove_global_func("tvm_callback_opencl_postproc")
    with pytest.raises(tvm_ext.Error, match=r"cannot build the kernel einsum.*oops"):
        model.run(samples.einsum().feeds)


def test_an_exhausted_device(opencl):
    with pytest.raises(RuntimeError, match=r"allocating \d+ bytes failed: .*out of memory"):
        tvm.runtime.empty([1 << 42], "float32", tvm.opencl(0))


def test_no_driver(opencl, tmp_path):
    onnx.save(samples.einsum().model(), tmp_path / "m.onnx")
    (tmp_path / "none").mkdir()
    options = {"cwd": tmp_path, "env": os.environ | {"OCL_ICD_VENDORS": str(tmp_path / "none")}}
    command_line("compile", "m.onnx", "--target", "opencl", **options)
    assert (
        "no opencl device was found: install"
        in command_line("run", "m.tvmx", status=2, **options).stderr
    )
    listed = json.loads(command_line("devices", "--json", **options).stdout)["targets"]
    assert (listed["cpu"]["usable"], listed["opencl"]["usable"]) == (True, False)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", pytorch_models.MODELS)
def test_example_model(opencl, name, tmp_path):
    assert tvm_ext.check(pytorch_models.export(name, tmp_path), device="local-opencl", locate=False)


def test_small_cases_are_clean_under_oclgrind(tmp_path):
    if not shutil.which("oclgrind"):
        pytest.skip("needs oclgrind")
    flags = "--data-races", "--uniform-writes", "--check-api", "--log", tmp_path / "log"
    options = {"env": os.environ | {"TVM_EXT_CACHE": str(tmp_path)}}
    for _ in range(2):  # the second time, programs come from the cache
        done = execute(
            "oclgrind", *flags, sys.executable, ROOT / "tests/every_gpu_kernel.py", **options
        )
        assert "Oclgrind" in done.stdout and (tmp_path / "log").read_text() == ""
        assert list((tmp_path / "opencl").iterdir())


def test_cuda_compiles_to_machine_code_without_a_gpu(cuda_compiler, tmp_path):
    onnx.save(samples.loss().model(), tmp_path / "m.onnx")
    command_line("compile", "m.onnx", "--target", "cuda", cwd=tmp_path)
    library = zipfile.ZipFile(tmp_path / "m.tvmx").read("program-0.so")
    assert b"fatbin" in library and b"__global__" not in library


def test_the_speech_kernels_compile_for_cuda(cuda_compiler, tmp_path):
    g = Graph()
    x = g.input(g.normal(3, 1, 2), ["steps", "batch", 2])
    steps = g.LSTM(x, g.normal(2, 8, 2), g.normal(2, 8, 2), direction="bidirectional")
    g.DFT(steps, "", np.int64(0))
    onnx.save(g.model(), tmp_path / "m.onnx")
    command_line("compile", "m.onnx", "--target", "cuda", cwd=tmp_path)
    assert b"fatbin" in zipfile.ZipFile(tmp_path / "m.tvmx").read("program-0.so")


@pytest.mark.parametrize("family", ["conv_transpose", "loss", "einsum"])
def test_no_workload_spills_a_register_or_uses_fast_math(cuda_compiler, family):
    for workload in workloads.select("standard", [family]):
        source = device_module(workload.model(), "cuda").inspect_source()
        report = nvcc.fatbin(source, nvcc.ARCHITECTURES)[1]
        spills = re.findall(r"(\d+) bytes (?:stack frame|spill stores)", report)
        assert len(spills) >= 6 and set(spills) == {"0"}, (workload.name, spills)
        assert not re.search(r"__(exp|log)f\(", source)


def test_random_cases_of_every_cuda_kernel_compile(cuda_compiler):
    graphs = [cases.convolution(seed, op) for seed in range(2) for op in ("Conv", "ConvTranspose")]
    graphs += [make(seed) for seed in range(3) for make in (cases.einsum, cases.loss)]
    for g in [*graphs, cases.softmax(0)]:
        model = g.model()
        for info in model.graph.input:
            for dim, size in zip(info.type.tensor_type.shape.dim, g.feeds[info.name].shape):
                dim.dim_value = size
        source = device_module(model, "cuda").inspect_source()
        assert nvcc.fatbin(source, nvcc.ARCHITECTURES[:1])[0]
