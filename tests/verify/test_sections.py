"""`check` on models that draw noise, or that magnify rounding errors."""

import runpy

import numpy as np
import pytest
from graphs import Graph
from processes import ROOT

import tvm_ext
from tvm_ext.verify.judge import Judge
from tvm_ext.verify.reference.tolerance import Tolerance

pytestmark = pytest.mark.usefixtures("own_tables")


def plant_a_fault():
    runpy.run_path(ROOT / "tests/wrong_implementation.py")


def upsampled(g, x):
    return g.ConvTranspose(x, g.normal(8, 8, 4) / 4, strides=[2], name="up")


def start():
    g = Graph(opset=17)
    x = g.input(g.normal(1, 8, 200), ["n", 8, "length"])
    return g, g.Conv(x, g.normal(8, 8, 9) / 8)


def noisy():
    g, x = start()
    noise = g.Add(g.RandomNormalLike(x, name="first"), g.RandomUniformLike(x, name="second"))
    upsampled(g, g.Add(x, noise))
    return g


def chaotic():
    """As a vocoder's source: the sine of a large phase."""
    g, x = start()
    upsampled(g, g.Sin(g.Mul(x, np.float32(1e5))))
    return g


def quantised():
    g, x = start()
    for _ in range(2):
        x = g.Conv(x, g.normal(8, 8, 31) / 16, pads=[15, 15])
        levels, scale, zero = g.DynamicQuantizeLinear(g.Tanh(x), outputs=3)
        weights = g.random.integers(-100, 100, (8, 8, 5)).astype(np.int8)
        sums = g.Cast(g.ConvInteger(levels, weights, zero), to=1)
        x = g.Mul(sums, g.Mul(scale, np.float32(0.004)))
    upsampled(g, x)
    g.feeds["x0"] = g.normal(4, 8, 4000)  # enough values that some lie on a tie
    return g


def test_the_reference_is_given_our_noise():
    g = noisy()
    report = tvm_ext.check(g.model(), seed=3)
    assert report and not report.sections and "our random numbers for ['first:0'" in str(report)


@pytest.mark.parametrize(
    ("build", "reason"), [(chaotic, "sensitive to rounding"), (quantised, "quantised")]
)
def test_sections_clear_a_sound_model_and_say_so(build, reason):
    g = build()
    report = tvm_ext.check(g.model(), inputs=g.feeds)
    assert report and report.sections > 1, report
    assert f"the model is {reason}" in str(report) and "section by section" in str(report)


@pytest.mark.parametrize("build", [noisy, chaotic, quantised])
def test_a_planted_fault_fails_and_is_located(build, tmp_path):
    plant_a_fault()
    g = build()
    report = tvm_ext.check(g.model(), inputs=g.feeds, failure_folder=tmp_path)
    assert not report and report.culprit.node == "up", report


def test_a_fault_before_the_chaos_is_located(tmp_path):
    plant_a_fault()
    g, x = start()
    g.Sin(g.Mul(upsampled(g, x), np.float32(1e5)))
    report = tvm_ext.check(g.model(), inputs=g.feeds, failure_folder=tmp_path)
    assert not report and report.culprit.node == "up", report


@pytest.mark.parametrize("build", [chaotic, quantised])
def test_sound_sections_do_not_clear_a_faulty_compiled_model(build):
    plant_a_fault()
    g = build()
    report = tvm_ext.check(
        g.compile(), inputs=g.feeds, force={"up": "naive"}, locate=False, reference="onnxruntime"
    )
    assert not report and "do not account for the mismatch" in str(report), report


def test_a_model_may_differ_as_much_as_its_own_rounding_moves_it():
    """A few outputs are small differences of large sums, and the input holds integers."""
    g, weights = Graph(), Graph().normal(256, 200)
    weights[128:, :4] = -weights[:128, :4] * 3000
    weights[:128, :4] *= 3000
    table = np.tile(g.normal(50, 128), 2)
    g.MatMul(g.Gather(table, g.input(np.arange(50))), weights)
    judge = Judge(Tolerance(1e-4, None), "onnxruntime", lambda model: tvm_ext.compile(model).run)
    exact = (table.astype(np.float64) @ weights).astype(np.float32)
    report = judge.against_references(g.model(), g.feeds, [exact]).report
    assert report and "its weights change in their last places" in str(report), report
    assert not judge.against_references(g.model(), g.feeds, [exact * np.float32(1.002)]).report
