"""Compares a model section by section, each starting from the reference's values.

All the sections form one model, so they take one compile. At each cut our own value becomes an
output, and a new input carries the reference's. That input is flat, and takes its shape from our
value, so that sizes stay as symbolic as they are in the whole model.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper

from tvm_ext.frontend.graphs import walking
from tvm_ext.verify import conditioning, parts
from tvm_ext.verify.cuts import Cuts
from tvm_ext.verify.reference import Inputs
from tvm_ext.verify.reference.compare import Comparison, compare
from tvm_ext.verify.reference.tolerance import Tolerance

_OURS, _GIVEN, _SHAPE = ":computed", ":reference", ":shape"
_TIED_SHARE = 1e-3  # ten times as many as lie within a rounding error of a tie
_COARSE_RTOL = 5e-2  # a few steps of an 8-bit number


class Sections:
    def __init__(self, whole: onnx.ModelProto, feeds: Inputs, cuts: Cuts) -> None:
        self.cuts, self._given = cuts, dict(feeds)
        self._nodes = [
            parts.renamed_output(node, cuts.values, _OURS)
            for node in walking.needed(whole.graph.node, parts.output_names(whole))
        ]
        last = [name for name in parts.output_names(whole) if name not in cuts.values]
        self.names = [name + _OURS for name in cuts.values] + last
        self.model = parts.part(whole, _joined(self._nodes, cuts), self.names)
        self.feeds = dict(feeds)
        for name, value in cuts.values.items():
            code = helper.np_dtype_to_tensor_dtype(value.dtype)
            info = helper.make_tensor_value_info(name + _GIVEN, code, [f"size{len(self.feeds)}"])
            self.model.graph.input.append(info)
            self.feeds[info.name] = value.ravel()

    def alone(self, names: Sequence[str]) -> tuple[onnx.ModelProto, Inputs]:
        """Only the sections that end in `names`, with static sizes, and their inputs."""
        nodes = walking.needed(self._nodes, names)
        read = walking.reads(*nodes)
        fed = {name: x for name, x in (self._given | self.cuts.values).items() if name in read}
        return parts.part(self.model, nodes, names, fed), fed

    def compare(
        self, actual: Inputs, reference: parts.Reference, tolerance: Tolerance
    ) -> dict[str, Comparison]:
        """`actual` holds our values of some of `names`."""
        model, fed = self.alone(list(actual))
        run = reference(model)
        expected = dict(zip(actual, run(fed)))
        # Nudging these would show the magnified error as noise, and allow it.
        steady = {name: x for name, x in fed.items() if name in self.cuts.touchy}
        judged = tolerance.judge(
            list(actual),
            list(actual.values()),
            list(expected.values()),
            lambda nudged: run({**nudged, **steady}),
            fed,
        )
        relaxed = [self._relaxed(x, actual[x.name], expected[x.name]) for x in judged]
        arrays = list(actual.values()), list(expected.values())
        return dict(
            zip(actual, conditioning.excused(relaxed, *arrays, (model, fed), reference, tolerance))
        )

    def errors(self, actual: Inputs) -> dict[str, np.ndarray]:
        """At each cut, our value less the reference's."""
        with np.errstate(all="ignore"):
            return {
                name: actual[name + _OURS].astype(np.float64) - value.astype(np.float64)
                for name, value in self.cuts.values.items()
            }

    def _relaxed(self, strict: Comparison, actual: np.ndarray, expected: np.ndarray) -> Comparison:
        name = strict.name.removesuffix(_OURS)
        if strict.fault and name in self.cuts.coarse:
            return compare(name, actual, expected, _COARSE_RTOL)
        if strict.fault and name in self.cuts.rounded and strict.max_error == 1:
            tied = np.count_nonzero(actual != expected)
            if tied <= math.ceil(_TIED_SHARE * actual.size):
                return Comparison(name, strict.dtype, strict.shape, strict.max_error)
        return dataclasses.replace(strict, name=name)


def _joined(nodes: Sequence[onnx.NodeProto], cuts: Cuts) -> list[onnx.NodeProto]:
    joined = []
    for node in nodes:
        joined.append(node)
        for name in (x.removesuffix(_OURS) for x in node.output):
            if name in cuts.values:
                joined.append(helper.make_node("Shape", [name + _OURS], [name + _SHAPE]))
                joined.append(helper.make_node("Reshape", [name + _GIVEN, name + _SHAPE], [name]))
    return joined
