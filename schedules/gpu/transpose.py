"""A permutation that moves the innermost axis, through squares in shared memory."""

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Contraction
from tvm_ext.schedules.common.einsum_nest import Nest, Operands
from tvm_ext.schedules.cpu.einsum.transpose import read_loop
from tvm_ext.schedules.dsl.builder import SCALAR
from tvm_ext.schedules.dsl.index import ceil_div, product
from tvm_ext.schedules.dsl.kernel import Choice, Kernel
from tvm_ext.schedules.gpu import wide
from tvm_ext.schedules.gpu.builder import GpuBuilder

SIDE = 32


def build(problem: Contraction, machine: Machine, choice: Choice) -> Kernel:
    nest, k = Nest(problem), GpuBuilder(machine)
    io, (*others, written), read = Operands(k, nest), nest.loops(nest.result), read_loop(nest) or ""
    others.remove(read)
    rows, columns = io.extent(read), io.extent(written)
    loading, storing = (
        size
        if isinstance(extent, int) and extent % (size := wide.count(k, memory.dtype)) == 0
        else 1
        for extent, memory in ((rows, io.inputs[0]), (columns, io.output))
    )
    grid = [*io.extents(others), k.let(ceil_div(rows, SIDE)), k.let(ceil_div(columns, SIDE))]
    for _ in k.when(product(grid) > 0):
        for block, thread in k.launch(product(grid)):
            *place, down, across = k.unravel(block, grid)
            square = k.shared(SIDE * (SIDE + 1), nest.dtype)
            for item in (thread * loading + n for n in range(0, SIDE**2, k.threads * loading)):
                row, column = item % SIDE, item // SIDE
                at = [*place, down * SIDE + row, across * SIDE + column]
                for _ in k.when((column < SIDE) & (at[-2] < rows) & (at[-1] < columns)):
                    source, offset = io.inputs[0], k.let(io.offset(0, [*others, read, written], at))
                    for n, x in enumerate(
                        wide.load(k, source, offset) if loading > 1 else [source[offset]]
                    ):
                        square[(row + n) * (SIDE + 1) + column] = x
            k.barrier()
            for item in (thread * storing + n for n in range(0, SIDE**2, k.threads * storing)):
                row, column = item // SIDE, item % SIDE
                at = [*place, down * SIDE + row, across * SIDE + column]
                for _ in k.when((row < SIDE) & (at[-2] < rows) & (at[-1] < columns)):
                    target = io.locate([*others, read, written], at)
                    values = [square[row * (SIDE + 1) + column + n] for n in range(storing)]
                    if storing == 1:
                        io.write(target, written, 0, values[0], SCALAR)
                        continue
                    values = [
                        io.finished(target, written, n, x, SCALAR) for n, x in enumerate(values)
                    ]
                    wide.store(k, io.output, target[-1], values)
    return Kernel(k.finish())
