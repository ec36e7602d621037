"""A compiled model."""

import dataclasses
import functools
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from numbers import Integral
from typing import Any, NamedTuple, TypeVar, overload

import numpy as np

from tvm_ext.errors import Error, SizeError
from tvm_ext.hardware import host
from tvm_ext.ir import guesses
from tvm_ext.ir.signature import Port, Signature
from tvm_ext.runtime import artifact, device_tensors, forks, gpu_queue, kernel_timer, weights
from tvm_ext.runtime import state as states
from tvm_ext.runtime.executor import Executor, InProcess
from tvm_ext.runtime.failures import GroupTooLarge, InputsRefused
from tvm_ext.runtime.program import Program
from tvm_ext.runtime.programs import Fit, Programs, Specialise
from tvm_ext.runtime.reruns import Reruns
from tvm_ext.runtime.stream import Stream, pieces
from tvm_ext.runtime_rules.states import DEFAULT_LENGTH
from tvm_ext.runtime_rules.streams import Plan
from tvm_ext.support.files import PathLike

Result = TypeVar("Result")

_Sizes = tuple[tuple[int, ...], ...]  # each input's shape

_FITS = tuple(Fit)
_MAX_REMEMBERED_SIZES = 256


class Streaming(NamedTuple):
    """A model's parts for streaming. The outputs of `front` are the first inputs of `step`."""

    front: "Model | None"
    step: "Model"
    plan: Plan


