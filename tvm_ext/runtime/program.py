"""One compiled library, with what it needs of the machine and of its inputs."""

import functools
import secrets
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import tvm_ffi

from tvm_ext.errors import Error
from tvm_ext.hardware import host
from tvm_ext.ir import faults, guesses
from tvm_ext.ir.signature import FAULTS, MEMORY_LIMIT, SEED, Shapes, Signature
from tvm_ext.runtime import arrays, failures, gpus, memory, vm
from tvm_ext.runtime.vm import MAX_GPU_ELEMENTS, VirtualMachine
from tvm_ext.runtime.weights import Weights
from tvm_ext.runtime_rules.inputs import Footprint, require_fit, require_memory
from tvm_ext.runtime_rules.processors import Processor, require_cover


@dataclass(frozen=True)
class Platform:
    """What a library needs of the machine that runs it."""

    architecture: str
    features: tuple[str, ...]
    device: str = "cpu"

    def check(self) -> None:
        """Raises `Error` unless this machine can run such a library."""
        here = Platform(host.architecture(), tuple(host.features()), self.device)
        here.covers(self, "this machine")
        if self.device != "cpu":
            gpus.require(self.device)

    def covers(self, needed: "Platform", name: str = "the device") -> None:
        """Raises `Error` unless a machine of this platform can run a library for `needed`."""
        if needed.device != self.device:
            raise Error(f"the model was compiled for {needed.device}, and {name} is {self.device}")
        wanted, given = (Processor(x.architecture, x.features) for x in (needed, self))
        require_cover(wanted, given, name)


class Part(NamedTuple):
    """A function that does a stretch of `main`'s work. The last part gives `main`'s results.

    Parts pass on numbered tensors and shapes, of which the first are `main`'s arguments.
    """

    function: str
    takes: tuple[int, ...]
    gives: tuple[int, ...]
    is_replayable: bool


@dataclass(eq=False)
class Program:
    """`copied` lists the outputs that share memory with an input, a constant or another output.

    `checked` has the node that each check of sizes belongs to. `main` takes the inputs, then
    the `settings` that it names, and then `weights`. `faults` are the messages that its kernels
    may note. If it `is_replayable`, inputs of equal sizes always give the same launches.
    Otherwise that may hold for some of its `parts`.
    """

    signature: Signature
    device: str
    copied: tuple[int, ...]
    checked: tuple[str, ...]
    module: Callable[[], tvm_ffi.Module]
    binary: Callable[[], bytes]
    weights: Weights = field(default_factory=Weights)
    settings: tuple[str, ...] = ()
    faults: tuple[str, ...] = ()
    is_replayable: bool = False
    parts: tuple[Part, ...] = ()

    def __post_init__(self) -> None:
        self._idle: list[VirtualMachine] = []
        self.module, self.binary = functools.cache(self.module), functools.cache(self.binary)
        self._bound: list[Any] | None = None
        self._loading = threading.Lock()

    def load(self) -> list[Any]:
        """The weights as tensors in this process. The first call reads and packs them."""
        if self._bound is None:
            with self._loading:
                if self._bound is None:
                    kernel = functools.partial(vm.kernel, self.module())
                    self._bound = [arrays.to_tensor(x) for x in self.weights.load(kernel)]
        return self._bound

    def admit(
        self,
        shapes: Shapes,
        memory_limit: float,
        footprint: Callable[["Program", np.ndarray], np.ndarray],
    ) -> None:
        """Refuses inputs of these shapes, before anything is allocated, if they cannot run.

        `footprint` evaluates `vm.FOOTPRINT` wherever the program is loaded.
        """
        sizes = np.array([*self.signature.bind(shapes).values(), 0], np.int64)
        result = Footprint(*footprint(self, sizes).tolist())
        failed = int(result.failed_check)
        if failed >= 0 and guesses.found_wrong(self.checked[failed]):
            raise Error(f"node {self.checked[failed]}")
        require_fit(result, self.checked)
        if self.device != "cpu" and (count := result.most_elements) > MAX_GPU_ELEMENTS:
            raise Error(f"a tensor would have {count:,.0f} elements, too many for a GPU kernel")
        ports = [port.declared for port in self.signature.inputs if port.name in shapes]
        require_memory(result, memory_limit, ports, [shapes[port.name] for port in ports])

    def with_settings(
        self, inputs: list[np.ndarray], memory_limit: int, seed: int | None = None
    ) -> list[np.ndarray]:
        """Without a seed, each run gets another."""
        if not self.settings:
            return inputs
        values = {MEMORY_LIMIT: memory_limit}
        if SEED in self.settings:
            values[SEED] = secrets.randbits(64) if seed is None else seed
        words = (
            np.array([values[name] % 2**64], np.uint64) for name in self.settings if name != FAULTS
        )
        record = [np.zeros(faults.SIZE, np.int64)] if self.faults else []
        return [*inputs, *(word.view(np.int64) for word in words), *record]

    def outputs_among(self, results: list[Any]) -> list[Any]:
        """`main` gives its record of faults last."""
        return results[:-1] if self.faults else results

    def raise_fault(self, machine: VirtualMachine, tensors: Sequence[Any]) -> None:
        """Raises what a kernel noted in a run that has ended, from its arguments or results."""
        if self.faults:
            self.raise_noted(machine.download(tensors[-1]))

    def raise_noted(self, record: np.ndarray) -> None:
        if not record[0]:
            return
        code, *numbers = record
        for message in (x for x in self.faults if faults.code(x) == code):
            first, *rest = message.split(faults.NUMBER)
            raise Error(first + "".join(f"{number}{text}" for number, text in zip(numbers, rest)))

    def new_machine(self, gpu: int = 0) -> VirtualMachine:
        """One in this process. What it leaves in the pools is freed with the program."""
        _ = self._lease
        return VirtualMachine.start(self.module(), self.device, gpu)

    @functools.cached_property
    def _lease(self) -> memory.Lease:
        return memory.Lease()

    def _idle_machine(self) -> VirtualMachine:
        """There are as many as have ever run at once, however many threads have come and gone."""
        try:
            return self._idle.pop()
        except IndexError:
            return self.new_machine()

    def arguments(self, machine: VirtualMachine, inputs: Sequence[np.ndarray]) -> list[Any]:
        """What `main` takes, for a machine in this process."""
        return [*map(machine.upload, inputs), *self.load()]

    def run(
        self,
        inputs: Sequence[np.ndarray],
        threads: int,
        machine: VirtualMachine | None = None,
    ) -> list[np.ndarray]:
        """Runs in this process."""
        try:
            used = machine or self._idle_machine()
            lease, arguments = self._lease, self.arguments(used, inputs)
            try:
                results = self.outputs_among(used.run(arguments, threads))
            finally:
                # A later error may only follow from the fault.
                self.raise_fault(used, arguments)
            outputs = [lease.extended_by(used.download(tensor)) for tensor in results]
        except failures.FROM_TVM as error:
            raise failures.of_local_run(error) from None
        if machine is None:
            self._idle.append(used)
        for n in self.copied:
            outputs[n] = outputs[n].copy()
        return outputs
