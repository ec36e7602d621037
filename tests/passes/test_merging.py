"""A GPU's small steps share launches, and still give what ONNX's evaluator does."""

import cases
import numpy as np
import pytest
from graphs import BFLOAT16, Graph

import tvm_ext

pytestmark = pytest.mark.usefixtures("each_target")

i64 = np.int64
END = 2**62


def assert_launches(g, count, *outputs):
    if Graph.target != "cpu":
        kernels = g.kernels(*outputs)
        assert len(kernels) == count, [x.fused for x in kernels]


def random_step(g, x, earlier):
    """A further step on a tensor of 3 axes, of which the last has 2 elements or more."""
    axis = g.between(0, 2)
    pads = np.zeros(6, i64)
    pads[[axis, axis + 3]] = g.between(0, 2), g.between(1, 2)
    return g.pick(
        [
            lambda: g.Pad(x, pads, g.values()),
            lambda: g.Pad(x, pads),
            lambda: g.Pad(x, pads, mode=g.pick(["edge", "wrap"])),
            lambda: g.Slice(x, i64([-1]), i64([-END]), i64([axis]), i64([-1])),
            lambda: g.Slice(g.Concat(x, g.Neg(x), axis=axis), i64([1]), i64([END]), i64([axis])),
            lambda: g.Transpose(x, perm=[1, 0, 2]),
            lambda: g.Reshape(x, g.Shape(g.Transpose(x, perm=[1, 0, 2]))),
            lambda: g.Gather(x, i64([0, -1, 0]), axis=axis),
            lambda: g.Where(g.Less(x, g.values()), g.Abs(x), g.values()),
            lambda: g.Sub(x, g.ReduceMax(x, i64([2]))),
            lambda: g.Add(x, g.ReduceSum(x, i64([2]))),
            lambda: g.CumSum(x, i64(2), exclusive=g.between(0, 1), reverse=g.between(0, 1)),
            lambda: g.Softmax(x),
            lambda: g.Tile(x, i64([1, 2, 1])),
            lambda: g.Mul(x, g.Gather(g.Reshape(g.pick(earlier), i64([-1])), i64(0))),
        ]
    )()


@cases.seeds(24)
def test_random_chains(seed):
    g = cases.Case(seed)
    g.dtype, shape = "float32", [g.between(1, 4), g.between(2, 9), g.between(2, 6)]
    values = [g.input(g.values(*shape), [*g.declared(shape[:2], "nm"), shape[2]])]
    for _ in range(g.between(3, 7)):
        values.append(random_step(g, values[-1], values))
    g.verify(*dict.fromkeys([g.pick(values[1:]), values[-1]]))


@pytest.mark.parametrize(
    "dtype", ["float32", "float16", BFLOAT16, "bool", "int8", "int64"], ids=str
)
def test_a_skew_is_one_launch(dtype):
    g = Graph()
    x = g.input((3 * g.normal(5, 9)).astype(dtype), ["n", 9])
    flat = g.Pad(g.Reshape(g.Pad(x, i64([0, 0, 0, 1])), i64([-1])), i64([8, 0]))
    g.Slice(
        g.Concat(g.Reshape(flat, i64([-1, 2])), g.Slice(x, i64([3]), i64([5]), i64([1])), axis=0),
        i64([1]),
        i64([END]),
    )
    g.verify(rtol=0)
    assert_launches(g, 1)


def test_a_value_less_itself_keeps_its_nan():
    g = Graph()
    x = g.Pad(g.input(np.float32([[1, np.nan, np.inf]])), i64([0, 1, 0, 0]))
    g.Sub(x, g.Unsqueeze(g.Squeeze(x, i64([0])), i64([0])))
    np.testing.assert_array_equal(g.run()[0], [[0, 0, np.nan, np.nan]])


def test_merged_half_precision_steps_keep_float32():
    g = Graph()
    x, big = g.input(np.float16([1, 3])), np.float16(4096)
    g.Sub(g.Pad(g.Add(x, big), i64([0, 1]), big), big)
    np.testing.assert_array_equal(g.run()[0], [1, 3, 0])


def test_costly_steps_are_not_repeated():
    g = Graph()
    x = g.input(g.normal(7, 1))
    for _ in range(6):
        x = g.Tanh(x)
    g.Expand(x, i64([7, 100]))
    assert_launches(g, 2)


def test_a_cheap_last_step_joins_a_large_one():
    g = Graph()
    x = g.input(g.normal(5, 16))
    for _ in range(3):
        x = g.Tanh(x)
    g.Neg(g.ReduceMax(g.Add(x, g.Sin(g.Cos(x))), i64([1])))
    assert_launches(g, 1)
    g.verify()


