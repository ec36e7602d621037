"""Times our backend of `torch.compile` beside Inductor. Only the workers import PyTorch."""

import contextlib
import tempfile
from typing import NamedTuple

import numpy as np

from tvm_ext.bench import measure
from tvm_ext.bench.engines import BACKEND, EAGER, OURS
from tvm_ext.bench.measure import Figures, Settings
from tvm_ext.errors import Error
from tvm_ext.support import tensor_files
from tvm_ext.verify.reference.compare import default_rtol

# The eager result has its own rounding errors.
_RTOL = 3 * default_rtol(["float32"])
_GRADIENTS_RTOL = 0.02

Shape = tuple[int, ...]


class Workload(NamedTuple):
    module: str  # of `torch_models`
    data: Shape
    labels: Shape | None = None
    classes: int = 0

    def inputs(self) -> dict[str, np.ndarray]:
        random = np.random.default_rng(0)
        data = {"data": random.standard_normal(self.data, np.float32)}
        return data | (
            {"labels": random.integers(0, self.classes, self.labels)} if self.labels else {}
        )


WORKLOADS = {
    "dcgan-1": Workload("dcgan", (1, 100, 1, 1)),
    "dcgan-16": Workload("dcgan", (16, 100, 1, 1)),
    "unet-2d-loss": Workload("unet", (1, 3, 128, 128), (1, 128, 128), 21),
    "hifigan": Workload("hifigan", (1, 64, 80)),
    "language-head": Workload("head", (2, 512, 768), (1024,), 32000),
}
# One step, forward and backward. The results are the loss and every gradient.
TRAINING = {
    "unet-2d": Workload("unet-training", (2, 3, 96, 96), (2, 96, 96), 19),
    "dcgan": Workload("dcgan-training", (16, 100, 1, 1)),
    "language-head": Workload("head-training", (512, 768), (512,), 50257),
}
SUITES = {"torch": WORKLOADS, "training": TRAINING}


def figures_of(workload: Workload, settings: Settings) -> dict[str, Figures]:
    """Each engine's result has to agree with the eager one. A compile counts its first call."""
    engines = {EAGER: EAGER, OURS: BACKEND, **{name: name for name in settings.peers}}
    figures = {name: Figures() for name in engines}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
        paths = {"inputs": f"{folder}/in.npz", "outputs": f"{folder}/out.npz"}
        tensor_files.write(paths["inputs"], workload.inputs())
        workers = {name: running.enter_context(measure.worker(x)) for name, x in engines.items()}
        opening = {"model": workload.module, "threads": settings.threads, "target": "cpu", **paths}
        workers[EAGER].ask("open", **opening)
        expected = tensor_files.read(paths["outputs"])
        assert isinstance(expected, dict)
        for name in (x for x in engines if x != EAGER):
            with measure.recording_fault(figures[name]):
                figures[name].compile_seconds = workers[name].ask("open", **opening)["seconds"]
                if workload in TRAINING.values():
                    _require_gradients(paths["outputs"], [*expected.values()])
                else:
                    measure.require_agreement(paths["outputs"], [*expected.values()], _RTOL)
        timed = {name: figures[name] for name in (OURS, *settings.peers)}
        measure.take_turns({name: workers[name] for name in timed}, timed, settings)
    return timed


def _require_gradients(path: str, expected: list[np.ndarray]) -> None:
    """As a whole, since one ReLU that rounds the other way moves every gradient before it."""
    outputs = tensor_files.read(path)
    assert isinstance(outputs, dict)
    measure.require_agreement(path, expected[:1], _RTOL)
    gaps = [np.linalg.norm(x - y) for x, y in zip(outputs.values(), expected, strict=True)]
    error = np.linalg.norm(gaps) / np.linalg.norm([np.linalg.norm(x) for x in expected[1:]])
    if not error < _GRADIENTS_RTOL:
        raise Error(f"its gradients differ from the eager ones by {error:.1%}")
