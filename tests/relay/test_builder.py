"""Relay's builder calls, against PyTorch."""

import cases
import numpy as np
import pytest
import torch
from graphs import assert_agrees
from hypothesis import given, settings
from hypothesis import strategies as st
from relay_scripts import evaluate, kernel_names, normal, upsampler
from torch.nn import functional

import tvm_ext
from tvm_ext import relay
from tvm_ext.relay import tvm


def arranged(array, plain, layout):
    return np.transpose(np.asarray(array), [plain.index(axis) for axis in layout])


@settings(max_examples=cases.scaled(8))
@given(st.data())
def test_convolutions_in_any_layout(data):
    rank, transposed = data.draw(st.sampled_from([(2, True), (1, True), (3, True), (2, False)]))
    axes, groups = "DHW"[-rank:], data.draw(st.integers(1, 2))
    plain, plain_kernel = f"NC{axes}", ("IO" if transposed else "OI") + axes
    layout, kernel_layout, out_layout = (
        "".join(data.draw(st.permutations(x))) for x in (plain, plain_kernel, plain)
    )
    kernel, strides, dilation, pads = (
        data.draw(st.tuples(*[st.integers(*bounds)] * rank))
        for bounds in ((1, 3), (1, 3), (1, 2), (0, 1))
    )
    extra = (
        {"output_padding": [data.draw(st.integers(0, x - 1)) for x in strides]}
        if transposed
        else {}
    )
    x = normal(2, 2 * groups, *(5, 6, 7)[:rank])
    w, b = (
        normal(*((2 * groups, 3) if transposed else (3 * groups, 2)), *kernel),
        normal(3 * groups),
    )
    reference = getattr(functional, f"conv{'_transpose' * transposed}{rank}d")
    options = {"dilation": dilation, "groups": groups, "padding": pads, **extra}
    expected = reference(*map(torch.tensor, (x, w, b)), strides, **options).relu()

    x = arranged(x, plain, layout)
    y = getattr(relay.nn, f"conv{rank}d{'_transpose' * transposed}")(
        relay.var("x", shape=x.shape),
        relay.var("w"),
        strides,
        channels=3 * groups,
        kernel_size=kernel,
        data_layout=layout,
        kernel_layout=kernel_layout,
        out_layout=out_layout,
        **options,
    )
    y = relay.nn.relu(relay.nn.bias_add(y, relay.var("b"), out_layout.index("C")))
    result = evaluate(y, x=x, w=arranged(w, plain_kernel, kernel_layout), b=b)
    assert_agrees([result.numpy()], [arranged(expected, plain, out_layout)])


def test_uneven_padding_and_a_depthwise_multiplier():
    x, w = normal(1, 3, 5, 6), normal(3, 2, 3, 3)
    y = relay.nn.conv2d(
        relay.var("x", shape=x.shape), relay.const(w), padding=(0, 1, 2, 0), groups=3
    )
    padded = functional.pad(torch.tensor(x), (1, 0, 0, 2))
    expected = functional.conv2d(padded, torch.tensor(w).reshape(6, 1, 3, 3), groups=3)
    assert_agrees([evaluate(y, x=x).numpy()], [expected.numpy()])


def test_channels_last_layers_keep_no_transpose_between_them():
    y = relay.var("data", shape=(1, 6, 5, 3))
    for n in range(3):
        options = {"channels": 4, "kernel_size": 3, "data_layout": "NHWC", "kernel_layout": "HWOI"}
        y = relay.nn.conv2d_transpose(y, relay.var(f"{n}_weight"), **options)
        y = relay.nn.relu(relay.nn.bias_add(y, relay.var(f"{n}_bias"), axis=-1))
    mod, params = relay.testing.create_workload(y)
    names = kernel_names(relay.build(mod, "cpu", params=params))
    assert names == ["einsum", *["conv_transpose"] * 3, "einsum"]


@pytest.mark.parametrize(
    ("shape", "reduction"),
    [((5,), "none"), ((6, 5), "mean"), ((2, 5, 3), "none"), ((2, 5, 3, 2), "sum")],
)
def test_loss(shape, reduction):
    axis, x, w = min(1, len(shape) - 1), normal(*shape), normal(5) ** 2
    sizes = shape[:axis] + shape[axis + 1 :]
    t = (np.arange(np.prod(sizes, dtype=int)) % 5).reshape(sizes)
    scores = relay.nn.log_softmax(relay.var("x", shape=shape), axis)
    y = relay.nn.nll_loss(
        scores, relay.var("t", shape=sizes, dtype="int32"), relay.var("w"), reduction, 3
    )
    expected = functional.cross_entropy(
        *map(torch.tensor, (x, t, w)), ignore_index=3, reduction=reduction
    )
    run = relay.create_executor("vm", y, target="cpu").evaluate()
    assert_agrees([run(x, t, w).numpy()], [expected.numpy()])
    with pytest.raises(tvm_ext.Error, match=r"^node 'nll_loss_0'.*7"):
        run(x, np.full_like(t, 7), w)


