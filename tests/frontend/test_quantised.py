"""ONNX's quantised operators. Integers must come out equal."""

import numpy as np
import pytest
from graphs import Graph, assert_agrees
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import tvm_ext

BYTES = st.sampled_from(["int8", "uint8"])


def levels(g, dtype, *shape):
    limits = np.iinfo(dtype)
    return np.asarray(g.random.integers(limits.min, limits.max + 1, shape)).astype(dtype)


def scales(g, *shape):
    return np.asarray(g.random.uniform(0.01, 0.05, shape), np.float32)


@settings(max_examples=8, phases=[Phase.generate])
@given(
    st.sampled_from(["int8", "uint8", "int16", "uint16"]),
    st.sampled_from(["tensor", "axis", "block"]),
    st.integers(-3, 2),
    st.booleans(),
)
def test_there_and_back(dtype, granularity, axis, is_constant):
    g, shape = Graph(), [3, 5, 8]
    blocks = [-(-n // 2) if k == axis % 3 else n for k, n in enumerate(shape)]
    sizes = {"tensor": [], "axis": [shape[axis]], "block": blocks}[granularity]
    ranges = [
        x if is_constant else g.input(x) for x in (scales(g, *sizes), levels(g, dtype, *sizes))
    ]
    attributes = {"axis": axis, "block_size": 2 if granularity == "block" else None}
    quantised = g.QuantizeLinear(g.input(3 * g.normal(*shape)), *ranges, **attributes)
    g.verify_with_peer(quantised, g.DequantizeLinear(quantised, *ranges, **attributes))


def test_ties_round_to_even_and_large_values_saturate(each_target):
    g = Graph()
    x = np.array([0.5, 1.5, 2.5, -0.5, -1.5, 1e20, -1e20, np.inf], np.float32)
    g.QuantizeLinear(g.input(x), np.float32(1), np.int8(1))
    assert g.run()[0].tolist() == [1, 3, 3, 1, -1, 127, -128, 127]


def test_dynamic_quantisation(each_target):
    g = Graph()
    x = g.normal(3, 50)
    g.DynamicQuantizeLinear(g.input(x, ["rows", "columns"]), outputs=3)
    compiled = g.verify_with_peer()
    for g.feeds["x0"] in (np.abs(x), -np.abs(x), 0 * x):
        assert_agrees(compiled.run(g.feeds), g.peer())
    assert [y.tolist() for y in compiled.run({"x0": x[:0]})] == [[], 1, 0]


@settings(max_examples=6, phases=[Phase.generate])
@given(BYTES, BYTES, st.sampled_from([1, 70, 3000]), st.booleans(), st.booleans())
def test_random_integer_products(left, right, depth, per_channel, is_constant):
    g = Graph()
    a, b = levels(g, left, 2, 5, depth), levels(g, right, depth, 9)
    zeros = levels(g, left, *[5][:per_channel]), levels(g, right, *[9][:per_channel])
    g.MatMulInteger(g.input(a, ["batch", 5, depth]), b if is_constant else g.input(b), *zeros)
    expected = (a.astype(np.int32) - zeros[0][..., None]) @ (b.astype(np.int32) - zeros[1])
    assert_agrees(g.run(), [expected])


def test_sums_beyond_float32_are_exact(each_target):
    g = Graph()
    a, b = (levels(g, "uint8", *shape) | 0xC1 for shape in ((4, 2001), (2001, 4)))
    product = g.MatMulInteger(g.input(a), b)
    convolved = g.ConvInteger(g.input(a[..., None]), b.T[..., None])
    expected = a.astype(np.int32) @ b
    assert (expected.astype(np.float32) != expected).any()
    assert_agrees(g.run(product, convolved), [expected, expected[..., None]])


def test_integer_layers_never_reach_winograd():
    g = Graph()
    x, weights = g.input(levels(g, "uint8", 1, 64, 28, 28)), levels(g, "int8", 64, 64, 3, 3)
    exact = g.ConvInteger(x, weights, np.uint8(7), pads=[1] * 4)
    real = g.Conv(g.Cast(x, to=1), weights.astype(np.float32), pads=[1] * 4)
    product = g.MatMulInteger(x, levels(g, "int8", 28, 64))
    varying = g.ConvInteger(x, g.input(weights), np.uint8(7), pads=[1] * 4)
    used = [{x.implementation for x in g.kernels(y)} for y in (exact, real, product, varying)]
    assert "panels" in used[0] and "winograd" in used[1] and "panels" in used[2]
    assert used[3] & {"spatial_lanes", "channel_lanes"}
    g.verify(exact, varying)


def test_an_integer_product_of_constants_is_folded():
    g = Graph()
    g.MatMulInteger(levels(g, "uint8", 4, 30), levels(g, "int8", 30, 20), np.uint8(12))
    g.verify()


@settings(max_examples=5, phases=[Phase.generate])
@given(BYTES, st.integers(1, 2), st.integers(1, 2), st.integers(1, 2), st.booleans())
def test_random_quantised_convolutions(dtype, rank, groups, stride, per_channel):
    g, channels = Graph(), [6][:per_channel]
    x = g.input(levels(g, dtype, 2, 4, *[9] * rank), ["batch", 4, *["size"] * rank])
    weights = levels(g, "int8", 6, 4 // groups, *[3] * rank)
    g.QLinearConv(
        *(x, scales(g), levels(g, dtype)),
        *(weights, scales(g, *channels), np.zeros(channels, np.int8)),
        *(np.float32(0.4), levels(g, dtype), levels(g, "int16", 6).astype(np.int32)),
        group=groups,
        strides=[stride] * rank,
        pads=[1] * 2 * rank,
    )
    g.verify_with_peer()


def test_quantised_product_with_a_scale_for_each_column(each_target):
    g = Graph()
    g.QLinearMatMul(
        *(g.input(levels(g, "uint8", 3, 7, 40)), scales(g), np.uint8(120)),
        *(levels(g, "int8", 40, 9), scales(g, 9), levels(g, "int8", 9)),
        *(np.float32(0.7), np.uint8(130)),
    )
    g.verify()  # ONNX Runtime's sums saturate on AVX2


ONE, BYTE, MATRIX = np.float32(1), np.uint8(0), np.ones((3, 4), np.uint8)


@pytest.mark.parametrize(
    ("op_type", "inputs", "message"),
    [
        ("DequantizeLinear", [np.ones(5, "f")], r"scale of the data is \[5\], not \[3\]"),
        ("DequantizeLinear", [ONE, np.int8(0)], "zero point of the data must be uint8, not int8"),
        ("DequantizeLinear", [ONE, np.zeros(3, np.uint8)], "must have one shape"),
        ("DequantizeLinear", [BYTE], "scale of the data must be float32"),
        ("QuantizeLinear", [ONE], "uint8 is not among its types"),
        ("DynamicQuantizeLinear", [], "must be float32, not uint8"),
        ("MatMulInteger", [MATRIX, BYTE, np.zeros(3, np.uint8)], r"is \[3\], not \[4\]"),
        ("MatMulInteger", [MATRIX.astype("f")], "must be int8 or uint8, not float32"),
        ("QLinearMatMul", [ONE, BYTE, MATRIX, ONE, BYTE, np.ones(2, "f"), BYTE], "one value"),
        ("ConvInteger", [MATRIX, np.zeros(3, np.uint8)], "must be one value"),
    ],
)
def test_refusals(op_type, inputs, message):
    g = Graph()
    getattr(g, op_type)(g.input(levels(g, "uint8", 2, 3)), *inputs, name="bad")
    with pytest.raises(tvm_ext.Error, match=f"'bad'.*{message}"):
        g.compile()
