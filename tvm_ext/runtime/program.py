"""One compiled library, and its virtual machine."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import tvm_ffi

from tvm_ext.errors import Error, amount, cause
from tvm_ext.hardware import host
from tvm_ext.ir.signature import Shapes, Signature
from tvm_ext.runtime import arrays, gpus, library

if TYPE_CHECKING:
    from tvm_ext.runtime.executor import Executor

# Takes the symbolic sizes. Gives the smallest extent of any tensor, the bytes that a run needs, the
# number of the first check of sizes that fails or -1, and the elements of the largest tensor.
FOOTPRINT, FOOTPRINT_VALUES = "tvm_ext_footprint", 4

_POOLED = 2  # TVM's allocator type
# GPU kernels index with 32 bits, and their tiles reach a little past the end.
_MAX_GPU_ELEMENTS = 2**31 - 2**24


class SizeError(Error):
    """These input sizes do not fit the compiled program."""


@dataclass(frozen=True)
class Platform:
    """What a library needs of the machine that runs it."""

    architecture: str
    features: tuple[str, ...]
    device: str = "cpu"

    def check(self) -> None:
        """Raises `Error` unless this machine can run such a library."""
        here = Platform(host.architecture(), tuple(host.features()), self.device)
        here.covers(self, "this machine")
        if self.device != "cpu":
            gpus.require(self.device)

    def covers(self, needed: "Platform", name: str = "the device") -> None:
        """Raises `Error` unless a machine of this platform can run a library for `needed`."""
        if needed.device != self.device:
            raise Error(f"the model was compiled for {needed.device}, and {name} is {self.device}")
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

    `checked` has the node that each check of sizes belongs to. `main` takes `weights` after
    the inputs.
    """

    signature: Signature
    device: str
    copied: tuple[int, ...]
    checked: tuple[str, ...]
    module: Callable[[], tvm_ffi.Module]
    binary: Callable[[], bytes]
    weights: Callable[[], Sequence[np.ndarray]] = tuple

    def __post_init__(self) -> None:
        self._local = threading.local()
        self.module, self.binary = functools.cache(self.module), functools.cache(self.binary)
        self.weights = weights = functools.cache(self.weights)
        self._bound = functools.cache(lambda: [arrays.to_tensor(array) for array in weights()])

    def devices(self) -> list[str]:
        """The virtual machine's. OpenCL's buffers and its two kinds of image each count as one."""
        return [self.device] * {"cpu": 0, "opencl": 3}.get(self.device, 1) + ["cpu"]

    def machine(self) -> tvm_ffi.Module:
        """A new virtual machine. One must not be called from two threads."""
        machine = self.module()["vm_load_executable"]()
        kinds = [tvm_ffi.device(name).dlpack_device_type() for name in self.devices()]
        machine["vm_initialization"](*(x for kind in kinds for x in (kind, 0, _POOLED)))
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
        if self.device != "cpu" and result[3] > _MAX_GPU_ELEMENTS:
            raise Error(f"a tensor would have {result[3]:,.0f} elements, too many for a GPU kernel")
        if result[1] > memory_limit:
            raise Error(
                f"a run on {self.signature.pin(shapes).describe()} needs "
                f"{amount(result[1])}, over the memory limit of "
                f"{amount(memory_limit)}"
            )

    def run(
        self, inputs: Sequence[np.ndarray], threads: int, machine: Any = None
    ) -> list[np.ndarray]:
        with _reporting():
            results = self.launcher(inputs, threads, machine)()
            tensors = [results] if isinstance(results, tvm_ffi.Tensor) else results
            outputs = [arrays.to_array(self._moved(x, "cpu")) for x in tensors]
        for n in self.copied:
            outputs[n] = outputs[n].copy()
        return outputs

    def launcher(
        self, inputs: Sequence[np.ndarray], threads: int, machine: Any = None
    ) -> Callable[[], Any]:
        """Moves the inputs to the device. Each call of the result runs the model to its end."""
        if machine is None and not hasattr(self._local, "main"):
            self._local.main = self.machine()["main"]
        main = self._local.main if machine is None else machine["main"]
        tensors = [self._moved(arrays.to_tensor(array), self.device) for array in inputs]
        tensors += self._bound()

        def on_gpu() -> Any:
            results = main(*tensors)
            library.function("runtime.Device_StreamSync")(tvm_ffi.device(self.device), 0)
            return results

        if self.device != "cpu":
            return on_gpu
        return lambda: library.with_threads(threads, lambda: main(*tensors))

    def _moved(self, tensor: Any, device: str) -> Any:
        if self.device == "cpu":
            return tensor
        kind = tvm_ffi.device(device).dlpack_device_type()
        return library.function("vm.builtin.to_device")(tensor, kind, 0, "global")


@contextlib.contextmanager
def _reporting() -> Iterator[None]:
    try:
        yield
    except (ValueError, RuntimeError, TypeError, MemoryError) as error:
        # Our kernels name their node, and drivers themselves. The rest are TVM's checks of shapes.
        is_final = str(error).startswith(("node ", "OpenCL")) or "CUDA" in str(error)
        raise (Error if is_final else SizeError)(cause(error)) from None
