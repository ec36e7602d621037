"""`torch.compile(backend="tvm_ext")`, which PyTorch finds through an entry point."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd

from tvm_ext.dynamo import operators, splicing, whole
from tvm_ext.dynamo.writer import Unsupported
from tvm_ext.errors import Error, choices
from tvm_ext.support import system

_OPTIONS = ("force", "records", "winograd", "memory_limit", "cache")
_GRADIENTS = "it needs gradients: call it under torch.no_grad() or torch.inference_mode()"
_TANGENTS = "it needs derivatives in forward mode"


class Backend:
    __name__ = "tvm_ext"

    def __init__(self) -> None:
        self._reasons: set[str] = set()

    def __call__(
        self,
        module: fx.GraphModule,
        examples: Sequence[Any],
        options: Mapping[str, Any] | None = None,
        mode: str | None = None,
    ) -> Callable[..., Any]:
        """`options` are keywords of `tvm_ext.compile`. Inductor's modes make no difference."""
        system.require_linux()
        for name in (x for x in options or () if x not in _OPTIONS):
            raise Error(f"the option {name!r} is not supported: {choices(name, _OPTIONS)}")
        try:
            if _records_gradients(module):
                raise Unsupported(_GRADIENTS)
            if any(
                getattr(x.target, "__name__", "") == "_enter_dual_level" for x in module.graph.nodes
            ):
                raise Unsupported(_TANGENTS)
            lower = aot_autograd(
                fw_compiler=_refuse_training,
                inference_compiler=functools.partial(_compile, examples, options or {}),
                decompositions=operators.decompositions(),
            )
            compiled = lower(whole.protected(module), examples)
        except Unsupported as reason:
            self._warn(str(reason).partition("\n")[0])  # PyTorch may add a traceback
            return module.forward

        def run(*arguments: Any) -> Any:
            # PyTorch does not trace again for inputs with tangents, and our kernels drop those.
            if whole.has_tangents():
                self._warn(_TANGENTS)
                return module.forward(*arguments)
            return compiled(*arguments)

        return run

    def _warn(self, reason: str) -> None:
        if reason not in self._reasons:
            self._reasons.add(reason)
            warnings.warn(f"tvm-ext leaves a graph to PyTorch, since {reason}", stacklevel=1)

    def reset(self) -> None:
        """`torch.compiler.reset` calls it."""
        self._reasons.clear()


def _records_gradients(module: fx.GraphModule) -> bool:
    computed = (node for node in module.graph.nodes if node.op != "placeholder")
    values = (node.meta.get("example_value") for node in computed)
    return torch.is_grad_enabled() and any(getattr(x, "grad_fn", None) for x in values)


def _refuse_training(module: fx.GraphModule, examples: Sequence[Any]) -> None:
    raise Unsupported(_GRADIENTS)


def _compile(
    examples: Sequence[Any], options: Mapping[str, Any], module: fx.GraphModule, fakes: Any
) -> Callable[[list[Any]], Any]:
    forward = splicing.spliced(module, examples, options).forward

    def boxed(arguments: list[Any]) -> Any:
        return forward(*arguments)

    boxed._boxed_call = True  # type: ignore[attr-defined]
    return boxed


backend = Backend()
