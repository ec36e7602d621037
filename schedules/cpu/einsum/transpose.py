"""A permutation that moves the innermost axis, as square blocks transposed in registers."""

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Contraction
from tvm_ext.schedules.common.einsum_nest import Loop, Nest, Operands
from tvm_ext.schedules.cpu.registers import THREADING_CYCLES, interleave
from tvm_ext.schedules.dsl.builder import Builder
from tvm_ext.schedules.dsl.index import ceil_div, minimum
from tvm_ext.schedules.dsl.kernel import Choice, Kernel


def read_loop(nest: Nest) -> Loop | None:
    """The loop along which the input is contiguous, if the output is not."""
    return next((x for x in nest.loops(nest.result)[:-1] if nest.is_contiguous(0, x)), None)


def build(problem: Contraction, machine: Machine, choice: Choice) -> Kernel:
    nest, k = Nest(problem), Builder(choice)
    io, width = Operands(k, nest), machine.lanes(nest.dtype)
    *others, written = nest.loops(nest.result)
    read = read_loop(nest) or ""
    others.remove(read)
    side = choice["squares"] * width
    rows, columns = io.extent(read), io.extent(written)
    threaded = not nest.is_static(nest.result) or nest.nominal(nest.result) > 2 * THREADING_CYCLES
    grid = [*io.extents(others), ceil_div(rows, side), ceil_div(columns, side)]
    for *place, down, across in k.parallel(grid, threaded):
        block = k.scratch(side * side, nest.dtype)
        height, length = k.piece(rows, side, down * side), k.piece(columns, side, across * side)
        corner = k.let(io.offset(0, [*others, read, written], [*place, down * side, across * side]))
        for square in k.loop(ceil_div(length, width)):
            starts = [minimum(square * width + n, length - 1) for n in range(width)]
            for at, lanes in k.vectors(height, width):
                lines = [
                    io.inputs[0].load(corner + n * io.stride(0, written) + at, lanes)
                    for n in starts
                ]
                for n, vector in enumerate(interleave(k, lines)):
                    block[(at + n) * side + square * width] = vector
        for row in k.loop(height):
            target = io.locate([*others, read], [*place, down * side + row])
            for at, lanes in k.vectors(length, width):
                io.write(
                    target, written, across * side + at, block.load(row * side + at, lanes), lanes
                )
    return Kernel(k.finish())
