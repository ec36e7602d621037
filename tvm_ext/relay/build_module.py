"""`relay.build` and `relay.create_executor`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import tvm

from tvm_ext.errors import Error, choices
from tvm_ext.options.records import Sources
from tvm_ext.relay import missing, vm
from tvm_ext.relay.expr import Expr, Var
from tvm_ext.relay.function import main_of
from tvm_ext.relay.library import Built
from tvm_ext.relay.target import resolve
from tvm_ext.relay.transform import PassContext

__all__ = ["build", "build_config", "create_executor"]
__getattr__ = missing.refusing("relay.build_module", __all__)

_KINDS = ("debug", "graph", "vm", "aot")


def build(
    ir_mod: Any,
    target: Any = None,
    target_host: Any = None,
    executor: Any = "graph",
    runtime: Any = "cpp",
    workspace_memory_pools: Any = None,
    constant_memory_pools: Any = None,
    params: Mapping[str, Any] | None = None,
    mod_name: str = "default",
    *,
    records: Sources | None = None,
) -> Built:
    """Compiles the module's `main`, with `params` as constants and `tvm_ext.tune`'s `records`."""
    if (executor, runtime) != ("graph", "cpp") or workspace_memory_pools or constant_memory_pools:
        raise Error(
            "only the graph executor and the C++ runtime are offered, with no memory pools: "
            "leave those arguments out, and pass the weights as params=..."
        )
    return Built(ir_mod, target, target_host, params, mod_name, records)


def build_config(
    opt_level: int = 2, required_pass: Any = None, disabled_pass: Any = None, trace: Any = None
) -> tvm.transform.PassContext:
    return PassContext(opt_level, required_pass, disabled_pass)


@dataclass(frozen=True)
class _Executor:
    mod: Any
    device: Any
    target: tvm.target.Target
    params: Mapping[str, Any] | None

    def evaluate(self, expr: Any = None, binds: Mapping[Var, Any] | None = None) -> Any:
        """A callable for a function or the module's `main`; the value of any other expression."""
        if expr is None and self.mod is None:
            raise Error(
                "there is nothing to evaluate: give the executor a module, or an expression"
            )
        function = main_of(self.mod if expr is None else expr)
        bound = {
            var.name_hint: getattr(x, "data", x) if isinstance(x, Expr) else x
            for var, x in (binds or {}).items()
        }
        built = vm.compile(function, self.target, params={**(self.params or {}), **bound})
        run = vm.VirtualMachine(built, self.device).run
        return run() if isinstance(expr, Expr) else run


def create_executor(
    kind: str = "debug",
    mod: Any = None,
    device: Any = None,
    target: Any = "llvm",
    params: Mapping[str, Any] | None = None,
) -> _Executor:
    """Every kind runs the same compiled code."""
    if kind not in _KINDS:
        raise Error(f"no executor is called {kind!r}: {choices(str(kind), _KINDS)}")
    resolved = resolve(target)
    return _Executor(
        mod, tvm.device_from_target(resolved, 0) if device is None else device, resolved, params
    )
