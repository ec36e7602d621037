"""A model's inputs and outputs, and the checks on what a caller passes."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from tvm_ext.errors import Error, cause
from tvm_ext.runtime_rules import inputs as rules

Shapes = Mapping[str, Sequence[int]]

HALVES = ("float16", "bfloat16")
FLOATS = ("float32", "float64", *HALVES)
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
DTYPES = (*FLOATS, *INTEGERS, "bool")
# What a program may take after the model's inputs, each an int64 vector of one element.
SEED, MEMORY_LIMIT = "tvm_ext.seed", "tvm_ext.memory_limit"
_CAPACITY = "tvm_ext.capacity"
FAULTS = "tvm_ext.faults"  # the last setting: see `ir.faults`


def dtype_called(name: str) -> np.dtype:
    return np.dtype(getattr(ml_dtypes, name, name))


def describe(shape: Sequence[int | str] | None) -> str:
    return "[...]" if shape is None else rules.bracketed([*map(str, shape)])


@dataclass(frozen=True)
class Port:
    """An input. A string in `shape` names a size chosen at run time; None is an unknown rank."""

    name: str
    dtype: str
    shape: tuple[int | str, ...] | None

    def __str__(self) -> str:
        return self.declared.text()

    @functools.cached_property
    def declared(self) -> rules.Declared:
        """As the runtime's rules take it."""
        sizes = [-1 if isinstance(size, str) else size for size in self.shape or ()]
        words = [str(size) for size in self.shape or ()]
        return rules.Declared(self.name, self.dtype, self.shape is not None, sizes, words)


class Kept(NamedTuple):
    """A cache that grows in place along `axis`. `size` is the name that its length had."""

    output: str
    input: str
    axis: int
    size: str = ""


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Port, ...]
    outputs: tuple[str, ...]
    # The guesses that a program makes the other way round: see `ir.guesses`.
    reversed: tuple[str, ...] = ()
    kept: tuple[Kept, ...] = ()  # only in a program for a `State`

    @classmethod
    def restored(cls, stored: Mapping[str, Any]) -> "Signature":
        """From its fields as JSON holds them."""
        inputs = tuple(
            Port(x["name"], x["dtype"], None if x["shape"] is None else tuple(x["shape"]))
            for x in stored["inputs"]
        )
        kept = tuple(Kept(*x) for x in stored.get("kept", ()))
        return cls(inputs, tuple(stored["outputs"]), tuple(stored.get("reversed", ())), kept)

    def keeping(self, caches: Sequence[Kept]) -> "Signature":
        """With a buffer for each of those inputs, and last a token for each of their lengths."""
        ports, kept = {port.name: port for port in self.inputs}, list[Kept]()
        for cache in caches:
            shape = list(ports[cache.input].shape or ())
            kept.append(cache._replace(size=str(shape[cache.axis])))
            shape[cache.axis], token = _CAPACITY, self.token_of(kept[-1])
            ports[cache.input] = dataclasses.replace(ports[cache.input], shape=tuple(shape))
            ports[token] = Port(token, "uint8", (kept[-1].size,))
        return dataclasses.replace(self, inputs=tuple(ports.values()), kept=tuple(kept))

    @staticmethod
    def token_of(cache: Kept) -> str:
        """The input whose length is that of the cache."""
        return f"tvm_ext.held.{cache.size}"

    def reversing(self, guess: str) -> "Signature":
        return dataclasses.replace(self, reversed=tuple(sorted({*self.reversed} ^ {guess})))

    @property
    def is_static(self) -> bool:
        return all(
            port.shape is not None and all(isinstance(size, int) for size in port.shape)
            for port in self.inputs
        )

    def describe(self) -> str:
        return ", ".join(map(str, self.inputs)) or "no input"

    @functools.cached_property
    def _dtypes(self) -> dict[str, np.dtype]:
        return {port.name: dtype_called(port.dtype) for port in self.inputs}

    def arrays(
        self, inputs: Mapping[str, Any], kept: Mapping[str, Any] | None = None
    ) -> list[np.ndarray]:
        """The inputs in order, their names and types checked. Those of `kept` are on a GPU."""
        if not isinstance(inputs, Mapping):
            raise Error(f"inputs go in a dict from name to array, not a {type(inputs).__name__}")
        if inputs.keys() != self._dtypes.keys():
            self.check_names(inputs, complete=True)
        arrays = []
        for port, (name, dtype) in zip(self.inputs, self._dtypes.items()):
            try:
                array = kept[name] if kept and name in kept else np.asarray(inputs[name])
            except (ValueError, TypeError, RuntimeError) as error:
                raise Error(f"input {name!r} is not an array: {cause(error)}") from None
            if array.dtype != (dtype.name if kept and name in kept else dtype):
                rules.require_type(port.declared, str(array.dtype))
            arrays.append(array)
        return arrays

    def check_names(self, given: Collection[str], complete: bool) -> None:
        rules.require_known(given, self._dtypes)
        if complete:
            rules.require_all(given, [port.declared for port in self.inputs])

    def bind(self, shapes: Shapes) -> dict[str, int]:
        """The value of each symbolic size in `shapes`, which must fit the inputs they name."""
        if not isinstance(shapes, Mapping):
            raise Error(f"shapes go in a dict from input name to shape, not {shapes!r}")
        self.check_names(shapes, complete=False)
        ports: list[rules.Declared] = []
        last: tuple[Any, Any] = None, None
        for port in (x for x in self.inputs if x.name in shapes):
            shape = shapes[port.name]
            if type(shape) is tuple and last == (port.shape, shape):
                continue  # a decoder has dozens of like caches
            last = port.shape, shape if type(shape) is tuple else None
            if not isinstance(shape, Sequence) or not all(
                (type(n) is int or isinstance(n, Integral)) and n >= 0 for n in shape
            ):
                raise Error(
                    f"the shape of input {port.name!r} must list whole numbers, not {shape!r}"
                )
            ports.append(port.declared)
        return dict(zip(*rules.bind_sizes(ports, [shapes[port.name] for port in ports])))

    def untied(self) -> "Signature":
        """This signature with a name of its own for each symbolic size."""

        def renamed(port: Port) -> Port:
            sizes = enumerate(port.shape or ())
            shape = tuple(f"{port.name}[{n}]" if isinstance(x, str) else x for n, x in sizes)
            return dataclasses.replace(port, shape=port.shape and shape)

        return Signature(tuple(map(renamed, self.inputs)), self.outputs, (), self.kept)

    def with_ones(self, shapes: Shapes) -> "Signature":
        """This signature with those symbolic sizes fixed that are 1 in `shapes`."""
        ones = {name for name, size in self.bind(shapes).items() if size == 1}

        def fixed(port: Port) -> Port:
            shape = port.shape and tuple(1 if size in ones else size for size in port.shape)
            return dataclasses.replace(port, shape=shape)

        return Signature(tuple(map(fixed, self.inputs)), self.outputs, (), self.kept)

    def pin(self, shapes: Shapes) -> "Signature":
        """This signature with `shapes` fixed, in every input that shares their symbolic sizes."""
        values = self.bind(shapes)

        def pinned(port: Port) -> Port:
            if port.name in shapes:
                return dataclasses.replace(port, shape=tuple(map(int, shapes[port.name])))
            if port.shape is None:
                return port
            sizes = (
                values.get(size, size) if isinstance(size, str) else size for size in port.shape
            )
            return dataclasses.replace(port, shape=tuple(sizes))

        return Signature(tuple(map(pinned, self.inputs)), self.outputs, (), self.kept)
