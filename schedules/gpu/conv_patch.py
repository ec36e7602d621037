"""Convolution with a thread for each small patch of outputs, and every tap written out.

A patch holds whole strides, so which input meets which tap is known when compiling. A thread then
loads each input and weight once, and all its loads are on their way together. It suits depthwise
layers, and others with few channels.
"""

import itertools
import math
from collections.abc import Sequence

from tvm_ext.hardware.machine import Machine, item_bytes
from tvm_ext.problems import Convolution, accumulator_dtype, nominal
from tvm_ext.schedules.dsl.builder import Variable, constant
from tvm_ext.schedules.dsl.index import Expr, Index, both, ceil_div, dot, product
from tvm_ext.schedules.dsl.kernel import Choice, Kernel
from tvm_ext.schedules.gpu import wide
from tvm_ext.schedules.gpu.builder import GpuBuilder, within
from tvm_ext.schedules.gpu.conv_operands import Operands
from tvm_ext.schedules.gpu.conv_plan import Axis

_MOST_SUMS, _MOST_TERMS = 32, 400  # of a thread, and of each of its input channels
_LENGTHS, _CHANNELS = (1, 2, 4, 8), (1, 2, 3, 4, 8)
_ASSUMED_LENGTH = {1: 4096, 2: 128, 3: 32}
# In instructions of a thread.
_LOAD, _STORE, _START = 3, 6, 60

Term = tuple[int, int, int]  # along one axis: an output of the patch, a kernel element, an input


def _terms(axis: Axis, positions: int) -> list[Term]:
    return [
        (q * axis.phases + phase, element, q * axis.step + offset)
        for q in range(positions)
        for phase, taps in enumerate(axis.taps)
        for element, offset in taps
    ]


def _patch(problem: Convolution, choice: Choice) -> list[tuple[Axis, int]]:
    """Each axis, with the patch's positions along it."""
    rank = len(problem.kernel)
    positions = [*[1] * rank, choice["height"], choice["width"]][-rank:]
    return [(Axis.of(problem, n, False), count) for n, count in enumerate(positions)]


def estimates(problem: Convolution, machine: Machine) -> list[tuple[float, Choice]]:
    """Nothing if even one stride has too many taps."""
    found: list[tuple[float, Choice]] = []
    rank, filling = len(problem.kernel), 2 * machine.cores * machine.threads
    sizes = [max(1, nominal(size, _ASSUMED_LENGTH[rank])) for size in problem.out_size]
    for count, height, width in itertools.product(_CHANNELS, _LENGTHS[: rank**2], _LENGTHS):
        choice = {"channels": count, "height": height, "width": width}
        patch = _patch(problem, choice)
        spans, lists = [x.phases * n for x, n in patch], [_terms(*x) for x in patch]
        sums, terms = count * math.prod(spans), count * math.prod(map(len, lists))
        if problem.group_outputs % count or sums > _MOST_SUMS or terms > _MOST_TERMS:
            continue
        inputs = math.prod(len({x for _, _, x in each}) for each in lists)
        # A warp's access takes a turn for each 128 bytes that it is spread over.
        spread, stored = (
            n * item_bytes(problem.dtype) / 4 for n in (width * patch[-1][0].step, spans[-1])
        )
        loads = inputs * max(1, spread) + count * math.prod(problem.kernel)
        run = _run(wide.most(machine, problem.dtype), problem.out_size[-1], spans[-1])
        each = problem.group_inputs * (terms + _LOAD * loads) + _START
        each += _STORE * sums / run * max(1, stored / 2)
        threads = nominal(problem.batch, 1) * problem.out_channels // count
        threads *= math.prod(map(ceil_div, sizes, spans))
        found.append((each * (threads + filling), choice))
    return sorted(found, key=lambda entry: entry[0])


def _run(most: int, length: Index | str, span: int) -> int:
    """The outputs of one store."""
    return most if isinstance(length, int) and length % most == 0 == span % most else 1


def build(problem: Convolution, machine: Machine, choice: Choice) -> Kernel:
    k, count, patch = GpuBuilder(machine), choice["channels"], _patch(problem, choice)
    io, spans = Operands(k, problem, problem.inputs[1], ()), [x.phases * n for x, n in patch]
    run = _run(wide.count(k, problem.dtype), io.out_sizes[-1], spans[-1])
    grid = [k.size(problem.batch), problem.groups, problem.group_outputs // count]
    grid += [k.let(ceil_div(*x)) for x in zip(io.out_sizes, spans)]
    for item in k.each(product(grid)):
        batch, group, part, *place = k.unravel(item, grid)
        sums = _sums(io, (batch, group, part * count), count, patch, place)
        corner = [k.let(n * span) for n, span in zip(place, spans)]
        for (channel, *at), _ in (x for x in sums.items() if x[0][-1] % run == 0):
            exists = True
            for first, n, size, span in zip(corner, at, io.out_sizes, spans):
                exists = both(exists, n == 0 or within(k.index(first + n), size, span))
            for _ in k.when(exists):
                owned = [(*at[:-1], at[-1] + n) for n in range(run)]
                start = [batch, group * problem.group_outputs + part * count + channel]
                places = [io.locate([*start, *map(sum, zip(corner, x))]) for x in owned]
                io.write_run(places, [sums[(channel, *x)].value for x in owned])
    return Kernel(k.finish())


def _sums(
    io: Operands,
    start: tuple[Index, ...],
    count: int,
    patch: Sequence[tuple[Axis, int]],
    place: Sequence[Index],
) -> dict[tuple[int, ...], Variable]:
    """By channel and output. `start` is the image, the group and the first channel within that."""
    k, problem, (batch, group, first) = io.k, io.problem, start
    zero, lists = constant(0, accumulator_dtype(problem.dtype)), [_terms(*x) for x in patch]
    outputs = itertools.product(range(count), *(range(x.phases * n) for x, n in patch))
    sums = {key: k.variable(zero) for key in outputs}
    origin = [k.let(q * n * axis.step) for q, (axis, n) in zip(place, patch)]
    inside = [
        {x: k.is_below(at + x, size) for _, _, x in terms}
        for at, terms, size in zip(origin, lists, io.in_sizes)
    ]
    corner, (source_step, target_step), kernel_strides = io.filters(group, first)
    for source in k.loop(problem.group_inputs):
        channel = group * problem.group_inputs + source
        data = k.let(dot([batch, channel, *origin], io.in_strides))
        inputs = {}
        for at in itertools.product(*inside):
            exists: Expr = True
            for conditions, x in zip(inside, at):
                exists = both(exists, conditions[x])
            inputs[at] = k.let(io.read(data + dot(at, io.in_strides[2:]), exists))
        filters, weights = k.let(corner + source * source_step), {}
        for n, combined in itertools.product(range(count), itertools.product(*lists)):
            output, elements, at = zip(*combined)
            if (offset := n * target_step + dot(elements, kernel_strides)) not in weights:
                weights[offset] = k.let(io.weights[filters + offset])
            sums[(n, *output)].add(inputs[at] * weights[offset])
    return sums
