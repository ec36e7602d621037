"""Small questions about Relax expressions, shared by the frontend and the passes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, te, tirx

from tvm_ext.errors import Error, NeedsStaticSizes
from tvm_ext.ir import learned
from tvm_ext.problems import Shape, TensorSpec

Expr = Any  # a Relax expression
Dim = Any  # an int or a TIR expression
CORNER = "tvm_ext.corner"
OPAQUE = 8  # TVM's pattern for a function that FuseOps must leave alone


def as_expr(dim: Dim) -> Expr:
    return tirx.const(dim, "int64") if isinstance(dim, int) else dim


def has_shape(tensor: Expr) -> bool:
    return isinstance(tensor.ty, relax.TensorType) and isinstance(tensor.ty.shape, relax.ShapeExpr)


def dims_of(tensor: Expr) -> list[Dim]:
    if not has_shape(tensor):
        raise NeedsStaticSizes("the shape of an input is known only at run time")
    return [int(dim) if isinstance(dim, tirx.IntImm) else dim for dim in tensor.ty.shape.values]


def dtype_of(tensor: Expr) -> str:
    return str(tensor.ty.dtype)


def describe(dims: Sequence[Dim]) -> str:
    return f"[{', '.join(map(str, dims))}]"


def value_of(expr: Expr) -> np.ndarray | None:
    """The contents of a constant."""
    return learned.values(expr) if is_constant(expr) else None


def is_constant(expr: Expr) -> bool:
    return isinstance(expr, tvm.ir.GenericConst)


def is_static(*dims: Dim) -> bool:
    return all(isinstance(dim, int) for dim in dims)


def is_number(dim: Dim, number: int) -> bool:
    return isinstance(dim, int) and dim == number


def constant(value: Any, dtype: str | None = None) -> Expr:
    """Unlike `relax.const`, keeps 64-bit types."""
    array = np.asarray(value, dtype)
    return relax.const(array, array.dtype.name)


def reshape(tensor: Expr, dims: Sequence[Dim]) -> Expr:
    """A constant stays one."""
    same_rank = has_shape(tensor) and tensor.ty.ndim == len(dims)
    if same_rank and all(map(same_dim, dims_of(tensor), dims)):
        return tensor
    if is_constant(tensor) and is_static(*dims):
        if learned.number_of(tensor) is None:
            return constant(learned.values(tensor).reshape(dims))
        return tvm.ir.GenericConst(tensor.value, relax.TensorType(dims, dtype_of(tensor)))
    if any(isinstance(dim, int | tirx.IntImm) and int(dim) == 0 for dim in dims):
        # To TVM's reshape, a size of 0 means that of the input.
        return relax.op.zeros(list(dims), dtype_of(tensor))
    return relax.op.reshape(tensor, list(dims))


def along(vector: Expr, axis: int, rank: int) -> Expr:
    """`vector` shaped to broadcast along one axis of a tensor of `rank` axes."""
    return reshape(vector, [*dims_of(vector), *[1] * (rank - axis % rank - 1)])


def for_formulas(builder: relax.BlockBuilder, tensor: Expr) -> Expr:
    """TVM's formulas look inside a constant, so a hidden weight reaches them as a variable."""
    is_hidden = is_constant(tensor) and learned.number_of(tensor) is not None
    return builder.emit(tensor) if is_hidden else tensor


def corner(builder: relax.BlockBuilder, tensor: Expr, dims: Sequence[Dim]) -> Expr:
    """The first `dims` elements along each axis, in a kernel that passes know by its attribute."""
    return builder.emit_te(
        lambda x, shape: te.compute(shape, lambda *index: x[index]),
        for_formulas(builder, tensor),
        relax.ShapeExpr([as_expr(dim) for dim in dims]),
        primfunc_name_hint="slice",
        primfunc_attrs={CORNER: True},
    )


def variable(builder: relax.BlockBuilder, name: str, ty: tvm.ir.Type) -> Expr:
    return (relax.DataflowVar if builder.current_block_is_dataflow() else relax.Var)(name, ty)


def emit_named(builder: relax.BlockBuilder, value: Expr, name: str) -> Expr:
    """Unlike the builder's own `emit`, keeps a name that is already in use."""
    value = builder.normalize(value)
    var = variable(builder, name, value.ty)
    builder.emit_normalized(relax.VarBinding(var, value))
    return var


