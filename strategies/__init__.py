"""For each operator, the table of implementations from which a kernel is chosen."""

from tvm_ext.strategies import (
    chain,
    channels_last,
    convolution,
    einsum,
    fused,
    gpu,
    loss,
    portable,
    primitives,
    signals,
    softmax,
    table,
)
from tvm_ext.strategies.table import Implementation, register

__all__ = ["Implementation", "register"]

_MODULES = (channels_last, convolution, einsum, fused, gpu, loss, portable, primitives, signals)
_BUILT_IN = [x for module in (*_MODULES, softmax, chain) for x in module.IMPLEMENTATIONS]
for _implementation in _BUILT_IN:
    table.declare(_implementation.operator)
    register(_implementation)


def are_built_in() -> bool:
    """False once a user has registered an implementation."""
    return all(entry in _BUILT_IN for entry in table.everything())
