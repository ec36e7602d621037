"""TensorFlow's backprop calls, against what TensorFlow gave."""

import json
from pathlib import Path

import numpy as np
import pytest
from graphs import assert_agrees
from relay_scripts import evaluate

import tvm_ext
from tvm_ext import relay

SAVED = np.load(Path(__file__).parent.parent / "fixtures/tensorflow/backprop.npz")
OPTIONS = json.loads(str(SAVED["options"]))


@pytest.mark.parametrize("n", range(len(OPTIONS)))
def test_matches_tensorflow_with_channels_first_and_last(n):
    weights, gradient, expected = (SAVED[f"{x}{n}"] for x in ("filter", "gradient", "result"))
    axes = "DHW"[2 - gradient.ndim :]
    call = relay.nn.conv2d_backprop_input if axes == "HW" else relay.nn.conv3d_backprop_input_v2
    outputs, inputs, wanted = [], {}, []
    for layout in (f"N{axes}C", f"NC{axes}"):
        order = [f"N{axes}C".index(axis) for axis in layout]
        options = {
            key: x if key == "padding" else np.reshape(x, (len(order), -1))[order].ravel()
            for key, x in OPTIONS[n].items()
        }
        inputs[layout] = gradient.transpose(order)
        wanted.append(expected.transpose(order))
        given = relay.const(weights), relay.var(layout, shape=inputs[layout].shape)
        sizes = wanted[-1].shape if n % 2 else relay.const(wanted[-1].shape)
        outputs.append(call(sizes, *given, data_format=layout, **options))
    assert_agrees([y.numpy() for y in evaluate(relay.Tuple(outputs), **inputs)], wanted)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"input_sizes": [1, 9, 8, 2]}, r"out_backprop is \[1, 4, 4, 3\], not \[1, 5, 4, 3\]"),
        ({"input_sizes": [1, 8, 8, 3]}, "2 input channels do not divide 3"),
        ({"input_sizes": [2, 2], "padding": "VALID"}, "does not fit in the size 2"),
        ({"input_sizes": relay.var("sizes", shape=[4])}, "a list or a relay.const"),
        ({"strides": [2, 2, 1, 1]}, "1 for the batch and the channels"),
        ({"strides": [1, 0, 2, 1]}, "no less elsewhere"),
        ({"padding": "same"}, "padding cannot be 'same'"),
        ({"explicit_paddings": [0] * 8}, "needs the padding 'EXPLICIT'"),
        ({"data_format": "NDHWC"}, "data_format cannot be"),
    ],
)
def test_refusals(changes, cause):
    arguments = {
        "input_sizes": [1, 8, 8, 2],
        "filter": relay.var("w", shape=(3, 3, 2, 3)),
        "out_backprop": relay.var("g", shape=(1, 4, 4, 3)),
        "strides": [1, 2, 2, 1],
        "padding": "SAME",
    }
    with pytest.raises(tvm_ext.Error, match=cause):
        relay.build(relay.nn.conv2d_backprop_input(**arguments | changes), "cpu")
