"""The modules on which `torch.compile`'s backends are timed. Each process builds the same ones."""

import itertools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from tvm_ext.verify.reference import Inputs, Runner

_CLASSES, _WIDTH, _VOCABULARY = 21, 768, 32000


def _activated(layer: nn.Module) -> nn.Module:
    return nn.Sequential(layer, nn.BatchNorm2d(layer.out_channels), nn.ReLU())


def _generator() -> nn.Module:
    doublings = itertools.pairwise([512, 256, 128, 64])
    return nn.Sequential(
        _activated(nn.ConvTranspose2d(100, 512, 4, bias=False)),
        *(_activated(nn.ConvTranspose2d(a, b, 4, 2, 1, bias=False)) for a, b in doublings),
        nn.ConvTranspose2d(64, 3, 4, 2, 1, bias=False),
        nn.Tanh(),
    )


def _convolutions(inputs: int, width: int) -> nn.Module:
    return nn.Sequential(*(_activated(nn.Conv2d(n, width, 3, padding=1)) for n in (inputs, width)))


class _Level(nn.Module):
    """One level of a U-Net, with `depth` more below it."""

    def __init__(self, inputs: int, width: int, depth: int) -> None:
        super().__init__()
        self.down, self.up = _convolutions(inputs, width), _convolutions(2 * width, width)
        below = (
            _Level(width, 2 * width, depth - 1) if depth > 1 else _convolutions(width, 2 * width)
        )
        upsampling = nn.ConvTranspose2d(2 * width, width, 2, 2)
        self.below = nn.Sequential(nn.MaxPool2d(2), below, upsampling)

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        return self.up(torch.cat([x, self.below(x)], 1))


class _WithLoss(nn.Module):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.scores = nn.Sequential(*layers)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(self.scores(x), labels)


class _MeanSquare(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).square().mean()


def _hifigan() -> nn.Module:
    from tvm_ext.bench.published import exporting, networks

    module = networks.hifigan().eval()
    exporting.draw_weights(module, [torch.randn(1, 16, 80)])
    return module


_MODULES: dict[str, Callable[[], nn.Module]] = {
    "dcgan": _generator,
    "unet": lambda: _WithLoss(_Level(3, 32, 2), nn.Conv2d(32, _CLASSES, 1)),
    "hifigan": _hifigan,
    "head": lambda: _WithLoss(nn.Linear(_WIDTH, _VOCABULARY), nn.Flatten(0, 1)),
}
_TRAINED: dict[str, Callable[[], nn.Module]] = {
    "unet-training": lambda: _WithLoss(_Level(3, 32, 1), nn.Conv2d(32, 19, 1)),
    "dcgan-training": lambda: _MeanSquare(*_generator().children()),
    "head-training": lambda: _WithLoss(nn.Linear(_WIDTH, 50257, bias=False)),
}


def runner(name: str, threads: int, backend: str | None) -> Runner:
    """Without a backend the module runs eagerly."""
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    with torch.no_grad():
        module = _TRAINED[name]() if name in _TRAINED else _MODULES[name]().eval()
    call = torch.compile(module, backend=backend) if backend else module

    def run(feeds: Inputs) -> list[np.ndarray]:
        with torch.no_grad():
            return [call(*map(torch.from_numpy, feeds.values())).numpy()]

    def step(feeds: Inputs) -> list[np.ndarray]:
        data, *labels = map(torch.from_numpy, feeds.values())
        module.zero_grad()
        # A head passes a gradient on to the layers before it.
        loss = call(data.requires_grad_(name.startswith("head")), *labels)
        loss.backward()
        gradients = (x.grad for x in (data, *module.parameters()) if x.requires_grad)
        return [x.detach().numpy() for x in (loss, *gradients)]

    return step if name in _TRAINED else run
