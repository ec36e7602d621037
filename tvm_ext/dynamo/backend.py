"""`torch.compile(backend="tvm_ext")`, which PyTorch finds through an entry point."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition

from tvm_ext.dynamo import operators, protecting, splicing
from tvm_ext.dynamo.writer import Unsupported
from tvm_ext.errors import Error, choices
from tvm_ext.support import system

_OPTIONS = ("force", "records", "winograd", "memory_limit", "cache")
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
            _refuse_as_a_whole(module, examples)
            has_out = any("out" in node.kwargs for node in module.graph.nodes)
            compiler = functools.partial(self._compile, options or {}, has_out)
            lower = aot_autograd(
                # In training the weights change at each step, so none is packed in advance.
                fw_compiler=functools.partial(compiler, ()),
                inference_compiler=functools.partial(compiler, examples),
                partition_fn=_partitioned,
                decompositions=operators.decompositions(),
            )
            compiled = lower(protecting.protected(module), examples)
        except Unsupported as reason:
            self._warn("a graph", str(reason))
            return module.forward

        def run(*arguments: Any) -> Any:
            # PyTorch does not trace again for inputs with tangents, and our kernels drop those.
            if protecting.has_tangents():
                self._warn("a graph", _TANGENTS)
                return module.forward(*arguments)
            return compiled(*arguments)

        return run

    def _compile(
        self,
        options: Mapping[str, Any],
        has_out: bool,
        examples: Sequence[Any],
        module: fx.GraphModule,
        _: Any,
    ) -> Callable[[list[Any]], Any]:
        spliced, reasons = splicing.spliced(module, examples, options)
        for reason in reasons:
            if has_out:  # tracing has dropped the checks that PyTorch's operator makes of it
                raise Unsupported(reason)
            self._warn("a node", reason)

        def boxed(arguments: list[Any]) -> Any:
            return spliced.forward(*arguments)

        boxed._boxed_call = True  # type: ignore[attr-defined]
        return boxed

    def _warn(self, what: str, text: str) -> None:
        if (reason := text.partition("\n")[0]) not in self._reasons:  # PyTorch may add a traceback
            self._reasons.add(reason)
            warnings.warn(f"tvm-ext leaves {what} to PyTorch, since {reason}", stacklevel=1)

    def reset(self) -> None:
        """`torch.compiler.reset` calls it."""
        self._reasons.clear()


def _partitioned(joint: fx.GraphModule, *arguments: Any, **named: Any) -> Any:
    """Under a checkpoint our noise is kept, since PyTorch can only draw its own again."""
    for node in joint.graph.nodes:
        is_noise = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if is_noise and node.meta.pop("recompute", None) is not None:
            for user in node.users:  # a dropout's mask is smaller than its noise
                user.meta.pop("recompute", None)
    return min_cut_rematerialization_partition(joint, *arguments, **named)


def _refuse_as_a_whole(module: fx.GraphModule, examples: Sequence[Any]) -> None:
    if any(getattr(x.target, "__name__", "") == "_enter_dual_level" for x in module.graph.nodes):
        raise Unsupported(_TANGENTS)
    for tensor in (x for x in examples if torch.is_tensor(x) and x.device.type != "cpu"):
        raise Unsupported(f"it has a tensor on {tensor.device}, and this backend is for the CPU")


backend = Backend()
