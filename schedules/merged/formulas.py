"""Kernels as formulas for one element of their result, so that a later kernel can evaluate them."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from tvm import tirx

from tvm_ext.problems import Contraction, Map, Primitive, Problem, Softmax, accumulator_dtype
from tvm_ext.schedules.common import elementwise
from tvm_ext.schedules.common.combining import combination
from tvm_ext.schedules.dsl import vector_math
from tvm_ext.schedules.dsl.builder import SCALAR, Builder, constant
from tvm_ext.schedules.dsl.index import Expr, Index, dot, product, row_major_strides
from tvm_ext.schedules.portable import noise, padding
from tvm_ext.schedules.portable.map_steps import Steps

_SHORT_LINE = 16
_COSTLY = 10  # instructions, against one for a cheap step
_NOISE = 120  # for one random number


class Reader(Protocol):
    """What a formula sees of the kernel that evaluates it. Operands are numbered as in its call."""

    k: Builder
    steps: Steps
    shapes: Sequence[Sequence[Index]]  # of the operands, and last of the result
    sizes: Sequence[Expr]  # those that it asked for, in 64 bits

    def read(self, operand: int, index: Sequence[Index]) -> Expr: ...

    def scoped(self, block: Iterator[Index]) -> Iterator[Index]:
        """For each of the builder's loops or branches, which values do not outlive."""
        ...


@dataclass(frozen=True)
class Formula:
    """`element` gives one value as `Memory` loads it, and reads each operand `reads` times."""

    element: Callable[[Reader, Sequence[Index]], Expr]
    reads: tuple[int, ...]
    instructions: int


def of_problem(problem: Problem | Map) -> Formula | None:
    if isinstance(problem, Map):
        cost = sum(1 if "float" not in x.dtype else _cost(x.op) for x in problem.program.steps)
        return Formula(functools.partial(_map, problem), (1,) * len(problem.views), cost)
    if isinstance(problem, Contraction):
        sizes = [problem.sizes[label] for label in _summed(problem)]
        if not all(isinstance(x, int) for x in sizes) or not 0 < product(sizes) <= _SHORT_LINE:
            return None
        reads = (product(sizes),) * len(problem.inputs) + (1,) * len(problem.epilogue.operands)
        cost = product(sizes) + sum(_cost(x.op) for x in problem.epilogue.steps)
        return Formula(functools.partial(_contraction, problem), reads, cost)
    if isinstance(problem, Softmax):
        length = problem.output.shape[problem.axis]
        if isinstance(length, int) and length <= _SHORT_LINE:
            return Formula(
                functools.partial(_softmax, problem), (2 * length + 1,), _COSTLY * length
            )
    if isinstance(problem, Primitive) and problem.operator == "pad":
        return Formula(functools.partial(_pad, problem), (1, 1), 4)
    if isinstance(problem, Primitive) and problem.operator == "noise":
        return Formula(functools.partial(_noise, problem), (1, 1), _NOISE)
    if isinstance(problem, Primitive) and problem.operator in ("fold", "scan"):
        length = problem.inputs[0].shape[1]
        if isinstance(length, int) and 0 < length <= _SHORT_LINE:
            return Formula(functools.partial(_line, problem), (length,), length)
    return None


def _cost(op: str) -> int:
    return 1 if op in (*elementwise.CHEAP, "astype", "where") else _COSTLY


def _map(problem: Map, reader: Reader, index: Sequence[Index]) -> Expr:
    values = [
        reader.read(n, [_stepped(*axis) for axis in zip(view.firsts, view.steps, index)])
        for n, view in enumerate(problem.views)
    ]
    return reader.steps.result(problem.program, values, SCALAR)


def _stepped(first: int, step: int, at: Index) -> Index:
    return at if (first, step) == (0, 1) else first + (step and at * step)


def _summed(problem: Contraction) -> list[str]:
    return [x for x in dict.fromkeys("".join(problem.terms)) if x not in problem.result]


