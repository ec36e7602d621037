"""From a graph in which every layer slides along time to one step of its stream."""

import collections

import onnx
from onnx import helper

from tvm_ext.errors import Error
from tvm_ext.frontend.graphs import cutting, walking
from tvm_ext.frontend.onnx import onnx_file
from tvm_ext.frontend.streaming.facts import Facts
from tvm_ext.frontend.streaming.layers import REASONS, pointwise
from tvm_ext.frontend.streaming.recurrences import RECURRENT
from tvm_ext.frontend.streaming.rules import RULES, Layer
from tvm_ext.frontend.streaming.step import Needs, Obstacle, Step, Track
from tvm_ext.runtime_rules.streams import CLOCK, Plan, Timing

_KEEP_ZERO = ("LeakyRelu", "Relu", "Elu")
# The input that may hold the whole length, since the operator's rule does without it.
_LENGTH_INPUTS = {"Expand": 1, "Reshape": 1, "Slice": 2, "Resize": 3}


class CannotStream(Error):
    def __init__(self, cause: str) -> None:
        super().__init__(f"the model cannot stream exactly: {cause}")

    @classmethod
    def at(cls, node: onnx.NodeProto, reason: object) -> "CannotStream":
        return cls(f"node {onnx_file.node_name(node)!r} ({node.op_type}) {reason}")


def step_of(model: onnx.ModelProto, time: str) -> tuple[onnx.ModelProto, Plan]:
    """`time` is the symbolic size of the inputs that counts the frames."""
    facts = Facts(model, time)

    def draft(lateness: collections.Counter[str], kept: collections.Counter[str]) -> _Rewriting:
        return _Rewriting(model, time, Step(facts, onnx_file.opset(model), Needs(lateness, kept)))

    # The windows' lengths depend on the delays, so it takes a draft to settle each.
    lateness = draft(collections.Counter(), collections.Counter()).found.lateness
    return draft(lateness, draft(lateness, collections.Counter()).found.kept).result()


