"""Convolution with a thread for each output position and a few channels.

Its taps are loops, so it takes the layers of few channels whose kernels are too large for a patch.
"""

from collections.abc import Iterator

from tvm import tirx

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Convolution, accumulator_dtype
from tvm_ext.schedules.dsl.builder import Variable, constant
from tvm_ext.schedules.dsl.index import Index, both, ceil_div, dot, product
from tvm_ext.schedules.dsl.kernel import Choice, Kernel
from tvm_ext.schedules.gpu import wide
from tvm_ext.schedules.gpu.builder import GpuBuilder
from tvm_ext.schedules.gpu.conv_operands import Operands


def choices(problem: Convolution, machine: Machine) -> list[Choice]:
    return [{"channels": n} for n in range(8, 0, -1) if problem.group_outputs % n == 0]


def build(problem: Convolution, machine: Machine, choice: Choice) -> Kernel:
    k, count = GpuBuilder(machine), choice["channels"]
    io = Operands(k, problem, problem.inputs[1], ())
    *outer, length = io.out_sizes
    # With one channel a thread takes a run of outputs, whose loads overlap, for one store.
    run = wide.count(k, problem.dtype)
    run = run if count == 1 and isinstance(length, int) and length % run == 0 else 1
    parts = problem.group_outputs // count
    grid = [k.size(problem.batch), problem.groups, parts, *outer, length // run]
    for item in k.each(product(grid)):
        batch, group, part, *place, last = k.unravel(item, grid)
        first = group * problem.group_outputs + part * count
        places = [[*place, last * run + n] for n in range(run)]
        sums = [_sums(io, (batch, group, part * count), count, at) for at in places]
        for n in range(count):
            offsets = [io.locate([batch, first + n, *at]) for at in places]
            io.write_run(offsets, [x[n].value for x in sums])
    return Kernel(k.finish())


def _sums(io: Operands, start: tuple[Index, ...], count: int, place: list[Index]) -> list[Variable]:
    """Of `count` channels. `start` is the image, the group and the first channel within that."""
    k, problem, (batch, group, first) = io.k, io.problem, start
    corner, steps, kernel_strides = io.filters(group, first)
    sums = [k.variable(constant(0, accumulator_dtype(problem.dtype))) for _ in range(count)]
    sources = group * problem.group_inputs
    for pairs in _reaching(io, place):
        elements, positions = zip(*pairs)
        data = k.let(dot([batch, sources, *positions], io.in_strides))
        weights = k.let(corner + dot(elements, kernel_strides))
        for channel in k.loop(problem.group_inputs):
            value = k.let(io.read(data + channel * io.in_strides[1]))
            for n, total in enumerate(sums):
                total.add(value * io.weights[weights + dot([channel, n], steps)])
    return sums


def _reaching(
    io: Operands, place: list[Index], axis: int = 0
) -> Iterator[list[tuple[Index, Index]]]:
    if axis == len(place):
        yield []
        return
    for tap in taps(io.k, io.problem, axis, place[axis], 0, io.in_sizes[axis]):
        for rest in _reaching(io, place, axis + 1):
            yield [tap, *rest]


def taps(
    k: GpuBuilder, problem: Convolution, axis: int, output: Index, low: Index, high: Index
) -> Iterator[tuple[Index, Index]]:
    """Each kernel element that reaches `output` from an input position in a range, and that one."""
    stride, dilation, size = problem.strides[axis], problem.dilations[axis], problem.kernel[axis]
    # Without dilation, every `stride`-th element from the phase on reaches an output.
    skip = stride if problem.transposed and dilation == 1 else 1
    shifted = k.let(k.index(output) + problem.pads[axis])
    for turn in k.loop(ceil_div(size, skip)):
        element = k.let(shifted % skip + turn * skip)
        if problem.transposed:
            reach = k.let(shifted - element * dilation)
            position = k.index(k.let(reach // stride))
            exists = (
                element < size if skip == stride else tirx.EQ(position * stride, k.index(reach))
            )
        else:
            position = k.index(k.let(output * stride + element * dilation - problem.pads[axis]))
            exists = True
        for _ in k.when(k.let(both(exists, (position >= low) & (position < high)))):
            yield element, position
