"""A matrix product and its cross-entropy, with no logit ever stored and ignored rows skipped.

The rows that count are packed along the lanes, as many as L2 holds, and the weights stream past
them. Each row keeps its target's logit apart from the running sum over the other classes, so that
`log1p` keeps the digits of a tiny loss.
"""

import math

from tvm import te, tirx

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import LinearLoss, TensorSpec
from tvm_ext.schedules.common.elementwise import Epilogue
from tvm_ext.schedules.cpu.lookahead import Lookahead
from tvm_ext.schedules.cpu.loss import PARTS, Targets
from tvm_ext.schedules.cpu.micro import instructions
from tvm_ext.schedules.cpu.micro.product import Source, Tile, spaced, tile_product
from tvm_ext.schedules.cpu.sinks.output import Strided
from tvm_ext.schedules.cpu.sinks.sums import Sums
from tvm_ext.schedules.cpu.sources import panels
from tvm_ext.schedules.dsl import vector_math
from tvm_ext.schedules.dsl.builder import (
    Builder,
    Lanes,
    Memory,
    Variable,
    cast,
    constant,
    like,
    splat,
)
from tvm_ext.schedules.dsl.index import Expr, Index, as_expr, ceil_div, minimum, round_up
from tvm_ext.schedules.dsl.kernel import Choice, Kernel, Packing


def build(problem: LinearLoss, machine: Machine, choice: Choice) -> Kernel:
    kernel = _Kernel(problem, machine, choice)
    return Kernel(kernel.build(), {1: Packing(_transposed)} if kernel.is_packed else {})


def _transposed(weights: te.Tensor) -> te.Tensor:
    return te.compute(weights.shape[::-1], lambda row, step: weights[step, row], name="packed")


