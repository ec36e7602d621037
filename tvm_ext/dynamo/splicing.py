"""Replaces all that an ATen graph computes by one call of a compiled model.

Views of the results stay with PyTorch. They cost nothing there, and keep their strides.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx

import tvm_ext
from tvm_ext.dynamo import tensors, translating
from tvm_ext.dynamo.writer import Unsupported
from tvm_ext.errors import Error, InternalError
from tvm_ext.frontend.onnx import onnx_file
from tvm_ext.support import progress

# These change nothing, and PyTorch or the model's own checks cover what they assert.
_HARMLESS = ("_assert_tensor_metadata", "_assert_scalar", "sym_constrain_range_for_size")


def spliced(module: fx.GraphModule, options: Mapping[str, Any]) -> fx.GraphModule:
    kept, results = _parted(module.graph)
    graph, copies = fx.Graph(), {}
    for node in (x for x in module.graph.nodes if x.op == "placeholder"):
        copies[node] = graph.node_copy(node)
    if results:
        model, sources = translating.translate(module, results)
        run = _runner(model, sources, results, options)
        call = graph.call_function(run, tuple(copies[node] for node in sources))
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
        if node.target is torch.ops.aten._assert_async.msg:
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
    proto: Any, sources: Sequence[fx.Node], results: Sequence[fx.Node], options: Mapping[str, Any]
) -> Callable[..., list[Any]]:
    try:
        with progress.on_a_terminal():
            model = tvm_ext.compile(proto, **options)
    except InternalError:
        raise
    except Error as error:
        raise Unsupported(f"it cannot be compiled: {error}") from None
    readers = {node.name: _reader(node.meta["val"]) for node in sources}
    orders = [tensors.inverse(tensors.memory_order(node.meta["val"])) for node in results]
    is_random, threads = any(map(onnx_file.is_random, proto.graph.node)), 0

    def run(*arguments: Any) -> list[Any]:
        nonlocal threads
        if threads != torch.get_num_threads():
            model.threads = threads = torch.get_num_threads()
        feeds = {name: read(value) for (name, read), value in zip(readers.items(), arguments)}
        # Drawn from PyTorch's generator, so that `torch.manual_seed` repeats a run.
        seed = int(torch.randint(2**62, ())) if is_random else None
        outputs = model.run(feeds, seed=seed)
        return [tensors.to_tensor(x.transpose(order)) for x, order in zip(outputs, orders)]

    return run


def _reader(fake: Any) -> Callable[[Any], Any]:
    if not torch.is_tensor(fake):
        return np.int64
    order = tensors.memory_order(fake)
    if order == sorted(order):
        return tensors.to_array
    return lambda tensor: tensors.to_array(tensor).transpose(order)
