"""What can be told from a graph alone to stand in the way of importing it."""

import contextlib
from collections import defaultdict

import onnx

from tvm_ext.errors import Error
from tvm_ext.frontend.graphs import walking
from tvm_ext.frontend.onnx import onnx_file, operators, registry

operators.register_all()


def operators_known() -> list[registry.Operator]:
    """The registry, which importing this module has filled."""
    return list(registry.entries())


def obstacles(model: onnx.ModelProto) -> dict[str, list[onnx.NodeProto]]:
    """Each unsupported operator, or form of one, with the nodes that use it."""
    nodes = list(walking.all_nodes(model.graph))
    used = walking.used_names(model.graph)
    found = defaultdict(list)
    for node in nodes:
        if reason := obstacle(node, onnx_file.opset(model), used):
            found[reason].append(node)
    return dict(sorted(found.items()))


def obstacle(node: onnx.NodeProto, opset: int, used: set[str]) -> str | None:
    entry = registry.find(node.domain, node.op_type)
    is_standard = onnx_file.is_standard(node.domain)
    if entry is None:
        return node.op_type if is_standard else f"{node.domain}.{node.op_type}"
    if is_standard and opset < entry.since:
        return f"{node.op_type} before operator set {entry.since}"
    if entry.outputs is not None and used.intersection(node.output[entry.outputs :]):
        return f"the later outputs of {node.op_type}"
    for attribute in node.attribute:
        if attribute.name in entry.ignored and not is_default(node, opset, attribute):
            value = onnx.helper.get_attribute_value(attribute)
            return f"{node.op_type} with the attribute {attribute.name} = {value!r}"
    return None


def is_default(node: onnx.NodeProto, opset: int, attribute: onnx.AttributeProto) -> bool:
    default = None
    with contextlib.suppress(onnx.defs.SchemaError, KeyError):
        declared = onnx.defs.get_schema(node.op_type, opset).attributes[attribute.name]
        default = onnx.helper.get_attribute_value(declared.default_value)
    return onnx.helper.get_attribute_value(attribute) in (default, [])


def summary(found: dict[str, list[onnx.NodeProto]]) -> str:
    def names(nodes: list[onnx.NodeProto]) -> str:
        listed = ", ".join(repr(onnx_file.node_name(node)) for node in nodes)
        return f"node {listed}" if len(nodes) == 1 else f"nodes {listed}"

    listed = ", ".join(f"{reason} ({names(nodes)})" for reason, nodes in found.items())
    return f"unsupported operators: {listed}"


def require_supported(model: onnx.ModelProto) -> None:
    if found := obstacles(model):
        raise Error(summary(found))
