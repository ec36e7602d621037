"""The operators that `frontend.streaming` puts into a stream's step. No file holds them."""

from collections.abc import Sequence

from tvm import tirx

from tvm_ext.frontend.graphs.writing import DOMAIN
from tvm_ext.frontend.onnx.node import Node
from tvm_ext.frontend.onnx.registry import operator
from tvm_ext.ir import primitives
from tvm_ext.ir.computed import simplified
from tvm_ext.ir.tensors import Expr, as_expr, dims_of, dtype_of


@operator("Window", domain=DOMAIN, folds=False)
def window(node: Node) -> list[Expr]:
    """The state followed by the data, and the next state.

    It takes the data, the clock, the timing and, unless it only masks, the state.
    """
    data, clock, timing, *states = node.tensors()
    axis, dims, dtype = node.integer("axis", 0), dims_of(data), dtype_of(data)
    kept = dims_of(states[0])[axis] if states else 0

    def sized(length: Expr) -> list[Expr]:
        return [*dims[:axis], length, *dims[axis + 1 :]]

    tensors = [data, clock, timing, *(node.conform(x, sized(kept), "state") for x in states)]
    lengths = [dims[axis] + kept, *[kept] * len(states)]
    return [
        primitives.call(node.builder, "window", tensors, sized(length), dtype, axis=axis, last=n)
        for n, length in enumerate(lengths)
    ]


@operator("Cut", domain=DOMAIN, folds=False)
def cut(node: Node) -> Expr:
    """As many positions of a window as it has new ones, after `kept` old ones, from `first` on."""
    axis, kept, first = (node.integer(name, 0) for name in ("axis", "kept", "first"))
    data = node.required(0, "window")
    dims = [simplified(size - kept) if n == axis else size for n, size in enumerate(dims_of(data))]
    return primitives.call(
        node.builder, "cut", [data], dims, dtype_of(data), axis=axis, first=first
    )


@operator("Border", domain=DOMAIN, folds=False)
def border(node: Node) -> Expr:
    """Pads a streamed tensor, from a window with `kept` old positions. The result is `lag` late."""
    axis, kept, lag = (node.integer(name, 0) for name in ("axis", "kept", "lag"))
    mode, dims = node.text("mode", None), dims_of(node.required(0, "window"))

    def element(index: Sequence[Expr], x: Expr, clock: Expr, timing: Expr, fill: Expr) -> Expr:
        first, last = timing[0] * clock[0] - timing[2], timing[0] * clock[1] + timing[1] - 1
        wanted = first - lag + index[axis]
        nearest = tirx.min(tirx.max(wanted, as_expr(0)), last)
        source = 2 * nearest - wanted if mode == "reflect" else nearest
        at = tirx.min(tirx.max(source - first + kept, as_expr(0)), x.shape[axis] - 1)
        value = x[(*index[:axis], at, *index[axis + 1 :])]
        return tirx.Select(nearest == wanted, value, fill[()]) if mode == "constant" else value

    dims = [*dims[:axis], dims[axis] - kept, *dims[axis + 1 :]]
    return node.compute(dims, element, *node.tensors()[:3], node.scalar(3, "value"))
