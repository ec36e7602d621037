"""Attention on tensor cores, with the scores in registers from one product to the next.

Each warp has queries of its own, so a softmax needs no barrier. The block's queries stay in shared
memory, and the next keys and values arrive while the current ones are multiplied.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from dataclasses import replace

from tvm import tirx

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Attention
from tvm_ext.schedules.common.attention import Labels
from tvm_ext.schedules.dsl import vector_math
from tvm_ext.schedules.dsl.builder import Memory, constant, like
from tvm_ext.schedules.dsl.index import Expr, Index, both, ceil_div, minimum, round_up
from tvm_ext.schedules.dsl.kernel import Choice, Kernel
from tvm_ext.schedules.gpu import ptx, tiled
from tvm_ext.schedules.gpu.attention_operands import Operands
from tvm_ext.schedules.gpu.builder import WARP, GpuBuilder, within
from tvm_ext.schedules.gpu.cores import formats
from tvm_ext.schedules.gpu.cores.copies import Copy, HeldCopy, Route, Staged, Way, copy
from tvm_ext.schedules.gpu.cores.sums import WarpSums
from tvm_ext.schedules.gpu.cores.tile import SIDE, WORDS, Tile
from tvm_ext.schedules.gpu.factors import Factor, Line

_MAX_DEPTH, _MAX_VALUES, _FEWEST_QUERIES = 256, 128, 16
_SHARING = 4  # the lanes that hold one row
# A block's queries in sixteens, with its warps; and its keys in a step, in sixteens.
_QUERIES, _KEYS = ((4, 4), (8, 4), (2, 2)), (4, 2, 1)
_MOST_SUMS = 160  # of a thread, counting each part of the scores


class _Plan:
    """The three factors, in the order of `Labels.terms`: queries, keys, values."""

    def __init__(self, problem: Attention, choice: Choice) -> None:
        self.labels = labels = Labels(problem)
        held_as = formats.FORMATS[choice["tensor_cores"]]
        queries, self.keys = SIDE * choice["rows"], SIDE * choice["columns"]
        groups = max(2, ceil_div(labels.nominal(labels.depth), held_as.group))
        groups = round_up(groups, 8) if groups > 4 else round_up(groups, 2)
        scores, warps = (queries, self.keys), choice["warps"]
        self.scoring = Tile(held_as, scores, groups, warps, 2, held_as.parts, has_whole_rows=True)
        spans = queries, round_up(labels.nominal(labels.value), SIDE)
        self.mixing = replace(self.scoring, spans=spans, groups=self.keys // held_as.group)
        self.places = [(replace(self.scoring, stages=1), 0), (self.scoring, 1), (self.mixing, 1)]
        self.routes = []
        for term, summed in zip(labels.terms, (labels.depth, labels.depth, labels.key)):
            size, along_depth = labels.sizes[term[-1]], term[-1] == summed
            is_aligned = term[-1] not in labels.batch and isinstance(size, int)
            is_aligned = is_aligned and labels.nominal(term[-1]) % held_as.group == 0
            is_shuffled = along_depth and summed == labels.key and held_as.each == 1
            way = Way.DIRECT if is_aligned and not is_shuffled else Way.HELD
            self.routes.append(Route(way, along_depth))

    @property
    def shared_bytes(self) -> int:
        pairs = zip(self.routes, self.places)
        return 4 * sum(x.buffers(tile) * x.slice_words(tile, side) for x, (tile, side) in pairs)

    @property
    def sums(self) -> int:
        columns = self.keys * self.scoring.format.parts + self.mixing.spans[1]
        return self.scoring.shares[0] * columns // WARP


def _format(problem: Attention, machine: Machine) -> int | None:
    """A softmax magnifies the errors of its scores, which two bfloat16 leave too large."""
    dtypes = {spec.dtype for spec in (*problem.scores.inputs, problem.mixing.inputs[1])}
    held_as = formats.chosen(dtypes.pop(), machine) if len(dtypes) == 1 else None
    if held_as == formats.SPLIT_BF16:
        return formats.chosen("float32", replace(machine, precision="split"))
    return held_as


def objection(problem: Attention, machine: Machine) -> str | None:
    labels = Labels(problem)
    if not labels.fits or 0 in labels.sizes.values():
        return "it needs one axis each of queries, keys, depth and values"
    limits = {labels.depth: _MAX_DEPTH, labels.value: _MAX_VALUES}
    if any(isinstance(labels.sizes[x], str) or labels.nominal(x) > n for x, n in limits.items()):
        return f"it needs static heads, of at most {_MAX_DEPTH} terms and {_MAX_VALUES} values"
    if labels.nominal(labels.query) < _FEWEST_QUERIES:
        return f"it needs {_FEWEST_QUERIES} queries or more"
    if not _format(problem, machine):
        return (
            f"this GPU's tensor cores do not suit these types with precision {machine.precision!r}"
        )
    return None if choices(problem, machine) else "its heads do not fit shared memory"


def choices(problem: Attention, machine: Machine) -> list[Choice]:
    """Those that leave room for a second block come first."""
    found: list[tuple[bool, Choice]] = []
    for (rows, warps), columns in itertools.product(_QUERIES, _KEYS):
        choice = {"rows": rows, "columns": columns, "warps": warps}
        plan = _Plan(problem, choice := choice | {"tensor_cores": _format(problem, machine) or 0})
        fits = plan.shared_bytes <= machine.dynamic_bytes and WARP * warps <= machine.threads
        if fits and plan.sums <= _MOST_SUMS:
            found.append((2 * plan.shared_bytes >= machine.generation.shared_bytes, choice))
    return [choice for _, choice in sorted(found, key=lambda entry: entry[0])]


class _Shares:
    """The exponentials of the scores, as the rows of the second product.

    A lane has the keys 2t and 2t + 1 of eight. That is one word of 16-bit values, as the
    instruction wants. For TF32 it wants t and t + 4, so the values are shuffled to match.
    """

    def __init__(self, k: GpuBuilder, thread: Index, plan: _Plan, scores: WarpSums) -> None:
        self._k, self._thread, self._scores, self._format = k, thread, scores, plan.mixing.format

    def fragment(self, corner: Index, tap: int, line: int, group: int) -> list[Expr]:
        each = self._format.each
        quarters = [(line // 8 + half, group + more) for more in (0, 1) for half in (0, 1)]
        values = [self._scores[row, each * n + m] for row, n in quarters for m in range(each)]
        return self._format.in_kernel(self._k, [self._k.let(x) for x in values])

    def values(self, corner: Index, tap: int, line: tuple[Index, int], word: Index) -> list[Expr]:
        k, each, count = self._k, self._format.each, len(self._scores.columns)
        row = k.scratch(count, "float32")  # which can be indexed at run time
        for n in range(count):
            row[n] = self._scores[line[1] // 8, n]
        lane = self._thread % WARP // _SHARING * _SHARING + word % WORDS
        return [ptx.value("from_lane", row[word // WORDS * each + n], lane) for n in range(each)]


def build(problem: Attention, machine: Machine, choice: Choice) -> Kernel:
    k, plan = tiled.builder(machine, choice), _Plan(problem, choice)
    io, keys = Operands(k, problem), plan.keys
    for thread, query, _ in io.blocks(*plan.mixing.spans, resident=1):
        copies = _copies(io, plan, thread, query)
        mixed, steps = WarpSums(k, thread, plan.mixing), k.let(ceil_div(io.size[problem.key], keys))
        queries = [k.let(minimum(query + x, io.size[plan.labels.query] - 1)) for x in mixed.rows]
        rows = [_Row(k) for _ in queries]

        def fetch(chosen: list[Copy], step: Index, is_held: bool) -> None:
            """Keys and values that pass through registers are too many to fetch ahead."""
            for each in (x for x in chosen if isinstance(x, HeldCopy) == is_held):
                each.fetch(step, step % 2)
                if isinstance(each, HeldCopy):
                    each.publish(step % 2)

        fetch(copies, 0, False)
        fetch(copies[:1], 0, True)
        for step in k.rolled(k.index(steps)):
            fetch(copies[1:], step, True)
            ptx.call(k, "commit_copies")
            ptx.wait_for_copies(k, 0)
            k.barrier()
            for _ in k.when(step + 1 < steps):
                fetch(copies[1:], k.let(step + 1), False)
            scores, buffer = WarpSums(k, thread, plan.scoring), k.let(step % 2)
            scores.add_product([Staged(copies[0], 0), Staged(copies[1], buffer)])
            for r, row in enumerate(rows):
                own = [k.index(k.let(step * keys + x)) for x in scores.columns]
                masked = [_masked(io, queries[r], x, scores[r, c], keys) for c, x in enumerate(own)]
                shares, decay = row.add(thread, masked)
                for c, share in enumerate(shares):
                    scores[r, c] = share
                for c in range(len(mixed.columns)):
                    mixed[r, c] = mixed[r, c] * decay
            mixed.add_product([_Shares(k, thread, plan, scores), Staged(copies[2], buffer)])
        totals = k.reduce(thread, _SHARING, [row.total.value for row in rows], operator.add)
        scales = [k.let(like(total, 1) / total) for total in totals]
        for r, c in mixed.pairs:
            io.write(query + mixed.rows[r], mixed.columns[c], mixed[r, c] * scales[r], totals[r])
    return Kernel(k.finish())


class _Row:
    """A query's running maximum, and the lane's part of its sum of exponentials."""

    def __init__(self, k: GpuBuilder) -> None:
        self._k, self._top = k, k.variable(constant(-math.inf, "float32"))
        self.total = k.variable(constant(0, "float32"))

    def add(self, thread: Index, scores: list[Expr]) -> tuple[list[Expr], Expr]:
        """Their exponentials, and the factor by which the earlier ones shrank."""
        k = self._k
        own = functools.reduce(lambda a, b: k.let(tirx.max(a, b)), scores, self._top.value)
        (highest,) = k.reduce(thread, _SHARING, [own], tirx.max)
        shift = k.let(vector_math.finite_or_zero(highest))
        decay, *terms = (k.let(ptx.quick_exp(x - shift)) for x in (self._top.value, *scores))
        self._top.set(highest)
        self.total.set(sum(terms, self.total.value * decay))
        return terms, decay


def _masked(io: Operands, query: Index, key: Index, score: Expr, tile: int) -> Expr:
    """A key past the end reads the last one's masks, which needs no branch."""
    count = io.size[io.labels.key]
    if (exists := within(key, count, tile)) is True:
        return io.k.let(io.masked(query, key, score))
    masked = io.k.let(io.masked(query, io.k.let(minimum(key, count - 1)), score))
    return io.k.let(tirx.Select(exists, masked, like(masked, -math.inf)))


