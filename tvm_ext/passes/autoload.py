"""Gives TVM our rules for gradients when it is imported, at the cost of importing nothing more."""

import functools
from typing import Any

import tvm

_OPERATORS = ["einsum", "nn.nll_loss"]
_OPERATORS += [f"nn.conv{n}d{suffix}" for n in (1, 2, 3) for suffix in ("", "_transpose")]
_OPERATORS.remove("nn.conv2d")  # with TVM's own rule, a module needs nothing of ours
_OVER_TVMS = 11  # a level of registration


def _follow(name: str, *arguments: Any) -> Any:
    from tvm_ext.passes.gradients import RULES

    return RULES[name](*arguments)


@functools.cache
def register_gradients() -> None:
    if not tvm.get_global_func("ir.RegisterOpAttr", allow_missing=True):
        return  # only TVM's runtime is loaded, as in a server
    for name in _OPERATORS:
        rule = functools.partial(_follow, name)
        tvm.ir.register_op_attr(f"relax.{name}", "FPrimalGradient", rule, _OVER_TVMS)
