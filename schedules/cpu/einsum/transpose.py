"""A permutation that moves the innermost axis, as square blocks transposed in registers."""

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Contraction
from tvm_ext.schedules.common.einsum_nest import Loop, Nest, Operands
from tvm_ext.schedules.cpu import driver
from tvm_ext.schedules.cpu.sinks.output import Output, Strided, write
from tvm_ext.schedules.cpu.sources import panels
from tvm_ext.schedules.dsl.builder import Builder
from tvm_ext.schedules.dsl.index import ceil_div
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
    grid = [*io.extents(others), ceil_div(rows, side), ceil_div(columns, side)]
    for item in driver.items(k, grid, cycles=io.extent(nest.result) // 2):
        *place, down, across = item.tile
        block, corner = k.scratch(side * side, nest.dtype), [*place, down * side, across * side]
        height, length = k.piece(rows, side, down * side), k.piece(columns, side, across * side)
        source = Strided(io.inputs[0], k.let(io.offset(0, [*others, read, written], corner)), [1])
        for square in k.loop(ceil_div(length, width)):
            lanes = panels.evenly(square * width, length, io.stride(0, written))
            panels.pack(k, source, lanes, Strided(block, square * width, [side]), [height], width)
        output = Output.of_nest(io, io.locate([*others, read, written], corner), [read, written])
        write(k, output, Strided(block, 0, [side, 1]), [height, length], width)
    return Kernel(k.finish())
