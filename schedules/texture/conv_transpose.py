"""2-D transposed convolution from image to image.

A thread computes one texel of channels at a few columns of one phase, which share their weights.
"""

import dataclasses

from tvm import te

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Convolution, TensorSpec
from tvm_ext.schedules.common.elementwise import Epilogue, evaluate
from tvm_ext.schedules.dsl.builder import SCALAR, constant, splat
from tvm_ext.schedules.dsl.index import Expr, both, ceil_div, dot, product, round_up
from tvm_ext.schedules.dsl.kernel import Choice, Kernel, Packing
from tvm_ext.schedules.gpu.builder import GpuBuilder, guarded
from tvm_ext.schedules.gpu.conv_direct import taps
from tvm_ext.schedules.texture.images import ACTIVATIONS, TEXEL, WEIGHTS, Image, blocked, lanes


def _weights(problem: Convolution) -> TensorSpec:
    """A row for each texel of outputs; along it, each tap's input channels."""
    width = product(problem.kernel) * round_up(problem.in_channels, TEXEL)
    return TensorSpec((ceil_div(problem.out_channels, TEXEL), width, TEXEL), problem.dtype)


def objection(problem: Convolution, machine: Machine) -> str | None:
    if not machine.image_side:
        return "the target is not Adreno"
    if (
        len(problem.kernel) != 2
        or problem.groups != 1
        or problem.dtype not in ("float32", "float16")
    ):
        return "images take ungrouped 2-D layers in float32 or float16"
    shapes = [blocked(spec).shape for spec in (problem.inputs[0], problem.output)]
    if not all(isinstance(size, int) and size > 0 for shape in shapes for size in shape):
        return "an image needs static sizes"
    sides = [*_weights(problem).shape, *(size for shape in shapes for size in shape[2:])]
    layers = max(product(shape[:2]) for shape in shapes)
    fits = max(map(int, sides)) <= machine.image_side and layers <= machine.image_layers
    return None if fits else "an image would be past the device's size limit"


def build(problem: Convolution, machine: Machine, choice: Choice) -> Kernel:
    k, columns = GpuBuilder(dataclasses.replace(machine, threads=64)), choice["columns"]
    data, weights = (
        Image(k, blocked(problem.inputs[0]), ACTIVATIONS),
        Image(k, _weights(problem), WEIGHTS),
    )
    epilogue, output = Epilogue(k, problem.epilogue), Image(k, blocked(problem.output), ACTIVATIONS)
    (height, width), (_, stride), (in_height, in_width) = (
        problem.out_size,
        problem.strides,
        problem.in_size,
    )
    inputs, outputs = (ceil_div(n, TEXEL) for n in (problem.in_channels, problem.out_channels))
    grid = [problem.batch, outputs, height, stride, ceil_div(width, stride * columns)]
    for item in k.each(product(grid)):
        batch, block, y, phase, run = k.unravel(item, grid)
        first = k.let(run * columns * stride + phase)
        sums = [k.variable(constant(0, "float32", TEXEL)) for _ in range(columns)]
        for row_tap, row in taps(k, problem, 0, y, 0, in_height):
            for column_tap, column in taps(k, problem, 1, first, 1 - columns, in_width):
                start = k.let((row_tap * problem.kernel[1] + column_tap) * inputs * TEXEL)
                for source in k.loop(inputs):
                    factors = [
                        weights.read(0, block, start + source * TEXEL + n) for n in range(TEXEL)
                    ]
                    for n, total in enumerate(sums):
                        for _ in k.when((column + n >= 0) & (column + n < in_width)):
                            texel = data.read(batch * inputs + source, row, column + n)
                            for lane, value in enumerate(lanes(texel)):
                                if problem.prologue.steps:
                                    exists = source * TEXEL + lane < problem.in_channels
                                    value = guarded(
                                        exists, k.let(evaluate(k, problem.prologue, value))
                                    )
                                total.add(splat(k.let(value), TEXEL) * factors[lane])
        for n, total in enumerate(sums):
            x = k.let(first + n * stride)
            for _ in k.when(x < width):
                values = [k.variable(constant(0, "float32")) for _ in range(TEXEL)]
                for lane, value in enumerate(lanes(k.let(total.value))):
                    channel = block * TEXEL + lane
                    offsets = [dot([batch, channel, y, x], strides) for strides in epilogue.strides]
                    for _ in k.when(
                        problem.out_channels % TEXEL == 0 or channel < problem.out_channels
                    ):
                        values[lane].set(epilogue.apply(value, SCALAR, offsets, [0] * len(offsets)))
                output.write(batch * outputs + block, y, x, [value.value for value in values])

    def pack(given: te.Tensor) -> te.Tensor:
        def element(block: Expr, at: Expr, lane: Expr) -> Expr:
            tap, source, target = (
                at // (inputs * TEXEL),
                at % (inputs * TEXEL),
                block * TEXEL + lane,
            )
            exists = both(source < problem.in_channels, target < problem.out_channels)
            return guarded(
                exists, given[source, target, tap // problem.kernel[1], tap % problem.kernel[1]]
            )

        return te.compute(_weights(problem).shape, element, name="packed")

    return Kernel(k.finish(), {1: Packing(pack)}, on_images=True)
