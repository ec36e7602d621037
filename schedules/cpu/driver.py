"""Shares a kernel's work among threads, and estimates the time that this takes.

The work is a grid of *tiles*, each of which needs something brought into a thread's scratch, times
a grid of *parts* that use it. A thread takes one contiguous range of the items, and fills its
scratch only when the tile changes. So any number of threads shares the work evenly.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tvm_ext.hardware.costs import THREADING_CYCLES
from tvm_ext.hardware.machine import Machine
from tvm_ext.schedules.dsl.builder import Builder, Variable
from tvm_ext.schedules.dsl.index import Index, as_expr, ceil_div, product


class Item(NamedTuple):
    k: Builder
    number: Index  # of the tile
    tile: list[Index]
    part: list[Index]
    held: Variable

    def starting(self) -> Iterator[None]:
        """A block that runs in a thread's first item, before that enters its tile."""
        return self.k.when(self.held.value < 0)

    def entering(self, step: Index = 0, steps: Index = 1) -> Iterator[None]:
        """A block that runs when the thread comes to another tile, or to another step of one."""
        key = as_expr(self.k.let(self.number * steps + step))
        for _ in self.k.when(self.held.value != key):
            yield None
            self.held.set(key)


def items(
    k: Builder, tiles: Sequence[Index], parts: Sequence[Index] = (), cycles: Index | None = None
) -> Iterator[Item]:
    """`cycles` is all the work. If it is known to be little, one thread does it."""
    for worker in k.workers(not isinstance(cycles, int) or cycles > THREADING_CYCLES):
        held = k.variable(-1)
        for number, *part in k.share(worker, [k.let(product(tiles)), *parts]):
            yield Item(k, number, k.unravel(number, tiles), part, held)


def cycles(machine: Machine, tiles: int, parts: int, fill: float, item: float) -> float:
    """The busiest core's time, from those of filling its scratch and of one item."""
    return float(
        ceil_div(tiles, machine.cores) * fill + ceil_div(tiles * parts, machine.cores) * item
    )


def run_cycles(count: int, length: int, each: Callable[[int], float], static: bool) -> float:
    """The cost of `Builder.runs`, given that of one run."""
    whole, rest = divmod(count, length)
    return whole * each(length) + (each(rest) if static and rest else rest * each(1))