def same_dim(a: Dim, b: Dim) -> bool:
    if isinstance(a, int) and isinstance(b, int):
        return a == b
    if tvm_ffi.structural_equal(as_expr(a), as_expr(b)):
        return True
    if all(isinstance(x, int | tirx.IntImm | tirx.Var) for x in (a, b)):
        return False
    return bool(tvm.sym.Analyzer().can_prove_equal(as_expr(a), as_expr(b)))


def require_equal(
    builder: relax.BlockBuilder, a: Sequence[Dim], b: Sequence[Dim], node: str
) -> None:
    """Checks at run time that the sizes are equal, where that cannot be proved.

    A cast from one shape to the other would do, but TVM's CanonicalizeBindings reads it as a
    definition: it drops the check, or recurses for ever on `n = n // 2 * 2`.
    """
    pairs = [[as_expr(x), as_expr(y)] for x, y in zip(a, b) if not same_dim(x, y)]
    if pairs:
        _require_zeros(builder, [tirx.max(x, y) - tirx.min(x, y) for x, y in pairs], f"{node}\n")


def require(builder: relax.BlockBuilder, excess: Dim, node: str, cause: str) -> None:
    """Refuses a run in which the size `excess` is not zero.

    The error names `node` and gives `cause`, then the excess if that ends in a dash or a space.
    """
    if not isinstance(excess, int):
        _require_zeros(builder, [excess], f"{node}\n{cause}")
    elif excess:
        raise Error(f"{cause}{excess}" if shows_excess(cause) else cause)


def shows_excess(cause: str) -> bool:
    return cause.endswith(("-", " "))


def _require_zeros(builder: relax.BlockBuilder, gaps: Sequence[Expr], label: str) -> None:
    # TVM would read a cast to a bare symbol as its definition, and put zero in its place.
    gaps = [tirx.Max(x, as_expr(0)) if isinstance(x, tirx.Var) else x for x in gaps]
    ty, zeros = relax.ShapeType(list(gaps)), relax.ShapeExpr([0] * len(gaps))
    builder.emit_normalized(relax.MatchCast(variable(builder, label, ty), zeros, ty))


class Requirement(NamedTuple):
    """Sizes that must be zero. `cause` is empty if they are differences of sizes taken as equal."""

    node: str
    cause: str
    gaps: list[Expr]


def requirement(binding: relax.Binding) -> Requirement | None:
    """What `require` or `require_equal` asked for, if one of them emitted `binding`."""
    if not isinstance(binding, relax.MatchCast) or not isinstance(binding.value, relax.ShapeExpr):
        return None
    node, separator, cause = str(binding.var.name).rpartition("\n")
    return Requirement(node, cause, list(binding.ty.values)) if separator else None


def conformed(builder: relax.BlockBuilder, tensor: Expr, dims: Sequence[Dim], node: str) -> Expr:
    """`tensor` with the shape `dims`, which it must turn out to have."""
    require_equal(builder, dims_of(tensor), dims, node)
    viewed = reshape(tensor, dims)
    return viewed if viewed is tensor else builder.emit(viewed)


def same_size(a: Expr, b: Expr) -> bool:
    """Whether two tensors are known to have equally many elements."""
    return same_dim(*(math.prod(dims_of(tensor)) for tensor in (a, b)))


def op_name(expr: Expr) -> str:
    """ "nn.conv2d" for a call to relax.nn.conv2d; empty for anything but a call to an operator."""
    if isinstance(expr, tvm.ir.Call) and isinstance(expr.op, tvm.ir.Op):
        return str(expr.op.name).removeprefix("relax.")
    return ""


class SizeNames:
    """Names symbolic sizes in order of appearance, so that like layers give equal problems."""

    def __init__(self) -> None:
        self._seen: list[Dim] = []

    def shape(self, dims: Sequence[Dim]) -> Shape:
        return tuple(dim if isinstance(dim, int) else self._name(dim) for dim in dims)

    def spec(self, tensor: Expr) -> TensorSpec:
        return TensorSpec(self.shape(dims_of(tensor)), dtype_of(tensor))

    def dims(self, shape: Shape) -> list[Dim]:
        return [size if isinstance(size, int) else self._seen[int(size[1:])] for size in shape]

    def items(self) -> list[tuple[str, Dim]]:
        return [(f"n{number}", dim) for number, dim in enumerate(self._seen)]

    def _name(self, dim: Dim) -> str:
        number = next((n for n, seen in enumerate(self._seen) if same_dim(seen, dim)), None)
        if number is None:
            number = len(self._seen)
            self._seen.append(dim)
        return f"n{number}"