def _copies(io: Operands, plan: _Plan, thread: Index, query: Index) -> list[Copy]:
    k, labels, keys = io.k, plan.labels, plan.keys
    depth = plan.scoring.groups * plan.scoring.format.group

    def of_query(line: Index, step: Index, offset: Index) -> dict[str, Index]:
        return {labels.query: line, labels.depth: offset}

    def of_key(line: Index, step: Index, offset: Index) -> dict[str, Index]:
        return {labels.key: step * keys + line, labels.depth: offset}

    def of_value(line: Index, step: Index, offset: Index) -> dict[str, Index]:
        if plan.mixing.format.each == 1:
            offset = offset // 8 * 8 + offset % 4 * 2 + offset % 8 // 4
        return {labels.value: line, labels.key: step * keys + offset}

    def factor(n: int, memory: Memory, total: Index, place: Callable[..., dict]) -> Factor:
        def element(line: Index, exists: Expr, step: Index, offset: Index) -> tuple[Index, Expr]:
            at = place(line, step, offset)
            for label, tile in (
                x for x in ((labels.key, keys), (labels.depth, depth)) if x[0] in at
            ):
                exists = both(exists, within(k.index(at[label]), io.size[label], tile))
            return io.offset(labels.terms[n], at), exists

        def line(index: Index, exists: Expr) -> Line:
            return lambda step: functools.partial(element, index, exists, step)

        route = plan.routes[n]
        return Factor(memory, total, line, route.along_depth, is_aligned=route.way is Way.DIRECT)

    factors = [
        factor(0, io.queries, io.size[labels.query], of_query),
        factor(1, io.keys, keys, of_key),
        factor(2, io.values, io.size[labels.value], of_value),
    ]
    return [copy(k, thread, *at, x, n) for at, x, n in zip(plan.places, factors, (query, 0, 0))]
