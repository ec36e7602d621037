"""For each operator, the table of implementations from which a kernel is chosen."""

from tvm_ext.strategies import convolution, einsum, gpu, loss, softmax
from tvm_ext.strategies.table import Implementation, register

__all__ = ["Implementation", "register"]

for _module in (convolution, einsum, gpu, loss, softmax):
    for _implementation in _module.IMPLEMENTATIONS:
        register(_implementation)
