"""Negative log-likelihood and cross-entropy: blocks add up their positions, then one adds theirs.

No atomic is used, so the result is the same on every run.
"""

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from tvm import tirx

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Loss, accumulator_dtype
from tvm_ext.schedules.dsl import failure, vector_math
from tvm_ext.schedules.dsl.builder import Memory, cast, constant, like
from tvm_ext.schedules.dsl.index import Expr, Index, as_expr, ceil_div, clamp, minimum
from tvm_ext.schedules.dsl.kernel import Choice, Kernel
from tvm_ext.schedules.gpu import softmax
from tvm_ext.schedules.gpu.builder import GpuBuilder, guarded
from tvm_ext.schedules.gpu.faults import Faults

_MAX_BLOCKS = 1024
_GATHERS, _CPU_GATHERS = 4, 1024  # a thread's positions at a time, where each is only one score
_NONE = 2**31 - 1  # for the position of the first target out of range


def choices(problem: Loss, machine: Machine) -> list[Choice]:
    return softmax.groups(problem.scores, 1, machine) if problem.from_logits else [{"group": 1}]


class Arguments(NamedTuple):
    targets: Memory
    weights: list[Memory]
    faults: Faults
    output: Memory

    @classmethod
    def declare(cls, k: GpuBuilder, problem: Loss) -> "Arguments":
        """The parameters after the scores."""
        targets, *weights = (k.parameter("input", spec) for spec in problem.inputs[1:])
        return cls(targets, weights, Faults(k), k.parameter("output", problem.output))


class _Term(NamedTuple):
    position: Index
    loss: Expr  # weighted
    weight: Expr
    is_wrong: Expr


class _Sum:
    """Keeps apart what each addition rounds away, so that a thread's long sum cannot drift."""

    def __init__(self, k: GpuBuilder, zero: Expr) -> None:
        self._total, self._before, self._lost = (k.variable(zero) for _ in range(3))

    def add(self, term: Expr) -> None:
        self._before.set(self._total.value)
        self._total.add(term)
        self._lost.add((self._before.value - self._total.value) + term)

    @property
    def value(self) -> Expr:
        total, lost = self._total.value, self._lost.value
        return tirx.Select(tirx.abs(total) < like(total, math.inf), total + lost, total)


def build(problem: Loss, machine: Machine, choice: Choice) -> Kernel:
    # A CPU would save each item's registers at the barriers of the sums.
    is_alone = machine.is_on_cpu and choice["group"] == 1
    k = GpuBuilder(replace(machine, threads=1) if is_alone else machine)
    source = k.parameter("scores", problem.scores)
    scores = softmax.Scores(k, source, k.sizes(problem.scores.shape), 1, choice["group"])
    arguments = Arguments.declare(k, problem)
    emit(k, problem, arguments, scores, lambda target: target)
    return arguments.faults.kernel()


