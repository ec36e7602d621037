"""The kernel for element-wise steps that no other kernel absorbs. Each value is computed once."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tvm import tirx

from tvm_ext.hardware.costs import THREADING_CYCLES
from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Elementwise, Map, Primitive, Size, Step, View
from tvm_ext.schedules.common import elementwise
from tvm_ext.schedules.cpu.sinks.output import Strided
from tvm_ext.schedules.dsl.builder import SCALAR, Builder, Lanes, Worker
from tvm_ext.schedules.dsl.index import (
    Expr,
    Index,
    as_expr,
    ceil_div,
    dot,
    is_const,
    product,
    row_major_strides,
)
from tvm_ext.schedules.dsl.kernel import Choice
from tvm_ext.schedules.dsl.parts import ONLY_CALLS, shared
from tvm_ext.schedules.gpu import wide
from tvm_ext.schedules.gpu.builder import GpuBuilder, within
from tvm_ext.schedules.portable.map_steps import Steps

_CHUNK = 2048  # elements of the innermost axis in one work item
_SHORT = 64  # a static row under this length gets code of its own
_ASSUMED_SIZE = 128
# Cycles that one element takes, with vectors.
_CHEAP_CYCLES, _COSTLY_CYCLES = 0.25, 1.5
_VECTOR_STEPS = (*elementwise.CHEAP, *elementwise.COSTLY, *elementwise.PERIODIC, elementwise.ROUND)
_VECTOR_TYPES = {"float32", "int8", "uint8"}


class _Axis(NamedTuple):
    """Neighbouring axes that every view steps through as if they were one."""

    sizes: tuple[Size, ...]
    innermost: int


def build(problem: Map, machine: Machine, choice: Choice | None = None) -> tirx.PrimFunc:
    k = GpuBuilder(machine) if machine.is_gpu else Builder(choice)
    kernel = _Kernel(k, problem, machine)
    if isinstance(k, GpuBuilder):
        _on_gpu(k, problem, kernel)
        return k.finish()
    for worker in _workers(k, problem):
        _share(k, worker, problem, kernel.tensors(), kernel.extents, machine)
    return k.finish().with_attr(ONLY_CALLS, True)


def concatenation(problem: Primitive, machine: Machine, choice: Choice) -> tirx.PrimFunc:
    """For a CPU: a map of each input into its part of the output's rows."""
    k, axis, spec = Builder(), problem["axis"], problem.output
    inputs, output = [k.parameter("part", x) for x in problem.inputs], k.parameter("output", spec)
    whole = View(spec.shape, spec.dtype, (), ())
    copy = Map(Elementwise((Step("astype", (("operand", 0),), spec.dtype),), (whole,)), spec)
    rows, pitch = (k.let(product(k.sizes(x))) for x in (spec.shape[:axis], spec.shape[axis:]))
    for worker in _workers(k, copy):
        start: Index = 0
        for memory, part in zip(inputs, problem.inputs):
            length = k.let(product(k.sizes(part.shape[axis:])))
            tensors = [Strided(memory, 0, [length, 1]), Strided(output, start, [pitch, 1])]
            _share(k, worker, copy, tensors, [rows, length], machine)
            start = k.let(start + length)
    return k.finish().with_attr(ONLY_CALLS, True)


def _workers(k: Builder, problem: Map) -> Iterator[Worker]:
    for threaded in k.branches(_is_worth_threads(k, problem)):
        yield from k.workers(threaded)


