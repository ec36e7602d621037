"""Writes an ONNX graph node by node, under names that are all different."""

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tvm_ext.frontend.graphs import cutting, walking
from tvm_ext.support import version

DOMAIN = "tvm_ext"  # of our own operators


class GraphWriter:
    """`scope` starts the names of new nodes and tensors."""

    def __init__(self, opset: int, scope: str = "", reserved: Iterable[str] = ()) -> None:
        self.opset, self.scope = opset, scope
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, np.ndarray] = {}
        self._uses = collections.Counter(set(reserved))

    def unique(self, name: str) -> str:
        free = name
        while self._uses[free]:
            self._uses[name] += 1
            free = f"{name}#{self._uses[name]}"
        self._uses[free] += 1
        return free

    def add_constant(self, array: np.ndarray, name: str = "") -> str:
        name = name or self.unique(f"{self.scope}/constant")
        self.constants[name] = array
        return name

    def add_node(
        self, kind: str, inputs: Sequence[str], count: int = 1, **attributes: Any
    ) -> onnx.NodeProto:
        """With `count` new outputs. An operator that ONNX lacks is one of our own domain."""
        name, domain = self.unique(f"{self.scope}/{kind}"), None if onnx.defs.has(kind) else DOMAIN
        outputs = [self.unique(f"{name}:{n}") for n in range(count)]
        self.nodes.append(
            helper.make_node(kind, inputs, outputs, name, domain=domain, **attributes)
        )
        return self.nodes[-1]

    def rename(self, old: str, new: str, start: int = 0) -> None:
        """A tensor that no node before the one of the number `start` has."""
        for names in (x for node in self.nodes[start:] for x in (node.input, node.output)):
            names[:] = [new if name == old else name for name in names]
        if old in self.constants:
            self.constants[new] = self.constants.pop(old)

    def initializers(self, used: set[str]) -> Iterator[onnx.TensorProto]:
        """One at a time, since each is a copy."""
        return (
            numpy_helper.from_array(x, name) for name, x in self.constants.items() if name in used
        )

    def model(
        self, inputs: Sequence[onnx.ValueInfoProto], outputs: Sequence[onnx.ValueInfoProto]
    ) -> onnx.ModelProto:
        """Leaves out what the outputs do not need."""
        names = [info.name for info in outputs]
        used = walking.reads(*walking.needed(self.nodes, names)).union(names)
        opsets = [helper.make_opsetid("", self.opset)]
        empty = onnx.ModelProto(
            graph=onnx.GraphProto(name="main"),
            ir_version=helper.find_min_ir_version_for(opsets),
            opset_import=[
                *opsets,
                *(helper.make_opsetid(x, 1) for x in {n.domain for n in self.nodes} if x),
            ],
            producer_name="tvm-ext",
        )
        model = cutting.part(empty, self.nodes, names, inputs, self.initializers(used))
        model.producer_version = version.VERSION
        model.graph.ClearField("output")
        model.graph.output.extend(outputs)
        return model
