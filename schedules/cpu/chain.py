"""Several layers in one kernel, a few rows at a time, so that what lies between them stays in L2.

A thread takes a run of rows, and goes through it in tiles. Each layer's result lies in a *line*: a
buffer that holds only the rows which later layers still need. So rows are computed twice only at
the ends of a thread's run. A layer's kernel is an ordinary one for a tensor of those rows, with no
padding along them: where the tensor ends, the line holds zeros.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tvm import tirx

from tvm_ext.hardware.machine import item_bytes
from tvm_ext.problems import Chain, Size, TensorSpec, outputs
from tvm_ext.schedules.cpu.rows import ROWS, ROWS_READ, Cut, rates
from tvm_ext.schedules.dsl import parts
from tvm_ext.schedules.dsl.builder import Builder, Memory, Variable
from tvm_ext.schedules.dsl.index import (
    Index,
    as_expr,
    ceil_div,
    clamp,
    dot,
    maximum,
    minimum,
    product,
    round_up,
    row_major_strides,
)
from tvm_ext.schedules.dsl.kernel import Choice, Kernel


class Link(NamedTuple):
    """A layer as the chain calls it."""

    cut: Cut
    kernel: Kernel

    def first(self, position: int, row: Index) -> Index:
        """The first row of that tensor which the result needs from `row` on."""
        return row if position else row * self.cut.down // self.cut.up + self.cut.first

    def end(self, position: int, row: Index) -> Index:
        """The end of those that it needs up to `row`."""
        if position:
            return row
        halo = max(self.cut.halo, self.kernel.rows.halo)
        return ceil_div(row * self.cut.down, self.cut.up) + self.cut.first + halo

    @property
    def step(self) -> int:
        """Calls start at multiples of this, so that any number of threads gives the same bits."""
        return max(self.kernel.rows.step, self.cut.up)

    @property
    def run(self) -> int:
        return max(self.kernel.rows.run, self.step)


@dataclasses.dataclass
class _Value:
    """A tensor of the chain. `memory` has all of it, and `line` its rows from `base` on."""

    shape: list[Index]
    dtype: str
    readers: list[tuple[int, int]]  # each stage that takes its rows, and as which of its tensors
    memory: Memory | None = None
    line: Memory | None = None
    base: Variable | None = None


def build(problem: Chain, links: Sequence[Link], choice: Choice) -> Kernel:
    return _Chain(problem, links, choice).build()


class _Chain:
    def __init__(self, problem: Chain, links: Sequence[Link], choice: Choice) -> None:
        self.k = k = Builder(choice)
        self._problem, self._links, self._axis = problem, links, problem.axis
        specs = [*problem.inputs, *(stage.output for stage in problem.stages)]
        self._values = [_Value(k.sizes(x.shape), x.dtype, []) for x in specs]
        self._results, self._packings = self._values[len(problem.inputs) :], {}
        self._rates = rates(problem, [link.cut for link in links])[len(problem.inputs) :]
        declared, kept = list(problem.inputs), list[int]()
        for n, (stage, (cut, kernel)) in enumerate(zip(problem.stages, links)):
            for position in cut.by_rows:
                self._values[stage.sources[position]].readers.append((n, position))
            for position, packing in kernel.packings.items():
                self._packings[stage.sources[position]] = packing
                param = kernel.func.params[position]
                declared[stage.sources[position]] = TensorSpec(
                    (*map(int, param.shape),), str(param.dtype)
                )
            kept += [stage.sources[position] for position in kernel.keeps]
        for value, spec in zip(self._values, declared):
            value.memory = k.parameter("input", spec)
        self._kept = {n: k.parameter("kept", problem.inputs[n]) for n in kept}
        self._tables = [
            [k.parameter("table", TensorSpec(x.shape, x.dtype.name)) for x in link.kernel.tables]
            for link in links
        ]
        seen = {n for x in (*problem.inputs, *outputs(problem)) for n in x.shape}
        names = (n for x in specs for n in x.shape if isinstance(n, str) and n not in seen)
        self._hidden = tuple(dict.fromkeys(names))
        for name in self._hidden:
            k.size_parameter(name)
        for n in problem.results:
            self._results[n].memory = k.parameter("output", problem.stages[n].output)
        self._budget = choice["kilobytes"] << 10

    def _length(self, value: _Value) -> Index:
        return value.shape[self._axis]

    def _row(self, value: _Value) -> Index:
        """The elements in one."""
        return product(value.shape[self._axis + 1 :])

    def build(self) -> Kernel:
        k, lined = self.k, [n for n in range(len(self._links)) if self._needs_line(n)]
        # Work is counted in units, each of which is a whole number of rows of every result.
        counts = (
            ceil_div(self._length(self._results[n]), self._rates[n]) for n in self._problem.results
        )
        units = k.let(_extreme(maximum, [1, *counts]))
        each = sum(4 * self._rates[n] * self._row(self._results[n]) for n in lined)
        tile = k.let(clamp(self._budget // maximum(each, 1), 1, units))
        self._room = [
            k.let(tile * rate + spare) for rate, spare in zip(self._rates, self._spares())
        ]
        self._sizes = [k.let(n * self._row(x)) for n, x in zip(self._room, self._results)]
        self._borders = {
            n: k.let((x.end(0, self._room[n]) - x.cut.first) * self._row(self._data(n)))
            for n, x in enumerate(self._links)
            if x.cut.is_padded and self._problem.stages[n].sources[0] < len(self._problem.inputs)
        }
        outer = self._results[0].shape[: self._axis]
        for worker in k.workers(threaded=True):
            for n in lined:
                self._results[n].line = k.scratch(self._sizes[n], self._results[n].dtype)
            total = product(outer) * units
            first, end = (k.let(total * (worker.number + n) // worker.total) for n in (0, 1))
            for n in k.loop(
                tirx.Select(
                    as_expr(end) > first, as_expr(ceil_div(end, units) - first // units), as_expr(0)
                )
            ):
                image = k.let(first // units + n)
                self._place = k.unravel(image, outer)
                low, high = (k.let(clamp(x - image * units, 0, units)) for x in (first, end))
                self._run(low, high, tile)
        tables = tuple(table for link in self._links for table in link.kernel.tables)
        return Kernel(
            k.finish().with_attr(parts.ONLY_CALLS, True),
            self._packings,
            tables,
            keeps=tuple(self._kept),
            sizes=self._hidden,
        )

    def _needs_line(self, number: int) -> bool:
        """Not an output whose readers take just the rows that this thread writes."""
        readers = [x for x, _ in self._results[number].readers]
        if number not in self._problem.results:
            return True
        is_even = all(self._rates[n] % self._links[n].run == 0 for n in (number, *readers))
        is_last = not any(self._links[n].cut.is_padded or self._results[n].readers for n in readers)
        return bool(readers) and not (is_even and is_last)

    def _data(self, number: int) -> _Value:
        return self._values[self._problem.stages[number].sources[0]]

    def _spares(self) -> list[int]:
        """For each result, the most rows that a tile holds beyond its own share."""
        ahead, behind = [0] * len(self._links), [0] * len(self._links)
        for n, link in reversed(list(enumerate(self._links))):
            readers = [(self._links[x], x, at) for x, at in self._results[n].readers]
            ahead[n] = link.run + max([0, *(x.end(at, ahead[m]) for x, m, at in readers)])
            behind[n] = link.step + max([0, *(-x.first(at, -behind[m]) for x, m, at in readers)])
        return [a + b for a, b in zip(ahead, behind)]

    def _backwards(self, bound: Callable[[int, list[Index]], Index], side: str) -> list[Index]:
        """For each result, what `bound` makes of the rows that its readers need on that side."""
        found: list[Index] = [0] * len(self._links)
        for n in reversed(range(len(found))):
            needs = [
                getattr(self._links[x], side)(at, found[x]) for x, at in self._results[n].readers
            ]
            found[n] = self.k.let(bound(n, needs))
        return found

    def _run(self, first: Index, end: Index, most: Index) -> None:
        """The units from `first` to `end`, in equal tiles."""
        k, links = self.k, self._links

        def owned(n: int, unit: Index) -> list[Index]:
            """Where a thread's share of an output starts or ends."""
            return [round_up(unit * self._rates[n], links[n].step)] * (n in self._problem.results)

        def lowest(n: int, needs: list[Index]) -> Index:
            return _extreme(minimum, [*needs, *owned(n, first)]) // links[n].step * links[n].step

        def highest(n: int, needs: list[Index]) -> Index:
            return round_up(_extreme(maximum, [*needs, *owned(n, end)]), links[n].step)

        done = [k.variable(x) for x in self._backwards(lowest, "first")]
        lasts, tiles = self._backwards(highest, "end"), k.let(ceil_div(end - first, most))
        for value, start in zip(self._results, done):
            value.base = k.variable(start.value)
        for tile in k.loop(tiles):
            unit = k.let(first + (end - first) * (tile + 1) // tiles)
            starts = [k.let(x.value) for x in done]

            def reached(
                n: int, needs: list[Index], unit: Index = unit, starts: list[Index] = starts
            ) -> Index:
                wanted = _extreme(maximum, [*needs, *owned(n, unit), starts[n]])
                return minimum(starts[n] + round_up(wanted - starts[n], links[n].run), lasts[n])

            for n, stop in enumerate(self._backwards(reached, "end")):
                value = self._results[n]
                if value.line and value.base:
                    needs = [links[x].first(at, starts[x]) for x, at in value.readers]
                    self._slide(value, k.let(_extreme(minimum, [*needs, starts[n]])), starts[n])
                    self._clear(value, value.line, value.base.value, starts[n], stop)
                self._call(n, *(k.let(clamp(x, 0, self._length(value))) for x in (starts[n], stop)))
                if value.line and value.base and value.memory:
                    low, high = (clamp(owned(n, x)[0], starts[n], stop) for x in (first, end))
                    self._copy(value, value.line, value.base.value, low, high, outwards=True)
                done[n].set(stop)

    def _bytes(self, value: _Value, first: Index, end: Index) -> Iterator[Index]:
        """A block that runs if there are such rows."""
        size = self.k.let((end - first) * self._row(value) * item_bytes(value.dtype))
        for _ in self.k.when(as_expr(size) > 0):
            yield as_expr(size)

    def _slide(self, value: _Value, first: Index, end: Index) -> None:
        """Moves the rows that are still needed to the start of the line."""
        assert value.line and value.base
        for size in self._bytes(value, first, end):
            kept = value.line.address((first - value.base.value) * self._row(value))
            _library(self.k, "memmove", value.line.address(0), kept, size)
        value.base.set(first)

    def _clear(self, value: _Value, line: Memory, base: Index, first: Index, end: Index) -> None:
        """Of those rows, the ones outside the tensor."""
        for low, high in ((first, minimum(end, 0)), (maximum(first, self._length(value)), end)):
            for size in self._bytes(value, low, high):
                start = line.address((low - base) * self._row(value))
                _library(self.k, "memset", start, tirx.const(0, "int32"), size)

    def _copy(
        self, value: _Value, line: Memory, base: Index, first: Index, end: Index, outwards: bool
    ) -> None:
        """Of those rows, the ones inside the tensor."""
        first, end = self.k.let(maximum(first, 0)), minimum(end, self._length(value))
        for size in self._bytes(value, first, end):
            ends = line.address((first - base) * self._row(value)), self._whole(value, first)
            _library(self.k, "memmove", *ends[:: -1 if outwards else 1], size)

    def _whole(self, value: _Value, row: Index) -> tirx.Expr:
        """A row's address, in the tensor itself. It may broadcast along the leading axes."""
        assert value.memory
        place = [
            0 if isinstance(n, int) and n == 1 else at for at, n in zip(self._place, value.shape)
        ]
        return value.memory.address(dot([*place, row], row_major_strides(value.shape)))

    def _rows(self, value: _Value, row: Index) -> tirx.Expr:
        if value.line and value.base:
            return value.line.address((row - value.base.value) * self._row(value))
        return self._whole(value, row)

    def _call(self, number: int, first: Index, end: Index) -> None:
        k, stage, link = self.k, self._problem.stages[number], self._links[number]
        values = [*(self._values[n] for n in stage.sources), self._results[number]]
        for _ in k.when(as_expr(end) > first):
            low, high = k.let(link.first(0, first)), link.end(0, end)
            high = k.let(high if link.cut.is_padded else minimum(high, self._length(values[0])))
            sizes: dict[Size, Index] = {ROWS: end - first, ROWS_READ: high - low}
            addresses = []
            for position, (value, spec) in enumerate(zip(values, link.cut.specs)):
                sizes = dict(zip(spec.shape, value.shape)) | sizes
                if position in (*link.cut.by_rows, len(stage.sources)):
                    addresses.append(self._rows(value, first if position else low))
                elif value.memory:
                    is_cut = position in link.cut.by_image
                    addresses.append(self._whole(value, 0) if is_cut else value.memory.data)
            kept = [self._kept[stage.sources[n]] for n in link.kernel.keeps]
            addresses[-1:-1] = [x.data for x in (*kept, *self._tables[number])]
            crosses = (as_expr(low) < 0) | (as_expr(high) > self._length(values[0]))
            for is_copied in k.branches(number in self._borders and crosses):
                data = self._bordered(number, low, high) if is_copied else addresses[0]
                parts.call_kernel(k, link.kernel.func, [data, *addresses[1:]], sizes)

    def _bordered(self, number: int, first: Index, end: Index) -> tirx.Expr:
        """A copy of an input's rows that cross its ends, beside zeros."""
        value = self._data(number)
        copy = self.k.scratch(self._borders[number], value.dtype)
        self._clear(value, copy, first, first, end)
        self._copy(value, copy, first, first, end, outwards=False)
        return copy.address(0)


def _extreme(pick: Callable[[Index, Index], Index], values: Sequence[Index]) -> Index:
    first, *rest = values
    return pick(first, _extreme(pick, rest)) if rest else first


def _library(k: Builder, name: str, *arguments: tirx.Expr) -> None:
    k.emit(tirx.Evaluate(tirx.call_extern("handle", name, *arguments)))
