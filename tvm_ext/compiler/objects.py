"""Generates machine code in many object files: side by side, early, and once for all models."""

import json
import math
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import tvm
import tvm_ffi
from tvm import tirx
from tvm.target import Target

from tvm_ext.compiler import cache, tir_pipeline
from tvm_ext.hardware import host
from tvm_ext.passes.graph import content_name
from tvm_ext.passes.lower.constants import ONCE
from tvm_ext.runtime import pool
from tvm_ext.schedules.dsl import parts
from tvm_ext.support import files, progress

# With no more than these, and no cache to fill, one module in memory is quicker than linking.
FEW_FUNCTIONS = 12
# LLVM ends the process when it cannot write an object file, so the disk is looked at first.
FREE_BYTES = 8 << 20
# LLVM's third level takes a fifth longer, and our kernels are unrolled and vectorised already.
_LEVEL = 2
# An object file costs as much time as a small kernel does, so this many kernels share one.
_BATCH = 8
_FEW_WEIGHTS = 1 << 15  # which are packed in under a millisecond even without optimisation

Named = dict[str, tirx.PrimFunc]


def generate(
    functions: tirx.PrimFunc | tvm.IRModule, target: Target, level: int = _LEVEL
) -> tvm.runtime.Module:
    """`level` is LLVM's level of optimisation, unless the target names one."""
    with (optimising := Target({"opt-level": level} | json.loads(str(target)))):
        return tvm.tirx.build(functions, optimising, tir_pipeline.name_for(target))


def _level_of(func: tirx.PrimFunc) -> int:
    """Optimising is three quarters of the time, which a function of little work never repays."""
    if "tirx.is_host_func" in func.attrs or parts.ONLY_CALLS in func.attrs:
        return 0
    if ONCE not in func.attrs:
        return _LEVEL
    return int(math.prod(map(int, func.params[-1].shape)) > _FEW_WEIGHTS)


class Objects:
    """Starts on the kernels that it can `expect`, with the cores that the passes leave idle.

    Each shared part has a file of its own, which any other model finds in the cache.
    """

    def __init__(self, target: Target, cached: bool) -> None:
        self._target, self.is_cached = target, cached
        self._described = f"{target} {tir_pipeline.describe()}"
        self._workers = ThreadPoolExecutor(max(1, len(host.cpus()) - 1))
        self._workers.submit(pool.install)  # which a fresh cache has to build
        self._known: Named = {}
        self._waiting: dict[int, Named] = {}  # by level
        self._files: list[tuple[Named, Future[bytes]]] = []

    def expect(self, kind: str, func: tirx.PrimFunc) -> None:
        """`func` is finished but for its name."""
        if self._target.kind.name == "llvm":
            name = content_name(kind, func)
            self._add(name, func.with_attr("global_symbol", name))

    def _add(self, name: str, func: tirx.PrimFunc) -> None:
        if name in self._known:
            return
        self._known[name], level = func, _level_of(func)
        self._waiting.setdefault(level, {})[name] = func
        if len(self._waiting[level]) >= _BATCH:
            self._start(self._waiting.pop(level))
        for name, part in parts.needed_by([func]).items():
            if name not in self._known and (self.is_cached or self._files):
                self._known[name] = part
                self._start({name: part})

    def _start(self, functions: Named) -> None:
        self._files.append((functions, self._workers.submit(self._code, functions)))

    def stop(self) -> None:
        """Drops what has not been started."""
        self._workers.shutdown(wait=False, cancel_futures=True)

    def finish(self, kernels: Named) -> None:
        """Starts on all that is left. A file in which a name means something else is dropped."""
        self._waiting.clear()

        def is_right(name: str, func: tirx.PrimFunc) -> bool:
            return name not in kernels or tvm_ffi.structural_equal(func, kernels[name])

        self._files = [x for x in self._files if all(map(is_right, x[0], x[0].values()))]
        self._known = {name: func for x, _ in self._files for name, func in x.items()}
        for name, part in parts.needed_by([*self._known.values(), *kernels.values()]).items():
            if name not in self._known:
                self._known[name] = part
                self._start({name: part})
        for name, func in kernels.items():
            self._add(name, func)
        while self._waiting:
            self._start(self._waiting.popitem()[1])

    def write(self, folder: Path) -> Sequence[str]:
        """The object files, in `folder`. This thread generates those that no other has begun."""
        paths = [folder / f"kernels{n}.o" for n in range(len(self._files))]
        own: dict[int, bytes] = {}
        for n, (functions, future) in reversed(list(enumerate(self._files))):
            if future.cancel():
                own[n] = self._code(functions)
                progress.reached("generating", sum(x.done() for _, x in self._files) / len(paths))
        for n, (path, (_, future)) in enumerate(zip(paths, self._files)):
            path.write_bytes(own[n] if n in own else future.result())
        if self.is_cached:
            cache.evict()
        return [*map(str, paths)]

    def _code(self, functions: Named) -> bytes:
        level, entry = _level_of(next(iter(functions.values()))), None
        if self.is_cached:
            digests = [x if parts.is_part(x) else parts.digest(y) for x, y in functions.items()]
            entry = cache.kernel_entry(f"{self._described} {level}", " ".join(digests))
        if entry and (code := cache.fetch_bytes(entry)):
            return code
        module = generate(tvm.IRModule(functions), self._target, level)
        with files.temporary_folder(FREE_BYTES) as folder:
            module.write_to_file(str(folder / "kernels.o"))
            code = (folder / "kernels.o").read_bytes()
        if entry:
            cache.store_bytes(entry, code)
        return code