def emit(
    k: GpuBuilder,
    problem: Loss,
    arguments: Arguments,
    scores: softmax.Scores,
    column: Callable[[Expr], Index],
) -> None:
    """`column` says where among its position's `scores` a target's is."""
    (targets, weights, faults, output), source = arguments, scores.memory
    dtype = accumulator_dtype(problem.scores.dtype)
    zero, classes = constant(0, dtype), cast(as_expr(k.size(problem.scores.shape[1])), "int64")
    gathers_apart = k.threads == 1 and not problem.from_logits
    at_once = 1 if problem.from_logits else _CPU_GATHERS if gathers_apart else _GATHERS
    blocks = k.let(clamp(ceil_div(scores.positions, at_once * scores.per_block), 1, _MAX_BLOCKS))
    turns = k.let(ceil_div(scores.positions, at_once * blocks * scores.per_block))
    totals, firsts = k.workspace(2 * _MAX_BLOCKS, dtype), k.workspace(_MAX_BLOCKS, "int32")

    def is_there(position: Index) -> Expr:
        return tirx.const(True) if gathers_apart else position < scores.positions

    def term(thread: Index, position: Index, target: Expr, score: Expr = None) -> _Term:
        wanted = exists = k.let(is_there(position))
        if problem.ignore_index is not None:
            wanted = k.let(wanted & (target != as_expr(problem.ignore_index)))
        in_range, start = k.let((target >= 0) & (target < classes)), scores.start(position)
        counts, chosen = k.let(wanted & in_range), k.let(cast(target, "int32"))
        if problem.from_logits:
            # A long row is worth the wait for its target, in case that is ignored.
            is_read = counts if scores.group > 1 or k.machine.is_on_cpu else exists
            top, rest = scores.normalise(thread, start, is_read, dtype)
        if score is None:
            score = source[start + column(chosen) * scores.stride]
        loss = k.let(zero - guarded(counts, score))
        if problem.from_logits:
            loss = tirx.Select(counts, k.let(top + loss) + vector_math.log1p(rest), zero)
        weight = k.let(guarded(counts, weights[0][chosen] if weights else constant(1, dtype)))
        return _Term(position, k.let(loss * weight), weight, wanted & tirx.Not(in_range))

    def terms(thread: Index, first_row: Index) -> Iterator[_Term]:
        if not gathers_apart:
            rows = (first_row + n for n in range(at_once))
            positions = [k.let(n * scores.per_block + thread // scores.group) for n in rows]
            loaded = [k.let(guarded(n < scores.positions, targets[n])) for n in positions]
            yield from [term(thread, n, cast(x, "int64")) for n, x in zip(positions, loaded)]
            return
        # A CPU looks only so far ahead, so the loads that miss its cache get a short loop.
        picked, first = k.scratch(at_once, dtype), k.let(first_row)
        corner, count = scores.start(first), k.let(minimum(scores.positions - first, at_once))
        is_in_one_plane = isinstance(scores.stride, int) and scores.stride % at_once == 0
        for n in k.loop(count):
            chosen = clamp(cast(targets[first + n], "int32"), 0, k.index(scores.classes) - 1)
            start = corner + n if is_in_one_plane else scores.start(first + n)
            picked[n] = guarded(classes > 0, source[start + k.let(chosen) * scores.stride])
        for n in k.loop(count):
            yield term(thread, first + n, cast(targets[first + n], "int64"), picked[n])

    for block, thread in k.launch(blocks):
        sums, first = [_Sum(k, zero), _Sum(k, zero)], k.variable(_NONE)
        for turn in k.rolled(turns):
            for position, loss, weight, is_wrong in terms(thread, (block * turns + turn) * at_once):
                for _ in k.when(is_there(position) & (thread % scores.group < 1)):
                    first.set(tirx.min(first.value, k.choose(is_wrong, position, _NONE)))
                    if problem.reduction == "none":
                        output[position] = loss
                    else:
                        sums[0].add(loss)
                        sums[1].add(weight)
        group = 1 if problem.reduction == "none" else k.threads
        added = k.reduce(thread, group, [x.value for x in sums], operator.add)
        (earliest,) = k.reduce(thread, k.threads, [first.value], tirx.min)
        for _ in k.when(thread < 1):
            totals[2 * block], totals[2 * block + 1], firsts[block] = *added, earliest

    for _, thread in k.launch(1):
        sums, first = [_Sum(k, zero), _Sum(k, zero)], k.variable(_NONE)
        for turn in k.loop(_MAX_BLOCKS // k.threads):
            block = k.let(turn * k.threads + thread)
            for n, total in enumerate(sums):
                total.add(guarded(block < blocks, totals[2 * block + n]))
            first.set(tirx.min(first.value, guarded(block < blocks, firsts[block], _NONE)))
        total, weight = k.reduce(thread, k.threads, [x.value for x in sums], operator.add)
        (earliest,) = k.reduce(thread, k.threads, [first.value], tirx.min)
        for _ in k.when(thread < 1):
            message = failure.bad_target(problem.node, targets[earliest], earliest, classes)
            faults.note(earliest < _NONE, message)
            if problem.reduction != "none":
                output[0] = total / weight if problem.reduction == "mean" else total
    faults.raise_if_noted()
