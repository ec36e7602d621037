"""The graph of one step, as it is written: its nodes, its states and its streamed tensors."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tvm_ext.errors import Error
from tvm_ext.frontend.onnx import onnx_file
from tvm_ext.frontend.onnx.ports import DOMAIN
from tvm_ext.frontend.streaming.facts import Fact, Facts
from tvm_ext.ir.streams import CLOCK, Timing


class Obstacle(Error):
    """Why a node cannot stream, as the end of a sentence that names the node."""


class Track(NamedTuple):
    """A streamed tensor of the step, with what is known of it in a whole run."""

    name: str
    fact: Fact
    timing: Timing


class Step:
    """Every track's `delay` is at least 0 and at least `-extra`.

    So no step computes a position that an end right after it would have changed.
    """

    def __init__(self, facts: Facts, opset: int) -> None:
        self.facts, self.opset = facts, opset
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self.states: list[tuple[onnx.ValueInfoProto, str]] = []  # each with its next value
        self.tracks: dict[str, Track] = {}  # by their names in the model
        self.activations: dict[str, onnx.NodeProto] = {}  # see `layers.convolution`
        self.least = 1
        self._numbers = itertools.count()
        self._windows: dict[tuple[str, int, bool], str] = {}

    def fresh(self) -> str:
        return f"tvm_ext.{next(self._numbers)}"

    def constant(self, value: Any, dtype: Any = np.int64) -> str:
        self.initializers.append(numpy_helper.from_array(np.asarray(value, dtype), self.fresh()))
        return self.initializers[-1].name

    def emit(self, op: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(op, inputs, [self.fresh()], **attributes))
        return self.nodes[-1].output[0]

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

    def window(self, track: Track, kept: int, whole: bool = True) -> str:
        """The track after its last `kept` positions, with zeros beyond the tensor's ends.

        Unless it is `whole`, it is cut to the track's own length, and so is the track made late.
        """
        key, axis = (track.name, kept, whole), track.timing.axis
        if key in self._windows:
            return self._windows[key]
        inputs, outputs = [track.name, CLOCK, self.timing_of(track)], [self.fresh()]
        if kept:
            dims = [self.facts.named(track.fact.size(n)) for n in range(track.fact.rank)]
            dims[axis] = kept
            if None in dims:
                raise Obstacle("has a size that is neither fixed nor one of the inputs' sizes")
            inputs.append(self.fresh())
            outputs.append(self.fresh())
            state = helper.make_tensor_value_info(inputs[-1], track.fact.code, dims)
            self.states.append((state, outputs[-1]))
        options = {"domain": DOMAIN, "axis": axis, "whole": int(whole)}
        self.nodes.append(helper.make_node("Window", inputs, outputs, **options))  # type: ignore[arg-type]
        return self._windows.setdefault(key, outputs[0])

    def delayed(self, track: Track, delay: int) -> Track:
        if delay <= track.timing.delay:
            return track
        name = self.window(track, delay - track.timing.delay, whole=False)
        return Track(name, track.fact, dataclasses.replace(track.timing, delay=delay))
