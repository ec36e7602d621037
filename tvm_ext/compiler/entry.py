"""`compile`: from the cache if it can, and only otherwise through the compiler."""

import contextlib
import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tvm_ext.compiler import cache as disk
from tvm_ext.compiler import protos
from tvm_ext.errors import Error, NeedsStaticSizes, noting_warnings, warn
from tvm_ext.frontend.onnx import onnx_file
from tvm_ext.frontend.streaming import splitting
from tvm_ext.hardware import host
from tvm_ext.ir.signature import Shapes, Signature
from tvm_ext.options import Options
from tvm_ext.options.records import Sources
from tvm_ext.runtime import gpus
from tvm_ext.runtime.artifact import Contents, Source
from tvm_ext.runtime.executor import Executor, InProcess
from tvm_ext.runtime.model import Model, Streaming
from tvm_ext.support import interrupts, progress, starting

if TYPE_CHECKING:
    import tvm

    from tvm_ext.compiler.driver import Job
    from tvm_ext.hardware.targets import TargetLike

_SMALLEST_GROUP = 64


def compile(
    model: "onnx_file.Source | tvm.IRModule",
    target: "TargetLike" = "cpu",
    *,
    shapes: Shapes | None = None,
    force: Mapping[str, str] | None = None,
    records: Sources | None = None,
    winograd: bool = True,
    precision: str = "split",
    threads: int | None = None,
    memory_limit: int | None = None,
    cache: bool = True,
    gpu: int = 0,
) -> Model:
    """Compiles a model. Symbolic sizes stay symbolic unless `shapes` pins them.

    Args:
        model: A path to an ONNX file, an `onnx.ModelProto`, or a Relax module with a `main`.
        target: "cpu" for this host, "opencl", "adreno", "cuda", or a TVM target.
        shapes: Input shapes by name.
        force: The implementation to use, by operator or by node name.
        records: A file of tuning records, or a list of them.
        winograd: Whether convolutions may trade a little accuracy for fewer multiplications.
        precision: How CUDA multiplies float32: "split", "plain", "split-bf16" or "tf32".
        threads: How many threads a run uses. The default is one for each physical core.
        memory_limit: Bytes that a run may allocate. The default is the device's memory.
        cache: Whether to use the compile cache.
        gpu: The number of the CUDA device that the model runs on.
    """
    options = Options(force, records, winograd, precision, threads)
    order = Order(model, shapes, target, options, memory_limit, (), cache)
    return order.model(threads, InProcess(gpu))


class Order:
    """A model and its options, with the compiler loaded only when the cache lacks a program."""

    def __init__(
        self,
        model: Any,
        shapes: Shapes | None,
        target: "TargetLike",
        options: Options,
        memory_limit: int | None,
        linker: Sequence[str],
        cache: bool,
    ) -> None:
        is_relax = type(model).__name__ == "IRModule"
        self._model = model if is_relax else onnx_file.read(model, shapes)
        if self._model is model:
            # Other sizes are compiled later, and the source saved, whatever the caller edits.
            self._model = model.clone() if is_relax else copy.deepcopy(model)
        self._memory_limit = host.chosen_memory_limit(memory_limit)
        self._shapes = copy.deepcopy(shapes or {})
        self._caches_kernels = cache and disk.capacity() > 0
        self._arguments = (target, options, host.memory_limit(memory_limit), tuple(linker))
        self._limits = gpus.local_limits(target)
        self._source: Callable[[], Source] | None = None
        self._signature = self._job.signature if is_relax else onnx_file.signature(self._model)
        if not is_relax:
            self._source = functools.partial(protos.stored, self._model)
        # The machine's own memory is no part of it: a program is given its limit in each run.
        self._settings = (str(target), options.key(), self._memory_limit, tuple(linker))
        self._digest = protos.digest(self._model) if self._caches_kernels and not is_relax else None

    @functools.cached_property
    def _job(self) -> "Job":
        starting.import_without_torch("tvm")
        from tvm_ext.compiler.driver import Job

        return Job(self._model, *self._arguments, cached=self._caches_kernels, limits=self._limits)

    @interrupts.honoured()
    def model(self, threads: int | None, executor: Executor) -> Model:
        signature = self._signature.pin(self._shapes)
        contents = self._with_source(self._contents(signature))
        if isinstance(executor, InProcess):
            _load_if_for_here(contents)
        specialise = None if signature.is_static else lambda x: self._contents(x).programs[0]
        streaming = functools.partial(self.streaming, executor) if self._source else None
        limit = self._memory_limit
        return Model(contents, executor, threads, limit, specialise, self._shrunk, streaming)

    def streaming(self, executor: Executor, allows_front: bool) -> Streaming:
        """The parts are compiled like the model, but with every size symbolic."""
        front, step, plan = splitting.parts_of(self._model, allows_front)
        target, options, _, linker = self._arguments

        def compiled(part: Any) -> Model:
            own = copy.copy(options)
            elsewhere = _node_names(self._model) - _node_names(part)
            own.force = {key: name for key, name in options.force.items() if key not in elsewhere}
            order = Order(part, None, target, own, self._memory_limit, linker, self._caches_kernels)
            return order.model(None, executor)

        return Streaming(compiled(front) if front else None, compiled(step), plan)

    def _shrunk(self) -> Contents | None:
        """The model with the smallest work-groups that we write, unless it has those already."""
        if self._limits.get("max_num_threads", math.inf) <= _SMALLEST_GROUP:
            return None
        self._limits = self._limits | {"max_num_threads": _SMALLEST_GROUP}
        vars(self).pop("_job", None)
        return self._with_source(self._contents(self._signature.pin(self._shapes)))

    def _with_source(self, contents: Contents) -> Contents:
        contents.source, contents.options = self._source, self._arguments[1].stored()
        contents.interface = self._source and functools.partial(protos.described, self._model)
        return contents

    def _contents(self, signature: Signature) -> Contents:
        """It holds no program if the model has to be compiled for each size."""
        is_cached = self._digest is not None and disk.is_usable()
        entry = functools.partial(disk.entry, self._settings, self._limits, signature)
        if is_cached and (found := disk.fetch(entry(self._digest))):
            for message in found.notes.pop("warnings", ()):
                warn(message)
            return found
        with noting_warnings() as warned, progress.of_a_compile(), starting.collecting_rarely():
            job = self._job
            contents = Contents(signature, job.platform, str(job.target), [], None)
            try:
                contents.programs.append(job.build(signature, entry=entry if is_cached else None))
            except NeedsStaticSizes as error:
                if signature.is_static:
                    raise
                warn(f"the model is compiled again for each input size: {error}")
            if is_cached:
                noted = dataclasses.replace(contents, notes={"warnings": warned})
                disk.store(entry(self._digest), noted)
                # Running what was linked saves generating the machine code a second time.
                contents = disk.fetch(entry(self._digest)) or contents
        return dataclasses.replace(contents, notes={})


def _node_names(model: Any) -> set[str]:
    return set(map(onnx_file.node_name, onnx_file.all_nodes(model.graph)))


def _load_if_for_here(contents: Contents) -> None:
    """So that the first run is quick, and that a server's forks share the packed weights."""
    with contextlib.suppress(Error):
        if contents.platform.device == "cpu":
            contents.platform.check()
            for program in contents.programs:
                if program.weights.arguments:
                    program.load()
