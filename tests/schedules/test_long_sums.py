"""Sums keep their digits, and positions their range, along any axis."""

import numpy as np
import pytest
from graphs import Graph, assert_agrees

f32, i64 = np.float32, np.int64
LONG = 1_000_003


def declared(g, x, is_symbolic):
    return g.input(x, [f"n{n}" for n in range(x.ndim)] if is_symbolic else None)


@pytest.mark.parametrize("is_symbolic", [False, True])
@pytest.mark.parametrize(
    ("shape", "axes"), [((LONG, 9), [0]), ((2, LONG), [1]), ((LONG, 2, 9), [0, 2])]
)
def test_equal_terms(each_target, shape, axes, is_symbolic):
    """Their rounding errors do not cancel."""
    g = Graph()
    x = np.full(shape, 0.1, f32)
    g.ReduceSum(declared(g, x, is_symbolic), i64(axes))
    assert_agrees(g.run(), [f32(x.sum(tuple(axes), np.float64, keepdims=True))])


@pytest.mark.parametrize(("shape", "axis"), [((LONG, 9), 0), ((2, LONG), 1), ((2, LONG, 2), 1)])
def test_a_softmax_and_a_running_sum(each_target, shape, axis):
    g = Graph()
    x = np.full(shape, 0.1, f32)
    x[(slice(None),) * axis + (5,)] = 2
    data = declared(g, x, axis)
    powers = np.exp(np.float64(x))
    expected = [powers / powers.sum(axis, keepdims=True), x.cumsum(axis, np.float64)]
    outputs = g.run(g.Softmax(data, axis=axis), g.CumSum(data, i64(axis)))
    for got, wanted in zip(outputs, expected):
        np.testing.assert_allclose(got, wanted, rtol=1e-4)


def test_few_long_sums_of_symbolic_length(each_target):
    g = Graph()
    x = np.full((2 * LONG, 2), 0.1, f32)
    data = declared(g, x, True)
    outputs = g.run(g.ReduceSum(data, i64([0])), g.MatMul(g.Transpose(data), data))
    wide = np.float64(x)
    assert_agrees(outputs, [f32(wide.sum(0, keepdims=True)), f32(wide.T @ wide)], rtol=5e-5)


def test_more_equal_scores_than_a_float_can_count():
    g, count = Graph(), 5 * 2**24
    g.SoftmaxCrossEntropyLoss(g.input(np.zeros((1, count, 2), f32)), i64([[0, 1]]))
    assert_agrees(g.run(), [np.asarray(np.log(count), f32)], rtol=1e-6)


def test_a_large_window(each_target):
    g = Graph()
    g.AveragePool(g.input(np.full((1, 1, 700, 701), 0.1, f32)), kernel_shape=[700, 700])
    assert_agrees(g.run(), [np.full((1, 1, 1, 2), 0.1, f32)])


@pytest.mark.parametrize("is_symbolic", [False, True])
def test_positions_beyond_int32(is_symbolic):
    g = Graph()
    x = np.zeros(2**31 + 4096, "uint8")  # untouched pages take no memory
    x[-3] = 7
    data = declared(g, x, is_symbolic)
    place, tail = g.run(g.ArgMax(data), g.Slice(data, i64([x.size - 4]), i64([x.size - 1])))
    assert [place.tolist(), tail.tolist()] == [[x.size - 3], [0, 7, 0]]
