"""The inputs that `check` makes up."""

import numpy as np
import pytest
from graphs import Graph

import tvm_ext
from tvm_ext.frontend.onnx import onnx_file
from tvm_ext.verify.reference.inputs import generate


def generated(g, **shapes):
    model = g.model()
    return generate(onnx_file.signature(model), model, shapes)


def test_lengths_masks_and_scales_are_known_by_name():
    g = Graph()
    ids = g.input(np.zeros((1, 1), np.int64), ["batch", "length"], "ids")
    g.input(np.zeros((1, 1), np.int64), ["batch", "length"], "attention_mask")
    g.input(np.zeros(1, np.int64), ["batch"], "input_lengths")
    g.input(g.normal(3), name="scales")
    g.input(np.int64(0), name="sr")
    g.Gather(g.normal(90, 4), ids)
    inputs = generated(g, ids=(6, 11))
    lengths, mask = inputs["input_lengths"], inputs["attention_mask"]
    assert lengths.max() == 11 and 1 <= lengths.min() < 11
    assert mask[0].all() and mask[:, 0].all() and not mask.all() and (np.diff(mask) <= 0).all()
    assert (abs(inputs["scales"] - 1) < 0.3).all() and inputs["sr"] == 16_000
    assert 50 < inputs["ids"].max() < 90


def test_lengths_and_divisors_are_known_by_their_use():
    g = Graph()
    x = g.Div(
        g.input(g.normal(1, 4, 3), ["steps", 4, 3]), g.input(g.normal(40, 1, 1), ["steps", 1, 1])
    )
    g.RNN(
        x, g.normal(1, 2, 3), g.normal(1, 2, 2), "", g.input(np.zeros(4, np.int32)), hidden_size=2
    )
    inputs = generated(g, x0=(40, 4, 3))
    assert inputs["x1"].min() > 0.5 and inputs["x2"].max() == 40
    assert tvm_ext.check(g.model())


def test_an_input_that_cannot_be_guessed_is_asked_for():
    g = Graph()
    g.Reshape(g.input(g.normal(6)), g.input(np.array([2, 3]), name="wanted"))
    with pytest.raises(tvm_ext.Error, match=r"input 'wanted' holds sizes.*give it with -i"):
        tvm_ext.check(g.model())
    g = Graph()
    g.input(np.zeros(1, np.int64), name="lengths")
    g.Relu(g.input(g.normal(1, 2, 3), [1, "height", "width"]))
    with pytest.raises(tvm_ext.Error, match="input 'lengths' holds lengths along an unknown axis"):
        generated(g, x1=(1, 5, 7))


def test_outputs_that_are_all_nan_are_no_pass():
    g = Graph()
    g.Acosh(g.Neg(g.Abs(g.input(g.normal(4)))))
    with pytest.raises(tvm_ext.Error, match=r"every output is NaN; give \['x0'\]"):
        tvm_ext.check(g.model())
