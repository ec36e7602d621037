"""The way from finished sums through the epilogue to the output."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tvm_ext.problems import Elementwise
from tvm_ext.schedules.common import elementwise
from tvm_ext.schedules.common.einsum_nest import Loop, Operands
from tvm_ext.schedules.common.elementwise import Epilogue
from tvm_ext.schedules.common.register_tile import RegisterTile
from tvm_ext.schedules.dsl.builder import Builder, Lanes, Memory, cast, element_type, shuffle
from tvm_ext.schedules.dsl.index import Expr, Index, as_expr, dot, is_const
from tvm_ext.schedules.dsl.parts import shared

# With fewer steps in a sum, the way through scratch would show in the time.
DIRECT_DEPTH = 256
_FEW_ROWS = 16  # a loop over more has its count as an argument


class Strided(NamedTuple):
    """An array seen as a grid."""

    memory: Memory
    start: Index
    strides: Sequence[Index]

    def at(self, k: Builder, place: Sequence[Index]) -> "Strided":
        """The same grid, from `place` on. It may leave out the last axes."""
        return self._replace(start=k.let(self.start + dot(place, self.strides)))

    def as_arguments(self) -> "Strided":
        *outer, inner = self.strides
        outer = [x if is_const(x, 0) else as_expr(x) for x in outer]
        return Strided(self.memory, as_expr(self.start), [*outer, inner])


class Output(NamedTuple):
    """The epilogue's operands and last the output, on one grid. Vectors run along its last axis."""

    program: Elementwise
    tensors: Sequence[Strided]

    @classmethod
    def of(cls, epilogue: Epilogue, output: Memory, strides: Sequence[Index]) -> "Output":
        operands = map(Strided, epilogue.operands, epilogue.starts, epilogue.strides)
        return cls(Elementwise(epilogue.program.steps), [*operands, Strided(output, 0, strides)])

    @classmethod
    def of_nest(cls, io: Operands, place: Sequence[Index], loops: Sequence[Loop]) -> "Output":
        """A contraction's, from `place`, which `io.locate` gave, along `loops`."""
        memories = enumerate([*io.epilogue.operands, io.output], len(io.inputs))
        tensors = [
            Strided(memory, start, [io.stride(n, loop) for loop in loops])
            for (n, memory), start in zip(memories, place)
        ]
        return cls(Elementwise(io.epilogue.program.steps), tensors)

    def at(self, k: Builder, place: Sequence[Index]) -> "Output":
        return self._replace(tensors=[x.at(k, place) for x in self.tensors])

    def along(self, *axes: tuple[int, Index]) -> "Output":
        """On another grid. Each of its axes is one of these, and a step along that."""
        moved = [[x.strides[axis] * step for axis, step in axes] for x in self.tensors]
        return self._replace(tensors=[x._replace(strides=y) for x, y in zip(self.tensors, moved)])

    def as_arguments(self) -> "Output":
        return self._replace(tensors=[x.as_arguments() for x in self.tensors])

    def write(self, k: Builder, at: Index, sums: Expr, lanes: Lanes) -> None:
        """From `at` along the last axis. Integer sums become floats, unless they are stored."""
        *operands, (output, start, strides) = self.tensors
        if element_type(sums) == "int32" and output.dtype != "int32":
            sums = cast(sums, "float32")
        loaded = [k.let(x.load(y + at * z[-1], lanes, z[-1])) for x, y, z in operands]
        value = elementwise.evaluate(k, self.program, sums, loaded)
        if "float" in element_type(value) and "int8" in output.dtype:
            value = cast(value, "int32")  # on the way to bytes, since only this has an instruction
        output.store(start + at * strides[-1], value, lanes, strides[-1])


class FromRegisters(NamedTuple):
    """A sink for a short epilogue, with an output for each row.

    Unless it `is_whole`, the last vector of a row has only the lanes `last`.
    """

    rows: Sequence[Output]
    is_whole: Expr
    last: Lanes

    def take(self, k: Builder, registers: RegisterTile) -> None:
        # Missing rows have the last one's place and may hold garbage, so they go first.
        cells, width = sorted(registers, key=lambda cell: -cell[0]), self.last.width
        for is_whole in k.branches(self.is_whole):
            for row, column, value in cells:
                lanes = Lanes(width) if is_whole or column < cells[-1][1] else self.last
                self.rows[row].write(k, column * width, value, lanes)


def write_grid(
    k: Builder,
    output: Output,
    sums: Strided,
    extents: Sequence[Index],
    width: int,
    ahead: Index = 0,
    lines: tuple[int, int] = (1, 0),
) -> None:
    """Finishes a grid of sums, whose rows may be read in whole vectors.

    Rows are too short for the hardware to prefetch, so the output `ahead` of each is asked for.
    Successive sums come in turn from `lines`, a count and their distance: so phases interleave.
    """
    *outer, length = extents
    for place in k.grid(outer):
        row, source = output.at(k, place), sums.at(k, place).start
        target, (count, apart) = row.tensors[-1], lines
        starts = [k.let((source + n) // count + (source + n) % count * apart) for n in range(count)]
        for at, lanes in k.vectors(length, elementwise.loop_width(output.program, width), width):
            if not is_const(ahead, 0):
                target.memory.prefetch(target.start + at + ahead)
            loaded = [
                sums.memory.load(x + at // count, Lanes(lanes.width // count)) for x in starts
            ]
            order = [n % count * (lanes.width // count) + n // count for n in range(lanes.width)]
            row.write(k, at, k.let(shuffle(loaded, order)) if count > 1 else loaded[0], lanes)


_write_grid = shared(write_grid)


def write(k: Builder, output: Output, sums: Strided, extents: Sequence[Index], *rest: Any) -> None:
    """As `write_grid`, in code that layers with the same epilogue share."""
    outer = [n if isinstance(n, int) and n <= _FEW_ROWS else as_expr(n) for n in extents[:-1]]
    _write_grid(k, output.as_arguments(), sums.as_arguments(), [*outer, extents[-1]], *rest)
