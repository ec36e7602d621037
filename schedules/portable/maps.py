"""The kernel for element-wise steps that no other kernel absorbs. Each value is computed once."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tvm import tirx

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Map, MapStep, Size, accumulator_dtype
from tvm_ext.schedules.common import elementwise, scalar_steps
from tvm_ext.schedules.cpu.registers import THREADING_CYCLES
from tvm_ext.schedules.dsl.builder import SCALAR, Builder, Lanes, cast, element_type
from tvm_ext.schedules.dsl.index import (
    Expr,
    Index,
    ceil_div,
    dot,
    is_const,
    product,
    row_major_strides,
)
from tvm_ext.schedules.gpu import opencl, wide
from tvm_ext.schedules.gpu.builder import GpuBuilder, builder_for, within

_CHUNK = 2048  # elements of the innermost axis in one work item
_ASSUMED_SIZE = 128
# Cycles that one element takes, with vectors.
_CHEAP_CYCLES, _COSTLY_CYCLES = 0.25, 1.5
_VECTOR_STEPS = (*elementwise.CHEAP, *elementwise.COSTLY, *elementwise.PERIODIC, elementwise.ROUND)
_VECTOR_TYPES = {"float32", "int8", "uint8"}


class _Axis(NamedTuple):
    """Neighbouring axes that every view steps through as if they were one."""

    sizes: tuple[Size, ...]
    innermost: int


def build(problem: Map, machine: Machine) -> tirx.PrimFunc:
    k = builder_for(machine)
    kernel = _Kernel(k, problem, machine.kind == "opencl")
    if isinstance(k, GpuBuilder):
        _on_gpu(k, problem, kernel)
        return k.finish()
    width = _width(problem, machine)
    *outer, length = kernel.extents
    for threaded in k.branches(_is_worth_threads(k, problem)):
        for *place, chunk in k.parallel([*outer, ceil_div(length, _CHUNK)], threaded):
            first = k.let(chunk * _CHUNK)
            for at, lanes in k.vectors(k.piece(length, _CHUNK, first), width):
                kernel.compute([*place, first + at], lanes)
    return k.finish()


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
    dtypes = {problem.output.dtype, *(view.spec.dtype for view in problem.views)}
    is_known = all(
        x.dtype in _VECTOR_TYPES
        if x.op == "astype"
        else x.dtype == "float32" and x.op in _VECTOR_STEPS
        for x in problem.steps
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
    is_cheap = (x.op in elementwise.CHEAP or "float" not in x.dtype for x in problem.steps)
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
            between = view.spec.shape[outer + 1 : inner + 1] == shape[outer + 1 : inner + 1]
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
    def __init__(self, k: Builder, problem: Map, is_opencl: bool) -> None:
        self._k, self._problem = k, problem
        # Many OpenCL devices have no float16, but all convert it to and from its bits.
        self._as_bits = {"float16": "uint16"} if is_opencl else {}
        specs = [*(view.spec for view in problem.views), problem.output]
        *self._inputs, self._output = (
            k.parameter("tensor", x, self._as_bits.get(x.dtype)) for x in specs
        )
        axes = _axes(problem)
        self.extents = [k.let(product(k.sizes(axis.sizes))) for axis in axes] or [1]
        self._origins, self._strides = [], []
        for view in problem.views:
            strides = row_major_strides(k.sizes(view.spec.shape))
            self._origins.append(dot(view.firsts, strides))
            moves = [(view.steps[x.innermost], strides[x.innermost]) for x in axes]
            self._strides.append([step and k.let(step * stride) for step, stride in moves] or [0])

    def is_aligned(self, count: int) -> bool:
        """Whether each view is one value along the innermost axis, or lies like the output."""

        def divides(size: Index) -> bool:
            return isinstance(size, int) and size % count == 0

        for view, origin, strides in zip(self._problem.views, self._origins, self._strides):
            is_alike = view.spec.dtype == self._problem.output.dtype and is_const(strides[-1], 1)
            # An outer stride is a multiple of the innermost size.
            is_even = divides(origin) and (len(strides) == 1 or divides(view.spec.shape[-1]))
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
        results = [self._result([k.let(x[n]) for x in loaded], SCALAR) for n in range(count)]
        wide.store(k, self._output, dot(place, row_major_strides(self.extents)), results)

    def _result(self, values: list[Expr], lanes: Lanes) -> Expr:
        for step in self._problem.steps:
            values.append(self._k.let(self._step(step, values, lanes)))
        return values[-1]

    def compute(self, place: Sequence[Index], lanes: Lanes) -> None:
        k, values = self._k, []
        for memory, origin, strides, view in zip(
            self._inputs, self._origins, self._strides, self._problem.views
        ):
            loaded = memory.load(k.index(origin + dot(place, strides)), lanes, strides[-1])
            is_bits = view.spec.dtype in self._as_bits
            values.append(k.let(opencl.from_half(k, loaded) if is_bits else loaded))
        result = self._result(values, lanes)
        offset = dot(place, row_major_strides(self.extents))
        is_bits = self._problem.output.dtype in self._as_bits
        result = opencl.to_half(k, result) if is_bits else result
        self._output.store(k.index(offset), result, lanes)

    def _step(self, step: MapStep, values: Sequence[Expr], lanes: Lanes) -> Expr:
        k, args = self._k, [values[n] for n in step.args]
        if len(args) == 2 and step.args[0] == step.args[1] and step.op != "multiply":
            # TVM takes x - x for 0 and x == x for true, even if x is NaN.
            args[1] = k.let(k.variable(args[1]).value)
        if lanes.width > 1 and step.op == "astype":
            is_kept = element_type(args[0]) == step.dtype
            return args[0] if is_kept else cast(cast(args[0], "int32"), step.dtype)
        if lanes.width > 1:
            return elementwise.step_value(k, step.op, args)
        if step.op != "astype":
            return self._rounded(scalar_steps.value(k, step.op, args), step.dtype)
        if step.dtype == "bool":
            return scalar_steps.is_nonzero(args[0])
        if step.dtype == "float16" and element_type(args[0]) == "float64":
            return self._rounded(args[0], step.dtype)  # once, not by way of float32
        return self._rounded(cast(args[0], _held(step.dtype)), step.dtype)

    def _rounded(self, value: Expr, dtype: str) -> Expr:
        """Half-precision values are held as float32, and rounded after each step as ONNX has it."""
        if accumulator_dtype(dtype) == dtype:
            return value
        if dtype in self._as_bits:
            return opencl.from_half(self._k, opencl.to_half(self._k, value))
        cell = self._k.scratch(1, "uint16" if dtype == "bfloat16" else dtype).holding(dtype)
        cell[0] = value
        return cell[0]


def _held(dtype: str) -> str:
    return scalar_steps.FLAG if dtype == "bool" else accumulator_dtype(dtype)
