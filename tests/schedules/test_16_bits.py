"""Products in 16 bits: quiet enough, never by default, and beyond the reach of any overflow."""

import cases
import numpy as np
import pytest
from graphs import Graph

import tvm_ext
from tvm_ext.hardware import host

pytestmark = [
    pytest.mark.usefixtures("fenced"),
    pytest.mark.skipif("avx2" not in host.features(), reason="only x86 gains from 16 bits"),
]

TARGETS = ["cpu", {"kind": "llvm", "mcpu": "x86-64-v3"}]


def layer(x, weights):
    g = Graph()
    g.Conv(g.input(x.astype(np.float32)), weights.astype(np.float32), pads=[1, 1], name="layer")
    return g


def decibels(g, **options):
    (note,) = g.kernels(precision="int16", **options)
    assert note.parameters.get("int16")
    (got,), (wanted,) = g.run(precision="int16", **options), g.expected()
    wanted = wanted.astype(np.float64)
    with np.errstate(divide="ignore"):
        return 20 * np.log10(np.linalg.norm(wanted) / np.linalg.norm(got - wanted))


@cases.seeds(12)
def test_random_layers_at_any_scale(seed):
    g = cases.Case(seed)
    sources, targets, scale = g.between(200, 300), g.between(100, 200), 10.0 ** g.between(-20, 14)
    x = g.normal(1, sources, g.between(100, 400)) * scale
    assert decibels(layer(x, g.normal(targets, sources, 3)), target=TARGETS[seed % 2]) > 58


@pytest.mark.parametrize("is_lone", [False, True])
def test_factors_that_point_the_same_way_do_not_overflow(is_lone):
    signs = np.where(np.arange(512) % 3, 1.0, -1.0) * (np.arange(512) < (1 if is_lone else 512))
    assert (
        decibels(layer(np.tile(signs[:, None], (1, 1, 200)), np.tile(signs[:, None], (64, 1, 3))))
        > 58
    )


def test_infinities_and_nans_stay_where_they_belong():
    g = Graph()
    x = g.normal(1, 256, 200)
    x[0, 5, 20], x[0, 9, 90] = np.inf, np.nan
    g = layer(x, g.normal(128, 256, 3))
    g.verify(precision="int16", rtol=1e-2)


def test_it_is_not_the_default_and_check_reports_the_noise():
    g = layer(Graph().normal(1, 256, 200), Graph().normal(128, 256, 3))
    assert not any("int16" in note.parameters for note in g.kernels())
    assert tvm_ext.check(g.compile(precision="int16"))
    report = tvm_ext.check(g.model(), precision="int16")
    assert report and 58 < report.outputs[0].snr_db < 90 and "signal to noise" in str(report)


def test_a_layer_that_decides_a_size_stays_in_float32():
    g = layer(Graph().normal(1, 256, 200), Graph().normal(128, 256, 3))
    g.NonZero(g.Relu("layer:0"))
    assert not any("int16" in note.parameters for note in g.kernels(precision="int16"))
