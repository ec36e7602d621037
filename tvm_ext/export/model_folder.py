"""The folder that `tvmx_open` reads. docs/c-library.md describes the format."""

import dataclasses
import hashlib
import json
import zlib
from pathlib import Path
from typing import Any

import onnx

from tvm_ext.compiler import protos
from tvm_ext.errors import Error
from tvm_ext.export.toolchain import FORMAT_VERSION, tvm_series
from tvm_ext.frontend.graphs import cutting
from tvm_ext.frontend.onnx import interface
from tvm_ext.ir.signature import Port, Signature
from tvm_ext.runtime import artifact
from tvm_ext.runtime.model import Model, Streaming, contents_of, stepping_of
from tvm_ext.runtime.program import Program
from tvm_ext.runtime.state import Ties, links
from tvm_ext.runtime.weights import Blob

FORMAT = "tvm-ext export"
MANIFEST = "manifest.json"


def write(folder: Path, model: Model, streaming: Streaming | None, ties: Ties | None) -> None:
    contents = contents_of(model)
    folder.mkdir()
    # The library takes the first program that fits, so those with more fixed sizes come first.
    programs = sorted(contents.programs, key=lambda x: _symbolic_sizes(x.signature))
    manifest = {
        "format": FORMAT,
        "version": FORMAT_VERSION,
        "tvm": tvm_series(),
        "architecture": contents.platform.architecture,
        "features": contents.platform.features,
        "inputs": _inputs(programs[0].signature if len(programs) == 1 else contents.signature),
        "outputs": [dataclasses.asdict(port) for port in _outputs(model)],
        "programs": [_program(folder, program) for program in programs],
        "stream": streaming and _stream(folder, streaming),
        "state": ties and _state(folder, model, ties),
    }
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1, ensure_ascii=False), "utf-8")


def _symbolic_sizes(signature: Signature) -> int:
    return sum(isinstance(size, str) for port in signature.inputs for size in port.shape or ())


def _inputs(signature: Signature) -> list[dict[str, Any]]:
    return [dataclasses.asdict(port) for port in signature.inputs]


def _outputs(model: Model) -> list[Port]:
    """As far as the model declares them, or inference finds them."""
    source = protos.interface_of(model)
    if source is None:
        return [Port(name, "unknown", None) for name in model.outputs]
    return [_port(info) for info in interface.inferred_outputs(cutting.outline(source))]


def _port(info: onnx.ValueInfoProto) -> Port:
    code, shape = info.type.tensor_type.elem_type, interface.shape_of(info.type)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(code).name if code else "unknown"
    sizes = None if shape is None else tuple("?" if size is None else size for size in shape)
    return Port(info.name, dtype, sizes)


def _program(folder: Path, program: Program) -> dict[str, Any]:
    binary = program.binary()
    library = f"program-{hashlib.sha256(binary).hexdigest()[:32]}.so"
    (folder / library).write_bytes(binary)
    described = artifact.described(program)
    tensors = zip(described["tensors"], program.weights.entries)
    return described | {
        "library": library,
        "library_bytes": len(binary),
        "library_crc32": zlib.crc32(binary),
        "inputs": described["signature"]["inputs"],
        "tensors": [_stored(folder, x, entry.blob) if entry.blob else x for x, entry in tensors],
    }


def _stored(folder: Path, tensor: dict[str, Any], blob: Blob) -> dict[str, Any]:
    name, checksum = f"tensor-{blob.digest}.bin", 0
    with (folder / name).open("wb") as file:
        for chunk in blob.chunks():
            file.write(chunk)
            checksum = zlib.crc32(chunk, checksum)
    return {"crc32": checksum, **tensor, "stored": name}


def _stream(folder: Path, streaming: Streaming) -> dict[str, Any]:
    front, step, plan = streaming
    return {
        "front": front and _program(folder, contents_of(front).programs[0]),
        "step": _program(folder, contents_of(step).programs[0]),
        **dataclasses.asdict(plan),
        "flush": plan.flush(),
    }


def _state(folder: Path, model: Model, ties: Ties) -> dict[str, Any]:
    own, declared = stepping_of(model, ties), contents_of(model).signature
    step = contents_of(own or model)
    positions = {port.name: n for n, port in enumerate(step.signature.inputs)}
    given = [port for port in declared.inputs if port.name not in ties.values()]
    for port in (x for x in declared.inputs if x not in given and x.shape is None):
        raise Error(f"input {port.name!r} has no shape for its first value: pin it with --shape")
    ports = {port.name: dataclasses.asdict(port) for port in declared.inputs}
    described = [
        link._asdict() | {"port": ports[link.port.name]}
        for link in links(declared, step.signature, ties)
    ]
    return {
        "step": own and _program(folder, step.programs[0]),
        "inputs": [dataclasses.asdict(port) for port in given],
        "positions": [positions[port.name] for port in given],
        "count": len(positions),
        "links": described,
    }
