"""The corners of the two losses that docs/operators.md lists."""

import numpy as np
import pytest
from graphs import BFLOAT16, Graph

import tvm_ext

pytestmark = pytest.mark.usefixtures("each_target")

NLL, SCE = "NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"
SCORES = np.float32([[-1, -2, -3], [-4, -5, -6], [-7, -8, -9]])
both = pytest.mark.parametrize("op_type", [NLL, SCE])


def loss(op_type, scores, targets, *weights, **attributes):
    g = Graph()
    getattr(g, op_type)(g.input(scores), g.input(targets), *weights, name="loss", **attributes)
    return g


@pytest.mark.parametrize(
    ("weights", "reduction", "expected"),
    [
        ([], "mean", (3 + 7) / 2),
        ([], "sum", 10),
        ([], "none", [3, 0, 7]),
        ([np.float32([1, 5, 3])], "mean", (3 * 3 + 7) / 4),
        ([np.float32([1, 5, 3])], "none", [9, 0, 7]),
    ],
)
def test_ignored_targets_do_not_count(weights, reduction, expected):
    g = loss(NLL, SCORES, [2, 1, 0], *weights, reduction=reduction, ignore_index=1)
    assert g.run()[0].tolist() == g.expected()[0].tolist() == expected


@both
@pytest.mark.parametrize(
    "inputs",
    [
        (SCORES, [9, 9, 9]),
        (SCORES, [0, 1, 2], np.zeros(3, np.float32)),
        (SCORES[:0], np.zeros(0, np.int64)),
    ],
    ids=["all ignored", "zero weights", "empty batch"],
)
def test_nothing_counts(op_type, inputs):
    mean, total = (loss(op_type, *inputs, ignore_index=9, reduction=x) for x in ("mean", "sum"))
    assert np.isnan(mean.run()[0])
    assert total.run()[0] == 0


@both
@pytest.mark.parametrize("target", [-1, 3, 2**40, -(2**63), -(2**31)])
def test_target_out_of_range_is_named(op_type, target):
    g = loss(op_type, SCORES, [0, target, 9], np.ones(3, np.float32), ignore_index=9)
    model = g.compile()
    message = f"node 'loss': target {target} at flat index 1 is outside the classes 0 to 2"
    with pytest.raises(tvm_ext.Error, match=message):
        model.run(g.feeds)
    assert np.isfinite(model.run(g.feeds | {"x1": np.int64([0, 1, 9])})[0])


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("ignored", [-100, -(2**31), -(2**31) + 1, 2**31 - 1, 2**32 + 1, -(2**63)])
def test_any_ignore_index(dtype, ignored):
    fits = np.iinfo(dtype).min <= ignored <= np.iinfo(dtype).max
    targets = np.array([1, ignored if fits else 1, 0], dtype)
    (y,) = loss(NLL, SCORES, targets, ignore_index=ignored, reduction="none").run()
    assert y.tolist() == [2, 0 if fits else 5, 7]


@both
@pytest.mark.parametrize("shape", [(4, 3), (4, 70), (1, 3, 40)])
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_scores_at_an_ignored_position_have_no_effect(op_type, shape, poison):
    scores, targets = Graph().normal(*shape), np.ones(shape[:1] + shape[2:], np.int64)
    targets.flat[0] = -100
    g = loss(op_type, scores, targets, ignore_index=-100)
    model = g.verify()
    clean = model.run(g.feeds)[0]
    scores[(0, slice(None), *[0] * (len(shape) - 2))] = poison
    assert model.run(g.feeds)[0] == clean


@pytest.mark.parametrize("classes", [4, 50])
def test_masked_and_large_logits(classes):
    scores = np.full((5, classes), -np.inf, np.float32)
    scores[:, :2] = [[0, 0], [0, -np.inf], [3e38, -3e38], [1e4, 1e4 + 1], [np.nan, 0]]
    (y,) = loss(SCE, scores, [0, 1, 0, 0, 1], reduction="none").run()
    np.testing.assert_allclose(y, [np.log(2), np.inf, 0, np.log1p(np.e), np.nan], rtol=1e-6)