def test_a_merged_log_softmax_keeps_a_tiny_loss():
    g = Graph()
    g.Neg(g.LogSoftmax(g.input(np.float32([[20, 0, -np.inf], [1, 1, 1], [np.inf, 0, 0]]))))
    assert_launches(g, 1)
    expected = [[np.exp(-20), 20, np.inf], [np.log(3)] * 3, [np.nan] * 3]
    np.testing.assert_allclose(g.run()[0], expected, rtol=1e-5)


def test_noise_is_the_same_when_it_is_merged():
    g = Graph()
    x = g.input(g.normal(3, 5, 7), ["n", 5, 7])
    g.Add(g.Transpose(g.RandomNormalLike(x), perm=[0, 2, 1]), g.normal(5))
    assert_launches(g, 1)
    merged, alone = (g.compile(target=x).run(g.feeds, seed=3) for x in (Graph.target, "cpu"))
    np.testing.assert_allclose(merged[0], alone[0], atol=1e-5)


def test_a_long_chain_is_cut():
    g = Graph()
    x = g.input(values := g.normal(300))
    for _ in range(250):
        x = g.Slice(x, i64([1]), i64([END]))
    np.testing.assert_array_equal(g.run()[0], values[250:])


def test_a_size_that_is_merged_away_is_still_checked():
    g = Graph()
    cropped = g.Pad(g.input(g.normal(4), ["n"], "x"), i64([0, -3]))
    g.Pad(cropped, i64([5, 5]))
    model = g.compile()
    assert model.run(g.feeds)[0].tolist() == [*[0] * 5, g.feeds["x"][0], *[0] * 5]
    with pytest.raises(tvm_ext.Error):
        model.run({"x": g.normal(2)})


def test_a_gather_reads_a_step_in_place_and_is_checked_once():
    g = Graph()
    x, indices = g.input(g.normal(6, 5), ["n", 5]), g.input(i64([[4], [-5]] * 3), ["n", 1], "i")
    first = g.GatherElements(g.Exp(x), indices, axis=1, name="first")
    g.Add(first, g.GatherElements(g.Neg(x), indices, axis=1))
    model = g.verify()
    assert_launches(g, 2)
    with pytest.raises(tvm_ext.Error, match="node 'first': index 5 is outside an axis of size 5"):
        model.run(g.feeds | {"i": g.feeds["i"] + 1})


def columns(g, x, *others, start=0):
    """Indices [rows, 1, 1 + others] whose first coordinate counts the rows of `x`."""
    count = g.Squeeze(g.Shape(x, end=1))
    rows = g.Reshape(g.Range(i64(start), count, i64(1)), i64([-1, 1]))
    parts = [rows, *(g.Expand(i64([n]), g.Shape(rows)) for n in others)]
    return g.Concat(*(g.Unsqueeze(part, i64([-1])) for part in parts), axis=-1)


@pytest.mark.parametrize("rows", [4, "rows"])
@pytest.mark.parametrize("column", [1, -1])
def test_assigning_a_column(column, rows):
    g = Graph()
    x = g.input(g.normal(4, 5, 2), [rows, 5, 2])
    g.ScatterND(x, columns(g, x, column), g.input(g.normal(4, 1, 2), [rows, 1, 2]))
    g.verify()
    assert_launches(g, 1)


def test_assigning_other_rows_or_a_column_that_is_not_there():
    g = Graph()
    x = g.input(g.normal(4, 5), ["n", 5])
    g.ScatterND(x, columns(g, x, 2, start=1), g.input(g.normal(3, 1), ["m", 1]))
    g.verify()
    g.ScatterND(x, columns(g, x, 5), g.ReduceMax(x, i64([1])))
    with pytest.raises(tvm_ext.Error, match="index 5 is outside"):
        g.run()


@pytest.mark.parametrize("threshold", [0, 9])
def test_reading_and_assigning_through_a_mask(threshold):
    g = Graph()
    x, keys = g.input(g.normal(3, 7, 2), ["a", "b", 2]), g.input(g.normal(3, 7), ["a", "b"])
    mask = g.Greater(keys, np.float32(threshold))
    picked = g.GatherND(x, g.Transpose(g.NonZero(mask), perm=[1, 0]))
    places = g.Transpose(g.NonZero(g.Expand(mask, g.Shape(mask))), perm=[1, 0])
    g.ScatterND(x, places, g.Exp(picked))
    x, keys = g.feeds.values()
    expected = np.where(keys[..., None] > threshold, np.exp(x), x)
    np.testing.assert_allclose(g.run()[0], expected, rtol=1e-6)
    operators = [x.operator for x in g.kernels()]
    assert "bounds" not in operators and operators.count("scan") == 1


def test_a_mask_of_another_shape_is_checked():
    g = Graph()
    g.GatherND(g.input(g.normal(2, 3)), g.Transpose(g.NonZero(g.input(np.eye(3) > 0)), perm=[1, 0]))
    with pytest.raises(tvm_ext.Error, match="index 2 is outside"):
        g.run()


