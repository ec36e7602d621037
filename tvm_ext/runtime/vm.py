"""The driver of TVM's virtual machine, in this process or behind an RPC session.

It raises TVM's exceptions as they are. What they mean depends on the caller: see `failures`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm_ffi

from tvm_ext.runtime import arrays, library, pool

# Takes the symbolic sizes. Gives the smallest extent of any tensor, the bytes that a run needs, the
# number of the first check of sizes that fails or -1, and the elements of the largest tensor.
FOOTPRINT, FOOTPRINT_VALUES = "tvm_ext_footprint", 4

# GPU kernels index with 32 bits, and their tiles reach a little past the end.
MAX_GPU_ELEMENTS = 2**31 - 2**24

POOLED = 2  # TVM's allocator type
SESSION_STEP = 128  # TVM's RPC_SESS_MASK: each session numbers the kinds of device anew
_MAIN = "main"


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


class VirtualMachine:
    """One instance of a compiled model on one device. It must not be called from two threads."""

    def __init__(self, module: tvm_ffi.Module, kind: str, index: int = 0) -> None:
        """`module` is a machine that has been initialised, as by `start`."""
        offset = session_offset(module)
        self.module, self.is_remote = module, offset > 0
        self.device = tvm_ffi.device(offset + device_code(kind), index)
        self._shares_memory = kind == "cpu" and not self.is_remote
        self._main = None if self.is_remote else module[_MAIN]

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
            self.module["set_input"](_MAIN, *tensors)
            self.module["invoke_stateful"](_MAIN)
            return self.kept_outputs()
        main = self._main
        if self._shares_memory:
            return _listed(pool.with_threads(threads, lambda: main(*tensors)))
        results = self.launch(tensors)
        self.waiter()()
        return results

    def launch(self, tensors: Sequence[Any]) -> list[Any]:
        """The outputs, which a GPU of this process may still be writing."""
        assert self._main is not None
        return _listed(self._main(*tensors))

    def waiter(self) -> Callable[[], None]:
        """A function that waits for the device. It does not keep the machine alive."""
        return functools.partial(library.function("runtime.Device_StreamSync"), self.device, 0)

    def time(
        self, tensors: Sequence[Any], threads: int, number: int, repeat: int, *pacing: int
    ) -> Any:
        """TVM's `BenchmarkResult`, from the device's own clock. It needs `tvm` to be imported.

        `pacing` is the rest of the arguments of `time_evaluator`, from `min_repeat_ms` on.
        """
        self.module["set_input"](_MAIN, *tensors)
        timer = self.module.time_evaluator("invoke_stateful", self.device, number, repeat, *pacing)
        if self._shares_memory:
            return pool.with_threads(threads, lambda: timer(_MAIN))
        return timer(_MAIN)

    def kept_outputs(self) -> list[Any]:
        """Those of the last run that was timed or remote."""
        count, output = self.module["get_output_arity"](_MAIN), self.module["get_output"]
        is_tuple = count >= 0
        return [output(_MAIN, n) for n in range(count)] if is_tuple else [output(_MAIN)]

    def watch(self, on_call: Callable[..., int]) -> None:
        """Has the machine call `on_call` before and after every function."""
        self.module["set_instrument"](on_call)
