"""Special values, old operator sets, and forms that importers are known to get wrong."""

import numpy as np
import pytest
from graphs import BFLOAT16, Graph, assert_agrees, skip_unless_usable
from onnx import TensorProto

import tvm_ext

f16, f32, i32, i64 = np.float16, np.float32, np.int32, np.int64
NAN, INF = np.nan, np.inf
SMALL = f32([-12, -17, -30])
BOXES, SCORES = f32([[[0, 0, 2, 2], [0, 1, 2, 3], [5, 5, 6, 6]]]), f32([[[2, 1, -1]]])
LEAST = np.iinfo(i32).min

# How each is built from its inputs, those inputs, and the answer by the specification.
ANSWERS = {
    "Relu of NaN": (lambda g, x: g.Relu(x), [f32([NAN, 1, -1])], f32([NAN, 1, 0])),
    "Relu of NaN, fused": (
        lambda g, x: g.Relu(g.MatMul(x, f32([[1, -1]]))),
        [f32([[NAN], [2]])],
        f32([[NAN, NAN], [2, 0]]),
    ),
    "Clip of NaN": (lambda g, x: g.Clip(x, f32(0), f32(6)), [f32([NAN, 9, -2])], f32([NAN, 6, 0])),
    "Celu with a negative alpha": (
        lambda g, x: g.Celu(x, alpha=-1.0),
        [f32([-2, -1, 1, 2])],
        f32([1 - np.exp(2), 1 - np.exp(1), 1, 2]),
    ),
    "Sign of NaN": (lambda g, x: g.Sign(x), [f32([NAN, -3, 0])], f32([NAN, -1, 0])),
    "Min of NaN": (lambda g, a, b: g.Min(a, b), [f32([NAN, 1]), f32([1, NAN])], f32([NAN, NAN])),
    "NaN is not itself": (lambda g, x: g.Equal(x, x), [f32([NAN, 1])], np.array([False, True])),
    "NaN is not less": (
        lambda g, x: g.Not(g.Less(x, f32(0))),
        [f32([NAN, -1])],
        np.array([True, False]),
    ),
    "NaN times zero": (
        lambda g, x: g.Mul(g.MatMul(x, f32([[1]])), f32(0)),
        [f32([[NAN], [INF], [1]])],
        f32([[NAN], [NAN], [0]]),
    ),
    "division by either zero": (
        lambda g, x: g.Concat(
            *(g.Div(g.MatMul(x, f32([[1]])), f32(z)) for z in (0.0, -0.0)), axis=0
        ),
        [f32([[1]])],
        f32([[INF], [-INF]]),
    ),
    "ReduceMax of NaN": (
        lambda g, x: g.ReduceMax(x, i64([1]), keepdims=0),
        [f32([[NAN] + [1] * 40, [1] * 40 + [NAN], [-INF] * 41])],
        f32([NAN, NAN, -INF]),
    ),
    "ReduceMin of nothing": (
        lambda g, x: g.ReduceMin(x, i64([1]), keepdims=0),
        [np.zeros((2, 0), f32)],
        f32([INF, INF]),
    ),
    "ReduceMean of integers": (lambda g, x: g.ReduceMean(x), [i32([2, 4, 10])], i32([5])),
    "ReduceSumSquare over no axes": (
        lambda g, x: g.ReduceSumSquare(x, noop_with_empty_axes=1),
        [f32([-2, 3])],
        f32([4, 9]),
    ),
    "ArgMax of NaN": (lambda g, x: g.ArgMax(x), [f32([1, NAN, 7, NAN])], i64([1])),
    "ArgMax of minus infinity": (lambda g, x: g.ArgMax(x), [f32([-INF, -INF])], i64([0])),
    "a tie under a scale that is rounded": (
        lambda g, x: g.Resize(
            x,
            "",
            "",
            i64([2]),
            coordinate_transformation_mode="asymmetric",
            nearest_mode="round_prefer_ceil",
        ),
        [np.arange(7, dtype=f32)],
        f32([0, 4]),
    ),
    "Hardmax of nothing": (lambda g, x: g.Hardmax(x), [none := np.zeros((2, 0), f32)], none),
    "MaxPool of minus infinity": (
        lambda g, x: g.MaxPool(x, kernel_shape=[2], pads=[1, 0]),
        [f32([[[-INF, -INF, NAN]]])],
        f32([[[-INF, -INF, NAN]]]),
    ),
    "Softplus keeps its digits": (
        lambda g, x: g.Log(g.Softplus(x)),
        [SMALL],
        f32(np.log(np.log1p(np.exp(SMALL.astype(float))))),
    ),
    "Log at its ends": (
        lambda g, x: g.Log(x),
        [f32([0, -1, INF, NAN, 1e-40])],
        f32([-INF, NAN, INF, NAN, np.log(1e-40)]),
    ),
    "huge angles": (
        lambda g, x: g.Add(g.Sin(x), g.Cos(x)),
        [angles := f32([0.5, -19999, 3e5, -1e20] * 5)],
        f32(np.sin(angles.astype(float)) + np.cos(angles.astype(float))),
    ),
    "integer division": (
        lambda g, a, b: g.Div(a, b),
        [i32([-7, 7, LEAST]), i32([2, 0, -1])],
        i32([-3, 0, LEAST]),
    ),
    "integer remainder": (
        lambda g, a, b: g.Mod(a, b),
        [i32([-7, 7, LEAST]), i32([2, 0, -1])],
        i32([1, 0, 0]),
    ),
    "Tanh after bfloat16": (
        lambda g, x: g.Tanh(g.Cast(x, to=TensorProto.FLOAT)),
        [f32([-1, 0.5, 2]).astype(BFLOAT16)],
        np.tanh(f32([-1, 0.5, 2])),
    ),
    "Elu in float16": (lambda g, x: g.Elu(x), [f16([-1, 2])], f16([np.expm1(-1), 2])),
    "OneHot has the type of its values": (
        lambda g, x: g.OneHot(x, i64([3]), i32([0, 7])),
        [i64([0, -1, 3])],
        i32([[7, 0, 0], [0, 0, 7], [0, 0, 0]]),
    ),
    "LRN of an even size": (
        lambda g, x: g.LRN(x, size=2, alpha=2.0, beta=1.0),
        [f32([1, 2, 3]).reshape(1, 3, 1, 1)],
        f32([1 / 6, 2 / 14, 3 / 10]).reshape(1, 3, 1, 1),
    ),
    "LayerNormalization follows axis": (
        lambda g, x: g.LayerNormalization(x, f32([1, 1]), axis=1, epsilon=0.0),
        [f32([[[-1, -1], [1, 1]]])],
        f32([[[-1, -1], [1, 1]]]),
    ),
    "Expand broadcasts both ways": (
        lambda g, x, shape: g.Expand(x, shape),
        [f32([[1], [2]]), i64([1, 2])],
        f32([[1, 1], [2, 2]]),
    ),
    "no score threshold": (
        lambda g, boxes, limit: g.NonMaxSuppression(boxes, SCORES, limit, f32([0.2])),
        [BOXES, i64([2**63 - 1])],
        i64([[0, 0, 0], [0, 0, 2]]),
    ),
    "a valid index under a mask": (
        lambda g, t: g.Mul(g.Gather(f32([-INF, 2, 4, 8]), t), g.Cast(g.Less(t, i64(3)), to=1)),
        [i64([1, 3])],
        f32([2, 0]),
    ),
    "a negative index under a mask": (
        lambda g, x, t: g.Where(g.Equal(t, i64(0)), f32(0), g.GatherElements(x, t, axis=1)),
        [f32([[1, 2, 3]] * 3), i64([[0], [-1], [-3]])],
        f32([[0], [3], [1]]),
    ),
    "an infinity under a product": (
        lambda g, x, t: g.Mul(
            g.GatherElements(x, t, axis=1), g.Cast(g.Not(g.Equal(t, i64(0))), to=1)
        ),
        [f32([[INF, 2]] * 2), i64([[0], [1]])],
        f32([[NAN], [2]]),
    ),
}