def normalised(g, x, axes):
    centred = g.Sub(x, g.ReduceMean(x, i64(axes)))
    variance = g.ReduceMean(g.Mul(centred, centred), i64(axes))
    return g.Div(centred, g.Sqrt(g.Add(variance, np.float32(1e-5))))


@pytest.mark.parametrize(("mask_comes_first", "launches"), [(True, 3), (False, 4)])
def test_a_normalisation_writes_its_masked_result_too(mask_comes_first, launches):
    g = Graph()
    x, lengths = (g.input(g.normal(2, n, 21), ["n", n, "w"]) for n in (16, 1))
    mask = g.Exp(lengths) if mask_comes_first else None
    normal = normalised(g, x, [1])
    masked = g.Mul(normal, mask or g.Exp(g.Conv(normal, g.normal(1, 16, 1))))
    g.Add(g.Conv(masked, g.normal(16, 1, 3), group=16, pads=[1, 1]), normal)
    g.verify()
    assert_launches(g, launches)


@pytest.mark.parametrize(("shape", "axes"), [((2, 37, 21), [1]), ((3, 2, 16, 2, 3), [1, 2])])
def test_normalising_channels_is_one_launch(shape, axes):
    g = Graph()
    x = g.input(g.normal(*shape) + 30, ["n", *shape[1:-1], "w"])
    g.Add(
        g.Mul(normalised(g, x, axes), g.normal(*shape[1:-1], 1)),
        g.input(g.normal(*shape), ["n", *shape[1:-1], "w"]),
    )
    g.verify()
    assert_launches(g, 1)


def test_steps_that_do_not_need_each_other_share_a_launch():
    g = Graph()
    x, y = g.input(g.normal(3, 40), ["n", 40]), g.input(g.normal(40, 300), [40, "m"])
    left, right = g.Exp(g.Pad(x, i64([1, 0, 0, 0]))), g.Reshape(g.Abs(y), i64([1, 40, -1]))
    g.MatMul(left, right)
    g.verify()
    assert_launches(g, 2)


def test_shared_results_count_towards_the_memory_limit():
    g = Graph()
    x = g.input(g.normal(1, 32), ["n", 32], "x")
    wide = g.Tile(x, i64([1, 64]))
    g.Einsum(g.Exp(wide), g.Abs(wide), equation="nk,nk->n")
    model = g.compile(memory_limit=4 << 20)
    model.run({"x": g.normal(10, 32)})
    with pytest.raises(tvm_ext.Error, match="memory"):
        model.run({"x": g.normal(300, 32)})


@pytest.mark.parametrize(("pads", "count"), [([1, 2, 0, 1], 1), ([3, 0, 0, 0], 2)])
def test_a_convolution_does_its_own_padding(pads, count):
    g = Graph()
    x = g.Pad(
        g.input(g.normal(1, 3, 5, 6), [1, 3, "h", 6]), i64([0, 0, *pads[:2], 0, 0, *pads[2:]])
    )
    g.Conv(x, g.normal(4, 3, 3, 3), pads=[0, 1, 1, 0], strides=[2, 1])
    g.verify()
    assert len(g.kernels()) == count


def test_a_step_comes_before_a_broadcast():
    g = Graph()
    x = g.input(g.normal(5, 20), ["n", 20])
    factors = g.Exp(g.Neg(g.Expand(g.normal(20), g.Shape(x))))
    g.Mul(g.MatMul(x, g.normal(20, 20)), factors)
    g.verify()
    assert len(g.kernels()) == 1


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax"])
def test_a_short_softmax_of_special_values(op):
    g, inf = Graph(), np.inf
    x = np.float32([[-inf, 1e4, 1e4], [-inf, -inf, -inf], [0, np.nan, 1], [-200, 0, -inf]])
    getattr(g, op)(g.Neg(g.input(-x)))
    half = np.log(0.5)
    logs = np.float32([[-inf, half, half], [np.nan] * 3, [np.nan] * 3, [-200, 0, -inf]])
    np.testing.assert_allclose(g.run()[0], np.exp(logs) if op == "Softmax" else logs, rtol=1e-6)
    assert_launches(g, 1)


@pytest.mark.parametrize("order", [[0, 1, 3, 2], [2, 0, 3, 1]])
def test_products_write_their_sum_transposed(order):
    g = Graph()
    x, y = (g.input(g.normal(2, 3, 17, n), ["b", 3, "rows", n]) for n in (20, 24))
    first = g.MatMul(x, g.input(g.normal(2, 3, 20, 9), ["b", 3, 20, 9]))
    g.Transpose(g.Add(first, g.MatMul(y, g.input(g.normal(1, 24, 9)))), perm=order)
    g.verify()
    assert_launches(g, 2)
