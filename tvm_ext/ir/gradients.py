"""What the gradients of a convolution and of an einsum are, for every frontend."""

from collections.abc import Sequence
from typing import NamedTuple

from tvm import relax

from tvm_ext.ir import primitives
from tvm_ext.ir.tensors import Expr, dtype_of
from tvm_ext.problems import accumulator_dtype


class Geometry(NamedTuple):
    """As in `problems.Convolution`: `pads` are the leading ones."""

    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    pads: Sequence[int]
    groups: int


def of_filters(bb: relax.BlockBuilder, small: Expr, large: Expr, geometry: Geometry) -> Expr:
    """The weights' gradient, from the data and the result's gradient.

    A convolution's data is the `large` side, and a transposed one's the `small`.
    """
    dtype, (kernel, *steps, groups) = dtype_of(small), geometry
    wide = accumulator_dtype(dtype)
    sides = [x if wide == dtype else bb.emit(relax.op.astype(x, wide)) for x in (small, large)]
    dims = [small.ty.shape[1], large.ty.shape[1] // groups, *kernel]
    given = {name: [*map(int, x)] for name, x in zip(Geometry._fields[1:], steps)}
    result = primitives.call(bb, "filter_gradient", sides, dims, wide, groups=int(groups), **given)
    return result if wide == dtype else relax.op.astype(result, dtype)


def of_operand(terms: Sequence[str], result: str, number: int) -> tuple[str, str]:
    """The einsum of the result's gradient and the other operands, and the labels that it gives.

    The operand's gradient is the same along its other labels, and zero off a diagonal.
    """
    others = [result, *terms[:number], *terms[number + 1 :]]
    labels = "".join(x for x in dict.fromkeys(terms[number]) if x in "".join(others))
    return f"{','.join(others)}->{labels}", labels
