"""Operators and attributes that ONNX has dropped."""

import numpy as np
import pytest
from graphs import Graph, assert_agrees


@pytest.mark.parametrize(
    ("name", "attributes"),
    [
        ("ImageScaler", {"scale": 0.5, "bias": [1.0, 2.0, 3.0]}),
        ("Crop", {"border": [1, 2, 0, 1]}),
        ("Crop", {"border": [2, 1, 0, 0], "scale": [3, 2]}),
        *(
            (x, {"alpha": 1.5, "beta": -0.3})
            for x in ("Affine", "ScaledTanh", "ParametricSoftplus")
        ),
    ],
)
def test_an_experimental_operator(name, attributes):
    g = Graph(opset=8)
    getattr(g, name)(g.input(g.normal(2, 3, 6, 5), ["n", 3, "h", "w"]), **attributes)
    g.verify_with_peer()


@pytest.mark.parametrize("opset", [9, 15])
def test_the_reference_takes_the_stored_statistics(opset):
    g = Graph(opset=opset)
    g.BatchNormalization(g.input(g.normal(2, 3, 4)), *abs(g.normal(4, 3)), momentum=0.5)
    assert_agrees(g.expected(), g.peer())


def test_dynamic_slice():
    g = Graph(opset=9)
    g.DynamicSlice(g.input(g.normal(4, 6)), g.input(np.array([1])), np.array([-1]), np.array([1]))
    g.verify_with_peer()


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_an_axis_says_where_the_second_operand_begins(axis):
    g = Graph(opset=6)
    a, b = g.normal(3, 3, 3, 3), g.normal(3, 3)
    g.Sub(g.input(a), g.input(b), broadcast=1, axis=axis)
    assert_agrees(g.run(), [a - b.reshape(3, 3, *[1] * (2 - axis))])


@pytest.mark.parametrize("shape", [(3,), (3, 4)])
def test_statistics_that_are_not_spatial(shape):
    g = Graph(opset=7)
    x, (scale, bias, mean, root) = g.normal(2, 3, 4), g.normal(4, *shape)
    g.BatchNormalization(g.input(x), scale, bias, mean, root**2 + 1, spatial=0, epsilon=0.0)
    scale, bias, mean, root = (y.reshape(3, -1) for y in (scale, bias, mean, root))
    assert_agrees(g.run(), [(x - mean) / np.sqrt(root**2 + 1) * scale + bias])
