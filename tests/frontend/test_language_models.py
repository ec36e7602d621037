"""The operators of published language models, against ONNX Runtime, which defines them."""

import cases
import ml_dtypes
import numpy as np
import pytest
from graphs import Graph, assert_agrees

import tvm_ext

OURS = {"domain": "com.microsoft"}


def tables(g, half):
    angles = g.normal(128, half) * 3
    return np.cos(angles), np.sin(angles)


def grouped(seed):
    """A prompt or a step of GroupQueryAttention, with any of its options."""
    g = cases.Case(seed)
    shared, size = g.pick([1, 2, 3]), g.pick([16, 32])
    heads, old = shared * g.pick([1, 2, 4]), g.pick([0, 5, 70])
    count = g.pick([1, 3, 30] if old else [4, 30])
    batch = g.pick([1, 2]) if count == 1 or not old else 1

    def rows(count_of_heads):
        shape = [batch, count, count_of_heads * size]
        return g.input(g.normal(*shape), ["batch", "new", shape[-1]])

    is_packed = g.pick([False, True])
    factors = (
        [rows(heads + 2 * shared), "", ""] if is_packed else map(rows, (heads, shared, shared))
    )
    pasts = (
        g.input(g.normal(batch, shared, old, size), ["batch", shared, "old", size]) for _ in "kv"
    )
    lasts = np.int32([old + count - 1, old + count - 1 - g.between(0, 3) * bool(old)][:batch])
    inputs = [*factors, *pasts, g.input(lasts, ["batch"]), g.input(np.int32(old + count))]
    rotary = g.pick([0, 1])
    inputs += [*(tables(g, g.pick([8, size // 2])) if rotary else ("", "")), "", ""]
    inputs += [g.normal(heads)] * (seed % 5 == 0)
    options = {
        "do_rotary": rotary,
        "rotary_interleaved": g.pick([0, 1]),
        "local_window_size": g.pick([-1, -1, 1, 4]),
        "softcap": g.pick([None, 2.0]),
        "scale": g.pick([None, 0.3]),
        "smooth_softmax": g.pick([None, None, None, 1]),
    }
    g.GroupQueryAttention(
        *inputs, num_heads=heads, kv_num_heads=shared, outputs=3, **options, **OURS
    )
    return g


@cases.seeds(16)
def test_random_grouped_attention(seed):
    grouped(seed).verify_with_peer()


def test_grouped_attention_on_every_target(each_target):
    grouped(1).verify_with_peer()


def test_grouped_attention_keeps_its_cache():
    g = Graph()
    x = g.input(g.normal(1, 3, 64), [1, "new", 64], "x")
    pasts = [g.input(g.normal(1, 1, 0, 16), [1, 1, "old", 16], name) for name in "kv"]
    lengths = g.input(np.int32([2]), name="last"), g.input(np.int32(3), name="total")
    options = {"num_heads": 2, "kv_num_heads": 1, "do_rotary": 1, "outputs": 3, **OURS}
    _, *present = g.GroupQueryAttention(x, "", "", *pasts, *lengths, *tables(g, 8), **options)
    state = g.compile().state(dict(zip(present, pasts)))
    for count in (3, 1, 1, 70, 1):
        total = state.length + count
        given = {
            "x": g.normal(1, count, 64),
            "last": np.int32([total - 1]),
            "total": np.array(total, np.int32),
        }
        g.feeds |= given
        expected, g.feeds["k"], g.feeds["v"] = g.peer()
        assert_agrees([*state.run(given), state.values()["k"]], [expected, g.feeds["k"]])


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("form", ["heads", "rows", "part", "first position"])
def test_rotary_embedding(each_target, form, interleaved):
    g = Graph()
    x = g.input(g.normal(2, 3, 5, 16) if form == "heads" else g.normal(2, 5, 48))
    positions = np.int64([7]) if form == "first position" else g.random.integers(0, 128, (2, 5))
    part = {"rotary_embedding_dim": 8, "num_heads": 3} if form == "part" else {}
    angles = tables(g, 4 if part else 8)
    g.RotaryEmbedding(x, g.input(positions), *angles, interleaved=interleaved, **part, **OURS)
    g.verify_with_peer()


@pytest.mark.parametrize(("count", "old", "causal"), [(1, 9, 0), (1, 9, 1), (4, 0, 1), (3, 9, 1)])
def test_multi_head_attention_with_a_cache(each_target, count, old, causal):
    g = Graph()
    factors = [g.input(g.normal(2, count, 24), [2, "new", 24]) for _ in "qkv"]
    pasts = [g.input(g.normal(2, 3, old, 8), [2, 3, "old", 8]) for _ in "kv"]
    options = {"num_heads": 3, "unidirectional": causal, "outputs": 3}
    g.MultiHeadAttention(*factors, g.normal(72), "", "", *pasts, **options, **OURS)
    g.verify_with_peer()


def levels(g, *shape):
    return g.random.integers(0, 256, shape).astype("uint8")


def rows_of(g, depth):
    return g.input(g.normal(2, 9, depth), ["batch", "rows", depth], "x")


def verify_at_any_rows(g, operator="narrow_product"):
    if Graph.target == "cpu":
        assert operator in [x.operator for x in g.kernels()]
    model, (_, _, depth) = g.compile(), g.feeds["x"].shape
    for rows in ((1, 1), (1, 3), (2, 9), (1, 200)):
        g.feeds["x"] = g.normal(*rows, depth)
        assert_agrees(model.run(g.feeds), g.peer(), rtol=1e-4)


def blocks_of_bits(seed):
    g = cases.Case(seed)
    bits, block = g.pick([4, 4, 8, 2]), g.pick([16, 32, 128])
    depth, columns = g.pick([32, 100, 1024]), g.pick([5, 64, 150])
    count = -(-depth // block)
    zeros = g.pick([[], [levels(g, columns, -(-count * bits // 8))]])
    weights = levels(g, columns, count, block * bits // 8), g.normal(columns, count) / 50, *zeros
    g.MatMulNBits(
        rows_of(g, depth), *weights, K=depth, N=columns, bits=bits, block_size=block, **OURS
    )
    return g


@cases.seeds(12)
def test_random_blocks_of_bits(fenced, seed):
    verify_at_any_rows(blocks_of_bits(seed))


def test_blocks_of_bits_on_every_target(each_target):
    verify_at_any_rows(blocks_of_bits(0))


@pytest.mark.parametrize(("kind", "depth"), [(0, 128), (1, 128), (1, 50)])
def test_levels_from_a_table(each_target, kind, depth):
    g = Graph()
    weights = levels(g, depth * 70 // 2), np.abs(g.normal(-(-depth * 70 // 64)))
    g.MatMulBnb4(rows_of(g, depth), *weights, K=depth, N=70, block_size=64, quant_type=kind, **OURS)
    verify_at_any_rows(g, "narrow_product" if depth == 128 else "einsum")


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8])
@pytest.mark.parametrize("block", [32, None], ids=["blocks", "columns"])
def test_dequantised_weights_stay_narrow(dtype, block):
    g, limits = Graph(opset=21), ml_dtypes.iinfo(dtype)
    shape = (10, 300) if block else (300,)
    weights, zeros = (
        g.random.integers(limits.min, limits.max + 1, x).astype(dtype) for x in ((310, 300), shape)
    )
    where = {"axis": 0 if block else 1, "block_size": block}
    g.MatMul(rows_of(g, 310), g.DequantizeLinear(weights, g.normal(*shape) / 50, zeros, **where))
    verify_at_any_rows(g)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.uint8])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_rows_of_a_quantised_table(each_target, dtype, has_zeros):
    g, limits = Graph(opset=21), ml_dtypes.iinfo(dtype)
    each = 2 if dtype == np.uint8 else 1
    table, zeros = (
        g.random.integers(limits.min, limits.max + 1, (9, n // each)).astype(dtype) for n in (64, 4)
    )
    picks = g.input(np.int64([[8, 0, -2], [3, 3, 1]]), ["batch", "length"])
    g.GatherBlockQuantized(
        table, picks, g.normal(9, 4), *[zeros] * has_zeros, block_size=16, **OURS
    )
    g.verify_with_peer()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_one_compile_serves_a_prompt_and_its_steps(fenced, dtype):
    g = Graph()
    weights = g.Cast(g.normal(300, 1000, dtype=dtype), to=1)
    g.Relu(g.MatMul(rows_of(g, 300), weights))
    verify_at_any_rows(g, "einsum")


def test_a_length_that_does_not_fit_is_refused():
    g = grouped(2)
    name = next(name for name, x in g.feeds.items() if x.dtype == np.int32)
    with pytest.raises(tvm_ext.Error, match="GroupQueryAttention"):
        g.compile().run(g.feeds | {name: g.feeds[name] + 500})
