"""An operator means the same for constants, for formulas of sizes and for tensors."""

import zlib

import numpy as np
import onnx
import pytest
from differential import judging
from graphs import Graph
from onnx import TensorProto

import tvm_ext
from tvm_ext.frontend.onnx import registry

i32, i64, f32 = np.int32, np.int64, np.float32
LEAST, MOST, HASH, BIG = -(2**63), 2**63 - 1, 2654435761, 2**41


def assert_equal(outputs, expected):
    for got, wanted in zip(outputs, expected, strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


def three_ways(g, array):
    """`array` as a constant, as a formula of a size, and as an input."""
    size = g.Squeeze(g.Shape(g.input(np.zeros(3, "float32"), ["n"])), i64([0]))
    code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    return array, g.Add(g.Cast(size, to=code), array - 3), g.input(array)


@pytest.mark.parametrize("op", [x for x in judging.operators() if onnx.defs.has(x)])
def test_every_operator(op):
    for sample in judging.three_ways(zlib.crc32(op.encode()), op):
        assert not judging.fault(sample)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("extreme", [False, True])
def test_integer_corners(each_target, dtype, extreme):
    """Each result is that of the kernel, which other tests hold to the manual."""
    g, limits = Graph(), np.iinfo(dtype)
    a, b = np.array([[7, -7, 7, -7, 5, 0], [2, 2, -2, -2, 0, -1]], dtype)
    if extreme:
        a, b = np.array([[limits.min, limits.max, 50_000], [-1, 2, 50_000]], dtype)
    outputs = []
    for x, y in zip(three_ways(g, a), three_ways(g, b)):
        steps = [getattr(g, op)(x, y) for op in ("Add", "Sub", "Mul", "Div", "Mod", "Max")]
        steps += [g.Mod(x, y, fmod=1), g.Neg(x), g.Abs(x), g.ReduceProd(x)]
        outputs.append(g.Cast(g.Concat(*steps, axis=0), to=TensorProto.INT64))
    *others, kernel = g.run(*outputs)
    assert_equal(others, [kernel] * 2)
    assert_equal([kernel[2 * len(a) : 3 * len(a)]], [i64(a * b)])


def test_a_guarded_division_by_a_size_of_zero():
    g = Graph()
    size = g.Shape(g.input(np.zeros(0, "float32"), ["n"]))
    g.ConstantOfShape(g.Where(g.Equal(size, i64(0)), i64(2), g.Div(i64(6), size)))
    assert_equal(g.run(), [f32([0, 0])])


def test_float_corners(each_target):
    g = Graph()
    x = f32([np.nan, np.inf, -np.inf, -0.0, 0.5, -2.5])
    outputs = []
    for a in (x, g.input(x)):
        steps = [getattr(g, op)(a) for op in ("Relu", "Sign", "Round", "Neg", "ReduceMax")]
        steps += [getattr(g, op)(a, x[::-1].copy()) for op in ("Max", "Min", "Div")]
        steps += [
            g.Mod(a, f32(2), fmod=1),
            g.Softplus(g.Mul(a, f32(1e3))),
            g.Clip(a, f32(0), f32(1)),
        ]
        outputs.append(g.Concat(*steps, axis=0))
    constant, kernel = g.run(*outputs)
    np.testing.assert_allclose(constant, kernel, rtol=1e-6)


@pytest.mark.parametrize("axes", [[-2, -1], [2, 0], [-1, 0]])
def test_unsqueeze_of_a_constant_in_an_old_operator_set(axes):
    g = Graph(11)
    g.Unsqueeze(x := g.normal(8), axes=axes)
    assert_equal(g.run(), [np.expand_dims(x, axes)])


def test_constants_are_known_while_importing():
    """Sizes, and the weights that kernels pack, rest on that."""
    g = Graph()
    pads = g.Slice(
        g.Reshape(g.Range(i64(0), i64(4), i64(1)), i64([2, 2])), [-1], [LEAST], [0], [-1]
    )
    ramp = g.Trilu(g.Expand(g.Range(f32(0), f32(1), f32(0.4)), i64([3, 1])))
    g.Mul(g.Sqrt(g.ReduceSum(ramp)), g.Cast(pads, to=TensorProto.FLOAT))
    assert "R.call" not in (script := tvm_ext.from_onnx(g.model()).script())
    assert "R.multiply" not in script
    g.verify_with_peer()


def test_a_converter_alone_decides(monkeypatch):
    entry = registry.Operator("Neg", lambda node: node.required(0, "data"))
    monkeypatch.setitem(registry._OPERATORS, ("", "Neg"), entry)
    g = Graph()
    outputs = [g.Neg(x) for x in three_ways(g, i64([5]))]
    assert_equal(g.run(*outputs, cache=False), [i64([5])] * 3)


@pytest.mark.parametrize("factor", [HASH, 70_000, 6364136223846793005])
def test_a_size_wraps_round(each_target, factor):
    g, n = Graph(), i64([50_000])
    product = g.Mul(g.Shape(g.input(np.zeros(n, "float32"), ["n"])), i64([factor]))
    narrow = g.Cast(product, to=TensorProto.INT32)
    wide, rest = g.Cast(narrow, to=TensorProto.INT64), g.Mod(product, i64([7]))
    model = g.compile(wide, g.Less(narrow, i32(0)), rest, g.ConstantOfShape(rest))
    true = n * factor
    assert_equal(
        model.run(g.feeds), [i64(i32(true)), i32(true) < 0, true % 7, np.zeros(true % 7, "float32")]
    )
    assert len(model._contents.programs) == 1


def test_sizes_in_int32_stay_symbolic():
    """As tf2onnx computes them."""
    g = Graph()
    x = g.input(g.normal(2, 5, 4), ["a", "b", 4])
    a, b, c = g.Split(g.Cast(g.Shape(x), to=TensorProto.INT32), num_outputs=3, outputs=3)
    shape = g.Concat(g.Div(g.Mul(g.Mul(a, b), c), i32([2])), i32([2]), axis=0)
    g.Reshape(x, g.Cast(shape, to=TensorProto.INT64))
    assert "tensor_to_shape" not in tvm_ext.from_onnx(g.model()).script()
    g.verify_with_peer()


def test_a_size_beyond_int32_wraps_round_too():
    g = Graph()
    x = g.input(np.zeros((2**31 + 5, 0), "float32"), ["n", "m"])
    g.Cast(g.Cast(g.Shape(x), to=TensorProto.INT32), to=TensorProto.INT64)
    with pytest.warns(UserWarning):
        assert_equal(g.run(), [i64([5 - 2**31, 0])])


@pytest.mark.parametrize("bounds", [(BIG, BIG + 3, 1), (0, BIG, BIG // 4), (-BIG, -BIG - 5, -2)])
def test_a_range_of_large_values(each_target, bounds):
    g, (start, limit, step) = Graph(), map(i64, bounds)
    outputs = [
        g.Range(a, b, step)
        for a, b in zip(three_ways(g, np.array(start)), three_ways(g, np.array(limit)))
    ]
    assert_equal(g.run(*outputs), [i64(range(*bounds))] * 3)


def test_a_range_over_every_int64():
    g = Graph()
    g.Range(g.input(i64(LEAST)), g.input(i64(MOST)), i64(2**62))
    assert_equal(g.run(), [i64(range(LEAST, MOST, 2**62))])


@pytest.mark.parametrize(
    "end",
    [
        lambda g, a, b: g.Sub(b, a),
        lambda g, a, b: g.Sub(b, i64([BIG])),
        lambda g, a, b: g.Add(g.Neg(a), b),
        lambda g, a, b: g.Cast(g.Cast(b, to=TensorProto.INT32), to=TensorProto.INT64),
        lambda g, a, b: g.Where(g.Equal(a, b), i64([1]), i64([3])),
        lambda g, a, b: g.Where(g.Equal(a, i64([BIG])), i64([3]), i64([1])),
    ],
)
def test_a_small_size_from_large_values(each_target, end):
    g = Graph()
    x = g.normal(8)
    g.Slice(g.input(x), i64([0]), end(g, g.input(i64([BIG])), g.input(i64([BIG + 3]))))
    assert_equal(g.run(), [x[:3]])


@pytest.mark.parametrize("use", ["Add", "MatMul", "PRelu"])
def test_a_computed_size_of_one_broadcasts(each_target, use):
    g = Graph()
    x = g.input(g.normal(3, 2, 2), ["n", 2, 2])
    kept = g.Compress(x, g.input(np.array([False, True, True]), ["n"]), axis=0)
    getattr(g, use)(x, g.Slice(kept, i64([0]), i64([1])))
    g.verify_with_peer()


@pytest.mark.parametrize("count", [1, 2, 4])
def test_a_computed_size_may_be_a_code_of_reshape(count):
    g = Graph()
    found = g.Shape(g.NonZero(g.input(np.arange(4) < count)), start=1)
    g.Reshape(g.input(g.normal(2, 3)), g.Concat(g.Sub(found, i64([2])), i64([3]), axis=0))
    g.verify_with_peer()


@pytest.mark.parametrize("operator", ["Add", "Expand"])
@pytest.mark.parametrize("copies", [1, 3])
def test_an_inputs_size_of_one_broadcasts_to_a_computed_size(each_target, operator, copies):
    g = Graph()
    kept = g.Compress(g.input(np.float32([1, 2, 3]), ["n"]), g.input([True, False, True], ["n"]))
    longer = g.Pad(g.Tile(kept, np.int64([copies])), np.int64([0, 2]))
    one = g.input(np.float32([0]), ["m"])
    g.Add(longer, one) if operator == "Add" else g.Expand(longer, g.Shape(one))
    np.testing.assert_array_equal(g.run()[0], [1, 3] * copies + [0, 0])


def test_an_old_concat_joins_along_the_second_axis():
    g = Graph(opset=3)
    g.Concat(g.input(np.float32([[0, 1]])), np.float32([[2, 3]]))
    np.testing.assert_array_equal(g.run()[0], [[0, 1, 2, 3]])


def test_an_empty_tensor_with_a_symbolic_size_is_flattened():
    g = Graph()
    g.Compress(g.input(np.zeros((2, 7, 0), "float32"), [2, "n", 0]), g.input(np.zeros(0, bool)))
    assert g.run()[0].shape == (0,)


@pytest.mark.timeout(60)
def test_a_slice_whose_axes_follow_from_sizes():
    g = Graph()
    x = g.normal(2, 3, 4, 5)
    data = g.input(x, ["a", "b", "c", "d"])
    axes = g.Sub(g.Shape(data), np.int64([-1, 5, 3, 5]))
    starts, ends, steps = np.int64([[0, 1, 2, 1], [2**62, 4, -(2**62), 9], [2, 3, -1, 1]])
    g.Slice(data, starts, ends, axes, steps)
    np.testing.assert_array_equal(g.run()[0], x[1:, 2::-1, 1:4:3, ::2])


def test_a_floored_remainder_of_floats(each_target):
    g = Graph(opset=28)
    a, b = np.float32([[5, -5, 4, -4], [-3, 3, -2, 2]])
    g.Mod(g.input(a), g.input(b))
    assert g.run()[0].tobytes() == np.mod(a, b).tobytes()


def test_half_precision_constants_are_alike_on_every_target(each_target):
    g, distances = Graph(), np.float16([8, 16, 32, 64, 128])
    ratio = g.Div(g.Log(g.Div(distances, np.float16(8))), np.float16(np.log(16)))
    buckets = g.Cast(g.Mul(ratio, np.float16(8)), to=TensorProto.INT64)
    g.Add(buckets, g.input(np.int64(0)))
    assert g.run()[0].tolist() == [0, 1, 3, 5, 7]
