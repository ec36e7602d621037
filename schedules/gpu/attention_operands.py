"""The parameters of a GPU attention, its masks, and its results."""

import functools
from collections.abc import Iterator, Sequence

from tvm import tirx

from tvm_ext.problems import Attention
from tvm_ext.schedules.common.attention import Labels
from tvm_ext.schedules.common.elementwise import Epilogue
from tvm_ext.schedules.dsl.builder import SCALAR, like
from tvm_ext.schedules.dsl.index import Expr, Index, ceil_div, dot, product, row_major_strides
from tvm_ext.schedules.gpu.builder import GpuBuilder


class Operands:
    def __init__(self, k: GpuBuilder, problem: Attention) -> None:
        self.k, self.problem, self.labels = k, problem, Labels(problem)
        self.queries, self.keys = (k.parameter("input", spec) for spec in problem.scores.inputs)
        self._masks = Epilogue(k, problem.scores.epilogue)
        self.values = k.parameter("values", problem.mixing.inputs[1])
        self._epilogue = Epilogue(k, problem.epilogue)
        self._output = k.parameter("output", problem.output)
        self.size = {label: k.size(size) for label, size in self.labels.sizes.items()}
        self._batch: dict[str, Index] = {}

    def blocks(self, queries: int, values: int, resident: int = 0) -> Iterator[list[Index]]:
        """A block for so many queries and values: the thread, and the first of each."""
        k, labels, size = self.k, self.labels, self.size
        grid = [size[x] for x in labels.batch]
        grid += [
            k.let(ceil_div(size[labels.query], queries)),
            k.let(ceil_div(size[labels.value], values)),
        ]
        for _ in k.when(product(grid) > 0):
            for block, thread in k.launch(product(grid), resident):
                *batch, down, across = k.unravel(block, grid)
                self._batch = dict(zip(labels.batch, batch))
                yield [thread, k.let(down * queries), k.let(across * values)]

    def offset(
        self, term: str, at: dict[str, Index], strides: Sequence[Index] | None = None
    ) -> Index:
        """In the block's head."""
        strides = row_major_strides([self.size[x] for x in term]) if strides is None else strides
        return self.k.index(dot([(self._batch | at).get(label, 0) for label in term], strides))

    def masked(self, query: Index, key: Index, score: Expr) -> Expr:
        """Both must exist."""
        at = {self.labels.query: query, self.labels.key: key}
        offsets = [self.offset(self.problem.scores.result, at, x) for x in self._masks.strides]
        return self._masks.apply(score, SCALAR, offsets, [0] * len(offsets))

    def write(self, query: Index, value: Index, mean: Expr, total: Expr) -> None:
        """`total` is the sum of the shares, by which `mean` has been divided."""
        k, labels, zero = self.k, self.labels, like(mean, 0)
        for _ in k.when((query < self.size[labels.query]) & (value < self.size[labels.value])):
            at = {labels.query: k.let(query), labels.value: k.let(value)}
            located = functools.partial(self.offset, self.problem.mixing.result, at)
            offsets = [located(strides) for strides in self._epilogue.strides]
            # With no keys the sum is empty, and so zero.
            counts = total > zero if self.problem.zeroes_nan else k.index(self.size[labels.key]) > 0
            result = tirx.Select(counts, mean, zero)
            self._output[located()] = self._epilogue.apply(
                result, SCALAR, offsets, [0] * len(offsets)
            )