@pytest.mark.usefixtures("each_target")
@pytest.mark.parametrize("name", ANSWERS)
def test_answer(name):
    g, (build, inputs, answer) = Graph(), ANSWERS[name]
    build(g, *map(g.input, inputs))
    assert_agrees(g.run(), [answer])


@pytest.mark.parametrize(
    ("opset", "build"),
    [
        (11, lambda g, x: g.Mul(x, g.Softmax(g.normal(1, 1, 2, 4), axis=1))),
        (11, lambda g, x: g.Hardmax(x, axis=2)),
        (9, lambda g, x: g.Clip(g.Div(x, f32(0)), min=0.0)),
        (10, lambda g, x: g.TopK(x, i64([3]), outputs=2)),
        (9, lambda g, x: g.TopK(x, k=3, outputs=2)),
        (10, lambda g, x: g.Resize(x, f32([1, 1, 0.6, 0.6]))),
        (7, lambda g, x: g.Upsample(x, scales=[1.0, 1.0, 2.0, 1.5], mode="linear")),
        (9, lambda g, x: g.Slice(x, starts=[1], ends=[9], axes=[3])),
    ],
)
def test_an_older_operator_set_keeps_its_meaning(opset, build):
    g = Graph(opset)
    build(g, g.input(g.normal(1, 1, 2, 4)))
    g.verify_with_peer()


