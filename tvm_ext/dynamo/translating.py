"""Writes the part of an ATen graph that some nodes need as an ONNX model."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import onnx
import torch
from onnx import helper
from torch import fx
from torch.utils._python_dispatch import _disable_current_modes

from tvm_ext.dynamo import tensors
from tvm_ext.dynamo.operators.registry import CONVERTERS
from tvm_ext.dynamo.writer import OPSET, SYMBOLIC, Unsupported, Value, Writer, onnx_type, plain

_IR_VERSION = 11


class Translation(NamedTuple):
    """`sources` are the nodes whose values the model takes. Its tensors are in memory order."""

    model: onnx.ModelProto
    sources: list[fx.Node]


def translate(module: fx.GraphModule, results: Sequence[fx.Node]) -> Translation:
    # A converter may fix a size that an input was already written with, so it takes two passes.
    _written(module, results)
    return _written(module, results)


def _written(module: fx.GraphModule, results: Sequence[fx.Node]) -> Translation:
    used, w = needed(results), Writer()
    values: dict[fx.Node, Any] = {}
    given = [node for node in module.graph.nodes if node.op == "placeholder"]
    sources = [node for node in given if node in used]
    for node in sources:
        fake = _checked(node)
        order = tensors.memory_order(fake)
        w.input(node.name, fake.dtype, [fake.shape[axis] for axis in order])
        values[node] = Value(w.transpose(node.name, tensors.inverse(order)), fake)
    for node in given:
        size = plain(node.meta.get("val"))
        if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol and not w.knows(size):
            w.input(node.name, torch.int64, [])
            w.define(size, node.name)
            sources.append(node)
    for node in module.graph.nodes:
        if node in used and node not in values:
            values[node] = _converted(w, module, node, values)
    for n, node in enumerate(results):
        name, fake = values[node]
        ordered = w.transpose(name, tensors.memory_order(fake))
        w.graph.node.append(helper.make_node("Identity", [ordered], [f"result.{n}"]))
        info = helper.make_tensor_value_info(f"result.{n}", onnx_type(fake.dtype), None)
        w.graph.output.append(info)
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model(w.graph, opset_imports=opsets, ir_version=_IR_VERSION)
    return Translation(model, sources)


def is_number(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), (*SYMBOLIC, int, float))


def needed(results: Sequence[fx.Node]) -> set[fx.Node]:
    """Numbers are left out: each is written from its formula, where it is used."""
    found, due = set[fx.Node](), list(results)
    while due:
        node = due.pop()
        if node not in found and not is_number(node):
            found.add(node)
            due += node.all_input_nodes
    return found


def _checked(node: fx.Node) -> Any:
    fake = node.meta.get("val")
    if torch.is_tensor(fake):
        onnx_type(fake.dtype)
        if fake.device.type != "cpu":
            raise Unsupported(f"it has a tensor on {fake.device}, and this backend is for the CPU")
        if fake.layout != torch.strided or fake.is_neg():
            raise Unsupported("it has a tensor that is sparse, or negated lazily")
    elif node.op == "placeholder":
        raise Unsupported(f"its input {node.name} is not a tensor")
    return fake


def _converted(w: Writer, module: fx.GraphModule, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
    if node.op == "get_attr":
        known = operator.attrgetter(node.target)(module)
        if not torch.is_tensor(known):
            raise Unsupported("it has control flow with subgraphs")
        with _disable_current_modes():
            return Value(w.constant(tensors.to_array(known)), known)
    w.title, w.result = node.name, _checked(node)
    if node.target is operator.getitem:
        owner, position = node.args
        if position >= len(values[owner]):
            raise Unsupported(f"tvm-ext lacks output {position} of the operator {owner.target}")
        return Value(values[owner][position], w.result)
    if node.target not in CONVERTERS:
        raise Unsupported(f"tvm-ext lacks the operator {node.target}")
    arguments = fx.node.map_arg(
        _in_schema_order(node),
        lambda x: plain(x.meta["val"]) if is_number(x) else _as_eager_sees(w, x, values[x]),
    )
    written = CONVERTERS[node.target](w, *arguments)
    return Value(written, w.result) if isinstance(written, str) else written


def _as_eager_sees(w: Writer, source: fx.Node, value: Any) -> Any:
    """Our steps keep float32 between them, but a comparison, say, must see the rounded value."""
    is_half = isinstance(value, Value) and value.dtype in (torch.float16, torch.bfloat16)
    results = w.result if isinstance(w.result, list | tuple) else [w.result]
    is_decision = any(torch.is_tensor(x) and not x.is_floating_point() for x in results)
    if not is_half or not is_decision or source.op == "placeholder":
        return value
    # A Cast rounds if another reads it.
    rounded = w.cast(w.cast(value.name, value.dtype), torch.float32)
    return Value(w.cast(rounded, value.dtype), value.fake)


def _in_schema_order(node: fx.Node) -> list[Any]:
    later = node.target._schema.arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(x.name, x.default_value) for x in later)]
