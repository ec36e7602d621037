"""On a GPU, many threads share a long line. The reference is NumPy."""

import numpy as np
import pytest
import tvm_ffi
from graphs import Graph
from tvm import tirx

import tvm_ext
from tvm_ext.compiler.driver import Job

pytestmark = pytest.mark.usefixtures("each_target")

# Lengths on both sides of a warp, of a sort's first run, and of those that are cut into pieces.
LENGTHS = (1, 31, 65, 257, 2047, 2050, 9001)
# Shapes of which the middle axis is the line.
LAYOUTS = {"rows": ["n", "length", 1], "columns": [2, "length", "n"], "static": [2, 4133, 3]}


def draws(g, layout, dtype, lengths=LENGTHS):
    """Small whole numbers, so that there are ties, and sums are exact in any order."""
    for length in lengths if "length" in LAYOUTS[layout] else [0, 0]:
        sizes = {"n": int(g.random.integers(1, 11)), "length": length}
        shape = [sizes.get(x, x) for x in LAYOUTS[layout]]
        yield g.random.integers(-100, 100, shape).astype(dtype)


def spoil(g, x):
    """Puts NaNs and infinities into some lines, and makes one all minus infinity."""
    if x.dtype.kind == "f" and x.size:
        for value in (np.nan, np.nan, np.inf, -np.inf):
            x[0, g.random.integers(x.shape[1]), 0] = value
        x[-1, :, -1] = -np.inf
    return x


def declare(g, layout, dtype):
    shape = LAYOUTS[layout]
    return g.input(np.zeros([1 if isinstance(n, str) else n for n in shape], dtype), shape, "x")


def assert_equal(outputs, expected):
    for got, wanted in zip(outputs, expected, strict=True):
        np.testing.assert_array_equal(got, wanted)


CASES = [("rows", "float32"), ("columns", "float32"), ("static", "int8"), ("rows", "int64")]


@pytest.mark.parametrize(("layout", "dtype"), CASES)
def test_extremes_and_their_places(layout, dtype):
    g = Graph()
    x = declare(g, layout, dtype)
    places = g.ArgMax(x, axis=1), g.ArgMin(x, axis=1), g.ArgMax(x, axis=1, select_last_index=1)
    model = g.compile(*places, g.ReduceMax(x, [1]), g.ReduceMin(x, [1]))
    for x in draws(g, layout, dtype):
        last = x.shape[1] - 1 - spoil(g, x)[:, ::-1].argmax(1, keepdims=True)
        first, least = (f(x, 1, keepdims=True) for f in (np.argmax, np.argmin))
        extremes = (f(x, 1, keepdims=True) for f in (np.max, np.min))
        assert_equal(model.run({"x": x}), [first, least, last, *extremes])


@pytest.mark.parametrize(("layout", "dtype"), [*CASES[:2], ("static", "int64")])
def test_sums_and_products(layout, dtype):
    g = Graph()
    x, axis = declare(g, layout, dtype), np.int64(1)
    signs = g.Where(g.Less(x, np.array(0, dtype)), np.array(-1, dtype), np.array(1, dtype))
    running = g.CumSum(x, axis), g.CumSum(x, axis, exclusive=1, reverse=1)
    model = g.compile(*running, g.ReduceSum(x, [1]), g.ReduceProd(signs, [1]))
    for x in draws(g, layout, dtype, (0, *LENGTHS)):
        total, sign = x.sum(1, keepdims=True), np.where(x < 0, -1, 1).prod(1, keepdims=True)
        assert_equal(model.run({"x": x}), [x.cumsum(1), total - x.cumsum(1), total, sign])


def test_a_nan_spoils_only_the_later_running_sums():
    g = Graph()
    x = np.ones((2, 5000), "float32")
    x[0, 3001], x[1, 130] = np.nan, np.inf
    g.CumSum(g.input(x), np.int64(1), exclusive=1)
    assert_equal(g.run(), [np.pad(x.cumsum(1)[:, :-1], [(0, 0), (1, 0)])])


def test_a_running_product_stays_zero():
    g = Graph(26)
    g.CumProd(g.input(np.float32([1, 0, *[1e20] * 3000])), np.int64(0))
    assert_equal(g.run(), [[1, *[0] * 3001]])


def test_the_extremes_of_an_empty_line():
    g = Graph()
    x = g.input(np.zeros((3, 0), "float32"), [3, "n"])
    results = g.run(g.ReduceMax(x, [1], keepdims=0), g.ReduceMin(x, [1], keepdims=0))
    assert_equal(results, [[-np.inf] * 3, [np.inf] * 3])


@pytest.mark.parametrize(("count", "largest"), [(1, 1), (70, 0), (None, 1)])
def test_top_k(count, largest):
    g = Graph()
    x = g.input(np.zeros((1, 1), "float32"), ["n", "length"], "x")
    k = g.Shape(x, start=1) if count is None else [count]
    g.TopK(x, k, largest=largest, outputs=2)
    model = g.compile()
    for x in draws(g, "rows", "float32", [n for n in (1, 64, 71, 257, 1100) if n >= (count or 0)]):
        x = spoil(g, x[:3])[..., 0]
        keys = np.nan_to_num(x, nan=2e3, posinf=1e3, neginf=-1e3)
        order = np.argsort(-keys if largest else keys, 1, kind="stable")[:, :count]
        assert_equal(model.run({"x": x}), [np.take_along_axis(x, order, 1), order])


def test_the_range_of_a_large_tensor():
    g = Graph()
    x = g.normal(1_100_003)
    x[[17, -1]] = -51, 76.5
    _, scale, zero = g.DynamicQuantizeLinear(g.input(x, ["n"]), outputs=3)
    assert_equal(g.run(scale, zero), [0.5, 102])


def test_the_first_of_many_indices_that_is_out_of_range():
    g = Graph()
    indices = g.random.integers(-7, 7, 40_000)
    g.Gather(g.input(g.normal(7)), g.input(indices, ["n"]))
    model = g.verify()
    indices[[39_999, 20_001, 20_480]] = 9, 8, 7
    with pytest.raises(tvm_ext.Error, match="index 8 is outside"):
        model.run(g.feeds)


@pytest.mark.parametrize("op", ["ArgMax", "CumSum", "ReduceMax", "ReduceSum", "TopK"])
def test_no_loop_of_a_gpu_is_long(op, each_target):
    if each_target == "cpu":
        pytest.skip("a CPU's are")
    g = Graph()
    x = g.input(np.zeros((151_936, 1), "float32"))
    arguments = {"ArgMax": [], "CumSum": [np.int64(0)], "TopK": [[300]]}.get(op, [[0]])
    getattr(g, op)(x, *arguments, **{"axis": 0, "outputs": 2} if op == "TopK" else {})
    job = Job(g.model(), each_target)
    loops, launches = [], []
    for func in job.lower(job.signature).functions.values():
        if isinstance(func, tirx.PrimFunc):
            walks = [(tirx.For, loops.append), (tirx.AttrStmt, launches.append)]
            tvm_ffi.structural_walk(func.body, walks)
    assert all(x.extent.value < 1000 for x in loops if isinstance(x.extent, tirx.IntImm))
    assert max(int(x.value) for x in launches if x.node.thread_tag == "blockIdx.x") > 8
