"""Folds each of many lines to one result, with no long loop on one thread.

A group of threads shares a line. If the lines are too few to fill the device, each is also cut into
pieces, whose results a second kernel folds. The order depends on the sizes alone.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tvm_ext.hardware.machine import Machine
from tvm_ext.schedules.dsl.builder import Variable, element_type
from tvm_ext.schedules.dsl.index import Expr, Index, ceil_div, clamp, maximum, minimum
from tvm_ext.schedules.gpu.builder import WARP, GpuBuilder

# Reasoned, not measured on a real GPU. Threads beyond those that fill the device hide the wait for
# memory, and a second launch costs as much as a few dozen terms.
_OVERSUBSCRIPTION, _MIN_TERMS, _MAX_PIECES = 4, 32, 1024
RUN = 256  # terms that are added up apart, so that a long sum keeps its digits

State = Sequence[Expr]
# From a line's number to a function that gives the term at a position.
Terms = Callable[[Index], Callable[[Index], State]]


class Fold(NamedTuple):
    """`start` changes nothing, and `across` combines the states of a group as `reduce` does."""

    start: State
    combine: Callable[[State, State], State]
    across: Callable[[Index, int, State], State]


def of_values(k: GpuBuilder, start: Expr, combine: Callable[[Expr, Expr], Expr]) -> Fold:
    return Fold(
        [start],
        lambda a, b: [combine(a[0], b[0])],
        lambda thread, group, state: k.reduce(thread, group, state, combine),
    )


def busy_threads(machine: Machine) -> int:
    return machine.cores * machine.threads * _OVERSUBSCRIPTION


class Split(NamedTuple):
    """`room` is the most that `pieces` times the lines can be, if there are several pieces."""

    lines: Index
    length: Index
    group: int
    pieces: Index
    room: Index


def split(k: GpuBuilder, machine: Machine, lines: Index, length: Index, group: int) -> Split:
    """With as many pieces as suit the sizes of the run."""
    lines, length = k.let(lines), k.let(length)
    count = k.let(pieces(machine, lines, length, group))
    room = lines * count
    return Split(
        lines,
        length,
        group,
        count,
        room if isinstance(room, int) else busy_threads(machine) // group,
    )


def pieces(machine: Machine, lines: Index, length: Index, group: int) -> Index:
    to_repay = length // (_MIN_TERMS * group)
    if isinstance(to_repay, int) and to_repay < 2:
        return 1
    to_fill_device = busy_threads(machine) // group // maximum(lines, 1)
    if isinstance(to_fill_device, int) and to_fill_device < 2:
        return 1
    return clamp(minimum(to_fill_device, to_repay), 1, _MAX_PIECES)


def fold(
    k: GpuBuilder, cut: Split, how: Fold, terms: Terms, write: Callable[[Index, State], None]
) -> None:
    """One thread calls `write` for each line, with its number and its result."""
    is_cut = cut.pieces > 1
    partials = [k.workspace(cut.room, element_type(x)) for x in how.start if is_cut is not False]

    def keep(piece: Index, line: Index, state: State) -> None:
        for is_partial in k.branches(is_cut):
            if not is_partial:
                write(line, state)
                continue
            for memory, value in zip(partials, state):
                memory[line * cut.pieces + piece] = value

    def kept(line: Index) -> Callable[[Index], State]:
        return lambda piece: [memory[line * cut.pieces + piece] for memory in partials]

    for _ in k.when(cut.lines > 0):
        _launch(k, cut, how, terms, keep)
        for _ in k.when(is_cut):
            whole = Split(cut.lines, cut.pieces, WARP, 1, 0)
            _launch(k, whole, how, kept, lambda _, line, state: write(line, state))


def _add(k: GpuBuilder, how: Fold, held: Sequence[Variable], term: State) -> None:
    new = [k.let(x) for x in term]
    combined = [k.let(x) for x in how.combine([k.let(x.value) for x in held], new)]
    for variable, value in zip(held, combined):
        variable.set(value)


def _runs(
    k: GpuBuilder, how: Fold, held: Sequence[Variable], turns: Index, is_short: bool
) -> Iterator[tuple[Index, Sequence[Variable]]]:
    """Each turn, and what it adds to. A long sum goes in runs."""
    if is_short:
        yield from ((turn, held) for turn in k.loop(turns))
        return
    for run in k.loop(ceil_div(turns, RUN)):
        own = [k.variable(x) for x in how.start]
        for turn in k.loop(k.piece(turns, RUN, run * RUN)):
            yield run * RUN + turn, own
        _add(k, how, held, [x.value for x in own])


def _launch(
    k: GpuBuilder, cut: Split, how: Fold, terms: Terms, keep: Callable[[Index, Index, State], None]
) -> None:
    group, items = cut.group, k.let(cut.pieces * cut.lines)
    for block, thread in k.launch(ceil_div(items, k.threads // group)):
        item = k.let(block * (k.threads // group) + thread // group)
        piece, line = k.unravel(item, [cut.pieces, cut.lines])
        held = [k.variable(x) for x in how.start]
        for _ in k.when(item < items):
            term, first, stride = (
                terms(line),
                k.let(piece * group + thread % group),
                cut.pieces * group,
            )
            most, spare = ceil_div(cut.length, stride), cut.length % stride
            is_alone = isinstance(stride, int) and stride == 1
            is_even = is_alone or (isinstance(spare, int) and spare == 0)
            turns = most if is_even else ceil_div(maximum(cut.length - first, 0), stride)
            is_short = isinstance(most, int) and most <= RUN
            for turn, into in _runs(k, how, held, k.let(turns), is_short):
                _add(k, how, into, term(k.let(first + turn * stride)))
        state = how.across(thread, group, [k.let(x.value) for x in held])
        for _ in k.when((item < items) & (thread % group < 1)):
            keep(piece, line, state)
