"""Where a program runs: the interface, and this process."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from tvm_ext.errors import Error
from tvm_ext.hardware import host
from tvm_ext.runtime import gpus, vm
from tvm_ext.runtime.on_cuda import OnCuda
from tvm_ext.runtime.program import Platform, Program
from tvm_ext.runtime.timing import median_ms
from tvm_ext.runtime_rules.limits import usable_memory


class Executor(Protocol):
    def accept(self, platform: Platform) -> None:
        """Raises `Error` if code for `platform` is known not to run here."""

    def threads(self, count: int | None) -> int:
        """How many threads a run gets when `count` are asked for."""

    def memory(self, program: Program) -> int:
        """The bytes of the device that runs the program."""

    def footprint(self, program: Program, sizes: np.ndarray) -> np.ndarray:
        """The result of the program's `vm.FOOTPRINT`."""

    def run(self, program: Program, inputs: Sequence[np.ndarray], threads: int) -> list[np.ndarray]:
        """The program's outputs."""

    def time(
        self, program: Program, inputs: Sequence[np.ndarray], threads: int, seconds: float
    ) -> float:
        """The median milliseconds of a run, over about `seconds`."""


class InProcess:
    def __init__(self, gpu: int = 0) -> None:
        if not isinstance(gpu, int) or gpu < 0:
            raise Error(f"gpu must be the number of a device, from 0, not {gpu!r}")
        self.gpu, self.cuda = gpu, OnCuda(gpu)

    def accept(self, platform: Platform) -> None:
        platform.check()
        if self.gpu and platform.device != "cuda":
            raise Error(
                f"only a model for cuda takes a GPU's number, and this is for {platform.device}"
            )
        if self.gpu:
            gpus.require("cuda", self.gpu)

    def threads(self, count: int | None) -> int:
        return host.usable_threads(count)

    def memory(self, program: Program) -> int:
        return usable_memory() if program.device == "cpu" else gpus.memory(program.device, self.gpu)

    def footprint(self, program: Program, sizes: np.ndarray) -> np.ndarray:
        return vm.footprint(program.module(), sizes)

    def run(self, program: Program, inputs: Sequence[np.ndarray], threads: int) -> list[np.ndarray]:
        if program.device == "cuda":
            return self.cuda.run(program, inputs)
        return program.run(inputs, threads)

    def time(
        self, program: Program, inputs: Sequence[np.ndarray], threads: int, seconds: float
    ) -> float:
        self.run(program, inputs, threads)
        if program.device == "cuda":
            return self.cuda.time(program, inputs, seconds)
        machine = program.new_machine()
        tensors = program.arguments(machine, inputs)
        return median_ms(lambda: machine.run(tensors, threads), seconds)