class Model:
    """What `compile` and `load` return. It may be run from several threads at once."""

    def __init__(
        self,
        contents: artifact.Contents,
        executor: Executor,
        threads: int | None = None,
        memory_limit: int | None = None,
        specialise: Specialise | None = None,
        shrink: Callable[[], artifact.Contents | None] | None = None,
        streaming: Callable[[bool], Streaming] | None = None,
        keeping: "Callable[[Signature, states.Ties], Model | None] | None" = None,
    ) -> None:
        """Not public: use `compile` or `load`."""
        self._compile_streaming, self._streaming = streaming, list[Streaming]()
        self._contents, self._executor, self._specialise = contents, executor, specialise
        self._shrink, self._keeping = shrink, keeping
        self._steps: dict[frozenset[tuple[str, str]], Model | None] = {}
        self._programs = Programs(contents.signature, contents.programs, specialise)
        self._memory_limit = host.chosen_memory_limit(memory_limit)
        self._by_shapes: dict[_Sizes, Program] = {}
        self._lock, self._has_warned = threading.Lock(), False
        self._threads = executor.threads(threads)
        is_here = isinstance(executor, InProcess) and contents.platform.device == "cpu"
        # A recorded run works on copies of its inputs, and so could not add to a cache.
        may_rerun = is_here and not contents.signature.kept
        self._reruns = Reruns([port.name for port in self.inputs]) if may_rerun else None
        self._is_here = is_here

    @property
    def inputs(self) -> tuple[Port, ...]:
        """Each input's `name`, `dtype` and `shape`."""
        return self._contents.signature.inputs

    @property
    def outputs(self) -> tuple[str, ...]:
        """The outputs' names, in the order that `run` returns them."""
        return self._contents.signature.outputs

    @property
    def threads(self) -> int:
        """How many threads a run uses. On a remote device, 0 is its server's default."""
        return self._threads and self._executor.threads(self._threads)

    @threads.setter
    def threads(self, count: int) -> None:
        self._threads = self._executor.threads(count)

    def run(
        self, inputs: Mapping[str, Any], *, seed: int | None = None, stream: int | None = None
    ) -> list[Any]:
        """The outputs in graph order. They stay valid after later runs; inputs are not changed.

        Random operators draw new numbers in each run, and the same ones again under one `seed`.

        If an input is a DLPack tensor on the model's CUDA device, the outputs are such tensors too,
        and the work is queued on `stream`: by default PyTorch's current one, or CUDA's default.
        """
        reruns = self._reruns
        if self._is_here and (listener := kernel_timer.LISTENER.get()):
            return self._execute(inputs, functools.partial(kernel_timer.reported, listener), seed)
        if reruns and seed is stream is None and (outputs := reruns.rerun(inputs, self._threads)):
            return outputs
        if seed is not None and not (isinstance(seed, Integral) and -(2**63) <= seed < 2**64):
            raise Error(f"seed must be an integer of 64 bits, not {seed!r}")
        seed = None if seed is None else int(seed)
        if self._contents.platform.device == "cuda" and isinstance(self._executor, InProcess):
            named = inputs.items() if isinstance(inputs, Mapping) else ()
            if there := {name: x for name, x in named if device_tensors.is_on_gpu(x)}:
                return self._run_in_place(self._executor, inputs, there, seed, stream)
        if stream is not None:
            raise Error("a stream needs a model for cuda, and an input that is on its device")
        return self._execute(inputs, reruns.run if reruns else self._executor.run, seed)

    def _run_in_place(
        self,
        executor: InProcess,
        inputs: Mapping[str, Any],
        there: dict[str, Any],
        seed: int | None,
        stream: int | None,
    ) -> list[Any]:
        if stream is not None and not (isinstance(stream, int) and stream >= 0):
            raise Error(f"stream must be a CUDA stream's handle, as an integer, not {stream!r}")
        borrowed = device_tensors.borrow(there, gpu_queue.of(executor.gpu), stream)

        def run(program: Program, arguments: list[Any], threads: int) -> list[Any]:
            return executor.cuda.run_in_place(program, arguments, borrowed)

        return self._execute(inputs, run, seed, borrowed.tensors)

    @overload
    def stream(self) -> Stream: ...

    @overload
    def stream(
        self, inputs: Mapping[str, Any], *, frames: int | None = None, seed: int | None = None
    ) -> Iterator[list[np.ndarray]]: ...

    def stream(
        self,
        inputs: Mapping[str, Any] | None = None,
        *,
        frames: int | None = None,
        seed: int | None = None,
    ) -> Stream | Iterator[list[np.ndarray]]:
        """A convolutional decoder's outputs in pieces, which join to what `run` gives.

        Without inputs it returns a `Stream`, to which frames are pushed as they arrive. With them
        it runs the model's front, if it has one, and returns an iterator that decodes `frames` at
        a time: by default 64 at first, and up to 256 later. The first call compiles the model for
        streaming.
        """
        if frames is not None and (not isinstance(frames, Integral) or frames < 1):
            raise Error(f"frames must be a positive integer, not {frames!r}")
        front, step, plan = streaming_of(self, allows_front=inputs is not None)

        def run(part: Model, feeds: Mapping[str, Any], seed: int | None = None) -> list[Any]:
            part._threads = self._threads
            return part.run(feeds, seed=seed)

        stream = Stream(plan, step._contents.signature, functools.partial(run, step))
        if inputs is None:
            return stream
        if front:
            inputs = dict(zip(front.outputs, run(front, inputs, seed)))
        return pieces(stream, inputs, int(frames or 0))

    def state(
        self, ties: states.Ties | None = None, *, length: int = DEFAULT_LENGTH
    ) -> states.State:
        """A sequence of runs, in which some outputs become the next run's inputs.

        Args:
            ties: For each such output's name, its input's. By default, `present...` is tied to the
                `past...` that is named alike.
            length: The most positions that a cache may reach.

        On a CPU a cache grows in place, for which the first call compiles the model once more.
        """
        return state_of(self, self._contents.signature, ties, length)

    def time(self, inputs: Mapping[str, Any], seconds: float = 0.3) -> float:
        """The median milliseconds of a run, over about `seconds`. Transfers do not count.

        On CUDA, the device times batches of runs, unless the model has computed sizes or branches.
        """
        return self._execute(inputs, functools.partial(self._executor.time, seconds=seconds))

    def _execute(
        self,
        inputs: Mapping[str, Any],
        action: Callable[..., Result],
        seed: int | None = None,
        kept: Mapping[str, Any] | None = None,
    ) -> Result:
        arrays = self._contents.signature.arrays(inputs, kept)
        misfit = None
        for fit in _FITS:
            try:
                result = self._attempt(arrays, action, seed, fit)
            except SizeError as error:
                misfit = misfit or error
                if self._contents.signature.is_static:
                    break
                continue
            if misfit and self._specialise and not self._has_warned:
                self._has_warned = True
                each = "pattern of sizes of 1" if fit is Fit.ONES else "such input size"
                message = f"the model is compiled again for each {each}, since otherwise {misfit}"
                warnings.warn(message, stacklevel=3)
            return result
        pinned = self._contents.signature.pin(self._shapes(arrays))
        raise InputsRefused(f"cannot run on {pinned.describe()}: {misfit}")

    def _attempt(
        self, arrays: list[np.ndarray], action: Callable[..., Result], seed: int | None, fit: Fit
    ) -> Result:
        """Goes on to another program after a wrong guess, or work-groups that were too large."""
        sizes, tried, wanted = tuple([array.shape for array in arrays]), [], None
        with forks.postponed():
            while True:
                contents = self._contents
                program = self._by_shapes.get(sizes) if fit is Fit.ANY else None
                is_admitted = program is not None and wanted is None
                if program is None or wanted:
                    program = self._program(arrays, fit, wanted)
                try:
                    if not is_admitted:
                        self._admit(program, arrays, sizes)
                    arguments = program.with_settings(arrays, self._limit(program), seed)
                    return action(program, arguments, self._threads)
                except GroupTooLarge:
                    if not self._replace(contents):
                        raise
                except Error as error:
                    tried.append(program.signature)
                    guess = guesses.found_wrong(error)
                    if not guess or (wanted := program.signature.reversing(guess)) in tried:
                        raise

    def save(self, path: PathLike, *, source: bool = True) -> None:
        """Writes the model atomically. `source=False` leaves out the ONNX that it came from."""
        with self._lock:
            programs, held = self._programs.everything(), self._programs.describe()
        if all(program.signature != self._contents.signature for program in programs):
            if not programs:
                raise Error(
                    "this model is compiled for each input size on first use and holds none yet: "
                    "run it at the sizes you need before saving, or pin them"
                )
            warnings.warn(f"{path} holds only these input sizes: {held}", stacklevel=2)
        artifact.write(dataclasses.replace(self._contents, programs=programs), path, source)

    def __repr__(self) -> str:
        return (
            f"<tvm_ext.Model ({self._contents.signature.describe()}) -> {', '.join(self.outputs)}>"
        )

    def _shapes(self, arrays: list[np.ndarray]) -> dict[str, tuple[int, ...]]:
        return {port.name: array.shape for port, array in zip(self.inputs, arrays)}

    def _program(self, arrays: list[np.ndarray], fit: Fit, wanted: Signature | None) -> Program:
        with self._lock:
            programs, dropped = self._programs, self._programs.dropped
            program = (
                programs.having(wanted) if wanted else programs.find(self._shapes(arrays), fit)
            )
            if programs.dropped != dropped or len(self._by_shapes) >= _MAX_REMEMBERED_SIZES:
                self._by_shapes = {}
        return program

    def _admit(self, program: Program, arrays: list[np.ndarray], sizes: _Sizes) -> None:
        with self._lock:
            self._executor.accept(self._contents.platform)
            program.admit(self._shapes(arrays), self._limit(program), self._executor.footprint)
            self._by_shapes[sizes] = program

    def _replace(self, refused: artifact.Contents) -> bool:
        """Whether there are now kernels with smaller work-groups than those that were refused."""
        with self._lock:
            if self._contents is refused and self._shrink and (smaller := self._shrink()):
                self._contents, self._by_shapes = smaller, {}
                self._programs = Programs(smaller.signature, smaller.programs, self._specialise)
            return self._contents is not refused

    def _limit(self, program: Program) -> int:
        """A remote device can be asked for its memory only once there is something to run."""
        if self._memory_limit is None:
            self._memory_limit = self._executor.memory(program)
        return self._memory_limit


