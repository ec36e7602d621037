"""One kernel for several small steps, which evaluates what each element of a result needs."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tvm import tirx

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Shape, Size, TensorSpec
from tvm_ext.schedules.dsl.builder import SCALAR, Builder, cast
from tvm_ext.schedules.dsl.index import (
    Expr,
    Index,
    as_expr,
    dot,
    maximum,
    product,
    row_major_strides,
)
from tvm_ext.schedules.gpu.builder import builder_for
from tvm_ext.schedules.merged.formulas import Formula
from tvm_ext.schedules.portable.map_steps import Steps


@dataclass(frozen=True)
class Member:
    """Values are numbered: first the kernel's tensors, then the result of each member."""

    formula: Formula
    operands: tuple[tuple[int, Shape], ...]  # each value, and the shape in which it is seen
    sizes: Shape
    shape: Shape


@dataclass(frozen=True)
class Merged:
    """The kernel takes the tensors, then the `scalars`: sizes that no tensor's shape has."""

    tensors: tuple[TensorSpec, ...]
    scalars: tuple[str, ...]
    members: tuple[Member, ...]
    outputs: tuple[tuple[int, TensorSpec], ...]  # each with the number of its value


def build(problem: Merged, machine: Machine) -> tirx.PrimFunc:
    kernel = _Kernel(problem, machine)
    k, shapes = kernel.k, [kernel.extents(spec.shape) for _, spec in problem.outputs]
    outputs = [kernel.steps.parameter(spec) for _, spec in problem.outputs]
    counts = [k.let(product(extents)) for extents in shapes]
    for item in k.each(functools.reduce(maximum, counts), threaded=False):
        for (number, spec), output, extents, count in zip(problem.outputs, outputs, shapes, counts):
            for _ in kernel.scoped(k.when(len(counts) == 1 or item < count)):
                value = kernel.value(number, spec.shape, k.unravel(item, extents))
                kernel.steps.store(output, spec.dtype, item, value, SCALAR)
    return k.finish()


class _Kernel:
    def __init__(self, problem: Merged, machine: Machine) -> None:
        self.k = k = builder_for(machine)
        self.steps, self._problem = Steps(k, machine.kind), problem
        self._tensors = [self.steps.parameter(spec) for spec in problem.tensors]
        self._scalars = {name: k.scalar_parameter(name) for name in problem.scalars}
        self._known: dict[tuple[object, ...], Expr] = {}

    def size(self, size: Size) -> Index:
        return self._scalars[size] if size in self._scalars else Builder.size(self.k, size)

    def extents(self, shape: Shape) -> list[Index]:
        return [x if isinstance(x, int) else cast(self.size(x), self.k.index_dtype) for x in shape]

    def scoped(self, block: Iterator[Index]) -> Iterator[Index]:
        outside = self._known
        for item in block:
            self._known = dict(outside)
            yield item
        self._known = outside

    def value(self, number: int, shape: Shape, index: Sequence[Index]) -> Expr:
        """The element at `index` of a value that is seen in that shape."""
        k, tensors = self.k, self._problem.tensors
        index = [0 if size == 1 else k.let(at) for size, at in zip(shape, index)]
        key = (number, *((size, _identity(at)) for size, at in zip(shape, index) if size != 1))
        if key in self._known:
            return self._known[key][0]
        if number < len(tensors):
            offset = k.index(dot(index, row_major_strides(self.extents(shape))))
            value = self.steps.load(self._tensors[number], tensors[number].dtype, offset, SCALAR)
        else:
            member = self._problem.members[number - len(tensors)]
            place = self._reshaped(index, shape, member.shape)
            value = member.formula.element(_Reader(self, member), place)
        self._known[key] = k.index(k.let(value)), index
        return self._known[key][0]

    def _reshaped(self, index: Sequence[Index], seen: Shape, own: Shape) -> list[Index]:
        """Axes that the two shapes share at either end need no division."""
        given = [(size, at) for size, at in zip(seen, index) if size != 1]
        wanted = [n for n, size in enumerate(own) if size != 1]
        place: list[Index] = [0] * len(own)
        for end in (0, -1):
            while given and wanted and given[end][0] == own[wanted[end]]:
                place[wanted.pop(end)] = given.pop(end)[1]
        strides = row_major_strides(self.extents(tuple(size for size, _ in given)))
        flat = self.k.let(dot([at for _, at in given], strides))
        for n, at in zip(wanted, self.k.unravel(flat, self.extents(tuple(own[n] for n in wanted)))):
            place[n] = at
        return place


def _identity(at: Index) -> object:
    """Comparing two variables would make an expression."""
    return at if isinstance(at, int) else ("variable", at.__chandle__())


class _Reader:
    def __init__(self, kernel: _Kernel, member: Member) -> None:
        self._kernel, self._member = kernel, member
        self.k, self.steps = kernel.k, kernel.steps
        shapes = (*(shape for _, shape in member.operands), member.shape)
        self.shapes: Sequence[Sequence[Index]] = [kernel.extents(shape) for shape in shapes]
        self.sizes: Sequence[Expr] = [as_expr(kernel.size(size)) for size in member.sizes]

    def read(self, operand: int, index: Sequence[Index]) -> Expr:
        return self._kernel.value(*self._member.operands[operand], index)

    def scoped(self, block: Iterator[Index]) -> Iterator[Index]:
        return self._kernel.scoped(block)
