"""The error of a Winograd kernel's output follows that output's own window."""

import cases
import numpy as np
import pytest
from graphs import Graph
from machines import AVX512


def test_the_mask_of_a_partial_convolution():
    mask = np.ones((1, 64, 28, 28), "float32")
    mask[..., 7:21, 5:19] = 0
    g = Graph()
    g.Conv(g.input(mask), np.ones((64, 64, 3, 3), "float32"), pads=[1] * 4)
    assert [x.implementation for x in g.kernels(target=AVX512)] == ["winograd"]
    (got,), (wanted,) = g.run(), g.expected()
    np.testing.assert_allclose(got, wanted, rtol=1e-4)
    assert not np.signbit(got).any()


@pytest.mark.parametrize("name", ["layer", "conv_last"], ids=["channels first", "channels last"])
@cases.seeds(32)
def test_patches_of_zeros_and_of_every_size(seed, name):
    g = cases.Case(seed)
    rank, op_type = g.pick([1, 1, 2, 2, 3]), ["Conv", "ConvTranspose"][seed % 2]
    strides = [g.pick([2, 3] if seed % 2 else [1]) for _ in range(rank)]
    kernel = [stride * g.pick([2, 3]) - (stride > 1) * g.between(0, 1) for stride in strides]
    kernel[0] = kernel[0] if seed % 2 else g.pick([3, 7, 11][: 4 - rank])
    dilations = [g.pick([1, 1, 3]) if stride == 1 else 1 for stride in strides]
    sizes = [(k - 1) * d + [400, 30, 8][rank - 1] for k, d in zip(kernel, dilations)]
    x = g.normal(2, 8, *sizes)
    for scale in [0, 1e9, 0, 1e-6, 300, 0] * 3:
        starts = [g.between(0, n - 1) for n in sizes]
        patch = (g.between(0, 1), ..., *(slice(n, n + g.between(1, 14)) for n in starts))
        x[patch] = scale * g.normal(*x[patch].shape)
    x[(1, 5, *starts)] = np.nan
    # A Conv's padding may be so wide that a window holds nothing else.
    pads = g.between(0, 1 if seed % 2 else 4, 2 * rank)
    attributes = {"strides": strides, "dilations": dilations, "pads": pads}
    weights, bounds = g.normal(8, 8, *kernel), Graph()
    data = g.input(x, g.declared(x.shape, ["n", "", "d", "h", "w"]))
    getattr(g, op_type)(data, weights, name="layer", **attributes)
    getattr(bounds, op_type)(bounds.input(np.abs(x)), np.ones_like(weights), **attributes)
    (got,), (wanted,) = g.run(force={name: "winograd"}), g.expected()
    np.testing.assert_array_equal(np.isnan(got), np.isnan(wanted))
    assert not (np.abs(got - wanted) > 2e-4 * bounds.expected()[0]).any()


def test_a_dot_on_black_through_a_chain_of_normalised_layers():
    g, ones = Graph(), np.ones(32, "float32")
    image = np.zeros((1, 3, 128, 128), "float32")
    image[..., 30, 30] = 1
    x = g.Conv(g.input(image, ["n", 3, "h", "w"]), g.normal(32, 3, 3, 3), pads=[1] * 4)
    x = g.Conv(g.Relu(g.InstanceNormalization(x, ones, ones)), g.normal(32, 32, 3, 3), pads=[1] * 4)
    g.InstanceNormalization(x, ones, ones)
    g.verify(rtol=1e-4)