def test_einsum_add_and_tuples_at_any_size():
    a, b = relay.var("a", shape=(relay.Any(), 4)), normal(4, 3)
    product = relay.einsum([a, relay.const(b)], "ij,jk->ik")
    outputs = relay.Tuple([relay.add(product, relay.const(1.5)), product + product, a])
    run = relay.create_executor().evaluate(relay.Function([a], outputs))
    results = [(x, run(x)) for x in (normal(2, 4), normal(7, 4), normal(7, 4, seed=1))]
    for x, result in results:
        assert_agrees([y.asnumpy() for y in result], [x @ b + 1.5, 2 * x @ b, x])


def test_an_expression_is_evaluated_at_once():
    x = relay.var("x", shape=(2,), dtype="int32")
    value = relay.create_executor().evaluate(x + relay.const([1, 2]), {x: relay.const([5, 6])})
    assert (value.dtype, value.numpy().tolist()) == ("int32", [6, 8])


def test_types_are_inferred():
    mod, _ = upsampler((relay.Any(), 3, 4, 5))
    main = relay.transform.InferType()(mod)["main"]
    assert main.params[1].checked_type == relay.TensorType((3, 2, 3, 3))
    assert main.body.checked_type == relay.TensorType((relay.Any(), 2, 9, 11), "float32")
    assert "conv2d_transpose" in str(mod)


def test_recast_computes_in_another_type():
    x = relay.var("x", shape=(2,))
    mod = relay.transform.recast(
        tvm.IRModule.from_expr(x + relay.const(1.0)), "float16", "float16", ["add"]
    )
    y = evaluate(mod, x=[2048, 1]).numpy()
    assert (y.dtype, y.tolist()) == (np.float32, [2048, 2])


def test_xavier():
    weight, bias = np.zeros((40, 20, 5), "float32"), np.ones(3)
    for name, array in {"up_weight": weight, "up_bias": bias}.items():
        relay.testing.init.Xavier()(name, array)
    assert not bias.any()
    assert np.abs(weight).max() == pytest.approx((3 / (30 * 5)) ** 0.5, rel=0.02)
    with pytest.raises(tvm_ext.Error, match="must end in one of weight"):
        relay.testing.init.Xavier()("kernel", weight)


X, W = relay.var("x", shape=(1, 4, 5, 5)), relay.var("w", shape=(4, 2, 3, 3))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: relay.nn.conv2d_transpose(X, relay.var("w")), "needs channels and kernel_size"),
        (lambda: relay.nn.conv2d_transpose(X, W, channels=4), "2 output channels .* channels=4"),
        (lambda: relay.nn.conv2d_transpose(X, W, kernel_size=(2, 2)), r"kernel_size=\[2, 2\]"),
        (lambda: relay.nn.conv2d_transpose(X, W, strides=(1, 1, 1)), "strides must be 2 whole"),
        (lambda: relay.nn.conv2d_transpose(X, W, strides=0), "strides must be at least 1"),
        (lambda: relay.nn.conv2d_transpose(X, W, data_layout="NHW"), "not an order of the axes"),
        (lambda: relay.nn.conv3d_transpose(X, W), "not in the layout NCDHW"),
        (lambda: relay.nn.conv2d(X, W), "4 channels but the weights take 2"),
        (lambda: relay.nn.conv2d(X, normal(2, 4, 1, 1)), "relay.var or relay.const"),
        (lambda: relay.nn.bias_add(X, relay.var("b", shape=[1])), r"bias is \[1\], not \[4\]"),
        (lambda: relay.nn.log_softmax(X, 4), "node 'log_softmax_0'"),
        (lambda: relay.nn.relu(relay.var("v")), "'v' has no shape"),
        (lambda: relay.add(X, relay.const(1)), "one type, not float32 and int32"),
        (lambda: relay.add(X, W), "node 'add_0'"),
        (lambda: relay.const([2**40]), "int64, but must be int32"),
        (lambda: relay.var("x", shape=(-1, 3)), r"whole numbers or relay.Any\(\)"),
        (lambda: relay.Function([X], X + relay.var("y", shape=[1])), "'y' is not a parameter"),
        (lambda: X + relay.var("x", shape=[1]), "2 of the function's parameters are called 'x'"),
    ],
)
def test_refusals(make, cause):
    with pytest.raises(tvm_ext.Error, match=cause):
        relay.build(make(), "cpu")


def test_parameters_must_fit_their_variables():
    with pytest.raises(tvm_ext.Error, match=r"'w' has shape \[2, 4, 3, 3\], not \[4, 2, 3, 3\]"):
        relay.build(relay.nn.conv2d_transpose(X, W), "cpu", params={"w": normal(2, 4, 3, 3)})
