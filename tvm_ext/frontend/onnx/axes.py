"""A list of axes that may be known only at run time. Its length is known, and so are all ranks."""

from collections.abc import Sequence

from tvm import tirx

from tvm_ext.frontend.onnx.node import Node
from tvm_ext.ir.computed import choose, larger, simplified
from tvm_ext.ir.tensors import Dim, as_expr, is_static


class Chosen:
    """Some of the axes of a tensor of `rank` axes. `flags` has 1 for each of those, else 0."""

    def __init__(self, node: Node, axes: Sequence[Dim], rank: int) -> None:
        self._rank = rank
        if is_static(*axes):
            axes = node.axes(axes, rank)
        self._axes = [choose(as_expr(axis) < 0, axis + rank, axis) for axis in axes]
        self.flags = self.spread([1] * len(axes), [0] * rank)
        missing = larger(len(axes) - sum(self.flags), 0)
        node.require(missing, f"its axes do not fit a tensor of rank {rank}, or name one twice")

    def spread(self, values: Sequence[Dim], defaults: Sequence[Dim]) -> list[Dim]:
        """For every axis: its value if it is one of the chosen, else its default."""
        results = list(defaults)
        for axis, value in zip(self._axes, values):
            if isinstance(axis, int):
                results[axis] = value
            else:
                results = [choose(_equal(axis, n), value, x) for n, x in enumerate(results)]
        return results

    def without(self, dims: Sequence[Dim]) -> list[Dim]:
        """The sizes of the other axes."""
        kept: list[Dim] = [1] * (self._rank - len(self._axes))
        for axis, (flag, dim) in enumerate(zip(self.flags, dims)):
            for place, size in enumerate(kept):
                is_here = tirx.all(_equal(flag, 0), _equal(self._place(axis), place))
                kept[place] = choose(is_here, dim, size)
        return kept

    def with_ones(self, dims: Sequence[Dim]) -> list[Dim]:
        """The shape in which the chosen axes have size 1 and the others have `dims`."""
        results = []
        for axis, flag in enumerate(self.flags):
            size: Dim = 1
            for place, dim in enumerate(dims):
                size = choose(
                    tirx.all(_equal(flag, 0), _equal(self._place(axis), place)), dim, size
                )
            results.append(size)
        return results

    def _place(self, axis: int) -> Dim:
        """How many of the other axes come before `axis`."""
        return simplified(axis - sum(self.flags[:axis]))


def _equal(a: Dim, b: Dim) -> tirx.Expr:
    return tirx.EQ(as_expr(a), as_expr(b))
