"""From what a session is given to the model behind it."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import tvm_ext
from tvm_ext.compiler.origin import Origin
from tvm_ext.errors import Error
from tvm_ext.runtime.model import Model, contents_of
from tvm_ext.session import replacing, settings
from tvm_ext.session.describing import Description
from tvm_ext.support import files

_ZIP, _ORT_FORMAT = b"PK\x03\x04", b"ORTM"
_LOADING = ("threads", "memory_limit", "gpu")

Given = files.PathLike | bytes


class Opened(NamedTuple):
    """A saved model is `loaded` already, and has an `origin` only if it holds its source."""

    origin: Origin | None
    described: Description
    loaded: Model | None = None


def opened(given: Given, options: Any, compiling: dict[str, Any]) -> Opened:
    start = _start(given)
    if start[4:] == _ORT_FORMAT:
        raise Error("the model is in ONNX Runtime's own format: give the ONNX file")
    if start.startswith(_ZIP) or (not isinstance(given, bytes) and Path(given).suffix == ".tvmx"):
        return _saved(given, options, compiling)
    origin = _origin(given, options, compiling.get("cache", True))

    def facts() -> dict[str, Any]:
        from tvm_ext.frontend.onnx import interface

        return interface.facts(origin.proto())

    described = Description(origin.fact("description", facts))
    if path := getattr(options, "optimized_model_filepath", ""):
        _write_again(origin, Path(path), given)
    return Opened(origin, described)


def _start(given: Given) -> bytes:
    if isinstance(given, bytes):
        return given[:8]
    with files.existing_file(given).open("rb") as file:
        return file.read(8)


def _origin(given: Given, options: Any, cached: bool) -> Origin:
    folder = settings.entry(options, "session.model_external_initializers_file_folder_path")
    if isinstance(given, bytes) and folder:
        path = Path(folder, "model")
    elif isinstance(given, bytes):
        path = None
    else:
        path = Path(given)
    try:
        origin = Origin(given, cached=cached)
        if not replacing.may_replace(options) or replacing.replaces_nothing(options, origin):
            return origin
    except Error:
        if not replacing.may_replace(options):
            raise
    from tvm_ext.frontend.onnx import onnx_file

    return Origin(replacing.replaced(options, onnx_file.parsed(given), path))


def _write_again(origin: Origin, path: Path, given: Given) -> None:
    """Programs open that file in their next run. Our optimised form is in the compile cache."""
    from google.protobuf.message import EncodeError

    if path.suffix == ".ort":
        raise Error(f"{path}: optimized_model_filepath cannot be in ONNX Runtime's own format")
    if isinstance(given, bytes) or not (path.exists() and os.path.samefile(path, given)):
        try:
            data = origin.proto().SerializeToString()
        except (EncodeError, ValueError):
            raise Error(f"{path}: optimized_model_filepath holds no model over 2 GiB") from None
        with files.atomic(path) as temporary:
            temporary.write_bytes(data)


def _saved(given: Given, options: Any, compiling: dict[str, Any]) -> Opened:
    from tvm_ext.compiler import protos
    from tvm_ext.frontend.onnx import interface

    for name in compiling.keys() - {"target", *_LOADING}:
        raise Error(f"the model is compiled already, so {name} does not apply")
    taken = {name: compiling[name] for name in _LOADING if name in compiling}
    if isinstance(given, bytes):
        with files.temporary_folder() as folder:
            (folder / "model.tvmx").write_bytes(given)
            model = tvm_ext.load(folder / "model.tvmx", **taken)
    else:
        model = tvm_ext.load(given, **taken)
    contents = contents_of(model)
    outline = protos.interface_of(model) or interface.stand_in(contents.signature)
    if replacing.may_replace(options) and replacing.gives_any(options, outline):
        raise Error("the model is compiled already, so the options cannot replace its weights")
    origin = Origin(contents.source) if contents.source else None
    return Opened(origin, Description(interface.facts(outline)), model)