def _share(
    k: Builder,
    worker: Worker,
    problem: Map,
    tensors: Sequence[Strided],
    extents: Sequence[Index],
    machine: Machine,
) -> None:
    """A worker's part of a grid. Maps that differ only in their long sizes share its loop."""
    *outer, length = extents
    is_short = isinstance(length, int) and (length < _SHORT or (len(outer) > 0 and length < _CHUNK))
    extents = [*map(as_expr, outer[:1]), *outer[1:], length if is_short else as_expr(length)]
    total = k.let(product([*outer, ceil_div(length, _CHUNK)]))
    share = [as_expr(total * (worker.number + n) // worker.total) for n in (0, 1)]
    program, tensors = Elementwise(problem.program.steps), [x.as_arguments() for x in tensors]
    _chunks(k, program, tensors, extents, share, _width(problem, machine))


@shared
def _chunks(
    k: Builder,
    program: Elementwise,
    tensors: Sequence[Strided],
    extents: Sequence[Index],
    share: Sequence[Index],
    width: int,
) -> None:
    """The pieces of rows from the first of `share` to just before the second."""
    *outer, length = extents
    for item in k.loop(share[1] - share[0]):
        *place, chunk = k.unravel(k.let(share[0] + item), [*outer, ceil_div(length, _CHUNK)])
        *views, output = (x.at(k, [*place, chunk * _CHUNK]) for x in tensors)
        for at, lanes in k.vectors(k.piece(length, _CHUNK, chunk * _CHUNK), width):
            values = [k.let(x.load(y + at * z[-1], lanes, z[-1])) for x, y, z in views]
            result = Steps(k, "llvm").result(program, values, lanes)
            output.memory.store(output.start + at, result, lanes)


def _on_gpu(k: GpuBuilder, problem: Map, kernel: "_Kernel") -> None:
    """A thread takes 16 bytes where every tensor allows that, and else one element."""
    *outer, length = kernel.extents
    count = wide.count(k, problem.output.dtype)
    if not kernel.is_aligned(count):
        count = 1
    extents = [*outer, k.let(ceil_div(length, count))]
    for item in k.each(product(extents)):
        *place, number = k.unravel(item, extents)
        first = k.let(number * count)
        for is_whole in k.branches(count > 1 and within(first + count - 1, length, count)):
            if is_whole:
                kernel.compute_wide(k, [*place, first], count)
                continue
            for n in k.loop(k.piece(length, count, first) if count > 1 else 1):
                kernel.compute([*place, first + n], SCALAR)


def _width(problem: Map, machine: Machine) -> int:
    """Floats, and the bytes that they are quantised to, get vectors. LLVM finds them for others."""
    dtypes = {problem.output.dtype, *(view.dtype for view in problem.views)}
    is_known = all(
        x.dtype in _VECTOR_TYPES
        if x.op == "astype"
        else x.dtype == "float32" and x.op in _VECTOR_STEPS
        for x in problem.program.steps
    )
    if (
        not is_known
        or not dtypes <= _VECTOR_TYPES
        or any(x.steps[-1:] > (1,) for x in problem.views)
    ):
        return 1
    return machine.lanes("float32") * (1 if dtypes == {"float32"} else 2)


def _is_worth_threads(k: Builder, problem: Map) -> bool | Expr:
    """Deciding at run time takes a second copy of the loop, so it is kept for doubtful shapes."""
    is_cheap = (x.op in elementwise.CHEAP or "float" not in x.dtype for x in problem.program.steps)
    cycles = sum(_CHEAP_CYCLES if cheap else _COSTLY_CYCLES for cheap in is_cheap)
    least = int(THREADING_CYCLES / (cycles + _CHEAP_CYCLES * len(problem.views)))
    shape = problem.output.shape
    static = math.prod(size for size in shape if isinstance(size, int))
    if all(isinstance(size, int) for size in shape):
        return static >= least
    return static * _ASSUMED_SIZE >= least or product(k.sizes(shape)) >= least


def _axes(problem: Map) -> list[_Axis]:
    shape, axes = problem.output.shape, list[_Axis]()

    def continues(outer: int, inner: int) -> bool:
        for view in problem.views:
            between = view.shape[outer + 1 : inner + 1] == shape[outer + 1 : inner + 1]
            steps = view.steps[outer], view.steps[inner]
            if steps != (0, 0) and not (steps == (1, 1) and between):
                return False
        return True

    for n, size in enumerate(shape):
        if size == 1:
            continue
        joined = axes.pop().sizes if axes and continues(axes[-1].innermost, n) else ()
        axes.append(_Axis((*joined, size), n))
    return axes


class _Kernel:
    def __init__(self, k: Builder, problem: Map, machine: Machine) -> None:
        self._k, self._problem, self._steps = k, problem, Steps(k, machine.kind)
        specs = [*problem.views, problem.output]
        *self._inputs, self._output = map(self._steps.parameter, specs)
        axes = _axes(problem)
        self.extents = [k.let(product(k.sizes(axis.sizes))) for axis in axes] or [1]
        self._origins, self._strides = [], []
        for view in problem.views:
            origin, strides = elementwise.addressing(k, view)
            self._origins.append(origin)
            self._strides.append([k.let(strides[x.innermost]) for x in axes] or [0])

    def tensors(self) -> list[Strided]:
        """The views and last the output, on the grid of `extents`."""
        views = map(Strided, self._inputs, self._origins, self._strides)
        return [*views, Strided(self._output, 0, row_major_strides(self.extents))]

    def is_aligned(self, count: int) -> bool:
        """Whether each view is one value along the innermost axis, or lies like the output."""

        def divides(size: Index) -> bool:
            return isinstance(size, int) and size % count == 0

        for view, origin, strides in zip(self._problem.views, self._origins, self._strides):
            is_alike = view.dtype == self._problem.output.dtype and is_const(strides[-1], 1)
            # An outer stride is a multiple of the innermost size.
            is_even = divides(origin) and (len(strides) == 1 or divides(view.shape[-1]))
            if not is_const(strides[-1], 0) and not (is_alike and is_even):
                return False
        return len(self.extents) == 1 or divides(self.extents[-1])

    def compute_wide(self, k: GpuBuilder, place: Sequence[Index], count: int) -> None:
        loaded = []
        for memory, origin, strides in zip(self._inputs, self._origins, self._strides):
            offset = k.index(origin + dot(place, strides))
            is_single = is_const(strides[-1], 0)
            loaded.append(
                [k.let(memory[offset])] * count if is_single else wide.load(k, memory, offset)
            )
        results = [
            self._steps.result(self._problem.program, [k.let(x[n]) for x in loaded], SCALAR)
            for n in range(count)
        ]
        wide.store(k, self._output, dot(place, row_major_strides(self.extents)), results)

    def compute(self, place: Sequence[Index], lanes: Lanes) -> None:
        k, problem, values = self._k, self._problem, []
        for memory, origin, strides, view in zip(
            self._inputs, self._origins, self._strides, problem.views
        ):
            offset = k.index(origin + dot(place, strides))
            values.append(k.let(self._steps.load(memory, view.dtype, offset, lanes, strides[-1])))
        result = self._steps.result(problem.program, values, lanes)
        offset = k.index(dot(place, row_major_strides(self.extents)))
        self._steps.store(self._output, problem.output.dtype, offset, result, lanes)
