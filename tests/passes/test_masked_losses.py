"""Losses that exporters spell out with masks become one kernel; other variants are still right."""

import numpy as np
import pytest
import torch
from exporting import EXPORTERS, export
from graphs import Graph, assert_agrees, kernels
from onnx import TensorProto, numpy_helper
from torch.nn import functional

import tvm_ext
from tvm_ext.verify.reference import operators

pytestmark = pytest.mark.filterwarnings("ignore")

IGNORED = 255
f32, i64 = np.float32, np.int64


def problem(g, shape=(3, 5, 4), symbolic=False):
    """Inputs for scores and targets, class weights, and the mask of ignored targets."""
    targets = g.random.choice([*range(shape[1]), IGNORED], shape[:1] + shape[2:])
    targets.flat[0] = IGNORED
    names = ["n", shape[1], *"hw"[: len(shape) - 2]] if symbolic else list(shape)
    x, t = g.input(g.normal(*shape), names), g.input(targets, names[:1] + names[2:])
    return x, t, g.random.uniform(1, 2, shape[1]).astype(f32), g.Equal(t, i64(IGNORED))


def expected(g, *weights, **attributes):
    scores, targets = g.feeds["x0"], g.feeds["x1"]
    return operators.negative_log_likelihood(
        scores, targets, *weights, ignore_index=IGNORED, **attributes
    ).astype(f32)


def filled(g, like, number):
    return g.ConstantOfShape(g.Shape(like), value=numpy_helper.from_array(f32([number])))


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_as_older_pytorch_wrote_it(reduction, weighted, symbolic):
    g = Graph(opset=12)
    x, t, weights, ignored = problem(g, symbolic=symbolic)
    each = g.NegativeLogLikelihoodLoss(x, t, *[weights] * weighted, reduction="none", name="nll")
    result = g.Where(ignored, filled(g, each, 0), each)
    if reduction != "none":
        result = g.ReduceSum(result, keepdims=int(symbolic))
    if reduction == "mean":
        counts = g.Where(ignored, filled(g, t, 0), filled(g, t, 1))
        counts = g.Mul(counts, g.Gather(weights, t)) if weighted else counts
        g.Div(result, g.ReduceSum(counts, keepdims=int(symbolic)))
    assert [kernel.operator for kernel in g.kernels()] == ["loss"]
    wanted = expected(g, *[weights] * weighted, reduction=reduction)
    wanted = wanted.reshape(1, 1) if symbolic and reduction != "none" else wanted
    model = tvm_ext.compile(g.model())
    assert_agrees(model.run(g.feeds), [wanted])
    with pytest.raises(tvm_ext.Error, match="node 'nll': target 254"):
        model.run(g.feeds | {t: g.feeds[t] - 1})


class Loss(torch.nn.Module):
    def __init__(self, function, weighted, reduction):
        super().__init__()
        self.function, self.reduction = function, reduction
        self.register_buffer("weight", torch.rand(7) + 0.5 if weighted else None)

    def forward(self, x, t):
        return self.function(x, t, self.weight, ignore_index=IGNORED, reduction=self.reduction)


def log_softmax_then_nll(x, *rest, **options):
    return functional.nll_loss(x.log_softmax(1), *rest, **options)


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize(
    ("function", "shape", "weighted", "reduction"),
    [
        (functional.nll_loss, (9, 7), False, "mean"),
        (functional.nll_loss, (2, 7, 4, 5), True, "mean"),
        (functional.nll_loss, (9, 7), True, "none"),
        (log_softmax_then_nll, (2, 7, 4, 5), False, "mean"),
        (log_softmax_then_nll, (9, 7), True, "sum"),
        (functional.cross_entropy, (2, 7, 6), True, "mean"),
    ],
)
def test_as_pytorch_exports_it(exporter, function, shape, weighted, reduction, tmp_path):
    torch.manual_seed(0)
    module, x = Loss(function, weighted, reduction), torch.randn(shape)
    t = torch.randint(7, shape[:1] + shape[2:])
    t.view(-1)[::3] = IGNORED
    path = export(module, {"x": x, "t": t}, exporter, tmp_path, {"x": {0: "n"}, "t": {0: "n"}})
    # Where the export gathers, a small kernel first counts negative targets from the end.
    assert [x.operator for x in kernels(path) if x.fused != ["targets"]] == ["loss"]
    outputs = tvm_ext.compile(path).run({"x": x.numpy(), "t": t.numpy()})
    assert_agrees(outputs, [module(x, t).numpy()])


