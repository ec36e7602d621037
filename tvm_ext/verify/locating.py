"""Finds the first node that goes wrong, and saves it as a small model that goes wrong too.

Making every tensor an output would change what is fused, and could hide the fault. So the graph is
cut short instead, at a place found by bisection.
"""

import bisect
import logging
import shlex
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from tvm_ext.frontend.graphs.walking import needed, reads
from tvm_ext.frontend.onnx import onnx_file
from tvm_ext.support import files, tensor_files
from tvm_ext.verify import parts
from tvm_ext.verify.parts import Reference
from tvm_ext.verify.reference import Inputs

_log = logging.getLogger(__name__)

# Whether our result for a model and its inputs differs from the reference's.
Differs = Callable[[onnx.ModelProto, Inputs], bool]
_MAX_CONTEXT = 4


@dataclass(frozen=True)
class Culprit:
    """`folder` holds `model.onnx` and `test_data_set_0`. `options` are the command's own."""

    node: str
    op_type: str
    folder: str
    options: tuple[str, ...] | None = None

    def __str__(self) -> str:
        paths = [f"{self.folder}/model.onnx", "-i", f"{self.folder}/test_data_set_0"]
        hint = ", with the same target and implementations" if self.options is None else ""
        return (
            f"the first wrong node is {self.node!r} ({self.op_type}); to reproduce it{hint}:\n"
            f"  {shlex.join(['tvm-ext', 'check', *paths, *(self.options or ())])}"
        )


def locate(
    model: onnx.ModelProto,
    feeds: Inputs,
    differs: Differs,
    reference: Reference,
    folder: files.PathLike | None,
) -> Culprit | None:
    """None if the whole model, compiled afresh, agrees with the reference."""
    nodes = needed(model.graph.node, [info.name for info in model.graph.output])

    def goes_wrong(count: int) -> bool:
        _log.info("looking for the first wrong node: trying %d of %d", count, len(nodes))
        return differs(parts.part(model, nodes[:count], _live(model, nodes, count)), feeds)

    count = bisect.bisect_left(range(len(nodes) + 1), True, lo=1, key=goes_wrong)
    if count > len(nodes):
        return None
    node = nodes[count - 1]
    outputs = [name for name in _live(model, nodes, count) if name in node.output]
    whole = parts.part(model, nodes[:count], _live(model, nodes, count))
    nearby = _surroundings(model, nodes[:count], outputs, feeds, reference)
    part, inputs = next((pair for pair in nearby if differs(*pair)), (whole, feeds))
    saved = _save(part, inputs, reference(part)(inputs), folder)
    return Culprit(onnx_file.node_name(node), node.op_type, str(saved))


def _live(model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto], count: int) -> list[str]:
    """What the first `count` nodes hand on to the others, or output."""
    later = {info.name for info in model.graph.output} | reads(*nodes[count:])
    return [name for node in nodes[:count] for name in node.output if name in later]


def _surroundings(
    model: onnx.ModelProto,
    nodes: Sequence[onnx.NodeProto],
    outputs: Sequence[str],
    feeds: Inputs,
    reference: Reference,
) -> Iterable[tuple[onnx.ModelProto, Inputs]]:
    """The last node alone, then with ever more of those before it, fed the reference's values."""
    varying = parts.varying(nodes, feeds)
    producers = {name: node for node in nodes for name in node.output}
    chosen = set(nodes[-1].output)
    for _ in range(_MAX_CONTEXT):
        members = [node for node in nodes if chosen.intersection(node.output)]
        read = reads(*members) - chosen
        # Constants stay constants, so that they are packed and fused as they were.
        fixed = needed(nodes, read - varying)
        fixed = [node for node in fixed if not varying.intersection(node.output)]
        kept = [node for node in nodes if node in members or node in fixed]
        made = {name for node in kept for name in node.output}
        edge = sorted((reads(*kept) & varying) - made)
        computed = [name for name in edge if name not in feeds]
        inputs = parts.intermediates(model, edge, feeds, reference) or feeds
        yield parts.part(model, kept, outputs, inputs), inputs
        if not computed:
            return
        chosen.update(name for x in computed for name in producers[x].output)


def _save(
    model: onnx.ModelProto,
    inputs: Inputs,
    expected: Sequence[np.ndarray],
    parent: files.PathLike | None,
) -> Path:
    """Into a new folder, so that nothing is overwritten."""
    with files.writing(parent or tempfile.gettempdir()):
        if parent:
            Path(parent).mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="tvm-ext-failure-", dir=parent))
    for info, array in zip(model.graph.output, expected):
        info.CopyFrom(parts.info_of(info.name, array))
    with files.atomic(folder / "model.onnx") as temporary:
        temporary.write_bytes(model.SerializeToString())
    names = [info.name for info in model.graph.output]
    ordered = {info.name: inputs[info.name] for info in model.graph.input}
    tensor_files.write_data_set(folder / "test_data_set_0", ordered, dict(zip(names, expected)))
    return folder
