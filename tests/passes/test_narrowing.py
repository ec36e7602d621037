"""Half-precision attention reaches a GPU's kernels without widened copies."""

import numpy as np
import pytest
from graphs import BFLOAT16, Graph, assert_agrees

HOPPER = {"kind": "cuda", "arch": "sm_90"}
HEADS, DEPTH = 2, 16


def attend(q, k, v, bias=0):
    """In float64, on [length, heads * depth]."""
    q, k, v = (np.float64(x[0]).reshape(-1, HEADS, DEPTH) for x in (q, k, v))
    scores = np.einsum("qhd,khd->hqk", q, k) / np.sqrt(DEPTH) + bias
    shares = np.exp(scores - scores.max(-1, keepdims=True))
    mixed = np.einsum("hqk,khd->qhd", shares / shares.sum(-1, keepdims=True), v)
    return mixed.reshape(1, -1, HEADS * DEPTH)


def graph(form, dtype="float16", queries=40):
    """The graph, and its result."""
    g, width = Graph(23), HEADS * DEPTH
    parts = [g.normal(1, n, width, dtype=dtype) for n in (queries, 40, 40)]
    counts = {"q_num_heads": HEADS, "kv_num_heads": HEADS}
    microsoft = {"domain": "com.microsoft", "num_heads": HEADS}
    later, padding = np.triu(np.full((queries, 40), -np.inf), 1), np.arange(40) >= 31
    if form == "huge scores":
        # Each score is near 360,000, which float16 cannot hold.
        parts[:2] = (np.full_like(x, 300) for x in parts[:2])
    if form == "projected":
        weights, bias = (
            g.normal(width, 3 * width, dtype=dtype) / 8,
            g.normal(3 * width, dtype=dtype),
        )
        g.Attention(g.input(parts[0]), weights, bias, g.input(np.int32([31])), **microsoft)
        projected = np.float64(parts[0]) @ np.float64(weights) + np.float64(bias)
        return g, attend(*np.split(projected, 3, -1), -1e4 * padding)
    names = [g.input(x, [1, length, width]) for x, length in zip(parts, "qkk")]
    if form == "multi-head":
        g.MultiHeadAttention(*names, unidirectional=1, **microsoft)
        return g, attend(*parts, later)
    if form == "masked":
        mask = g.normal(queries, 40, dtype=dtype)
        g.Attention(*names, g.input(mask, ["q", "k"]), is_causal=1, **counts)
        return g, attend(*parts, np.float64(mask) + later)
    g.Attention(*names, **counts)
    return g, attend(*parts)


FORMS = ["plain", "huge scores", "masked", "multi-head", "projected"]


@pytest.mark.parametrize("form", FORMS)
def test_one_kernel_takes_and_gives_float16(form):
    kernels = graph(form)[0].kernels(target=HOPPER)
    (attention,) = (x for x in kernels if x.operator == "attention")
    assert attention.fused[-1] == "astype"
    assert not any("astype" in x.fused for x in kernels if x.operator == "other")


@pytest.mark.parametrize("form", FORMS)
def test_float16(form, each_target):
    g, expected = graph(form)
    assert_agrees(g.run(), [expected.astype("float16")])


@pytest.mark.parametrize("form", ["masked", "projected"])
def test_a_cpu_rounds_only_the_result(form):
    g, expected = graph(form)
    assert np.mean(g.run()[0] != expected.astype("float16")) < 0.02


def test_bfloat16(each_target):
    g, expected = graph("masked", BFLOAT16)
    assert_agrees(g.run(), [expected.astype(BFLOAT16)])


def test_one_query_reads_its_keys_and_values_in_place(each_target):
    g = Graph(23)
    parts = [g.normal(1, n, HEADS * DEPTH, dtype="float16") for n in (1, 70, 70)]
    g.Attention(*map(g.input, parts), q_num_heads=HEADS, kv_num_heads=HEADS)
    assert [x.operator for x in g.kernels(target=HOPPER)] == ["einsum", "softmax", "einsum"]
    assert_agrees(g.run(), [attend(*parts).astype("float16")])
