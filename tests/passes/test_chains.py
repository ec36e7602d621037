"""Kernels that stand for several operators, and Winograd: when they are used, and their corners."""

import numpy as np
import pytest
from graphs import Graph, assert_agrees
from machines import AVX512

import tvm_ext
from tvm_ext.verify.reference.ort import onnx_runtime


def attention(keys=40):
    g = Graph()
    q = g.input(g.normal(2, 32, 8))
    k, v = (g.input(g.normal(2, keys, 8), [2, "keys", 8]) for _ in "kv")
    shares = g.Softmax(g.MatMul(q, g.Transpose(k, perm=[0, 2, 1]), name="scores"), axis=-1)
    return g, shares, g.MatMul(shares, v)


def operators(g, *outputs, **options):
    return [x.operator for x in g.kernels(*outputs, **options)]


@pytest.mark.parametrize("keys", [0, 1, 500])
def test_attention_written_with_matmul(keys):
    g, _, _ = attention(keys)
    assert operators(g) == ["attention"]
    assert_agrees(g.run(), g.expected() if keys else [np.zeros((2, 32, 8), np.float32)])


def test_attention_stays_apart_if_its_shares_are_an_output_or_a_part_is_forced():
    g, shares, mixed = attention()
    apart = ["einsum", "softmax", "einsum"]
    assert operators(g, shares, mixed) == operators(g, force={"scores": "naive"}) == apart
    g.verify(shares, mixed)


def test_attention_with_a_boolean_mask_as_pytorch_exports_it():
    g = Graph()
    q, k, v = (g.input(g.normal(2, 40, 8)) for _ in "qkv")
    sees = g.random.random((2, 40, 40)) < 0.5
    sees[0, 3] = False
    g.feeds[q][1, 5] = np.nan
    bias = g.Where(g.input(sees), np.float32(0), np.float32(-np.inf))
    shares = g.Softmax(g.Add(g.Einsum(q, k, equation="bqd,bkd->bqk"), bias), axis=-1)
    g.MatMul(g.Where(g.IsNaN(shares), np.float32(0), shares), v)
    assert operators(g) == ["other", "attention"]
    (mixed,) = g.verify().run(g.feeds)
    assert not mixed[0, 3].any() and not mixed[1, 5].any()


def head(x, weights, targets, reduction="none"):
    g = Graph()
    logits = g.MatMul(g.input(np.float32(x), ["n", len(weights)]), np.float32(weights))
    logits = g.Cast(logits, to=1)  # as `logits.float()` exports
    options = {"ignore_index": -100, "reduction": reduction, "name": "loss"}
    g.SoftmaxCrossEntropyLoss(logits, g.input(np.int64(targets), ["n"]), **options)
    assert operators(g) == ["linear_loss"]
    return g


def test_a_head_keeps_tiny_and_huge_losses_and_never_reads_an_ignored_row():
    weights = np.zeros((1, 300))
    weights[0, 7] = 1
    g = head([[25], [25], [1e4], [np.nan], [np.nan], [0]], weights, [7, 8, 8, -100, 3, 299])
    (losses,) = g.run()
    tiny = 299 * np.exp(-25.0)
    np.testing.assert_allclose(losses, [tiny, 25 + tiny, 1e4, 0, np.nan, np.log(300)], rtol=2e-6)


def test_a_head_with_no_rows_or_a_bad_target():
    model = head(np.ones((2, 3)), np.ones((3, 300)), [1, 2], "mean").compile()
    assert np.isnan(model.run({"x0": np.ones((0, 3), np.float32), "x1": np.int64([])})[0])
    with pytest.raises(tvm_ext.Error, match=r"'loss': target 300 at flat index 1 is outside"):
        model.run({"x0": np.ones((2, 3), np.float32), "x1": np.int64([0, 300])})


def test_a_head_needs_no_memory_for_its_logits():
    rows, classes = 4000, 1000
    g = head(np.ones((rows, 2)), np.ones((2, classes)), np.zeros(rows), "mean")
    np.testing.assert_allclose(g.run(memory_limit=rows * classes)[0], np.log(classes), rtol=1e-6)


