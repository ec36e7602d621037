"""A compiled model."""

import threading
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tvm_ext.errors import Error, cause
from tvm_ext.files import PathLike
from tvm_ext.runtime import artifact, host
from tvm_ext.runtime.program import Program, SizeError
from tvm_ext.runtime.signature import Port, Shapes, Signature, describe

_MAX_REMEMBERED_SIZES = 256


class Model:
    """What `compile` and `load` return. It may be run from several threads at once."""

    def __init__(
        self,
        contents: artifact.Contents,
        threads: int | None = None,
        memory_limit: int | None = None,
        specialise: Callable[[Signature], Program] | None = None,
    ) -> None:
        """Not public: use `compile` or `load`."""
        self._contents, self._specialise = contents, specialise
        self._memory_limit = host.memory_bytes() if memory_limit is None else memory_limit
        self._dtypes = {port.name: np.dtype(port.dtype) for port in self.inputs}
        self._by_shapes: dict[tuple[tuple[int, ...], ...], Program] = {}
        self._lock = threading.Lock()
        self.threads = host.default_threads() if threads is None else threads

    @property
    def inputs(self) -> tuple[Port, ...]:
        """Each input's `name`, `dtype` and `shape`."""
        return self._contents.signature.inputs

    @property
    def outputs(self) -> tuple[str, ...]:
        """The outputs' names, in the order that `run` returns them."""
        return self._contents.signature.outputs

    @property
    def threads(self) -> int:
        """How many threads a run uses: at most one for each CPU that the process may use."""
        return self._threads

    @threads.setter
    def threads(self, count: int) -> None:
        if not isinstance(count, int) or count < 1:
            raise Error(f"threads must be a positive integer, not {count!r}")
        self._threads = min(count, len(host.cpus()))

    def run(self, inputs: Mapping[str, Any]) -> list[np.ndarray]:
        """The outputs in graph order. They stay valid after later runs; inputs are not changed."""
        arrays = self._arrays(inputs)
        program = self._program(arrays)
        try:
            return program.run(arrays, self._threads)
        except SizeError as error:
            if self._specialise is None or program.signature.is_static:
                raise Error(f"cannot run on {self._describe(arrays)}: {error}") from None
        # Sizes that were assumed equal differ, as when one of them is 1 and broadcasts.
        return self._program(arrays, exact=True).run(arrays, self._threads)

    def save(self, path: PathLike, *, source: bool = True) -> None:
        """Writes the model atomically. `source=False` leaves out the ONNX that it came from."""
        programs = self._contents.programs
        if all(program.signature != self._contents.signature for program in programs):
            if not programs:
                raise Error(
                    "this model is compiled for each input size on first use and holds none yet: "
                    "run it at the sizes you need before saving, or pin them"
                )
            warnings.warn(f"{path} holds only these input sizes: {self._held()}", stacklevel=2)
        artifact.write(self._contents, path, source)

    def __repr__(self) -> str:
        return f"<tvm_ext.Model ({', '.join(map(str, self.inputs))}) -> {', '.join(self.outputs)}>"

    def _arrays(self, inputs: Mapping[str, Any]) -> list[np.ndarray]:
        if not isinstance(inputs, Mapping):
            raise Error(f"run takes a dict from input name to array, not {type(inputs).__name__}")
        if inputs.keys() != self._dtypes.keys():
            self._contents.signature.check_names(inputs, complete=True)
        arrays = []
        for name, dtype in self._dtypes.items():
            try:
                array = np.asarray(inputs[name])
            except (ValueError, TypeError, RuntimeError) as error:
                raise Error(f"input {name!r} is not an array: {cause(error)}") from None
            if array.dtype != dtype:
                raise Error(f"input {name!r} is {array.dtype}, but the model takes {dtype}")
            arrays.append(array)
        return arrays

    def _program(self, arrays: list[np.ndarray], exact: bool = False) -> Program:
        key = tuple(array.shape for array in arrays)
        program = None if exact else self._by_shapes.get(key)
        if program is None:
            with self._lock:
                program = self._find(dict(zip(self._dtypes, key)), exact)
                if len(self._by_shapes) >= _MAX_REMEMBERED_SIZES:
                    self._by_shapes.clear()
                self._by_shapes[key] = program
        return program

    def _find(self, shapes: dict[str, tuple[int, ...]], exact: bool) -> Program:
        general, programs = self._contents.signature, self._contents.programs
        pinned = general.pin(shapes)
        wanted = [pinned] if exact else [pinned, general]
        program = next(
            (x for signature in wanted for x in programs if x.signature == signature), None
        )
        if program is None:
            if self._specialise is None:
                raise Error(
                    f"cannot run on {_describe(shapes)}: the model holds only these input sizes: {self._held()}"
                )
            program = self._specialise(pinned)
            programs.append(program)
        self._contents.platform.check()
        needed = program.footprint(shapes)
        if needed > self._memory_limit:
            raise Error(
                f"a run on {_describe(shapes)} needs {needed / 2**20:,.0f} MiB, over the "
                f"memory limit of {self._memory_limit / 2**20:,.0f} MiB"
            )
        return program

    def _describe(self, arrays: list[np.ndarray]) -> str:
        return _describe({name: array.shape for name, array in zip(self._dtypes, arrays)})

    def _held(self) -> str:
        return "; ".join(", ".join(map(str, x.signature.inputs)) for x in self._contents.programs)


def _describe(shapes: Shapes) -> str:
    return (
        ", ".join(f"{name} of shape {describe(shape)}" for name, shape in shapes.items())
        or "no input"
    )


def load(path: PathLike, *, threads: int | None = None, memory_limit: int | None = None) -> Model:
    """Opens a file that `Model.save` wrote, without loading the compiler.

    The file holds native code: load only what you trust. The options are those of `compile`.
    """
    return Model(artifact.read(path), threads, memory_limit)
