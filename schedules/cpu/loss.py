"""Negative log-likelihood and cross-entropy in one parallel pass; no log-probability is written.

Blocks are summed in float32 lanes, and blocks' sums in float64, in an order that does not depend
on the number of threads.
"""

import operator

from tvm import tirx

from tvm_ext.hardware.costs import THREADING_CYCLES
from tvm_ext.hardware.machine import Machine, item_bytes
from tvm_ext.problems import Loss, accumulator_dtype
from tvm_ext.schedules.cpu.log_sum_exp import Block, Scores
from tvm_ext.schedules.cpu.micro.registers import across_lanes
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
from tvm_ext.schedules.dsl.failure import bad_target, fail
from tvm_ext.schedules.dsl.index import Expr, Index, as_expr, is_const, minimum, product
from tvm_ext.schedules.dsl.kernel import Choice, Kernel

# Raising an error returns without freeing scratch, so all scratch outside the threads must fit the
# stack's 1 KiB: the partial sums, and the blocks of a problem too small for threads.
PARTS = 120
_UNTHREADED_POSITIONS = 96
# So many bytes of scores are still in the shared cache from the layer that wrote them. Picking one
# from there costs only as much as reading so many in order.
CACHED_BYTES, CACHED_SWEEP = 16 << 20, 8


def build(problem: Loss, machine: Machine, choice: Choice) -> Kernel:
    return _LossKernel(problem, machine, choice).build()


class Targets:
    def __init__(self, k: Builder, problem: Loss, memory: Memory) -> None:
        self._k, self._problem, self._memory = k, problem, memory
        self._classes = k.size(problem.scores.shape[1])

    def read(self, position: Index) -> tuple[Expr, Expr, Expr]:
        """A target, whether it counts, and whether it is an error."""
        ignore = self._problem.ignore_index
        target = self._k.let(cast(self._memory[position], "int64"))
        in_range = cast(target, "uint64") < cast(as_expr(self._classes), "uint64")
        if ignore is None:
            return target, in_range, tirx.Not(in_range)
        wanted = target != as_expr(ignore)
        return target, in_range & wanted, tirx.Not(in_range) & wanted

    def refuse_invalid(self) -> None:
        """Raises an error that names the first target out of range, if there is one."""
        k, problem = self._k, self._problem
        for position in k.loop(product(k.sizes(problem.inputs[1].shape))):
            target, _, is_error = self.read(position)
            for _ in k.when(is_error):
                fail(k, bad_target(problem.node, target, position, self._classes))


