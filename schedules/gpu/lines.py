"""Kernels that walk the middle axis of a tensor of the shape [outer, length, inner]."""

from collections.abc import Callable, Iterator

from tvm import tirx

from tvm_ext.hardware.machine import Machine, item_bytes
from tvm_ext.problems import Primitive, accumulator_dtype, nominal
from tvm_ext.schedules.common.combining import combination
from tvm_ext.schedules.dsl.builder import Memory, cast, constant, element_type
from tvm_ext.schedules.dsl.index import Expr, Index, ceil_div, is_const, minimum
from tvm_ext.schedules.dsl.kernel import Choice
from tvm_ext.schedules.gpu import folding
from tvm_ext.schedules.gpu.builder import WARP, GpuBuilder

_NOWHERE = 2**31 - 1
_RUN = 4  # the neighbouring elements that a thread scans between two exchanges
_FEW_COLUMNS = 8  # with more, neighbouring threads read better from neighbouring lines


class _Lines:
    def __init__(self, problem: Primitive, machine: Machine) -> None:
        (spec,) = problem.inputs
        self.k = k = GpuBuilder(machine)
        self.data, self.output = k.parameter("data", spec), k.parameter("output", problem.output)
        self.outer, length, self.inner = k.sizes(spec.shape)
        # The lanes of a warp exchange nothing narrower than a word.
        wide = accumulator_dtype(spec.dtype)
        self.dtype = "int32" if item_bytes(wide) < 4 else wide
        own_dtype = "bool" if spec.dtype == "bool" else wide
        self.combine, identity = combination(problem["combine"], own_dtype)
        self.identity = constant(identity, self.dtype)
        is_shared = (
            nominal(spec.shape[1], WARP) >= WARP and nominal(spec.shape[2], WARP) < _FEW_COLUMNS
        )
        self.cut = folding.split(
            k, machine, self.outer * self.inner, length, WARP if is_shared else 1
        )

    def start(self, line: Index) -> Index:
        row, column = self.k.unravel(line, [self.outer, self.inner])
        return self.k.let(row * self.cut.length * self.inner + column)

    def reader(self, line: Index) -> Callable[[Index], Expr]:
        start = self.start(line)
        return lambda at: cast(self.data[self.k.index(start + at * self.inner)], self.dtype)


def fold(problem: Primitive, machine: Machine, choice: Choice) -> tirx.PrimFunc:
    """The maximum, minimum or product of each line."""
    lines = _Lines(problem, machine)

    def terms(line: Index) -> Callable[[Index], folding.State]:
        read = lines.reader(line)
        return lambda at: [read(at)]

    def write(line: Index, state: folding.State) -> None:
        lines.output[line] = state[0]

    how = folding.of_values(lines.k, lines.identity, lines.combine)
    folding.fold(lines.k, lines.cut, how, terms, write)
    return lines.k.finish()


def locate(problem: Primitive, machine: Machine, choice: Choice) -> tirx.PrimFunc:
    """Where each line first has its maximum or minimum, or a NaN. An empty line gives 0."""
    lines = _Lines(problem, machine)
    k = lines.k

    def if_best(state: folding.State, best: Expr) -> Expr:
        """The state's position, if it holds that value. The best is NaN if any value is."""
        value, place = state
        found = tirx.Select(tirx.EQ(value, best), place, k.index(_NOWHERE))
        return tirx.Select(tirx.isnan(value), place, found) if "float" in lines.dtype else found

    def combine(a: folding.State, b: folding.State) -> folding.State:
        best = k.let(lines.combine(a[0], b[0]))
        return [best, tirx.min(k.let(if_best(a, best)), k.let(if_best(b, best)))]

    def across(thread: Index, group: int, state: folding.State) -> folding.State:
        (best,) = k.reduce(thread, group, state[:1], lines.combine)
        return [best, *k.reduce(thread, group, [if_best(state, best)], tirx.min)]

    def terms(line: Index) -> Callable[[Index], folding.State]:
        read = lines.reader(line)
        return lambda at: [read(at), k.index(at)]

    def write(line: Index, state: folding.State) -> None:
        lines.output[line] = tirx.Select(state[1] < _NOWHERE, state[1], k.index(0))

    how = folding.Fold([lines.identity, k.index(_NOWHERE)], combine, across)
    folding.fold(k, lines.cut, how, terms, write)
    return k.finish()


def scan(problem: Primitive, machine: Machine, choice: Choice) -> tirx.PrimFunc:
    """The running sum or product along each line."""
    lines = _Lines(problem, machine)
    cut = lines.cut
    if problem["combine"] == "prod" and "float" in lines.dtype:
        # The product of a later piece may overflow, where the running one is small or zero.
        cut = cut._replace(group=1, pieces=1)
    _Scan(lines, cut, problem["exclusive"]).emit()
    return lines.k.finish()


