"""Hand-written Relax in other layouts and types reaches our kernels. PyTorch is the reference."""

from pathlib import Path

import cases
import numpy as np
import pytest
import torch
from graphs import Graph, assert_agrees, kernels
from hypothesis import given, settings
from hypothesis import strategies as st
from relay_scripts import normal
from torch.nn import functional
from tvm import relax
from tvm.relax import op

import tvm_ext

FIRST, LAST = (0, 3, 1, 2), (0, 2, 3, 1)


def module(body, **arrays):
    bb = relax.BlockBuilder()
    params = [relax.Var(x, relax.TensorType(y.shape, y.dtype.name)) for x, y in arrays.items()]
    with bb.function("main", params):
        bb.emit_func_output(body(bb, *params))
    return bb.get()


def verify(body, expected, **arrays):
    """Gives the kernels."""
    mod = module(body, **arrays)
    assert_agrees(tvm_ext.compile(mod).run(arrays), [np.asarray(expected)], rtol=1e-4)
    return kernels(mod)


def transposes(listed):
    return sum(bool({"permute_dims", "transpose"} & set(x.fused)) for x in listed)


@pytest.mark.parametrize(
    ("layout", "kernel_layout", "out_layout"),
    [("NWC", "WOI", "NWC"), ("NCHW", "OIHW", "NHWC"), ("NDHWC", "DHWIO", "NDHWC")],
)
def test_layouts_output_padding_and_a_wider_result(layout, kernel_layout, out_layout):
    rank = len(layout) - 2
    axes = "DHW"[-rank:]
    x, w = (
        normal(2, 4, *(3, 4, 5)[:rank]).astype("float16"),
        normal(4, 3, *[3] * rank).astype("float16"),
    )
    expected = getattr(functional, f"conv_transpose{rank}d")(
        torch.tensor(x).float(), torch.tensor(w).float(), None, 2, 1, 1, 2
    )
    weights = relax.const(w.transpose([f"IO{axes}".index(n) for n in kernel_layout]).copy())
    options = 2, 1, 1, 1, 2, layout, kernel_layout, out_layout, "float32"
    listed = verify(
        lambda bb, x: bb.emit(getattr(op.nn, f"conv{rank}d_transpose")(x, weights, *options), "up"),
        expected.permute([f"NC{axes}".index(n) for n in out_layout]),
        x=x.transpose([f"NC{axes}".index(n) for n in layout]),
    )
    assert [x.nodes[0] for x in listed if x.operator == "conv_transpose"] == ["up"]


def test_blocked_layouts():
    x, w = normal(1, 8, 5, 5), normal(12, 8, 3, 3)
    expected = functional.conv2d(torch.tensor(x), torch.tensor(w)).numpy()
    listed = verify(
        lambda bb, x, w: op.nn.conv2d(x, w, data_layout="NCHW4c", kernel_layout="OIHW2o"),
        np.moveaxis(expected.reshape(1, 3, 4, 3, 3), 2, -1),
        x=np.moveaxis(x.reshape(1, 2, 4, 5, 5), 2, -1),
        w=np.moveaxis(w.reshape(6, 2, 8, 3, 3), 1, -1),
    )
    assert "conv" in [x.operator for x in listed]


def test_the_loss_of_one_sample():
    x, t = normal(7), np.array(2)
    listed = verify(
        lambda bb, x, t: op.nn.nll_loss(op.nn.log_softmax(x), t, reduction="none"),
        functional.cross_entropy(torch.tensor(x), torch.tensor(t)),
        x=x,
        t=t,
    )
    assert [x.fused for x in listed] == [["log_softmax", "nll_loss"]]


def channels_first(function):
    return lambda x: function(x.permute(FIRST)).permute(LAST)


