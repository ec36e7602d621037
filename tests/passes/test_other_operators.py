"""The operators around ours, on the default schedule or rewritten, at static and symbolic sizes."""

import numpy as np
import pytest
from graphs import Graph, assert_agrees

from tvm_ext.runtime.model import is_built
from tvm_ext.verify.reference.ort import onnx_runtime

pytestmark = pytest.mark.usefixtures("each_target")

i64, f32 = np.int64, np.float32

OPERATORS = {
    "max pool": lambda g, x: g.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
    "average pool": lambda g, x: g.AveragePool(x, kernel_shape=[2, 3], pads=[1] * 4),
    "wide pool": lambda g, x: g.MaxPool(x, kernel_shape=[4, 5], strides=[1, 2], pads=[2] * 4),
    "global pool": lambda g, x: g.GlobalAveragePool(x),
    "concat": lambda g, x: g.Concat(x, g.Sigmoid(x), axis=1),
    "pad": lambda g, x: g.Pad(x, i64([0, 0, 1, 2, 0, 0, 3, 0])),
    "reflect": lambda g, x: g.Pad(x, i64([0, 0, 1, 2, 0, 0, 3, 1]), mode="reflect"),
    "nearest": lambda g, x: g.Resize(x, "", f32([1, 1, 2, 2])),
    "bilinear": lambda g, x: g.Resize(x, "", f32([1, 1, 2, 2]), mode="linear"),
    "slice": lambda g, x: g.Slice(x, i64([1, -5]), i64([-1, 2**62]), i64([2, 3])),
    "split": lambda g, x: g.Mul(*g.Split(x, axis=1, num_outputs=2, outputs=2)),
    "transpose": lambda g, x: g.Transpose(x, perm=[0, 2, 3, 1]),
    "flatten": lambda g, x: g.Flatten(g.Relu(x)),
    "depth to space": lambda g, x: g.DepthToSpace(x, blocksize=2),
    "instance norm": lambda g, x: g.InstanceNormalization(x, g.normal(8), g.normal(8)),
    "group norm": lambda g, x: g.GroupNormalization(x, g.normal(8), g.normal(8), num_groups=2),
    "layer norm": lambda g, x: g.LayerNormalization(g.Transpose(x, perm=[0, 2, 3, 1]), g.normal(8)),
    "prelu": lambda g, x: g.PRelu(x, g.normal(8, 1, 1)),
    "mean": lambda g, x: g.ReduceMean(x, i64([1, 3]), keepdims=0),
    "max": lambda g, x: g.ReduceMax(x, i64([2])),
    "argmax": lambda g, x: g.ArgMax(x, axis=1),
    "top k": lambda g, x: g.TopK(x, i64([3]), axis=1, outputs=2),
    "where": lambda g, x: g.Where(g.Greater(x, f32(0)), g.Sqrt(g.Abs(x)), g.Exp(x)),
    "gather": lambda g, x: g.Gather(x, i64([[7, -1], [0, 2]]), axis=1),
}


@pytest.mark.parametrize("symbolic", [False, True], ids=["static", "symbolic"])
@pytest.mark.parametrize("name", OPERATORS)
def test_agrees_with_onnx_runtime(name, symbolic):
    g = Graph()
    x = g.input(g.normal(2, 8, 37, 30), ["n", 8, "h", "w"] if symbolic else None)
    OPERATORS[name](g, x)
    model, reference = g.compile(), onnx_runtime(g.model().SerializeToString(), 1)
    assert is_built(model), "the sizes did not stay symbolic"
    for feeds in [g.feeds, *[{x: g.normal(1, 8, 4, 4)}] * symbolic]:
        assert_agrees(model.run(feeds), reference(feeds))


@pytest.mark.parametrize("name", ["instance norm", "group norm", "layer norm"])
def test_normalising_off_centre_values_keeps_its_accuracy(name):
    g = Graph()
    x = g.normal(1, 8, 200, 200)
    OPERATORS[name](g, g.input(x))
    model = g.compile()
    np.testing.assert_allclose(model.run({"x0": x + 1000})[0], g.expected()[0], atol=5e-3)


def test_a_transpose_before_an_axis_of_one_takes_our_kernel():
    g = Graph()
    g.Transpose(g.input(g.normal(40, 50, 1)), perm=[1, 0, 2])
    g.verify()
    assert [kernel.operator for kernel in g.kernels()] == ["einsum"]


def test_no_name_in_the_model_reaches_a_kernels_source():
    g = Graph()
    shape = ["half", 4, "h */", "2 * (w + 1)"]
    x, y = (g.input(g.normal(2, 4, 6, 6), shape, name) for name in ("1/x", "float"))
    wide = g.ConvTranspose(g.Sin(x, name="/0/Sin"), g.normal(4, 4, 3, 3), name="é; }\n#error")
    pooled = g.MaxPool(wide, kernel_shape=[3, 3], name="threadIdx.x")
    g.Cos(g.Add(g.Softmax(pooled, axis=1, name="kernel"), y, name="a.b"))
    g.verify()
