"""Each family of ATen operators through the backend, beside PyTorch's eager result."""

import pytest
import torch
from eager import agree, normal
from torch.nn import functional as F

INF, NAN = float("inf"), float("nan")


def special():
    return torch.tensor([0.0, -0.0, 1e-9, -1e-9, 0.5, -0.5, 2.5, -7.0, 30.0, INF, -INF, NAN])


def whole(*shape, low=-9, high=9):
    return torch.randint(low, high, shape)


def unary(x):
    names = """abs acos asinh atan ceil cos cosh erf exp expm1 floor isinf isnan log log1p log2 neg
        reciprocal relu round rsqrt sigmoid sign sin sinh sqrt square tanh trunc"""
    return [getattr(torch, name)(x) for name in names.split()] + [torch.atan2(x[:, None], x)]


def activations(x):
    plain = F.gelu, F.silu, F.mish, F.hardswish, F.hardsigmoid, F.relu6, F.selu, F.logsigmoid
    return [
        *(function(x) for function in plain),
        *(F.gelu(x, approximate="tanh"), F.leaky_relu(x, 0.2), F.elu(x, 0.5), F.celu(x, 2.0)),
        *(F.softplus(x, 2, 3), F.glu(x), F.prelu(x, x[0, :, 0]), x.clamp(0.2), x.clamp(1, -1)),
    ]