def gathered(g, x, t, ignored):
    safe = g.Unsqueeze(g.Where(ignored, i64(0), t), i64([1]))
    return g.Neg(g.Squeeze(g.GatherElements(x, safe, axis=1), i64([1])))


def unreduced(g, x, t):
    return g.NegativeLogLikelihoodLoss(x, t, reduction="none")


def count(g, mask):
    return g.ReduceSum(g.Cast(mask, to=TensorProto.FLOAT), keepdims=0)


# How each is built, and its answer from the per-position losses, the mask and the targets' weights.
VARIANTS = {
    "ignored cost 3": (
        lambda g, x, t, w, m: g.Where(m, f32(3), unreduced(g, x, t)),
        lambda each, m, w: np.where(m, 3, each),
    ),
    "a range test": (
        lambda g, x, t, w, m: g.Where(g.Less(t, i64(5)), g.Add(unreduced(g, x, t), f32(1)), f32(0)),
        lambda each, m, w: np.where(m, 0, each + 1),
    ),
    "a product with the mask": (
        lambda g, x, t, w, m: g.Mul(unreduced(g, x, t), g.Cast(g.Less(t, i64(5)), to=1)),
        lambda each, m, w: each,
    ),
    "masked weights alone": (
        lambda g, x, t, w, m: g.Mul(g.Cast(g.Not(m), to=1), g.Gather(w, t)),
        lambda each, m, w: np.where(m, 0, w),
    ),
    "two lookups under one mask": (
        lambda g, x, t, w, m: g.Where(m, f32(0), g.Add(unreduced(g, x, t), g.Gather(w, t))),
        lambda each, m, w: np.where(m, 0, each + w),
    ),
    "mean over all": (
        lambda g, x, t, w, m: g.ReduceMean(g.Where(m, f32(0), gathered(g, x, t, m)), keepdims=0),
        lambda each, m, w: each.mean(),
    ),
    "divided by the ignored": (
        lambda g, x, t, w, m: g.Div(
            g.ReduceSum(g.Where(m, f32(0), gathered(g, x, t, m)), keepdims=0), count(g, m)
        ),
        lambda each, m, w: each.sum() / m.sum(),
    ),
    "weighted but divided by the count": (
        lambda g, x, t, w, m: g.Div(
            g.ReduceSum(g.Where(m, f32(0), g.Mul(unreduced(g, x, t), g.Gather(w, t))), keepdims=0),
            count(g, g.Not(m)),
        ),
        lambda each, m, w: (each * w).sum() / (~m).sum(),
    ),
    "summed by row": (
        lambda g, x, t, w, m: g.ReduceSum(g.Where(m, f32(0), gathered(g, x, t, m)), i64([1])),
        lambda each, m, w: each.sum(1, keepdims=True),
    ),
    "scaled": (
        lambda g, x, t, w, m: g.Mul(g.Where(m, f32(0), gathered(g, x, t, m)), f32(-2)),
        lambda each, m, w: each * -2,
    ),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variant(name):
    g, (build, answer) = Graph(), VARIANTS[name]
    x, t, weights, ignored = problem(g)
    build(g, x, t, weights, ignored)
    mask = g.feeds[t] == IGNORED
    wanted = answer(expected(g, reduction="none"), mask, weights[np.where(mask, 0, g.feeds[t])])
    assert_agrees(g.run(), [np.asarray(wanted, f32)])


def test_a_target_that_no_mask_hides_is_an_error():
    g = Graph()
    x, t, _, ignored = problem(g)
    each = unreduced(g, x, t)
    with pytest.raises(tvm_ext.Error, match="target 255"):
        g.run(g.Where(ignored, f32(0), each), each)