class _Kernel:
    def __init__(self, problem: LinearLoss, machine: Machine, choice: Choice) -> None:
        logits, self.loss, self.choice = problem.logits, problem.loss, choice
        self.k = k = Builder(choice)
        self.dtype, self.cores = logits.dtype, machine.cores
        self.rows, self.classes, self.depth = (k.size(logits.sizes[x]) for x in "rcd")
        self.width = machine.lanes(self.dtype)
        self.whole, self.panel = Lanes(self.width), choice["vectors"] * self.width
        self.tile = Tile(instructions.plain(self.dtype), self.width, choice.get("unroll", 4))
        self.is_packed = logits.terms[1] == "dc" and logits.constant[1]
        self.by_class = self.is_packed or logits.terms[1] == "cd"
        self.data = k.parameter("data", logits.inputs[0])
        shape = (self.classes, self.depth)[:: 1 if self.by_class else -1]
        self.weights = k.parameter("weights", TensorSpec(shape, self.dtype))
        self.epilogue = Epilogue(k, logits.epilogue)
        targets, *self.class_weights = (k.parameter("input", x) for x in self.loss.inputs[1:])
        self.targets = Targets(k, self.loss, targets)
        self.output = k.parameter("output", problem.output)

    def build(self) -> tirx.PrimFunc:
        k, reduction = self.k, self.loss.reduction
        self.targets.refuse_invalid()
        kept = k.variable(0)
        for row in k.loop(self.rows):
            kept.add(cast(self.targets.read(row)[1], "int64"))
            if reduction == "none":
                self.output[row] = constant(0, self.dtype)
        count = k.let(kept.value)
        total = k.let(ceil_div(count, self.panel))
        # By the target's cores and not the threads in use, so that the order of the sum is fixed.
        groups = k.let(minimum(total, round_up(ceil_div(total, self.choice["panels"]), self.cores)))
        parts, sums = k.let(minimum(groups, PARTS)), [k.scratch(PARTS, "float64") for _ in range(2)]
        for (part,) in k.parallel([parts], True):
            added = [k.variable(constant(0, "float64")) for _ in sums]
            first, end = (k.let(groups * (part + n) // parts) for n in (0, 1))
            for group in k.loop(end - first):
                low, high = (
                    k.let(total * (first + group + n) // groups * self.panel) for n in (0, 1)
                )
                self._group(low, k.let(minimum(high, count) - low), added)
            for memory, value in zip(sums, added):
                memory[part] = value.value
        loss, weight = (k.variable(constant(0, "float64")) for _ in sums)
        for part in k.loop(parts):
            loss.add(sums[0][part])
            weight.add(sums[1][part])
        if reduction != "none":
            self.output[0] = loss.value / weight.value if reduction == "mean" else loss.value
        return k.finish()

    def _group(self, first: Index, count: Index, added: list[Variable]) -> None:
        """The rows that count, from number `first` among those on."""
        k, width, panel = self.k, self.width, self.panel
        room, used = self.choice["panels"] * panel, k.let(ceil_div(count, panel))
        rows, self.wanted = k.scratch(room, "int64"), k.scratch(room, "int32")
        self.tops, self.picked = (k.scratch(room, self.dtype) for _ in range(2))
        self.rests, packed = k.scratch(room, "float64"), k.scratch(room * self.depth, self.dtype)
        for at in k.loop(room):
            self.wanted[at], self.tops[at] = constant(-1, "int32"), constant(-math.inf, self.dtype)
            self.rests[at], self.picked[at] = constant(0, "float64"), constant(0, self.dtype)
        seen = k.variable(as_expr(0) - first)
        for row in k.loop(self.rows):
            target, counts, _ = self.targets.read(row)
            for _ in k.when(counts & (seen.value >= 0) & (seen.value < count)):
                rows[seen.value], self.wanted[seen.value] = as_expr(row), target
            seen.add(cast(counts, "int64"))
        for n, vector in k.grid([used, self.choice["vectors"]]):
            lanes = panels.evenly(n * panel + vector * width, count, 1)
            target = Strided(packed, n * panel * self.depth + vector * width, [panel])
            source, depth = Strided(self.data, 0, [1]), self.depth
            panels.pack(k, source, lambda x: rows[lanes(x)] * depth, target, [depth], width)  # noqa: B023
        for number, size in k.runs(self.classes, self.choice["rows"]):
            self._classes(packed, used, k.let(number), size)
        for at in k.loop(count):
            chosen = cast(self.wanted[at], "int64")
            weight = k.let(
                self.class_weights[0][chosen] if self.class_weights else constant(1, self.dtype)
            )
            loss = k.let(self._loss(at) * cast(weight, "float64"))
            if self.loss.reduction == "none":
                self.output[rows[at]] = loss
            added[0].add(loss)
            added[1].add(cast(weight, "float64"))

    def _classes(self, packed: Memory, used: Index, first: Index, size: int) -> None:
        """A few classes against every panel."""
        k, width, depth, vectors = self.k, self.width, self.depth, self.choice["vectors"]
        source, start, strides = self.weights, first * depth, (depth, 1)
        if not self.by_class:
            source, start, strides = k.scratch(depth * size + width, self.dtype), 0, (1, size)
            for step in k.loop(depth):
                self.weights.prefetch(step * self.classes + first + 2 * self.weights.line, level=2)
                for at, lanes in k.vectors(size, width):
                    source[step * size + at] = self.weights.load(
                        step * self.classes + first + at, lanes
                    )
        later, pace = (first + size) * depth, ceil_div(size, used)
        ahead = [Lookahead.paced(k, self.weights, self.tile.unroll, later, pace)] * self.by_class
        logits = k.scratch(size * self.panel, self.dtype)
        rows = Source(source, start, spaced(size, strides[0]), [strides[1]])
        for n in k.loop(used):
            columns = Source(packed, n * depth * self.panel, spaced(vectors, width), [self.panel])
            sink = Sums(logits, 0, range(size), width, size * width)
            tile_product(k, self.tile, rows, columns, [depth], sink, ahead)
            for column in k.loop(vectors):
                self._absorb(
                    logits,
                    column * size * width,
                    k.let(n * self.panel + column * width),
                    first,
                    size,
                )

    def _absorb(self, logits: Memory, start: Index, at: Index, first: Index, size: int) -> None:
        k, width, whole = self.k, self.width, self.whole
        before, wanted = k.let(self.tops.load(at, whole)), k.let(self.wanted.load(at, whole))
        top, picked = k.variable(before), k.variable(self.picked.load(at, whole))
        for row in k.loop(size):
            offsets = [(first + row) * strides[1] for strides in self.epilogue.strides]
            logit = logits.load(start + row * width, whole)
            logit = k.let(self.epilogue.apply(logit, whole, offsets, [0] * len(offsets)))
            is_target = tirx.EQ(wanted, splat(cast(as_expr(first + row), "int32"), width))
            picked.set(tirx.Select(is_target, logit, picked.value))
            other = k.let(tirx.Select(is_target, like(logit, -math.inf), logit))
            logits[start + row * width] = other
            top.set(tirx.max(top.value, other))
        shift = k.let(vector_math.finite_or_zero(top.value))
        total = k.variable(like(shift, 0))
        for row in k.loop(size):
            total.add(vector_math.exp_nonpositive(logits.load(start + row * width, whole) - shift))
        decay = cast(k.let(vector_math.exp_nonpositive(before - shift)), "float64")
        self.rests[at] = self.rests.load(at, whole) * decay + cast(total.value, "float64")
        self.tops[at], self.picked[at] = top.value, picked.value

    def _loss(self, at: Index) -> Expr:
        k = self.k
        top, own = (k.let(cast(x[at], "float64")) for x in (self.tops, self.picked))
        gap, rest, one = k.let(top - own), k.let(self.rests[at]), constant(1, "float64")
        decay = k.let(tirx.exp(-tirx.abs(gap)))
        behind = k.let(
            gap + vector_math.log1p(vector_math.at_least(rest - one + decay, like(one, 0)))
        )
        loss = k.let(tirx.Select(gap > like(gap, 0), behind, vector_math.log1p(rest * decay)))
        return tirx.Select(own < like(own, math.inf), loss, like(own, math.nan))
