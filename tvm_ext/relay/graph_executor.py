"""`tvm.contrib.graph_executor`."""

from collections.abc import Callable
from typing import Any

import tvm
from tvm.runtime.module import BenchmarkResult

from tvm_ext.errors import Error, choices
from tvm_ext.relay import missing
from tvm_ext.relay.library import Library
from tvm_ext.relay.machine import Machine
from tvm_ext.relay.manifest import Manifest
from tvm_ext.relay.nd import NDArray

__all__ = ["GraphModule", "create"]
__getattr__ = missing.refusing("graph_executor", __all__)


class GraphModule:
    """Takes `library["default"](device)`."""

    def __init__(self, module: Any) -> None:
        if isinstance(module, tvm.runtime.Module):
            module = Machine(module, Manifest.of(module))
        if not isinstance(module, Machine):
            raise Error(f"GraphModule takes lib['default'](device), not {type(module).__name__}")
        self._machine = module

    def __getattr__(self, name: str) -> Any:
        return missing.refusing("GraphModule", ())(name)

    @property
    def module(self) -> "GraphModule":
        """Scripts call `module.time_evaluator`."""
        return self

    def set_input(self, key: int | str | None = None, value: Any = None, **params: Any) -> None:
        if key is not None:
            self._machine.set_input(key, value)
        self._machine.set_inputs(params)

    def run(self, **input_dict: Any) -> None:
        self._machine.set_inputs(input_dict)
        self._machine.run()

    def get_num_inputs(self) -> int:
        return len(self._machine.names)

    def get_num_outputs(self) -> int:
        return len(self._machine.about.signature.outputs)

    def get_input_index(self, name: str) -> int:
        names = self._machine.names
        return names.index(name) if name in names else -1

    def get_input_info(self) -> tuple[dict[str, Any], dict[str, str]]:
        """The shapes and the types, by name."""
        ports = self._machine.about.signature.inputs
        return {x.name: x.shape for x in ports}, {x.name: x.dtype for x in ports}

    def get_input(self, index: int | str, out: NDArray | None = None) -> NDArray:
        """The tensor that a run reads, which can be written in place."""
        name = self._machine.name_of(index)
        if name not in self._machine.inputs:
            self._machine.set_zeros(name)
        tensor = self._machine.inputs[name]
        return tensor if out is None else tensor.copyto(out)

    def get_output(self, index: int, out: NDArray | None = None) -> NDArray:
        tensor = self._machine.output(index)
        return tensor if out is None else tensor.copyto(out)

    def benchmark(
        self,
        device: Any,
        func_name: str = "run",
        repeat: int = 5,
        number: int = 5,
        min_repeat_ms: int | None = None,
        limit_zero_time_iterations: int = 100,
        end_to_end: bool = False,
        cooldown_interval_ms: int = 0,
        repeats_to_cooldown: int = 1,
        **kwargs: Any,
    ) -> BenchmarkResult:
        """The seconds of a run. `kwargs` are inputs."""
        if func_name != "run":
            raise Error(f"{func_name!r} cannot be timed: {choices(func_name, ['run'])}")
        self._machine.set_inputs(kwargs)
        limits = min_repeat_ms or 0, limit_zero_time_iterations
        return self._machine.time(
            number, repeat, end_to_end, *limits, cooldown_interval_ms, repeats_to_cooldown
        )

    def time_evaluator(
        self, func_name: str, dev: Any, number: int = 10, repeat: int = 1, min_repeat_ms: int = 0
    ) -> Callable[[], BenchmarkResult]:
        return lambda: self.benchmark(dev, func_name, repeat, number, min_repeat_ms)


def create(graph_json_str: str, libmod: Any, device: Any) -> GraphModule:
    library = Library.of(libmod)
    if graph_json_str != library.get_graph_json():
        raise Error("the graph is not the one that the library was built with")
    return GraphModule(library.start(device))
