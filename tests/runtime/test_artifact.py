"""Saving and loading `.tvmx` files."""

import io
import json
import re
import zipfile

import numpy as np
import pytest
from graphs import Graph, assert_agrees
from processes import execute, python

import tvm_ext
from tvm_ext.compiler.protos import source_of
from tvm_ext.hardware import host
from tvm_ext.runtime import artifact


@pytest.fixture(scope="module")
def g():
    g = Graph()
    x = g.input(g.normal(1, 4, 9), [1, 4, "length"])
    g.TopK(g.ConvTranspose(x, g.normal(4, 5, 3), strides=[2]), np.int64([2]), axis=1, outputs=2)
    return g


@pytest.fixture(scope="module")
def saved(g, tmp_path_factory):
    path = tmp_path_factory.mktemp("artifact") / "m.tvmx"
    g.verify().save(path)
    return path


def test_round_trip_at_another_size(g, saved, tmp_path, capfd):
    tvm_ext.load(saved).save(tmp_path / "again.tvmx")
    assert not capfd.readouterr().err
    assert tvm_ext.check(tvm_ext.load(tmp_path / "again.tvmx"), shapes={"x0": (1, 4, 123)})


def test_loading_and_running_never_loads_the_compiler(g, saved):
    code = """
        import sys, numpy as np, tvm_ext
        print(tvm_ext.load(sys.argv[1]).run({"x0": np.ones((1, 4, 3), "f")})[0].shape)
        print({"tvm", "onnx"} & set(sys.modules), "tvm_compiler" in open("/proc/self/maps").read())
        import tvm
        print(tvm.runtime.tensor(np.ones(2)).numpy().sum())
    """
    assert python(code, saved).splitlines() == ["(1, 2, 7)", "set() False", "2.0"]


def test_large_weights_survive_the_trip_and_damage_to_them_is_noticed(tmp_path):
    g, path = Graph(), tmp_path / "m.tvmx"
    table = g.Identity(g.normal(70, 300, dtype="bfloat16"))
    product = g.MatMul(g.input(g.normal(3, 600)), g.normal(600, 500))
    g.compile(product, table).save(path, source=False)
    model = tvm_ext.load(path)
    model.run(g.feeds)[1].fill(0)  # an output that is a weight is the caller's own copy
    assert_agrees(model.run(g.feeds), g.expected(product, table))
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(tvm_ext.Error, match=r"is damaged.*tensors/"):
        tvm_ext.load(path)


def test_the_source_can_be_left_out(g, saved, tmp_path):
    tvm_ext.load(saved).save(tmp_path / "bare.tvmx", source=False)
    bare = tvm_ext.load(tmp_path / "bare.tvmx")
    assert_agrees(bare.run(g.feeds), g.expected())
    with pytest.raises(tvm_ext.Error, match="nothing was checked"):
        tvm_ext.check(bare)


def test_a_failed_save_loses_nothing(g, tmp_path, monkeypatch):
    path = tmp_path / "m.tvmx"
    path.write_text("precious")
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(tvm_ext.Error, match=r"C\+\+ compiler"):
        tvm_ext.compile(g.model()).save(path)
    assert [x.read_text() for x in tmp_path.iterdir()] == ["precious"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 99}, "format version 99.*upgrade"),
        ({"format": "other"}, "is not a compiled tvm-ext model"),
        (
            {"platform": {"architecture": "riscv64", "features": [], "device": "cpu"}},
            "compiled for riscv64",
        ),
        ({"programs": [{}]}, "is damaged"),
    ],
)
def test_manifest_that_does_not_fit(saved, tmp_path, change, cause):
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(tmp_path / "m.tvmx", "w") as new:
        new.writestr("manifest.json", json.dumps(json.loads(old.read("manifest.json")) | change))
        new.writestr("program-0.so", old.read("program-0.so"))
    with pytest.raises(tvm_ext.Error, match=rf"m\.tvmx: .*{cause}"):
        tvm_ext.load(tmp_path / "m.tvmx")


def test_another_cpu(saved, monkeypatch):
    monkeypatch.setattr("tvm_ext.hardware.host.features", set)
    if not json.loads(zipfile.ZipFile(saved).read("manifest.json"))["platform"]["features"]:
        pytest.skip("code for this host needs no optional instruction")
    with pytest.raises(tvm_ext.Error, match=r"compiled for a CPU with .* which this machine lacks"):
        tvm_ext.load(saved)


