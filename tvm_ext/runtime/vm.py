"""The driver of TVM's virtual machine, in this process or behind an RPC session.

It raises TVM's exceptions as they are. What they mean depends on the caller: see `failures`.
"""

import contextlib
import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm_ffi

from tvm_ext.runtime import arrays, library, pool
from tvm_ext.runtime_rules.inputs import Footprint

# Takes the symbolic sizes, and gives the fields of a `Footprint`.
FOOTPRINT, FOOTPRINT_VALUES = "tvm_ext_footprint", len(Footprint._fields)

# GPU kernels index with 32 bits, and their tiles reach a little past the end.
MAX_GPU_ELEMENTS = 2**31 - 2**24

POOLED = 2  # TVM's allocator type
SESSION_STEP = 128  # TVM's RPC_SESS_MASK: each session numbers the kinds of device anew
MAIN = "main"
# TVM's machine holds a function's results until the next one returns. After this empty one, the
# next run can reuse the memory of outputs that the caller has dropped.
FORGET = "tvm_ext_forget"
_SKIP = 1  # what a watcher answers to leave a call out
_BYTE, _PAGE_BYTES = tvm_ffi.dtype("uint8"), 4096


def devices(kind: str) -> list[str]:
    """A machine's, the host last. OpenCL's buffers and its two kinds of image each count as one."""
    return [kind] * {"cpu": 0, "opencl": 3}.get(kind, 1) + ["cpu"]


def device_code(kind: str) -> int:
    return int(tvm_ffi.device(kind).dlpack_device_type())


def session_offset(module: tvm_ffi.Module) -> int:
    """What the module's session adds to the code of each kind of device; 0 in this process."""
    if module.kind != "rpc":
        return 0
    return int(library.function("rpc.SessTableIndex")(module) + 1) * SESSION_STEP


def kernel(module: tvm_ffi.Module, name: str) -> Any:
    """A function of the library that the virtual machine does not call."""
    return module.get_function(name, query_imports=True)


def footprint(module: tvm_ffi.Module, sizes: np.ndarray) -> np.ndarray:
    """The result of the module's `FOOTPRINT`."""
    evaluate = kernel(module, FOOTPRINT)
    result = np.zeros(FOOTPRINT_VALUES)
    if not (offset := session_offset(module)):
        evaluate(sizes, result)
        return result
    there = [_copied(arrays.to_tensor(x), offset + device_code("cpu")) for x in (sizes, result)]
    evaluate(*there)
    return arrays.to_array(_copied(there[1], device_code("cpu")))


def _listed(results: Any) -> list[Any]:
    return [results] if isinstance(results, tvm_ffi.Tensor) else list(results)


def _copied(tensor: Any, code: int, index: int = 0) -> Any:
    return library.function("vm.builtin.to_device")(tensor, code, index, "global")


@functools.lru_cache(1024)
def _sizes_of(shape: tuple[int, ...], dtype: tvm_ffi.dtype) -> tuple[tvm_ffi.Shape, tvm_ffi.Shape]:
    """The shape, and the bytes in eight steps to a power of two: the pool has a list for each."""
    size = max(math.prod(shape) * dtype.itemsize, _PAGE_BYTES)
    step = 1 << ((size - 1).bit_length() - 4)
    return tvm_ffi.Shape(shape), tvm_ffi.Shape([size + -size % step])


