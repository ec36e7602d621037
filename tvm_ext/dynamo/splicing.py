"""Replaces what an ATen graph computes in each of our phases by one call of a compiled model."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from tvm_ext.dynamo import phases, translating
from tvm_ext.dynamo.operators.registry import aten
from tvm_ext.dynamo.running import Runner
from tvm_ext.dynamo.translating import Translation
from tvm_ext.dynamo.writer import Unsupported, is_same
from tvm_ext.errors import Error, InternalError

# These change nothing, and PyTorch or the model's own checks cover what they assert.
_HARMLESS = ("_assert_tensor_metadata", "_assert_scalar", "sym_constrain_range_for_size")
_PACKING = (aten.convolution.default, aten._native_batch_norm_legit_no_training.default)
_STATIC_INPUT = "_dynamo_static_input_type"


def spliced(
    module: fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any]
) -> tuple[fx.GraphModule, list[str]]:
    """And why some nodes are left to PyTorch.

    `examples` are the real arguments of this call, if its weights are to be packed once.
    """
    for node in reversed(module.graph.nodes):
        if node.op == "call_function" and any(name in str(node.target) for name in _HARMLESS):
            module.graph.erase_node(node)
        elif node.target is aten._assert_async.msg:
            # As a result that nobody reads, it is still computed.
            node.meta["val"] = node.args[0].meta["val"].new_empty((), dtype=torch.bool)
    lacking = translating.lacking(module)
    while True:
        splicing = _Splicing(module, lacking)
        try:
            return splicing.module(examples, options), list(dict.fromkeys(lacking.values()))
        except Unsupported as reason:
            lacking |= dict.fromkeys(splicing.at_work, str(reason))


class _Splicing:
    """`at_work` has the nodes of the phase that is being compiled."""

    def __init__(self, module: fx.GraphModule, lacking: Mapping[fx.Node, str]) -> None:
        self._module, self._lacking = module, lacking
        self._phases = phases.of(module.graph, lacking)
        self.at_work: list[fx.Node] = []
        self._given = [node for node in module.graph.nodes if node.op == "placeholder"]
        # What PyTorch has to hold: the nodes that stay, and our models' results.
        self._held, due = set[fx.Node](), [x for x in module.graph.nodes if x.is_impure(False)]
        while due:
            if (node := due.pop()) not in self._held:
                self._held.add(node)
                due += node.all_input_nodes if self._stays(node) else self._cut([node]).sources

    def _stays(self, node: fx.Node) -> bool:
        return phases.is_free(node, self._lacking)

    def _cut(self, results: Sequence[fx.Node]) -> translating.Cut:
        def is_source(node: fx.Node) -> bool:
            owner = node.args[0] if node.target is operator.getitem else node
            is_earlier = not self._stays(node) and self._phases[node] < self._phases[results[0]]
            return node.op == "placeholder" or owner in self._lacking or is_earlier

        return translating.cut(results, is_source)

    def module(self, examples: Sequence[Any], options: Mapping[str, Any]) -> fx.GraphModule:
        graph, nodes = fx.Graph(), [x for x in self._module.graph.nodes if x in self._held]
        copies = {node: graph.node_copy(node) for node in self._given}
        for phase in sorted({*self._phases.values()}):
            due = [x for x in nodes if self._phases[x] == phase and x.op != "output"]
            if results := [node for node in due if not self._stays(node)]:
                cut = self._cut(results)
                self.at_work = [x for x in cut.inner if not self._stays(x)]
                translation = translating.translate(self._module, cut)
                run = _runner(translation, cut, dict(zip(self._given, examples)), options)
                call = graph.call_function(run, tuple(copies[x] for x in translation.sources))
                for n, node in enumerate(results):
                    copies[node] = graph.call_function(operator.getitem, (call, n))
            for node in (x for x in due if x not in copies):
                copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.node_copy(self._module.graph.output_node(), copies.__getitem__)
        return fx.GraphModule(self._module, graph)


def _runner(
    translation: Translation,
    cut: translating.Cut,
    examples: Mapping[fx.Node, Any],
    options: Mapping[str, Any],
) -> Callable[..., list[Any]]:
    weights = {node: examples[node] for node in _packed(cut, examples)}
    try:
        runner = Runner(translation, cut.results, weights, options)
    except InternalError:
        raise
    except Error as error:
        raise Unsupported(f"it cannot be compiled: {error}") from None

    def run_tvm_ext(*arguments: Any) -> list[Any]:
        return runner.run(arguments)

    return run_tvm_ext


def _packed(cut: translating.Cut, examples: Mapping[fx.Node, Any]) -> list[fx.Node]:
    """The parameters and buffers from which convolutions and batch norms get their weights."""
    found = set[fx.Node]()
    for layer in (x for x in cut.inner if x.target in _PACKING):
        for operand in (x for x in layer.args[1:] if isinstance(x, fx.Node)):
            origins = translating.cut([operand], cut.sources.__contains__).sources
            if all(x in examples and _is_weight(x.meta["val"], examples[x]) for x in origins):
                found.update(origins)
    return [node for node in examples if node in found]


def _is_weight(fake: Any, example: Any) -> bool:
    # PyTorch marks a module's parameters and buffers with this attribute.
    is_owned = isinstance(example, torch.nn.Parameter) or hasattr(example, _STATIC_INPUT)
    return is_owned and is_same(fake.shape, example.shape) and fake.dtype == example.dtype
