"""Ranks that only a run can tell, against ONNX Runtime."""

import numpy as np
import onnx.parser
import pytest
from graphs import assert_agrees

import tvm_ext
from tvm_ext.runtime import programs
from tvm_ext.verify.reference.ort import onnx_runtime


def floats(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def agrees(graph, calls, count):
    """Gives the model, which needed `count` programs."""
    proto = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> g {graph}')
    model, peer = tvm_ext.compile(proto), onnx_runtime(proto.SerializeToString(), 1)
    for feeds in calls:
        assert_agrees(model.run(feeds), peer(feeds))
    assert len(model._contents.programs) == count
    return model


def test_a_squeeze_without_axes_has_one_program_for_all_lengths(tmp_path):
    graph = "(float[b, t, 4] x) => (float[] y) { s = Squeeze(x) y = Softmax<axis = 0>(s) }"
    calls = [{"x": floats(*x, 4)} for x in ((1, 5), (1, 9), (3, 5), (2, 7), (1, 1), (1, 6))]
    agrees(graph, calls[:2], 1).save(tmp_path / "one.tvmx")
    with pytest.raises(tvm_ext.Error, match="run it on such inputs before saving"):
        tvm_ext.load(tmp_path / "one.tvmx").run(calls[2])
    (model := agrees(graph, calls, 3)).save(tmp_path / "all.tvmx")
    loaded = tvm_ext.load(tmp_path / "all.tvmx")
    for feeds in calls:
        assert_agrees(loaded.run(feeds), model.run(feeds))


def test_a_size_of_one_that_broadcasts_has_one_program_for_all_lengths(tmp_path):
    calls = [{"x": floats(3, t), "z": floats(rows, t)} for t in (5, 6, 7) for rows in (1, 3)]
    with pytest.warns(UserWarning, match="each pattern of sizes of 1"):
        model = agrees("(float[b, t] x, float[c, t] z) => (float[] y) { y = Add(x, z) }", calls, 2)
    model.save(tmp_path / "m.tvmx")
    x, z = floats(2, 9), floats(1, 9)
    assert_agrees(tvm_ext.load(tmp_path / "m.tvmx").run({"x": x, "z": z}), [x + z])
    with pytest.raises(tvm_ext.Error, match="do not broadcast"):
        model.run({"x": floats(3, 1), "z": floats(2, 1)})
    assert len(model._contents.programs) == 2


def test_a_squeeze_of_any_number_of_hits():
    graph = "(float[4] x) => (float[] y) { k = NonZero(x) q = Squeeze(k) y = Gather(x, q) }"
    rows = np.float32([[0, 0, 2, 0], [1, 0, 2, 3], [0, 0, 0, 0], [5, 0, 0, 0]])
    agrees(graph, [{"x": x} for x in rows], 2)


def test_branches_of_unlike_ranks():
    graph = """(float[n] x, bool c) => (float[] y) <int64[1] zero = {0}> { y = If(c)
        <then_branch = a () => (float[] p) { p = Unsqueeze(x, zero) },
         else_branch = b () => (float[] q) { q = Neg(x) }> }"""
    agrees(graph, [{"x": floats(n), "c": np.array(n % 2 == 0)} for n in range(1, 5)], 2)


def test_a_sum_that_starts_from_a_scalar():
    graph = """(float[2] x, int64 m, bool go) => (float[] y, float[] all) <float zero = {0}> {
        y, all = Loop(m, go, zero) <body = b (int64 i, bool c, float[] a) =>
            (bool d, float[] e, float[] f)
            { d = Identity(c) n = Cast<to = 1>(i) p = Mul(x, n) e = Add(a, p) f = Neg(e) }> }"""
    calls = [{"x": floats(2), "m": np.array(m), "go": np.array(True)} for m in (4, 1, 2)]
    model = agrees(graph, calls, 1)
    for change in ({"m": np.array(0)}, {"go": np.array(False)}):
        total, rows = model.run(calls[0] | change)
        assert total.shape == () and total == 0 and rows.size == 0


def test_repeat_interleave_as_pytorch_writes_it():
    graph = """(float[t] x, int64[t] d) => (float[] y) <bool go = {1}> {
        n = Shape(d) ones = ConstantOfShape<value = int64[1] {1}>(n)
        counts = SplitToSequence(d, ones) rows = SplitToSequence(x, ones) none = SequenceEmpty()
        all = Loop(n, go, none) <body = b (int64 i, bool c, seq(float[]) a) =>
            (bool e, seq(float[]) f) { e = Identity(c) k = SequenceAt(counts, i)
            row = SequenceAt(rows, i) copies = Expand(row, k) f = SequenceInsert(a, copies) }>
        y = ConcatFromSequence<axis = 0>(all) }"""
    agrees(graph, [{"x": floats(len(d)), "d": np.array(d)} for d in ([2, 0, 1], [3], [1] * 5)], 1)


def test_the_programs_that_stay_loaded_are_bounded_and_all_are_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(programs, "MAX_KEPT", 2)
    calls = [{"x": floats(n)} for n in (1, 2, 3, 4, 1)]
    agrees("(float[] x) => (float[] y) { y = Neg(x) }", calls, 2).save(tmp_path / "m.tvmx")
    loaded = tvm_ext.load(tmp_path / "m.tvmx")
    for feeds in calls:
        assert_agrees(loaded.run(feeds), [-feeds["x"]])