def is_built(model: Model) -> bool:
    """False while a model that is compiled for each input size has not run."""
    return bool(model._contents.programs)


def target_of(model: Model) -> str:
    return model._contents.target


def contents_of(model: Model) -> artifact.Contents:
    return model._contents


def state_of(
    model: Model, declared: Signature, ties: states.Ties | None, length: int
) -> states.State:
    """`declared` tells which sizes of the tied inputs the other inputs share."""
    tied = states.ties_of(declared, ties)
    step = (model._is_here and stepping_of(model, tied)) or model

    def run(feeds: Mapping[str, Any], seed: int | None) -> list[Any]:
        step._threads = model._threads
        return step.run(feeds, seed=seed)

    return states.State(declared, step._contents.signature, tied, run, length)


def stepping_of(model: Model, ties: states.Ties) -> Model | None:
    """The model whose caches grow in place, if any can. It shares this one's weights."""
    key = frozenset(ties.items())
    with model._lock:
        if key not in model._steps and model._keeping:
            with weights.shared_with([x.weights for x in model._contents.programs]):
                model._steps[key] = model._keeping(model._contents.signature, ties)
        return model._steps.get(key)


def streaming_of(model: Model, allows_front: bool) -> Streaming:
    """Compiles the parts on first use."""
    if model._compile_streaming is None:
        raise Error("only a model that was compiled from ONNX, or loaded here, can stream")
    with model._lock:
        # Without a front the compile fails again, and names the node that is in the way.
        if not model._streaming or (model._streaming[0].front and not allows_front):
            with weights.shared_with([x.weights for x in model._contents.programs]):
                model._streaming[:] = [model._compile_streaming(allows_front)]
        return model._streaming[0]