class _Rewriting:
    def __init__(self, model: onnx.ModelProto, time: str, step: Step) -> None:
        self._model, self._ports = model, onnx_file.signature(model).inputs
        self._facts, self._step, self.found = step.facts, step, step.found
        self._readers = collections.Counter(x for node in model.graph.node for x in node.input)
        outputs = [info.name for info in model.graph.output]
        self._needed = walking.reads(*walking.needed(model.graph.node, outputs))
        # What is not streamed and yet depends on the length, with the node that first did.
        self._lengths: dict[str, onnx.NodeProto] = {}
        self._initializers: list[onnx.TensorProto] = []
        self._slides = False
        for port in self._ports:
            axes = [n for n, size in enumerate(port.shape or ()) if size == time]
            if len(axes) > 1:
                raise CannotStream(f"input {port.name!r} has time on two axes")
            if axes:
                timing = Timing(axes[0], rate=1, extra=0, delay=0)
                step.tracks[port.name] = Track(port.name, port.name, step.facts[port.name], timing)
        self._add_graph(model.graph)

    def result(self) -> tuple[onnx.ModelProto, Plan]:
        step, graph = self._step, self._model.graph
        for info in graph.output:
            if info.name not in step.tracks:
                raise CannotStream(f"its output {info.name!r} does not grow with the frames")
        if not self._slides:
            raise CannotStream("it has no convolution or recurrent layer along a symbolic size")
        tracks = [step.tracks[info.name] for info in graph.output]
        inputs = [x for x in graph.input if x.name in {port.name for port in self._ports}]
        inputs.append(helper.make_tensor_value_info(CLOCK, onnx.TensorProto.INT64, [2]))
        inputs += [info for info, _ in step.states]
        outputs = [*(track.name for track in tracks), *(name for _, name in step.states)]
        tensors = [*self._initializers, *step.initializers({*step.constants})]
        axes = [
            step.tracks[x.name].timing.axis if x.name in step.tracks else -1 for x in self._ports
        ]
        plan = Plan(tuple(axes), tuple(track.timing for track in tracks), step.least)
        return cutting.part(self._model, step.nodes, outputs, inputs, tensors), plan

    def _add_graph(self, graph: onnx.GraphProto) -> None:
        for tensor in graph.initializer:
            self._facts.add_initializer(tensor)
            self._initializers.append(tensor)
        for node in graph.node:
            try:
                self._add(node)
            except Obstacle as obstacle:
                raise CannotStream.at(node, obstacle) from None

    def _add(self, node: onnx.NodeProto) -> None:
        facts, step = self._facts, self._step
        condition = facts.get(node.input[0]) if node.op_type == "If" else None
        if condition and condition.constant is not None:
            return self._add_branch(node, "then_branch" if condition.constant else "else_branch")
        if onnx_file.is_random(node):
            raise Obstacle("draws random numbers, which a stream would draw differently")
        facts.add_results(node, is_layer=any(x in step.tracks for x in node.input[:1]))
        reads = walking.reads(node)
        if not reads.isdisjoint(step.tracks) and node.op_type != "Shape":
            return self._add_layer(node)
        known = [facts[name].constant if name in facts else None for name in node.output]
        follows_time = any(name in step.tracks or name in self._lengths for name in reads)
        if follows_time and all(value is not None for value in known):
            self._initializers += map(onnx.numpy_helper.from_array, known, node.output)  # type: ignore[arg-type]
            return None
        step.nodes.append(onnx.NodeProto())
        step.nodes[-1].CopyFrom(node)
        step.nodes[-1].input[:] = [
            step.tracks[x].name if x in step.tracks else x for x in node.input
        ]
        for name in node.output if follows_time else ():
            values = facts[name].values if name in facts else None
            if values is None or any(map(facts.grows, values.flat)):
                self._lengths[name] = node
        return None

    def _add_branch(self, node: onnx.NodeProto, taken: str) -> None:
        branch = next(x.g for x in node.attribute if x.name == taken)
        self._add_graph(branch)
        for inner, outer in zip(branch.output, node.output):
            self._add(helper.make_node("Identity", [inner.name], [outer], node.name))

    def _add_layer(self, node: onnx.NodeProto) -> None:
        facts, step, op = self._facts, self._step, node.op_type
        if op not in RULES or not onnx_file.is_standard(node.domain):
            raise Obstacle(REASONS.get(op, "is not among the operators that stream"))
        for position, name in enumerate(node.input):
            if name in self._lengths and position != _LENGTH_INPUTS.get(op):
                raise Obstacle(f"reads {name!r}, which depends on the whole length")
        if not all(name in facts for name in (*node.input, *node.output[:1]) if name):
            raise Obstacle("has tensors whose sizes cannot be related to the number of frames")
        layer = Layer(node, step)
        names, delay = RULES[op](layer)
        for name in self._needed.intersection(node.output[len(names) :]):
            raise Obstacle(f"gives {name!r}, which is known only at the end")
        for n, (name, result) in enumerate(zip(node.output, names)):
            if name in facts:
                timing, sources = layer.timing(delay, n), self._sources(node)
                step.tracks[name] = Track(result, name, facts[name], timing, sources)
                step.needs_length(step.tracks[name].timing, 1)
        self._slides |= op in ("Conv", "ConvTranspose", *RECURRENT)
        if op in _KEEP_ZERO and self._readers[node.input[0]] > 1:
            step.activations[node.output[0]] = node

    def _sources(self, node: onnx.NodeProto) -> frozenset[str]:
        if self._readers[node.output[0]] != 1:
            return frozenset()
        if RULES[node.op_type] is pointwise:
            tracks = [self._step.tracks[x] for x in node.input if x in self._step.tracks]
            return frozenset(source for track in tracks for source in track.sources)
        return frozenset(node.output[:1] if node.op_type == "Conv" else ())