@pytest.mark.parametrize("shape", [(1, 2), (1, 64), (1, 2, 20)])
def test_tiny_loss_keeps_its_digits(shape):
    scores = np.full(shape, -200, np.float32)
    scores[:, 0], scores[:, 1] = 17.25, 0
    (y,) = loss(SCE, scores, np.zeros(shape[:1] + shape[2:], np.int64)).run()
    np.testing.assert_allclose(y, np.exp(-17.25), rtol=1e-5)
    g = Graph()
    g.LogSoftmax(g.input(scores), axis=1)
    np.testing.assert_allclose(g.run()[0][:, 0], -np.exp(-17.25), rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
def test_half_precision_mean_over_many_rows(dtype):
    (y,) = loss(NLL, np.full((70_000, 2), -2.5, dtype), np.ones(70_000, np.int32)).run()
    assert (y.dtype, y) == (dtype, 2.5)


@pytest.mark.parametrize("score", [-3e38, 3e38, -np.inf])
def test_a_sum_that_overflows_is_infinite(score):
    g = loss(NLL, np.full((2, 1), score, np.float32), np.zeros(2, np.int32), reduction="sum")
    assert g.run()[0] == -np.sign(score) * np.inf


def test_sum_over_tens_of_millions_stays_accurate():
    count = 30_000_000
    scores = np.full((1, 1, count), -0.1, np.float32)
    g = loss(NLL, scores, np.zeros((1, count), np.int32), reduction="sum")
    np.testing.assert_allclose(g.run()[0], count * float(np.float32(0.1)), rtol=2e-6)


def test_log_probabilities_are_written_only_if_they_are_an_output():
    g = loss(SCE, SCORES, [0, 1, 2], outputs=2)
    total, logs = g.nodes[-1].output
    assert [x.operator for x in g.kernels(total)] == ["loss"]
    g.verify(total, logs)


def test_log_softmax_then_the_loss_is_one_kernel():
    g = Graph()
    g.NegativeLogLikelihoodLoss(g.LogSoftmax(g.input(SCORES), axis=-1), g.input([0, 1, 2]))
    assert [x.fused for x in g.kernels()] == [["log_softmax", "nll_loss"]]
    g.verify()


@both
@pytest.mark.parametrize(
    ("inputs", "attributes", "cause"),
    [
        ((SCORES, SCORES), {}, "soft labels"),
        ((SCORES, np.uint8([0, 1, 2])), {}, "must be int32 or int64, not uint8"),
        ((SCORES, [0, 1]), {}, r"shape of the targets is \[2\], not \[3\]"),
        ((SCORES, [0, 1, 2], np.float32([1, 2])), {}, r"shape of the weights is \[2\]"),
        ((SCORES[0], [0]), {}, "no classes along axis 1"),
        ((SCORES, [0, 1, 2]), {"reduction": "meen"}, "did you mean 'mean'"),
        ((SCORES, [0, 1, 2]), {"ignore_index": 1.5}, "ignore_index must be of the kind int"),
    ],
)
def test_invalid_form_is_refused(op_type, inputs, attributes, cause):
    with pytest.raises(tvm_ext.Error, match=f"node 'loss' .*{cause}"):
        tvm_ext.compile(loss(op_type, *inputs, **attributes).model())


def test_one_model_picks_from_small_scores_and_sweeps_large_ones():
    g = Graph()
    scores = g.input(g.normal(1, 21, 5), ["n", 21, "d"])
    g.NegativeLogLikelihoodLoss(
        scores, g.input(np.zeros((1, 5), int), ["n", "d"]), reduction="none"
    )
    model = g.compile(target={"kind": "llvm"})  # it has no gather to fall back on
    for length in (1000, 110_001):
        x, targets = g.normal(2, 21, length), g.random.integers(21, size=(2, length))
        (losses,) = model.run({"x0": x, "x1": targets})
        np.testing.assert_array_equal(losses, -np.take_along_axis(x, targets[:, None], 1)[:, 0])
