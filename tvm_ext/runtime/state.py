"""Outputs that become the next run's inputs without leaving the model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tvm_ext.errors import Error, amount, choices
from tvm_ext.ir.signature import Kept, Port, Signature, dtype_called
from tvm_ext.runtime import arrays, device_tensors
from tvm_ext.runtime.failures import InputsRefused

DEFAULT_LENGTH = 4096
_TOO_LONG = "the state would have a length of "  # the kernel that stores says so too
# How exporters name a cache: an output's prefix, and its input's.
_PREFIXES = (("present.", "past_key_values."), ("present_", "past_"), ("present", "past"))

Ties = Mapping[str, str]  # from an output's name to an input's


class Link(NamedTuple):
    """A tie, as a step has it. The axes `growing` start empty.

    A cache that grows in place has one such axis, and its output becomes the input `token`.
    """

    output: str
    port: Port
    growing: tuple[int, ...]
    token: str = ""


def ties_of(signature: Signature, given: Ties | None) -> dict[str, str]:
    names = [port.name for port in signature.inputs]
    if given is None:
        renamed = (
            (x, new + x[len(old) :])
            for old, new in _PREFIXES[::-1]
            for x in signature.outputs
            if x.startswith(old)
        )
        given = {output: name for output, name in renamed if name in names}
        if not given:
            raise Error(
                "no output `present...` has an input `past...`, so name the ties among the outputs "
                f"{list(signature.outputs)} and the inputs {names}"
            )
    if not isinstance(given, Mapping) or not given:
        raise Error("a state needs a dict from each output's name to that of the input it becomes")
    for output in (x for x in given if x not in signature.outputs):
        raise Error(
            f"the model has no output called {output!r}: {choices(str(output), signature.outputs)}"
        )
    signature.check_names(given.values(), complete=False)
    if len(set(given.values())) < len(given):
        raise Error("two outputs are tied to one input")
    return dict(given)


def in_place(signature: Signature, ties: Ties, growing: Sequence[Sequence[Any]]) -> list[Kept]:
    """Those of `growing` that are tied so, along a symbolic axis."""
    shapes = {port.name: port.shape or () for port in signature.inputs}
    tied = (Kept(*x) for x in growing if ties.get(x[0]) == x[1])
    kept = (
        x._replace(axis=x.axis % len(shapes[x.input]))
        for x in tied
        if -len(shapes[x.input]) <= x.axis < len(shapes[x.input])
    )
    # A size that another input shares is not the cache's own.
    others = {n for name, shape in shapes.items() if name not in ties.values() for n in shape}
    return [
        x for x in kept if isinstance(size := shapes[x.input][x.axis], str) and size not in others
    ]


def links(declared: Signature, step: Signature, ties: Ties) -> list[Link]:
    ports, kept = {x.name: x for x in declared.inputs}, {x.output: x for x in step.kept}
    others = {n for x in declared.inputs if x.name not in ties.values() for n in x.shape or ()}

    def link(output: str, port: Port) -> Link:
        if output in kept:
            return Link(output, port, (kept[output].axis,), step.token_of(kept[output]))
        sizes = enumerate(port.shape or ())
        return Link(
            output, port, tuple(n for n, x in sizes if isinstance(x, str) and x not in others)
        )

    return [link(output, ports[name]) for output, name in ties.items()]


class State:
    """What `Model.state` returns. One thread at a time may use it."""

    def __init__(
        self, declared: Signature, links: Sequence[Link], run: Callable[..., list[Any]], length: int
    ) -> None:
        """Not public: use `Model.state`."""
        if not isinstance(length, int | np.integer) or length < 1:
            raise Error(f"length must be a positive integer, not {length!r}")
        self._declared, self._run, self._limit = declared, run, int(length)
        self._links = {link.port.name: link for link in links}
        self._values: dict[str, Any] = {}

    @property
    def ties(self) -> dict[str, str]:
        """For each tied output's name, its input's."""
        return {link.output: name for name, link in self._links.items()}

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names of those that are not tied, in the order that `run` returns them."""
        tied = self.ties
        return tuple(name for name in self._declared.outputs if name not in tied)

    @property
    def length(self) -> int:
        """How many positions the first cache holds."""
        for name, link in self._links.items() if self._values else ():
            for axis in link.growing:
                return int(self._values[link.token or name].shape[0 if link.token else axis])
        return 0

    def reset(self) -> None:
        """The next run starts from empty caches, and from zeros in every other state."""
        self._values = {}

    def truncate(self, length: int) -> None:
        """Forgets the positions from `length` on, as when a guessed token was wrong."""
        if not isinstance(length, int | np.integer) or not 0 <= length <= self.length:
            raise Error(f"a state of the length {self.length} cannot be cut to {length!r}")
        if not length:
            return self.reset()
        for name in (name for name, link in self._links.items() if not link.token):
            raise Error(f"input {name!r} does not grow in place, so its earlier values are gone")
        for link in self._links.values():
            if len(self._values[link.token]) != self.length:
                raise Error("the caches have different lengths, so they cannot be cut to one")
        self._values |= {x.token: self._values[x.token][:length] for x in self._links.values()}

    def values(self) -> dict[str, Any]:
        """Copies of the tied inputs, by name. There are none before the first run."""
        current = self._current(self._values).items()
        return {name: x.copy() if isinstance(x, np.ndarray) else x for name, x in current}

    def run(self, inputs: Mapping[str, Any], *, seed: int | None = None) -> list[Any]:
        """One step, from the inputs that are not tied. A refused step changes nothing.

        A tied input that is given replaces its state.
        """
        if not isinstance(inputs, Mapping):
            raise Error(f"inputs go in a dict from name to array, not a {type(inputs).__name__}")
        values = self._values
        if not values or not self._links.keys().isdisjoint(inputs):
            values = self._started(inputs)
        try:
            results = dict(zip(self._declared.outputs, self._run({**inputs, **values}, seed=seed)))
        except Error as error:
            raise self._explained(error, inputs, values) from None
        later = dict(values)
        for name, link in self._links.items():
            result = results.pop(link.output)
            if link.token:
                later[link.token] = result
            elif not _is_placeholder(link, result.shape):
                self._require_room(link, result.shape)
                later[name] = result
        self._values = later
        return list(results.values())

    def _explained(
        self, error: Error, inputs: Mapping[str, Any], values: Mapping[str, Any]
    ) -> Error:
        """In the terms of the model's own inputs, and with the way out."""
        if _TOO_LONG in str(error):
            return Error(_TOO_LONG + str(error).partition(_TOO_LONG)[2])
        if not isinstance(error, InputsRefused) and "has shape" not in str(error):
            return error
        given = {name: x.shape for name, x in inputs.items() if hasattr(x, "shape")}
        self._declared.bind(given)
        held = {name: tuple(x.shape) for name, x in self._current(values).items()}
        try:
            self._declared.bind(given | held)
        except Error as misfit:
            error = misfit
        name, shape = next(iter(held.items()))
        way_out = "call reset() first" if self._values else "give the tied inputs' first values"
        return Error(
            f"{error}; the state has {name!r} as {list(shape)}: for other sizes, {way_out}"
        )

    def _current(self, values: Mapping[str, Any]) -> dict[str, Any]:
        found = {name: values[name] for name in self._links if values}
        for name, link in self._links.items():
            if found and link.token:
                held = slice(len(values[link.token]))
                found[name] = found[name][(*[slice(None)] * link.growing[0], held)]
        return found

    def _require_room(self, link: Link, shape: Sequence[int]) -> None:
        for n in (n for n in link.growing if shape[n:] and shape[n] > self._limit):
            raise Error(f"{_TOO_LONG}{shape[n]}, and was made for {self._limit}")

    def _started(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """In memory of their own, so that the old values stay whole."""
        self._declared.check_names(inputs, complete=False)
        on_gpu = {name: x for name, x in inputs.items() if device_tensors.is_on_gpu(x)}
        here = {name: x for name, x in inputs.items() if name not in on_gpu}
        ports = Signature(tuple(x for x in self._declared.inputs if x.name in here), ())
        found = self._current(self._values) | on_gpu
        found |= zip((port.name for port in ports.inputs), ports.arrays(here))
        sizes = self._declared.bind({name: tuple(x.shape) for name, x in found.items()})
        values = {}
        for name, link in self._links.items():
            value = found[name] if name in found else _zeros(link.port, sizes)
            self._require_room(link, value.shape)
            if link.token:
                values[link.token] = np.zeros(value.shape[link.growing[0]], np.uint8)
                value = self._buffer(value, link.growing[0])
            elif isinstance(value, np.ndarray):
                value = value.copy()
            values[name] = value
        return values

    def _buffer(self, value: np.ndarray, axis: int) -> np.ndarray:
        """The room that is not used yet takes no memory."""
        shape = (*value.shape[:axis], self._limit, *value.shape[axis + 1 :])
        try:
            buffer = arrays.untouched_zeros(shape, value.dtype)
        except (OSError, OverflowError, MemoryError):
            size = amount(value.itemsize * float(np.prod(shape, dtype=float)))
            raise Error(
                f"a cache of the length {self._limit} needs {size}, which is too much"
            ) from None
        buffer[(*[slice(None)] * axis, slice(value.shape[axis]))] = value
        return buffer


def _is_placeholder(link: Link, shape: Sequence[int]) -> bool:
    """A merged decoder gives an empty batch for a cache that a step leaves as it is."""
    return any(size == 0 and n not in link.growing for n, size in enumerate(shape))


def _zeros(port: Port, sizes: Mapping[str, int]) -> np.ndarray:
    if port.shape is None:
        raise Error(f"input {port.name!r} has no shape, so its first value must be given")
    shape = [sizes.get(size, 0) if isinstance(size, str) else size for size in port.shape]
    return np.zeros(shape, dtype_called(port.dtype))
