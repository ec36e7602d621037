"""Compares one model's results across engines, then times them in interleaved rounds."""

import contextlib
import json
import math
import select
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import tvm_ext
from tvm_ext.bench.engines import KEPT, OURS
from tvm_ext.errors import Error
from tvm_ext.frontend.onnx import onnx_file
from tvm_ext.runtime.model import is_built, stepping_of
from tvm_ext.support import tensor_files
from tvm_ext.verify import cuts, noise
from tvm_ext.verify.checking import ROUGH_PRECISIONS
from tvm_ext.verify.reference import Inputs
from tvm_ext.verify.reference.compare import compare, default_rtol, ordinary_magnitudes

_ROUND_SECONDS = 0.12
_REPLY_SECONDS = 600
# Peers add up serially in float32: looser than `check`, this still shows a different computation.
_PEER_SLACK = 30
_LIKENESS = 0.5


@dataclass(frozen=True)
class Settings:
    peers: Sequence[str]
    threads: int | None
    rounds: int
    target: str = "cpu"
    choosing: Mapping[str, Any] = field(default_factory=dict)  # keywords of `compile`
    callers: int = 1
    as_session: bool = False  # we open the ONNX file, with a warm cache, as a package would
    keeps_state: bool = False  # a decoder's step is timed once more, with its cache in a state


@dataclass
class Figures:
    """One engine on one model. If it has a `fault` it is not timed."""

    ms: float | None = None
    rounds_ms: list[float] = field(default_factory=list)
    compile_seconds: float = 0.0
    load_seconds: float = 0.0  # the last part of that
    peak_bytes: int = 0
    file_bytes: int = 0
    fault: str = ""


class _Worker:
    def __init__(self, process: "subprocess.Popen[str]") -> None:
        self._process = process

    def ask(self, command: str, **arguments: Any) -> dict[str, Any]:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests and replies
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps([command, arguments]), file=requests, flush=True)
        if not select.select([replies], [], [], _REPLY_SECONDS)[0]:
            self._process.kill()
            raise Error(f"no answer in {_REPLY_SECONDS} s")
        line = replies.readline()
        reply = (
            json.loads(line) if line else {"error": f"it died with status {self._process.wait()}"}
        )
        if "error" in reply:
            raise Error(reply["error"])
        return dict(reply)


@contextlib.contextmanager
def worker(engine: str) -> Iterator[_Worker]:
    command = [sys.executable, "-m", "tvm_ext.bench.worker", engine]
    pipe, quiet = subprocess.PIPE, subprocess.DEVNULL
    process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=quiet, text=True)
    try:
        yield _Worker(process)
    finally:
        process.kill()
        process.communicate()


def measure(model: onnx.ModelProto, inputs: Inputs, settings: Settings) -> dict[str, Figures]:
    """Figures by engine. Nothing is timed if our own result is wrong."""
    figures = {name: Figures() for name in (OURS, *[KEPT] * settings.keeps_state, *settings.peers)}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
        paths = {name: f"{folder}/{name}" for name in ("m.onnx", "m.tvmx", "in.npz", "out.npz")}
        onnx.save(model, paths["m.onnx"])
        tensor_files.write(paths["in.npz"], inputs)
        figures[OURS].compile_seconds = _compile(model, inputs, settings, Path(paths["m.tvmx"]))
        compiled = tvm_ext.load(paths["m.tvmx"], threads=1)
        if not (report := tvm_ext.check(compiled, inputs=inputs, locate=False)):
            figures[OURS].fault = "; ".join(str(report).splitlines())
            return figures
        checked, rtol = compiled.run(inputs), default_rtol(onnx_file.element_types(model))
        # A peer does not round as our rougher precisions do.
        is_rough = settings.choosing.get("precision") in ROUGH_PRECISIONS
        exact = tvm_ext.compile(model, settings.target).run(inputs) if is_rough else checked
        is_repeatable = not (report.sections or noise.is_random(model) or cuts.is_quantised(model))
        if settings.as_session:
            tvm_ext.InferenceSession(paths["m.onnx"]).run(None, inputs)
        # Its worker then finds the step in the cache.
        if settings.keeps_state and not stepping_of(compiled, compiled.state().ties):
            del figures[KEPT]
        workers = {name: running.enter_context(worker(name)) for name in figures}
        for name, engine in workers.items():
            with recording_fault(figures[name]):
                is_saved = name == KEPT or (name == OURS and not settings.as_session)
                opened = paths["m.tvmx" if is_saved else "m.onnx"]
                figures[name].file_bytes = Path(opened).stat().st_size
                figures[name].load_seconds = engine.ask(
                    "open",
                    model=opened,
                    inputs=paths["in.npz"],
                    outputs=paths["out.npz"],
                    threads=settings.threads,
                    target=settings.target,
                )["seconds"]
                figures[name].compile_seconds += figures[name].load_seconds
                if name == "onnxruntime" and report.reference == name and not is_repeatable:
                    continue  # it is the very reference that `check` has just held us to
                if is_repeatable:
                    wanted = {OURS: checked, KEPT: checked[:1]}.get(name, exact)
                    require_agreement(paths["out.npz"], wanted, min(0.1, rtol * _PEER_SLACK))
                else:
                    _require_likeness(paths["out.npz"], checked)
        take_turns(workers, figures, settings)
    return figures


