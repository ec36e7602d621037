"""A block's tile of a matrix product, from plain multiply-adds.

A block stages a slice of each factor in shared memory, and each thread keeps a tile of sums in
registers. The next slices are loaded into registers while the current ones are multiplied.
"""

import math
from collections.abc import Sequence

from tvm_ext.schedules.common.register_tile import RegisterTile
from tvm_ext.schedules.dsl.builder import Lanes, Memory, constant, joined, shuffle
from tvm_ext.schedules.dsl.index import Expr, Index, both
from tvm_ext.schedules.dsl.kernel import Choice
from tvm_ext.schedules.gpu import ptx
from tvm_ext.schedules.gpu.builder import WARP, GpuBuilder, within
from tvm_ext.schedules.gpu.factors import Factor, Multiplier, Packed, Sums

PADDING = 4  # spreads a transposed store over the banks of shared memory
_RUN = WARP // PADDING  # steps of the sum that fall into different banks


class _Stage:
    """One factor's slice in shared memory, by step of the sum.

    Neighbouring threads take neighbouring elements in memory.
    """

    def __init__(
        self,
        k: GpuBuilder,
        thread: Index,
        factor: Factor,
        first: Index,
        shape: tuple[int, int],
        dtype: str,
    ) -> None:
        (span, size), along_depth, lines = shape, factor.along_depth, {}
        self._k, self._factor, self._places = k, factor, []
        self.pitch = span + PADDING * along_depth
        self.memory: Memory = k.shared(size * self.pitch, dtype)
        self._held = [k.variable(constant(0, dtype)) for _ in range(0, span * size, k.threads)]
        inner = size if along_depth else span
        outer = span * size // inner
        fast, own = thread % inner, thread // inner
        if along_depth and size > _RUN and k.threads % (size * PADDING) == 0:
            # A warp takes a run of each of several lines, since a whole one would conflict.
            warp, lane, runs = thread // WARP, thread % WARP, size // _RUN
            fast, own = warp % runs * _RUN + lane % _RUN, warp // runs * PADDING + lane // _RUN
        for n in range(len(self._held)):
            slow = own + n * (k.threads // inner)
            at, offset = (slow, fast) if along_depth else (fast, slow)
            is_mine = slow < outer if k.threads > inner * outer else True
            key = n * along_depth
            if key not in lines:
                index = k.let(first + at)
                lines[key] = factor.line(index, both(is_mine, within(index, factor.total, span)))
            self._places.append((lines[key], offset, offset * self.pitch + at, is_mine))

    def fetch(self, step: Index) -> None:
        for held, (line, offset, _, is_mine) in zip(self._held, self._places):
            for _ in self._k.when(is_mine):
                held.set(self._factor.element(*line(step)(offset)))

    def publish(self) -> None:
        for held, (_, _, cell, is_mine) in zip(self._held, self._places):
            for _ in self._k.when(is_mine):
                self.memory[cell] = held.value

    def vector(self, cell: Index, width: int) -> Expr:
        if not self._k.is_cuda or width == 1:
            return self.memory.load(cell, Lanes(width))
        registers = self._k.scratch(width, "float32")
        ptx.call(self._k, "load_four", registers.address(0), self.memory.address(cell))
        return joined([registers[n] for n in range(width)])


def multiplier(k: GpuBuilder, thread: Index, choice: Choice, dtype: str) -> Multiplier:
    side, rows, width = math.isqrt(k.threads), choice["rows"], 4 if dtype == "float32" else 1
    # A thread's columns come in fours, so that a row of threads reads contiguous shared memory.
    own_rows = [thread // side * rows + n for n in range(rows)]
    own_columns = [n // 4 * 4 * side + thread % side * 4 + n % 4 for n in range(choice["columns"])]

    def multiply(
        factors: Sequence[Factor | Packed], corner: Sequence[Index], first: Index, count: Index
    ) -> Sums:
        left, right = stages = [
            _Stage(k, thread, factor, start, (side * choice[name], choice["slice"]), dtype)
            for factor, start, name in zip(factors, corner, ("rows", "columns"))
            if isinstance(factor, Factor)
        ]
        registers = RegisterTile(k, rows, len(own_columns) // width, width, dtype)
        for _ in k.when(count > 0):
            for stage in stages:
                stage.fetch(first)
        for step in k.loop(count):
            for stage in stages:
                stage.publish()
            k.barrier()
            for _ in k.when(step + 1 < count):
                for stage in stages:
                    stage.fetch(k.let(first + step + 1))
            for at in k.unrolled(choice["slice"]):
                registers.step(
                    [left.memory[at * left.pitch + row] for row in own_rows],
                    [right.vector(at * right.pitch + n, width) for n in own_columns[::width]],
                )
            k.barrier()
        sums = {
            (row, column * width + lane): value if width == 1 else shuffle([value], [lane])
            for row, column, value in ((r, c, k.let(x)) for r, c, x in registers)
            for lane in range(width)
        }
        return own_rows, own_columns, sums

    return multiply
