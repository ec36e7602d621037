"""Brings the tensors that a file keeps elsewhere, or sparsely, into the model as plain ones."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from tvm_ext.errors import Error, amount, cause
from tvm_ext.support import files

_MAX_DENSE_BYTES = 2 << 30


def _external(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    """The tensors whose data is in another file, those of nested graphs too."""
    attributes = [x for node in graph.node for x in node.attribute]
    sparse = [*graph.sparse_initializer, *(x.sparse_tensor for x in attributes)]
    parts = (part for x in sparse for part in (x.values, x.indices))
    for tensor in (*graph.initializer, *(x.t for x in attributes), *parts):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            yield tensor
    for attribute in attributes:
        if attribute.HasField("g"):
            yield from _external(attribute.g)


def _location(tensor: onnx.TensorProto) -> str:
    return next((x.value for x in tensor.external_data if x.key == "location"), "")


def locations(graph: onnx.GraphProto) -> list[str]:
    """The other files that the graph refers to."""
    return sorted(set(map(_location, _external(graph))))


def load(graph: onnx.GraphProto, model: Path) -> None:
    """Reads the external tensors of the model in this file."""
    for tensor in _external(graph):
        _load(tensor, model)


def _load(tensor: onnx.TensorProto, model: Path) -> None:
    facts = {entry.key: entry.value for entry in tensor.external_data}
    try:
        with files.beside(model, _location(tensor)).open("rb") as file:
            size, offset = os.fstat(file.fileno()).st_size, int(facts.get("offset", 0))
            length = int(facts.get("length", 0)) or _length(tensor)
            if not 0 <= offset <= offset + length <= size:
                raise Error(f"it takes bytes {offset} to {offset + length} of a file of {size}")
            file.seek(offset)
            tensor.raw_data = file.read(length)
    except (Error, OSError, ValueError, KeyError) as error:
        where = f"{model}: its external data cannot be read for {tensor.name!r}"
        raise Error(f"{where}: {cause(error)}") from None
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")


def _length(tensor: onnx.TensorProto) -> int:
    """Eight elements take as many bytes as one has bits, however they are packed."""
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    bits = len(numpy_helper.from_array(np.zeros(8, dtype)).raw_data)
    return (math.prod(tensor.dims) * bits + 7) // 8


def densify(graph: onnx.GraphProto) -> None:
    for sparse in graph.sparse_initializer:
        graph.initializer.append(numpy_helper.from_array(dense(sparse), sparse.values.name))
    graph.ClearField("sparse_initializer")


def dense(sparse: onnx.SparseTensorProto) -> np.ndarray:
    """Its indices are flat, or have a column for each axis."""
    try:
        values, indices = map(numpy_helper.to_array, (sparse.values, sparse.indices))
        if (size := math.prod(sparse.dims) * values.itemsize) > _MAX_DENSE_BYTES:
            raise ValueError(f"it would take {amount(size)}, over {amount(_MAX_DENSE_BYTES)}")
        if indices.min(initial=0) < 0 or len(indices) != len(values):
            raise ValueError("it needs one index that is not negative for each value")
        array = np.zeros(sparse.dims, values.dtype)
        if indices.ndim == 2:
            indices = np.ravel_multi_index(tuple(indices.T), array.shape)
        array.reshape(-1)[indices] = values
    except (ValueError, TypeError, IndexError, KeyError) as error:
        name = sparse.values.name
        raise Error(f"the sparse tensor {name!r} cannot be read: {cause(error)}") from None
    return array