class _Scan:
    """A first kernel finds each piece's total, and the second starts from those before it."""

    def __init__(self, lines: _Lines, cut: folding.Split, is_exclusive: bool) -> None:
        self._k, self._lines, self._cut, self._is_exclusive = lines.k, lines, cut, is_exclusive
        self._span = self._k.let(ceil_div(cut.length, cut.pieces))

    def emit(self) -> None:
        k, lines, cut = self._k, self._lines, self._cut
        totals = None if is_const(cut.pieces, 1) else k.workspace(cut.room, lines.dtype)
        for _ in k.when(cut.lines * cut.length > 0):
            if totals:
                for _ in k.when(cut.pieces > 1):
                    self._find(totals)
            for thread, piece, line, count in self._launch():
                carry = lines.identity
                if totals:
                    earlier = k.let(tirx.Select(count > 0, k.index(piece), k.index(0)))
                    carry = self._total(thread, earlier, lambda at: totals[line * cut.pieces + at])  # noqa: B023
                first = k.let(lines.start(line) + piece * self._span * lines.inner)
                self._walk(thread, first, count, carry)

    def _find(self, totals: Memory) -> None:
        k, cut = self._k, self._cut
        for thread, piece, line, count in self._launch():
            read = self._lines.reader(line)
            total = self._total(thread, count, lambda at: read(piece * self._span + at))  # noqa: B023
            for _ in k.when((count > 0) & (thread % cut.group < 1)):
                totals[line * cut.pieces + piece] = total

    def _launch(self) -> Iterator[tuple[Index, Index, Index, Expr]]:
        """The thread, its piece and line, and the piece's elements. A spare group has none."""
        k, cut = self._k, self._cut
        items, per_block = k.let(cut.pieces * cut.lines), k.threads // cut.group
        for block, thread in k.launch(ceil_div(items, per_block)):
            item = k.let(block * per_block + thread // cut.group)
            piece, line = k.unravel(k.let(minimum(item, items - 1)), [cut.pieces, cut.lines])
            count = k.index(minimum(self._span, cut.length - piece * self._span))
            yield thread, piece, line, k.index(k.let(tirx.Select(item < items, count, k.index(0))))

    def _total(self, thread: Index, count: Expr, term: Callable[[Index], Expr]) -> Expr:
        k, lines, group = self._k, self._lines, self._cut.group
        total, lane = k.variable(lines.identity), k.let(thread % group)
        for turn in k.loop(ceil_div(tirx.max(count - lane, 0), group)):
            total.set(lines.combine(total.value, term(turn * group + lane)))
        return k.reduce(thread, group, [total.value], lines.combine)[0]

    def _walk(self, thread: Index, first: Index, count: Expr, start: Expr) -> None:
        k, lines, group = self._k, self._lines, self._cut.group
        carry, run = k.variable(start), _RUN if group > 1 else 1
        # Every thread takes as many turns, since all must reach the exchanges.
        for turn in k.loop(ceil_div(self._span, group * run)):
            at = k.index(k.let((turn * group + thread % group) * run))
            offsets = [k.index(k.let(first + (at + n) * lines.inner)) for n in range(run)]
            running = [lines.identity]
            for n, offset in enumerate(offsets):
                value = cast(lines.data[offset], lines.dtype)
                value = k.let(tirx.if_then_else(at + n < count, value, lines.identity))
                running.append(k.let(lines.combine(running[-1], value)) if n else value)
            before, whole = self._before(thread, k.let(carry.value), running[-1])
            for n, offset in enumerate(offsets):
                is_bare = self._is_exclusive and n == 0
                own = running[n + (not self._is_exclusive)]
                for _ in k.when(at + n < count):
                    lines.output[offset] = before if is_bare else lines.combine(before, own)
            carry.set(lines.combine(carry.value, whole))

    def _before(self, thread: Index, carry: Expr, value: Expr) -> tuple[Expr, Expr]:
        """`carry` with the values of the group's earlier threads, and the total of all of them."""
        k, combine, distance = self._k, self._lines.combine, 1
        before = self._lines.identity
        while distance < self._cut.group:
            other, is_later = _exchanged(k, thread, value, distance), thread // distance % 2 > 0
            before = k.let(tirx.Select(is_later, combine(other, before), before))
            value, distance = k.let(combine(value, other)), 2 * distance
        return k.let(combine(carry, before)) if distance > 1 else carry, value


def _exchanged(k: GpuBuilder, thread: Index, value: Expr, distance: int) -> Expr:
    """The value of the thread whose number differs in that bit."""
    if k.is_cuda:
        every = tirx.const(2**WARP - 1, "uint32")
        return k.let(
            tirx.call_extern(element_type(value), "__shfl_xor_sync", every, value, distance)
        )
    cells = k.shared(k.threads, element_type(value))
    k.barrier()
    cells[thread] = value
    k.barrier()
    return k.let(cells[k.let(thread ^ k.index(distance))])
