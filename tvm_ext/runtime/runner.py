"""Launches one program on a CUDA device, part by part, replaying the parts that repeat."""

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
        self._graphs, self._uploads = Graphs(), dict[int, Any]()

    def forget(self) -> None:
        """Lets go of the graphs and the buffers of earlier runs."""
        self._graphs, self._uploads = Graphs(), {}

    def values(self, arguments: Sequence[Any]) -> dict[int, Any]:
        """What `launch` takes. Only the host reads the memory limit, so it stays there."""
        values = dict(enumerate(arguments))
        if self._limit_place is not None:
            if (limit := values[self._limit_place].item()) != self._limit[0]:
                self._limit = limit, arrays.to_tensor(np.array([limit], np.int64))
                self.forget()
            values[self._limit_place] = self._limit[1]
        return values

    def launch(
        self, values: dict[int, Any], stream: int, stays: bool = False, now: bool = False
    ) -> Launched:
        """Queues a run. After an error, `values` has what the parts before it gave.

        If the result `stays` on the device, it has to be copied out of a graph.
        """
        self._graphs.next_run()
        # A later graph reads an earlier one's results where they are: at `fixed` addresses.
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
                self.place(values, part.takes, stream, stays)
                results = self.machine.launch([values[n] for n in part.takes], part.function)
            if part is not last:
                values.update(zip(part.gives, results))
                for n in self._spent[part]:
                    del values[n]
        return Launched(results, in_graphs, graph if len(self._parts) == 1 else None)

    def place(
        self, values: dict[int, Any], places: Sequence[int], stream: int, stays: bool = False
    ) -> None:
        """Replaces those of the values that kernels cannot take by copies on the device."""
        for n in places:
            if n == self._limit_place or not _needs_copy(value := values[n]):
                continue
            if isinstance(value, np.ndarray) and not stays:
                values[n] = self._uploaded(n, value, stream)
            else:
                values[n] = transfers.copy(value, self.machine, stream)

    def _uploaded(self, place: int, array: np.ndarray, stream: int) -> Any:
        """In a buffer with no spare bytes, so that a sanitizer sees a kernel read past its end.

        Freeing one waits for the device, so it is used again, and only by runs that wait anyway.
        """
        tensor = self._uploads.get(place)
        if tensor is None or tensor.shape != array.shape:
            tensor = self._uploads[place] = transfers.exact_like(array, self.machine)
        transfers.write(array, tensor.data_ptr(), array.nbytes, stream)
        return tensor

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

        def captured() -> Graph | None:
            graph, are_fixed = Graph(self.machine, part.function), [n in fixed for n in part.takes]
            if not graph.capture(taken, are_fixed, stream):
                return None
            copied = [x for x, is_fixed in zip(taken, are_fixed) if not is_fixed]
            copied += graph.outputs if copies_results else ()
            return graph if graph.launches > _cost_in_launches(copied) else None

        sizes = [tuple(x) if isinstance(x, tvm_ffi.Shape) else x.shape for x in taken]
        return self._graphs.find((part.function, copies_results, *sizes), captured, now)


def _cost_in_launches(copied: list[Any]) -> float:
    """Of the copies that a graph's fixed addresses need. An array is uploaded in any case."""
    sizes = [transfers.size_of(x) for x in copied if isinstance(x, tvm_ffi.Tensor)]
    return len(sizes) + sum(sizes) / _BYTES_PER_LAUNCH


def _needs_copy(value: Any) -> bool:
    if not isinstance(value, tvm_ffi.Tensor):
        return isinstance(value, np.ndarray)
    # An empty tensor may have any strides, and kernels refuse all but row-major ones.
    return bool(value.data_ptr() % _ALIGNMENT or not value.numel())
