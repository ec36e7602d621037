"""Fetches what a kernel needs next while it computes, so that it never waits for memory alone."""

from typing import NamedTuple

from tvm import tirx

from tvm_ext.schedules.builder import Builder, Memory
from tvm_ext.schedules.index import Index, as_expr, ceil_div, maximum, minimum


class Region(NamedTuple):
    """`runs` contiguous runs of `length` elements, `stride` apart."""

    start: Index
    runs: Index
    stride: Index
    length: Index


class Lookahead:
    """Brings a region into L2 at an even pace. A burst would stall on the few fill buffers."""

    def __init__(self, k: Builder, memory: Memory) -> None:
        self._k, self._memory = k, memory
        self._run, self._at, self._stride, self._length, self._left, self._pace = (
            k.variable(0) for _ in range(6)
        )

    def aim(self, region: Region, turns: Index) -> None:
        """Spreads `region` over the next `turns` calls of `advance`."""
        # A run that starts within a line ends in one more.
        lines = self._k.let(region.runs * (ceil_div(region.length, self._memory.line) + 1))
        self._run.set(region.start)
        self._at.set(0)
        self._stride.set(region.stride)
        self._length.set(region.length)
        self._left.set(lines)
        self._pace.set(ceil_div(lines, maximum(turns, 1)))

    def advance(self) -> None:
        k, zero = self._k, as_expr(0)
        count = k.let(minimum(self._pace.value, self._left.value))
        self._left.add(-count)
        for _ in k.loop(count):
            at, last = k.let(self._at.value), self._length.value - 1
            self._memory.prefetch(self._run.value + minimum(at, last), level=2)
            self._run.add(tirx.Select(at > last, self._stride.value, zero))
            self._at.set(tirx.Select(at > last, zero, at + self._memory.line))
