"""Digests, stores and restores ONNX models, which may hold more than protobuf's limit of 2 GiB."""

import functools
import hashlib
import math
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

import onnx
from google.protobuf.message import DecodeError, Message

from tvm_ext.errors import Error, cause
from tvm_ext.frontend.graphs import cutting, walking
from tvm_ext.frontend.onnx import interface
from tvm_ext.ir.signature import DTYPES
from tvm_ext.runtime.artifact import Source, member
from tvm_ext.runtime.model import Model, contents_of
from tvm_ext.runtime.weights import LARGE_BYTES, Blob


def digest(model: onnx.ModelProto) -> str:
    result = hashlib.sha256()
    for piece in _pieces(model):
        result.update(len(piece).to_bytes(8, "little"))
        result.update(piece)
    return result.hexdigest()


def _pieces(message: Any) -> Iterator[bytes]:
    if not _may_be_large(message):
        yield message.SerializeToString()
        return
    for field, value in message.ListFields():
        yield field.name.encode()
        if isinstance(value, bytes):
            yield value
        elif field.message_type is None:
            yield repr(value if isinstance(value, str | int | float) else list(value)).encode()
        else:
            for item in [value] if isinstance(value, Message) else value:
                yield from _pieces(item)
    yield b""


def _may_be_large(message: Any) -> bool:
    if isinstance(message, onnx.TensorProto):
        return message.HasField("raw_data")  # where external data is loaded to
    if isinstance(message, onnx.NodeProto):
        return any(map(_may_be_large, message.attribute))
    if isinstance(message, onnx.AttributeProto):
        return message.HasField("t") or message.HasField("g")
    return isinstance(message, onnx.ModelProto | onnx.GraphProto)


def _tensors(graph: onnx.GraphProto) -> list[onnx.TensorProto]:
    attributes = [x for node in walking.all_nodes(graph) for x in node.attribute]
    graphs = [graph, *(x.g for x in attributes if x.HasField("g"))]
    return [
        *(x for g in graphs for x in g.initializer),
        *(x.t for x in attributes if x.HasField("t")),
    ]


def _is_large(tensor: onnx.TensorProto) -> bool:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    return dtype.name in DTYPES and math.prod(tensor.dims) * dtype.itemsize >= LARGE_BYTES


def _without(message: Any, name: str) -> Any:
    """A copy. Protobuf would not free a field that was copied and then cleared."""
    return type(message)(**{x.name: value for x, value in message.ListFields() if x.name != name})


def stored(model: onnx.ModelProto) -> Source:
    """The model with its large tensors apart, so that a file can share them with its programs."""
    light, blobs = _without(model, "graph"), []
    light.graph.CopyFrom(_without(model.graph, "initializer"))
    light.graph.initializer.extend(
        onnx.TensorProto() if _is_large(x) else x for x in model.graph.initializer
    )
    for tensor, place in zip(_tensors(model.graph), _tensors(light.graph)):
        if _is_large(tensor):
            blobs.append(Blob.of_array(functools.partial(onnx.numpy_helper.to_array, tensor)))
            kept = {"name": tensor.name, "dims": tensor.dims, "data_type": tensor.data_type}
            place.CopyFrom(onnx.TensorProto(**kept, data_location=onnx.TensorProto.EXTERNAL))
            place.external_data.add(key="location", value=member(blobs[-1]))
    return Source(light.SerializeToString(), blobs)


def source_of(model: Model) -> onnx.ModelProto | None:
    """The ONNX model that `model` was compiled from, if it holds that."""
    source = contents_of(model).source
    return None if source is None else restored(source)


def described(model: onnx.ModelProto) -> bytes:
    """What a saved model keeps even without its source."""
    light = cutting.declared(model)
    del light.graph.output[:]
    light.graph.output.extend(interface.inferred_outputs(cutting.outline(model)))
    return light.SerializeToString()


def bare(source: Source) -> onnx.ModelProto:
    """The model without its large tensors' values."""
    return onnx.load_from_string(source.model)


def interface_of(model: Model) -> onnx.ModelProto | None:
    """The source without its weights' values, or else as much of it as `model` holds."""
    contents = contents_of(model)
    try:
        if contents.source:
            return bare(contents.source())
        return onnx.load_from_string(contents.interface()) if contents.interface else None
    except (zipfile.BadZipFile, DecodeError) as error:
        raise Error(f"the saved model's ONNX source is damaged: {cause(error)}") from None


def restored(read: Callable[[], Source]) -> onnx.ModelProto:
    try:
        source = read()
        proto, blobs = bare(source), {member(x): x for x in source.tensors}
        for tensor in _tensors(proto.graph):
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                tensor.raw_data = b"".join(blobs[tensor.external_data[0].value].chunks())
                tensor.ClearField("data_location")
                tensor.ClearField("external_data")
    except (zipfile.BadZipFile, LookupError, DecodeError) as error:
        raise Error(f"the saved model's ONNX source is damaged: {cause(error)}") from None
    return proto