def shifted_head(sizes, starts=(0,), ends=(-1,), axes=(1,), steps=(1,), bias=(300,)):
    """A head with a bias and a soft cap: its graph, its logits and a slice of them."""
    g = Graph()
    hidden = g.input(g.normal(2, 60, 8), [*sizes, 8])
    logits = g.Add(g.normal(*bias), g.MatMul(hidden, g.normal(8, 300)))
    logits = g.Mul(g.Tanh(g.Div(logits, np.float32(30))), np.float32(30))
    cut = g.Slice(logits, *map(np.int64, (starts, ends, axes, steps)))
    return g, logits, cut


@pytest.mark.parametrize("sizes", [(2, 60), ("batch", "length")], ids=["static", "symbolic"])
def test_a_head_whose_logits_are_shifted_against_the_labels(sizes):
    g, logits, cut = shifted_head(sizes)
    labels = g.input(g.random.integers(300, size=(2, 60)), sizes)
    labels = g.Reshape(g.Slice(labels, *np.int64([[1], [2**62], [1]])), np.int64([-1]))
    loss = g.SoftmaxCrossEntropyLoss(g.Reshape(cut, np.int64([-1, 300])), labels)
    assert [x for x in operators(g) if x != "other"] == ["linear_loss"]
    g.verify()
    assert [x for x in operators(g, loss, logits) if x != "other"] == ["einsum", "loss"]
    g.verify(loss, logits)


@pytest.mark.parametrize("sizes", [(2, 60), ("batch", "length")], ids=["static", "symbolic"])
@pytest.mark.parametrize(
    "options",
    [
        {"starts": [1, -7], "ends": [2, 99], "axes": [0, -2], "steps": [1, 3]},
        {"starts": [-1], "ends": [-99], "steps": [-2]},
        {"starts": [0, 0], "ends": [-1, -1], "axes": [1, 2], "steps": [1, 1]},
        {"ends": [1]},
        {"bias": (60, 1)},
        {"bias": (1, 1, 1, 300), "axes": [2]},
    ],
    ids=str,
)
def test_other_slices_of_a_product(sizes, options):
    shifted_head(sizes, **options)[0].verify()


def test_a_normalisation_spelt_out_is_one_kernel_unless_it_divides_by_something_else():
    for divisor, fused in ((40, True), (39, False)):
        g, axes = Graph(), np.int64([-1])
        x = g.input(g.normal(5, 40) + 100)
        centred = g.Sub(x, g.ReduceMean(x, axes))
        variance = g.Div(g.ReduceSum(g.Pow(centred, np.float32(2)), axes), np.float32(divisor))
        g.Div(centred, g.Sqrt(g.Add(variance, np.float32(1e-5))))
        assert (operators(g) == ["normalisation"]) == fused
        g.verify()


def layer(op_type):
    g = Graph(opset=17)
    size, stride = (3, 1) if op_type == "Conv" else (4, 2)
    x = g.input(g.normal(1, 64, 32, 32))
    getattr(g, op_type)(x, g.normal(64, 64, size, size), pads=[1] * 4, strides=[stride] * 2)
    return g


@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
def test_winograd_keeps_an_infinity_or_a_nan_within_the_kernels_reach(op_type):
    g = layer(op_type)
    assert [x.implementation for x in g.kernels(target=AVX512)] == ["winograd"]
    g.feeds["x0"][0, [1, 5, 63], [0, 9, 31], [17, 9, 31]] = np.inf, np.nan, -np.inf
    expected = onnx_runtime(g.model().SerializeToString())(g.feeds)
    assert np.isinf(expected[0]).any() and np.isfinite(expected[0]).mean() > 0.95
    assert_agrees(g.run(force={g.nodes[0].name: "winograd"}), expected, 6e-5)


def test_winograd_can_be_turned_off():
    g = layer("ConvTranspose")
    (kernel,) = g.kernels(winograd=False)
    assert kernel.passed_over["winograd"] == "turned off"
    g.feeds["x0"][0, 0, 0, 0] = 1e12  # a transform would carry its rounding error over a tile
    (far,), (expected,) = (x[0][:, :, 4:, 4:] for x in (g.run(winograd=False), g.expected()))
    np.testing.assert_allclose(far, expected, atol=1e-4)
