"""One instance of a model on one device, here or over RPC. Both executors are views of it."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tvm
from tvm.runtime.module import BenchmarkResult

from tvm_ext.errors import Error, SizeError, choices
from tvm_ext.hardware import host
from tvm_ext.ir.signature import dtype_called
from tvm_ext.relay import nd
from tvm_ext.relay.manifest import Manifest, has_digest
from tvm_ext.runtime import failures, vm
from tvm_ext.runtime.program import Program
from tvm_ext.runtime.timing import median_ms


class Machine:
    """Keeps the inputs and outputs between calls, as Relay's executors did."""

    def __init__(self, module: Any, about: Manifest, index: int = 0) -> None:
        """`module` is TVM's virtual machine, initialised."""
        kind = about.platform.device
        self._vm = vm.VirtualMachine(module, kind, index)
        if not self._vm.is_remote:
            about.platform.check()
        self.about = about
        self.inputs: dict[str, nd.NDArray] = {}
        # Only for its checks of sizes: the weights and the code are in the library.
        self._program = Program(about.signature, kind, (), about.checked, lambda: module, bytes)
        self._admitted: dict[str, tuple[int, ...]] | None = None
        self._outputs: list[Any] | None = None
        self._threads = host.usable_threads(None)

    @staticmethod
    def start(about: Manifest, load: Callable[[], Any], device: Any) -> "Machine":
        """`load` gives the library. It is called once this process is known to run it."""
        if not isinstance(device, tvm.runtime.Device):
            raise Error(f"expected a device such as tvm.cpu(), not {device!r}")
        kind = about.platform.device
        session, code = divmod(device.dlpack_device_type(), vm.SESSION_STEP)
        if code != vm.device_code(kind):
            given = tvm.device(code, device.index)
            raise Error(f"the model was compiled for {kind}, and cannot run on {given}")
        if not session:
            about.platform.check()
        library = load()
        if vm.session_offset(library) != session * vm.SESSION_STEP:
            raise Error(
                "the library and the device are not in the same place: for a remote device, "
                "export the library, upload it and load it through that session"
            )
        if not device.exist:
            raise Error(f"there is no {kind} device number {device.index}")
        with _reporting(session > 0):
            started = vm.VirtualMachine.start(library, kind, device.index)
        return Machine(started.module, about, device.index)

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
        with _reporting(self._vm.is_remote):
            self.inputs[name] = nd.array(values, self._vm.device)

    def set_inputs(self, values: Mapping[str, Any]) -> None:
        """Scripts pass the weights again, which is harmless if they are the same."""
        for name, value in values.items():
            built = self.about.digests.get(name)
            if name not in self.about.bound:
                self.set_input(name, value)
            elif built and not has_digest(
                nd.converted(value, built[0], f"weight {name!r}"), built[1]
            ):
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
        self._outputs = None
        with _reporting(self._vm.is_remote):
            self._outputs = self._vm.run(self._arguments(), self._threads)

    def output(self, index: int) -> nd.NDArray:
        count = len(self.about.signature.outputs)
        if not isinstance(index, int) or not 0 <= index < count:
            raise Error(f"there is no output {index!r}: the model has {count}")
        if self._outputs is None:
            raise Error("there is no output until the model has run")
        return nd.NDArray(self._outputs[index])

    def outputs(self) -> list[nd.NDArray]:
        return [self.output(n) for n in range(len(self.about.signature.outputs))]

    def result(self) -> Any:
        """What the function returns: a tensor, or a list of them."""
        return self.outputs() if self.about.returns_tuple else self.output(0)

    def time(self, number: int, repeat: int, end_to_end: bool, *pacing: int) -> BenchmarkResult:
        """`pacing` goes to TVM's timer. Inputs that were not set are zeros meanwhile."""
        if min(number, repeat) < 1:
            raise Error(f"number and repeat must be positive, not {number} and {repeat}")
        given, self._outputs = dict(self.inputs), None
        try:
            for name in set(self.names) - set(given):
                self.set_zeros(name)
            if end_to_end:
                return self._time_with_copies(number, repeat)
            with _reporting(self._vm.is_remote):
                result = self._vm.time(self._arguments(), self._threads, number, repeat, *pacing)
                self._outputs = self._vm.kept_outputs()
            return result
        finally:
            self.inputs = given
            if len(given) < len(self.names):
                self._outputs = None

    def _time_with_copies(self, number: int, repeat: int) -> BenchmarkResult:
        arrays = {name: tensor.numpy() for name, tensor in self.inputs.items()}

        def runs() -> None:
            for _ in range(number):
                self.set_inputs(arrays)
                self.run()
                for output in self.outputs():
                    output.numpy()

        return BenchmarkResult([median_ms(runs, 0) / 1e3 / number for _ in range(repeat)])

    def _arguments(self) -> list[Any]:
        """The inputs in order, once they are known to be complete and to fit."""
        signature = self.about.signature
        signature.check_names(self.inputs, complete=True)
        shapes = {name: tensor.shape for name, tensor in self.inputs.items()}
        if shapes != self._admitted:
            try:
                self._program.admit(shapes, host.memory_limit(), self._footprint)
            except SizeError as error:
                given = signature.pin(shapes).describe()
                raise failures.InputsRefused(f"cannot run on {given}: {error}") from None
            self._admitted = shapes
        return [self.inputs[name].tensor for name in self.names]

    def _footprint(self, program: Program, sizes: np.ndarray) -> np.ndarray:
        return vm.footprint(self._vm.module, sizes)


@contextlib.contextmanager
def _reporting(remote: bool) -> Iterator[None]:
    try:
        yield
    except failures.FROM_TVM as error:
        failure = failures.read(error, remote=remote)
        if failure.kind is failures.Kind.SESSION_CLOSED:
            raise Error(failures.SESSION_LOST) from None
        raise Error(failure.message) from None
