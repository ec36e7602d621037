"""A softmax over the columns of a product, one tile at a time, under a running maximum."""

import math
import operator
from collections.abc import Callable

from tvm import tirx

from tvm_ext.hardware.machine import Machine
from tvm_ext.schedules.dsl import vector_math
from tvm_ext.schedules.dsl.builder import constant
from tvm_ext.schedules.dsl.index import Expr, Index
from tvm_ext.schedules.dsl.kernel import Choice
from tvm_ext.schedules.gpu.builder import WARP, GpuBuilder
from tvm_ext.schedules.gpu.cores import formats
from tvm_ext.schedules.gpu.factors import Sums

SIDE, PITCH = 64, 65
_THREADS = 256
_SHARED_BYTES = 16 << 10  # enough for half as many rows as columns


def objection(dtypes: set[str], machine: Machine) -> str | None:
    if dtypes != {"float32"} and (dtypes != {"float16"} or machine.kind != "cuda"):
        return "it takes float32, and on CUDA float16"
    is_small = machine.threads != _THREADS or machine.shared_bytes < _SHARED_BYTES
    return (
        f"it needs {_THREADS} threads and {_SHARED_BYTES >> 10} KiB in a block"
        if is_small
        else None
    )


def tile(dtype: str, machine: Machine, is_sensitive: bool = False) -> Choice:
    """The products' parameters. A softmax magnifies its scores' errors, and its loss does not."""
    square, held_as = {"rows": SIDE // 16, "columns": SIDE // 16}, formats.chosen(dtype, machine)
    if machine.shared_bytes < 2 * _SHARED_BYTES:
        return square | {"rows": square["rows"] // 2, "slice": 4}
    if not held_as:
        return square | {"slice": 8}
    if held_as == formats.SPLIT_BF16 and is_sensitive:
        held_as = formats.SPLIT_TF32
    size = 2 * formats.FORMATS[held_as].group
    return square | {
        "slice": size,
        "tensor_cores": held_as,
        "warps": _THREADS // WARP,
        "stages": 2,
        "batch": 1,
    }


def height(choice: Choice) -> int:
    """The rows of a tile, whose columns are `SIDE`."""
    return 16 * choice["rows"]


class Softmax:
    """A few threads share each row. `cells` holds the tile, and then its exponentials."""

    def __init__(self, k: GpuBuilder, thread: Index, rows: int) -> None:
        self._k, self._thread, self._sharing = k, thread, _THREADS // rows
        self.row, self.lane = k.let(thread // self._sharing), k.let(thread % self._sharing)
        self.cells = k.shared(rows * PITCH, "float32")
        self._top = k.variable(constant(-math.inf, "float32"))
        self._total = k.variable(constant(0, "float32"))

    def add(self, sums: Sums, score: Callable[[Index, Expr], Expr]) -> Expr:
        """`score` gets a column and its sum. Gives the factor by which earlier terms shrank."""
        k, (rows, columns, values) = self._k, sums
        for (r, c), value in values.items():
            self.cells[rows[r] * PITCH + columns[c]] = value
        k.barrier()
        count, top = SIDE // self._sharing, k.variable(self._top.value)
        first, held = k.let(self.lane * count), k.scratch(count, "float32")
        start = k.let(self.row * PITCH + first)
        for n in k.unrolled(count):
            held[n] = score(first + n, self.cells[start + n])
            top.set(vector_math.at_least(top.value, held[n]))
        k.barrier()  # no thread needs it, but TVM would add one where it cannot
        (highest,) = k.reduce(self._thread, self._sharing, [top.value], vector_math.at_least)
        shift = k.let(vector_math.finite_or_zero(highest))
        decay = k.let(tirx.exp(self._top.value - shift))
        self._top.set(highest)
        self._total.set(self._total.value * decay)
        for n in k.unrolled(count):
            self.cells[start + n] = term = k.let(tirx.exp(held[n] - shift))
            self._total.add(term)
        return decay

    def total(self) -> Expr:
        """Of the row's terms, each under the last maximum. Every thread must ask."""
        return self._k.reduce(self._thread, self._sharing, [self._total.value], operator.add)[0]

    def log_sum(self) -> Expr:
        return self._k.let(vector_math.finite_or_zero(self._top.value) + tirx.log(self.total()))


def unless(k: GpuBuilder, exists: Expr, value: Callable[[], Expr]) -> Expr:
    """`value`, or minus infinity where there is no such score."""
    result = k.variable(constant(-math.inf, "float32"))
    for _ in k.when(exists):
        result.set(value())
    return result.value
