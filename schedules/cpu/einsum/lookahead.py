"""Fetches what a kernel needs next while it computes, so that it never waits for memory alone."""

from typing import NamedTuple

from tvm import tirx

from tvm_ext.schedules.dsl.builder import Builder, Memory, Variable
from tvm_ext.schedules.dsl.index import Index, as_expr, ceil_div, is_const, maximum, minimum


class Region(NamedTuple):
    """`runs` contiguous runs of `length` elements, `stride` apart."""

    start: Index
    runs: Index
    stride: Index
    length: Index


class Lookahead:
    """Brings a region into L2 at an even pace. A burst would stall on the few fill buffers."""

    def __init__(self, k: Builder, memory: Memory, lines: int) -> None:
        """Each turn asks for `lines` cache lines at most."""
        self._k, self._memory, self._lines = k, memory, lines
        self._run, self._at, self._pace, *self._held = (k.variable(0) for _ in range(5))

    def aim(self, region: Region, turns: Index) -> None:
        """Spreads `region` over the next `turns` calls of `advance`."""
        line = self._memory.line
        self._is_dense = is_const(region.runs, 1) or (
            isinstance(region.length, int) and is_const(region.stride, region.length)
        )
        # A run that starts within a line ends in one more.
        total = region.runs * (region.length + (0 if self._is_dense else line))
        self._run.set(region.start)
        self._at.set(0)
        self._pace.set(minimum(ceil_div(total, maximum(turns * self._lines, 1)), line))
        self._stride, self._length = map(_kept, self._held, (region.stride, region.length))

    def advance(self) -> None:
        zero = as_expr(0)
        for _ in range(self._lines):
            if self._is_dense:
                self._memory.prefetch(self._run.value, level=2)
                self._run.add(self._pace.value)
                continue
            at = self._k.let(self._at.value)
            self._memory.prefetch(self._run.value + at, level=2)
            self._run.add(tirx.Select(at >= self._length, as_expr(self._stride), zero))
            self._at.set(tirx.Select(at >= self._length, zero, at + self._pace.value))


def _kept(variable: Variable, value: Index) -> Index:
    """`value`, beyond the block that computes it. A constant takes no register."""
    if isinstance(value, int):
        return value
    variable.set(value)
    return variable.value
