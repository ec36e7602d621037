"""The published models: where each comes from, and its inputs at three sizes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from tvm_ext.verify.reference import Inputs

VOICES, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_KOKORO, _MINILM = "onnx-community/Kokoro-82M-v1.0-ONNX", "Xenova/all-MiniLM-L6-v2"

Random = np.random.Generator
Size = tuple[int, int]  # the batch, and the length or what else varies


@dataclass(frozen=True)
class Downloaded:
    repository: str
    file: str


@dataclass(frozen=True)
class Exported:
    network: str  # a function of `networks`
    axes: Mapping[str, Mapping[int, str]]  # by input, the axes that vary
    legacy: bool = False  # only the TorchScript exporter writes LSTM nodes
    trained: bool = False


@dataclass(frozen=True)
class Published:
    source: Downloaded | Exported
    draw: Callable[[Random, int, int], Inputs]
    sizes: tuple[Size, Size, Size]  # the first is timed, and the last is exported

    def inputs(self, size: int = 0) -> Inputs:
        return self.draw(np.random.default_rng(size), *self.sizes[size])


def _normal(random: Random, *shape: int) -> np.ndarray:
    return random.standard_normal(shape, np.float32)


def _piper(random: Random, batch: int, length: int) -> Inputs:
    ids = random.integers(14, 39, (batch, length))  # the letters
    ids[:, 1::2] = 0  # a blank follows each
    return {
        "input": ids,
        "input_lengths": length - 2 * np.arange(batch),
        "scales": np.array([0, 1, 0], np.float32),  # no noise, so that every engine says the same
    }


def _kokoro(random: Random, batch: int, length: int) -> Inputs:
    ids = random.integers(43, 69, (batch, length))  # the letters
    ids[:, [0, -1]] = 0
    style = _normal(random, batch, 256) / 10
    return {"input_ids": ids, "style": style, "speed": np.ones(1, np.float32)}


def _minilm(random: Random, batch: int, length: int) -> Inputs:
    ids = random.integers(1000, 30000, (batch, length))
    mask = np.arange(length) < length - 2 * np.arange(batch)[:, None]
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": ids * 0}


def _sam(random: Random, prompts: int, points: int) -> Inputs:
    image, positions, dense = _normal(random, 3, 1, 256, 64, 64)
    sparse = _normal(random, 1, prompts, points, 256)
    return {"image": image, "positions": positions, "sparse": sparse, "dense": dense}


def _distilgpt2(random: Random, batch: int, length: int) -> Inputs:
    ids = random.integers(0, 50257, (batch, length))
    return {"ids": ids, "labels": ids.copy()}


_ROWS, _COLUMNS = {0: "batch", 1: "length"}, {0: "batch", 2: "length"}
_SENTENCES = ((1, 96), (1, 7), (3, 41))
_PHRASES = ((1, 26), (1, 9), (1, 41))

MODELS = {
    "piper": Published(Downloaded(VOICES, VOICE), _piper, _SENTENCES),
    "kokoro": Published(Downloaded(_KOKORO, "onnx/model.onnx"), _kokoro, _PHRASES),
    "kokoro-int8": Published(Downloaded(_KOKORO, "onnx/model_quantized.onnx"), _kokoro, _PHRASES),
    "encodec": Published(
        Exported("encodec", {"latent": _COLUMNS}, legacy=True),
        lambda random, batch, length: {"latent": _normal(random, batch, 128, length)},
        ((1, 75), (1, 131), (2, 20)),
    ),
    "demucs": Published(
        Exported("demucs", {"noisy": _COLUMNS}, legacy=True),
        lambda random, batch, length: {"noisy": _normal(random, batch, 1, length)},
        ((1, 64000), (1, 5001), (2, 16000)),
    ),
    "mimi": Published(
        Exported("mimi", {"codes": _COLUMNS}),
        lambda random, batch, length: {"codes": random.integers(0, 2048, (batch, 8, length))},
        ((1, 25), (1, 38), (2, 7)),
    ),
    "hifigan": Published(
        Exported("hifigan", {"spectrogram": _ROWS}),
        lambda random, batch, length: {"spectrogram": _normal(random, batch, length, 80)},
        ((1, 64), (1, 101), (2, 17)),
    ),
    "sam": Published(
        Exported("sam", {"sparse": {1: "prompts", 2: "points"}}), _sam, ((2, 2), (1, 1), (3, 5))
    ),
    "minilm": Published(Downloaded(_MINILM, "onnx/model.onnx"), _minilm, _SENTENCES),
    "minilm-int8": Published(Downloaded(_MINILM, "onnx/model_quantized.onnx"), _minilm, _SENTENCES),
    "mobilenet": Published(
        Exported("mobilenet", {"image": {0: "batch"}}),
        lambda random, batch, side: {"image": _normal(random, batch, 3, side, side)},
        ((1, 224), (3, 224), (2, 224)),
    ),
    "whisper": Published(
        Exported("whisper", {"features": {0: "batch"}}, trained=True),
        lambda random, batch, length: {"features": _normal(random, batch, 80, length) / 2},
        ((1, 3000), (3, 3000), (2, 3000)),
    ),
    "distilgpt2": Published(
        Exported("distilgpt2", {"ids": _ROWS, "labels": _ROWS}, trained=True),
        _distilgpt2,
        ((1, 128), (1, 9), (2, 33)),
    ),
}
