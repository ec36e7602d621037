"""A stable merge sort of each row, in which a thread for each element finds where that belongs."""

from tvm import tirx

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Primitive
from tvm_ext.schedules.common.comparing import is_less
from tvm_ext.schedules.dsl.builder import cast
from tvm_ext.schedules.dsl.index import Expr, Index, clamp, minimum
from tvm_ext.schedules.dsl.kernel import Choice
from tvm_ext.schedules.gpu.builder import GpuBuilder

_FIRST_RUN = 64  # sorted by comparing every pair
_WAYS = 4  # the runs that one launch merges


def build(problem: Primitive, machine: Machine, choice: Choice) -> tirx.PrimFunc:
    """As the CPU's: from keys [rows, length, width] to positions in [rows, 2, length]."""
    return _Sort(problem, machine).build()


class _Sort:
    def __init__(self, problem: Primitive, machine: Machine) -> None:
        self._k = k = GpuBuilder(machine)
        (spec,), self._is_descending = problem.inputs, problem["descending"]
        self._keys, self._order = k.parameter("keys", spec), k.parameter("order", problem.output)
        self._rows, self._length, self._width = (k.let(x) for x in k.sizes(spec.shape))
        self._keep = problem["keep"] or self._length

    def build(self) -> tirx.PrimFunc:
        k = self._k
        if isinstance(self._length, int) and self._length <= _FIRST_RUN:
            self._start(0)
            return k.finish()
        # The merges alternate between the halves, and the last must end in the first.
        run, half = k.variable(_FIRST_RUN), k.variable(0)
        for _ in k.while_(run.value < self._length):
            run.set(run.value * _WAYS)
            half.set(1 - half.value)
        self._start(k.let(half.value))
        run.set(k.index(_FIRST_RUN))
        for _ in k.while_(run.value < self._length):
            self._merge(k.let(run.value), k.let(half.value))
            run.set(run.value * _WAYS)
            half.set(1 - half.value)
        return k.finish()

    def _precedes(self, row: Index, other: Index, own: Index) -> Expr:
        """1 or 0, for two positions. Of equal keys the earlier comes first."""
        k = self._k
        is_earlier = k.index(other) < own
        early, late = k.let(minimum(other, own)), k.let(tirx.max(k.index(other), k.index(own)))
        a, b = (k.let((row * self._length + x) * self._width) for x in (late, early))
        are_swapped = k.let(
            is_less(k, self._keys, *((b, a) if self._is_descending else (a, b)), self._width)
        )
        return k.let(tirx.Select(is_earlier, 1 - k.index(are_swapped), k.index(are_swapped)))

    def _cell(self, row: Index, half: Index, at: Index) -> Expr:
        return self._k.index((row * 2 + half) * self._length + at)

    def _start(self, half: Index) -> None:
        k = self._k
        for item in k.each(self._rows * self._length):
            row, own = k.unravel(item, [self._rows, self._length])
            first, rank = k.let(own // _FIRST_RUN * _FIRST_RUN), k.variable(0)
            for n in k.loop(minimum(self._length - first, _FIRST_RUN)):
                rank.add(self._precedes(row, k.let(first + n), own))
            self._order[self._cell(row, half, first + rank.value)] = k.index(own)

    def _merge(self, run: Index, half: Index) -> None:
        """Only the first `keep` elements of a run are in place, and no others can be wanted."""
        k, kept = self._k, self._k.let(minimum(run, self._keep))

        def position(row: Index, at: Index) -> Expr:
            return k.let(cast(self._order[self._cell(row, half, at)], k.index_dtype))

        for item in k.each(self._rows * self._length):
            row, at = k.unravel(item, [self._rows, self._length])
            number = k.let(tirx.truncdiv(k.index(at), run))
            rank = k.variable(at - number * run)
            for _ in k.when(rank.value < kept):
                own, first = position(row, at), k.let(number // _WAYS * _WAYS * run)
                for way in k.loop(_WAYS - 1):
                    start = k.let(first + (number + way + 1) % _WAYS * run)
                    low, high = k.variable(0), k.variable(clamp(self._length - start, 0, kept))
                    for _ in k.while_(low.value < high.value):
                        middle = k.let((low.value + high.value) // 2)
                        is_before = self._precedes(row, position(row, start + middle), own) > 0
                        low.set(tirx.Select(is_before, middle + 1, low.value))
                        high.set(tirx.Select(is_before, high.value, middle))
                    rank.add(low.value)
                for _ in k.when(rank.value < self._keep):
                    self._order[self._cell(row, 1 - half, first + rank.value)] = own
