"""Chains of layers keep their channels last, and only where that pays."""

import numpy as np
import pytest
from graphs import Graph


def conv(g, x, sources, targets, kernel=1, groups=1, **attributes):
    weights = g.normal(targets, sources // groups, kernel, kernel) / (kernel * sources // groups)
    pads = [kernel // 2] * 4
    return g.Conv(x, weights, g.normal(targets), group=groups, pads=pads, **attributes)


def block(g, x, channels):
    wide = g.Relu(conv(g, x, channels, 2 * channels))
    wide = g.HardSwish(conv(g, wide, 2 * channels, 2 * channels, 3, 2 * channels))
    return g.Add(x, conv(g, wide, 2 * channels, channels))


def transposes(g):
    return sum(any("permute" in x or "transpose" in x for x in y.fused) for y in g.kernels())


BETWEEN = {
    "max pool": lambda g, x: g.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
    "mean pool": lambda g, x: g.AveragePool(x, kernel_shape=[2, 3], pads=[0, 1, 1, 1]),
    "nearest": lambda g, x: g.Resize(x, "", np.float32([1, 1, 2, 2])),
    "linear": lambda g, x: g.Resize(x, "", np.float32([1, 1, 1.5, 2]), mode="linear"),
    "zeros": lambda g, x: g.Pad(x, [0, 0, 1, 2, 0, 0, 3, 0]),
    "reflection": lambda g, x: g.Pad(x, [0, 0, 1, 2, 0, 0, 3, 1], mode="reflect"),
    "batch norm": lambda g, x: g.BatchNormalization(x, *np.abs(g.normal(4, 32)) + np.float32(1)),
    "squeeze": lambda g, x: g.Mul(x, g.Sigmoid(conv(g, g.GlobalAveragePool(x), 32, 32))),
    "halves": lambda g, x: g.Concat(*g.Split(x, axis=1, num_outputs=2, outputs=2)[::-1], axis=1),
    "layer norm": lambda g, x: g.Transpose(
        g.LayerNormalization(g.Transpose(x, perm=[0, 2, 3, 1]), g.normal(32)), perm=[0, 3, 1, 2]
    ),
}


@pytest.mark.parametrize("between", BETWEEN)
def test_a_chain_is_transposed_only_at_its_ends(between):
    g, is_symbolic = Graph(), len(between) % 2
    x = g.input(g.normal(2, 32, 11, 13), ["n", 32, "h", "w"] if is_symbolic else None)
    block(g, BETWEEN[between](g, block(g, x, 32)), 32)
    g.verify_with_peer(rtol=1e-4)
    assert transposes(g) == 2
    assert "conv" not in {note.operator for note in g.kernels()}


def test_a_value_from_the_middle_can_be_an_output():
    g = Graph()
    middle = block(g, g.input(g.normal(1, 32, 9, 9)), 32)
    g.verify(middle, block(g, middle, 32))


def test_a_lone_layer_and_a_forced_one_stay_as_they_are():
    g = Graph()
    x = conv(g, g.input(g.normal(1, 32, 20, 20)), 32, 32)
    assert [note.operator for note in g.kernels()] == ["conv"]
    block(g, x, 32)
    assert {note.implementation for note in g.kernels(force={"conv": "spatial_lanes"})} == {
        "spatial_lanes"
    }


def test_a_quantised_chain_passes_bytes_from_kernel_to_kernel():
    g, zero, scale = Graph(), np.uint8(100), np.float32(0.125)
    x = g.input(g.random.integers(0, 256, (1, 16, 12, 12), np.uint8))
    for op_type, shape, groups in (
        ("Conv", (32, 16, 3, 3), 1),
        ("Conv", (32, 1, 3, 3), 32),
        ("ConvTranspose", (32, 16, 2, 2), 1),
    ):
        weights = g.DequantizeLinear(g.random.integers(-127, 128, shape, np.int8), scale / 64)
        strides = [1 + (op_type == "ConvTranspose")] * 2
        real = g.DequantizeLinear(x, scale, zero)
        y = getattr(g, op_type)(real, weights, group=groups, strides=strides)
        x = g.QuantizeLinear(g.Relu(y), scale, zero)
    g.verify()
    assert [note.operator for note in g.kernels()] == ["einsum", *["integer_product"] * 3, "einsum"]
