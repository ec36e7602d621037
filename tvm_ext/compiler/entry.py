"""`compile`: from the cache if it can, and only otherwise through the compiler."""

import contextlib
import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tvm_ext.compiler import cache as disk
from tvm_ext.compiler.origin import Derived, Origin
from tvm_ext.errors import Error, NeedsStaticSizes, SizeError, noting_warnings, warn
from tvm_ext.hardware import host
from tvm_ext.ir.signature import Kept, Shapes, Signature
from tvm_ext.options import Options
from tvm_ext.options.records import Sources
from tvm_ext.runtime import gpus
from tvm_ext.runtime import state as states
from tvm_ext.runtime.artifact import Contents
from tvm_ext.runtime.executor import Executor, InProcess
from tvm_ext.runtime.model import Model, Streaming
from tvm_ext.runtime.program import Platform, Program
from tvm_ext.runtime_rules.streams import Plan, Timing
from tvm_ext.support import interrupts, progress, starting

if TYPE_CHECKING:
    import tvm

    from tvm_ext.compiler.driver import Job
    from tvm_ext.frontend.onnx import onnx_file
    from tvm_ext.frontend.streaming.splitting import Parts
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
            With "int16", a CPU may multiply in 16 bits.
        threads: How many threads a run uses. The default is one for each physical core.
        memory_limit: Bytes that a run may allocate. The default is the device's memory.
        cache: Whether to use the compile cache.
        gpu: The number of the CUDA device that the model runs on.
    """
    options = Options(force, records, winograd, precision, threads)
    order = CompileRequest(model, shapes, target, options, memory_limit, (), cache)
    return order.model(threads, InProcess(gpu))


class CompileRequest:
    """A model and its options. ONNX and the compiler are loaded only if the cache lacks something.

    `model` may also be an `Origin`. `loosen` changes the sizes that the model's inputs declare.
    """

    def __init__(
        self,
        model: Any,
        shapes: Shapes | None,
        target: "TargetLike",
        options: Options,
        memory_limit: int | None,
        linker: Sequence[str],
        cache: bool,
        loosen: Callable[[Signature], Signature] = lambda signature: signature,
    ) -> None:
        self._is_cached = cache and disk.capacity() > 0
        self._origin: Origin | None = None
        self._is_local = False
        if type(model).__name__ == "IRModule":
            self._module = model.clone()  # other sizes are compiled later, whatever is edited
        else:
            self._origin = model if isinstance(model, Origin) else Origin(model, shapes, cache)
        self._memory_limit = host.chosen_memory_limit(memory_limit)
        self._shapes = copy.deepcopy(shapes or {})
        self._arguments = (target, options, host.memory_limit(memory_limit), tuple(linker))
        self._limits = gpus.local_limits(target)
        # The machine's own memory is no part of it: a program is given its limit in each run.
        self._settings = (str(target), options.key(), self._memory_limit, tuple(linker))
        self._signature = loosen(self._origin.signature if self._origin else self._job.signature)
        self._digest = self._origin.digest if self._origin and self._is_cached else None

    @functools.cached_property
    def _job(self) -> "Job":
        model = self._origin.proto() if self._origin else self._module
        starting.import_without_torch("tvm")
        from tvm_ext.compiler.driver import Job

        return Job(model, *self._arguments, cached=self._is_cached, limits=self._limits)

    @interrupts.honoured()
    def model(self, threads: int | None, executor: Executor) -> Model:
        self._is_local = isinstance(executor, InProcess)
        contents = self._first_contents()
        for program in contents.programs if self._loads(contents.platform) else ():
            if program.weights.arguments:
                program.load()
        streaming = functools.partial(self.streaming, executor) if self._origin else None
        keeping = functools.partial(self.keeping, executor) if self._origin else None
        compiling = self._program, self._shrunk, streaming, keeping
        return Model(contents, executor, threads, self._memory_limit, *compiling)

    def keeping(self, executor: Executor, declared: Signature, ties: states.Ties) -> Model | None:
        """The model whose caches grow in place, if any of those that are tied can."""

        def growing() -> list[Kept]:
            from tvm_ext.frontend.onnx import caches

            assert self._origin
            graph = self._origin.outline().graph
            return [x for x in caches.growing(graph) if x.output in declared.outputs]

        assert self._origin
        kept = states.in_place(declared, ties, self._origin.fact("growing", growing))
        if not kept:
            return None
        other = copy.copy(self)
        other._signature, other._shapes = declared.keeping(kept), {}
        vars(other).pop("_job", None)
        return other.model(None, executor)

    def streaming(self, executor: Executor, allows_front: bool) -> Streaming:
        """The parts are compiled like the model, but with every size symbolic."""
        origin, (target, options, _, linker) = self._origin, self._arguments
        assert origin

        @functools.cache
        def parts() -> "Parts":
            from tvm_ext.frontend.streaming import splitting

            return splitting.parts_of(origin.proto(), allows_front)

        def described() -> dict[str, Any]:
            whole, (*models, plan) = _node_names(origin.proto()), parts()
            return {
                "plan": dataclasses.asdict(plan),
                "parts": [x and _facts(x, whole) for x in models],
            }

        def compiled(name: str, facts: dict[str, Any]) -> Model:
            own = copy.copy(options)
            own.force = {x: y for x, y in options.force.items() if x not in facts["elsewhere"]}
            signature = Signature.restored(facts["signature"])
            part = Derived(facts["digest"], signature, lambda: getattr(parts(), name))
            order = CompileRequest(
                part, None, target, own, self._memory_limit, linker, self._is_cached
            )
            return order.model(None, executor)

        known = origin.fact(f"stream {allows_front}", described)
        front, step = known["parts"]
        timings = [Timing(**x) for x in known["plan"]["outputs"]]
        plan = Plan(**known["plan"] | {"outputs": timings})
        return Streaming(front and compiled("front", front), compiled("step", step), plan)

    def _loads(self, platform: Platform) -> bool:
        """At once, so that the first run is quick, and a server's forks share the weights."""
        if self._is_local and platform.device == "cpu":
            with contextlib.suppress(Error):
                platform.check()
                return True
        return False

    def _shrunk(self) -> Contents | None:
        """The model with the smallest work-groups that we write, unless it has those already."""
        if self._limits.get("max_num_threads", math.inf) <= _SMALLEST_GROUP:
            return None
        self._limits = self._limits | {"max_num_threads": _SMALLEST_GROUP}
        vars(self).pop("_job", None)
        return self._first_contents()

    def _first_contents(self) -> Contents:
        contents = self._contents(self._signature.pin(self._shapes))
        contents.options = self._arguments[1].stored()
        if origin := self._origin:
            if contents.source:
                origin.rely_on(contents.source)
                vars(self).pop("_job", None)
            contents.source, contents.interface = origin.source, origin.interface
        return contents

    def _program(self, signature: Signature, example: Signature | None) -> Program:
        for program in self._contents(signature, example).programs:
            return program
        raise SizeError("a tensor's rank depends on them")

    def _contents(self, signature: Signature, example: Signature | None = None) -> Contents:
        """It holds no program if the model has to be compiled for each size.

        It has a source only if it came from the cache.
        """
        is_cached = self._digest is not None and disk.is_usable()
        entry = functools.partial(disk.entry, self._settings, self._limits, signature)
        if is_cached and (found := disk.fetch(entry(self._digest), self._loads)):
            for message in found.notes.pop("warnings", ()):
                warn(message)
            return found
        with noting_warnings() as warned, progress.of_a_compile(), starting.collecting_rarely():
            job = self._job
            if example:
                job.imported(example)  # so that wrong inputs are refused before the long part
            contents = Contents(signature, job.platform, str(job.target), [], None)
            try:
                contents.programs.append(job.build(signature, entry=entry if is_cached else None))
            except NeedsStaticSizes as error:
                if signature.is_static:
                    raise
                warn(f"the model is compiled again for each input size: {error}")
            if is_cached and self._origin:
                source, notes = self._origin.source, {"warnings": warned}
                whole = dataclasses.replace(contents, source=source, notes=notes)
                disk.store(entry(self._digest), whole)
                # Running what was linked saves generating the machine code a second time.
                contents = disk.fetch(entry(self._digest), self._loads) or contents
        return dataclasses.replace(contents, notes={})


def _facts(part: Any, whole: set[str]) -> dict[str, Any]:
    """What finds a stream's part in the cache, and the model's nodes that it lacks."""
    origin = Origin(part, cached=False)
    return {
        "digest": origin.digest,
        "signature": dataclasses.asdict(origin.signature),
        "elsewhere": sorted(whole - _node_names(part)),
    }


def _node_names(model: Any) -> set[str]:
    from tvm_ext.frontend.graphs import walking
    from tvm_ext.frontend.onnx import onnx_file

    return set(map(onnx_file.node_name, walking.all_nodes(model.graph)))
