"""The causal Demucs of "Real Time Speech Enhancement in the Waveform Domain", not resampled."""

import torch
from torch import nn
from torch.nn import functional

LEVELS, FIRST_CHANNELS, KERNEL, STRIDE = 5, 48, 8, 4
_LEAST_LOUDNESS = 1e-3


class Demucs(nn.Module):
    """A U-Net of strided convolutions around two LSTM layers."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.decoder = nn.ModuleList(), nn.ModuleList()
        outer = 1
        for level in range(LEVELS):
            inner = FIRST_CHANNELS << level
            down = [nn.Conv1d(outer, inner, KERNEL, STRIDE), nn.ReLU(), *_gate(inner)]
            up = [*_gate(inner), nn.ConvTranspose1d(inner, outer, KERNEL, STRIDE)]
            self.encoder.append(nn.Sequential(*down))
            self.decoder.insert(0, nn.Sequential(*up, *([nn.ReLU()] if level else [])))
            outer = inner
        self.lstm = nn.LSTM(outer, outer, num_layers=2)

    def forward(self, noisy: torch.Tensor) -> torch.Tensor:
        length, loudness = noisy.shape[-1], noisy.std(dim=-1, keepdim=True)
        x = functional.pad(noisy / (loudness + _LEAST_LOUDNESS), (0, _whole(length) - length))
        skips = []
        for encode in self.encoder:
            x = encode(x)
            skips.append(x)
        x = self.lstm(x.permute(2, 0, 1))[0].permute(1, 2, 0)
        for decode in self.decoder:
            x = decode(x + skips.pop()[..., : x.shape[-1]])
        return x[..., :length] * loudness


def _gate(channels: int) -> list[nn.Module]:
    return [nn.Conv1d(channels, 2 * channels, 1), nn.GLU(dim=1)]


def _whole(length: int) -> int:
    """The least length, from this one up, of which no level drops a sample."""
    for _ in range(LEVELS):
        length = (length - KERNEL + STRIDE - 1) // STRIDE + 1
    for _ in range(LEVELS):
        length = (length - 1) * STRIDE + KERNEL
    return length