def promotion(x, n, flags):
    return [
        *(x + n, n / 2, n * 0.5, n + flags, flags + flags, flags * 3, torch.sub(x, n, alpha=3)),
        *(n > 0.5, x <= n, flags != (n > 0), n.int() + n[0, 0], x.double() * x, 2**x, n**2, 1 - x),
        *(n // 4, n % -4, n.fmod(4), x // 0.3, x % -0.7, n.div(-4, rounding_mode="trunc")),
        *(flags & (n > 0), ~flags, n | 5, torch.logical_xor(x, n), torch.where(flags, x, n)),
        *(x.masked_fill(flags, -INF), torch.maximum(x, n), x.long(), x.bool(), x.half() * 0.1),
    ]


def shapes(x):
    parts = x.split([1, x.shape[1] - 1], 1)
    moved = [
        *(x.transpose(0, 2).reshape(-1, x.shape[0]), x[:, 1:-1:2], x[-1], x[..., None, 2:99]),
        *(
            torch.cat([parts[1], torch.empty(0), parts[0]], 1),
            torch.stack([x, x], -1),
            x.flip(0, 2),
        ),
        *(x.repeat(2, 1, 2, 1), x[:1].expand(3, -1, -1), x.tril(1), x.roll(2, 1), x.flatten(1)),
        *(F.pad(x, (1, 2, -1, 3), value=4), F.pad(x, (2, 1), "reflect"), x.chunk(2, 2)[1]),
        *(F.pad(x, (2, 1), "replicate"), x.unbind(0)[1], x.repeat_interleave(2, 1)),
        *(x.unfold(1, 3, 2), x.diagonal(-1, 2, 0), x.diagonal(2, 0, 2), x[0].trace()),
    ]
    return [y + 1 for y in moved]


def made(x):
    length = x.shape[1]
    return [
        *(torch.arange(length) + x, torch.arange(1, 2, 0.1), torch.ones(length, 2).cumsum(0)),
        *(torch.zeros_like(x), x.new_full((length // 2,), 3), torch.tensor([1.0, 2.0]) * length),
        *(x / length**0.5, torch.eye(length), torch.linspace(0, 1, 5)),
    ]


def written(x, rows):
    y = x.clone()
    y[1:3] = 5
    y[:, 0] = x[:, 1]
    y[::2, 2:4] *= 2
    y[y > 4] = -1
    z = x.clone()
    z[:, rows] = x[:, :3] + 1
    return y, z, x.index_add(0, rows, x[:3]), x.scatter(1, rows[None], 7.0)


def indexed(x, rows):
    grid = rows[:, None]
    return [
        *(x[rows], x[:, rows - 4], x[grid, rows], x[grid, :, rows], x[:, grid, rows]),
        *(F.embedding(grid, x[0]), x.index_select(2, rows), x.gather(1, grid[None])),
        F.one_hot(rows, 6),
    ]


def reduced(x, n):
    return [
        *(x.sum(), x.sum((0, 2), keepdim=True), x.mean(-1), x.prod(1), x.amax(0), x.min()),
        *(*x.max(1), x.argmin(), x.argmax(2, keepdim=True), x.var(1), x.std((0, 1), correction=0)),
        *(n.int().sum(0), (n > 0).sum(), (n > 7).any(1), (n > -9).all(), x.norm(dim=1)),
        *(x.logsumexp(1), x.softmax(1), x.log_softmax(0), *x.topk(2), *x.sort(1), n.cumsum(1)),
        *(*n.sort(stable=True, descending=True), x.sum().softmax(0)),
    ]


def normalised(x, scale):
    return [
        *(F.layer_norm(x, x.shape[-1:]), F.layer_norm(x.transpose(1, 3), (4,), scale, scale)),
        *(
            F.group_norm(x, 2, scale),
            F.instance_norm(x),
            F.normalize(x),
            F.rms_norm(x, x.shape[2:]),
        ),
        F.batch_norm(x, scale, scale.abs(), None, scale),
    ]


def pooled(x):
    return [
        *(F.max_pool2d(x, 3, 2, 1, ceil_mode=True), F.max_pool1d(x[0], 2), F.max_pool3d(x, 2)),
        *(F.avg_pool2d(x, 3, 2, 1, True), F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)),
        *(F.adaptive_avg_pool2d(x, 1), F.pixel_shuffle(x, 2)),
    ]


def resized(x):
    return [
        *(F.interpolate(x, scale_factor=2), F.interpolate(x, (11, 5)), F.interpolate(x[0], 20)),
        F.interpolate(x, scale_factor=1.7),
        F.interpolate(x, scale_factor=3, mode="bilinear"),
        F.interpolate(x, (5, 1), mode="bilinear"),
        F.interpolate(x, (13, 4), mode="bilinear", align_corners=True),
        F.grid_sample(x, x.permute(0, 2, 3, 1)[..., :2], align_corners=False),
    ]


def products(x, y):
    return [
        *(x @ y, x[0] @ y[0, :, 0], F.linear(x, y[0].T, y[0, 0]), x[0, 0] @ x[0, 1]),
        *(torch.einsum("...ij,...jk", x, y), torch.einsum("b...,b...->b", [x, x])),
        *(torch.einsum("bij,bjk,bik->kb", x, y, x @ y), torch.einsum("Bia", x) + 1),
        torch.addmm(y[0, 0], x[0], y[0], beta=0.5, alpha=2),
    ]


def attended(q, k, mask):
    attend = F.scaled_dot_product_attention
    return [
        *(attend(q, k, k), attend(q, k, k, is_causal=True), attend(q, k, k, mask, scale=0.3)),
        *(attend(q, k[:, :1], k[:, :1], enable_gqa=True), attend(q[0], k[0], k[0], mask)),
    ]


def with_an_empty_row(rows, columns):
    return (normal(rows, columns) > -1) & (torch.arange(rows) > 0)[:, None]


# Each function, and its inputs at a size.
CASES = {
    unary: lambda n: [torch.cat([special(), normal(n)])],
    activations: lambda n: [normal(2, n, 4) * 3],
    promotion: lambda n: [normal(n, 3), whole(n, 3), normal(n, 3) > 0],
    shapes: lambda n: [normal(3, n, 4)],
    made: lambda n: [normal(2, n)],
    written: lambda n: [normal(n, 6), torch.tensor([3, 0, 2])],
    indexed: lambda n: [normal(4, n, 6), torch.tensor([3, 0, 3])],
    reduced: lambda n: [normal(2, n, 4), whole(3, n)],
    normalised: lambda n: [normal(2, 4, n, 6), normal(4)],
    pooled: lambda n: [normal(2, 4, n, 8)],
    resized: lambda n: [normal(2, 3, n, 6)],
    products: lambda n: [normal(2, n, 4), normal(2, 4, 3)],
    attended: lambda n: [normal(1, 2, n, 8), normal(1, 2, 11, 8), with_an_empty_row(n, 11)],
}


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_family(function, dynamic):
    sizes = (7, 9) if dynamic else (7,)
    agree(function, *map(CASES[function], sizes), dynamic=dynamic)
