"""Writes explicitly vectorised TIR from Python loops.

Schedule primitives refuse windowed loops over symbolic sizes, and TVMScript cannot vary a nest's
depth, so kernels are assembled statement by statement. `for i in k.loop(n)` runs its Python body
once and wraps what that emits in a TIR loop.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tvm_ext.hardware.machine import item_bytes
from tvm_ext.problems import Size, TensorSpec, accumulator_dtype
from tvm_ext.schedules.dsl.index import (
    Expr,
    Index,
    alike,
    as_expr,
    ceil_div,
    is_const,
    minimum,
    product,
)

SCHEDULED = "tirx.is_scheduled"
EXPLICIT = "tvm_ext.explicit"  # marks a kernel that a builder wrote
PARTS = "tvm_ext.parts"  # the names of the shared parts that it calls
_LINE_BYTES = 64
_STORED_AS = {"bfloat16": "uint16", "bool": "uint8"}


def element_type(value: Expr) -> str:
    return str(value.ty).split("x")[0]


def width_of(value: Expr) -> int:
    return int(value.ty.dtype.lanes)


def vector_type(dtype: str, width: int) -> str:
    return dtype if width == 1 else f"{dtype}x{width}"


def splat(value: Expr, width: int) -> Expr:
    return value if width == 1 else tirx.Broadcast(value, width)


def constant(number: float, dtype: str, width: int = 1) -> Expr:
    return splat(tirx.const(number if "float" in dtype else int(number), dtype), width)


def like(value: Expr, number: float) -> Expr:
    """`number` in the type and width of `value`."""
    return constant(number, element_type(value), width_of(value))


def cast(value: Expr, dtype: str) -> Expr:
    if element_type(value) == dtype:
        return value
    return tirx.Cast(vector_type(dtype, width_of(value)), value)


def lane_numbers(width: int, dtype: str = "int32") -> Expr:
    zero = tirx.const(0, dtype)
    return zero if width == 1 else tirx.Ramp(zero, tirx.const(1, dtype), width)


def shuffle(vectors: Sequence[Expr], picks: Sequence[int]) -> Expr:
    """Lanes picked from the concatenation of `vectors`."""
    return tirx.Shuffle(list(vectors), [tirx.const(pick, "int32") for pick in picks])


def joined(scalars: Sequence[Expr]) -> Expr:
    return shuffle(scalars, range(len(scalars)))


class Lanes(NamedTuple):
    """A vector of `width` lanes, of which only the first `count` exist if that is given."""

    width: int
    count: Index | None = None  # type: ignore[assignment]  # it hides a tuple's method

    @property
    def mask(self) -> Expr:
        count = cast(as_expr(self.count), "int32")
        return lane_numbers(self.width) < splat(count, self.width)

    def keep(self, value: Expr, otherwise: float) -> Expr:
        """`value`, with `otherwise` in the lanes that do not exist."""
        if self.count is None:
            return value
        return tirx.Select(self.mask, value, like(value, otherwise))


SCALAR = Lanes(1)


class Worker(NamedTuple):
    """One of the threads that run a block."""

    number: Index
    total: Index


class Memory:
    """A flat array. Half-precision elements are widened on load and rounded on store.

    Booleans are loaded and stored as the bytes 0 and 1.
    """

    def __init__(self, builder: "Builder", buffer: tirx.Buffer, dtype: str) -> None:
        self._builder = builder
        self._buffer = buffer
        self.dtype = dtype
        self.line = _LINE_BYTES // item_bytes(dtype)  # elements in a cache line

    def holding(self, dtype: str) -> "Memory":
        """The same array, as elements of a type that is stored like its own."""
        return Memory(self._builder, self._buffer, dtype)

    def words(self) -> "Memory":
        """The same array, as 32-bit words."""
        count = self._buffer.shape[0] // (4 // item_bytes(self.dtype))
        view = tirx.decl_buffer([count], "uint32", "words", layout=None, data_alignment=16)
        self._builder.emit(tirx.DeclBuffer(view, data=self._buffer.data))
        return Memory(self._builder, view, "uint32")

    def bits(self) -> "Memory":
        """The same array, as unsigned integers of its elements' size."""
        dtype = f"uint{8 * item_bytes(self.dtype)}"
        view = tirx.decl_buffer(self._buffer.shape, dtype, "bits", layout=None, data_alignment=1)
        self._builder.emit(tirx.DeclBuffer(view, data=self._buffer.data))
        return Memory(self._builder, view, dtype)

    def __getitem__(self, offset: Index) -> Expr:
        return self.load(offset, SCALAR)

    def __setitem__(self, offset: Index, value: Expr) -> None:
        """Stores a scalar or a whole vector."""
        self.store(offset, value, Lanes(width_of(value)))

    def load(self, offset: Index, lanes: Lanes, stride: Index = 1) -> Expr:
        """Lanes that do not exist touch no memory outside those that do, and hold garbage."""
        offset, width = as_expr(offset), lanes.width
        if width == 1 or is_const(stride, 0):
            return splat(self._widen(tirx.BufferLoad(self._buffer, [offset])), width)
        ramp = tirx.Ramp(offset, as_expr(stride), width)
        if lanes.count is None:
            return self._widen(tirx.BufferLoad(self._buffer, [ramp]))
        if is_const(stride, 1):
            stored = vector_type(str(self._buffer.dtype), width)
            # Inside a select on the same mask, TVM's simplifier would take the mask for all true,
            # and load every lane. It cannot see through `let`.
            hidden = Lanes(width, self._builder.let(tirx.Cast("int32", as_expr(lanes.count))))
            return self._widen(tirx.op.masked_load(stored, self._buffer, ramp, hidden.mask))
        return self.gather(tirx.min(ramp, splat(offset + (lanes.count - 1) * stride, width)))

    def gather(self, offsets: Expr) -> Expr:
        return self._widen(tirx.BufferLoad(self._buffer, [offsets]))

    def store(self, offset: Index, value: Expr, lanes: Lanes, stride: Index = 1) -> None:
        k, offset = self._builder, as_expr(offset)
        if lanes.count is not None and not is_const(stride, 1):
            spill = k.scratch(lanes.width, element_type(value))
            spill[0] = value
            for lane in k.loop(lanes.count):
                self[offset + lane * stride] = spill[lane]
            return
        if isinstance(lanes.count, int):
            # Up to Zen 3, a masked store costs as much as a dozen plain ones.
            value, first = k.let(value), 0
            for size in (1 << bit for bit in reversed(range(8)) if lanes.count >> bit & 1):
                self[offset + first] = shuffle([value], range(first, first + size))
                first += size
            return
        value = self._narrow(value)
        where = offset if lanes.width == 1 else tirx.Ramp(offset, as_expr(stride), lanes.width)
        if lanes.count is None:
            k.emit(tirx.BufferStore(self._buffer, value, [where]))
        else:
            k.emit(tirx.Evaluate(tirx.op.masked_store(self._buffer, value, where, lanes.mask)))

    @property
    def data(self) -> Expr:
        return self._buffer.data

    def access(self, offset: Index, mode: str) -> Expr:
        """A pointer for an intrinsic that reads ("r") or writes ("w")."""
        return self._buffer.access_ptr(mode, offset=offset)

    def address(self, offset: Index) -> Expr:
        return tirx.address_of(tirx.BufferLoad(self._buffer, [as_expr(offset)]))

    def prefetch_run(self, offset: Index, length: int, level: int = 1) -> None:
        for at in range(0, length, self.line):
            self.prefetch(offset + at, level)

    def prefetch(self, offset: Index, level: int = 1) -> None:
        """Asks for a cache line. It never faults, so `offset` may lie past the end."""
        flags = [tirx.const(flag, "int32") for flag in (0, 4 - level, 1)]  # read, locality, data
        call = tirx.call_llvm_intrin("void", "llvm.prefetch", self.address(offset), *flags)
        self._builder.emit(tirx.Evaluate(call))

    def _widen(self, stored: Expr) -> Expr:
        if self.dtype == "bool":
            return stored
        if self.dtype != "bfloat16":
            return cast(stored, accumulator_dtype(self.dtype))
        bits = cast(stored, "uint32")
        return tirx.reinterpret(vector_type("float32", width_of(bits)), bits << like(bits, 16))

    def _narrow(self, value: Expr) -> Expr:
        if self.dtype != "bfloat16":
            return cast(value, _STORED_AS.get(self.dtype, self.dtype))
        value = self._builder.let(cast(value, "float32"))
        bits = tirx.reinterpret(vector_type("uint32", width_of(value)), value)
        to_even = (bits >> like(bits, 16)) & like(bits, 1)
        rounded = (bits + like(bits, 0x7FFF) + to_even) >> like(bits, 16)
        return cast(tirx.Select(tirx.isnan(value), like(bits, 0x7FC0), rounded), "uint16")


