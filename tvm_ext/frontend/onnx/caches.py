"""Caches of keys and values: inputs that come out again with new positions behind them.

In a program for a `State`, such an input is a buffer with room to spare, and grows in place. Its
output is then only a *token*: a vector that has the cache's length.
"""

from collections.abc import Iterator

import onnx
from tvm import relax

from tvm_ext.frontend.onnx.concat import joined
from tvm_ext.frontend.onnx.node import Node
from tvm_ext.ir import primitives
from tvm_ext.ir.signature import Kept
from tvm_ext.ir.tensors import Dim, Expr, dims_of, dtype_of

# The position of the past keys among the inputs. The values follow, and both are outputs 1 and 2.
_PAST = {("", "Attention"): 4, ("com.microsoft", "MultiHeadAttention"): 6}
_PAST |= {("com.microsoft", "GroupQueryAttention"): 3}
_AXIS = 2


def growing(graph: onnx.GraphProto) -> Iterator[Kept]:
    """Those that could grow in place, if their tensors are the model's inputs and outputs."""
    for node in graph.node:
        axes = [x.i for x in node.attribute if x.name == "axis"]
        if node.op_type == "Concat" and len(node.input) == 2 and axes:
            yield Kept(node.output[0], node.input[0], axes[0])
        elif first := _PAST.get((node.domain, node.op_type)):
            pairs = zip(node.output[1:3], node.input[first:])
            yield from (Kept(output, past, _AXIS) for output, past in pairs)


def held(builder: relax.BlockBuilder, buffer: Expr, token: Expr, axis: int) -> Expr:
    """A copy of what a buffer holds. An attention reads the buffer instead."""
    dims = [*dims_of(buffer)[:axis], *dims_of(token), *dims_of(buffer)[axis + 1 :]]
    return primitives.call(builder, "held", [buffer, token], dims, dtype_of(buffer), axis=axis)


def stored(node: Node, output: int, new: Expr, length: Dim, *starts: Expr) -> Expr | None:
    """The cache of that output, if it grows in place, with `new` at its end or from `starts` on."""
    names = node.proto.output[output:][:1]
    found = node.graph.buffer(names[0]) if names and node.graph else None
    if found is None:
        return None
    (buffer, axis), dims = found, dims_of(new)
    fitting = [*dims_of(buffer)[:axis], *dims[axis:][:1], *dims_of(buffer)[axis + 1 :]]
    tensors = [buffer, node.cast(node.conform(new, fitting, "new positions"), dtype_of(buffer))]
    token = primitives.call(
        node.builder, "store", [*tensors, *starts], [length], "uint8", axis=axis
    )
    node.around.shared[names[0], "token"] = token
    return node.cast(held(node.builder, buffer, token, axis), dtype_of(new))


def extended(node: Node, output: int, past: Expr, new: Expr, axis: int = _AXIS) -> Expr:
    """`past` and then `new`, which is the node's output of that number."""
    if past.ty.ndim == new.ty.ndim and dtype_of(past) == dtype_of(new):
        (axis,) = node.axes([axis], new.ty.ndim)
        length = dims_of(past)[axis] + dims_of(new)[axis]
        if (result := stored(node, output, new, length)) is not None:
            return result
    return joined(node, [past, new], axis)
