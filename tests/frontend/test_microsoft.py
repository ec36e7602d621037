"""The operators of the domain com.microsoft, against ONNX Runtime, which defines them."""

import numpy as np
import pytest
from graphs import Graph, assert_agrees
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import tvm_ext

OURS = {"domain": "com.microsoft"}
BATCH, LENGTH, HIDDEN = 2, 19, 24


def sequences(g, hidden=HIDDEN):
    return g.input(g.normal(BATCH, LENGTH, hidden), ["batch", "length", hidden])


def levels(g, *shape, dtype="uint8"):
    return g.random.integers(0, 256, shape).astype(dtype)


def quantised(g, *shape):
    """Levels that are an input, their scale and their zero point."""
    return g.input(levels(g, *shape)), np.float32(g.random.uniform(0.02, 0.04)), np.uint8(121)


@settings(max_examples=6, phases=[Phase.generate])
@given(st.booleans(), st.booleans(), st.booleans(), st.booleans())
def test_random_fused_products(trans_a, trans_b, batch_a, batch_b):
    g = Graph()

    def operand(rows, columns, is_transposed, is_batch_inside):
        rows, columns = (columns, rows) if is_transposed else (rows, columns)
        return g.input(g.normal(*((rows, 2, 3) if is_batch_inside else (2, 3, rows)), columns))

    flags = {"transA": trans_a, "transB": trans_b, "transBatchA": batch_a, "transBatchB": batch_b}
    a, b = operand(4, 5, trans_a, batch_a), operand(5, 6, trans_b, batch_b)
    g.FusedMatMul(a, b, alpha=0.3, **{name: int(x) for name, x in flags.items()}, **OURS)
    g.verify_with_peer()


def test_fused_activations():
    g = Graph()
    image, weights = g.input(g.normal(1, 3, 6, 6)), g.normal(4, 3, 3, 3)
    clip = {"activation": "Clip", "activation_params": [-1.0, 2.0]}
    leaky = {"activation": "LeakyRelu", "activation_alpha": 0.3}
    g.verify_with_peer(
        g.FusedConv(image, weights, g.normal(4), g.input(g.normal(1, 4, 4, 4)), **clip, **OURS),
        g.FusedGemm(
            g.input(g.normal(3, 5)), g.normal(4, 5), g.normal(4), transB=1, **leaky, **OURS
        ),
        *(getattr(g, x)(sequences(g), g.normal(HIDDEN), **OURS) for x in ("FastGelu", "BiasGelu")),
        *(getattr(g, x)(sequences(g), **OURS) for x in ("Gelu", "QuickGelu")),
    )


@pytest.mark.parametrize(("kind", "vectors"), [("", 1), ("", 3), ("Simplified", 2)])
def test_skip_normalisation(kind, vectors):
    g = Graph()
    inputs = [sequences(g), sequences(g), *g.normal(vectors, HIDDEN)]
    outputs = getattr(g, f"Skip{kind}LayerNormalization")(*inputs, outputs=4, epsilon=0.01, **OURS)
    g.verify_with_peer(outputs[0], outputs[3])
    assert kind or "normalisation" in {note.operator for note in g.kernels(outputs[0])}


@pytest.mark.parametrize("is_full", [False, True])
def test_embedding(is_full):
    g = Graph()

    def ids(count):
        return g.input(g.random.integers(0, count, (BATCH, LENGTH), np.int32), ["batch", "length"])

    mask = (np.arange(LENGTH) < [[LENGTH], [4]]).astype(np.int32)
    outputs = g.EmbedLayerNormalization(
        *(ids(50), ids(2) if is_full else "", g.normal(50, HIDDEN), g.normal(30, HIDDEN)),
        *(g.normal(2, HIDDEN) if is_full else "", *g.normal(2, HIDDEN)),
        *([g.input(mask, ["batch", "length"]), ids(30)] if is_full else []),
        name="embed",
        outputs=3,
        **OURS,
    )
    compiled = g.verify_with_peer(*outputs)
    with pytest.raises(tvm_ext.Error, match=r"'embed'.*index 50 is outside"):
        compiled.run(g.feeds | {"x0": np.full((BATCH, LENGTH), 50, np.int32)})


MASKS = {
    "ends": ([LENGTH, 4], ["batch"]),
    "ends and starts": ([LENGTH, 9, 2, 0], None),
    "keys": (np.arange(LENGTH) % [[2], [3]] == 0, ["batch", "length"]),
    "pairs": (np.stack([np.tri(LENGTH), np.tri(LENGTH).T]), ["batch", "length", "length"]),
}


@pytest.mark.parametrize("mask", [*MASKS, "causal"])
def test_attention(mask):
    g, widths = Graph(), [12, 12, 18]
    values, shape = MASKS.get(mask, MASKS["keys"])
    x = sequences(g) if shape else g.input(g.normal(BATCH, LENGTH, HIDDEN))
    bias = g.normal(1, 3, LENGTH, LENGTH) if mask == "ends and starts" else ""
    inputs = [g.normal(HIDDEN, 42) / 4, g.normal(42), g.input(np.int32(values), shape), "", bias]
    causal = int(mask == "causal")
    g.Attention(x, *inputs, num_heads=3, qkv_hidden_sizes=widths, unidirectional=causal, **OURS)
    g.verify_with_peer()
    assert "attention" in {note.operator for note in g.kernels()}


