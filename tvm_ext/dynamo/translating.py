"""Writes the part of an ATen graph that some nodes need as an ONNX model."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import onnx
import torch
from onnx import helper
from torch import fx
from torch.utils._python_dispatch import _disable_current_modes

from tvm_ext.dynamo import tensors
from tvm_ext.dynamo.operators.registry import CONVERTERS, aten
from tvm_ext.dynamo.writer import (
    SYMBOLIC,
    TracedOtherwise,
    Unsupported,
    Value,
    Writer,
    onnx_type,
    plain,
)

_PRODUCTS = {
    getattr(aten, name).default
    for name in (
        "convolution",
        "convolution_backward",
        "mm",
        "addmm",
        "bmm",
        "_scaled_dot_product_flash_attention_for_cpu",
    )
}


class Translation(NamedTuple):
    """`sources` are the nodes whose values the model takes. Its tensors are in memory order."""

    model: onnx.ModelProto
    sources: list[fx.Node]


class Cut(NamedTuple):
    """The `inner` nodes make the `results` from the `sources`."""

    results: Sequence[fx.Node]
    inner: set[fx.Node]
    sources: set[fx.Node]


def cut(results: Sequence[fx.Node], is_source: Callable[[fx.Node], bool]) -> Cut:
    """Numbers are left out: each is written from its formula, where it is used."""
    found, due = Cut(results, set(), set()), list(results)
    while due:
        node = due.pop()
        if is_number(node) or node in found.inner:
            continue
        if is_source(node):
            found.sources.add(node)
        else:
            found.inner.add(node)
            due += node.all_input_nodes
    return found


def lacking(module: fx.GraphModule) -> dict[fx.Node, str]:
    """The nodes that cannot be written, each with the reason."""
    w, values, found = Writer(), dict[fx.Node, Any](), dict[fx.Node, str]()
    for node in (x for x in module.graph.nodes if x.op != "output"):
        value = plain(node.meta.get("val"))
        owner = node.args[0] if node.target is operator.getitem else None
        if node.op == "placeholder" or owner in found or is_number(node):
            if node.op == "placeholder" and isinstance(value, torch.SymInt):
                w.define(value, node.name)
        else:
            try:
                for given in (x for x in node.all_input_nodes if not is_number(x)):
                    if _checked(given) is None:
                        raise Unsupported(f"PyTorch does not say what {given.name} is")
                values[node] = _converted(w, module, node, values)
            except TracedOtherwise:
                raise
            except Unsupported as reason:
                found[node] = str(reason)
        if node not in values:
            values[node] = Value(node.name, value)
            for size in map(plain, value.shape if torch.is_tensor(value) else ()):
                if not isinstance(size, int):
                    w.define(size, node.name)
    return found


def translate(module: fx.GraphModule, part: Cut) -> Translation:
    # A converter may fix a size that an input was already written with, so it takes two passes.
    _written(module, part)
    return _written(module, part)


def _written(module: fx.GraphModule, part: Cut) -> Translation:
    results, used, _ = part
    w = Writer(widens=any(map(_is_autocast, module.graph.nodes)))
    values: dict[fx.Node, Any] = {}
    given = [node for node in module.graph.nodes if node.op == "placeholder"]
    sources = [node for node in module.graph.nodes if node in part.sources]
    for node in sources:
        fake = _checked(node)
        order = tensors.memory_order(fake)
        w.input(node.name, fake.dtype, [fake.shape[axis] for axis in order])
        values[node] = _held(w, w.transpose(node.name, tensors.inverse(order)), fake)
    for node in given:
        size = plain(node.meta.get("val"))
        if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol and not w.knows(size):
            w.input(node.name, torch.int64, [])
            w.define(size, node.name)
            sources.append(node)
    for node in module.graph.nodes:
        if node in used and node not in values:
            values[node] = _converted(w, module, node, values)
    outputs = []
    for node in results:
        name, fake = values[node]
        name = name if w.held(fake.dtype) == fake.dtype else w.rounded(name, fake.dtype)
        name = w.op("Identity", w.transpose(name, tensors.memory_order(fake)))
        outputs.append(helper.make_tensor_value_info(name, onnx_type(fake.dtype), None))
    return Translation(w.model(w.inputs, outputs), sources)


def _held(w: Writer, name: str, fake: Any) -> Value:
    return Value(name if w.held(fake.dtype) == fake.dtype else w.cast(name, fake.dtype), fake)


def _narrows(node: fx.Node) -> bool:
    return node.target is aten._to_copy.default and node.meta["val"].dtype == torch.bfloat16


def _is_autocast(node: fx.Node) -> bool:
    """Rounding a product's operand would only cost time here, where it multiplies in float32."""
    return _narrows(node) and _is_multiplied(node)


