"""Outputs that become the next run's inputs.

A state's `values` lie by the positions of the step's inputs. There are none before the first run.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tvm_ext.errors import Error
from tvm_ext.runtime_rules.basic_tensors import (
    Tensor,
    Tensors,
    copy_of,
    placeholders,
    shape_of,
    with_room,
    zeros,
)
from tvm_ext.runtime_rules.inputs import Bound, Declared, Sizes, listed

DEFAULT_LENGTH = 4096
TOO_LONG = "the state would have a length of "


class Link(NamedTuple):
    """A tie, by the positions of a step's output and input. The axes `growing` start empty.

    A cache that grows in place has one such axis. Its output becomes the input at `token`, a vector
    that is as long as the cache. For any other tie, `token` is -1.
    """

    output: int
    input: int
    port: Declared
    growing: Sizes
    token: int

    def first_value(self, bound: Bound) -> Tensor:
        if not self.port.has_rank:
            raise Error(f"input {self.port.name!r} has no shape, so its first value must be given")
        return zeros(bound.shape(self.port), self.port.dtype)

    def require_room(self, shape: Sizes, limit: int) -> None:
        for axis in self.growing:
            if axis < len(shape) and shape[axis] > limit:
                raise Error(f"{TOO_LONG}{shape[axis]}, and was made for {limit}")

    def held_shape(self, values: Tensors) -> Sizes:
        """That of its value, without the room that a cache has yet to fill."""
        shape: list[int] = list(shape_of(values[self.input]))
        if self.token >= 0:
            shape[self.growing[0]] = shape_of(values[self.token])[0]
        return shape

    def is_left_alone(self, shape: Sizes) -> bool:
        """A merged decoder gives an empty batch for a cache that a step leaves as it is."""
        return 0 in [size for axis, size in enumerate(shape) if axis not in self.growing]


def _token(length: int) -> Tensor:
    return zeros([length], "uint8")


def held_length(links: Sequence[Link], values: Tensors) -> int:
    """That of the first cache."""
    for link in links:
        if values and link.growing:
            return link.held_shape(values)[link.growing[0]]
    return 0


def misfit_advice(links: Sequence[Link], values: Tensors, has_run: bool) -> str:
    """The end of a message about inputs whose sizes do not go with the state's."""
    held = f"{links[0].port.name!r} as {listed(links[0].held_shape(values))}"
    way_out = "reset it first" if has_run else "give the tied inputs' first values"
    return f"; the state has {held}: for other sizes, {way_out}"


def holding(links: Sequence[Link], firsts: Tensors, inputs: int, limit: int) -> Tensors:
    """The values for each link's first tensor, in memory of their own."""
    values: list[Tensor] = placeholders(inputs)
    for link, first in zip(links, firsts):
        link.require_room(shape_of(first), limit)
        if link.token >= 0:
            values[link.token] = _token(shape_of(first)[link.growing[0]])
            values[link.input] = with_room(first, link.growing[0], limit)
        else:
            values[link.input] = copy_of(first)
    return values


def advanced(links: Sequence[Link], values: Tensors, results: Tensors, limit: int) -> Tensors:
    """The values after a step that gave those results."""
    later: list[Tensor] = list(values)
    for link in links:
        result = results[link.output]
        if link.token >= 0:
            later[link.token] = result
        elif not link.is_left_alone(shape_of(result)):
            link.require_room(shape_of(result), limit)
            later[link.input] = result
    return later


def truncated(links: Sequence[Link], values: Tensors, length: int) -> Tensors:
    held = held_length(links, values)
    if length < 0 or length > held:
        raise Error(f"a state of the length {held} cannot be cut to {length}")
    if not length:
        return []
    shorter: list[Tensor] = list(values)
    for link in links:
        if link.token < 0:
            name = link.port.name
            raise Error(f"input {name!r} does not grow in place, so its earlier values are gone")
        if shape_of(values[link.token])[0] != held:
            raise Error("the caches have different lengths, so they cannot be cut to one")
        shorter[link.token] = _token(length)
    return shorter
