"""The compile cache: what hits, what must miss, and that nothing in its folder can hurt."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import samples
from graphs import Graph, assert_agrees
from processes import python

import tvm_ext
from tvm_ext.compiler.driver import Job
from tvm_ext.compiler.protos import source_of
from tvm_ext.passes import pipeline
from tvm_ext.runtime_rules import limits
from tvm_ext.schedules.common import naive


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """Gives the cache a folder of its own, and lists the compiles that miss it."""
    monkeypatch.setenv("TVM_EXT_CACHE", str(tmp_path))
    made, build = [], Job.build
    monkeypatch.setattr(Job, "build", lambda job, *x, **y: made.append(job) or build(job, *x, **y))
    return made


def product(seed=0):
    g = Graph(seed=seed)
    g.MatMul(g.input(g.normal(3, 4), ["n", 4]), g.normal(4, 5))
    return g


def entries(folder):
    """Those of whole models."""
    return sorted(
        x for x in (folder / "models").glob("*.tvmx") if b"learned-" not in x.read_bytes()
    )


@pytest.fixture
def passes(builds, monkeypatch):
    """Lists the compiles that get as far as the passes."""
    made, scheduled = [], pipeline.scheduled
    monkeypatch.setattr(pipeline, "scheduled", lambda *x: made.append(x) or scheduled(*x))
    return made


def test_only_the_same_model_target_and_options_hit(builds, tmp_path):
    g, target = product(), {"kind": "llvm"}
    variants = [{}, {"force": {"einsum": "naive"}}, {"shapes": {"x0": (3, 4)}}, {"target": target}]
    for options in [*variants, *variants, {"threads": 1}]:
        g.verify(**options)
    assert len(builds) == len(variants)
    product(seed=1).verify()
    g.verify(cache=False)
    assert len(builds) == len(variants) + 2
    g.compile().save(tmp_path / "again.tvmx")
    assert tvm_ext.check(tvm_ext.load(tmp_path / "again.tvmx"))


def test_a_session_on_a_cached_file_needs_neither_onnx_nor_the_compiler(builds, tmp_path):
    onnx.save(product().model(), tmp_path / "m.onnx")
    code = """
        import numpy, onnxruntime, tvm_ext
        session = tvm_ext.InferenceSession(sys.argv[1], onnxruntime.SessionOptions())
        session.run(None, {session.get_inputs()[0].name: numpy.ones((2, 4), "float32")})
        print("onnx" in sys.modules, "tvm" in sys.modules)
    """
    assert [python(code, tmp_path / "m.onnx") for _ in range(2)] == ["True True\n", "False False\n"]


def test_processes_share_it_and_a_hit_never_loads_the_compiler(builds, tmp_path):
    onnx.save(samples.conv_transpose().model(), tmp_path / "m.onnx")
    code = """
        import sys
        import tvm_ext
        print(bool(tvm_ext.check(sys.argv[1])), "tvm" in sys.modules)
    """
    with ThreadPoolExecutor() as pool:
        racing = list(pool.map(python, [code] * 2, [tmp_path / "m.onnx"] * 2))
    assert all(line.startswith("True") for line in racing) and len(entries(tmp_path)) == 1
    assert python(code, tmp_path / "m.onnx") == "True False\n"


def test_a_damaged_entry_is_replaced(builds, tmp_path):
    g = product()
    g.verify()
    (entry,) = entries(tmp_path)
    for damage in (lambda x: x[: len(x) // 2], lambda x: x[:4000] + bytes(4000) + x[8000:]):
        data = damage(entry.read_bytes())
        entry.unlink()
        entry.write_bytes(data)
        g.verify()
    g.verify()
    assert len(builds) == 3


def test_the_least_recently_used_go_first_and_their_models_live_on(builds, tmp_path, monkeypatch):
    product(0).compile()
    (first,) = entries(tmp_path)
    size = sum(x.stat().st_size for x in (tmp_path / "models").iterdir())
    monkeypatch.setenv("TVM_EXT_CACHE_BYTES", str(size + first.stat().st_size * 3 // 2))
    evicted = product(1).compile()
    (second,) = set(entries(tmp_path)) - {first}
    os.utime(second, (0, 0))
    product(2).compile()
    assert len(entries(tmp_path)) == 2 and first.exists() and not second.exists()
    assert_agrees(evicted.run(product(1).feeds), product(1).expected())


def test_compiling_works_without_a_folder_or_a_linker(builds, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    product().verify()
    (tmp_path / "file").touch()
    monkeypatch.setenv("TVM_EXT_CACHE", str(tmp_path / "file"))
    product().verify()


def test_a_users_implementation_is_never_hidden(builds, own_tables):
    product().verify()
    used = []
    build = lambda problem, *_: used.append(problem) or naive.contraction(problem)  # noqa: E731
    tvm_ext.register(tvm_ext.Implementation("einsum", "mine", build))
    product().verify()
    assert used


def test_a_warning_is_repeated(builds):
    g = Graph()
    g.ConvTranspose(
        g.input(g.normal(1, 1, 3)), g.normal(1, 1, 1), strides=[2], auto_pad="SAME_UPPER"
    )
    for _ in range(2):
        with pytest.warns(UserWarning, match="SAME padding"):
            g.compile()
    assert len(builds) == 1


def test_the_machines_memory_is_no_part_of_the_key(builds, monkeypatch):
    product().verify()
    monkeypatch.setattr(limits, "physical_bytes", lambda: 1 << 30)
    product().verify()
    assert len(builds) == 1


def network(seed):
    """Its weights are packed, folded while importing, gathered from and shared."""
    g = Graph(seed=seed)
    x = g.Conv(g.input(g.normal(1, 16, 40), [1, 16, "n"]), g.normal(16, 16, 3) / 7, g.normal(16))
    x = g.BatchNormalization(x, *(g.normal(16) ** 2 + 1 for _ in range(4)))
    shared = g.Identity(g.normal(16, 16) / 4)
    x = g.MatMul(shared, g.MatMul(shared, g.Mul(x, g.Exp(g.normal(16, 1)))))
    g.Add(x, g.Gather(g.normal(9, 16, 1), g.input(np.array([3]))))
    return g


def test_other_weights_skip_the_passes(passes, tmp_path):
    for seed in range(3):
        network(seed).verify().save(tmp_path / "saved.tvmx")
        loaded = tvm_ext.load(tmp_path / "saved.tvmx")
        assert_agrees(loaded.run(network(seed).feeds), network(seed).expected())
    assert len(passes) == 1


def test_weights_that_a_pass_relied_on_are_compiled_again(passes):
    """Small weights may use an instruction that large ones would saturate."""
    for weight, compiles in ((3, 1), (-64, 1), (127, 2)):
        g = Graph()
        x = g.input(np.full((5, 256), 255, np.uint8))
        g.MatMulInteger(x, np.full((256, 32), weight, np.int8))
        assert_agrees(g.run(), [np.full((5, 32), 255 * 256 * weight, np.int32)])
        assert len(passes) == compiles


def test_a_single_number_is_no_weight(passes):
    for factor in (2, 3):
        g = product()
        g.Mul(g.MatMul(g.input(g.normal(3, 4)), g.normal(4, 5)), np.float32(factor))
        g.verify()
    assert len(passes) == 2


def test_every_kind_of_damaged_entry_is_rebuilt(passes, tmp_path):
    network(0).verify()
    for entry in (tmp_path / "models").iterdir():
        data = entry.read_bytes()
        entry.unlink()
        entry.write_bytes(data[: len(data) // 2])
    network(1).verify()
    network(2).verify()
    assert len(passes) == 2


def test_editing_a_proto_changes_neither_its_model_nor_the_cache(builds):
    g = Graph()
    x = g.input(g.normal(1, 1, 5), [1, 1, "length"])
    g.Conv(x, g.normal(1, 1, 3), auto_pad="SAME_UPPER", strides=[2])
    proto = g.model()
    original = proto.SerializeToString()
    first = tvm_ext.compile(proto)
    proto.graph.initializer[0].raw_data = bytes(12)
    assert source_of(first).SerializeToString() == original
    for model in (first, g.compile()):
        assert_agrees(model.run(g.feeds), g.expected())


def test_a_failed_link_is_not_hidden(builds, monkeypatch):
    product().compile()
    monkeypatch.setenv("CXX", "false")
    with pytest.raises(tvm_ext.Error, match="linking failed"):
        product(1).compile()


def test_a_model_of_over_two_gibibytes(builds, tmp_path):
    rows, parts = 300_000, []
    for name in "ab":
        table = np.lib.format.open_memmap(tmp_path / f"{name}.npy", "w+", "f4", (rows, 1024))
        table[-1] = ord(name)
        table.flush()
        tensor = onnx.TensorProto(name=name, data_type=onnx.TensorProto.FLOAT, dims=table.shape)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=f"{name}.npy")
        tensor.external_data.add(key="offset", value=str(table.offset))
        parts.append(tensor)
    proto = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 20]>
        large (int64[1] row) => (float[1, 1024] x, float[1, 1024] y) {
            x = Gather(a, row)
            y = Gather(b, row)
        }""")
    proto.graph.initializer.extend(parts)
    (tmp_path / "m.onnx").write_bytes(proto.SerializeToString())
    model = tvm_ext.compile(tmp_path / "m.onnx")
    assert [x.mean() for x in model.run({"row": np.array([rows - 1])})] == [ord("a"), ord("b")]