class VirtualMachine:
    """One instance of a compiled model on one device. It must not be called from two threads."""

    def __init__(self, module: tvm_ffi.Module, kind: str, index: int = 0) -> None:
        """`module` is a machine that has been initialised, as by `start`."""
        offset = session_offset(module)
        self.module, self.is_remote = module, offset > 0
        self.device = tvm_ffi.device(offset + device_code(kind), index)
        self._shares_memory = kind == "cpu" and not self.is_remote
        self._main = None if self.is_remote else module[MAIN]
        self._function = functools.cache(module.get_function)
        can_forget = self._shares_memory and module.implements_function(FORGET)
        self._forget = module[FORGET] if can_forget else tuple

    @classmethod
    def start(cls, compiled: tvm_ffi.Module, kind: str, index: int = 0) -> "VirtualMachine":
        """A new machine for a library that is loaded here or in a session."""
        module = compiled["vm_load_executable"]()
        settings = [(device_code(x), 0 if x == "cpu" else index, POOLED) for x in devices(kind)]
        module["vm_initialization"](*(number for setting in settings for number in setting))
        return cls(module, kind, index)

    def upload(self, array: np.ndarray) -> Any:
        """A tensor on the device. On this process's CPU it is the array's own memory."""
        tensor = arrays.to_tensor(array)
        if self._shares_memory:
            return tensor
        return _copied(tensor, self.device.dlpack_device_type(), self.device.index)

    def download(self, tensor: Any) -> np.ndarray:
        if not self._shares_memory:
            tensor = _copied(tensor, device_code("cpu"))
        return arrays.to_array(tensor)

    def run(self, tensors: Sequence[Any], threads: int) -> list[Any]:
        """The outputs, complete and still on the device. A session sets its own threads."""
        if self._main is None:
            # Calling `main` itself fails remotely when it returns a tuple.
            self.module["set_input"](MAIN, *tensors)
            self.module["invoke_stateful"](MAIN)
            return self.kept_outputs()
        main = self._main
        if self._shares_memory:
            results = pool.with_threads(threads, lambda: main(*tensors))
            self._forget()
            return _listed(results)
        results = self.launch(tensors)
        self.waiter()()
        return results

    def launch(self, tensors: Sequence[Any], function: str = MAIN) -> list[Any]:
        """The outputs, which a GPU of this process may still be writing."""
        return _listed(self._function(function)(*tensors))

    def empty(self, shape: tuple[int, ...], dtype: tvm_ffi.dtype) -> Any:
        """A tensor from the pool of a machine in this process, if `main` uses that pool."""
        if self._context is None:
            return self.unpooled(shape, dtype)
        sizes, size = _sizes_of(shape, dtype)
        allocate = library.function("vm.builtin.alloc_storage")
        storage = allocate(self._context, size, 0, _BYTE, "global")
        return library.function("vm.builtin.alloc_tensor")(storage, 0, sizes, dtype)

    def unpooled(self, shape: tuple[int, ...], dtype: tvm_ffi.dtype) -> Any:
        allocate = library.function("runtime.TVMTensorAllocWithScope")
        return allocate(tvm_ffi.Shape(shape), dtype, self.device, None)

    @functools.cached_property
    def _context(self) -> ctypes.c_void_p | None:
        """What TVM's allocating functions take. It shows only in the calls that `main` makes."""
        found: list[ctypes.c_void_p] = []

        def on_call(func: Any, name: str, before: bool, result: Any, *args: Any) -> int:
            if name in ("vm.builtin.alloc_storage", "vm.builtin.alloc_shape_heap"):
                found.append(args[0])
                raise RuntimeError("the rest is not needed")
            return _SKIP

        self.watch(on_call)
        try:
            with contextlib.suppress(RuntimeError, TypeError):  # a branch lacks its condition
                self._function(MAIN)(*[None] * self.module["get_function_arity"](MAIN))
        finally:
            self.watch(None)
        return found[0] if found else None

    def waiter(self) -> Callable[[], None]:
        """A function that waits for the device. It does not keep the machine alive."""
        return functools.partial(library.function("runtime.Device_StreamSync"), self.device, 0)

    def time(
        self, tensors: Sequence[Any], threads: int, number: int, repeat: int, *pacing: int
    ) -> Any:
        """TVM's `BenchmarkResult`, from the device's own clock. It needs `tvm` to be imported.

        `pacing` is the rest of the arguments of `time_evaluator`, from `min_repeat_ms` on.
        """
        self.module["set_input"](MAIN, *tensors)
        timer = self.module.time_evaluator("invoke_stateful", self.device, number, repeat, *pacing)
        if self._shares_memory:
            return pool.with_threads(threads, lambda: timer(MAIN))
        return timer(MAIN)

    def kept_outputs(self) -> list[Any]:
        """Those of the last run that was timed or remote."""
        count, output = self.module["get_output_arity"](MAIN), self.module["get_output"]
        is_tuple = count >= 0
        return [output(MAIN, n) for n in range(count)] if is_tuple else [output(MAIN)]

    def watch(self, on_call: Callable[..., int] | None) -> None:
        """Has the machine call `on_call` before and after every function, or no longer."""
        # TVM takes a name for that of a function which makes the watcher.
        self.module["set_instrument"](on_call or "vm.builtin.null_value")
