"""Einsum, softmax, einsum, with a block for each tile of queries and no score in global memory."""

import functools

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Attention
from tvm_ext.schedules.common.attention import Labels
from tvm_ext.schedules.dsl.builder import Memory, constant
from tvm_ext.schedules.dsl.index import Expr, Index, both, ceil_div
from tvm_ext.schedules.dsl.kernel import Choice, Kernel
from tvm_ext.schedules.gpu import online, tiled
from tvm_ext.schedules.gpu.attention_operands import Operands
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
    io = Operands(tiled.builder(machine, choice), problem)
    for thread, query, value in io.blocks(online.height(choice), SIDE):
        _attend(io, choice, thread, query, value)
    return Kernel(io.k.finish())


def _attend(io: Operands, choice: Choice, thread: Index, query: Index, value: Index) -> None:
    k, labels, size, height = io.k, io.labels, choice["slice"], online.height(choice)
    multiply, softmax = (
        tiled.multiplier(k, thread, choice, "float32"),
        online.Softmax(k, thread, height),
    )
    by_row, steps = k.shared(height, "float32"), SIDE // size

    def factor(memory: Memory, term: str, kept: str, summed: str) -> Factor:
        def element(index: Index, exists: Expr, step: Index, offset: Index) -> tuple[Index, Expr]:
            at = k.index(k.let(step * size + offset))
            return io.offset(term, {kept: index, summed: at}), both(exists, at < io.size[summed])

        def line(index: Index, exists: Expr) -> Line:
            return lambda step: functools.partial(element, index, exists, step)

        return Factor(memory, io.size[kept], line, term[-1] == summed)

    def shares(index: Index, exists: Expr) -> Line:
        return lambda step: lambda at: (index * PITCH + step % steps * size + at, True)

    def score(first_key: Index, column: Index, value: Expr) -> Expr:
        row, key = query + softmax.row, first_key + column
        exists = (row < io.size[labels.query]) & (key < io.size[labels.key])
        return online.unless(k, exists, lambda: io.masked(row, key, value))

    scoring = [
        factor(io.queries, labels.terms[0], labels.query, labels.depth),
        factor(io.keys, labels.terms[1], labels.key, labels.depth),
    ]
    values = factor(io.values, labels.terms[2], labels.value, labels.key)
    mixed = [k.variable(constant(0, "float32")) for _ in range(height * SIDE // k.threads)]
    # A run-time count, so that the block is emitted even if there are no keys.
    for part in k.loop(k.index(ceil_div(io.size[labels.key], SIDE))):
        key, depth = k.let(part * SIDE), ceil_div(io.size[labels.depth], size)
        decay = softmax.add(
            multiply(scoring, [query, key], 0, depth), functools.partial(score, key)
        )
        for _ in k.when(softmax.lane < 1):
            by_row[softmax.row] = decay
        k.barrier()
        factors = [Factor(softmax.cells, height, shares, True), values]
        rows, columns, added = multiply(factors, [0, value], k.let(part * steps), steps)
        for total, ((r, _), term) in zip(mixed, added.items()):
            total.set(total.value * by_row[rows[r]] + term)
    total = softmax.total()
    k.barrier()
    for _ in k.when(softmax.lane < 1):
        by_row[softmax.row] = total
    k.barrier()
    for own, (r, c) in zip(mixed, added):
        io.write(query + rows[r], value + columns[c], own.value / by_row[rows[r]], by_row[rows[r]])