def test_multi_head_attention(each_target):
    g = Graph()
    keys, values = (g.input(g.normal(BATCH, 7, n), ["batch", "keys", n]) for n in (HIDDEN, 8))
    mask = g.input(np.int32(np.arange(7) < [[7], [3]]), ["batch", "keys"])
    bias = g.normal(2 * HIDDEN + 8)
    g.MultiHeadAttention(sequences(g), keys, values, bias, mask, num_heads=4, scale=0.2, **OURS)
    g.verify_with_peer()


def test_a_lone_causal_query_sees_every_key():
    g = Graph()
    parts = [g.input(g.normal(1, 5, 8), [1, x, 8], f"x{n}") for n, x in enumerate("qkk")]
    g.MultiHeadAttention(*parts, num_heads=2, unidirectional=1, domain="com.microsoft")
    model = g.verify_with_peer()
    g.feeds["x0"] = g.normal(1, 1, 8)
    assert_agrees(model.run(g.feeds), g.peer())


def test_quantised_products():
    g = Graph()
    weights, scales = levels(g, HIDDEN, 36, dtype="int8"), np.linspace(1e-3, 3e-3, 36, dtype="f")
    zeros, bias = np.zeros(36, np.int8), g.normal(36)
    a, scale, zero = quantised(g, BATCH, 5, HIDDEN)
    gemm = [*quantised(g, 5, HIDDEN), weights.T, scales, zeros, levels(g, 36, dtype="int32")]
    g.verify_with_peer(
        g.MatMulIntegerToFloat(a, weights, scale, scales, zero, zeros, bias, **OURS),
        g.DynamicQuantizeMatMul(sequences(g), weights, scales, zeros, bias, **OURS),
        g.QAttention(a, weights, bias, scale, scales, "", zero, zeros, num_heads=2, **OURS),
        g.QGemm(*gemm, transB=1, alpha=0.5, **OURS),
        g.QGemm(*gemm, np.float32(0.05), np.uint8(100), transB=1, **OURS),
    )


@pytest.mark.parametrize(("bits", "zeros"), [(4, None), (4, "packed"), (4, "real"), (8, "packed")])
def test_weights_of_a_few_bits(bits, zeros):
    g, depth, columns, blocks = Graph(), 40, 5, 3
    given = {
        "packed": levels(g, columns * -(-blocks * bits // 8)),
        "real": g.normal(columns * blocks),
    }
    inputs = [
        levels(g, columns, blocks, 2 * bits),
        g.normal(columns * blocks),
        given.get(zeros, ""),
    ]
    sizes = {"K": depth, "N": columns, "bits": bits, "block_size": 16}
    g.MatMulNBits(sequences(g, depth), *inputs, "", g.normal(columns), **sizes, **OURS)
    g.verify_with_peer()
    assert g.kernels()[0].operator == "narrow_product"


def test_operators_on_quantised_tensors():
    g, result = Graph(), (np.float32(0.031), np.uint8(110))
    x, y, row = quantised(g, 2, 3, 4, 6), quantised(g, 2, 3, 4, 6), quantised(g, 6)
    condition = g.input(g.normal(2, 3, 4, 6) > 0)
    g.verify_with_peer(
        g.QLinearAdd(*x, *row, *result, **OURS),
        g.QLinearMul(*x, *y, *result, **OURS),
        g.QLinearSigmoid(*x, *result, **OURS),
        g.QLinearLeakyRelu(*x, *result, alpha=0.2, **OURS),
        g.QLinearGlobalAveragePool(*x, *result, channels_last=1, **OURS),
        g.QLinearAveragePool(*x, *result, kernel_shape=[2, 3], **OURS),
        g.QLinearSoftmax(*x, np.float32(1 / 256), np.uint8(0), axis=2, opset=11, **OURS),
        g.QLinearConcat(*result, *x, *y, axis=1, **OURS),
        g.QLinearWhere(condition, *x, *y, *result, **OURS),
    )


@pytest.mark.parametrize(
    ("op_type", "shapes", "attributes", "message"),
    [
        ("Attention", [(HIDDEN, 36)], {"num_heads": 5}, "num_heads must divide"),
        ("Attention", [(HIDDEN, 35)], {"num_heads": 1}, "35 columns cannot be split"),
        ("Attention", [(HIDDEN, 36)], {"num_heads": 1, "do_rotary": 1}, "do_rotary is not"),
        ("SkipLayerNormalization", [(1, 1, HIDDEN), (5,)], {}, r"scale is \[5\], not \[24\]"),
        ("FusedMatMul", [(HIDDEN, 2)], {"transBatchB": 1}, "needs at least 3 axes"),
    ],
)
def test_refusals(op_type, shapes, attributes, message):
    g = Graph()
    constants = (g.normal(*shape) for shape in shapes)
    getattr(g, op_type)(sequences(g), *constants, name="bad", **attributes, **OURS)
    with pytest.raises(tvm_ext.Error, match=f"'bad'.*{message}"):
        g.compile()
