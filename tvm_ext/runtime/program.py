"""One compiled library, and its virtual machine."""

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import tvm_ffi

from tvm_ext.errors import Error, cause
from tvm_ext.runtime import arrays, host, library
from tvm_ext.runtime.signature import Shapes, Signature

if TYPE_CHECKING:
    from tvm_ext.runtime.executor import Executor

# Takes the symbolic sizes. Gives the smallest extent of any tensor, the bytes that a run needs, and
# the number of the first check of sizes that fails, or -1.
FOOTPRINT, FOOTPRINT_VALUES = "tvm_ext_footprint", 3

_CPU, _POOLED = 1, 2  # DLPack's device type, and TVM's allocator type


class SizeError(Error):
    """These input sizes do not fit the compiled program."""


@dataclass(frozen=True)
class Platform:
    """What a library needs of the machine that runs it."""

    architecture: str
    features: tuple[str, ...]

    def check(self) -> None:
        """Raises `Error` unless this machine can run such a library."""
        Platform(host.architecture(), tuple(host.features())).covers(self, "this machine")

    def covers(self, needed: "Platform", name: str = "the device") -> None:
        """Raises `Error` unless a machine of this platform can run a library for `needed`."""
        if needed.architecture != self.architecture:
            raise Error(
                f"the model was compiled for {needed.architecture}, "
                f"and {name} is {self.architecture}"
            )
        if missing := sorted(set(needed.features) - set(self.features)):
            raise Error(
                f"the model was compiled for a CPU with {', '.join(missing)}, which {name} lacks"
            )


@dataclass
class Program:
    """`copied` lists the outputs that share memory with an input, a constant or another output.

    `checked` has the node that each check of sizes belongs to.
    """

    signature: Signature
    copied: tuple[int, ...]
    checked: tuple[str, ...]
    module: Callable[[], tvm_ffi.Module]
    binary: Callable[[], bytes]

    def __post_init__(self) -> None:
        self._local = threading.local()
        self.module, self.binary = functools.cache(self.module), functools.cache(self.binary)

    def machine(self) -> tvm_ffi.Module:
        """A new virtual machine. One must not be called from two threads."""
        machine = self.module()["vm_load_executable"]()
        machine["vm_initialization"](_CPU, 0, _POOLED)
        return machine

    def admit(self, shapes: Shapes, memory_limit: float, executor: "Executor") -> None:
        """Refuses inputs of these shapes, before anything is allocated, if they cannot run."""
        sizes = np.array([*self.signature.bind(shapes).values(), 0], np.int64)
        result = executor.footprint(self, sizes)
        if result[0] < 0:
            raise SizeError(
                "the inputs are too small: a tensor in the model would have a negative size"
            )
        if result[2] >= 0:
            node = self.checked[int(result[2])]
            raise SizeError(f"node {node!r} would be given tensors whose sizes do not fit together")
        if result[1] > memory_limit:
            raise Error(
                f"a run on {self.signature.pin(shapes).describe()} needs "
                f"{result[1] / 2**20:,.1f} MiB, over the memory limit of "
                f"{memory_limit / 2**20:,.1f} MiB"
            )

    def run(
        self, inputs: Sequence[np.ndarray], threads: int, machine: Any = None
    ) -> list[np.ndarray]:
        if machine is None and not hasattr(self._local, "main"):
            self._local.main = self.machine()["main"]
        main = self._local.main if machine is None else machine["main"]
        tensors = [arrays.to_tensor(array) for array in inputs]
        try:
            results = library.with_threads(threads, lambda: main(*tensors))
        except (ValueError, RuntimeError, TypeError, MemoryError) as error:
            # Our kernels name their node; what TVM raises is a failed check of a shape.
            raise (Error if str(error).startswith("node ") else SizeError)(cause(error)) from None
        outputs = [
            arrays.to_array(x)
            for x in ([results] if isinstance(results, tvm_ffi.Tensor) else results)
        ]
        for n in self.copied:
            outputs[n] = outputs[n].copy()
        return outputs
