"""Generates each kernel's machine code on its own: side by side, and once for all models."""

import hashlib
import json
import logging
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import tvm
import tvm_ffi
from tvm import tirx
from tvm.target import Target
from tvm_ffi.serialization import to_json_graph_str

from tvm_ext.compiler import cache, tir_pipeline
from tvm_ext.hardware import host
from tvm_ext.passes.graph import content_name
from tvm_ext.passes.lower.constants import ONCE
from tvm_ext.support import files, parallel

_log = logging.getLogger(__name__)

# With no more than these, one module is quicker than an object file for each.
FEW_FUNCTIONS = 12
# LLVM ends the process when it cannot write an object file, so the disk is looked at first.
FREE_BYTES = 8 << 20
_PROGRESS_SECONDS = 3
# LLVM's third level takes a fifth longer, and our kernels are unrolled and vectorised already.
_LEVEL = 2


def generate(
    functions: tirx.PrimFunc | tvm.IRModule, target: Target, level: int = _LEVEL
) -> tvm.runtime.Module:
    """`level` is LLVM's level of optimisation, unless the target names one."""
    with (optimising := Target({"opt-level": level} | json.loads(str(target)))):
        return tvm.tirx.build(functions, optimising, tir_pipeline.name_for(target))


class Objects:
    """Starts on the kernels that it can `expect`, with the cores that the passes leave idle."""

    def __init__(self, target: Target, cached: bool) -> None:
        self._target, self._cached = target, cached
        self._described = f"{target} {_LEVEL} {tir_pipeline.describe()}"
        self._early = ThreadPoolExecutor(max(1, len(host.cpus()) - 1))
        self._expected: dict[tirx.PrimFunc, str] = {}
        self._started: dict[tvm_ffi.StructuralKey, Future[bytes]] = {}

    def expect(self, kind: str, func: tirx.PrimFunc) -> None:
        """`func` is finished but for its name. A model of few kernels is built in one piece."""
        if self._target.kind.name != "llvm":
            return
        self._expected[func] = kind
        if len(self._started) + len(self._expected) <= FEW_FUNCTIONS or len(host.cpus()) < 2:
            return
        for waiting, prefix in self._expected.items():
            kernel = waiting.with_attr("global_symbol", content_name(prefix, waiting))
            if (key := tvm_ffi.StructuralKey(kernel)) not in self._started:
                self._started[key] = self._early.submit(self._code, kernel)
        self._expected.clear()

    def stop(self) -> None:
        """Drops what has not been started."""
        self._early.shutdown(wait=False, cancel_futures=True)

    def write(self, kernels: Sequence[tirx.PrimFunc], folder: Path) -> list[str]:
        """An object file in `folder` for each kernel."""
        self.stop()
        progress = _Progress(len(kernels))

        def one(number: int) -> str:
            key, path = tvm_ffi.StructuralKey(kernels[number]), folder / f"kernel{number}.o"
            if (early := self._started.get(key)) and not early.cancelled():
                path.write_bytes(early.result())
            else:
                path.write_bytes(self._code(kernels[number]))
            progress.advance()
            return str(path)

        paths = parallel.mapped(one, range(len(kernels)), len(host.cpus()))
        if self._cached:
            cache.evict()
        return paths

    def _code(self, kernel: tirx.PrimFunc) -> bytes:
        entry = cache.kernel_entry(self._described, _digest(kernel)) if self._cached else None
        if entry and (code := cache.fetch_kernel(entry)):
            return code
        module = generate(kernel, self._target, 1 if ONCE in kernel.attrs else _LEVEL)
        with files.temporary_folder(FREE_BYTES) as folder:
            module.write_to_file(str(folder / "kernel.o"))
            code = (folder / "kernel.o").read_bytes()
        if entry:
            cache.store_kernel(entry, code)
        return code


def _digest(kernel: tirx.PrimFunc) -> str:
    """Of all that the kernel holds. TVM's structural hash collides on ordinary shapes."""
    return hashlib.sha256(to_json_graph_str(kernel).encode()).hexdigest()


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
