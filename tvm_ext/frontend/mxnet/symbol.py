"""Reads a symbol file, in each spelling that MXNet has written, and orders its nodes."""

import graphlib
import json
from dataclasses import dataclass
from typing import Any

from tvm_ext.errors import Error, cause

MAX_BYTES = 64 << 20
_MAX_NODES = 100_000

BATCH_NORMS = ("BatchNorm", "BatchNorm_v1", "CuDNNBatchNorm", "_contrib_SyncBatchNorm")
# Their second input is a label, which only training reads.
_LABELLED = {"Softmax", "SoftmaxOutput", "SVMOutput"}
_LABELLED |= {f"{kind}RegressionOutput" for kind in ("Linear", "Logistic", "MAE")}

Edge = tuple[int, int]  # a node's position in the file, and which of its outputs


@dataclass(frozen=True)
class Node:
    op: str
    name: str
    attributes: dict[str, str]
    inputs: tuple[Edge, ...]

    @property
    def is_variable(self) -> bool:
        return self.op == "null"


@dataclass(frozen=True)
class Symbol:
    """`nodes` has those that inference needs, by position, each after its inputs."""

    nodes: dict[int, Node]
    heads: tuple[Edge, ...]
    # Those that inference does not need too, such as labels.
    variables: frozenset[str]

    @property
    def labels(self) -> frozenset[str]:
        """The variables that only training reads."""
        return self.variables - {node.name for node in self.nodes.values() if node.is_variable}


def parse(text: str | bytes) -> Symbol:
    document = _document(text)
    entries = document["nodes"]
    if len(entries) > _MAX_NODES:
        raise Error(f"it has {len(entries):,} nodes, over the limit of {_MAX_NODES:,}")
    nodes = [_node(entry, n, len(entries)) for n, entry in enumerate(entries)]
    heads = _edges(document.get("heads"), len(nodes), "'heads'")
    if not heads:
        raise Error("'heads' is empty, so the graph has no output")
    _add_statistics(nodes)
    variables = frozenset(node.name for node in nodes if node.is_variable)
    return Symbol({n: nodes[n] for n in _order(nodes, heads)}, heads, variables)


def _document(text: str | bytes) -> dict[str, Any]:
    if not isinstance(text, str | bytes):
        raise Error(f"expected JSON as text or bytes, not {type(text).__name__}")
    if len(text) > MAX_BYTES:
        raise Error(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
    try:
        # Only from bytes does `json` take a byte-order mark.
        document = json.loads(text.encode() if isinstance(text, str) else text)
    except ValueError as error:
        is_path = isinstance(text, str) and text.endswith(".json")
        advice = "; pass the file's contents, not its name" if is_path else ""
        raise Error(f"not valid JSON: {cause(error)}{advice}") from None
    except RecursionError:
        raise Error("its JSON is nested too deeply") from None
    if not isinstance(document, dict) or not isinstance(document.get("nodes"), list):
        raise Error("not an MXNet symbol: it has no list called 'nodes'")
    return document


def _node(entry: Any, position: int, count: int) -> Node:
    if not isinstance(entry, dict) or not all(_is_name(entry.get(key)) for key in ("op", "name")):
        raise Error(f"node {position} needs an 'op' and a 'name', as printable text")
    where = f"node {entry['name']!r}"
    attributes: dict[str, str] = {}
    # Oldest first. Files from before 0.9 have both of the first two.
    for key in ("param", "attr", "attrs"):
        given = entry.get(key, {})
        if not isinstance(given, dict) or not all(isinstance(x, str) for x in given.values()):
            raise Error(f"{where}: {key!r} must map names to strings")
        attributes |= given
    inputs = _edges(entry.get("inputs", []), count, f"{where}: 'inputs'")
    kept = 1 if entry["op"] in _LABELLED else len(inputs)
    return Node(entry["op"], entry["name"], attributes, inputs[:kept])


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and value != "" and value.isprintable()


def _edges(entries: Any, count: int, where: str) -> tuple[Edge, ...]:
    if not isinstance(entries, list) or not all(
        isinstance(x, list) and len(x) in (2, 3) and all(type(n) is int and n >= 0 for n in x)
        for x in entries
    ):
        raise Error(f"{where} must be a list like [[node, output, version], ...]")
    for position, *_ in entries:
        if position >= count:
            raise Error(f"{where} refers to node {position}, and there are only {count}")
    return tuple((position, output) for position, output, *_ in entries)


def _add_statistics(nodes: list[Node]) -> None:
    """Before 0.9, a BatchNorm's running mean and variance were implied by its name."""
    for n, node in enumerate(list(nodes)):
        if node.op in BATCH_NORMS and len(node.inputs) == 3:
            implied = ((len(nodes), 0), (len(nodes) + 1, 0))
            nodes[n] = Node(node.op, node.name, node.attributes, node.inputs + implied)
            nodes += [Node("null", f"{node.name}_moving_{x}", {}, ()) for x in ("mean", "var")]


def _order(nodes: list[Node], heads: tuple[Edge, ...]) -> list[int]:
    """The file's own order where that is valid, since inputs and the monitor follow it."""
    sources: dict[int, list[int]] = {}
    pending = [position for position, _ in heads]
    while pending:
        if (position := pending.pop()) not in sources:
            sources[position] = [source for source, _ in nodes[position].inputs]
            pending += sources[position]
    if all(source < position for position in sources for source in sources[position]):
        return sorted(sources)
    try:
        return list(graphlib.TopologicalSorter(sources).static_order())
    except graphlib.CycleError as error:
        names = [repr(nodes[position].name) for position in error.args[1]]
        shown = " -> ".join(names if len(names) <= 8 else [*names[:7], "..."])
        raise Error(f"the graph has a cycle: {shown}") from None
