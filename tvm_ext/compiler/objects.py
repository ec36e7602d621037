"""Generates each kernel's machine code on its own: side by side, and once for all models."""

import json
import logging
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import tvm
import tvm_ffi
from tvm import tirx
from tvm.target import Target

from tvm_ext.compiler import cache, tir_pipeline
from tvm_ext.hardware import host
from tvm_ext.passes.lower.constants import ONCE
from tvm_ext.support import parallel

_log = logging.getLogger(__name__)

_PROGRESS_SECONDS = 3
# LLVM's third level takes a fifth longer, and our kernels are unrolled and vectorised already.
_LEVEL = 2


def generate(
    functions: tirx.PrimFunc | tvm.IRModule, target: Target, level: int = _LEVEL
) -> tvm.runtime.Module:
    """`level` is LLVM's level of optimisation, unless the target names one."""
    with (optimising := Target({"opt-level": level} | json.loads(str(target)))):
        return tvm.tirx.build(functions, optimising, tir_pipeline.name_for(target))


def write(
    kernels: Sequence[tirx.PrimFunc], target: Target, folder: Path, cached: bool
) -> list[str]:
    """An object file in `folder` for each kernel."""
    progress, described = _Progress(len(kernels)), f"{target} {_LEVEL} {tir_pipeline.describe()}"

    def one(number: int) -> str:
        kernel, path = kernels[number], folder / f"kernel{number}.o"
        entry = cache.kernel_entry(described, tvm_ffi.structural_hash(kernel)) if cached else None
        if entry and (code := cache.fetch_kernel(entry)):
            path.write_bytes(code)
        else:
            generate(kernel, target, 1 if ONCE in kernel.attrs else _LEVEL).write_to_file(str(path))
            if entry:
                cache.store_kernel(entry, path.read_bytes())
        progress.advance()
        return str(path)

    paths = parallel.mapped(one, range(len(kernels)), len(host.cpus()))
    if cached:
        cache.evict()
    return paths


class _Progress:
    def __init__(self, total: int) -> None:
        self._total, self._done = total, 0
        self._shown, self._lock = time.monotonic(), threading.Lock()

    def advance(self) -> None:
        with self._lock:
            self._done += 1
            if time.monotonic() - self._shown > _PROGRESS_SECONDS:
                self._shown = time.monotonic()
                _log.info("generated %d of %d kernels", self._done, self._total)
