"""Fetches what a kernel needs next while it computes, so that it never waits for memory alone."""

from collections.abc import Iterator
from typing import NamedTuple

from tvm import tirx

from tvm_ext.schedules.dsl.builder import Builder, Memory, Variable
from tvm_ext.schedules.dsl.index import Index, as_expr, ceil_div, is_const, maximum, minimum

_RUN, _PACE, _AT, _STRIDE, _LENGTH = range(5)


class Region(NamedTuple):
    """`runs` contiguous runs of `length` elements, `stride` apart."""

    start: Index
    runs: Index
    stride: Index
    length: Index


class Lookahead(NamedTuple):
    """Brings a region into L2 at an even pace. A burst would stall on the few fill buffers.

    Each turn of a product's loop asks for `lines` cache lines. `state` lasts from tile to tile.
    """

    memory: Memory
    state: Memory
    lines: int
    is_dense: bool

    @classmethod
    def paced(
        cls, k: Builder, memory: Memory, lines: int, start: Index, pace: Index
    ) -> "Lookahead":
        """Each request lies `pace` elements after the last."""
        state = k.scratch(2, "int64")
        state[_RUN], state[_PACE] = as_expr(start), as_expr(pace)
        return cls(memory, state, lines, is_dense=True)

    def aimed(self, region: Region, turns: Index) -> "Lookahead":
        """Spreads `region` over the next `turns` turns."""
        line = self.memory.line
        is_dense = is_const(region.runs, 1) or (
            isinstance(region.length, int) and is_const(region.stride, region.length)
        )
        # A run that starts within a line ends in one more.
        total = region.runs * (region.length + (0 if is_dense else line))
        pace = minimum(ceil_div(total, maximum(turns * self.lines, 1)), line)
        for place, value in enumerate((region.start, pace, 0, region.stride, region.length)):
            self.state[place] = as_expr(value)
        return self._replace(is_dense=is_dense)

    def opened(self, k: Builder) -> list[Variable]:
        return [k.variable(self.state[n]) for n in range(2 if self.is_dense else 5)]

    def advance(self, k: Builder, state: list[Variable]) -> Iterator[None]:
        """Yields after each request."""
        run, pace, zero = state[_RUN], state[_PACE].value, as_expr(0)
        for _ in range(self.lines):
            at = 0 if self.is_dense else k.let(state[_AT].value)
            self.memory.prefetch(run.value + at, level=2)
            if self.is_dense:
                run.add(pace)
            else:
                has_ended = at >= state[_LENGTH].value
                run.add(tirx.Select(has_ended, state[_STRIDE].value, zero))
                state[_AT].set(tirx.Select(has_ended, zero, at + pace))
            yield None

    def close(self, state: list[Variable]) -> None:
        for place in (_RUN,) if self.is_dense else (_RUN, _AT):
            self.state[place] = state[place].value
