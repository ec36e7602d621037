"""Concatenation, which loops and several operators build on."""

from collections.abc import Sequence

from tvm import relax

from tvm_ext.errors import Error
from tvm_ext.frontend.onnx import broadcasting
from tvm_ext.frontend.onnx.node import Node, common_dtype
from tvm_ext.ir.signature import DTYPES
from tvm_ext.ir.tensors import Expr, dims_of, is_number


def joined(node: Node, parts: Sequence[Expr], axis: int) -> Expr:
    common_dtype(parts, DTYPES)
    # PyTorch lets a vector with no elements join tensors of any rank.
    rank = max(part.ty.ndim for part in parts)
    parts = [x for x in parts if rank == 1 or x.ty.ndim != 1 or not is_number(dims_of(x)[0], 0)]
    if any(part.ty.ndim != rank for part in parts):
        raise Error("its inputs must have one rank")
    (axis,) = node.axes([axis], rank)
    shared = [broadcasting.simplest(dims) for dims in zip(*map(dims_of, parts))]
    parts = [
        node.conform(x, [*shared[:axis], dims_of(x)[axis], *shared[axis + 1 :]], f"input {n}")
        for n, x in enumerate(parts)
    ]
    parts = [x for x in parts if not is_number(dims_of(x)[axis], 0)] or parts[:1]
    return node.emit(relax.op.concat(parts, axis)) if parts[1:] else parts[0]
