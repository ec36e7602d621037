"""Gives a model whose inputs or outputs are sequences or optional values one that has only tensors.

A sequence travels as two: its elements end to end, and a row for each with its count and sizes.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from tvm_ext.errors import Error
from tvm_ext.frontend.graphs.writing import DOMAIN

_FLAT, _TABLE = "#elements", "#sizes"


# For each input: a sequence's rank, or one of these.
TENSOR, ABSENT, EMPTY = "tensor", "absent", "empty"
Structure = tuple[int | str, ...]


def _content(ty: onnx.TypeProto) -> onnx.TypeProto:
    return ty.optional_type.elem_type if ty.HasField("optional_type") else ty


def has_containers(model: onnx.ModelProto) -> bool:
    kinds = {x.type.WhichOneof("value") for x in (*model.graph.input, *model.graph.output)}
    return bool(kinds & {"sequence_type", "optional_type"})


class Adapter:
    """Files seldom declare the rank of a sequence's tensors, so the inputs of a run decide it."""

    def __init__(self, model: onnx.ModelProto) -> None:
        graph, constants = model.graph, {tensor.name for tensor in model.graph.initializer}
        self._model = model
        self.inputs = {x.name: x.type for x in graph.input if x.name not in constants}
        self.outputs = {x.name: _content(x.type) for x in graph.output}

    def model(self, structure: Structure) -> onnx.ModelProto:
        """The one with only tensors as inputs and outputs."""
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        graph = model.graph
        del graph.input[:], graph.output[:]
        for (name, ty), kind in zip(self.inputs.items(), structure):
            if kind == TENSOR:
                graph.input.append(helper.make_value_info(name, _content(ty)))
                continue
            code, parts = _element_code(ty), [name + _FLAT, name + _TABLE]
            if kind == ABSENT:
                node = helper.make_node("Optional", [], [name], name)
            elif kind == EMPTY:
                node = helper.make_node("SequenceEmpty", [], [name], name, dtype=code)
            else:
                node = helper.make_node("SequenceIn", parts, [name], name, domain=DOMAIN)
                table = [None, 1 + int(kind)]
                graph.input.append(helper.make_tensor_value_info(parts[0], code, [None]))
                graph.input.append(
                    helper.make_tensor_value_info(parts[1], TensorProto.INT64, table)
                )
            graph.node.insert(0, node)
        for name, ty in self.outputs.items():
            parts = [name + "#out" + suffix for suffix in (_FLAT, _TABLE)]
            parts = parts if ty.HasField("sequence_type") else parts[:1]
            graph.node.append(helper.make_node("ValueOut", [name], parts, name, domain=DOMAIN))
            graph.output.extend(map(helper.make_empty_tensor_value_info, parts))
        return model

    def packed(self, inputs: Mapping[str, Any]) -> tuple[Structure, dict[str, Any]]:
        feeds, structure = dict(inputs), list[int | str]()
        for name, ty in self.inputs.items():
            if feeds.get(name) is None and ty.HasField("optional_type"):
                feeds.pop(name, None)
                structure.append(ABSENT)
                continue
            if not _content(ty).HasField("sequence_type"):
                structure.append(TENSOR)
                continue
            value, dtype = feeds.pop(name, None), helper.tensor_dtype_to_np_dtype(_element_code(ty))
            arrays = list(map(np.asarray, value)) if isinstance(value, list | tuple) else None
            if arrays is None or any((x.dtype, x.ndim) != (dtype, arrays[0].ndim) for x in arrays):
                raise Error(f"input {name!r} must be a list of {dtype} arrays of one rank")
            structure.append(arrays[0].ndim if arrays else EMPTY)
            if arrays:
                feeds[name + _FLAT] = np.concatenate([x.ravel() for x in arrays])
                feeds[name + _TABLE] = np.array([[x.size, *x.shape] for x in arrays], np.int64)
        return tuple(structure), feeds

    def unpacked(self, tensors: Sequence[np.ndarray]) -> list[Any]:
        waiting, outputs = iter(tensors), list[Any]()
        for ty in self.outputs.values():
            outputs.append(next(waiting))
            if ty.HasField("sequence_type"):
                table = next(waiting)
                parts = np.split(outputs[-1], np.cumsum(table[:, 0]))
                outputs[-1] = [part.reshape(row[1:]) for part, row in zip(parts, table)]
        return outputs


def _element_code(ty: onnx.TypeProto) -> int:
    return int(_content(ty).sequence_type.elem_type.tensor_type.elem_type)
