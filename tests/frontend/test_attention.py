"""ONNX's Attention node, against ONNX's evaluator."""

import cases
import numpy as np
import pytest
from graphs import Graph

pytestmark = pytest.mark.usefixtures("each_target")


@cases.seeds(8)
def test_random_forms(seed):
    g = cases.Case(seed)
    g.opset, g.dtype = 23, "float32"
    batch, shared, group, queries, keys = map(g.between, (1, 1, 1, 2, 2), (2, 2, 3, 40, 40))
    is_flat, heads = g.chance(0.5), shared * group

    def tensor(count, length, name, size):
        (declared,) = g.declared([length], name)
        shapes = [
            [batch, n, count * size] if is_flat else [batch, count, n, size]
            for n in (length, declared)
        ]
        return g.input(g.values(*shapes[0]), shapes[1])

    inputs = [tensor(heads, queries, "q", 8), *(tensor(shared, keys, "k", n) for n in (8, 5))]
    if seed % 4:
        shape = [[], [heads], [batch, 1]][seed % 4 - 1] + [queries, keys]
        sees = g.random.random(shape) < 0.6
        sees[..., 1, :] = False
        inputs.append(g.input(sees if g.chance(0.7) else g.values(*shape)))
    counts = {"q_num_heads": heads, "kv_num_heads": shared} if is_flat else {}
    options = {"scale": g.pick([None, 0.25]), "softcap": g.pick([None, 2.0])}
    g.Attention(*inputs, is_causal=g.between(0, 1), **counts, **options)
    g.verify()


def test_a_cache_of_any_length():
    g = Graph(23)
    q, k, v = (g.input(g.normal(1, 2, 4, 8), [1, 2, "new", 8]) for _ in range(3))
    past = (g.input(g.normal(1, 2, 3, 8), [1, 2, "old", 8]) for _ in range(2))
    g.Attention(q, k, v, "", *past, is_causal=1, outputs=3)
    g.verify()


def test_grouped_queries_as_pytorch_exports_them_with_a_scalar_axis():
    g = Graph()
    g.Unsqueeze(g.input(values := g.normal(2, 3, 4)), np.int64(-2))
    np.testing.assert_array_equal(g.run()[0], values[:, :, None])