def take_turns(
    workers: Mapping[str, _Worker], figures: Mapping[str, Figures], settings: Settings
) -> None:
    """Times each engine that has no fault."""
    for _ in range(settings.rounds):
        for name, engine in workers.items():
            if not figures[name].fault:
                with recording_fault(figures[name]):
                    reply = engine.ask("time", seconds=_ROUND_SECONDS, callers=settings.callers)
                    figures[name].rounds_ms.append(reply["ms"])
                    figures[name].peak_bytes = reply["peak_bytes"]
    for result in figures.values():
        result.ms = None if result.fault else statistics.median(result.rounds_ms)


def on_device(
    model: onnx.ModelProto, inputs: Inputs, settings: Settings, remote: "tvm_ext.Remote"
) -> dict[str, Figures]:
    """Our own figures, from the device's clock."""
    figures, start = Figures(), time.perf_counter()
    compiled = remote.compile(model, threads=settings.threads, cache=False, **settings.choosing)
    figures.compile_seconds = time.perf_counter() - start
    if report := remote.check(compiled, inputs=inputs, locate=False):
        figures.rounds_ms = [compiled.time(inputs, _ROUND_SECONDS) for _ in range(settings.rounds)]
        figures.ms = statistics.median(figures.rounds_ms)
    else:
        figures.fault = "; ".join(str(report).splitlines())
    return {OURS: figures}


def _compile(model: onnx.ModelProto, inputs: Inputs, settings: Settings, path: Path) -> float:
    compile_model, start = tvm_ext.compile, time.perf_counter()
    compiled = compile_model(model, settings.target, threads=1, cache=False, **settings.choosing)
    if not is_built(compiled):
        compiled.run(inputs)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* holds only these input sizes")
        compiled.save(path)
    return time.perf_counter() - start


@contextlib.contextmanager
def recording_fault(figures: Figures) -> Iterator[None]:
    try:
        yield
    except Error as error:
        figures.fault = str(error)


def require_agreement(path: str, checked: Sequence[np.ndarray], rtol: float) -> None:
    outputs = tensor_files.read(path)
    for n, expected in enumerate(checked):
        assert isinstance(outputs, dict)
        if fault := compare(f"output {n}", outputs[str(n)], expected, rtol).fault:
            raise Error(f"its output {n} is not the checked one: {fault}")


def _require_likeness(path: str, checked: Sequence[np.ndarray]) -> None:
    """For a model of which no two engines give the same numbers: about as many, and as large."""
    outputs = tensor_files.read(path)
    for n, expected in enumerate(checked):
        assert isinstance(outputs, dict)
        for quantity in (np.size, _median_magnitude):
            if not math.isclose(quantity(outputs[str(n)]), quantity(expected), rel_tol=_LIKENESS):
                raise Error(f"its output {n} is far from the checked one in size or magnitude")


def _median_magnitude(array: np.ndarray) -> float:
    """Not the mean, which a chaotic model's few spikes decide."""
    magnitudes = ordinary_magnitudes(array)
    return float(np.median(magnitudes)) if magnitudes.size else 0.0


def speedup(figures: Mapping[str, Figures]) -> float | None:
    """The best peer's time over ours."""
    ours = figures[OURS].ms
    peers = [x.ms for name, x in figures.items() if name not in (OURS, KEPT) and x.ms is not None]
    return min(peers) / ours if ours and peers else None