class Variable:
    """A mutable scalar or vector that LLVM keeps in a register."""

    def __init__(self, builder: "Builder", buffer: tirx.Buffer, width: int) -> None:
        self._builder, self._buffer = builder, buffer
        self._whole = lane_numbers(width, "int64")

    @property
    def value(self) -> Expr:
        return tirx.BufferLoad(self._buffer, [self._whole])

    def set(self, value: Expr) -> None:
        self._builder.emit(tirx.BufferStore(self._buffer, as_expr(value), [self._whole]))

    def add(self, value: Expr) -> None:
        self.set(self.value + value)


@dataclass
class Thread:
    """The outermost block that one thread runs: the function, or a parallel loop's body."""

    buffers: list[tirx.Buffer] = field(default_factory=list)
    relays: dict[str, Variable] = field(default_factory=dict)

    def around(self, body: list[tirx.Stmt]) -> list[tirx.Stmt]:
        """`body` with the buffers in use from its start to its end.

        TVM merges buffers whose uses do not overlap. It does so wrongly for some that one loop
        reads and writes, and a variable that is merged with an array leaves its register.
        """
        uses = [tirx.Evaluate(tirx.BufferLoad(x, [0])) for x in self.buffers]
        return [*map(tirx.AllocBuffer, self.buffers), *uses, *body, *uses]


