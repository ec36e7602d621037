"""What `torch.compile(backend="tvm_ext")` promises, beside PyTorch's eager results."""

import itertools
import json
import random

import pytest
import torch
from eager import agree, normal
from processes import command_line
from torch import nn
from torch.nn import functional as F

import tvm_ext
from tvm_ext.compiler import entry
from tvm_ext.runtime.model import Model


@pytest.fixture
def compiled(monkeypatch):
    """The ONNX models that the backend compiles."""
    models, original = [], entry.compile

    def recording(proto, **options):
        models.append(proto)
        return original(proto, **options)

    monkeypatch.setattr(entry, "compile", recording)
    return models


def network():
    layers = nn.ConvTranspose2d(3, 8, 4, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 3)
    return nn.Sequential(*layers).eval()


def test_one_compile_serves_every_size(compiled):
    agree(network(), [normal(2, 3, 5, 6)], [normal(4, 3, 9, 7)], dynamic=True)
    assert len(compiled) == 1


def test_our_operators_arrive_whole(compiled):
    def function(x, weight, labels):
        scores = torch.einsum(
            "nchw,cd,de->nehw", F.conv_transpose2d(x, weight), x[0, :, 0], x[0, 0]
        )
        return nn.CrossEntropyLoss()(scores, labels), F.nll_loss(scores, labels)

    agree(function, [normal(2, 3, 4, 4), normal(3, 3, 2, 2), torch.randint(4, (2, 5, 5))])
    kinds = [node.op_type for node in compiled[0].graph.node]
    wanted = "ConvTranspose Einsum SoftmaxCrossEntropyLoss NegativeLogLikelihoodLoss"
    assert [kinds.count(kind) for kind in wanted.split()] == [1, 1, 1, 1]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_single_rows_margin_loss_is_a_scalar(mode):
    with mode():
        agree(nn.MultiLabelMarginLoss(reduction="none"), [normal(4), torch.tensor([3, 0, -1, 1])])


@pytest.mark.parametrize("shape", [(5,), (6, 5), (2, 5, 3), (2, 5, 3, 4)], ids=str)
def test_every_form_of_the_losses(shape):
    def function(scores, labels, shares, weight):
        forms = itertools.product(["none", "mean", "sum"], [None, weight], [0.0, 0.2])
        found = []
        for reduction, weights, smoothing in forms:
            options = {"reduction": reduction, "label_smoothing": smoothing}
            found.append(F.cross_entropy(scores, labels, weights, ignore_index=1, **options))
            found.append(F.cross_entropy(scores, shares, weights, **options))
        return found, F.nll_loss(scores, labels, weight, ignore_index=1, reduction="sum")

    axis = min(1, len(shape) - 1)
    labels = torch.randint(5, shape[:axis] + shape[axis + 1 :])
    agree(function, [normal(*shape), labels, normal(*shape).softmax(axis), normal(5).abs()])


@pytest.mark.parametrize("seed", range(6))
def test_random_transposed_convolutions(seed):
    draw = random.Random(seed)
    rank, groups, stride = 1 + seed % 3, draw.choice([1, 2]), draw.randint(1, 3)
    dilation = draw.randint(1, 3)
    layer = getattr(nn, f"ConvTranspose{rank}d")(
        *(4, 6, draw.randint(2, 4), stride, draw.randint(0, 2)),
        *(draw.randrange(max(stride, dilation)), groups, seed % 2 == 0, dilation),
    )
    agree(layer, [normal(2, 4, *[6] * rank)], [normal(3, 4, *[7] * rank)])


def through_data(module):
    module[0].weight.data[0, 0, 0, 0] += 5  # PyTorch's version counter does not see this


def by_assignment(module):
    module[3].weight = nn.Parameter(normal(4, 8, 3, 3))


def in_a_buffer(module):
    module[1].running_mean.numpy()[2] = -3


@pytest.mark.parametrize("change", [through_data, by_assignment, in_a_buffer])
def test_changed_weights_are_seen(change, compiled):
    module, x = network(), normal(1, 3, 5, 5)
    ours = agree(module, [x])
    with torch.no_grad():
        for step in (change, through_data):
            before = module(x)
            step(module)
            assert not torch.equal(before, module(x))
            torch.testing.assert_close(ours(x), module(x), rtol=2e-5, atol=2e-5)
    assert len(compiled) == 2


def test_a_linear_layer_reads_its_weights_in_each_call(compiled):
    for _ in range(2):
        agree(nn.Linear(4, 3), [normal(2, 4)])
    assert len(compiled) == 1


