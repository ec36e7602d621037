"""Outputs that become the next run's inputs without leaving the model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tvm_ext.errors import Error, choices
from tvm_ext.ir.signature import Kept, Port, Signature
from tvm_ext.runtime import device_tensors
from tvm_ext.runtime.failures import InputsRefused
from tvm_ext.runtime_rules import states as rules
from tvm_ext.runtime_rules.basic_tensors import copy_of
from tvm_ext.runtime_rules.inputs import Bound
from tvm_ext.runtime_rules.states import TOO_LONG, Link

# How exporters name a cache: an output's prefix, and its input's.
_PREFIXES = (("present.", "past_key_values."), ("present_", "past_"), ("present", "past"))

Ties = Mapping[str, str]  # from an output's name to an input's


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
    step.check_names(ties.values(), complete=False)
    position = [port.name for port in step.inputs].index

    def link(output: str, port: Port) -> Link:
        ends = declared.outputs.index(output), position(port.name), port.declared
        if output in kept:
            return Link(*ends, [kept[output].axis], position(step.token_of(kept[output])))
        sizes = enumerate(port.shape or ())
        return Link(*ends, [n for n, x in sizes if isinstance(x, str) and x not in others], -1)

    return [link(output, ports[name]) for output, name in ties.items()]


class State:
    """What `Model.state` returns. One thread at a time may use it."""

    def __init__(
        self,
        declared: Signature,
        step: Signature,
        ties: Ties,
        run: Callable[..., list[Any]],
        length: int,
    ) -> None:
        """Not public: use `Model.state`."""
        if not isinstance(length, int | np.integer) or length < 1:
            raise Error(f"length must be a positive integer, not {length!r}")
        self._declared, self._run, self._limit = declared, run, int(length)
        self._ties, self._links = dict(ties), links(declared, step, ties)
        self._names = [port.name for port in step.inputs]
        self._values: Sequence[Any] = []

    @property
    def ties(self) -> dict[str, str]:
        """For each tied output's name, its input's."""
        return dict(self._ties)

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names of those that are not tied, in the order that `run` returns them."""
        return tuple(name for name in self._declared.outputs if name not in self._ties)

    @property
    def length(self) -> int:
        """How many positions the first cache holds."""
        return int(rules.held_length(self._links, self._values))

    def reset(self) -> None:
        """The next run starts from empty caches, and from zeros in every other state."""
        self._values = []

    def truncate(self, length: int) -> None:
        """Forgets the positions from `length` on, as when a guessed token was wrong."""
        if not isinstance(length, int | np.integer):
            raise Error(f"length must be an integer, not {length!r}")
        self._values = rules.truncated(self._links, self._values, int(length))

    def values(self) -> dict[str, Any]:
        """Copies of the tied inputs, by name. There are none before the first run."""
        return {name: copy_of(x) for name, x in self._current(self._values).items()}

    def run(self, inputs: Mapping[str, Any], *, seed: int | None = None) -> list[Any]:
        """One step, from the inputs that are not tied. A refused step changes nothing.

        A tied input that is given replaces its state.
        """
        if not isinstance(inputs, Mapping):
            raise Error(f"inputs go in a dict from name to array, not a {type(inputs).__name__}")
        values = self._values
        if not values or not inputs.keys().isdisjoint(self._ties.values()):
            values = self._started(inputs)
        held = {name: x for name, x in zip(self._names, values) if x is not None}
        try:
            results = self._run({**inputs, **held}, seed=seed)
        except Error as error:
            raise self._explained(error, inputs, values) from None
        self._values = rules.advanced(self._links, values, results, self._limit)
        return [x for name, x in zip(self._declared.outputs, results) if name not in self._ties]

    def _explained(self, error: Error, inputs: Mapping[str, Any], values: Sequence[Any]) -> Error:
        """In the terms of the model's own inputs, and with the way out."""
        self._declared.check_names(inputs, complete=False)
        if TOO_LONG in str(error):
            return Error(TOO_LONG + str(error).partition(TOO_LONG)[2])
        if not isinstance(error, InputsRefused) and "has shape" not in str(error):
            return error
        given = {name: x.shape for name, x in inputs.items() if hasattr(x, "shape")}
        self._declared.bind(given)
        try:
            self._declared.bind(given | {x.port.name: x.held_shape(values) for x in self._links})
        except Error as misfit:
            error = misfit
        return Error(f"{error}{rules.misfit_advice(self._links, values, bool(self._values))}")

    def _current(self, values: Sequence[Any]) -> dict[str, Any]:
        found = {}
        for link in self._links if values else ():
            value = values[link.input]
            if link.token >= 0:
                value = value[(*[slice(None)] * link.growing[0], slice(len(values[link.token])))]
            found[link.port.name] = value
        return found

    def _started(self, inputs: Mapping[str, Any]) -> Sequence[Any]:
        """In memory of their own, so that the old values stay whole."""
        self._declared.check_names(inputs, complete=False)
        on_gpu = {name: x for name, x in inputs.items() if device_tensors.is_on_gpu(x)}
        here = {name: x for name, x in inputs.items() if name not in on_gpu}
        ports = Signature(tuple(x for x in self._declared.inputs if x.name in here), ())
        found = self._current(self._values) | on_gpu
        found |= zip((port.name for port in ports.inputs), ports.arrays(here))
        sizes = self._declared.bind({name: tuple(x.shape) for name, x in found.items()})
        bound = Bound([*sizes], [*sizes.values()])
        firsts = [
            found[x.port.name] if x.port.name in found else x.first_value(bound)
            for x in self._links
        ]
        return rules.holding(self._links, firsts, len(self._names), self._limit)
