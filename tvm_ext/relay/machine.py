"""One instance of a model on one device, here or over RPC. Both executors are views of it."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import tvm
import tvm_ffi
from tvm.rpc.base import RPC_SESS_MASK
from tvm.runtime.module import BenchmarkResult

from tvm_ext.errors import Error, cause, choices
from tvm_ext.hardware import host
from tvm_ext.ir.signature import dtype_called
from tvm_ext.relay import nd
from tvm_ext.relay.manifest import Manifest, digest
from tvm_ext.runtime import library
from tvm_ext.runtime.executor import InProcess, median_ms
from tvm_ext.runtime.program import FOOTPRINT, FOOTPRINT_VALUES, Program, SizeError

Result = TypeVar("Result")

_POOLED = 2  # TVM's allocator type


def program_of(about: Manifest, module: Callable[[], Any]) -> Program:
    """For its checks of sizes and its list of devices."""
    return Program(about.signature, about.platform.device, (), about.checked, module, bytes)


def _session(module: Any) -> int:
    """What a session adds to the number of each kind of device, or 0 for this process."""
    if module.kind != "rpc":
        return 0
    return int(library.function("rpc.SessTableIndex")(module) + 1) * RPC_SESS_MASK


def _device(module: Any, kind: str, index: int = 0) -> Any:
    return tvm.device(tvm_ffi.device(kind).dlpack_device_type() + _session(module), index)


class _Footprint(InProcess):
    def footprint(self, program: Program, sizes: np.ndarray) -> np.ndarray:
        module = program.module()
        cpu = _device(module, "cpu")
        result = tvm.runtime.tensor(np.zeros(FOOTPRINT_VALUES), cpu)
        module.get_function(FOOTPRINT, query_imports=True)(tvm.runtime.tensor(sizes, cpu), result)
        return result.numpy()


class Machine:
    """`module` is TVM's virtual machine, initialised."""

    def __init__(self, module: Any, about: Manifest, index: int = 0) -> None:
        if not _session(module):
            about.platform.check()
        self.module, self.about = module, about
        self.inputs: dict[str, nd.NDArray] = {}
        self._device = _device(module, about.platform.device, index)
        self._program = program_of(about, lambda: module)
        self._admitted: dict[str, tuple[int, ...]] | None = None
        self._has_run, self._threads = False, host.usable_threads(None)

    @staticmethod
    def start(about: Manifest, load: Callable[[], Any], device: Any) -> "Machine":
        """`load` gives the library. It is called once this process is known to run it."""
        if not isinstance(device, tvm.runtime.Device):
            raise Error(f"expected a device such as tvm.cpu(), not {device!r}")
        kind, session = about.platform.device, device.dlpack_device_type() // RPC_SESS_MASK
        if device.dlpack_device_type() % RPC_SESS_MASK != tvm.device(kind).dlpack_device_type():
            given = tvm.device(device.dlpack_device_type() % RPC_SESS_MASK, device.index)
            raise Error(f"the model was compiled for {kind}, and cannot run on {given}")
        if not session:
            about.platform.check()
        program = program_of(about, load)
        if _session(program.module()) != session * RPC_SESS_MASK:
            raise Error(
                "the library and the device are not in the same place: for a remote device, "
                "export the library, upload it and load it through that session"
            )
        if not device.exist:
            raise Error(f"there is no {kind} device number {device.index}")
        with _reporting():
            module = program.module()["vm_load_executable"]()
            devices = [tvm.device(x, 0 if x == "cpu" else device.index) for x in program.devices()]
            module["vm_initialization"](
                *(n for x in devices for n in (x.dlpack_device_type(), x.index, _POOLED))
            )
        return Machine(module, about, device.index)

    def __getitem__(self, name: str) -> Any:
        raise Error(f"pass this to graph_executor.GraphModule, and call {name} on that")

    @property
    def names(self) -> list[str]:
        return [port.name for port in self.about.signature.inputs]

    def name_of(self, key: int | str) -> str:
        """An input's, from its name or its position."""
        if isinstance(key, int) and 0 <= key < len(self.names):
            return self.names[key]
        if key in self.about.bound:
            raise Error(f"{key!r} was given in params, and is a constant of the library")
        if key not in self.names:
            raise Error(f"the model has no input {key!r}: {choices(str(key), self.names)}")
        return str(key)

    def set_input(self, key: int | str, value: Any) -> None:
        name, signature = self.name_of(key), self.about.signature
        values = nd.converted(
            value, signature.inputs[self.names.index(name)].dtype, f"input {name!r}"
        )
        signature.bind({name: values.shape})
        with _reporting():
            self.inputs[name] = nd.array(values, self._device)

    def set_inputs(self, values: Mapping[str, Any]) -> None:
        """Scripts pass the weights again, which is harmless if they are the same."""
        for name, value in values.items():
            built = self.about.digests.get(name)
            if name not in self.about.bound:
                self.set_input(name, value)
            elif built and built != digest(nd.converted(value, built[0], f"weight {name!r}")):
                raise Error(
                    f"{name!r} differs from the value given in params, which is a constant of the "
                    "library: build again, or leave it out of params"
                )

    def set_zeros(self, name: str) -> None:
        port = self.about.signature.inputs[self.names.index(name)]
        sizes = [size for size in port.shape or () if isinstance(size, int)]
        if len(sizes) < len(port.shape or ()):
            raise Error(f"no value was given for the input {port}")
        self.set_input(name, np.zeros(sizes, dtype_called(port.dtype)))

    def run(self) -> None:
        self._has_run = False
        self._call(lambda: self.module["invoke_stateful"]("main"))
        self._has_run = True

    def output(self, index: int) -> nd.NDArray:
        count = len(self.about.signature.outputs)
        if not isinstance(index, int) or not 0 <= index < count:
            raise Error(f"there is no output {index!r}: the model has {count}")
        if not self._has_run:
            raise Error("there is no output until the model has run")
        return nd.NDArray(self.module["get_output"]("main", *[index] * self.about.returns_tuple))

    def outputs(self) -> list[nd.NDArray]:
        return [self.output(n) for n in range(len(self.about.signature.outputs))]

    def result(self) -> Any:
        """What the function returns: a tensor, or a list of them."""
        return self.outputs() if self.about.returns_tuple else self.output(0)

    def time(self, number: int, repeat: int, end_to_end: bool, *pacing: int) -> BenchmarkResult:
        """`pacing` goes to TVM's timer. Inputs that were not set are zeros meanwhile."""
        if min(number, repeat) < 1:
            raise Error(f"number and repeat must be positive, not {number} and {repeat}")
        given, self._has_run = dict(self.inputs), False
        try:
            for name in set(self.names) - set(given):
                self.set_zeros(name)
            if end_to_end:
                return self._time_with_copies(number, repeat)
            timer = self.module.time_evaluator(
                "invoke_stateful", self._device, number, repeat, *pacing
            )
            result = self._call(lambda: timer("main"))
            self._has_run = True
            return result
        finally:
            self._has_run, self.inputs = self._has_run and len(given) == len(self.names), given

    def _time_with_copies(self, number: int, repeat: int) -> BenchmarkResult:
        arrays = {name: tensor.numpy() for name, tensor in self.inputs.items()}

        def runs() -> None:
            for _ in range(number):
                self.set_inputs(arrays)
                self.run()
                for output in self.outputs():
                    output.numpy()

        return BenchmarkResult([median_ms(runs, 0) / 1e3 / number for _ in range(repeat)])

    def _call(self, action: Callable[[], Result]) -> Result:
        signature = self.about.signature
        signature.check_names(self.inputs, complete=True)
        shapes = {name: tensor.shape for name, tensor in self.inputs.items()}
        with _reporting():
            if shapes != self._admitted:
                try:
                    self._program.admit(shapes, host.memory_limit(), _Footprint())
                except SizeError as error:
                    raise Error(
                        f"cannot run on {signature.pin(shapes).describe()}: {error}"
                    ) from None
                self._admitted = shapes
            self.module["set_input"]("main", *(self.inputs[name].tensor for name in self.names))
            return (
                action() if _session(self.module) else library.with_threads(self._threads, action)
            )


@contextlib.contextmanager
def _reporting() -> Iterator[None]:
    try:
        yield
    except (ValueError, RuntimeError, TypeError, MemoryError) as error:
        # Our kernels name their node; a server puts its traceback before that.
        kernel = re.search(r"\bnode ['\"].*", str(error))
        if "kShutdown" in str(error):
            raise Error("the RPC server closed the session") from None
        raise Error(kernel[0] if kernel else cause(error)) from None