def _contraction(problem: Contraction, reader: Reader, index: Sequence[Index]) -> Expr:
    k, summed, dtype = reader.k, _summed(problem), accumulator_dtype(problem.dtype)

    def term(place: Sequence[Index]) -> Expr:
        at = dict(zip([*problem.result, *summed], [*index, *place]))
        factors = (
            reader.read(n, [at[x] for x in labels]) for n, labels in enumerate(problem.terms)
        )
        return functools.reduce(operator.mul, factors)

    if summed:
        total, sizes = k.variable(constant(0, dtype)), [problem.sizes[x] for x in summed]
        for turn in reader.scoped(k.loop(product(sizes))):
            total.add(term(k.unravel(turn, sizes)))
    operands = [
        reader.read(n, [0 if size == 1 else at for size, at in zip(spec.shape, index)])
        for n, spec in enumerate(problem.epilogue.operands, len(problem.inputs))
    ]
    value = elementwise.evaluate(k, problem.epilogue, total.value if summed else term([]), operands)
    return reader.steps.rounded(value, problem.dtype)


def _softmax(problem: Softmax, reader: Reader, index: Sequence[Index]) -> Expr:
    k, axis, dtype = reader.k, problem.axis, accumulator_dtype(problem.output.dtype)

    def line() -> Iterator[Expr]:
        for at in reader.scoped(k.loop(reader.shapes[0][axis])):
            yield reader.read(0, [*index[:axis], at, *index[axis + 1 :]])

    top, total = k.variable(constant(-math.inf, dtype)), k.variable(constant(0, dtype))
    for value in line():
        top.set(vector_math.at_least(top.value, value))
    shift = k.let(top.value)
    # The terms that are exactly 1 are counted apart, so that a tiny logarithm keeps its digits.
    zero, one = constant(0, dtype), constant(1, dtype)
    ties = k.variable(zero)
    for value in line():
        distance = k.let(value - shift)
        is_top = tirx.EQ(distance, zero)
        total.add(tirx.Select(is_top, zero, tirx.exp(distance)))
        ties.add(tirx.Select(is_top, one, zero))
    own, rest = k.let(reader.read(0, index) - shift), k.let(total.value + (ties.value - one))
    result = own - vector_math.log1p(rest) if problem.log else tirx.exp(own) / (rest + one)
    return reader.steps.rounded(result, problem.output.dtype)


def _pad(problem: Primitive, reader: Reader, index: Sequence[Index]) -> Expr:
    k, before = reader.k, problem["before"]
    size, length = (k.index(reader.shapes[n][-1]) for n in (0, -1))
    pads = (k.index(x) for x in (before, length - size - before))
    place, exists = padding.source(problem["mode"], k.index(index[-1]), size, *pads)
    value = k.variable(reader.read(1, [0] * len(reader.shapes[1])))
    for _ in reader.scoped(k.when(exists)):
        value.set(reader.read(0, [*index[:-1], place]))
    return value.value


def _flat(reader: Reader, index: Sequence[Index]) -> Index:
    """The position in the result."""
    return dot(index, row_major_strides(reader.shapes[-1]))


def _noise(problem: Primitive, reader: Reader, index: Sequence[Index]) -> Expr:
    seed, stream = (reader.read(n, [0] * len(reader.shapes[n])) for n in range(2))
    return noise.drawing(reader.k, problem, seed, stream)(reader.k.index(_flat(reader, index)))


def _line(problem: Primitive, reader: Reader, index: Sequence[Index]) -> Expr:
    """A fold or a scan of [outer, length, inner]."""
    k, (outer, length, inner), dtype = reader.k, reader.shapes[0], problem.output.dtype
    if problem.operator == "scan":
        row, last, column = index
        length = k.index(last + (0 if problem["exclusive"] else 1))
    else:
        row, column = k.unravel(k.let(_flat(reader, index)), [outer, inner])
    wide = accumulator_dtype(dtype)
    combine, identity = combination(problem["combine"], wide)
    total = k.variable(constant(identity, "uint8" if dtype == "bool" else wide))
    for at in reader.scoped(k.loop(length)):
        total.set(combine(total.value, reader.read(0, [row, at, column])))
    return reader.steps.rounded(total.value, dtype)
