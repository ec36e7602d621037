"""From a lowered module to code: in this process, or as a library to be stored."""

import functools
import io
import logging
import os
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import tvm
from tvm import relax
from tvm.target import Target

from tvm_ext.errors import Error, cause
from tvm_ext.hardware import nvcc, targets
from tvm_ext.runtime import artifact, plugin
from tvm_ext.support import tvm_private

_log = logging.getLogger(__name__)

_SOURCE_ONLY, _SETTING = "TVM_COMPILE_FORCE_FALLBACK", threading.Lock()


class Build:
    def __init__(self, final: tvm.IRModule, target: Target, linker: Sequence[str]) -> None:
        self._final, self._target, self._linker = final, target, linker
        self._is_cuda = target.kind.name == "cuda"
        if self._is_cuda:
            nvcc.find()
        with target, _keeping_source(self._is_cuda):
            self._built = relax.build(final, target, relax_pipeline=None)
        self.binary = functools.cache(self._link)

    def module(self) -> tvm.runtime.Module:
        if self._is_cuda:
            return artifact.load_library(io.BytesIO(self.binary()))
        _log.info("generating machine code")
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

    def _link(self) -> bytes:
        _log.info("generating machine code and linking")
        *parts, executable = self.parts()
        for kernels in parts:
            executable.import_module(kernels)
        options = {"cc": self._linker[0], "options": list(self._linker[1:])} if self._linker else {}
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "program.so"
            try:
                executable.export_library(str(path), workspace_dir=folder, **options)
            except (RuntimeError, ValueError, TypeError, OSError) as error:
                raise Error(
                    "linking failed; it needs the target's C++ compiler, from CXX or a device's "
                    f"cross_compiler: {cause(error)}"
                ) from None
            return path.read_bytes()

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
