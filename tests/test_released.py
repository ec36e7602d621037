"""What users wrote and stored with a released commit keeps working."""

import functools
import importlib
import inspect
import json
import sys
import zipfile

import numpy as np
import pytest
from graphs import Graph, assert_agrees, kernels
from processes import ROOT, execute

import tvm_ext
from tvm_ext.compiler.protos import source_of
from tvm_ext.hardware import host
from tvm_ext.options.records import Records, winners
from tvm_ext.relay import graph_executor, tvm

RELEASES = ROOT / "tests/fixtures/released"
# Each release ran the same model on the same inputs.
INPUTS, OUTPUTS = (dict(np.load(RELEASES / f"5801336/{x}.npz")) for x in ("inputs", "outputs"))
# The manual names none of these, and no implementation that a user can register gets one.
INTERNAL = [
    f"tvm_ext.problems:{x}" for x in ("ChannelsLast", "Levels", "Longer", "Map", "MapStep", "View")
]
TARGET = {"kind": "llvm", "mcpu": "x86-64-v3", "num-cores": 2}

needs_avx2 = pytest.mark.skipif("avx2" not in host.features(), reason="the files hold AVX2 code")


@pytest.fixture(params=["5801336", "6fa1dd7"])
def folder(request):
    return RELEASES / request.param


def assert_right(outputs):
    assert_agrees(outputs, list(OUTPUTS.values()), rtol=1e-4)


def source(folder):
    return source_of(tvm_ext.load(folder / "net.tvmx"))


@needs_avx2
def test_a_saved_model_runs_at_any_batch_and_can_be_saved_again(folder, tmp_path):
    model = tvm_ext.load(folder / "net.tvmx")
    assert model.inputs[0].shape == ("n", 32, 6, 6) and model.outputs == ("scores", "loss")
    assert_right(model.run(INPUTS))
    assert tvm_ext.check(model, shapes={"x": (3, 32, 6, 6)})
    model.save(tmp_path / "again.tvmx")
    assert_right(tvm_ext.load(tmp_path / "again.tvmx").run(INPUTS))


@needs_avx2
@pytest.mark.filterwarnings("error:.*tuning record")
def test_records_still_choose_every_kernel(folder):
    path = folder / "records.jsonl"
    best = {}
    for record in winners(list(Records(path))):
        operator = json.loads(record.problem)["operator"]
        best.setdefault(operator, (record.implementation, record.choice))
    chosen = {
        kernel.operator: (kernel.implementation, kernel.parameters)
        for kernel in kernels(source(folder), TARGET, records=path)
        if kernel.reason.startswith("tuning record")
    }
    assert chosen == best and set(best) == {"conv_transpose", "einsum", "loss"}
    assert_right(tvm_ext.compile(source(folder), TARGET, records=path).run(INPUTS))


@pytest.mark.filterwarnings("error:.*tuning record")
def test_a_cuda_record_without_the_later_parameters_keeps_its_tile(tmp_path):
    g, matrix = Graph(), {"dtype": "float32", "shape": [768, 768]}
    g.Einsum(*(g.input(g.normal(768, 768)) for _ in range(2)), equation="ik,kj->ij")
    problem = {"operator": "einsum", "terms": ["ik", "kj"], "result": "ij", "dtype": "float32"}
    problem |= {"inputs": [matrix] * 2, "constant": [False] * 2}
    tile = {"rows": 4, "columns": 4, "slice": 16, "tensor_cores": 5, "splits": 1}
    record = {"tvm_ext_record": 1, "problem": problem, "implementation": "tensor_cores"}
    record |= {"target": json.loads(str(tvm_ext.target("cuda"))), "choice": tile}
    path = tmp_path / "records.jsonl"
    path.write_text(json.dumps(record | {"status": "confirmed", "ms": 1, "baseline_ms": 2}))
    (kernel,) = kernels(g.model(), "cuda", records=path)
    assert kernel.reason.startswith("tuning record") and tile.items() < kernel.parameters.items()


@needs_avx2
def test_a_device_file_leads_to_a_device_that_runs_a_saved_model(folder):
    device = tvm_ext.device(folder / "device.toml")
    assert (device.target, device.cross_compiler, device.threads) == (TARGET, ("g++", "-O1"), 1)
    assert (device.timeouts.connect, device.timeouts.run) == (45, 90.5)
    assert device.tolerances == {"float32": 2e-4, "absolute": 1e-3}
    with tvm_ext.connect(device) as remote:
        assert_right(remote.load(folder / "net.tvmx").run(INPUTS))


@needs_avx2
def test_the_cases_of_a_bundle_pass(folder, tmp_path):
    zipfile.ZipFile(folder / "bundle.zip").extractall(tmp_path)
    report = execute(sys.executable, "-m", "tvm_ext.bundle.run", tmp_path, cwd=ROOT).stdout
    assert "1 of 1 passed" in report


@needs_avx2
def test_an_exported_relay_library_runs(folder):
    library = tvm.runtime.load_module(str(folder / "relay.so"))
    module = graph_executor.GraphModule(library["default"](tvm.cpu()))
    module.run(**INPUTS)
    assert_right([module.get_output(n).numpy() for n in range(module.get_num_outputs())])


def resolve(path):
    module, name = path.split(":")
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


def broken_calls(function, released):
    """How a call that the release accepted could now fail, or mean something else."""
    now = inspect.signature(function).parameters
    for position, (name, kind, default) in enumerate(released):
        if name not in now:
            yield f"{name} is gone"
        elif kind != "KEYWORD_ONLY" and now[name].kind.name != kind:
            yield f"{name} is no longer {kind}"
        elif kind == "POSITIONAL_OR_KEYWORD" and list(now).index(name) != position:
            yield f"{name} has moved"
        elif default != "required" and now[name].default is now[name].empty:
            yield f"{name} is now required"
        elif default not in ("required", "optional", repr(now[name].default)):
            yield f"the default of {name} was {default}"
    for name in set(now) - {name for name, _, _ in released}:
        if now[name].default is now[name].empty and "VAR" not in now[name].kind.name:
            yield f"{name} is new and required"


def test_every_name_exists_and_takes_the_same_calls(folder):
    names = json.loads((folder / "names.json").read_text())
    names = {path: x for path, x in names.items() if path not in INTERNAL}
    assert len(names) > 100
    values = {path: resolve(path) for path in names}
    faults = [
        f"{path}: {fault}"
        for path, released in names.items()
        if released is not None
        for fault in broken_calls(values[path], released)
    ]
    assert faults == []
