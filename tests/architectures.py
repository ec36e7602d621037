"""Small versions of published architectures, each with a feature that has stopped an importer."""

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.parametrizations import weight_norm


class PaddedUNet(nn.Module):
    """Odd sizes lose a row in pooling, which padding by the difference in size puts back."""

    def __init__(self, rank, norm):
        super().__init__()
        conv, up = (getattr(nn, f"{name}{rank}d") for name in ("Conv", "ConvTranspose"))

        def block(inputs, outputs):
            return nn.Sequential(conv(inputs, outputs, 3, padding=1), norm(outputs), nn.LeakyReLU())

        self.pool = getattr(nn, f"MaxPool{rank}d")(2)
        self.down = nn.ModuleList([block(2, 4), block(4, 8), block(8, 16)])
        self.up = nn.ModuleList([up(16, 8, 2, 2), up(8, 4, 2, 2)])
        self.merge = nn.ModuleList([block(16, 8), block(8, 4)])

    def forward(self, x):
        skips = [self.down[0](x)]
        for block in self.down[1:]:
            skips.append(block(self.pool(skips[-1])))
        x = skips.pop()
        for up, merge in zip(self.up, self.merge):
            skip, x = skips.pop(), up(x)
            gaps = [skip.shape[axis] - x.shape[axis] for axis in range(x.ndim - 1, 1, -1)]
            x = functional.pad(x, [n for gap in gaps for n in (gap // 2, gap - gap // 2)])
            x = merge(torch.cat([skip, x], 1))
        return x


class CroppedFcn(nn.Module):
    """Upsamples with a fixed depthwise kernel and crops to the input; mixes in resized features."""

    def __init__(self):
        super().__init__()
        self.down, self.side = nn.Conv2d(3, 6, 3, 4, 3), nn.Conv2d(3, 6, 3, 2)
        self.up = nn.ConvTranspose2d(6, 6, 8, 4, groups=6, bias=False)

    def forward(self, x):
        height, width = x.shape[2:]
        scores = self.up(self.down(x).relu())[:, :, 5 : 5 + height, 5 : 5 + width]
        side = functional.interpolate(self.side(x), (height, width), mode="bilinear")
        return (scores + side).softmax(1)


def cycle_generator():
    def normed(layer):
        return [layer, nn.InstanceNorm2d(layer.out_channels), nn.ReLU()]

    return nn.Sequential(
        nn.ReflectionPad2d(3),
        *normed(nn.Conv2d(3, 4, 7)),
        *normed(nn.Conv2d(4, 8, 3, 2, 1)),
        *normed(nn.ConvTranspose2d(8, 4, 3, 2, 1, output_padding=1)),
        nn.Conv2d(4, 12, 3, padding=1, padding_mode="replicate"),
        nn.PixelShuffle(2),
        nn.Upsample(scale_factor=1.5),
        nn.Tanh(),
    )


class MaskDecoder(nn.Module):
    """Queries attend to an image's features, and their products with it, enlarged, are masks."""

    def __init__(self):
        super().__init__()
        self.queries = nn.Parameter(torch.randn(1, 5, 16))
        self.attention = nn.Linear(16, 32)
        self.up = nn.ModuleList([nn.ConvTranspose2d(16, 8, 2, 2), nn.ConvTranspose2d(8, 16, 2, 2)])
        self.norm = nn.LayerNorm(16)

    def forward(self, x):
        tokens, queries = x.flatten(2).transpose(1, 2), self.queries.expand(x.shape[0], -1, -1)
        heads = [y[:, None] for y in (queries, *self.attention(tokens).chunk(2, -1))]
        queries = self.norm(queries + functional.scaled_dot_product_attention(*heads)[:, 0])
        x = self.up[0](x)
        centred = x - x.mean(1, keepdim=True)
        x = functional.gelu(centred / (centred.pow(2).mean(1, keepdim=True) + 1e-6).sqrt())
        return torch.einsum("bqc,bchw->bqhw", queries, self.up[1](x))


class Vocoder(nn.Module):
    """Weight normalisation, a periodic activation, causal trimming and an overlap-add."""

    def __init__(self):
        super().__init__()
        self.up = weight_norm(nn.ConvTranspose1d(6, 8, 10, 5))
        self.dilated = weight_norm(nn.Conv1d(8, 8, 3, dilation=3))
        self.alpha = nn.Parameter(torch.rand(1, 8, 1) + 0.5)
        self.register_buffer("basis", torch.randn(8, 1, 16))

    def forward(self, x):
        x = self.up(functional.elu(x))[..., :-5]
        x = x + torch.sin(self.alpha * x) ** 2 / self.alpha
        x = x + self.dilated(functional.pad(x, (6, 0), mode="reflect"))
        return functional.conv_transpose1d(x, self.basis, stride=4)[..., 8:-8].squeeze(1)


class CausalModel(nn.Module):
    """Embeddings, masked einsum attention, and the loss of predicting each next token."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50, 16), nn.Embedding(64, 16)
        self.project = nn.Linear(16, 48)

    def forward(self, x):
        batch, length = x.shape
        at = torch.arange(length)
        h = self.words(x) + self.places(at)
        q, k, v = self.project(h).view(batch, length, 3, 2, 8).unbind(2)
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k).masked_fill(at > at[:, None], -torch.inf)
        h = h + torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v).reshape(batch, length, -1)
        logits = torch.einsum("bsd,vd->bsv", h[:, :-1], self.words.weight)
        return functional.cross_entropy(
            logits.reshape(-1, 50), x[:, 1:].reshape(-1), ignore_index=3
        )


# How to build each, the shape that it is exported at, and other shapes that it must take.
ARCHITECTURES = {
    "unet, instance norm": (
        lambda: PaddedUNet(2, lambda n: nn.InstanceNorm2d(n, affine=True)),
        [(2, 2, 21, 26), (1, 2, 16, 16), (3, 2, 35, 11)],
    ),
    "unet 3-D, group norm": (
        lambda: PaddedUNet(3, lambda n: nn.GroupNorm(2, n)),
        [(2, 2, 9, 11, 14), (1, 2, 8, 13, 8)],
    ),
    "fcn": (CroppedFcn, [(2, 3, 21, 26), (1, 3, 40, 9)]),
    "generator": (cycle_generator, [(2, 3, 16, 18), (1, 3, 9, 31)]),
    "mask decoder": (MaskDecoder, [(2, 16, 4, 6), (3, 16, 7, 3)]),
    "vocoder": (Vocoder, [(2, 6, 9), (1, 6, 50)]),
    "language model": (CausalModel, [(2, 9), (3, 30)]),
}
