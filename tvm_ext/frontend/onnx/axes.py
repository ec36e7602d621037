"""A list of axes that may be known only at run time. Its length is known, and so are all ranks."""

from collections.abc import Sequence

from tvm import tirx

from tvm_ext.frontend.onnx.node import Node
from tvm_ext.ir.computed import choose, larger, settled, simplified
from tvm_ext.ir.tensors import Dim, as_expr, is_static


class Chosen:
    """Some of the axes of a tensor of `rank` axes. `flags` has 1 for each of those, else 0."""

    def __init__(self, node: Node, axes: Sequence[Dim], rank: int) -> None:
        self._rank, self._builder, self._is_known = rank, node.builder, is_static(*axes)
        if is_static(*axes):
            axes = node.axes(axes, rank)
        # One that is too far below zero becomes too large, and then matches no axis.
        fronts = [
            choose(as_expr(x) < 0, choose(as_expr(x) < -rank, rank, x + rank), x) for x in axes
        ]
        self._axes = self._settled(fronts)
        self.flags = self.spread([1] * len(axes), [0] * rank)
        missing = larger(len(axes) - sum(self.flags), 0)
        node.require(missing, f"its axes do not fit a tensor of rank {rank}, or name one twice")

    def _settled(self, values: list[Dim], signed: bool = False) -> list[Dim]:
        return values if self._is_known else settled(self._builder, values, signed)

    def spread(
        self, values: Sequence[Dim], defaults: Sequence[Dim], signed: bool = False
    ) -> list[Dim]:
        """For every axis: its value if it is one of the chosen, else its default."""
        results = list(defaults)
        for axis, value in zip(self._axes, values):
            if isinstance(axis, int):
                results[axis] = value
            else:
                results = [
                    tirx.Select(_equal(axis, n), as_expr(value), as_expr(x))
                    for n, x in enumerate(results)
                ]
        return self._settled(results, signed)

    def without(self, dims: Sequence[Dim]) -> list[Dim]:
        """The sizes of the other axes."""
        kept: list[Dim] = [1] * (self._rank - len(self._axes))
        for axis, (flag, dim) in enumerate(zip(self.flags, dims)):
            for place, size in enumerate(kept):
                is_here = tirx.all(_equal(flag, 0), _equal(self._place(axis), place))
                kept[place] = tirx.Select(is_here, as_expr(dim), as_expr(size))
        return self._settled(kept)

    def with_ones(self, dims: Sequence[Dim]) -> list[Dim]:
        """The shape in which the chosen axes have size 1 and the others have `dims`."""
        results = []
        for axis, flag in enumerate(self.flags):
            size: Dim = 1
            for place, dim in enumerate(dims):
                size = tirx.Select(
                    tirx.all(_equal(flag, 0), _equal(self._place(axis), place)),
                    as_expr(dim),
                    as_expr(size),
                )
            results.append(size)
        return self._settled(results)

    def _place(self, axis: int) -> Dim:
        """How many of the other axes come before `axis`."""
        return simplified(axis - sum(self.flags[:axis]))


def _equal(a: Dim, b: Dim) -> tirx.Expr:
    return tirx.EQ(as_expr(a), as_expr(b))
