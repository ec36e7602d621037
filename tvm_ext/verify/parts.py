"""Cuts smaller models out of an ONNX graph."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import onnx
from onnx import helper

from tvm_ext.frontend.graphs import cutting
from tvm_ext.frontend.graphs.walking import needed, reads
from tvm_ext.frontend.onnx import onnx_file
from tvm_ext.verify.reference import Inputs, Runner

Reference = Callable[[onnx.ModelProto], Runner]


def varying(nodes: Sequence[onnx.NodeProto], inputs: Iterable[str]) -> set[str]:
    """The tensors that depend on the inputs' values."""
    names = set(inputs)
    for node in nodes:
        if reads(node) & names and node.op_type not in ("Shape", "Size"):
            names.update(filter(None, node.output))
    return names


def output_names(model: onnx.ModelProto) -> list[str]:
    return [info.name for info in model.graph.output]


def info_of(name: str, array: np.ndarray) -> onnx.ValueInfoProto:
    code = helper.np_dtype_to_tensor_dtype(array.dtype)
    return helper.make_tensor_value_info(name, code, array.shape)


def part(
    model: onnx.ModelProto,
    nodes: Sequence[onnx.NodeProto],
    outputs: Sequence[str],
    fed: Inputs | None = None,
) -> onnx.ModelProto:
    """A model of `nodes`, whose inputs are `fed` or, without that, those of `model`."""
    inputs = None if fed is None else [info_of(*item) for item in fed.items()]
    return cutting.part(model, nodes, outputs, inputs)


def intermediates(
    model: onnx.ModelProto, names: Sequence[str], feeds: Inputs, reference: Reference
) -> dict[str, np.ndarray]:
    """The reference's values of any tensors."""
    computed = [name for name in dict.fromkeys(names) if name not in feeds]
    values = dict(feeds)
    if computed:
        before = part(model, needed(model.graph.node, computed), computed)
        values |= zip(computed, reference(before)(feeds))
    return {name: values[name] for name in names}


def renamed_output(node: onnx.NodeProto, names: Iterable[str], suffix: str) -> onnx.NodeProto:
    """A copy whose outputs among `names` end in `suffix`, so that other nodes can make those."""
    copy, chosen = onnx.NodeProto(), set(names)
    copy.CopyFrom(node)
    copy.name = onnx_file.node_name(node)
    copy.output[:] = [name + suffix if name in chosen else name for name in node.output]
    return copy
