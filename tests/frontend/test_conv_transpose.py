"""The corners of ConvTranspose that docs/operators.md lists, with their values written out."""

import numpy as np
import pytest
from graphs import Graph

import tvm_ext

pytestmark = pytest.mark.usefixtures("each_target")

F = [1, 10, 102, 20, 203, 30, 300]  # uncropped, for x = [1, 2, 3], w = [1, 10, 100] and stride 2


def line(weights=(1, 10, 100), bias=(), opset=22, **attributes):
    g = Graph(opset)
    x = g.input(np.float32([[[1, 2, 3]]]))
    g.ConvTranspose(x, np.float32([[weights]]), *bias, name="up", **{"strides": [2], **attributes})
    return g


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({}, F),
        ({"auto_pad": "VALID"}, F),
        ({"output_shape": [6]}, F[1:]),
        ({"output_shape": [6], "auto_pad": "SAME_LOWER"}, F[1:]),
        ({"output_shape": [6], "auto_pad": "SAME_UPPER"}, F[:6]),
        ({"output_shape": [5], "pads": [2, 0]}, F[1:6]),
        ({"output_shape": [7], "output_padding": [1]}, [*F[1:], 0]),
        ({"output_shape": [8]}, [*F, 0]),
        ({"output_shape": [9]}, [*F, 0, 0]),
        ({"output_shape": [1, 1, 6]}, F[1:]),
        ({"auto_pad": "SAME_UPPER", "output_padding": [1]}, F[1:]),
        ({"auto_pad": "SAME_LOWER", "output_padding": [1]}, F[1:]),
        (
            {"weights": [1, 10], "dilations": [3], "output_padding": [2]},
            [1, 0, 2, 10, 3, 20, 0, 30, 0, 0],
        ),
        ({"pads": [0, -1]}, [*F, 0]),
        ({"pads": [-2, 0]}, [0, 0, *F]),
        ({"pads": [5, 0]}, F[5:]),
        ({"weights": [1, 10], "strides": [4]}, [1, 10, 0, 0, 2, 20, 0, 0, 3, 30]),
    ],
    ids=str,
)
def test_corner(attributes, expected):
    g = line(bias=[np.float32([0.5])], **attributes)
    wanted = [[[value + 0.5 for value in expected]]]
    assert g.run()[0].tolist() == g.expected()[0].tolist() == wanted


@pytest.mark.parametrize("opset", [1, 10, 11, 22, 25])
def test_every_opset_crops_alike(opset):
    assert line(opset=opset, auto_pad="SAME_UPPER").run()[0].ravel().tolist() == F[:6]


def test_same_with_a_kernel_shorter_than_the_stride_warns():
    with pytest.warns(UserWarning, match="ONNX Runtime's is less"):
        (y,) = line(weights=[1], auto_pad="SAME_UPPER").run()
    assert y.ravel().tolist() == [1, 0, 2, 0, 3, 0]


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"output_padding": [2]}, "output_padding 2 must be under the stride 2"),
        ({"output_padding": [-1]}, "output_padding must be at least 0"),
        ({"pads": [1, 0], "auto_pad": "SAME_UPPER"}, "cannot be combined with auto_pad"),
        ({"auto_pad": "SAME"}, "auto_pad cannot be 'SAME'"),
        ({"kernel_shape": [2]}, r"kernel_shape \[2\] is not the weights' \[3\]"),
        ({"bias": [np.float32([1, 2])]}, r"shape of the bias is \[2\], not \[1\]"),
        ({"bias": [np.float64([1])]}, "must have one type"),
        ({"group": 2}, "not divisible by group 2"),
        ({"group": 0}, "not divisible by group 0"),
        ({"strides": [0]}, "strides must be at least 1"),
        ({"strides": [2, 2]}, "strides has 2 values where 1 are needed"),
        ({"strides": [2**40]}, r"strides must be under 2\*\*31"),
        ({"dilations": [1.5]}, "dilations must be of the kind ints"),
        ({"pads": [4, 3]}, r"would have the spatial size \[0\]"),
        ({"output_shape": [1, 2, 6]}, "does not start with batch and channels"),
    ],
    ids=str,
)
def test_invalid_form_is_refused(attributes, cause):
    with pytest.raises(tvm_ext.Error, match=rf"node 'up' \(ConvTranspose\): .*{cause}"):
        tvm_ext.compile(line(**attributes).model())


def test_channels_that_do_not_match_are_refused():
    g = Graph()
    g.ConvTranspose(g.input(g.normal(1, 4, 5, 5)), g.normal(3, 2, 2, 2))
    with pytest.raises(tvm_ext.Error, match="the data has 4 channels but the weights take 3"):
        tvm_ext.compile(g.model())


def test_weights_and_bias_may_change_between_runs():
    g = Graph()
    shapes = [(2, 6, 5, 7), (6, 4, 3, 2), (8,)]
    g.ConvTranspose(*(g.input(g.normal(*shape)) for shape in shapes), group=2, strides=[2, 3])
    model = g.verify()
    g.feeds = {name: g.normal(*x.shape) for name, x in g.feeds.items()}
    np.testing.assert_allclose(model.run(g.feeds)[0], g.expected()[0], atol=1e-5)


def test_no_inserted_zero_is_multiplied():
    """If one were, an infinite weight would turn the outputs of the other phase into NaN."""
    (y,) = line(weights=[np.inf, 1]).run()
    assert y.ravel().tolist() == [np.inf, 1, np.inf, 2, np.inf, 3]


def test_an_input_too_short_for_its_pads_is_an_error():
    g = Graph()
    x = g.input(g.normal(1, 2, 9), [1, 2, "length"])
    g.ConvTranspose(x, g.normal(2, 2, 3), pads=[4, 4])
    with pytest.raises(tvm_ext.Error, match=r"cannot run on x0: float32\[1, 2, 2\].*size \[-4\]"):
        g.verify().run({x: g.normal(1, 2, 2)})