class _LossKernel:
    def __init__(self, problem: Loss, machine: Machine, choice: Choice) -> None:
        self.problem = problem
        self.k = k = Builder()
        self.dtype = accumulator_dtype(problem.scores.dtype)
        self.width = machine.lanes(self.dtype)
        source, targets, *self.weights = (k.parameter("input", spec) for spec in problem.inputs)
        self.targets = Targets(k, problem, targets)
        self.output = k.parameter("output", problem.output)
        work = product(k.sizes(problem.work))
        is_large = not isinstance(work, int) or work > THREADING_CYCLES
        self.threaded = bool(choice.get("threaded", is_large))
        limit = choice["positions"] if self.threaded else _UNTHREADED_POSITIONS
        self.scores = Scores(k, source, k.sizes(problem.scores.shape), 1, self.width, limit)
        classes, self.sweep_classes = self.scores.classes, choice["sweep"]
        # After a log-softmax the scores are in cache, where picking them one by one is quick.
        self.may_sweep: bool | Expr = (
            not problem.from_logits
            and is_const(self.scores.step, 1)
            and isinstance(classes, int)
            and classes < self.sweep_classes
        )
        size = product(k.sizes(problem.scores.shape)) * item_bytes(problem.scores.dtype)
        if self.may_sweep and classes >= CACHED_SWEEP and not isinstance(size, int):
            self.may_sweep = size > CACHED_BYTES

    def build(self) -> Kernel:
        k, scores, problem = self.k, self.scores, self.problem
        for _ in k.when(scores.classes < 1):
            fail(k, [problem.node, ": the scores have no classes"])
        totals = [k.scratch(PARTS, "float64") for _ in range(2)]
        invalid = k.scratch(PARTS, "int64")
        parts = k.let(minimum(scores.blocks, PARTS))
        for (part,) in k.parallel([parts], self.threaded):
            sums, flag = [k.variable(constant(0, "float64")) for _ in totals], k.variable(0)
            first, end = (k.let(scores.blocks * (part + n) // parts) for n in (0, 1))
            for number in k.loop(end - first):
                self._block(scores.block(first + number), sums, flag)
            for total, value in zip(totals, sums):
                total[part] = value.value
            invalid[part] = flag.value
        loss, weight = (k.variable(constant(0, "float64")) for _ in totals)
        flag = k.variable(0)
        for part in k.loop(parts):
            loss.add(totals[0][part])
            weight.add(totals[1][part])
            flag.add(invalid[part])
        for _ in k.when(flag.value > 0):
            self.targets.refuse_invalid()
        if problem.reduction != "none":
            self.output[0] = (
                loss.value / weight.value if problem.reduction == "mean" else loss.value
            )
        return Kernel(k.finish())

    def _gather(self, block: Block, flag: Variable) -> tuple[Memory, Memory, Memory]:
        """For each position: its target's score, 1 or 0 as it counts or not, and its weight."""
        k, scores = self.k, self.scores
        picked, kept = (k.scratch(scores.capacity, self.dtype) for _ in range(2))
        weights = k.scratch(scores.capacity, self.dtype) if self.weights else kept
        classes = k.scratch(scores.capacity, "int32")

        def pick(n: Index, chosen: Expr) -> None:
            picked[n] = scores.memory[block.offset + n * scores.step + chosen * scores.stride]

        for may_sweep in k.branches(self.may_sweep):
            # One loop, so that reading the targets overlaps the wait for their scores.
            for n in k.loop(block.count):
                target, counts, is_error = self.targets.read(block.first + n)
                chosen = k.let(tirx.Select(counts, target, like(target, 0)))
                kept[n] = cast(counts, self.dtype)
                flag.add(cast(is_error, "int64"))
                if self.weights:
                    weights[n] = self.weights[0][chosen]
                if may_sweep:
                    classes[n] = chosen
                else:
                    pick(n, chosen)
            if may_sweep:
                for scattered in k.branches(self._is_scattered(classes, block.count)):
                    if scattered:
                        self._pick_by_sweeping(block, classes, picked)
                        continue
                    for n in k.loop(block.count):
                        pick(n, cast(classes[n], "int64"))
        return picked, kept, weights

    def _is_scattered(self, classes: Memory, count: Index) -> Expr:
        """Whether neighbours' targets differ so often that most cache lines hold a picked score."""
        changes = self.k.variable(constant(0, "int32"))
        for n in self.k.loop(count - 1):
            changes.add(cast(tirx.NE(classes[n], classes[n + 1]), "int32"))
        return cast(changes.value, "int64") * self.sweep_classes > count * self.scores.classes

    def _pick_by_sweeping(self, block: Block, classes: Memory, picked: Memory) -> None:
        """Reading every score in order can be several times quicker than missing on half."""
        whole = Lanes(self.width)
        for at, first, scores in self.scores.sweep(block, ahead=block.count):
            wanted, chosen = self.k.let(classes.load(at, whole)), picked.load(at, whole)
            for n, score in enumerate(scores):
                number = splat(cast(as_expr(first + n), "int32"), self.width)
                chosen = self.k.let(tirx.Select(tirx.EQ(wanted, number), score, chosen))
            picked[at] = chosen

    def _block(self, block: Block, sums: list[Variable], flag: Variable) -> None:
        k, problem, whole = self.k, self.problem, Lanes(self.width)
        normaliser = self.scores.normalise(block, self.dtype) if problem.from_logits else None
        picked, kept, weights = self._gather(block, flag)
        zero = constant(0, self.dtype, self.width)
        partial = [k.variable(zero) for _ in sums]
        for at, lanes in k.vectors(block.count, self.width):
            loss = picked.load(at, whole) * like(zero, -1)
            if normaliser:
                top, rest = (side.load(at, whole) for side in normaliser)
                loss = k.let(top + loss) + vector_math.log1p(rest)
            # Selecting, unlike multiplying by zero, hides a NaN at an ignored position.
            counts = k.let(lanes.keep(kept.load(at, whole), 0) > zero)
            weight = k.let(tirx.Select(counts, weights.load(at, whole), zero))
            loss = k.let(tirx.Select(counts, loss * weight, zero))
            if problem.reduction == "none":
                self.output.store(block.first + at, loss, lanes)
            else:
                partial[0].add(loss)
                partial[1].add(weight)
        for total, lanes_sum in zip(sums, partial):
            total.add(cast(across_lanes(k, lanes_sum.value, operator.add), "float64"))
