"""Holds a node to its operator's schema: its inputs, and its attributes' names and kinds."""

import onnx

from tvm_ext.errors import Error, choices

# Older exporters write these on operators that have since lost them. They change no result.
_HARMLESS = {"broadcast", "consumed_inputs", "is_test", "momentum", "ratio", "seed", "spatial"}


def check(node: onnx.NodeProto, opset: int) -> None:
    """An operator that the model's operator set lacks is judged by its converter alone."""
    if node.domain not in ("", "ai.onnx") or not onnx.defs.has(node.op_type, opset):
        return
    schema = onnx.defs.get_schema(node.op_type, opset)
    if len([x for x in node.input if x]) > schema.max_input:
        raise Error(f"it takes at most {schema.max_input} inputs in operator set {opset}")
    declared, given = schema.attributes, {attribute.name for attribute in node.attribute}
    for attribute in node.attribute:
        name = attribute.name
        if name not in declared and name not in _HARMLESS:
            if name not in onnx.defs.get_schema(node.op_type).attributes:
                raise Error(f"it has no attribute called {name!r}: {choices(name, declared)}")
        elif name in declared:
            _check_kind(attribute, str(declared[name].type).rpartition(".")[2])
    for name, attribute in declared.items():
        if attribute.required and name not in given:
            raise Error(f"the attribute {name} must be given")


def _check_kind(attribute: onnx.AttributeProto, wanted: str) -> None:
    """A whole number may stand for a float, and an empty list has no kind to go by."""
    given = onnx.AttributeProto.AttributeType.Name(attribute.type)
    is_empty = onnx.helper.get_attribute_value(attribute) == []
    if given != wanted and (given, wanted) != ("INT", "FLOAT") and not is_empty:
        kinds = f"{wanted}, not {given}".lower()
        raise Error(f"its attribute {attribute.name} must be of the kind {kinds}")
