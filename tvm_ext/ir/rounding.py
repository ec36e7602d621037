"""Marks a float32 value that a runtime of the operator's makers keeps in half precision.

A GPU rounds it too, and can then multiply it on its tensor cores. A CPU keeps every digit.
"""

from tvm import relax

from tvm_ext.ir import primitives
from tvm_ext.ir.tensors import Expr, dims_of, dtype_of

_OPERATOR = "may_round"


def may_round(bb: relax.BlockBuilder, tensor: Expr, narrow: str) -> Expr:
    if dtype_of(tensor) == narrow:
        return tensor
    return primitives.call(bb, _OPERATOR, [tensor], dims_of(tensor), dtype_of(tensor), to=narrow)


def decided(bb: relax.BlockBuilder, value: Expr, rounds: bool) -> Expr | None:
    """What takes the place of `value`, if that is such a mark."""
    operator, parameters = primitives.parse(value) or ("", ())
    if operator != _OPERATOR:
        return None
    tensor = value.args[1]
    if not rounds:
        return tensor
    return relax.op.astype(
        bb.emit(relax.op.astype(tensor, dict(parameters)["to"])), dtype_of(tensor)
    )
