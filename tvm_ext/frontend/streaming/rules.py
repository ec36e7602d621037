"""A node as its rule for streaming sees it, and the table of those rules."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import onnx
from onnx import helper

from tvm_ext.frontend.streaming.facts import Fact
from tvm_ext.frontend.streaming.step import Obstacle, Step, Track
from tvm_ext.runtime_rules.streams import Timing


class Layer(NamedTuple):
    """A node that reads a streamed tensor, and the step that it is written into."""

    node: onnx.NodeProto
    step: Step

    @property
    def data(self) -> Track:
        """The first input, for an operator that streams no other."""
        if [n for n, name in enumerate(self.node.input) if name in self.step.tracks] != [0]:
            raise Obstacle("combines positions from all of time")
        return self.step.tracks[self.node.input[0]]

    @property
    def result(self) -> Fact:
        return self.step.facts[self.node.output[0]]

    @property
    def rest(self) -> Sequence[str]:
        return self.node.input[1:]

    def timing(self, delay: int = 0, output: int = 0) -> Timing:
        facts = self.step.facts
        shape = facts[self.node.output[output]].shape
        axes = [n for n, size in enumerate(shape) if facts.grows(size)]
        line = facts.line(shape[axes[0]]) if len(axes) == 1 else None
        if line is None or line[0] < 1:
            raise Obstacle("has a result whose length does not follow the number of frames")
        return Timing(axes[0], *line, delay)

    def attribute(self, name: str, default: Any = None) -> Any:
        given = [helper.get_attribute_value(x) for x in self.node.attribute if x.name == name]
        value = given[0] if given and given[0] not in ([], b"") else default
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def values(self, position: int, attribute: str = "") -> list[Any]:
        """An input that is constant, or an older operator set's attribute. Empty if absent."""
        if not any(self.node.input[position : position + 1]):
            return list(self.attribute(attribute, []))
        value = self.step.facts[self.node.input[position]].constant
        if value is None:
            raise Obstacle(f"has an input {self.node.input[position]!r} that is not constant")
        return list(value.ravel().tolist())

    def avoids(self, axes: Sequence[int], reason: str) -> tuple[list[str], int]:
        """Streams as it is, unless the data's time is among the axes that the node works along."""
        data = self.data
        if data.timing.axis in [axis % data.fact.rank for axis in axes]:
            raise Obstacle(reason)
        return self.step.copy(self.node, [data.name, *self.rest]), data.timing.delay


Streamed = tuple[list[str], int]  # the results' names in the step, and their delay
Rule = Callable[[Layer], Streamed]
RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def add(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return add
