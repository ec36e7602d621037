"""Launches one program on a CUDA device, part by part, replaying the parts that repeat."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tvm_ffi

from tvm_ext.ir.signature import MEMORY_LIMIT
from tvm_ext.runtime import arrays, gpu_queue, transfers, vm
from tvm_ext.runtime.capture import Graph
from tvm_ext.runtime.program import Part, Program
from tvm_ext.runtime.replay import Graphs

_ALIGNMENT = 16  # kernels load that many bytes at a time, which a slice of a tensor may not allow
_BYTES_PER_LAUNCH = 1 << 20  # a copy of these takes about as long as a launch


class Launched(NamedTuple):
    """`main`'s results. The next run overwrites those at the addresses `in_graphs`.

    `graph` is the whole run, if one is.
    """

    results: list[Any]
    in_graphs: set[int]
    graph: Graph | None


class Runner:
    """Make it and use it only in its GPU's turn. It does not keep the program alive."""

    def __init__(self, program: Program, gpu: int) -> None:
        # One machine serves all runs and graphs, since each has its own copy of the weights.
        self.machine = program.new_machine(gpu)
        gpu_queue.wait()  # TVM does not wait for their upload
        first_setting = len(program.signature.inputs)
        arguments = tuple(range(first_setting + len(program.settings)))
        self._parts = program.parts or (Part(vm.MAIN, arguments, (), program.is_replayable),)
        self._limit_place = None
        if MEMORY_LIMIT in program.settings:
            self._limit_place = first_setting + program.settings.index(MEMORY_LIMIT)
        self._limit: tuple[int, Any] = (-1, None)
        last_uses = {n: part for part in self._parts for n in part.takes}
        self._spent = {x: [n for n in x.takes if last_uses[n] is x] for x in self._parts}
        self._graphs = Graphs()

    def forget_graphs(self) -> None:
        self._graphs = Graphs()

    def values(self, arguments: Sequence[Any]) -> dict[int, Any]:
        """What `launch` takes. Only the host reads the memory limit, so it stays there."""
        values = dict(enumerate(arguments))
        if self._limit_place is not None:
            if (limit := values[self._limit_place].item()) != self._limit[0]:
                self._limit = limit, arrays.to_tensor(np.array([limit], np.int64))
                self.forget_graphs()
            values[self._limit_place] = self._limit[1]
        return values

    def launch(
        self, values: dict[int, Any], stream: int, stays: bool = False, now: bool = False
    ) -> Launched:
        """Queues a run. After an error, `values` has what the parts before it gave.

        If the result `stays` on the device, it has to be copied out of a graph.
        """
        self._graphs.next_run()
        in_graphs, fixed, last = set[int](), {self._limit_place}, self._parts[-1]
        for part in self._parts:
            graph = self._graph(part, values, fixed, stream, stays and part is last, now)
            if graph:
                graph.set_inputs([values[n] for n in part.takes], stream)
                graph.launch(stream)
                results = graph.outputs
                in_graphs |= graph.addresses
                fixed.update(part.gives)
            else:
                self.place(values, part.takes, stream)
                results = self.machine.launch([values[n] for n in part.takes], part.function)
            if part is not last:
                values.update(zip(part.gives, results))
                for n in self._spent[part]:
                    del values[n]
        return Launched(results, in_graphs, graph if len(self._parts) == 1 else None)

    def place(self, values: dict[int, Any], places: Sequence[int], stream: int) -> None:
        """Replaces those of the values that kernels cannot take by copies on the device."""
        for n in places:
            if n != self._limit_place and _needs_copy(values[n]):
                values[n] = transfers.copy(values[n], self.machine, stream)

    def _graph(
        self,
        part: Part,
        values: dict[int, Any],
        fixed: set[int | None],
        stream: int,
        copies_results: bool,
        now: bool,
    ) -> Graph | None:
        if not part.is_replayable:
            return None
        taken = [values[n] for n in part.takes]
        sizes = [tuple(x) if isinstance(x, tvm_ffi.Shape) else x.shape for x in taken]
        are_fixed = [n in fixed for n in part.takes]
        capture = functools.partial(self._captured, part, taken, are_fixed, stream, copies_results)
        return self._graphs.find((part.function, copies_results, *sizes), capture, now)

    def _captured(
        self, part: Part, taken: list[Any], are_fixed: list[bool], stream: int, copies_results: bool
    ) -> Graph | None:
        """None too if the copies that fixed addresses need would cost more than the launches."""
        graph = Graph(self.machine, part.function)
        if not graph.capture(taken, are_fixed, stream):
            return None
        copied = [x for x, is_fixed in zip(taken, are_fixed) if not is_fixed]
        copied += graph.outputs if copies_results else ()
        sizes = [transfers.size_of(x) for x in copied if isinstance(x, tvm_ffi.Tensor)]
        return graph if graph.launches > len(sizes) + sum(sizes) / _BYTES_PER_LAUNCH else None


def _needs_copy(value: Any) -> bool:
    if not isinstance(value, tvm_ffi.Tensor):
        return isinstance(value, np.ndarray)
    # An empty tensor may have any strides, and kernels refuse all but row-major ones.
    return bool(value.data_ptr() % _ALIGNMENT or not value.numel())
