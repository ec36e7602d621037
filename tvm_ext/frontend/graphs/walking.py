"""What the nodes of an ONNX graph read, through the graphs nested in them."""

from collections.abc import Iterable, Iterator, Sequence

import onnx


def all_graphs(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    return [graph, *(x.g for node in all_nodes(graph) for x in node.attribute if x.HasField("g"))]


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """The nodes of a graph and of the graphs nested in it."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_nodes(attribute.g)


def free_names(graph: onnx.GraphProto) -> set[str]:
    """What a nested graph reads from the graphs around it."""
    own = {x.name for x in (*graph.input, *graph.initializer)}
    own.update(name for node in graph.node for name in node.output)
    read = {name for node in graph.node for name in (*node.input, *captured_names(node))}
    return (read | {output.name for output in graph.output}) - own - {""}


def captured_names(node: onnx.NodeProto) -> list[str]:
    return sorted({name for x in node.attribute if x.HasField("g") for name in free_names(x.g)})


def reads(*nodes: onnx.NodeProto) -> set[str]:
    """A branch may read the tensors around it."""
    return {name for x in nodes for name in (*x.input, *captured_names(x))} - {""}


def needed(nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]) -> list[onnx.NodeProto]:
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if wanted.intersection(node.output):
            kept.append(node)
            wanted |= reads(node)
    return kept[::-1]


def used_names(graph: onnx.GraphProto) -> set[str]:
    """What any node reads, or any graph outputs."""
    read = {name for node in all_nodes(graph) for name in node.input if name}
    return read | {output.name for inner in all_graphs(graph) for output in inner.output}
