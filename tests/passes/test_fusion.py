"""What a kernel absorbs, what it must leave alone, and what it is called afterwards."""

import numpy as np
import pytest
from graphs import Graph


def test_bias_batch_norm_and_activation_join_the_convolution():
    g = Graph()
    x = g.input(g.normal(2, 6, 5, 5))
    y = g.ConvTranspose(x, g.normal(6, 4, 4, 4), g.normal(4), strides=[2, 2], name="up")
    statistics = g.normal(4), g.normal(4), g.normal(4), g.normal(4) ** 2
    g.Tanh(g.BatchNormalization(y, *statistics, name="norm"), name="squash")
    assert [x.nodes for x in g.kernels()] == [["up", "norm", "squash"]]
    g.verify()


def test_residual_block_is_one_kernel():
    g = Graph()
    x = g.input(g.normal(1, 8, 50), [1, 8, "length"])
    y = g.Conv(g.LeakyRelu(x, name="act"), g.normal(8, 8, 3), pads=[1, 1], name="conv")
    g.Unsqueeze(g.Add(y, x, name="skip"), np.int64([1]))
    assert [x.nodes for x in g.kernels()] == [["conv", "act", "skip"]]
    g.verify()


def test_a_prologue_leaves_the_padding_zero():
    g = Graph()
    g.Conv(g.Add(g.input(g.normal(1, 2, 9)), np.float32(5)), g.normal(2, 2, 3), pads=[2, 2])
    assert len(g.kernels()) == 1
    g.verify()


def test_a_value_that_is_needed_elsewhere_is_still_written():
    g = Graph()
    y = g.MatMul(g.input(g.normal(9, 7)), g.normal(7, 20))
    shifted = g.Add(y, g.normal(20))
    g.verify(g.Relu(shifted), shifted, g.ReduceMax(y))


def test_two_kernels_that_meet_in_one_sum():
    g = Graph()
    x = g.input(g.normal(9, 7))
    g.Relu(g.Add(g.MatMul(x, g.normal(7, 20)), g.MatMul(x, g.normal(7, 20))))
    assert len(g.kernels()) == 2
    g.verify()


def test_gemm_and_transposes_are_one_kernel():
    g = Graph()
    a = g.Transpose(g.input(g.normal(17, 30)))
    g.Gemm(a, g.normal(40, 17), g.normal(40), transB=1, beta=2.0)
    assert [x.operator for x in g.kernels()] == ["einsum"]
    g.verify()


@pytest.mark.parametrize(
    "activation", ["Relu", "LeakyRelu", "Sigmoid", "Tanh", "Erf", "Exp", "Gelu", "Clip"]
)
def test_fused_activations_over_the_whole_range(activation):
    g = Graph()
    magnitudes = np.logspace(-30, 2.2, 400)
    values = np.float32([*magnitudes, *-magnitudes, 0, np.nan, 3e38, -3e38])
    y = g.MatMul(g.input(values[:, None]), np.ones((1, 16), np.float32))
    getattr(g, activation)(y, *([np.float32(-1), np.float32(6)] if activation == "Clip" else []))
    assert len(g.kernels()) == 1
    g.verify(rtol=2e-6, atol=1e-6 if activation == "Gelu" else 1e-37)


def test_an_oversized_intermediate_is_computed_in_slices():
    g = Graph()
    operands = (g.input(g.normal(*shape)) for shape in [(300, 40), (50, 40, 40), (300, 40)])
    g.Einsum(*operands, equation="bi,oij,bj->bo")
    assert len(g.kernels()) > 4
    g.verify()


def test_a_flattened_linear_layer_takes_its_activation():
    g = Graph()
    rows = g.Reshape(g.input(g.normal(2, 9, 24), ["batch", 9, 24]), [-1, 24])
    g.Tanh(g.Reshape(g.Gemm(rows, g.normal(24, 40), g.normal(40)), [-1, 9, 40]))
    g.verify()
    assert [note.fused for note in g.kernels()] == [["matmul", "add", "tanh"]]
