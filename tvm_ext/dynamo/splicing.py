"""Replaces all that an ATen graph computes by one call of a compiled model.

Views of the results stay with PyTorch. They cost nothing there, and keep their strides.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from tvm_ext.dynamo import translating
from tvm_ext.dynamo.operators.registry import aten
from tvm_ext.dynamo.running import Runner
from tvm_ext.dynamo.writer import Unsupported, is_same
from tvm_ext.errors import Error, InternalError

# These change nothing, and PyTorch or the model's own checks cover what they assert.
_HARMLESS = ("_assert_tensor_metadata", "_assert_scalar", "sym_constrain_range_for_size")
_PACKING = (aten.convolution.default, aten._native_batch_norm_legit_no_training.default)
_STATIC_INPUT = "_dynamo_static_input_type"


def spliced(
    module: fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any]
) -> fx.GraphModule:
    """`examples` are the real arguments of the call that is being compiled."""
    kept, results = _parted(module.graph)
    graph, copies = fx.Graph(), {}
    for node in (x for x in module.graph.nodes if x.op == "placeholder"):
        copies[node] = graph.node_copy(node)
    if results:
        translation = translating.translate(module, results)
        run = _runner(translation, results, dict(zip(copies, examples)), options)
        call = graph.call_function(run, tuple(copies[node] for node in translation.sources))
        for n, node in enumerate(results):
            copies[node] = graph.call_function(operator.getitem, (call, n))
    for node in (x for x in module.graph.nodes if x in kept and x not in copies):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    return fx.GraphModule(module, graph)


def _parted(graph: fx.Graph) -> tuple[set[fx.Node], list[fx.Node]]:
    """The nodes that stay, and those that the model has to give them."""
    kept, results, due = set[fx.Node](), set[fx.Node](), [graph.output_node()]
    for node in graph.nodes:
        has_effect = node.op == "call_function" and node.is_impure(impure_random=False)
        if node.target is aten._assert_async.msg:
            # As a result that nobody reads, it is still computed.
            node.meta["val"] = node.args[0].meta["val"].new_empty((), dtype=torch.bool)
            results.add(node)
        elif has_effect and not any(name in str(node.target) for name in _HARMLESS):
            raise Unsupported(f"tvm-ext lacks the operator {node.target}")
    while due:
        node = due.pop()
        if not _is_free(node):
            results.add(node)
        elif node not in kept:
            kept.add(node)
            due += node.all_input_nodes
    return kept, [node for node in graph.nodes if node in results]


def _is_free(node: fx.Node) -> bool:
    if node.op != "call_function" or translating.is_number(node):
        return True
    if node.target is operator.getitem:
        return _is_free(node.args[0])
    return getattr(node.target, "is_view", False)


def _runner(
    translation: translating.Translation,
    results: Sequence[fx.Node],
    examples: Mapping[fx.Node, Any],
    options: Mapping[str, Any],
) -> Callable[..., list[Any]]:
    weights = {node: examples[node] for node in _packed(results, examples)}
    try:
        runner = Runner(translation, results, weights, options)
    except InternalError:
        raise
    except Error as error:
        raise Unsupported(f"it cannot be compiled: {error}") from None

    def run_tvm_ext(*arguments: Any) -> list[Any]:
        return runner.run(arguments)

    return run_tvm_ext


def _packed(results: Sequence[fx.Node], examples: Mapping[fx.Node, Any]) -> list[fx.Node]:
    """The parameters and buffers from which convolutions and batch norms get their weights."""
    found = set[fx.Node]()
    for layer in (x for x in translating.needed(results) if x.target in _PACKING):
        for operand in (x for x in layer.args[1:] if isinstance(x, fx.Node)):
            origins = [x for x in translating.needed([operand]) if x.op == "placeholder"]
            if all(x in examples and _is_weight(x.meta["val"], examples[x]) for x in origins):
                found.update(origins)
    return [node for node in examples if node in found]


def _is_weight(fake: Any, example: Any) -> bool:
    # PyTorch marks a module's parameters and buffers with this attribute.
    is_owned = isinstance(example, torch.nn.Parameter) or hasattr(example, _STATIC_INPUT)
    return is_owned and is_same(fake.shape, example.shape) and fake.dtype == example.dtype
