"""Digests and serialises ONNX models, which may hold more than protobuf's limit of 2 GiB."""

import hashlib
from collections.abc import Iterator
from typing import Any

import onnx
from google.protobuf.message import EncodeError, Message

from tvm_ext.errors import Error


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


def serialised(model: onnx.ModelProto) -> bytes:
    try:
        return model.SerializeToString()
    except (EncodeError, ValueError):
        raise Error(
            "the ONNX model is over 2 GiB, too large to be kept with its code: leave the source out"
        ) from None
