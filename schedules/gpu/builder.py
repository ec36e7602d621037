"""Writes a host function that launches GPU kernels. Indices are 32-bit, which GPUs prefer."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tvm
from tvm import tirx

from tvm_ext.hardware.machine import Machine, item_bytes
from tvm_ext.problems import Size, TensorSpec
from tvm_ext.schedules.dsl.builder import Builder, Memory, Thread, cast
from tvm_ext.schedules.dsl.index import Expr, Index, as_expr, ceil_div, maximum, round_up
from tvm_ext.schedules.gpu import ptx

WARP = 32
_RESIDENT_BLOCKS = "tirx.launch_bounds_min_blocks_per_sm"


def guarded(condition: Expr, value: Expr, otherwise: float = 0) -> Expr:
    """`value` is not evaluated unless the condition holds."""
    value = tvm.runtime.convert(value)
    if isinstance(condition, bool):
        return value if condition else tirx.const(otherwise, str(value.ty))
    return tirx.if_then_else(condition, value, tirx.const(otherwise, str(value.ty)))


def within(index: Index, extent: Index, tile: int) -> Expr:
    """Whether an index of whole tiles exists; plainly true if the tiles fit."""
    return True if isinstance(extent, int) and extent > 0 and extent % tile == 0 else index < extent


class GpuBuilder(Builder):
    index_dtype = "int32"
    has_math_library = True

    def __init__(self, machine: Machine, warps: int = 0) -> None:
        """A CUDA kernel that names its `warps` asks for shared memory at the launch, for more."""
        super().__init__()
        self.threads, self.is_cuda = WARP * warps or machine.threads, machine.kind == "cuda"
        self.machine, self.reports_later = machine, machine.reports_later
        self._never_a_height = itertools.count(2)  # each once, or the blocks would be joined
        self._is_dynamic, self._dynamic_bytes, self._most_dynamic = warps > 0, 0, 0

    def size(self, size: Size) -> Index:
        return size if isinstance(size, int) else cast(super().size(size), self.index_dtype)

    def let(self, value: Any) -> Any:
        if not isinstance(value, int | tirx.Var) and value.ty == "bool":
            return super().let(cast(value, "int32")) > 0
        return super().let(value)

    def opaque_parameter(self, name: str, spec: TensorSpec, scope: str) -> tirx.Buffer:
        """The next argument, in memory that only intrinsics can reach."""
        shape = [as_expr(size) for size in spec.shape]
        self._params.append(tirx.decl_buffer(shape, spec.dtype, name, scope=scope, layout=None))
        return self._params[-1]

    def launch(self, blocks: Index, resident: int = 0) -> Iterator[tuple[Index, Index]]:
        """A kernel: the numbers of the block, of which there is at least one, and of the thread.

        `resident` is the blocks that nvcc plans for on one multiprocessor. Left to itself, it may
        spill registers to fit one more.
        """
        extents = {"blockIdx.x": self.let(maximum(blocks, 1)), "threadIdx.x": self.threads}
        axes = {tag: tirx.Var(tag, self.index_dtype) for tag in extents}
        self._open()
        self._threads.append(Thread())
        yield axes["blockIdx.x"], axes["threadIdx.x"]
        if self._most_dynamic:
            self._ask_for_dynamic()
        self._scopes[-1] = self._threads.pop().around(self._scopes[-1])
        body = self._close()
        if resident:
            body = tirx.AttrStmt(self.index(0), _RESIDENT_BLOCKS, self.index(resident), body)
        for tag in reversed(extents):
            extent = self.index(extents[tag])
            axis = tirx.IterVar(tvm.ir.Range(self.index(0), extent), axes[tag], 1, tag)
            body = tirx.AttrStmt(axis, "thread_extent", extent, body)
        self.emit(body)

    def each(self, count: Index, threaded: bool = True) -> Iterator[Index]:
        """A kernel with a thread for each of `count` items."""
        count = self.let(count)
        for block, thread in self.launch(ceil_div(count, self.threads)):
            item = self.let(block * self.threads + thread)
            for _ in self.when(within(item, count, self.threads)):
                yield item

    def workspace(self, count: Index, dtype: str) -> Memory:
        """Device memory for passing values between kernels. `count` must not come from `let`."""
        shape = [self.index(maximum(count, 1))]
        storage, view = (tirx.decl_buffer(shape, dtype, "partial", layout=None) for _ in range(2))
        self._threads[0].buffers.append(storage)
        self.emit(tirx.DeclBuffer(view, data=storage.data))
        return Memory(self, view, dtype)

    def shared(self, count: int, dtype: str) -> Memory:
        if self._is_dynamic:
            return self._dynamic(count, dtype)
        options = {"scope": "shared", "layout": None, "data_alignment": 32}
        storage, view = (tirx.decl_buffer([count], dtype, "tile", **options) for _ in range(2))
        self._threads[-1].buffers.append(storage)
        self.emit(tirx.DeclBuffer(view, data=storage.data))
        return Memory(self, view, dtype)

    def _dynamic(self, count: int, dtype: str) -> Memory:
        """TVM does not see this as shared memory, or it would add barriers of its own."""
        view = tirx.decl_buffer([count], dtype, "tile", layout=None, data_alignment=16)
        start = tirx.reinterpret(view.data.ty, ptx.dynamic_shared(self._dynamic_bytes))
        self.emit(tirx.DeclBuffer(view, data=start))
        self._dynamic_bytes += round_up(count * item_bytes(dtype), 16)
        self._most_dynamic = max(self._most_dynamic, self._dynamic_bytes)
        return Memory(self, view, dtype)

    def release_shared(self) -> None:
        """After a barrier: later arrays may take the place of all those so far."""
        self._dynamic_bytes = 0

    def _ask_for_dynamic(self) -> None:
        """A buffer of the whole size makes TVM ask for that much at the launch.

        `explain` reads the size from the call that keeps the buffer in use.
        """
        options = {"scope": "shared.dyn", "layout": None}
        whole = tirx.decl_buffer([self._most_dynamic], "uint8", "dynamic", **options)
        self.emit(tirx.AllocBuffer(whole))
        ptx.call(self, "reserve", whole.data, self._most_dynamic)
        self._dynamic_bytes = self._most_dynamic = 0

    def barrier(self) -> None:
        self.emit(tirx.Evaluate(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared")))

    def unrolled(self, extent: Index) -> Iterator[Index]:
        return self.loop(extent, tirx.ForKind.UNROLLED)

    def rolled(self, extent: Index) -> Iterator[Index]:
        """A loop that nvcc must not unroll."""
        return self.loop(extent, disable_unroll=True)

    def apart(self) -> Iterator[None]:
        """A block that always runs, though ptxas cannot know, and so moves nothing out of."""
        return self.when(tirx.NE(ptx.value("grid_height"), next(self._never_a_height)))

    def is_below(self, index: Index, extent: Index) -> Expr:
        """And not negative."""
        if self.is_cuda and not isinstance(index, int):
            return ptx.value("is_below", index, self.index(extent)) > 0
        return (self.index(index) >= 0) & (self.index(index) < extent)

    def choose(self, condition: Expr, value: Index, otherwise: Index) -> Index:
        return tirx.Select(condition, self.index(value), self.index(otherwise))

    def reduce(
        self,
        thread: Index,
        group: int,
        values: Sequence[Expr],
        combine: Callable[[Expr, Expr], Expr],
    ) -> list[Expr]:
        """Each value combined over the `group` neighbouring threads, in a fixed order.

        Every thread of the block must get here, and every one gets its group's result.
        """

        def step(a: Expr, b: Expr) -> Expr:
            return self.let(combine(a, b))

        values, span = [self.let(value) for value in values], 1
        while self.is_cuda and span < min(group, WARP):
            values, span = [step(x, self._from_lane(x, span)) for x in values], 2 * span
        while span < group:
            fan = min(16, group // span)
            cells = [self.shared(self.threads, str(value.ty)) for value in values]
            self.barrier()
            for memory, value in zip(cells, values):
                memory[thread] = value
            self.barrier()
            first = thread // (span * fan) * (span * fan)
            values = [
                functools.reduce(step, [memory[first + n * span] for n in range(fan)])
                for memory in cells
            ]
            span *= fan
        return values

    def _from_lane(self, value: Expr, distance: int) -> Expr:
        """The value in the lane of the warp whose number differs in that bit."""
        every = tirx.const(2**WARP - 1, "uint32")
        return self.let(tirx.call_extern(str(value.ty), "__shfl_xor_sync", every, value, distance))

    def _allocate(self, count: int, dtype: str, for_thread: bool, **options: int) -> tirx.Buffer:
        if len(self._threads) > 1:
            buffer = tirx.decl_buffer([count], dtype, "local", scope="local", layout=None)
            self._threads[-1].buffers.append(buffer)
            return buffer
        # Outside a kernel TVM would allocate on the device, so the host's stack is asked for.
        buffer = tirx.decl_buffer([count], dtype, "host", layout=None, data_alignment=1)
        stack = tirx.tvm_stack_alloca("shape", ceil_div(count * item_bytes(dtype), 8))
        self._scopes[0].append(
            tirx.DeclBuffer(buffer, data=tirx.reinterpret(buffer.data.ty, stack))
        )
        return buffer


def builder_for(machine: Machine) -> Builder:
    """For a kernel that is written with `each`, and so suits any target."""
    return GpuBuilder(machine) if machine.is_gpu else Builder()