class Builder:
    """Collects the parameters and statements of one kernel."""

    index_dtype = "int64"
    has_math_library = False  # one that is quick in a kernel's inner loops

    def __init__(self, choice: Mapping[str, int] | None = None) -> None:
        """`choice` may set "threaded" and "unroll", which tuning tries on most kernels."""
        self._choice = choice or {}
        self._params: list[tirx.Buffer] = []
        self._symbols: dict[str, tirx.Var] = {}
        self._scopes: list[list[tirx.Stmt]] = [[]]
        self._threads = [Thread()]
        self.parts: set[str] = set()

    def index(self, value: Index) -> Expr:
        return tirx.const(value, self.index_dtype) if isinstance(value, int) else value

    def size(self, size: Size) -> Index:
        if isinstance(size, str) and size not in self._symbols:
            self._symbols[size] = tirx.Var(size, "int64")
        return self._symbols[size] if isinstance(size, str) else size

    def sizes(self, shape: Sequence[Size]) -> list[Index]:
        return [self.size(size) for size in shape]

    def parameter(self, name: str, spec: TensorSpec, seen_as: str | None = None) -> Memory:
        """The next argument. Callers' arrays are used in place, so only elements are aligned."""
        dtype = seen_as or spec.dtype
        shape = [Builder.size(self, size) for size in spec.shape]
        options = {"data_alignment": item_bytes(spec.dtype), "layout": None}
        param = tirx.decl_buffer([as_expr(size) for size in shape], spec.dtype, name, **options)
        self._params.append(param)
        stored = _STORED_AS.get(dtype, dtype)
        flat = tirx.decl_buffer(
            [self.index(product(self.sizes(spec.shape)))], stored, f"{name}_flat", **options
        )
        self.emit(tirx.DeclBuffer(flat, data=param.data))
        return Memory(self, flat, dtype)

    def scalar_parameter(self, name: str, dtype: str = "int64") -> Expr:
        self._params.append(tirx.Var(name, dtype))
        return self._params[-1]

    def size_parameter(self, name: str) -> None:
        """For a size that is in no parameter's shape."""
        self._params.append(self.size(name))

    def pointer_parameter(self, dtype: str) -> Memory:
        """The next argument of a shared part: an array of any length."""
        options = {"data_alignment": item_bytes(dtype), "layout": None}
        view = tirx.decl_buffer([as_expr(1 << 48)], _STORED_AS.get(dtype, dtype), "view", **options)
        self._params.append(tirx.Var("array", view.data.ty))
        self.emit(tirx.DeclBuffer(view, data=self._params[-1]))
        return Memory(self, view, dtype)

    def _allocate(self, count: int, dtype: str, for_thread: bool, **options: int) -> tirx.Buffer:
        buffer = tirx.decl_buffer([as_expr(count)], dtype, "local", layout=None, **options)
        if for_thread:
            self._threads[-1].buffers.append(buffer)
        else:
            self.emit(tirx.AllocBuffer(buffer))
        return buffer

    def scratch(self, count: Index, dtype: str, for_thread: bool = True) -> Memory:
        """On the stack if under 1 KiB, else from the thread's pool, which outlives the call.

        It is taken where the thread starts, or if not `for_thread` right here.
        """
        # Only elements are declared aligned. TVM's code generator takes any two values from `let`
        # for equal, so their sum for even, and would use an aligned load that faults.
        storage = self._allocate(count, dtype, for_thread, data_alignment=item_bytes(dtype))
        # TVM shrinks an allocation to the region accessed, and takes a loaded index for a constant
        # when it works that out. It leaves alone one that is used through a view.
        view = tirx.decl_buffer([as_expr(count)], dtype, "view", scope=storage.scope(), layout=None)
        self.emit(tirx.DeclBuffer(view, data=storage.data))
        return Memory(self, view, dtype)

    def variable(self, initial: Index) -> Variable:
        variable = self._declare(self.index(initial), for_thread=False)
        variable.set(self.index(initial))
        return variable

    def _declare(self, sample: Expr, for_thread: bool) -> Variable:
        width = width_of(sample)
        return Variable(self, self._allocate(width, element_type(sample), for_thread), width)

    def let(self, value: Any) -> Any:
        """Evaluates `value` once, here."""
        if isinstance(value, tirx.IntImm) and value.ty == self.index_dtype:
            return int(value)
        if isinstance(value, int | tirx.Var):
            return value
        if element_type(value) == "bool":
            # TVM's code generator fails on a name for a vector of these. LLVM merges the copies.
            return value
        # TVM's simplifier expands names into their values, which takes exponential time on a
        # chain of selects or minima. It cannot see through memory, and LLVM removes the trip.
        relays, key = self._threads[-1].relays, str(value.ty)
        if key not in relays:
            relays[key] = self._declare(value, for_thread=True)
        relays[key].set(value)
        var = tirx.Var("v", value.ty)
        self.emit(tirx.Bind(var, relays[key].value))
        return var

    def unnested(self, value: Expr) -> Expr:
        """`value`, with the names that its sub-expressions have turned into those of `let`."""
        named: dict[tirx.Var, Expr] = {}

        def lifted(expr: Expr) -> Expr:
            while isinstance(expr, tirx.Let):
                if expr.var not in named:
                    named[expr.var] = self.index(self.let(lifted(expr.value)))
                expr = expr.body
            steps = [(tirx.Let, lifted), (tirx.Var, lambda var: named.get(var, var))]
            return tvm_ffi.structural_map(expr, steps, order="pre")

        return lifted(value)

    def unravel(self, flat: Index, extents: Sequence[Index]) -> list[Index]:
        """Row-major coordinates of `flat`."""
        coordinates: list[Index] = []
        for axis in reversed(range(len(extents))):
            if is_const(extents[axis], 1):
                coordinates.append(0)
            elif all(is_const(outer, 1) for outer in extents[:axis]):
                coordinates.append(flat)
            else:
                extent = 1 if is_const(extents[axis], 0) else extents[axis]
                coordinates.append(self.let(_truncated(tirx.truncmod, flat, extent)))
                flat = self.let(_truncated(tirx.truncdiv, flat, extent))
        return coordinates[::-1]

    def piece(self, total: Index, size: Index, first: Index) -> Index:
        """The length of the piece that starts at `first`, when `total` is cut every `size`."""
        if isinstance(total, int) and isinstance(size, int) and (total < size or total % size == 0):
            return min(total, size)
        return self.let(minimum(size, total - first))

    def emit(self, statement: tirx.Stmt) -> None:
        self._scopes[-1].append(statement)

    def loop(
        self, extent: Index, kind: tirx.ForKind = tirx.ForKind.SERIAL, **annotations: Any
    ) -> Iterator[Index]:
        extent = self.let(extent)
        if isinstance(extent, int) and extent <= 1 and kind == tirx.ForKind.SERIAL:
            yield from range(extent)
            return
        var = tirx.Var("i", self.index_dtype)
        self._open()
        yield var
        body = self._close()
        count = cast(self.index(extent), self.index_dtype)
        self.emit(tirx.For(var, self.index(0), count, kind, body, annotations=annotations))

    def steps(self, extent: Index) -> Iterator[Index]:
        """The innermost loop of a sum, unrolled if the choice says so."""
        for first, count in self.runs(extent, self._choice.get("unroll", 1)):
            for n in range(count):
                yield first + n

    def grid(self, extents: Sequence[Index]) -> Iterator[tuple[Index, ...]]:
        """Nested loops, the last extent innermost."""
        if not extents:
            yield ()
            return
        for first in self.loop(extents[0]):
            for rest in self.grid(extents[1:]):
                yield (first, *rest)

    def vectors(
        self, extent: Index, width: int, narrow: int | None = None
    ) -> Iterator[tuple[Index, Lanes]]:
        """Covers `extent` elements: a loop of whole vectors, then one partial vector.

        With a smaller width `narrow`, what is left goes in partial vectors of that width.
        """
        extent = self.let(extent)
        whole = self.let(extent // width)
        for i in self.loop(whole):
            yield i * width, Lanes(width)
        rest = 0 if width == 1 else self.let(extent - whole * width)
        if narrow and narrow < width:
            for i in self.loop(ceil_div(rest, narrow)):
                count = self.piece(rest, narrow, i * narrow)
                yield (
                    whole * width + i * narrow,
                    Lanes(narrow, None if is_const(count, narrow) else count),
                )
            return
        for _ in self.when(rest > 0):
            yield whole * width, Lanes(width, rest)

    def runs(self, count: Index, length: int) -> Iterator[tuple[Index, int]]:
        """Covers `count` items as (first, static length): runs of `length`, then what is left."""
        count = self.let(count)
        whole = self.let(count // length)
        for i in self.loop(whole):
            yield i * length, length
        rest = 0 if length == 1 else self.let(count - whole * length)
        if not isinstance(rest, int):
            for i in self.loop(rest):
                yield whole * length + i, 1
        elif rest:
            yield whole * length, rest

    def when(self, condition: Any) -> Iterator[None]:
        """A guarded block. A static condition emits the block bare, or not at all."""
        for _ in self.branches(condition, otherwise=False):
            yield None

    def branches(self, condition: Any, otherwise: bool = True) -> Iterator[bool]:
        """If and else: yields True inside the first, then False inside the second."""
        if isinstance(condition, bool | tirx.IntImm):
            if bool(condition) or otherwise:
                yield bool(condition)
            return
        bodies = [None, None]
        for position, taken in enumerate((True, False) if otherwise else (True,)):
            self._open()
            yield taken
            bodies[position] = self._close()
        self.emit(tirx.IfThenElse(condition, *bodies))

    def while_(self, condition: Expr) -> Iterator[None]:
        """A loop. `condition` is evaluated before each turn, so it should read variables."""
        self._open()
        yield None
        body = self._close()
        self.emit(tirx.While(condition, body))

    def workers(self, threaded: bool) -> Iterator[Worker]:
        """A block that every thread runs once, with scratch and variables of its own."""
        if not self._choice.get("threaded", threaded):
            yield Worker(0, 1)
            return
        count = self.let(
            tvm.ir.Call("tirx.tvm_call_packed", ["runtime.NumThreads"], ret_ty="int64")
        )
        for number in self.loop(count, tirx.ForKind.PARALLEL):
            self._threads.append(Thread())
            yield Worker(number, count)
            self._scopes[-1] = self._threads.pop().around(self._scopes[-1])

    def share(self, worker: Worker, extents: Sequence[Index]) -> Iterator[list[Index]]:
        """The worker's part of a grid: one contiguous range."""
        total = self.let(product(extents))
        first, end = (self.let(total * (worker.number + n) // worker.total) for n in (0, 1))
        for item in self.loop(end - first):
            yield self.unravel(self.let(first + item), extents)

    def parallel(self, extents: Sequence[Index], threaded: bool) -> Iterator[list[Index]]:
        """A grid whose points are independent."""
        for worker in self.workers(threaded):
            yield from self.share(worker, extents)

    def each(self, count: Index, threaded: bool = True) -> Iterator[Index]:
        """Independent items. A GPU's builder has the same method, so such a kernel suits both."""
        for (item,) in self.parallel([count], threaded):
            yield item

    def finish(self) -> tirx.PrimFunc:
        marks: dict[str, Any] = dict.fromkeys((SCHEDULED, EXPLICIT, "tirx.noalias"), True)
        marks |= {PARTS: sorted(self.parts)} if self.parts else {}
        attrs = tvm.ir.make_node("ir.DictAttrs", **marks)
        self._scopes[-1] = self._threads.pop().around(self._scopes[-1])
        # Relax's passes insist on a root block.
        root = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", self._close()))
        return tirx.PrimFunc(self._params, root, attrs=attrs)

    def _open(self) -> None:
        self._scopes.append([])

    def _close(self) -> tirx.Stmt:
        statements = self._scopes.pop() or [tirx.Evaluate(0)]
        return statements[0] if len(statements) == 1 else tirx.SeqStmt(statements)


def _truncated(operation: Any, a: Index, b: Index) -> Index:
    return operation(*alike(a, b))
