"""LSTM, GRU and RNN against ONNX Runtime."""

import platform

import numpy as np
import onnx
import pytest
from graphs import Graph, assert_agrees
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import tvm_ext

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
EVERYTHING = ("bias", "lengths", "state", "peepholes")


def layer(kind, steps=5, batch=3, hidden=20, parts=EVERYTHING, dtype="float32", **attributes):
    """The steps and the batch are symbolic, and the weights do not depend on them."""
    g, features, units = Graph(), 6, GATES[kind] * hidden
    directions = 1 + (attributes.get("direction") == "bidirectional")

    def weights(*shape):
        return (Graph(seed=sum(shape)).normal(directions, *shape) / np.sqrt(shape[-1])).astype(
            dtype
        )

    def state():
        array = g.normal(directions, batch, hidden, dtype=dtype)
        return g.input(array, [directions, "batch", hidden]) if "state" in parts else ""

    lengths = (steps - np.arange(batch, dtype=np.int32) ** 2) % (steps + 1)
    inputs = [
        g.input(g.normal(steps, batch, features, dtype=dtype), ["steps", "batch", features], "x"),
        weights(units, features),
        weights(units, hidden),
        weights(2 * units) if "bias" in parts else "",
        g.input(lengths, ["batch"], "lengths") if "lengths" in parts else "",
        state(),
    ]
    if kind == "LSTM":
        inputs += [state(), weights(3 * hidden) if "peepholes" in parts else ""]
    outputs = 3 if kind == "LSTM" else 2
    getattr(g, kind)(*inputs, name="layer", outputs=outputs, hidden_size=hidden, **attributes)
    return g


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [("LSTM", {}), ("GRU", {}), ("GRU", {"linear_before_reset": 1}), ("RNN", {})],
    ids=["lstm", "gru", "gru_reset_last", "rnn"],
)
def test_every_input_at_several_sizes(kind, attributes, each_target):
    attributes = {"direction": "bidirectional", **attributes}
    compiled = layer(kind, **attributes).verify_with_peer()
    for steps, batch in ((1, 1), (8, 14)):
        g = layer(kind, steps, batch, **attributes)
        assert_agrees(compiled.run(g.feeds), g.peer())


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_threads_share_the_steps_of_a_wide_layer(kind):
    g = layer(kind, batch=7, hidden=203, direction="reverse")
    (note,) = (x for x in g.kernels() if x.operator == "recurrence")
    assert note.parameters == {"apart": 0} or tvm_ext.compile(g.model()).threads == 1
    g.verify_with_peer()


def test_the_tiles_of_a_narrower_processor():
    if platform.machine() != "x86_64":
        pytest.skip("AVX2 is an extension of x86-64")
    layer("LSTM", batch=5, direction="bidirectional").verify_with_peer(
        target={"kind": "llvm", "mcpu": "x86-64-v3"}
    )


def check_a_random_layer(data):
    kind = data.draw(st.sampled_from(list(GATES)))
    direction = data.draw(st.sampled_from(["forward", "reverse", "bidirectional"]))
    attributes = {"direction": direction, "clip": data.draw(st.sampled_from([None, 0.7]))}
    if flag := {"LSTM": "input_forget", "GRU": "linear_before_reset"}.get(kind):
        attributes[flag] = data.draw(st.integers(0, 1))
    sizes = [data.draw(st.integers(1, most)) for most in (9, 9, 150)]
    parts = data.draw(st.sets(st.sampled_from(EVERYTHING)))
    layer(kind, *sizes, parts, **attributes).verify_with_peer()


@settings(max_examples=3, phases=[Phase.generate])
@given(st.data())
def test_random_layers(data):
    check_a_random_layer(data)


@settings(max_examples=40, phases=[Phase.generate])
@given(st.data())
def test_many_random_layers(data):
    check_a_random_layer(data)