def _is_multiplied(node: fx.Node) -> bool:
    """Or kept for the backward pass."""
    users = [x for x in node.users if x.op != "output"]
    return bool(users) and all(
        _is_multiplied(x) if getattr(x.target, "is_view", False) else x.target in _PRODUCTS
        for x in users
    )


def is_number(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), (*SYMBOLIC, int, float))


def _checked(node: fx.Node) -> Any:
    fake = node.meta.get("val")
    for x in filter(torch.is_tensor, fake if isinstance(fake, list | tuple) else [fake]):
        onnx_type(x.dtype)
        if x.device.type != "cpu":
            raise Unsupported(f"it has a tensor on {x.device}, and this backend is for the CPU")
        if x.layout != torch.strided or x.is_neg():
            raise Unsupported("it has a tensor that is sparse, or negated lazily")
    if node.op == "placeholder" and not torch.is_tensor(fake):
        raise Unsupported(f"its input {node.name} is not a tensor")
    return fake


def _converted(w: Writer, module: fx.GraphModule, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
    if node.op == "get_attr":
        known = operator.attrgetter(node.target)(module)
        if not torch.is_tensor(known):
            raise Unsupported("it has control flow with subgraphs")
        with _disable_current_modes():
            return _held(w, w.add_constant(tensors.to_array(known)), known)
    w.scope, w.result = node.name, _checked(node)
    if node.target is operator.getitem:
        owner, position = node.args
        return Value(values[owner][position], w.result)
    if node.target not in CONVERTERS:
        raise Unsupported(f"tvm-ext lacks the operator {node.target}")
    arguments = fx.node.map_arg(
        _in_schema_order(node),
        lambda x: plain(x.meta["val"]) if is_number(x) else _as_eager_sees(w, x, values[x]),
    )
    written = CONVERTERS[node.target](w, *arguments)
    if w.widens and _narrows(node) and not _is_autocast(node):
        written = w.cast(w.rounded(written, torch.bfloat16), torch.float32)
    if isinstance(written, str):
        return Value(written, w.result)
    for position in (x.args[1] for x in node.users if x.users and x.args[1] >= len(written)):
        raise Unsupported(f"tvm-ext lacks output {position} of the operator {node.target}")
    return [*written, *[""] * (len(w.result) - len(written))]


def _as_eager_sees(w: Writer, source: fx.Node, value: Any) -> Any:
    """Our steps keep float32 between them, but a comparison, say, must see the rounded value."""
    is_half = isinstance(value, Value) and value.dtype in (torch.float16, torch.bfloat16)
    results = w.result if isinstance(w.result, list | tuple) else [w.result]
    is_decision = any(torch.is_tensor(x) and not x.is_floating_point() for x in results)
    if not is_half or not is_decision or source.op == "placeholder":
        return value
    # A Cast rounds if another reads it.
    rounded = w.cast(w.rounded(value.name, value.dtype), torch.float32)
    return Value(w.cast(rounded, value.dtype), value.fake)


def _in_schema_order(node: fx.Node) -> list[Any]:
    later = node.target._schema.arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(x.name, x.default_value) for x in later)]
