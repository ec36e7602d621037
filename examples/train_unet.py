"""Trains a small U-Net to find discs and squares, once compiled by tvm-ext and once eagerly.

Both start from the same weights and see the same images, so their loss curves stay close.
"""

import argparse
import copy
import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

SIDE, BATCH, CLASSES = 48, 4, 3
# Training magnifies rounding errors, so the curves are compared by their means over some steps.
WINDOW, TOLERANCE = 20, 0.1


def block(inputs: int, outputs: int) -> nn.Module:
    layers = (nn.Conv2d(n, outputs, 3, padding=1, bias=False) for n in (inputs, outputs))
    return nn.Sequential(*(x for y in layers for x in (y, nn.BatchNorm2d(outputs), nn.ReLU())))


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down, self.up, self.scores = block(1, 16), block(32, 16), nn.Conv2d(16, CLASSES, 1)
        self.below = nn.Sequential(nn.MaxPool2d(2), block(16, 32), nn.ConvTranspose2d(32, 16, 2, 2))

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        x = self.down(images)
        x = self.up(torch.cat([x, self.below(x)], 1))
        return functional.cross_entropy(self.scores(x), labels)


def drawn() -> tuple[Tensor, Tensor]:
    """Noisy images of a disc and a square, and each pixel's class."""
    places = torch.stack(torch.meshgrid([torch.arange(SIDE)] * 2, indexing="ij"))
    to_disc, to_square = places - torch.rand(2, BATCH, 2, 1, 1) * SIDE
    labels = torch.where(to_disc.norm(dim=1) < 7, 1, 2 * (to_square.abs().amax(1) < 6))
    return (labels > 0)[:, None] + 0.3 * torch.randn(BATCH, 1, SIDE, SIDE), labels


def train(module: nn.Module, call: Callable[..., Tensor], steps: int) -> tuple[Tensor, float]:
    """Each step's loss, and the median milliseconds of a step."""
    torch.manual_seed(1)
    optimiser, losses, times = torch.optim.Adam(module.parameters(), 1e-3), [], []
    for _ in range(steps):
        batch, start = drawn(), time.perf_counter()
        optimiser.zero_grad()
        (loss := call(*batch)).backward()
        optimiser.step()
        losses.append(loss.item())
        times.append(time.perf_counter() - start)
    return torch.tensor(losses), 1e3 * torch.tensor(times).median().item()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    steps = max(1, parser.parse_args().steps)
    torch.manual_seed(0)
    first = UNet()
    second = copy.deepcopy(first)
    ours, our_ms = train(first, torch.compile(first, backend="tvm_ext"), steps)
    theirs, their_ms = train(second, second, steps)
    means = [(a.mean(), b.mean()) for a, b in zip(ours.split(WINDOW), theirs.split(WINDOW))]
    print("from step  tvm-ext   eager")
    for n, (a, b) in enumerate(means):
        print(f"{n * WINDOW:9}  {a:7.4f}  {b:6.4f}")
    follows = all(abs(a - b) <= TOLERANCE * b for a, b in means)
    print(f"\na step takes {our_ms:.1f} ms, and eagerly {their_ms:.1f} ms")
    print(f"the loss {'follows' if follows else 'DOES NOT follow'} eager's")
    return not follows


if __name__ == "__main__":
    sys.exit(main())
