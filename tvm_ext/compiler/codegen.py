"""From a lowered module to code: in this process, or as a library to be stored."""

import functools
import io
import logging
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import tvm
from tvm import relax, tirx
from tvm.support import cc
from tvm.target import Target

from tvm_ext.compiler import objects, tir_pipeline
from tvm_ext.errors import Error, cause
from tvm_ext.hardware import nvcc, targets
from tvm_ext.runtime import artifact, building, plugin, pool
from tvm_ext.runtime.vm import FOOTPRINT
from tvm_ext.schedules.dsl import parts
from tvm_ext.support import files, interrupts, tvm_private

_log = logging.getLogger(__name__)

_SOURCE_ONLY, _SETTING = "TVM_COMPILE_FORCE_FALLBACK", threading.Lock()


class Build:
    def __init__(self, final: tvm.IRModule, target: Target, linker: Sequence[str]) -> None:
        self._final, self._target, self._linker = final, target, linker
        self._is_cuda = target.kind.name == "cuda"
        if self._is_cuda:
            nvcc.find()
        with target, _keeping_source(self._is_cuda):
            passes = tir_pipeline.name_for(target)
            self._built = relax.build(
                parts.included(final), target, relax_pipeline=None, tir_pipeline=passes
            )
        self.binary = functools.cache(self._link)

    @interrupts.honoured()
    def module(self) -> tvm.runtime.Module:
        if self._is_cuda:
            return artifact.load_library(io.BytesIO(self.binary()))
        _log.info("generating machine code")
        pool.install()
        return self._built.jit()

    def device_modules(self) -> list[tvm.runtime.Module]:
        return [module for host in self._built.mod.imports for module in host.imports]

    def parts(self) -> list[tvm.runtime.Module]:
        """The kernels, and last the bytecode without its imports."""
        # Bytecode that has run makes TVM print a warning for each constant, on saving and loading.
        return [*self._kernels, tvm_private.bytecode(self._final)]

    @functools.cached_property
    def _kernels(self) -> list[tvm.runtime.Module]:
        for kernels in self._built.mod.imports if self._is_cuda else ():
            self._assemble(kernels)
        return list(self._built.mod.imports)

    @interrupts.honoured()
    def _link(self) -> bytes:
        _log.info("generating machine code and linking")
        *modules, executable = self.parts()
        for kernels in modules:
            executable.import_module(kernels)
        with files.temporary_folder(objects.FREE_BYTES) as folder:
            return _linked(executable, self._target, self._linker, folder)

    def _assemble(self, kernels: tvm.runtime.Module) -> None:
        architectures = targets.cuda_architectures(self._target)
        assembled = [
            plugin.native().with_code(
                x, "fatbin", nvcc.fatbin(x.inspect_source(), architectures)[0]
            )
            for x in kernels.imports
        ]
        kernels.clear_imports()
        for module in assembled:
            kernels.import_module(module)


class SplitBuild:
    """For a CPU. It needs a linker."""

    def __init__(
        self, final: tvm.IRModule, target: Target, linker: Sequence[str], generator: objects.Objects
    ) -> None:
        funcs = {x: func for x, func in final.functions_items() if isinstance(func, tirx.PrimFunc)}
        generator.finish({x.name_hint: y for x, y in funcs.items() if x.name_hint != FOOTPRINT})
        executable = tvm_private.bytecode(final)
        # TVM learns the target from a module in memory, which at level 0 it would misread.
        executable.import_module(objects.generate(final[FOOTPRINT], target, level=1))
        with files.temporary_folder(objects.FREE_BYTES) as folder:
            self._binary = _linked(executable, target, linker, folder, generator.write(folder))

    def module(self) -> tvm.runtime.Module:
        return artifact.load_library(io.BytesIO(self._binary))

    def binary(self) -> bytes:
        return self._binary


def build(
    final: tvm.IRModule, target: Target, linker: Sequence[str], generator: objects.Objects
) -> Build | SplitBuild:
    is_linked = generator.is_cached or len(final.functions) > objects.FEW_FUNCTIONS
    if target.kind.name == "llvm" and is_linked and (linker or cc.get_cc()):
        return SplitBuild(final, target, linker, generator)
    return Build(final, target, linker)


def _linked(
    executable: tvm.runtime.Module,
    target: Target,
    linker: Sequence[str],
    folder: Path,
    more: Sequence[str] = (),
) -> bytes:
    if not (linker or os.environ.get("CXX") or targets.is_android(target)):
        linker = building.cross_compiler(targets.architecture(target))
    options = {"cc": linker[0], "options": list(linker[1:])} if linker else {}
    path = folder / "program.so"
    if targets.is_android(target):
        more = [*more, str(building.FORWARDING)]
    try:
        executable.export_library(str(path), addons=[*more], workspace_dir=str(folder), **options)
    except (RuntimeError, ValueError, TypeError, OSError) as error:
        raise Error(
            "linking failed; it needs the target's C++ compiler, from CXX or a device's "
            f"cross_compiler: {files.lack_of_space(error) or cause(error)}"
        ) from None
    return path.read_bytes()


@contextmanager
def _keeping_source(wanted: bool) -> Iterator[None]:
    """Where it finds a driver, TVM would compile CUDA source at once, with fast math on."""
    if not wanted or _SOURCE_ONLY in os.environ:
        yield
        return
    with _SETTING:
        os.environ[_SOURCE_ONLY] = "1"
        try:
            yield
        finally:
            del os.environ[_SOURCE_ONLY]