@pytest.mark.parametrize(
    ("names", "alphas", "betas"),
    [
        (
            "HardSigmoid Softsign Elu Sigmoid ScaledTanh Affine",
            [0.3, 0.8, 1.2, 0.5],
            [0.4, 0.7, 0.1],
        ),
        ("Sigmoid LeakyRelu Softplus Sigmoid ThresholdedRelu Relu", [0.2, 0.1], None),
    ],
)
def test_each_direction_has_its_own_activations(names, alphas, betas):
    chosen = {"activations": names.split(), "activation_alpha": alphas, "activation_beta": betas}
    layer("LSTM", parts=["bias"], direction="bidirectional", **chosen).verify_with_peer()


def test_the_batch_may_come_first():
    g = layer("LSTM", direction="bidirectional")
    every, *last = g.peer()
    model = g.model()
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("layout", 1))
    swapped = {name: x.swapaxes(0, 1) if x.ndim == 3 else x for name, x in g.feeds.items()}
    for info in model.graph.input:
        for dim, size in zip(info.type.tensor_type.shape.dim, swapped[info.name].shape):
            dim.dim_value = size
    expected = [every.transpose(2, 0, 1, 3), *(x.swapaxes(0, 1) for x in last)]
    assert_agrees(tvm_ext.compile(model).run(swapped), expected)


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_other_types(dtype):
    layer("GRU", parts=["bias", "state"], dtype=dtype).verify(rtol={"float16": 1e-2}.get(dtype))


def test_weights_may_be_inputs():
    g = Graph()
    x, w, r = (g.input(g.normal(*shape) / 2) for shape in ((4, 1, 3), (1, 15, 3), (1, 15, 5)))
    g.GRU(x, w, r, outputs=2, hidden_size=5)
    g.verify()


def test_empty_sequences_and_bad_lengths():
    g = layer("LSTM", direction="bidirectional")
    compiled = g.compile()
    for steps, batch in ((0, 2), (3, 0)):
        every, *last = compiled.run(layer("LSTM", steps, batch, direction="bidirectional").feeds)
        assert every.shape == (steps, 2, batch, 20)
        assert all(x.shape == (2, batch, 20) and not x.any() for x in last)
    for length, message in ((7, "exceeds the sequence's by 2"), (-3, "negative length: -3")):
        with pytest.raises(tvm_ext.Error, match=f"'layer'.*{message}"):
            compiled.run(g.feeds | {"lengths": np.array([1, length, 2], np.int32)})
    assert_agrees(compiled.run(g.feeds), g.peer())


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"direction": "sideways"}, "direction cannot be 'sideways'"),
        ({"activations": ["Tanh"]}, "activations must list 3 names"),
        ({"activations": ["Tanh", "Gelu", "Tanh"]}, "no activation is called 'gelu'"),
        ({"clip": -1.0}, "clip must be positive"),
        ({"layout": 2}, "layout must be 0 or 1"),
    ],
)
def test_bad_attributes(attributes, message):
    with pytest.raises(tvm_ext.Error, match=f"'layer'.*{message}"):
        layer("LSTM", **attributes).compile()


def test_weights_of_the_wrong_shape():
    g = Graph()
    g.LSTM(g.input(g.normal(2, 1, 3)), g.normal(1, 16, 3), g.normal(1, 12, 4), name="layer")
    with pytest.raises(tvm_ext.Error, match=r"'layer'.*recurrent weights is \[1, 12, 4\]"):
        g.compile()


@pytest.mark.parametrize("per_channel", [False, True])
def test_quantised_lstm(per_channel, each_target):
    g, hidden = Graph(), 24
    shape = (2, 4 * hidden) if per_channel else (2,)
    levels = [g.random.integers(-60, 60, (2, n, 4 * hidden)).astype(np.int8) for n in (10, hidden)]
    ranges = [g.random.uniform(0.002, 0.006, shape).astype(np.float32), np.zeros(shape, np.int8)]
    x = g.input(g.normal(6, 1, 10), ["steps", 1, 10])
    attributes = {"direction": "bidirectional", "hidden_size": hidden, "domain": "com.microsoft"}
    bias = g.normal(2, 8 * hidden)
    g.DynamicQuantizeLSTM(x, *levels, bias, *[""] * 4, *ranges * 2, outputs=3, **attributes)
    g.verify_with_peer()
