"""Sizes that the data decides: one compile serves them all, and a bad one names its node."""

import cases
import numpy as np
import pytest
from graphs import Graph, assert_agrees
from onnx import TensorProto

import tvm_ext

f32, i64 = np.float32, np.int64


def stretched(g):
    """As a voice does: frames for as long as the predicted durations last, and then a decoder."""
    durations = g.input(f32([1.5, 2, 0.2]), ["phonemes"], name="durations")
    total = g.Cast(g.ReduceSum(g.Ceil(durations), keepdims=0), to=TensorProto.INT64)
    shape = g.Concat(i64([1, 8]), g.Unsqueeze(total, i64([0])), axis=0)
    times = g.Cast(g.Range(i64(0), total, i64(1)), to=TensorProto.FLOAT)
    frames = g.Add(g.ConstantOfShape(shape, name="frames"), times)
    return g.Relu(g.ConvTranspose(frames, g.normal(8, 4, 4), g.normal(4), strides=[2], pads=[1, 1]))


@pytest.mark.usefixtures("each_target")
def test_a_predicted_length_in_a_saved_model(tmp_path):
    g = Graph()
    stretched(g)
    g.verify().save(tmp_path / "m.tvmx", source=False)
    model = tvm_ext.load(tmp_path / "m.tvmx")
    for durations in ([1], [7.5, 30, 2, 2]):
        g.feeds["durations"] = f32(durations)
        assert_agrees(model.run(g.feeds), g.expected())
    assert model.run({"durations": f32([0])})[0].shape == (1, 4, 0)
    (layer,) = (x for x in g.kernels() if x.operator == "conv_transpose")
    assert layer.fused == ["conv1d_transpose", "add", "relu"]


@pytest.mark.parametrize(
    ("durations", "cause"),
    [
        ([2, -9], "negative: -7"),
        ([1e6], "over the memory limit"),
        ([1e18], "over the memory limit"),
    ],
)
def test_a_bad_size_is_refused_and_the_model_still_runs(durations, cause):
    g = Graph()
    stretched(g)
    model = g.verify(memory_limit=1 << 20)
    with pytest.raises(tvm_ext.Error, match=f"node '.*{cause}"):
        model.run({"durations": f32(durations)})
    assert_agrees(model.run(g.feeds), g.expected())


def test_the_limit_is_that_of_the_process_that_loads(tmp_path):
    g = Graph()
    stretched(g)
    g.compile().save(tmp_path / "m.tvmx")
    with pytest.raises(tvm_ext.Error, match="over the memory limit"):
        tvm_ext.load(tmp_path / "m.tvmx", memory_limit=1 << 16).run({"durations": f32([1e4])})


@pytest.mark.usefixtures("each_target")
@pytest.mark.parametrize("threshold", [-9, 0, 9])
def test_a_boolean_mask_selects_all_some_or_none(threshold):
    g = Graph()
    x = g.input(g.normal(3, 5), ["rows", "columns"])
    places = g.Transpose(g.NonZero(g.Greater(x, g.input(f32(threshold)))))
    g.ScatterND(x, places, g.Exp(g.GatherND(x, places)))
    g.verify_with_peer()


@pytest.mark.parametrize(
    ("build", "bad", "cause"),
    [
        (lambda g, x, n: g.TopK(x, n, name="op", outputs=2), 7, "K exceeds .* by 1"),
        (lambda g, x, n: g.Tile(x, n, name="op"), -2, "negative: -2"),
        (lambda g, x, n: g.Reshape(x, g.Concat(n, i64([3]), axis=0), name="op"), 5, "disagree"),
        (lambda g, x, n: g.Slice(x, i64([0]), i64([6]), i64([0]), n, name="op"), 0, "no step"),
        (
            lambda g, x, n: g.ReverseSequence(g.Unsqueeze(x, i64([1])), n, name="op"),
            7,
            "reaches past",
        ),
    ],
)
def test_a_bad_value_names_its_node(build, bad, cause):
    g = Graph()
    build(g, g.input(g.normal(6), ["length"]), g.input(i64([2]), name="n"))
    model = g.verify_with_peer()
    with pytest.raises(tvm_ext.Error, match=f"node 'op'.*{cause}"):
        model.run(g.feeds | {"n": i64([bad])})


@cases.seeds(8)
def test_padding_that_depends_on_a_symbolic_size(seed):
    g = cases.Case(seed)
    x, weights = g.input(g.normal(1, 2, 9), [1, 2, "length"], "x"), g.normal(2, 2, g.between(3, 5))
    options = {"strides": [g.between(2, 3)], "auto_pad": g.pick(["SAME_UPPER", "SAME_LOWER"])}
    if g.chance(0.5):
        g.Conv(x, weights, **options)
    else:
        g.ConvTranspose(x, weights, output_shape=[20], **options)
    model = g.verify()
    for length in (7, 8):
        g.feeds["x"] = g.normal(1, 2, length)
        assert_agrees(model.run(g.feeds), g.expected())
    assert len(model._contents.programs) == 1


def test_compiling_for_each_size_warns_and_names_the_node():
    g = Graph()
    taps = g.input(g.normal(1, 1, 3), [1, 1, "taps"])
    g.Conv(g.input(g.normal(1, 1, 9)), taps, name="op")
    with pytest.warns(UserWarning, match=r"each input size: node 'op' \(Conv\)"):
        g.verify(by_size=True)


def test_a_deep_chain_of_divisions_of_a_size():
    """As Demucs finds the length that its strides divide. The formula must not double each time."""
    g = Graph()
    x = g.input(g.normal(5000), ["length"], "x")
    size = g.Shape(x)
    for _ in range(12):
        size = g.Add(g.Div(g.Sub(size, i64([3])), i64([2])), i64([1]))
    g.Slice(x, i64([0]), g.Add(size, i64([2])))
    model = g.verify_with_peer()
    g.feeds["x"] = g.normal(2)
    assert_agrees(model.run(g.feeds), g.peer())
