"""Gradients through `torch.compile(backend="tvm_ext")`, beside eager's in float64."""

import copy
import itertools
import random

import pytest
import torch
from eager import agree_in_training, gradients
from graphs import kernels
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint

from tvm_ext.compiler import entry
from tvm_ext.runtime.model import Model
from tvm_ext.runtime.program import Program

pytestmark = pytest.mark.usefixtures("fenced")


def trained(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


@pytest.fixture
def compiled(monkeypatch):
    """The ONNX models that the backend compiles."""
    models, original = [], entry.compile
    monkeypatch.setattr(entry, "compile", lambda x, **y: models.append(x) or original(x, **y))
    return models


def random_layer(seed):
    draw = random.Random(seed)
    rank, groups = draw.choice([1, 2, 2, 3]), draw.choice([1, 1, 2, 5])
    channels = [groups * draw.choice([1, 3, 8, 21, 70][: 7 - rank - groups // 2]) for _ in range(2)]
    kernel, stride, pad, dilation = (
        [draw.randint(low, high) for _ in range(rank)]
        for low, high in ((1, 15 if rank == 1 else 4), (1, 3), (0, 2), (1, 2))
    )
    options = {"groups": groups, "dilation": dilation}
    if seed % 2:
        options["output_padding"] = [draw.randrange(max(pair)) for pair in zip(stride, dilation)]
    kind = getattr(nn, f"Conv{'Transpose' * (seed % 2)}{rank}d")
    sizes = [
        (k - 1) * d + draw.randint(6, [900, 40, 9][rank - 1]) for k, d in zip(kernel, dilation)
    ]
    return kind(*channels, kernel, stride, pad, **options), [
        draw.randint(2, 4),
        channels[0],
        *sizes,
    ]


@pytest.mark.parametrize("seed", range(16))
def test_random_convolutions(seed):
    layer, shape = random_layer(seed)
    shapes = [shape, [shape[0] + 1, shape[1], *(n + 1 for n in shape[2:])]][: 1 + (seed % 4 > 1)]
    dtype, tolerance = (torch.float32, 2e-3) if seed % 5 == 4 else (torch.float64, 1e-10)
    calls = ([trained(*x, dtype=dtype)] for x in shapes)
    agree_in_training(layer.to(dtype), *calls, tolerance=tolerance, dynamic=len(shapes) > 1)


@pytest.mark.parametrize("seed", [0, 1])
def test_the_plain_gradient_of_a_filter(seed):
    layer, shape = random_layer(seed)
    options = {"force": {"filter_gradient": "naive"}}
    agree_in_training(layer.double(), [trained(*shape)], options=options)


@pytest.mark.parametrize("seed", range(8))
def test_random_einsums(seed):
    draw = random.Random(seed)
    sizes = {label: draw.randint(1, 7) for label in "abcde"}
    terms = [
        "".join(draw.choices("abcde", k=draw.randint(1, 3))) for _ in range(draw.randint(1, 3))
    ]
    used = sorted(set("".join(terms)))
    equation = f"{','.join(terms)}->{''.join(draw.sample(used, draw.randint(0, len(used))))}"
    operands = [trained(*map(sizes.get, term)) for term in terms]
    agree_in_training(lambda *x: torch.einsum(equation, *x) * 2, operands)


@pytest.mark.parametrize("shape", [(5,), (6, 5), (2, 5, 3, 4)], ids=str)
def test_every_form_of_the_losses(shape):
    def function(scores, labels, shares, weight):
        found = []
        for how, weights, smoothing in itertools.product(
            ["none", "mean", "sum"], [None, weight], [0.0, 0.2]
        ):
            options = {"reduction": how, "label_smoothing": smoothing}
            found.append(F.cross_entropy(scores, labels, weights, ignore_index=1, **options))
            found.append(F.cross_entropy(scores, shares, weights, **options))
            found.append(F.nll_loss(scores, labels, weights, ignore_index=1, reduction=how))
        return found

    axis = min(1, len(shape) - 1)
    labels = torch.randint(2 * (len(shape) == 1), 5, shape[:axis] + shape[axis + 1 :])
    agree_in_training(
        function, [trained(*shape), labels, trained(*shape), trained(5).detach().abs()]
    )


HEADS = {
    "plain": lambda y, labels: F.cross_entropy(y.view(-1, y.size(-1)), labels.view(-1)),
    "shifted": lambda y, labels: F.cross_entropy(
        y[..., :-1, :].contiguous().flatten(0, 1), labels[:, 1:].flatten(), label_smoothing=0.1
    ),
    "turned": lambda y, labels: F.cross_entropy(
        y.transpose(1, 2), labels, torch.arange(y.size(-1)).to(y.dtype), reduction="none"
    ),
}


@pytest.mark.parametrize(
    ("form", "dynamic"), [("plain", True), ("shifted", False), ("turned", False)]
)
def test_a_head_never_stores_its_logits(form, dynamic, compiled):
    layer = nn.Linear(70, 1003, bias=form != "plain").double()

    def call(rows):
        labels = torch.randint(1003, (2, rows))
        labels[:, ::3] = -100
        return trained(2, rows, 70), labels

    calls = [call(rows) for rows in (290, 33)[: 1 + dynamic]]
    agree_in_training(
        lambda x, labels: HEADS[form](layer(x), labels), *calls, modules=[layer], dynamic=dynamic
    )
    forward, backward = compiled
    assert "HeadGradients" in [node.op_type for node in backward.graph.node]
    assert [x.operator for x in kernels(forward)].count("linear_loss") == 1


def block():
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.LeakyReLU(0.2), nn.MaxPool2d(3, 2)),
        *(
            nn.ConvTranspose2d(8, 6, 4, 2, 1),
            nn.GroupNorm(2, 6),
            nn.SiLU(),
            nn.AvgPool2d(3, 2, 1, True, False),
        ),
        *(
            nn.Upsample(None, 2, "bilinear"),
            nn.InstanceNorm2d(6),
            nn.Upsample(None, 3),
            nn.ELU(0.3),
        ),
        *(
            nn.Upsample((17, 40), None, "bilinear", True),
            nn.AdaptiveAvgPool2d((5, 7)),
            nn.LayerNorm(7),
        ),
    ).double()


def test_layers_around_them_and_their_running_statistics():
    module, x = block(), trained(2, 3, 13, 16)
    ours, theirs = copy.deepcopy(module), copy.deepcopy(module)
    agree_in_training(module, [x])
    for call in (torch.compile(ours, backend="tvm_ext"), theirs):
        call(x)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    agree_in_training(module.eval(), [x])
    agree_in_training(module.float(), [x.detach().float().requires_grad_()], tolerance=1e-3)


def test_a_transformer_at_any_length():
    table = nn.Embedding(20, 16, 3).double()
    layer = nn.TransformerEncoderLayer(16, 2, 24, 0, "gelu", batch_first=True).double()

    def function(tokens):
        x = layer(table(tokens))[:, None]
        return F.scaled_dot_product_attention(
            x.repeat(1, 2, 1, 1), x, x, is_causal=True, enable_gqa=True
        )

    calls = ([torch.randint(20, size)] for size in ((3, 9), (4, 30)))
    agree_in_training(function, *calls, modules=[table, layer], dynamic=True)


def test_autocast_is_as_near_to_float32_as_eager_is():
    module = nn.Sequential(nn.Conv1d(8, 16, 3), nn.GELU(), nn.Linear(30, 9))
    x = torch.randn(4, 8, 32)
    exact = gradients(module, [x], [*module.parameters()])
    with torch.autocast("cpu"):
        calls = torch.compile(module, backend="tvm_ext"), module
        ours, theirs = (gradients(call, [x], [*module.parameters()]) for call in calls)
    for a, b, wanted in zip(ours, theirs, exact):
        assert (
            a.dtype == b.dtype
            and (a - wanted).norm() < 2 * (b - wanted).norm() + 0.01 * wanted.norm()
        )


@pytest.mark.filterwarnings("error:tvm-ext leaves")
@pytest.mark.parametrize("layer", [nn.Dropout(0.25), nn.Dropout1d(0.25), nn.RReLU()], ids=str)
def test_noise_scales_the_gradient_as_it_scaled_the_result(layer):
    x = trained(2000, 3)
    y, slopes = gradients(torch.compile(layer, backend="tvm_ext"), [x], [x])
    _, given = gradients(torch.clone, [x], [x])
    torch.testing.assert_close(slopes / given * x, y)
    ours, theirs = (y / x).detach(), (layer(x) / x).detach()
    assert abs(ours.mean() - theirs.mean()) < 0.07 and abs(ours.std() - theirs.std()) < 0.07


@pytest.mark.filterwarnings("error:tvm-ext leaves")
def test_a_checkpoint_keeps_its_dropout():
    def function(x):
        return checkpoint(lambda y: F.dropout(y, 0.5) * torch.rand_like(y), x, use_reentrant=False)

    x = trained(200)
    (y := torch.compile(function, backend="tvm_ext")(x)).sum().backward()
    torch.testing.assert_close(x.grad * x, y)


def test_weight_norm_and_a_sampled_grid():
    layers = nn.ModuleList(
        weight_norm(nn.Conv2d(4, 4, 3, padding=1), dim=n) for n in (0, -1)
    ).double()

    def function(x, grid):
        return F.grid_sample(layers[1](layers[0](x)), grid, align_corners=False)

    agree_in_training(function, [trained(2, 4, 6, 7), trained(2, 3, 5, 2)], modules=[layers])


def test_steps_need_no_second_compile_and_repeat_bit_for_bit(compiled, monkeypatch):
    module = nn.Sequential(nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32), nn.ReLU())
    x = torch.randn(2, 16, 50, 50)
    call = torch.compile(module, backend="tvm_ext")
    optimiser = torch.optim.SGD(module.parameters(), 0.1)
    for _ in range(2):
        call(x).square().mean().backward()
        optimiser.step()
    steps = []
    for threads in (1, 2):
        monkeypatch.setattr(
            Model,
            "threads",
            property(lambda _: 0, lambda x, _, n=threads: setattr(x, "_threads", n)),
        )
        monkeypatch.setattr(torch, "get_num_threads", lambda n=threads: 10 + n)
        steps.append(gradients(call, [x], [*module.parameters()]))
    assert all(map(torch.equal, *steps)) and len(compiled) == 2


def test_a_gradient_of_a_gradient_raises():
    x = trained(5)
    (slope,) = torch.autograd.grad(
        torch.compile(lambda x: x.sin().sum(), backend="tvm_ext")(x), x, create_graph=True
    )
    with pytest.raises(RuntimeError):
        slope.sum().backward()


def test_an_operator_that_we_lack_is_differentiated_by_pytorch():
    def function(x):
        return torch.lgamma(x.exp() + 1).tanh()

    x = trained(5)
    with pytest.warns(UserWarning, match="a node to PyTorch"):
        ours = gradients(torch.compile(function, backend="tvm_ext"), [x], [x])
    torch.testing.assert_close(ours, gradients(function, [x], [x]))


def test_scores_that_are_written_to_after_their_loss():
    def function(x, labels):
        scores = x * 2
        return F.cross_entropy(scores, labels), scores.add_(x.sin())

    agree_in_training(function, [trained(4, 5), torch.randint(5, (4,))])


def test_the_gradients_of_a_head_are_not_copied(monkeypatch):
    copied, original = [], Program.run
    monkeypatch.setattr(Program, "run", lambda x, *y: copied.append(x.copied) or original(x, *y))
    head, x, labels = nn.Linear(32, 300), torch.randn(64, 32), torch.randint(300, (64,))
    torch.compile(lambda: F.cross_entropy(head(x), labels), backend="tvm_ext")().backward()
    assert copied[1] == ()
