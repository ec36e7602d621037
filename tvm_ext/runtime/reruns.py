"""Repeats a small run without the virtual machine, whose steps would cost as much as the kernels.

One run is recorded: each kernel with its arguments, and each value that the machine read to choose
a branch or a size. A rerun copies new inputs in, calls the same kernels, and copies the outputs
out. If one of those values differs it gives up, and the machine runs the inputs as usual.
"""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tvm_ffi

from tvm_ext.ir.signature import SEED
from tvm_ext.runtime import arrays, library, pool
from tvm_ext.runtime.program import Program

# A longer run gains nothing, and larger tensors would lose the gain in being copied.
_MAX_SECONDS, _MAX_COPIED_BYTES = 1e-3, 64 << 10
_MAX_HELD_BYTES, _MAX_VALUES = 2 << 20, 1 << 14
_MAX_SIZES = 8  # sets of input sizes that have a recording
# Ordinary runs before a recording. The number doubles each time that one has to be made again.
_FIRST_WAIT = 8

_BUILTIN = "vm.builtin."
_SIZE_FORMULA = "compute_symbolic_expr"
_READING = {"read_if_cond", "tensor_to_shape"}
# What these do follows from the inputs' sizes and from what was read.
_SETTLED = {"alloc_shape_heap", "alloc_storage", "alloc_tensor", "check_shape_info", "copy"}
_SETTLED |= {"check_tensor_info", "make_prim_value", "make_shape", "make_tuple", "match_shape"}
_SETTLED |= {"null_value", "reshape", "shape_of", "tuple_getitem"}

_Key = tuple[tuple[tuple[int, ...], np.dtype], ...]


class _Recorder:
    """The virtual machine calls `on_call` before and after every function."""

    def __init__(self) -> None:
        self.values: list[Any] = []  # as native/rerun.h takes them
        self.is_repeatable, self._bytes = True, 0

    def on_call(self, func: Any, name: str, before: bool, result: Any, *args: Any) -> int:
        # The calls within one of the machine's own functions are seen one by one.
        if before or not self.is_repeatable or not isinstance(func, tvm_ffi.Function):
            return 0
        builtin = name.removeprefix(_BUILTIN)
        if name.startswith(_SIZE_FORMULA):
            return 0
        if builtin == name:
            self.values += [1 + len(args), func, *args]
            is_plain = all(isinstance(x, tvm_ffi.Tensor | int) for x in args)
            self.is_repeatable = is_plain and result is None
        elif builtin in _READING and isinstance(args[0], tvm_ffi.Tensor):
            read = arrays.to_array(args[0]).copy()
            self.values += [3, read.nbytes, args[0], arrays.to_tensor(read)]
        elif builtin == "alloc_storage":
            self._bytes += int(args[1][0])
        else:
            self.is_repeatable = builtin in _SETTLED or builtin in _READING
        self.is_repeatable &= self._bytes <= _MAX_HELD_BYTES and len(self.values) <= _MAX_VALUES
        return 0


class _Recording:
    """It owns all the memory that its kernels use, so only one thread may have it at a time."""

    def __init__(self, program: Program, arguments: Sequence[np.ndarray], threads: int) -> None:
        recorder, machine = _Recorder(), program.new_machine()
        self.inputs = [x.copy() for x in arguments]  # the settings too
        machine.watch(recorder.on_call)
        results = machine.run(program.arguments(machine, self.inputs), threads)
        machine.watch(None)
        self.outputs = list(map(arrays.to_array, results))
        self._kept = (program, machine, recorder.values)
        make = library.function("tvm_ext.rerun")
        self.call: Any = make(*recorder.values) if recorder.is_repeatable else None
        self.gain = 0  # the reruns that got to their end, less a few for each that did not


class Reruns:
    """Those of one model on this process's CPU. `names` are its inputs'."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._recordings: dict[_Key, _Recording] = {}
        self._waits: dict[_Key, tuple[float, float]] = {}  # the runs left, and the next wait

    def rerun(self, inputs: Mapping[str, Any], threads: int) -> list[np.ndarray] | None:
        """None if the inputs need an ordinary run, which also finds what is wrong with them."""
        if not self._recordings:
            return None
        try:
            given = [inputs[name] for name in self._names]
            key = tuple([(x.shape, x.dtype) for x in given])
            if len(inputs) != len(given):
                return None
            recording = self._recordings.pop(key)
        except (LookupError, AttributeError, TypeError):
            return None
        for place, array in zip(recording.inputs, given):
            place[...] = array
        try:
            is_complete = pool.with_threads(threads, recording.call)
        except (ValueError, RuntimeError):
            is_complete = False
        outputs = [x.copy() for x in recording.outputs] if is_complete else None
        recording.gain = min(recording.gain + 1, 64) if is_complete else recording.gain - 4
        if recording.gain >= 0:
            self._recordings[key] = recording
        return outputs

    def run(self, program: Program, arguments: list[np.ndarray], threads: int) -> list[np.ndarray]:
        """An ordinary run, which is recorded once it has been small and frequent."""
        start = time.perf_counter()
        outputs = program.run(arguments, threads)
        if time.perf_counter() - start > _MAX_SECONDS or SEED in program.settings:
            return outputs
        if sum([x.nbytes for x in (*arguments, *outputs)]) > _MAX_COPIED_BYTES:
            return outputs
        key = tuple([(x.shape, x.dtype) for x in arguments[: len(self._names)]])
        if key not in self._recordings and self._is_due(key) and pool.install():
            recording = _Recording(program, arguments, threads)
            if recording.call is None:
                self._waits[key] = (np.inf, np.inf)
            elif len(self._recordings) < _MAX_SIZES:
                self._recordings[key] = recording
            else:
                self._recordings = {key: recording}
        return outputs

    def _is_due(self, key: _Key) -> bool:
        if len(self._waits) > 32 * _MAX_SIZES:
            self._waits = {}
        left, wait = self._waits.get(key, (_FIRST_WAIT, _FIRST_WAIT))
        self._waits[key] = (left - 1, wait) if left else (2 * wait, 2 * wait)
        return not left
