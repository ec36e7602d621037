"""Every step of a recurrent layer in one kernel, for CPUs and GPUs.

The inputs are the projections [steps, batch, directions * gates * hidden], the recurrent weights
[directions, gates * hidden, hidden] once for each phase of the cell, and those that the parameter
"names" lists. The outputs are [steps, directions, batch, hidden] and the rows of state.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tvm import te, tirx

from tvm_ext.hardware.machine import Machine, item_bytes
from tvm_ext.ir.recurrence import CARRIED, FACTOR, HIDDEN
from tvm_ext.problems import Primitive, TensorSpec, nominal, outputs
from tvm_ext.schedules.dsl.builder import Builder, Lanes, cast, constant, like, splat
from tvm_ext.schedules.dsl.index import Expr, Index, as_expr, ceil_div, minimum
from tvm_ext.schedules.dsl.kernel import Choice, Kernel, Packing
from tvm_ext.schedules.gpu.builder import builder_for
from tvm_ext.schedules.portable.cells import PHASES, Cell, Phase

_TILE_VECTORS = 4  # across the gates of a phase
_INDEPENDENT_SUMS = 8  # as many multiply-adds as a core keeps in flight
# Reading fewer weights than this takes less time than the threads need to meet after a step.
_SHARED_STEP_BYTES = 256 << 10
_BYTE_LEVELS = 255


def choices(problem: Primitive, machine: Machine) -> list[Choice]:
    """With "apart", each thread takes whole sequences. Otherwise the threads share each step."""
    if machine.is_gpu:
        return [{"apart": 0}]
    weights, (_, directions, batch, _) = problem.inputs[1], problem.output.shape
    size = nominal(weights.shape[1], 1) * nominal(weights.shape[2], 1) * item_bytes(weights.dtype)
    tiles = 1 if _is_quantised(problem) else nominal(batch, 1) // _tile_rows(machine)
    fills_cores = nominal(directions, 1) * max(tiles, 1) % machine.cores == 0
    apart = size < _SHARED_STEP_BYTES or (fills_cores and (tiles < 2 or size < machine.l2_bytes))
    return [{"apart": int(apart)}]


def build(problem: Primitive, machine: Machine, choice: Choice) -> Kernel:
    layer = _Layer(builder_for(machine), problem, machine)
    if choice["apart"]:
        layer.run_apart()
    else:
        layer.run_together()
    packings = {n: Packing(panels.pack) for n, panels in enumerate(layer.panels, 1)}
    return Kernel(layer.k.finish(), packings)


def _is_quantised(problem: Primitive) -> bool:
    return bool(problem["cell"] == "quantised_lstm")


def _tile_rows(machine: Machine) -> int:
    """Each row takes a register for its factor beside its sums, and the weights take one."""
    return 1 if machine.is_gpu else (machine.registers - 1) // (_TILE_VECTORS + 1)


@dataclass(frozen=True)
class _Panels:
    """A phase's weights as [directions, panels, hidden, gates, units], in the order of reading."""

    phase: Phase
    directions: int
    hidden: int
    units: int  # in a panel

    @property
    def count(self) -> int:
        return ceil_div(self.hidden, self.units)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.directions, self.count, self.hidden, len(self.phase.gates), self.units)

    def pack(self, weights: te.Tensor) -> te.Tensor:
        def element(direction: Expr, panel: Expr, term: Expr, gate: Expr, unit: Expr) -> Expr:
            row = minimum(panel * self.units + unit, self.hidden - 1)
            return weights[direction, (self.phase.gates.start + gate) * self.hidden + row, term]

        return te.compute([as_expr(size) for size in self.shape], element, "panels")


@dataclass(frozen=True)
class _Step:
    """The step of that `number` in one direction. It reads the input at `time`."""

    direction: Index
    number: Index
    time: Index
    old: Index  # the rows of state that hold the hidden state before it, and after it
    new: Index


