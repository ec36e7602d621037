"""The graph of one step, as it is written: its nodes, its states and its streamed tensors."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

from tvm_ext.errors import Error
from tvm_ext.frontend.graphs.writing import DOMAIN, GraphWriter
from tvm_ext.frontend.onnx import onnx_file
from tvm_ext.frontend.streaming.facts import Fact, Facts
from tvm_ext.runtime_rules.streams import CLOCK, Timing


class Obstacle(Error):
    """Why a node cannot stream, as the end of a sentence that names the node."""


class Track(NamedTuple):
    """A streamed tensor of the step, with what is known of it in a whole run.

    `origin` names it in every draft of the step. `sources` are the convolutions that could give it
    later at no cost, since nothing else waits for them.
    """

    name: str
    origin: str
    fact: Fact
    timing: Timing
    sources: frozenset[str] = frozenset()


class Needs(NamedTuple):
    """What one draft of a step learns for the next, to save it copies."""

    lateness: collections.Counter[str]  # by a convolution's result: how much too early it came
    kept: collections.Counter[str]  # by a track's origin: the most old positions that are read


class Step(GraphWriter):
    """Every track's `delay` is at least 0 and at least `-extra`.

    So no step computes a position that an end right after it would have changed.
    """

    def __init__(self, facts: Facts, opset: int, known: Needs) -> None:
        super().__init__(opset, "tvm_ext")
        self.facts, self.known = facts, known
        self.found = Needs(collections.Counter(), collections.Counter())
        self.states: list[tuple[onnx.ValueInfoProto, str]] = []  # each with its next value
        self.tracks: dict[str, Track] = {}  # by their names in the model
        self.activations: dict[str, onnx.NodeProto] = {}  # see `layers.convolution`
        self.least = 1
        self._windows: dict[tuple[str, int], str] = {}

    def fresh(self) -> str:
        return self.unique(self.scope)

    def constant(self, value: Any, dtype: Any = np.int64) -> str:
        return self.add_constant(np.asarray(value, dtype))

    def emit(self, op: str, *inputs: str, **attributes: Any) -> str:
        return self.add_node(op, inputs, **attributes).output[0]

    def copy(self, node: onnx.NodeProto, inputs: Sequence[str], **changes: Any) -> list[str]:
        """The node on other inputs, with some attributes replaced or, by None, removed."""
        outputs = [name and self.fresh() for name in node.output]
        given = {name: value for name, value in changes.items() if value is not None}
        name = onnx_file.node_name(node)
        self.nodes.append(helper.make_node(node.op_type, inputs, outputs, name, **given))
        self.nodes[-1].attribute.extend(x for x in node.attribute if x.name not in changes)
        return outputs

    def timing_of(self, track: Track) -> str:
        return self.constant([track.timing.rate, track.timing.extra, track.timing.delay])

    def needs_length(self, timing: Timing, length: int) -> None:
        self.least = max(self.least, -((timing.extra - length) // timing.rate))

    def shared_window(self, track: Track, least: int) -> tuple[str, int]:
        """The one window that all of a track's readers use, and how many old positions it has."""
        self.found.kept[track.origin] = max(self.found.kept[track.origin], least)
        kept = max(self.known.kept[track.origin], least)
        return self.window(track, kept), kept

    def state(self, like: Fact, sizes: Mapping[int, int]) -> tuple[str, str]:
        """The names of one that starts as zeros, and of its next value. `sizes` are by axis."""
        shape = [sizes.get(n, size) for n, size in enumerate(like.shape)]
        dims = [x if isinstance(x, int) else getattr(x, "name", None) for x in shape]
        if None in dims:
            raise Obstacle("has a size that is neither fixed nor one of the inputs' sizes")
        old, new = self.fresh(), self.fresh()
        self.states.append((helper.make_tensor_value_info(old, like.code, dims), new))
        return old, new

    def assign(self, name: str, value: str) -> None:
        self.nodes.append(helper.make_node("Identity", [value], [name]))

    def window(self, track: Track, kept: int) -> str:
        """The track after its last `kept` positions, with zeros beyond the tensor's ends."""
        key, axis = (track.name, kept), track.timing.axis
        if key in self._windows:
            return self._windows[key]
        inputs, outputs = [track.name, CLOCK, self.timing_of(track)], [self.fresh()]
        if kept:
            old, new = self.state(track.fact, {axis: kept})
            inputs, outputs = [*inputs, old], [*outputs, new]
        self.nodes.append(helper.make_node("Window", inputs, outputs, domain=DOMAIN, axis=axis))
        return self._windows.setdefault(key, outputs[0])

    def delayed(self, track: Track, delay: int) -> Track:
        if delay <= track.timing.delay:
            return track
        lag = delay - track.timing.delay
        window, kept = self.shared_window(track, lag)
        where = {"axis": track.timing.axis, "kept": kept, "first": kept - lag}
        name = self.emit("Cut", window, **where)
        timing = dataclasses.replace(track.timing, delay=delay)
        return Track(name, f"{track.origin} by {lag}", track.fact, timing)
