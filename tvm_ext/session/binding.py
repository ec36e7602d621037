"""ONNX Runtime's `IOBinding`: inputs and outputs that stay tied to a session from run to run."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tvm_ext.errors import Error, choices
from tvm_ext.ir.signature import describe
from tvm_ext.runtime.state import State, Ties
from tvm_ext.runtime_rules.states import DEFAULT_LENGTH
from tvm_ext.session import errors, values
from tvm_ext.session.values import Memory

if TYPE_CHECKING:
    from tvm_ext.session.describing import Description

Device = tuple[str, int]


class IOBinding:
    """What `InferenceSession.io_binding` gives. Bound memory is read and written in each run."""

    def __init__(
        self, described: "Description", gpu: int, new_state: Callable[[Ties | None, int], State]
    ) -> None:
        self.described, self._gpu, self._new_state = described, gpu, new_state
        self._state: State | None = None
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, Memory | Device] = {}
        self._results: dict[str, np.ndarray] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: np.ndarray) -> None:
        self._inputs[self._input(name)] = arr_on_cpu

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        device, dtype = (device_type, device_id or 0), values.dtype_of(element_type)
        self._inputs[self._input(name)] = Memory(device, dtype, shape, buffer_ptr)

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self._inputs[self._input(name)] = Memory.of(ortvalue, self._gpu)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without an address, each run gives a new tensor."""
        device = (device_type, device_id or 0)
        if buffer_ptr is None:
            self._outputs[self._output(name)] = device
        elif element_type is None or shape is None:
            raise errors.BadArgument(f"the memory for {name!r} needs an element_type and a shape")
        else:
            dtype = values.dtype_of(element_type)
            self._outputs[self._output(name)] = Memory(device, dtype, shape, buffer_ptr)

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        self._outputs[self._output(name)] = Memory.of(ortvalue, self._gpu)

    def bind_state(self, ties: Ties | None = None, *, length: int = DEFAULT_LENGTH) -> State:
        """Ties outputs to the next run's inputs, as `Model.state` does. ONNX Runtime lacks this.

        A tied input that is bound gives the next run its value, and is then unbound.
        """
        try:
            self._state = self._new_state(ties, length)
        except Error as error:
            raise errors.of_running(error) from None
        return self._state

    def synchronize_inputs(self) -> None:
        """A run waits for the device itself."""

    def synchronize_outputs(self) -> None:
        """They are complete when the run returns."""

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results.clear()

    def get_outputs(self) -> list[Any]:
        """OrtValues, in the order in which the outputs were bound."""
        return [self._value(name, place) for name, place in self._outputs.items()]

    def get_outputs_as_ortvaluevector(self) -> Any:
        from onnxruntime.capi._pybind_state import OrtValueVector

        vector = OrtValueVector()
        for value in self.get_outputs():
            vector.push_back(value._get_c_value())
        return vector

    def copy_outputs_to_cpu(self) -> list[np.ndarray]:
        return [self._array(name, place).copy() for name, place in self._outputs.items()]

    def _stepped(self, state: State, feeds: Mapping[str, Any]) -> list[Any]:
        """The bound outputs. One that is tied as well costs a copy of its state."""
        results, ties = dict(zip(state.outputs, state.run(feeds))), state.ties
        for name in ties.values():
            self._inputs.pop(name, None)
        values = state.values() if ties.keys() & self._outputs.keys() else {}
        return [values[ties[name]] if name in ties else results[name] for name in self._outputs]

    def _run(self, run: Callable[..., list[Any]], watched: Callable[..., list[Any]]) -> None:
        """`run` is the session's, and `watched` runs another function under the same options."""
        if not self._outputs:
            raise Error("no output is bound")
        feeds = {name: x.read() if isinstance(x, Memory) else x for name, x in self._inputs.items()}
        if self._state:
            outputs = watched(functools.partial(self._stepped, self._state), feeds)
        else:
            outputs = run([*self._outputs], feeds)
        results = dict(zip(self._outputs, outputs))
        placed = {name: x for name, x in self._outputs.items() if isinstance(x, Memory)}
        for name, memory in placed.items():
            array = results[name]
            if (array.dtype, array.shape) != (memory.dtype, memory.shape):
                made, bound = (f"{x.dtype}{describe(x.shape)}" for x in (array, memory))
                raise Error(f"output {name!r} is {made}, but its memory was bound as {bound}")
        for name, memory in placed.items():
            memory.write(results.pop(name))
        self._results = results

    def _array(self, name: str, place: Memory | Device) -> np.ndarray:
        if isinstance(place, Memory):
            return place.read()
        if name not in self._results:
            raise errors.of_running(Error(f"output {name!r} has no value before the first run"))
        return self._results[name]

    def _value(self, name: str, place: Memory | Device) -> Any:
        if isinstance(place, Memory) and place.owner is not None:
            return place.owner
        device = place.device if isinstance(place, Memory) else place
        return values.ort_value(self._array(name, place), device)

    def _input(self, name: str) -> str:
        return _known(name, "input", [*self.described.inputs, *self.described.overridable])

    def _output(self, name: str) -> str:
        return _known(name, "output", self.described.outputs)


def _known(name: str, role: str, ports: Sequence[Any]) -> str:
    if not any(port.name == name for port in ports):
        known = choices(str(name), [port.name for port in ports])
        raise errors.of_running(Error(f"the model has no {role} called {name!r}: {known}"))
    return name
