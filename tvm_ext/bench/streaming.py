"""Times a model's stream beside its whole run, and watches the memory of a long stream."""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx
import psutil

from tvm_ext.bench import models
from tvm_ext.bench.published import files
from tvm_ext.runtime.model import Model, Streaming, streaming_of
from tvm_ext.runtime_rules.streams import SHORTEST_PIECE
from tvm_ext.verify.reference import Inputs
from tvm_ext.verify.reference.compare import compare, default_rtol

_SECONDS = 10  # of speech
_LONGER = 10  # the stream whose memory is watched repeats the inputs this often


@dataclass
class Figures:
    """If there is a `fault`, nothing is timed. A model with a front has no `growth_bytes`."""

    whole_ms: float | None = None
    stream_ms: float | None = None
    first_ms: float | None = None
    growth_bytes: int | None = None
    fault: str = ""


def _piper() -> tuple[onnx.ModelProto, Inputs]:
    model = models.decoder(1)
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "frames"
    return model, {models.LATENT: _normal(1, 192, _SECONDS * 22050 // 256)}


def _hifigan() -> tuple[onnx.ModelProto, Inputs]:
    spectrogram = _normal(1, _SECONDS * 16000 // 256, 80)
    return onnx.load(files.path("hifigan")), {"spectrogram": spectrogram}


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


DECODERS: dict[str, Callable[[], tuple[onnx.ModelProto, Inputs]]] = {
    "piper-decoder": _piper,
    "hifigan": _hifigan,
}


def measure(model: Model, inputs: Inputs, frames: int | None, rounds: int, seed: int) -> Figures:
    parts = streaming_of(model, allows_front=True)

    def stream() -> Iterator[list[np.ndarray]]:
        return model.stream(inputs, frames=frames, seed=seed)

    expected = model.run(inputs, seed=seed)
    for name, timing, pieces, whole in zip(
        model.outputs, parts.plan.outputs, zip(*stream()), expected
    ):
        joined, rtol = np.concatenate(pieces, timing.axis), default_rtol({whole.dtype.name})
        if fault := compare(name, joined, whole, rtol).fault:
            return Figures(fault=f"the pieces of {name!r} do not join to the whole: {fault}")
    calls = (
        lambda: model.run(inputs, seed=seed),
        lambda: sum(1 for _ in stream()),
        lambda: next(stream()),
    )
    times = [[_ms(call) for call in calls] for _ in range(rounds)]
    whole_ms, stream_ms, first_ms = map(statistics.median, zip(*times))
    growth = None if parts.front else _growth(model, parts, inputs, frames or SHORTEST_PIECE)
    return Figures(whole_ms, stream_ms, first_ms, growth)


def _ms(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e3


def _growth(model: Model, parts: Streaming, inputs: Inputs, frames: int) -> int:
    """Of the resident memory, from the end of the inputs to the end of their repetitions."""
    axes = {port.name: axis for port, axis in zip(model.inputs, parts.plan.axes)}
    timed = {name: axis for name, axis in axes.items() if axis >= 0}
    total = next(inputs[name].shape[axis] for name, axis in timed.items())
    stream, resident = model.stream(), []
    for _ in range(_LONGER):
        for first in range(0, total, frames):
            chosen = range(first, min(total, first + frames))
            stream.push(
                {**inputs, **{x: inputs[x].take(chosen, axis) for x, axis in timed.items()}}
            )
        resident.append(psutil.Process().memory_info().rss)
    return int(resident[-1] - resident[0])
