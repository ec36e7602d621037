"""Einsum, softmax, einsum, with a block for each tile of queries and no score in global memory."""

import functools
from collections.abc import Sequence

from tvm import tirx

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Attention
from tvm_ext.schedules.common.attention import Labels
from tvm_ext.schedules.common.elementwise import Epilogue
from tvm_ext.schedules.dsl.builder import SCALAR, Memory, constant, like
from tvm_ext.schedules.dsl.index import Expr, Index, both, ceil_div, dot, product, row_major_strides
from tvm_ext.schedules.dsl.kernel import Choice, Kernel
from tvm_ext.schedules.gpu import online, tiled
from tvm_ext.schedules.gpu.factors import Factor, Line
from tvm_ext.schedules.gpu.online import PITCH, SIDE

# Each further tile of a head's values computes the scores again.
_MAX_VALUES = 2 * SIDE
_FEWEST_QUERIES = 16


def objection(problem: Attention, machine: Machine) -> str | None:
    labels = Labels(problem)
    if not labels.fits or 0 in labels.sizes.values():
        return "it needs one axis each of queries, keys, depth and values"
    if labels.nominal(labels.value) > _MAX_VALUES or labels.nominal(labels.query) < _FEWEST_QUERIES:
        return f"it needs {_FEWEST_QUERIES} queries or more, and heads of at most {_MAX_VALUES}"
    return online.objection({spec.dtype for spec in problem.inputs}, machine)


def build(problem: Attention, machine: Machine, choice: Choice) -> Kernel:
    return _Kernel(problem, machine, choice).build()


class _Kernel:
    def __init__(self, problem: Attention, machine: Machine, choice: Choice) -> None:
        self.k = k = tiled.builder(machine, choice)
        self.rows = online.height(choice)
        self.problem, self.labels, self.choice = problem, Labels(problem), choice
        self.queries, self.keys = (k.parameter("input", spec) for spec in problem.scores.inputs)
        self.masks = Epilogue(k, problem.scores.epilogue)
        self.values = k.parameter("values", problem.mixing.inputs[1])
        self.epilogue = Epilogue(k, problem.epilogue)
        self.output = k.parameter("output", problem.output)
        self.size = {label: k.size(size) for label, size in self.labels.sizes.items()}

    def _offset(
        self, term: str, at: dict[str, Index], strides: Sequence[Index] | None = None
    ) -> Index:
        strides = row_major_strides([self.size[x] for x in term]) if strides is None else strides
        return self.k.index(dot([(self._batch | at).get(label, 0) for label in term], strides))

    def _factor(self, memory: Memory, term: str, kept: str, summed: str) -> Factor:
        def line(index: Index, exists: Expr) -> Line:
            def element(step: Index, offset: Index) -> tuple[Index, Expr]:
                at = self.k.index(self.k.let(step * self.choice["slice"] + offset))
                place = self._offset(term, {kept: index, summed: at})
                return place, both(exists, at < self.size[summed])

            return lambda step: functools.partial(element, step)

        return Factor(memory, self.size[kept], line, term[-1] == summed)

    def build(self) -> Kernel:
        k, labels, size = self.k, self.labels, self.size
        tiles = [
            k.let(ceil_div(size[x], n))
            for x, n in ((labels.query, self.rows), (labels.value, SIDE))
        ]
        grid = [*(size[x] for x in labels.batch), *tiles]
        for _ in k.when(product(grid) > 0):
            for block, thread in k.launch(product(grid)):
                *batch, down, across = k.unravel(block, grid)
                self._batch = dict(zip(labels.batch, batch))
                self._attend(thread, k.let(down * self.rows), k.let(across * SIDE))
        return Kernel(k.finish())

    def _attend(self, thread: Index, query: Index, value: Index) -> None:
        k, labels, (scores, mixing) = (
            self.k,
            self.labels,
            (self.problem.scores, self.problem.mixing),
        )
        multiply, softmax = (
            tiled.multiplier(k, thread, self.choice, "float32"),
            online.Softmax(k, thread, self.rows),
        )
        by_row, steps = k.shared(self.rows, "float32"), SIDE // self.choice["slice"]
        scoring = [
            self._factor(self.queries, scores.terms[0], labels.query, labels.depth),
            self._factor(self.keys, scores.terms[1], labels.key, labels.depth),
        ]
        values = self._factor(self.values, mixing.terms[1], labels.value, labels.key)
        mixed = [k.variable(constant(0, "float32")) for _ in range(self.rows * SIDE // k.threads)]

        def shares(index: Index, exists: Expr) -> Line:
            return lambda step: (
                lambda at: (index * PITCH + step % steps * self.choice["slice"] + at, True)
            )

        # A run-time count, so that the block is emitted even if there are no keys.
        for part in k.loop(k.index(ceil_div(self.size[labels.key], SIDE))):
            key, depth = k.let(part * SIDE), ceil_div(self.size[labels.depth], self.choice["slice"])
            sums = multiply(scoring, [query, key], 0, depth)
            place = query + softmax.row, key
            decay = softmax.add(sums, lambda column, x: self._score(place[0], place[1] + column, x))  # noqa: B023
            for _ in k.when(softmax.lane < 1):
                by_row[softmax.row] = decay
            k.barrier()
            factors = [Factor(softmax.cells, self.rows, shares, True), values]
            rows, columns, added = multiply(factors, [0, value], k.let(part * steps), steps)
            for total, ((r, _), term) in zip(mixed, added.items()):
                total.set(total.value * by_row[rows[r]] + term)
        total = softmax.total()
        k.barrier()
        for _ in k.when(softmax.lane < 1):
            by_row[softmax.row] = total
        k.barrier()
        for total, (r, c) in zip(mixed, added):
            self._write(query + rows[r], value + columns[c], total.value, by_row[rows[r]])

    def _score(self, query: Index, key: Index, value: Expr) -> Expr:
        at = {self.labels.query: query, self.labels.key: key}
        offsets = [self._offset(self.problem.scores.result, at, x) for x in self.masks.strides]
        exists = (query < self.size[self.labels.query]) & (key < self.size[self.labels.key])
        return online.unless(
            self.k, exists, lambda: self.masks.apply(value, SCALAR, offsets, [0] * len(offsets))
        )

    def _write(self, query: Index, value: Index, mixed: Expr, total: Expr) -> None:
        k, labels, zero = self.k, self.labels, like(mixed, 0)
        for _ in k.when((query < self.size[labels.query]) & (value < self.size[labels.value])):
            at = {labels.query: k.let(query), labels.value: k.let(value)}
            *offsets, target = (
                self._offset(self.problem.mixing.result, at, x)
                for x in (*self.epilogue.strides, None)
            )
            # With no keys the sum is empty, and so zero.
            counts = total > zero if self.problem.zeroes_nan else k.index(self.size[labels.key]) > 0
            mean = tirx.Select(counts, mixed / total, zero)
            self.output[target] = self.epilogue.apply(mean, SCALAR, offsets, [0] * len(offsets))
