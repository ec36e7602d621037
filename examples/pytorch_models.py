"""Exports three PyTorch models to ONNX and checks each: a DCGAN, a U-Net's loss and attention."""

import argparse
import itertools
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

import tvm_ext


def generator(width: int = 64) -> nn.Module:
    """DCGAN: from 100 numbers to a 64x64 image."""
    layers: list[nn.Module] = []
    channels = [100, 8 * width, 4 * width, 2 * width, width]
    for n, (inputs, outputs) in enumerate(itertools.pairwise(channels)):
        stride, padding = (2, 1) if n else (1, 0)
        layers.append(nn.ConvTranspose2d(inputs, outputs, 4, stride, padding, bias=False))
        layers += [nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.ConvTranspose2d(width, 3, 4, 2, 1, bias=False), nn.Tanh())


def _block(inputs: int, outputs: int) -> nn.Module:
    layers: list[nn.Module] = []
    for channels in (inputs, outputs):
        layers += [nn.Conv2d(channels, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers)


class SegmentationLoss(nn.Module):
    """A U-Net and its cross-entropy. Pixels labelled 255 do not count."""

    def __init__(self, width: int = 32, classes: int = 21) -> None:
        super().__init__()
        widths = [width, 2 * width, 4 * width]
        self.down = nn.ModuleList(map(_block, [3, *widths], widths))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in widths[-2::-1])
        self.merge = nn.ModuleList(_block(2 * n, n) for n in widths[-2::-1])
        self.head = nn.Conv2d(width, classes, 1)

    def forward(self, image: Tensor, labels: Tensor) -> Tensor:
        skips = [self.down[0](image)]
        for block in self.down[1:]:
            skips.append(block(functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for up, merge in zip(self.up, self.merge):
            x = merge(torch.cat([skips.pop(), up(x)], 1))
        return functional.cross_entropy(self.head(x), labels, ignore_index=255)


class Attention(nn.Module):
    """Multi-head self-attention, written with einsum."""

    def __init__(self, width: int = 256, heads: int = 4) -> None:
        super().__init__()
        self.query, self.key, self.value, self.output = (
            nn.Parameter(torch.randn(width, heads, width // heads) / width**0.5) for _ in range(4)
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.norm(tokens)
        q, k, v = (torch.einsum("bsw,whd->bshd", x, w) for w in (self.query, self.key, self.value))
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / self.query.shape[2] ** 0.5
        mixed = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v)
        return tokens + torch.einsum("bshd,whd->bsw", mixed, self.output)


# Each model, and sample inputs by name.
MODELS: dict[str, Callable[[], tuple[nn.Module, dict[str, Tensor]]]] = {
    "dcgan": lambda: (generator(), {"noise": torch.randn(1, 100, 1, 1)}),
    "unet_loss": lambda: (
        SegmentationLoss(),
        {"image": torch.randn(1, 3, 128, 128), "labels": torch.randint(21, (1, 128, 128))},
    ),
    "attention": lambda: (Attention(), {"tokens": torch.randn(2, 197, 256)}),
}


def export(name: str, folder: Path) -> Path:
    torch.manual_seed(0)
    module, inputs = MODELS[name]()
    arguments, path = tuple(inputs.values()), folder / f"{name}.onnx"
    with torch.no_grad():
        module.train()(*arguments)  # gives BatchNorm some statistics
    torch.onnx.export(module.eval(), arguments, path, input_names=list(inputs), verbose=False)
    return path


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the ONNX files go")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    reports = []
    for name in MODELS:
        path = export(name, folder)
        reports.append(tvm_ext.check(path))
        print(f"{path}\n{reports[-1]}\n", flush=True)
    return 0 if all(reports) else 1


if __name__ == "__main__":
    sys.exit(main())
