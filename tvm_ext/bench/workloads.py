"""The built-in workloads: models of one operator, and whole ones."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tvm_ext.bench import models, random_shapes
from tvm_ext.bench.published import files, packaged
from tvm_ext.bench.published.decoders import DECODERS
from tvm_ext.bench.published.table import MODELS
from tvm_ext.errors import Error, choices

SUITES = ("standard", "varied", "random", "models", "published", "packaged", "decoders")

Entry = dict[str, Any]
# By suite and family, the models that know their own file and inputs.
_FILES: dict[str, Mapping[str, Mapping[str, Any]]] = {
    "packaged": packaged.FAMILIES,
    "decoders": {"decoder": DECODERS},
}


@dataclass(frozen=True)
class Workload:
    name: str
    family: str
    suite: str
    entry: Entry

    def model(self) -> onnx.ModelProto:
        return _FAMILIES[self.family](self.entry)

    def inputs(self) -> dict[str, np.ndarray]:
        """Those that the workload prescribes. The others are generated."""
        if "model" in self.entry:
            return dict(self.entry["model"].inputs())
        return dict(MODELS[self.name].inputs()) if self.family == "published" else {}


def select(suite: str, only: Sequence[str] = (), seed: int = 0) -> list[Workload]:
    """A suite's workloads. `only` names families of that suite, or workloads of any."""
    every = []
    for name in SUITES:
        listed = _entries(name, seed)
        every += [Workload(x["name"], f, name, x) for f in _FAMILIES for x in listed.get(f, [])]
    known = [*_FAMILIES, *(workload.name for workload in every)]
    for name in only:
        if name not in known:
            raise Error(f"no workload or family is called {name!r}: {choices(name, known)}")
    families = only or _FAMILIES
    return [x for x in every if x.name in only or (x.suite == suite and x.family in families)]


def _entries(suite: str, seed: int) -> dict[str, list[Entry]]:
    """By family."""
    if suite == "random":
        return random_shapes.draw(seed)
    if suite == "published":
        return {"published": [{"name": name} for name in MODELS]}
    if suite in _FILES:
        listed = _FILES[suite].items()
        return {x: [{"name": name, "model": y} for name, y in own.items()] for x, own in listed}
    return json.loads(resources.files(__package__).joinpath(f"{suite}.json").read_text())


def _model(
    nodes: list[onnx.NodeProto],
    inputs: Sequence[tuple[str, int, Sequence[int]]],
    constants: dict[str, np.ndarray],
) -> onnx.ModelProto:
    graph = helper.make_graph(
        nodes,
        "workload",
        [helper.make_tensor_value_info(*entry) for entry in inputs],
        [helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, None)],
        [numpy_helper.from_array(x.astype(np.float32), name) for name, x in constants.items()],
    )
    opsets = [helper.make_opsetid("", models.OPSET)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=models.IR_VERSION)


def _conv_transpose(entry: Entry) -> onnx.ModelProto:
    random, kernel, groups = np.random.default_rng(0), entry["kernel"], entry.get("groups", 1)
    channels, rank = entry["x"][1], len(kernel)
    weights = random.standard_normal((channels, entry["out_channels"] // groups, *kernel))
    constants = {"w": weights / math.sqrt(channels // groups)}
    if entry.get("bias"):
        constants["b"] = random.standard_normal([entry["out_channels"]])
    layer = helper.make_node(
        "ConvTranspose",
        ["x", *constants],
        ["y"],
        group=groups,
        kernel_shape=kernel,
        strides=[entry["stride"]] * rank,
        pads=[entry["pad"]] * 2 * rank,
        output_padding=[entry.get("output_padding", 0)] * rank,
    )
    activation = [helper.make_node("Relu", ["y"], ["activated"])] if entry.get("relu") else []
    return _model([layer, *activation], [("x", TensorProto.FLOAT, entry["x"])], constants)


def _loss(entry: Entry) -> onnx.ModelProto:
    batch, classes, *rest = entry["scores"]
    inputs = [
        ("scores", TensorProto.FLOAT, entry["scores"]),
        ("targets", TensorProto.INT64, [batch, *rest]),
    ]
    weights = np.random.default_rng(0).uniform(0.5, 2, classes)
    constants = {"weights": weights} if entry.get("weight") else {}
    attributes = {key: entry[key] for key in ("reduction", "ignore_index") if key in entry}
    node = helper.make_node(entry["op"], ["scores", "targets", *constants], ["loss"], **attributes)
    return _model([node], inputs, constants)


def _einsum(entry: Entry) -> onnx.ModelProto:
    terms = entry["equation"].partition("->")[0].split(",")
    inputs = [
        (f"x{n}", TensorProto.FLOAT, [entry["sizes"][label] for label in term])
        for n, term in enumerate(terms)
    ]
    node = helper.make_node("Einsum", [x[0] for x in inputs], ["y"], equation=entry["equation"])
    return _model([node], inputs, {})


def _whole(entry: Entry) -> onnx.ModelProto:
    arguments = {key: value for key, value in entry.items() if key not in ("name", "builder")}
    return models.BUILDERS[entry["builder"]](**arguments)


_FAMILIES: dict[str, Callable[[Entry], onnx.ModelProto]] = {
    "conv_transpose": _conv_transpose,
    "loss": _loss,
    "einsum": _einsum,
    "model": _whole,
    "published": lambda entry: onnx.load(files.path(entry["name"])),
    **dict.fromkeys(
        [*packaged.FAMILIES, "decoder"], lambda entry: onnx.load(entry["model"].path())
    ),
}