def test_graph_breaks_and_writes_to_inputs(compiled):
    def function(x, total):
        y = x.tanh()
        total.add_(y.sum())
        return y * 2 if y.sum() > 0 else y - 1

    ours = torch.compile(function, backend="tvm_ext")
    for x in (normal(5).abs(), -normal(5).abs()):
        totals = torch.ones(()), torch.ones(())
        torch.testing.assert_close(ours(x, totals[0]), function(x, totals[1]))
        torch.testing.assert_close(*totals)
    assert len(compiled) == 3


def test_numbers_may_vary_between_calls():
    def function(x, count, factor):
        return x[:count] * factor + count // 2, x.shape[0] * 2

    ours = torch.compile(function, backend="tvm_ext")
    for arguments in [(normal(9), 3, 0.5), (normal(8), 4, 1.5), (normal(7), -3, 2.5)]:
        torch.testing.assert_close(ours(*arguments), function(*arguments))


def test_tensors_are_not_copied_and_keep_their_strides(monkeypatch):
    seen, run = [], Model.run

    def watched(self, feeds, **options):
        seen.extend([*feeds.values(), *run(self, feeds, **options)])
        return seen[-1:]

    monkeypatch.setattr(Model, "run", watched)
    x = normal(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    y = torch.compile(lambda x: (x * 2)[:, 1:], backend="tvm_ext")(x)
    torch.testing.assert_close(y, (x * 2)[:, 1:], check_stride=True)
    assert all(array.flags.c_contiguous for array in seen)
    assert [array.ctypes.data for array in seen] == [x.data_ptr(), y.untyped_storage().data_ptr()]
    assert x.untyped_storage().resizable()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16], ids=str)
def test_other_types(dtype):
    module = nn.Sequential(network(), nn.LayerNorm(8, 2**-16), nn.Linear(8, 3), nn.GELU()).to(dtype)
    agree(module, [normal(1, 3, 5, 5).to(dtype)], tolerance=100 * torch.finfo(dtype).eps)


def test_torchs_seed_repeats_noise():
    noisy, draws = torch.compile(torch.randn_like, backend="tvm_ext"), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(noisy(torch.zeros(4000)))
    assert torch.equal(draws[0], draws[1]) and not torch.equal(draws[0], draws[2])
    assert abs(draws[0].std() - 1) < 0.1


def test_an_operator_that_we_lack_costs_only_itself(compiled):
    def function(x):
        y = torch.lgamma(x.exp() + 1).t()
        return torch.lgamma(y @ x).tanh() + x.exp(), y

    x = normal(4, 4).abs()
    with pytest.warns(UserWarning, match="a node to PyTorch.*lgamma") as caught:
        torch.testing.assert_close(torch.compile(function, backend="tvm_ext")(x), function(x))
    assert sum("tvm-ext" in str(warning.message) for warning in caught) == 1
    assert len(compiled) == 3


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (torch.lgamma, "lacks the operator aten.lgamma"),
        (lambda x: F.interpolate(x[None], None, 1.2, "linear"), "resizes 4 to 4 by the inexact"),
        (lambda x: torch.fft.fft(x).abs(), "the type complex64"),
    ],
)
def test_what_we_lack_is_left_to_pytorch(function, reason):
    x = normal(4, 4)
    with pytest.warns(UserWarning, match=reason):
        torch.testing.assert_close(torch.compile(function, backend="tvm_ext")(x), function(x))


@pytest.mark.parametrize(
    ("function", "node"),
    [
        (lambda table, n: F.embedding(n, table), "embedding"),
        (lambda table, n: F.cross_entropy(table, n), "cross_entropy"),
        (lambda table, n: F.one_hot(n, 2), "one_hot|Class values"),
    ],
)
def test_a_bad_index_names_its_node(function, node):
    table = normal(2, 2)
    ours = agree(function, [table, torch.tensor([1, 0])])
    for index in (2, -1):
        with pytest.raises(tvm_ext.Error, match=node) as caught, torch.no_grad():
            ours(table, torch.tensor([0, index]))
        assert str(2**62) not in str(caught.value)


def test_options_reach_the_compiler():
    agree(network(), [normal(1, 3, 4, 4)], options={"force": {"conv_transpose": "naive"}})
    with pytest.raises(Exception, match="'winogard' is not supported"):
        agree(torch.tanh, [normal(2)], options={"winogard": False})


def test_bench_times_the_backend():
    words = "bench --suite torch --only dcgan-1 --peers eager --rounds 1 --json"
    (result,) = json.loads(command_line(*words.split()).stdout)["results"]
    assert [(x["ms"] > 0, x["fault"]) for x in result["engines"].values()] == [(True, "")] * 2
