"""Emits a kernel from a formula for one element of its result. It suits any target."""

from collections.abc import Callable, Sequence
from typing import Any

import tvm
from tvm import relax, te, tirx

from tvm_ext.ir.tensors import OPAQUE, Dim, Expr, as_expr, dims_of, dtype_of, op_name, same_dim

_MARK = "tvm_ext.mark"


class Operand:
    """A tensor within a formula. Indexing gives an expression, where TVM's own gives a stand-in."""

    def __init__(self, tensor: te.Tensor) -> None:
        self._tensor = tensor
        self.shape, self.ndim, self.dtype = list(tensor.shape), tensor.ndim, str(tensor.dtype)

    def __getitem__(self, index: Any) -> Expr:
        return self._tensor(*(index if isinstance(index, tuple | list) else [index]))


def compute(
    builder: relax.BlockBuilder,
    name: str,
    dims: Sequence[Dim],
    element: Callable[..., Expr],
    *arguments: Any,
    mark: str = "",
) -> Expr:
    """A tensor of the shape `dims`, whose element at `index` is `element(index, *arguments)`.

    An argument is a tensor or a list of sizes. In the kernel each symbolic size is a plain
    variable, however it was derived. Like layers then share a kernel, and TVM's simplifier rests.
    A pass can tell the kernel by its `mark`.
    """
    variables: list[tuple[Dim, tirx.Var]] = []

    def plain(dim: Dim) -> Expr:
        if isinstance(dim, int | tirx.IntImm):
            return as_expr(int(dim))
        for known, variable in variables:
            if same_dim(known, dim):
                return variable
        variables.append((dim, tirx.Var(f"n{len(variables)}", "int64")))
        return variables[-1][1]

    is_tensor = [not isinstance(x, list | tuple) for x in arguments]
    tensors = [builder.normalize(x) for x, kind in zip(arguments, is_tensor) if kind]
    inputs = [te.placeholder([plain(n) for n in dims_of(x)], dtype_of(x)) for x in tensors]
    shape = [plain(dim) for dim in dims]
    in_shapes = len(variables)
    remaining = map(Operand, inputs)
    given = [
        next(remaining) if kind else [plain(n) for n in x] for x, kind in zip(arguments, is_tensor)
    ]
    result = te.compute(shape, lambda *index: element(index, *given), name)

    scalars = variables[in_shapes:]
    func = te.create_prim_func([*inputs, *(variable for _, variable in scalars), result], "int64")
    func = func.without_attr("global_symbol").with_attr("op_pattern", OPAQUE)
    func = func.with_attr(_MARK, mark) if mark else func
    ty = relax.TensorType([as_expr(dim) for dim in dims], result.dtype)
    operands = [*tensors, *(dim for dim, _ in scalars)]
    return builder.emit(relax.call_tir(builder.add_func(func, name), operands, ty))


def mark_of(mod: tvm.IRModule, value: Expr) -> str:
    """The mark that `compute` gave a call's kernel, if any."""
    attrs = mod[value.args[0]].attrs if op_name(value) == "call_tir" else None
    return str(attrs[_MARK]) if attrs and _MARK in attrs else ""
