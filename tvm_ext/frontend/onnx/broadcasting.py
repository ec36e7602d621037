"""Broadcasting between sizes that may be symbolic."""

from collections.abc import Sequence

import tvm_ffi
from tvm import relax, tirx

from tvm_ext.errors import Error
from tvm_ext.frontend.onnx.node import Node
from tvm_ext.ir import computed
from tvm_ext.ir.compute import compute
from tvm_ext.ir.ordering import viewed
from tvm_ext.ir.tensors import Dim, Expr, as_expr, describe, dims_of, is_number, is_static, same_dim


def simplest(dims: Sequence[Dim]) -> Dim:
    """Of sizes that are taken to be equal, the one to go on with."""
    return min(dims, key=lambda dim: 0 if isinstance(dim, int) else len(str(dim)))


def operands(node: Node) -> list[Expr]:
    """Before operator set 7, `axis` said where in the first the second one's axes begin."""
    tensors = node.tensors()
    if "axis" not in node.attributes or len(tensors) != 2:
        return tensors
    (first, second), axis = tensors, node.axis(0, tensors[0].ty.ndim)
    if (spare := first.ty.ndim - axis - second.ty.ndim) < 0:
        raise Error(f"its second input has too many axes to begin at axis {axis}")
    return [first, viewed(node.builder, second, [*dims_of(second), *[1] * spare])]


def aligned(node: Node, tensors: Sequence[Expr]) -> list[Expr]:
    """The tensors, with equal sizes wherever they are not 1.

    Symbolic sizes are taken to be equal, which is checked, since that lets their kernels fuse. Only
    a size that the data decides, or one that meets it, may turn out as 1 and broadcast.
    """
    shapes = [dims_of(tensor) for tensor in tensors]
    shared: dict[int, Dim] = {}
    undecided = set()
    for axis in range(-max(map(len, shapes)), 0):
        sizes = [x[axis] for x in shapes if len(x) >= -axis and not is_number(x[axis], 1)] or [1]
        if len(set(filter(is_static, sizes))) > 1:
            raise Error(f"the shapes {' and '.join(map(describe, shapes))} do not broadcast")
        shared[axis] = simplest(sizes)
        # Nothing can be compiled again for an input's size of 1 that meets a computed size.
        origins = {computed.is_from_data(size) for size in sizes if not is_static(size)}
        may_be_one = len(origins) > 1 or any(map(is_count, sizes))
        if may_be_one and not all(same_dim(n, sizes[0]) for n in sizes):
            undecided.add(axis)
            for size in sizes:
                shared[axis] = joint_size(node, shared[axis], size)

    def align(tensor: Expr) -> Expr:
        own = dict(enumerate(dims_of(tensor), -tensor.ty.ndim))
        dims = [1 if is_number(size, 1) else shared[axis] for axis, size in own.items()]
        assumed = [own[axis] if axis in undecided else size for axis, size in zip(own, dims)]
        return expanded(node, node.conform(tensor, assumed, "input"), dims)

    return [align(tensor) for tensor in tensors]


def is_count(dim: Dim) -> bool:
    """Whether the data decides a size, and may make it 1.

    A signal that is stretched from a count and padded, as a voice's is, would be that short only
    for a count of 0. Allowing for that would keep its layers from fusing.
    """
    if not computed.is_from_data(dim):
        return False
    products: list[Expr] = []
    tvm_ffi.structural_walk(dim, [(tirx.Mul, products.append)])
    if products:
        dim = tvm_ffi.structural_map(dim, (tirx.Var, lambda count: count + 1))
    return not is_number(computed.choose(tirx.EQ(dim, as_expr(1)), 1, 0), 0)


def joint_size(node: Node, a: Dim, b: Dim) -> Dim:
    """The size to which `a` and `b` broadcast, either of which may turn out to be 1."""
    if same_dim(a, b) or is_number(b, 1):
        return a
    if is_number(a, 1):
        return b
    if is_static(a, b):
        raise Error(f"the sizes {a} and {b} do not broadcast")
    a, b = as_expr(a), as_expr(b)
    clash = tirx.all(tirx.NE(a, b), tirx.NE(a, as_expr(1)), tirx.NE(b, as_expr(1)))
    node.require(computed.choose(clash, 1, 0), "it is given sizes that do not broadcast")
    for size in (a, b):
        if isinstance(size, tirx.IntImm):
            return int(size)
    return computed.named(node.builder, computed.choose(tirx.EQ(a, as_expr(1)), b, a))


def expanded(node: Node, tensor: Expr, dims: Sequence[Dim]) -> Expr:
    """`tensor` with the shape `dims`. Each of its sizes must turn out to be that one, or 1."""
    own = dims_of(tensor)
    pairs = list(zip(own, dims[len(dims) - len(own) :]))
    if len(own) == len(dims) and all(same_dim(*pair) for pair in pairs):
        return tensor
    if all(is_number(old, 1) or same_dim(old, new) for old, new in pairs):
        return node.emit(relax.op.broadcast_to(tensor, list(dims)))

    def element(index: Sequence[Expr], x: Expr) -> Expr:
        place = index[len(index) - x.ndim :]
        return x[tuple(tirx.min(at, size - 1) for at, size in zip(place, x.shape))]

    return compute(node.builder, "expand", dims, element, tensor)


def to_shape(node: Node, tensor: Expr, dims: Sequence[Dim], role: str) -> Expr:
    """`tensor`, checked to broadcast one way to `dims`. Its sizes of 1 stay."""
    own = dims_of(tensor)
    if len(own) > len(dims):
        raise Error(f"the {role} of shape {describe(own)} does not broadcast to {describe(dims)}")
    pairs = list(zip(own, dims[len(dims) - len(own) :]))
    wanted = [1 if is_number(a, 1) else b for a, b in pairs]
    # A size that turns out to be 1 is spread, and any other must be the one that is wanted.
    spread = [
        node.as_size(computed.choose(tirx.EQ(a, as_expr(1)), b, a))
        if is_count(a) and not same_dim(a, b)
        else a
        for a, b in pairs
    ]
    return node.conform(expanded(node, tensor, spread), wanted, role)
