"""Answers a Relay name that is not offered with what to use in its place."""

import difflib
import types
from collections.abc import Callable, Iterable
from typing import Any

from tvm_ext.errors import Error

EXPORT = "export the model to ONNX and use relay.frontend.from_onnx"
_UNTUNED = "kernels are chosen without tuning logs: call relay.build alone"
_INSIDE = "export_library writes one file that holds the code and the weights"
_RELAX = "write the model in Relax and use tvm_ext.compile"
# Scripts import these, and Python drops the message of an AttributeError from an import.
_MODULES = {
    **dict.fromkeys(("auto_scheduler", "autotvm", "meta_schedule"), _UNTUNED),
    **dict.fromkeys(("qnn", "quantize"), f"quantise with QuantizeLinear pairs, {EXPORT}"),
    **dict.fromkeys(("dataflow_pattern", "prelude"), _RELAX),
    **dict.fromkeys(("debug_executor", "debugger"), "use `tvm-ext explain --profile`"),
    "backend": "relay.build always makes a library for the graph executor",
    "micro": "build a shared library with relay.build",
}
_NAMES = {
    **dict.fromkeys(("batch_matmul", "dense", "matmul"), "use relay.einsum"),
    **dict.fromkeys(("Call", "GlobalVar", "If", "Let", "ScopeBuilder"), _RELAX),
    **dict.fromkeys(("ExprMutator", "ExprVisitor", "function_pass"), "write a Relax pass"),
    **dict.fromkeys(("arm_cpu", "bifrost", "create", "mali", "rasp"), "use tvm.target.Target"),
    **dict.fromkeys(("load_param_dict", "save_param_dict", "load_params", "save"), _INSIDE),
    "IncompleteType": "give the variable no shape",
    "TVMError": "catch tvm_ext.Error",
    "context": "use tvm.device",
    "size_var": "use relay.Any()",
    "ToMixedPrecision": "use relay.transform.recast, or convert the ONNX model to float16",
    "cross_entropy": "use relay.nn.log_softmax and relay.nn.nll_loss",
    "from_mxnet": "use `tvm-ext convert`, then relay.frontend.from_onnx",
    "optimize": "relay.build optimises; `tvm-ext explain` shows the kernels",
}


class NoAttribute(Error, AttributeError):
    """`hasattr` still works."""


class _NoModule(Error, ImportError):
    """An optional import still fails softly."""


def refusing(place: str, offered: Iterable[str]) -> Callable[[str], Any]:
    """A module's `__getattr__`."""

    def refuse(name: str) -> Any:
        message = f"tvm_ext.relay does not offer {place}.{name}"
        if name in _MODULES:
            raise _NoModule(f"{message}: {_MODULES[name]}")
        near = difflib.get_close_matches(name, list(offered), 1, 0.85)
        general = EXPORT if place.startswith("relay") else "TVM no longer has it"
        advice = _NAMES.get(name) or (f"did you mean {place}.{near[0]}?" if near else general)
        raise NoAttribute(f"{message}: {advice} (docs/relay.md lists what is offered)")

    return refuse


def namespace(place: str, base: types.ModuleType | None = None, **members: Any) -> Any:
    """A module that has `members`, and then whatever `base` has."""
    module, refuse = types.ModuleType(place), refusing(place, members)

    def find(name: str) -> Any:
        is_inherited = base and not name.startswith("_") and hasattr(base, name)
        return getattr(base, name) if is_inherited else refuse(name)

    vars(module).update(members, __all__=list(members), __getattr__=find)
    return module