def steps(shape):
    """For a channels-last tensor: each operator in Relax, and in PyTorch."""
    vector, plane = normal(shape[3]), normal(shape[2], shape[3])
    statistics = [vector, vector + 1, -vector, vector**2 + 1]
    gamma, beta, mean, variance = map(torch.tensor, statistics)
    return {
        "bias": (lambda x: x + relax.const(vector), lambda x: x + gamma),
        "plane": (lambda x: relax.const(plane) - x, lambda x: torch.tensor(plane) - x),
        "gate": (lambda x: x * op.sigmoid(x), functional.silu),
        "clip": (lambda x: op.clip(x, -1.0, 2.0), lambda x: x.clip(-1, 2)),
        "where": (
            lambda x: op.where(x > relax.const(vector), x, -x),
            lambda x: x.where(x > gamma, -x),
        ),
        "pad": (
            lambda x: op.nn.pad(x, [0, 0, 1, 2, 0, 3, 1, 0], pad_value=0.5),
            lambda x: functional.pad(x, [1, 0, 0, 3, 1, 2], value=0.5),
        ),
        "slice": (
            lambda x: op.strided_slice(x, [1, -2], [1, 0], [99, 99], [1, 2]),
            lambda x: x[:, 1:, ::2],
        ),
        "concat": (lambda x: op.concat([x, op.abs(x)], -1), lambda x: torch.cat([x, x.abs()], -1)),
        "pool": (
            lambda x: op.nn.max_pool2d(x, (3, 1), padding=(1, 0), layout="NHWC"),
            channels_first(lambda x: functional.max_pool2d(x, (3, 1), 1, (1, 0))),
        ),
        "resize": (
            lambda x: op.image.resize2d(
                x, (shape[1], 2 * shape[2]), layout="NHWC", method="nearest_neighbor"
            ),
            lambda x: x.repeat_interleave(2, 2),
        ),
        "centre": (lambda x: x - op.mean(x, [1, 2], True), lambda x: x - x.mean([1, 2], True)),
        "softmax": (op.nn.softmax, lambda x: x.softmax(-1)),
        "prelu": (
            lambda x: op.nn.prelu(x, relax.const(vector), 3),
            channels_first(lambda x: functional.prelu(x, gamma)),
        ),
        "norm": (
            lambda x: op.nn.batch_norm(x, *map(relax.const, statistics), 3, training=False)[0],
            channels_first(lambda x: functional.batch_norm(x, mean, variance, gamma, beta)),
        ),
    }


def verify_between_layers(names):
    x = normal(2, 5, 6, 3)
    expected, calls = torch.tensor(x), []
    for name in ["layer", *names, "layer"]:
        if name == "layer":
            w = normal(expected.shape[3], 4, 2, 3) / 4
            calls.append(
                lambda x, w=w: op.nn.conv2d_transpose(x, relax.const(w), data_layout="NHWC")
            )
            expected = functional.conv_transpose2d(
                expected.permute(FIRST), torch.tensor(w)
            ).permute(LAST)
        else:
            call, reference = steps(expected.shape)[name]
            calls, expected = [*calls, call], reference(expected)

    def body(bb, x):
        for call in calls:
            x = bb.emit(call(x))
        return x

    assert transposes(verify(body, expected, x=x)) == 2


NAMES = list(steps((1, 1, 1, 1)))


def test_transposes_cancel_across_every_operator():
    verify_between_layers(NAMES)


@settings(max_examples=cases.scaled(3))
@given(st.lists(st.sampled_from([*NAMES, "layer"]), max_size=4))
def test_transposes_cancel_in_random_chains(names):
    verify_between_layers(names)


def test_onnx_with_transposes_around_each_layer():
    """As tf2onnx writes Keras without its optimiser. A tensor between the layers is an output."""
    g = Graph()

    def layer(x, channels, name):
        weights = g.normal(channels, 3, 2, 2)
        y = g.ConvTranspose(g.Transpose(x, perm=FIRST), weights, name=name)
        return g.Relu(g.Add(g.Transpose(y, perm=LAST), g.normal(3)), name=f"{name}_relu")

    x = g.input(g.normal(2, 5, 6, 3), ["n", 5, 6, 3])
    y = layer(x, 3, "first")
    cut = g.Slice(y, np.array([1, -6]), np.array([99, 99]), np.array([1, 2]))
    padded = g.Pad(g.Concat(g.Add(cut, x), x, axis=3), np.array([0, 1, 0, 0, 0, 0, 2, 0]))
    z = layer(padded, 6, "second")
    assert transposes(g.kernels(z)) == 2
    fused = [x.nodes for x in g.kernels(z) if x.operator == "conv_transpose"]
    assert [(x[0], x[-1]) for x in fused] == [("first", "first_relu"), ("second", "second_relu")]
    g.verify(z, y)


@pytest.mark.parametrize("name", ["static", "dynamic", "volume"])
def test_keras_exports_transpose_only_their_input_and_output(name):
    assert transposes(kernels(Path(__file__).parent.parent / f"fixtures/keras/{name}.onnx")) <= 2
