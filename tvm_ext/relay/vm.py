"""`relay.vm` and `tvm.runtime.vm`."""

from collections.abc import Mapping
from typing import Any

from tvm.runtime.module import BenchmarkResult

from tvm_ext.errors import Error
from tvm_ext.relay import missing
from tvm_ext.relay.library import Built, Library
from tvm_ext.relay.nd import NDArray

__all__ = ["VirtualMachine", "compile"]
__getattr__ = missing.refusing("relay.vm", __all__)


def compile(
    mod: Any, target: Any = None, target_host: Any = None, params: Mapping[str, Any] | None = None
) -> Built:
    return Built(mod, target, target_host, params, "default")


class VirtualMachine:
    """`exe` is what `compile` gave, or its exported library, loaded. Memory is always pooled."""

    def __init__(self, exe: Any, device: Any, memory_cfg: Any = None) -> None:
        first = device[0] if isinstance(device, list | tuple) and device else device
        self._machine = Library.of(exe).start(first)

    def set_input(self, func_name: str, *args: Any, **kwargs: Any) -> None:
        """`args` fill, in order, the inputs that `kwargs` does not name."""
        _require_main(func_name)
        names = [name for name in self._machine.names if name not in kwargs]
        if len(args) != len(names):
            listed = ", ".join(map(repr, names)) or "nothing more"
            raise Error(f"{len(args)} values were given in order, and the model takes {listed}")
        self._machine.set_inputs(dict(zip(names, args)) | kwargs)

    def set_one_input(self, func_name: str, *args: Any, **kwargs: Any) -> None:
        """Takes a name or a position and the value, or one keyword."""
        _require_main(func_name)
        if (len(args), len(kwargs)) not in ((2, 0), (0, 1)):
            raise Error("set_one_input takes a name and a value, or one keyword")
        self._machine.set_input(*(args or kwargs.popitem()))

    def invoke_stateful(self, func_name: str, *args: Any, **kwargs: Any) -> None:
        _require_main(func_name)
        if args or kwargs:
            self.set_input(func_name, *args, **kwargs)
        self._machine.run()

    def invoke(self, func_name: str, *args: Any, **kwargs: Any) -> Any:
        self.invoke_stateful(func_name, *args, **kwargs)
        return self._machine.result()

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return self.invoke("main", *args, **kwargs)

    def get_outputs(self) -> list[NDArray]:
        return self._machine.outputs()

    def benchmark(
        self,
        device: Any,
        *args: Any,
        func_name: str = "main",
        repeat: int = 5,
        number: int = 5,
        min_repeat_ms: int | None = None,
        limit_zero_time_iterations: int = 100,
        end_to_end: bool = False,
        cooldown_interval_ms: int = 0,
        repeats_to_cooldown: int = 1,
        **kwargs: Any,
    ) -> BenchmarkResult:
        """The seconds of a run. `args` and `kwargs` are inputs."""
        _require_main(func_name)
        if args or kwargs:
            self.set_input(func_name, *args, **kwargs)
        pacing = min_repeat_ms or 0, limit_zero_time_iterations, cooldown_interval_ms
        return self._machine.time(number, repeat, end_to_end, *pacing, repeats_to_cooldown)


def _require_main(name: str) -> None:
    if name != "main":
        raise Error(f"only the function 'main' is built, not {name!r}")
