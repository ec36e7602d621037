"""Which operators, and which of their forms, can be imported. What TVM gets wrong is refused."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import onnx
from tvm.relax.frontend.onnx import onnx_frontend

from tvm_ext.errors import Error
from tvm_ext.frontend.onnx import onnx_file

_ADDED = {"If", "NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"}
# TVM computes these by calling NumPy at run time.
_PYTHON_BACKED = {"Compress", "NonZero", "Unique"}
# ONNX Runtime's own operators that TVM converts. Any other name in another domain is unknown.
_MICROSOFT = {
    "Attention",
    "BiasGelu",
    "EmbedLayerNormalization",
    "FastGelu",
    "Gelu",
    "SkipLayerNormalization",
}
# TVM fills their other outputs with placeholders, or has none.
_FIRST_OUTPUT_ONLY = {
    "BatchNormalization",
    "Dropout",
    "LayerNormalization",
    "MaxPool",
    "SkipLayerNormalization",
}
# Attributes that a converter may pass over without changing the result that we keep.
_HARMLESS = {
    "consumed_inputs",
    "is_test",
    "momentum",
    "num_outputs",
    "ratio",
    "seed",
    "sorted",
    "stash_type",
    "storage_order",
}


def has_first_output_only(node: onnx.NodeProto) -> bool:
    is_ours = node.op_type == "Attention" and onnx_file.is_standard(node.domain)
    return is_ours or node.op_type in _FIRST_OUTPUT_ONLY


def unsupported(graph: onnx.GraphProto) -> list[str]:
    """Each unsupported operator of the graph, with the first node that uses it."""
    known = {*onnx_frontend._get_convert_map(), *_ADDED} - _PYTHON_BACKED
    nodes = list(onnx_file.all_nodes(graph))
    used = {name for node in nodes for name in node.input} | {x.name for x in graph.output}
    missing = defaultdict(list)
    for node in nodes:
        if not onnx_file.is_standard(node.domain):
            if node.domain != "com.microsoft" or node.op_type not in _MICROSOFT:
                missing[f"{node.domain}.{node.op_type}"].append(node)
        elif node.op_type not in known:
            missing[node.op_type].append(node)
        if has_first_output_only(node) and used.intersection(filter(None, node.output[1:])):
            missing[f"the later outputs of {node.op_type}"].append(node)
    return [
        f"{op} (node {onnx_file.node_name(users[0])!r}"
        + (f" and {len(users) - 1} more)" if users[1:] else ")")
        for op, users in sorted(missing.items())
    ]


class Attributes(dict[str, Any]):
    """Remembers which attributes a converter asked for."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__(values)
        self.asked: set[object] = set()

    def __getitem__(self, key: str) -> Any:
        self.asked.add(key)
        return super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        self.asked.add(key)
        return super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.asked.add(key)
        return super().get(key, default)


def refuse_ignored(node: onnx.NodeProto, opset: int, asked: Collection[object]) -> None:
    """TVM's converters pass over attributes that they do not know, and compute something else."""
    for attribute in node.attribute:
        if attribute.name in asked or attribute.name in _HARMLESS:
            continue
        value, default = onnx.helper.get_attribute_value(attribute), None
        with contextlib.suppress(onnx.defs.SchemaError, KeyError):
            declared = onnx.defs.get_schema(node.op_type, opset).attributes[attribute.name]
            default = onnx.helper.get_attribute_value(declared.default_value)
        if value not in (default, []):
            raise Error(f"its attribute {attribute.name} = {value!r} is not supported")


def refuse_miscomputed(op_type: str, attributes: Mapping[str, Any]) -> None:
    """The forms that TVM reads and still gets wrong."""
    if op_type.endswith("Pool") and max(attributes.get("dilations", [1])) > 1:
        if attributes.get("auto_pad", b"").startswith(b"SAME"):
            raise Error("dilations are not supported together with SAME padding")
        if attributes.get("ceil_mode") and attributes.get("count_include_pad"):
            raise Error("dilations are not supported with both ceil_mode and count_include_pad")
    if op_type == "RoiAlign" and attributes.get("mode") == b"max":
        raise Error("the mode 'max' is not supported")