class _Layer:
    def __init__(self, k: Builder, problem: Primitive, machine: Machine) -> None:
        self.k, self.problem, self.dtype = k, problem, problem.output.dtype
        self.is_gpu, self.tile_rows = machine.is_gpu, _tile_rows(machine)
        self.width = 1 if machine.is_gpu else machine.lanes(self.dtype)
        self.projections = k.parameter("projections", problem.inputs[0])
        self.steps, self.batch, self.columns = k.sizes(problem.inputs[0].shape)
        self.directions, _, self.hidden = k.sizes(problem.inputs[1].shape)
        self.panels = [self._panels(phase) for phase in PHASES[problem["cell"]]]
        self.weights = [
            k.parameter("weights", TensorSpec(x.shape, self.dtype)) for x in self.panels
        ]
        self.specs = dict(zip(problem["names"], problem.inputs[1 + len(self.panels) :]))
        self.given = {name: k.parameter(name, spec) for name, spec in self.specs.items()}
        self.output, self.state = (k.parameter("output", x) for x in outputs(problem))

    def _panels(self, phase: Phase) -> _Panels:
        vectors = min(_TILE_VECTORS // len(phase.gates), ceil_div(self.hidden, self.width))
        # On a GPU neighbouring threads take neighbouring units, so one panel holds them all.
        units = self.hidden if self.is_gpu else vectors * self.width
        return _Panels(phase, self.directions, self.hidden, units)

    def offset(self, row: Index, direction: Index, sequence: Index) -> Index:
        return ((row * self.directions + direction) * self.batch + sequence) * self.hidden

    def run_apart(self) -> None:
        k = self.k
        # A quantised step takes its range from the whole batch.
        group = self.batch if _is_quantised(self.problem) else self.tile_rows
        groups = 1 if _is_quantised(self.problem) else ceil_div(self.batch, group)
        for direction, item in k.parallel([self.directions, groups], threaded=True):
            first = k.let(item * group)
            count = k.piece(self.batch, group, first)
            for sequence, unit in k.grid([count, self.hidden]):
                self._start(direction, first + sequence, unit)
            for number in k.loop(self.steps):
                step = self._step(direction, number)
                for _ in k.when(_is_quantised(self.problem)):
                    self._quantise(step)
                for n, panels in enumerate(self.panels):
                    for panel in self._in_turns(0, panels.count, number):
                        self._panel(n, step, panel * panels.units, first, count)

    def run_together(self) -> None:
        k = self.k
        for item in k.each(self.directions * self.batch * self.hidden, threaded=False):
            self._start(*k.unravel(item, [self.directions, self.batch, self.hidden]))
        for number in k.loop(self.steps):
            if _is_quantised(self.problem):
                for direction in k.each(self.directions, threaded=False):
                    self._quantise(self._step(direction, number))
            for n, panels in enumerate(self.panels):
                for direction, unit, first, count in self._shares(panels, number):
                    self._panel(n, self._step(direction, number), unit, first, count)

    def _shares(self, panels: _Panels, number: Index) -> Iterator[tuple[Index, ...]]:
        """A thread's direction, its first unit, and the first and the count of its sequences."""
        k = self.k
        if self.is_gpu:
            extents = [self.directions, self.batch, self.hidden]
            for item in k.each(self.directions * self.batch * self.hidden):
                direction, sequence, unit = k.unravel(item, extents)
                yield direction, unit, sequence, 1
            return
        total = self.directions * panels.count
        for worker in k.workers(threaded=True):
            first, end = (k.let(total * (worker.number + n) // worker.total) for n in (0, 1))
            for item in self._in_turns(first, end, number):
                direction, panel = k.unravel(item, [self.directions, panels.count])
                yield direction, panel * panels.units, 0, self.batch

    def _in_turns(self, first: Index, end: Index, number: Index) -> Iterator[Index]:
        """Every other step goes backwards, and so starts with the weights that are still cached."""
        for n in self.k.loop(end - first):
            yield self.k.let(first + n + number % 2 * (end - first - 1 - 2 * n))

    def _step(self, direction: Index, number: Index) -> _Step:
        k, left = self.k, self.k.let(self.steps - 1 - number)
        is_reversed = 1 if self.problem["reverse"] else direction
        time = k.let(number + is_reversed * (left - number))
        old, new = (k.let(HIDDEN + (left + n) % 2) for n in (1, 0))
        return _Step(direction, number, time, old, new)

    def _start(self, direction: Index, sequence: Index, unit: Index) -> None:
        """As in ONNX Runtime, an empty sequence ends in a state of zeros."""
        zero, within = constant(0, self.dtype), self.offset(0, direction, sequence) + unit
        length = self.given["lengths"][sequence] if "lengths" in self.given else self.steps
        for name, row in (("initial_h", HIDDEN + self.steps % 2), ("initial_c", CARRIED)):
            value = self.given[name][within] if name in self.given else zero
            value = tirx.Select(as_expr(length) > 0, value, zero)
            self.state[self.offset(row, direction, sequence) + unit] = value

    def _quantise(self, step: _Step) -> None:
        """Rounds the hidden state as DynamicQuantizeLinear would."""
        k, zero, top = self.k, constant(0, self.dtype), constant(_BYTE_LEVELS, self.dtype)
        source, result = (k.let(self.offset(row, step.direction, 0)) for row in (step.old, FACTOR))
        low, high = k.variable(zero), k.variable(zero)
        for n in k.loop(self.batch * self.hidden):
            low.set(tirx.min(low.value, self.state[source + n]))
            high.set(tirx.max(high.value, self.state[source + n]))
        span = k.let(high.value - low.value)
        scale = k.let(tirx.Select(span > zero, span / top, like(zero, 1)))
        least = k.let(tirx.nearbyint(low.value / scale))
        for n in k.loop(self.batch * self.hidden):
            level = tirx.nearbyint(self.state[source + n] / scale)
            self.state[result + n] = tirx.min(level, least + top) * scale

    def _panel(self, n: int, step: _Step, unit: Index, first: Index, count: Index) -> None:
        """Phase `n` for the units of one panel from `unit` on, in `count` sequences."""
        k, panels = self.k, self.panels[n]
        unit, gates = k.let(unit), len(panels.phase.gates)
        units = 1 if self.is_gpu else panels.units
        most = minimum(self.tile_rows, count) if isinstance(count, int) else self.tile_rows
        sums = k.scratch(max(most, 1) * gates * units, self.dtype)
        for tile in k.loop(ceil_div(count, self.tile_rows)):
            start = k.let(first + tile * self.tile_rows)
            rows = k.piece(count, self.tile_rows, tile * self.tile_rows)
            for height in range(1, most + 1):
                for _ in k.when(
                    rows == height if isinstance(rows, int) else tirx.EQ(rows, like(rows, height))
                ):
                    for place, total in enumerate(self._sums(n, step, unit, start, height)):
                        sums[place * self.width] = total
            left = k.piece(self.hidden, units, unit)
            for row, vector in k.grid([rows, ceil_div(left, self.width)]):
                at = vector * self.width
                is_whole = self.hidden % self.width == 0
                lanes = Lanes(
                    self.width, None if is_whole else k.let(minimum(left - at, self.width))
                )
                totals = [
                    k.let(sums.load((row * gates + gate) * units + at, Lanes(self.width)))
                    for gate in range(gates)
                ]
                _Units(self, step, k.let(start + row), k.let(unit + at), lanes).finish(
                    panels.phase, totals
                )

    def _sums(self, n: int, step: _Step, unit: Index, first: Index, rows: int) -> list[Expr]:
        """The products of `rows` sequences' state with a panel: by row, then gate, then vector."""
        k, panels, width = self.k, self.panels[n], self.width
        gates, vectors = len(panels.phase.gates), 1 if self.is_gpu else panels.units // width
        places = [gate * panels.units + v * width for gate in range(gates) for v in range(vectors)]
        row = FACTOR if panels.phase.reads_factor else step.old
        state, stride = k.let(self.offset(row, step.direction, first)), gates * panels.units
        panel = step.direction * panels.count + unit // panels.units
        start = k.let(panel * self.hidden * stride + (unit if self.is_gpu else 0))
        chains = 1 if self.is_gpu else max(1, _INDEPENDENT_SUMS // (rows * len(places)))
        zero = constant(0, self.dtype, width)
        totals = [[k.variable(zero) for _ in range(rows * len(places))] for _ in range(chains)]
        for base, count in k.runs(self.hidden, chains):
            for term, chain in zip((base + i for i in range(count)), totals):
                factors = [
                    k.let(splat(self.state[state + r * self.hidden + term], width))
                    for r in range(rows)
                ]
                for column, place in enumerate(places):
                    weight = k.let(
                        self.weights[n].load(start + term * stride + place, Lanes(width))
                    )
                    for r, factor in enumerate(factors):
                        chain[r * len(places) + column].add(factor * weight)
        return [sum((x.value for x in rest), head.value) for head, *rest in zip(*totals)]


@dataclass(frozen=True)
class _Units:
    """See `cells.Units`."""

    layer: _Layer
    step: _Step
    sequence: Index
    first: Index
    lanes: Lanes

    def finish(self, phase: Phase, sums: Sequence[Expr]) -> None:
        """Past its length a sequence outputs zeros and keeps its state, whichever way it goes."""
        layer, step, k = self.layer, self.step, self.layer.k
        lengths = layer.given.get("lengths")
        is_live = lengths is None or step.time < cast(lengths[self.sequence], k.index_dtype)
        for live in k.branches(is_live):
            hidden = None
            if live:
                hidden = phase.finish(Cell(k, layer.problem, step.direction), self, sums)
            if phase is layer.panels[-1].phase:
                state = k.let(hidden) if live else self.previous()
                layer.state.store(self._at(step.new), state, self.lanes)
                layer.output.store(
                    self._at(step.time), state if live else like(state, 0), self.lanes
                )

    def projected(self, gate: int) -> Expr:
        layer = self.layer
        row = (self.step.time * layer.batch + self.sequence) * layer.columns
        column = self.step.direction * (layer.columns // layer.directions) + gate * layer.hidden
        return layer.projections.load(row + column + self.first, self.lanes)

    def weight(self, name: str, part: int) -> Expr:
        layer = self.layer
        start = self.step.direction * layer.specs[name].shape[1] + part * layer.hidden
        return layer.given[name].load(start + self.first, self.lanes)

    def previous(self) -> Expr:
        return self.layer.k.let(self.layer.state.load(self._at(self.step.old), self.lanes))

    def load(self, row: int) -> Expr:
        return self.layer.k.let(self.layer.state.load(self._at(row), self.lanes))

    def store(self, row: int, value: Expr) -> None:
        self.layer.state.store(self._at(row), value, self.lanes)

    def _at(self, row: Index) -> Index:
        return self.layer.offset(row, self.step.direction, self.sequence) + self.first
