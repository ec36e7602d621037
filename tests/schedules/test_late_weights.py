"""Winograd along time, with the weights transformed during the run."""

import cases
import numpy as np

from tvm_ext.schedules.cpu.conv import winograd_plan
from tvm_ext.strategies.cpu import winograd


@cases.seeds(16)
def test_random_layers_with_an_infinity(seed, monkeypatch):
    monkeypatch.setattr(winograd_plan, "_LATE_BYTES", 0)
    winograd._estimates.cache_clear()
    g = cases.Case(seed)
    sources, targets = g.pick([16, 50, 150]), g.between(16, 90)
    x = g.normal(2, sources, g.between(30, 150))
    x[1, 3, 20] = np.inf
    data = g.input(x, ["batch", sources, "time"])
    if seed % 2:
        stride = g.between(2, 5)
        weights = g.normal(sources, targets, g.between(stride + 1, 3 * stride))
        g.ConvTranspose(data, weights, strides=[stride], pads=[1, 2], name="layer")
    else:
        weights = g.normal(targets, sources, g.pick([3, 5, 7, 11]))
        g.Conv(data, weights, dilations=[g.between(1, 3)], pads=[2, 1], name="layer")
    (program,) = g.verify(rtol=1e-4, force={"layer": "winograd"})._contents.programs
    assert all(tuple(x.shape) != weights.shape for x in program.load())