def test_a_huge_mask_does_not_blur_its_neighbours():
    g = Graph()
    x = g.normal(1, 32, 20, 20)
    x[:, 0, 11:, 15:] = -1e9
    g.Conv(g.input(x), g.normal(32, 32, 3, 3) / 17, pads=[1] * 4)
    (got,), (wanted,) = g.run(force={"conv": "winograd"}), g.expected()
    for part in (np.s_[..., :14], np.s_[..., :10, :]):
        np.testing.assert_allclose(got[part], wanted[part], atol=1e-4)


def test_a_long_chain_is_one_kernel_with_each_step_once():
    g = Graph()
    x = g.input(g.normal(8, 64))
    for _ in range(10):
        x = g.Add(x, g.Tanh(g.Gelu(x)))
    g.verify()
    (kernel,) = g.kernels()
    assert len(kernel.fused) == 30


def test_one_error_lists_every_node_in_the_way():
    g = Graph()
    x = g.input(g.normal(2, 3))
    unknown = g.StringNormalizer(x, name="first")
    wrong = g.Add(g.Relu(x), g.normal(4), name="second")
    g.Concat(g.Softmax(x, axis=5, name="third"), g.Relu(x, name="fourth", slope=2), axis=0)
    with pytest.raises(tvm_ext.Error) as caught:
        g.compile(unknown, wrong, *g.nodes[-1].output)
    for part in (
        "StringNormalizer (node 'first')",
        "'second' (Add)",
        "'third' (Softmax)",
        "'slope'",
    ):
        assert part in str(caught.value)


def test_the_reference_knows_the_older_hardmax():
    g = Graph(11)
    g.Hardmax(g.input(g.normal(2, 3, 4)), axis=1)
    assert_agrees(g.expected(), g.peer())


def test_an_output_that_two_nodes_write_is_refused():
    g = Graph()
    x = g.input(g.normal(3))
    g.Relu(x, name="twice"), g.Neg(x, name="twice")
    with pytest.raises(tvm_ext.Error, match="already produced its output 'twice:0'"):
        g.compile()


def test_a_map_of_float16_on_any_opencl_device():
    skip_unless_usable("opencl")
    g = Graph()
    x = f16([-1, 2, NAN, 6e4, 1e-7])
    g.Mul(g.Elu(g.input(x)), g.OneHot(g.input(i64([[0], [3]])), i64(5), f16([1, 2])))
    assert_agrees(tvm_ext.compile(g.model(), "opencl").run(g.feeds), g.expected())