@pytest.mark.parametrize("damage", ["cut", "flipped"])
def test_damaged_file(saved, tmp_path, damage):
    data = bytearray(saved.read_bytes())
    data[len(data) // 2] ^= 1
    (tmp_path / "m.tvmx").write_bytes(data[:-100] if damage == "cut" else data)
    with pytest.raises(tvm_ext.Error, match=r"m\.tvmx: .*(cut short|is damaged)"):
        tvm_ext.load(tmp_path / "m.tvmx")


def test_a_model_compiled_for_each_size_says_which_it_holds(tmp_path):
    g = Graph()
    x = g.input(g.normal(1, 2, 5), [1, 2, "taps"])
    g.ConvTranspose(g.normal(3, 1, 4), x, strides=[2])  # a filter's size must be static
    with pytest.raises(tvm_ext.Error, match="holds none yet"):
        tvm_ext.compile(g.model()).save(tmp_path / "m.tvmx")
    model = g.verify(by_size=True)
    model.run({x: g.normal(1, 2, 6)})
    with pytest.warns(UserWarning, match=r"holds only .*\[1, 2, 5\].*\[1, 2, 6\]"):
        model.save(tmp_path / "m.tvmx")
    loaded = tvm_ext.load(tmp_path / "m.tvmx")
    assert_agrees(loaded.run(g.feeds), g.expected())
    with pytest.raises(tvm_ext.Error, match="holds only these input sizes"):
        loaded.run({x: g.normal(1, 2, 7)})


@pytest.mark.parametrize("shape", [(0,), (2, 0), (3, 0, 2)])
def test_an_empty_constant_survives_saving(shape, each_target, tmp_path):
    g = Graph()
    outputs = g.Identity(np.zeros(shape, "float32")), g.Relu(g.input(g.normal(3)))
    g.compile(*outputs).save(tmp_path / "m.tvmx")
    empty, active = tvm_ext.load(tmp_path / "m.tvmx").run(g.feeds)
    assert empty.shape == shape and active.tolist() == np.maximum(g.feeds["x0"], 0).tolist()


def test_each_weight_is_stored_once_and_the_source_comes_back_whole(tmp_path):
    g, path = Graph(), tmp_path / "m.tvmx"
    x = g.Conv(g.input(g.normal(1, 64, 300), [1, 64, "time"]), g.normal(512, 64, 7), name="layer")
    g.MatMul(g.Transpose(x, perm=[0, 2, 1]), g.Transpose(g.normal(500, 512)))
    g.compile(force={"layer": "winograd"}).save(path)
    assert path.stat().st_size < g.model().ByteSize() + (500 << 10)
    tvm_ext.load(path).save(path)
    assert source_of(tvm_ext.load(path)) == g.model()
    assert_agrees(tvm_ext.load(path).run(g.feeds), g.expected(), rtol=1e-4)


@pytest.mark.parametrize("feature", ["bmi2", "lzcnt"])
def test_scalar_extensions_count_too(feature, saved, monkeypatch):
    if not {"avx2", feature} <= (others := host.features()):
        pytest.skip("this CPU is below x86-64-v3")
    monkeypatch.setattr(host, "features", lambda: others - {feature})
    with pytest.raises(tvm_ext.Error, match=f"a CPU with {feature}, which this machine lacks"):
        tvm_ext.load(saved)
    assert tvm_ext.target().attrs["mcpu"] == "x86-64-v2"


def test_a_library_from_a_newer_system_is_refused_as_that(tmp_path):
    (tmp_path / "a.c").write_text('#include <stdio.h>\nvoid f(void) { puts(""); }')
    execute("cc", "-shared", "-fPIC", "a.c", "-o", "a.so", cwd=tmp_path)
    newer = re.sub(rb"GLIBC_2\.", b"GLIBC_9.", (tmp_path / "a.so").read_bytes())
    with pytest.raises(tvm_ext.Error, match=r"linked against GLIBC 9\..*newer than this system"):
        artifact.load_library(io.BytesIO(newer))
