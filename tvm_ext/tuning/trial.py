"""One trial: builds a candidate as a model of one kernel, checks it, and times it on the device."""

import functools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import tvm
from tvm import relax
from tvm.target import Target

from tvm_ext import problems
from tvm_ext.compiler.driver import Job
from tvm_ext.errors import Error
from tvm_ext.hardware import targets
from tvm_ext.ir.tensors import constant
from tvm_ext.passes import notes
from tvm_ext.passes.lower.defaults import schedule_rest
from tvm_ext.passes.lower.kernels import call_kernel
from tvm_ext.passes.lower.textures import Textures
from tvm_ext.rpc.config import Connection, Device
from tvm_ext.rpc.executor import RemoteExecutor
from tvm_ext.rpc.remote import device_target
from tvm_ext.rpc.session import DeviceError, Unreachable
from tvm_ext.runtime.program import Program
from tvm_ext.schedules.gpu.cores import formats
from tvm_ext.strategies import table
from tvm_ext.tuning.layers import Candidate, Layer
from tvm_ext.verify.reference import kernels as reference
from tvm_ext.verify.reference.compare import compare, default_rtol

# A gain smaller than this may be noise, and is not worth leaving the default for.
MARGIN = 0.97
_TURN_SECONDS = 0.012
_TURNS, _CONFIRMING_TURNS = 3, 9
_HOPELESS = 1.5  # one turn is enough for a candidate this many times slower than the best
_LAYERS_KEPT = 8


@dataclass(frozen=True)
class Request:
    """With no `baseline`, the candidate is to become it. `best` is the ratio to beat."""

    layer: int
    candidate: Candidate
    baseline: Candidate | None
    best: float


@dataclass(frozen=True)
class Result:
    status: str
    ms: float | None = None
    baseline_ms: float | None = None
    error: str = ""


class Rig:
    """Runs trials on one device at a time."""

    def __init__(
        self, layers: Sequence[Layer], device: Device, connection: Connection, threads: int | None
    ) -> None:
        self._layers, self._device, self._target = layers, device, device_target(device)
        self._executor = RemoteExecutor(device, lambda: connection)
        self._threads = self._executor.threads(threads)
        self._case = functools.lru_cache(_LAYERS_KEPT)(self._make_case)
        self._baselines: dict[tuple[int, tuple[str, str]], Program] = {}

    def run(self, request: Request, built: Callable[[], None]) -> Result:
        """Raises `Unreachable` if the device fails for a reason other than the candidate."""
        arrays, inputs, expected = self._case(request.layer)
        layer = self._layers[request.layer]
        program = baseline = self._build(layer, request.candidate, arrays)
        if request.baseline:
            key = (request.layer, request.baseline.key)
            if key not in self._baselines:
                self._baselines[key] = self._build(layer, request.baseline, arrays)
            baseline = self._baselines[key]
        built()
        if request.baseline:
            try:
                self._executor.time(baseline, inputs, self._threads, 0)
            except DeviceError as error:
                raise Unreachable(str(error)) from None
        (output,) = self._executor.run(program, inputs, self._threads)
        choice = request.candidate.choice
        is_rough = choice.get("tensor_cores") == formats.TF32 or "int16" in choice
        rtol = default_rtol([expected.dtype.name, *["float16"] * is_rough], self._device.tolerances)
        atol = self._device.tolerances.get("absolute")
        if getattr(layer.problem, "channels_last", False) and expected.itemsize == 1:
            # A value close to the middle of two levels may be rounded to either.
            output, expected, atol = output.astype(np.float32), expected.astype(np.float32), 1.5
        if fault := compare("", output, expected, rtol, atol).fault:
            raise Error(f"its result is wrong: {fault}")

        def timer(timed: Program) -> Callable[[], float]:
            return lambda: self._executor.time(timed, inputs, self._threads, _TURN_SECONDS)

        if request.baseline is None:
            self._baselines[request.layer, request.candidate.key] = program
            ms = statistics.median(timer(program)() for _ in range(_TURNS))
            return Result("confirmed", ms, ms)
        pair = timer(program), timer(baseline)
        ms, usual = in_turns(*pair, _TURNS, request.best * _HOPELESS)
        if ms >= usual * min(MARGIN, request.best):
            return Result("timed", ms, usual)
        # The best of many timings is a lucky one, so only a fresh timing counts.
        ms, usual = in_turns(*pair, _CONFIRMING_TURNS, request.best * _HOPELESS)
        return Result("confirmed" if ms < usual * MARGIN else "timed", ms, usual)

    def close(self) -> None:
        self._executor.release()

    def _make_case(self, number: int) -> tuple[list[np.ndarray], list[np.ndarray], np.ndarray]:
        """Every argument, those that are not constants, and the right result."""
        layer = self._layers[number]
        arrays = reference.arguments(layer.problem, layer.shape)
        expected = reference.evaluate(layer.problem, arrays, layer.shape(layer.problem.output))
        return arrays, varying(layer, arrays), expected

    def _build(self, layer: Layer, candidate: Candidate, arrays: list[np.ndarray]) -> Program:
        with self._target:
            mod = module(layer, candidate, arrays, self._target)
        job = Job(mod, self._target, linker=self._device.cross_compiler)
        program = job.build(job.signature, mod)
        program.binary()
        return program


def in_turns(
    first: Callable[[], float], second: Callable[[], float], turns: int, hopeless: float
) -> tuple[float, float]:
    """Both times, in the median ratio of neighbouring timings, which a machine's drift spares."""
    pairs = []
    for turn in range(turns):
        order = -1 if turn % 2 else 1
        pairs.append([timer() for timer in (first, second)[::order]][::order])
        if min(a / b for a, b in pairs) > hopeless:
            break
    usual = statistics.median(b for _, b in pairs)
    return statistics.median(a / b for a, b in pairs) * usual, usual


def _constant(layer: Layer) -> list[bool]:
    flags = getattr(layer.problem, "constant", [False] * len(layer.problem.inputs))
    return [*flags, *[False] * len(problems.operands(layer.problem))]


def varying(layer: Layer, arrays: list[np.ndarray]) -> list[np.ndarray]:
    return [x for x, is_constant in zip(arrays, _constant(layer)) if not is_constant]


def module(
    layer: Layer, candidate: Candidate, arrays: list[np.ndarray], target: Target
) -> tvm.IRModule:
    problem, machine, bb = layer.problem, targets.machine(target), relax.BlockBuilder()
    entry = next(x for x in layer.implementations if x.name == candidate.implementation)
    kernel, _ = table.kernel(entry, problem, machine, candidate.choice)
    tensors = [
        constant(x) if known else relax.Var(f"x{n}", relax.TensorType(x.shape, x.dtype.name))
        for n, (x, known) in enumerate(zip(arrays, _constant(layer)))
    ]
    result = relax.Var("y", relax.TensorType(layer.shape(problem.output), problem.output.dtype))
    textures = Textures(target, machine)
    note = notes.Note(layer.nodes[:1], problem.operator, entry.name, "a trial")
    with bb.function("main", [x for x in tensors if isinstance(x, relax.Var)]):
        with bb.dataflow():
            output = bb.emit_output(call_kernel(bb, textures, kernel, note, tensors, result))
        bb.emit_func_output(output)
    return schedule_rest(textures.declare(bb.get()), machine)
