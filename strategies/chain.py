"""The kernel of a chain, whose layers come from their own tables, and what a chain saves."""

import dataclasses
import functools
import math
from collections.abc import Sequence

from tvm_ext.hardware.machine import Machine, item_bytes
from tvm_ext.problems import Chain, Contraction, Convolution, Map, Size, nominal
from tvm_ext.schedules.cpu import chain, rows
from tvm_ext.schedules.cpu.chain import Link
from tvm_ext.schedules.dsl.index import ceil_div
from tvm_ext.schedules.dsl.kernel import Choice, Kernel
from tvm_ext.schedules.portable import maps
from tvm_ext.strategies import table
from tvm_ext.strategies.table import Implementation

_ASSUMED_SIDE = 128  # of an image
_LONE_BYTES = 1 << 18  # of weights, which one thread reads as soon as several would
_ASSUMED_ELEMENTS = 1 << 20  # in the largest tensor, if its rows are symbolic


def _cuts(problem: Chain) -> list[rows.Cut]:
    return [cut for stage in problem.stages if (cut := _cut(stage.problem, problem.axis))]


_cut = functools.lru_cache(1024)(rows.cut)


@functools.lru_cache(256)
def _link(
    cut: rows.Cut, name: str, tuned: tuple[tuple[str, int], ...], machine: Machine, is_output: bool
) -> Link:
    alone, problem = dataclasses.replace(machine, cores=1), cut.problem
    if isinstance(problem, Map):
        return Link(cut, Kernel(maps.build(problem, alone, {"threaded": 0})))
    entry = table.find(problem.operator, name, alone)
    if entry.condition(problem, alone):
        entry = table.select(problem, alone, off=["winograd"]).implementation
    recorded = table.offered(entry, problem, alone, dict(tuned)) if tuned else None
    choice = {**(recorded or entry.choices(problem, alone)[0]), "threaded": 0}
    choice |= {"fetch": int(is_output)} if "fetch" in choice else {}
    return Link(cut, table.kernel(entry, problem, alone, choice)[0])


def _build(problem: Chain, machine: Machine, choice: Choice) -> Kernel:
    pairs = enumerate(zip(_cuts(problem), problem.stages))
    links = [
        _link(cut, x.implementation, x.tuned, machine, n in problem.results)
        for n, (cut, x) in pairs
    ]
    rates = rows.rates(problem, [link.cut for link in links])[len(problem.inputs) :]
    work = sum(_work(x.cut, problem.axis) * x.kernel.work_share * n for x, n in zip(links, rates))
    last, row = problem.results[0], problem.output.shape[problem.axis + 1 :]
    share = work / (rates[last] * _elements(row))
    return dataclasses.replace(chain.build(problem, links, choice), work_share=share)


def _choices(problem: Chain, machine: Machine) -> list[Choice]:
    return [{"kilobytes": int(machine.l2_bytes * machine.core.chain.cache_share) >> 10}]


def saving(problem: Chain, machine: Machine) -> float:
    """The cycles of one core that are saved against the same layers apart."""
    cuts, costs, axis, count = _cuts(problem), machine.core.chain, problem.axis, len(problem.inputs)
    if not (rates := rows.rates(problem, cuts)):
        return -math.inf
    specs = [*problem.inputs, *(stage.output for stage in problem.stages)]
    # The bytes of each value in a unit of work, and how many units each core has.
    sizes = [4 * rate * _elements(x.shape[axis + 1 :]) for rate, x in zip(rates, specs)]
    shape = problem.stages[0].output.shape
    units = nominal(shape[axis], 0) / rates[count] or 4 * _ASSUMED_ELEMENTS / max(sizes)
    units *= math.prod(nominal(size, 1) for size in shape[:axis]) / machine.cores
    reads, weights, twice = [0] * len(specs), 0, 0.0
    for n, (stage, cut) in enumerate(zip(problem.stages, cuts)):
        for position, source in enumerate(stage.sources):
            reads[source] += position in cut.by_rows
            if position not in cut.by_image:
                weights += _elements(specs[source].shape) * item_bytes(specs[source].dtype)
        # At the ends of a thread's run, all earlier layers compute what this one's halo reads.
        earlier = sum(_work(x, axis) * r for x, r in zip(cuts[:n], rates[count:]))
        twice += (
            earlier / (4 * machine.lanes("float32")) * cut.halo / max(1, rates[stage.sources[0]])
        )
    # A write first reads its line, and an input is still read once.
    passes = [max(n - 1, 0) for n in reads[:count]]
    passes += [
        n + (0 if x in problem.results else 2) * bool(n) for x, n in enumerate(reads[count:])
    ]
    far = sum(n * size for n, size in zip(passes, sizes) if 2 * units * size > machine.l2_bytes)
    held = sum(size for n, size in zip(reads[count:], sizes[count:]) if n)
    tiles = ceil_div(
        math.ceil(units), max(1, (_choices(problem, machine)[0]["kilobytes"] << 10) // max(held, 1))
    )
    # With one row, as in a step of decoding, a chain would leave all the weights to one thread.
    may_be_alone = axis == len(shape) - 2 and nominal(shape[axis], 1) < 4 * machine.cores
    has_products = any(isinstance(cut.problem, Contraction) for cut in cuts)
    if held > machine.l2_bytes or (may_be_alone and has_products and weights > _LONE_BYTES):
        return -math.inf
    again = weights * (weights > machine.l2_bytes * (1 - costs.cache_share) / 2)
    each_tile = len(cuts) * costs.call + again * costs.weight_again
    return float(units * far * costs.byte_from_afar - tiles * each_tile - twice)


def _elements(shape: Sequence[Size]) -> int:
    return math.prod(nominal(size, _ASSUMED_SIDE) for size in shape)


def _work(cut: rows.Cut, axis: int) -> float:
    """The operations for one row."""
    problem = cut.problem
    if not isinstance(problem, Convolution | Contraction):
        return _elements(problem.output.shape[axis + 1 :])
    return _elements(problem.work) / _ASSUMED_SIDE / cut.up


IMPLEMENTATIONS = [Implementation("chain", "rows", _build, priority=10, choices=_choices)]
