"""`InferenceSession`."""

import os
import threading
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

import tvm_ext
from tvm_ext.compiler import protos
from tvm_ext.errors import Error, cause, choices
from tvm_ext.frontend.onnx import interface, onnx_file, ports
from tvm_ext.ir.signature import Shapes
from tvm_ext.runtime.model import Model, contents_of
from tvm_ext.session import describing, settings
from tvm_ext.session.describing import ModelMetadata, NodeArg
from tvm_ext.support import files

_ZIP = b"PK\x03\x04"
_COMPILING = ("shapes", "force", "records", "winograd", "precision", "memory_limit", "cache")
_WITHOUT_EFFECT = ("disabled_optimizers", "enable_fallback")


class InferenceSession:
    """Stands in for `onnxruntime.InferenceSession`. It may be run from several threads at once.

    Args:
        path_or_bytes: An ONNX or `.tvmx` file, or the bytes of one.
        sess_options: Our `SessionOptions` or ONNX Runtime's.
        providers: The first that can be used decides between the CPU and CUDA.
        provider_options: A dict for each provider, of which only `device_id` is read.
        **kwargs: Keywords of `tvm_ext.compile`, such as `records`.
    """

    def __init__(
        self,
        path_or_bytes: files.PathLike | bytes,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | os.PathLike | bytes):
            raise Error(f"expected a model's path or bytes, not a {type(path_or_bytes).__name__}")
        for name in kwargs.keys() - {*_COMPILING, *_WITHOUT_EFFECT}:
            raise Error(f"the option {name!r} is not supported: {choices(name, _COMPILING)}")
        # Programs read this attribute of ONNX Runtime's sessions.
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._sess_options = settings.SessionOptions() if sess_options is None else sess_options
        gpu = settings.gpu_of(providers, provider_options)
        self._compiling: dict[str, Any] = {
            **{name: kwargs[name] for name in _COMPILING if name in kwargs},
            "threads": settings.threads_of(self._sess_options),
            "target": "cpu" if gpu is None else "cuda",
            "gpu": gpu or 0,
        }
        self._variants: dict[tuple[frozenset[str], bool], Model] = {}
        self._lock = threading.Lock()
        self._model: Any = self._open(path_or_bytes)
        infos = (*self._described.inputs, *self._described.overridable)
        self._types = {info.name: info.type for info in infos}
        self._places = {info.name: n for n, info in enumerate(self._described.outputs)}

    def _open(self, given: files.PathLike | bytes) -> Any:
        if _is_saved_model(given):
            model = self._load(given)
            contents = contents_of(model)
            self._compiling["target"] = contents.platform.device
            self._describe(protos.interface_of(model) or describing.stand_in(contents.signature))
            return model
        proto = onnx_file.read(_parsed(given) if isinstance(given, bytes) else given)
        self._describe(proto)
        if ports.has_containers(proto):
            return tvm_ext.backend.prepare(proto, **self._compiling)
        return tvm_ext.compile(proto, **self._compiling)

    def _load(self, given: files.PathLike | bytes) -> Model:
        taken = ("threads", "memory_limit", "gpu")
        for name in self._compiling.keys() - {"target", *taken}:
            raise Error(f"the model is compiled already, so {name} does not apply")
        options = {name: self._compiling[name] for name in taken if name in self._compiling}
        if not isinstance(given, bytes):
            return tvm_ext.load(given, **options)
        with files.temporary_folder() as folder:
            (folder / "model.tvmx").write_bytes(given)
            return tvm_ext.load(folder / "model.tvmx", **options)

    def _describe(self, proto: onnx.ModelProto) -> None:
        settings.refuse_replaced_weights(self._sess_options, proto)
        self._described = describing.Description(proto)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """The outputs of these names, or all of them."""
        if isinstance(output_names, str | Mapping):
            raise Error(f"output_names must be a list or None, not a {type(output_names).__name__}")
        for name in (x for x in output_names or () if x not in self._places):
            known = choices(str(name), self._places)
            raise Error(f"the model has no output called {name!r}: {known}")
        if not isinstance(input_feed, Mapping):
            raise Error(f"inputs go in a dict by name, not a {type(input_feed).__name__}")
        if getattr(run_options, "terminate", False):
            raise Error("the run was not started, since run_options.terminate is set")
        feeds = {name: self._converted(name, value) for name, value in input_feed.items()}
        outputs = self._run(feeds)
        return [outputs[self._places[name]] for name in output_names] if output_names else outputs

    def _converted(self, name: str, value: Any) -> Any:
        """As in ONNX Runtime, a list takes the input's type, and an array must have it."""
        if type(value).__name__ == "OrtValue":
            return value.numpy()
        code = name in self._types and self._types[name].tensor_type.elem_type
        if not code or not isinstance(value, list | tuple):
            return value
        try:
            return np.array(value, onnx.helper.tensor_dtype_to_np_dtype(code))
        except (ValueError, TypeError, OverflowError) as error:
            raise Error(f"input {name!r} is not an array: {cause(error)}") from None

    def _run(self, feeds: dict[str, Any]) -> list[Any]:
        if not isinstance(self._model, Model):
            optional = [name for name, ty in self._types.items() if ty.HasField("optional_type")]
            return list(self._model.run(dict.fromkeys(optional) | feeds))
        overridden = frozenset(x.name for x in self._described.overridable if x.name in feeds)
        model = self._variant(overridden, untied=False) if overridden else self._model
        try:
            return model.run(feeds)
        except Error as error:
            if not self._only_names_conflict(model, feeds):
                raise
            conflict = error
        try:
            return self._variant(overridden, untied=True).run(feeds)
        except Error:
            raise conflict from None

    def _only_names_conflict(self, model: Model, feeds: Mapping[str, Any]) -> bool:
        """ONNX Runtime lets sizes of one name differ, and some exporters rely on that."""
        signature = contents_of(model).signature
        arrays = signature.arrays(feeds)
        shapes: Shapes = {port.name: array.shape for port, array in zip(model.inputs, arrays)}
        signature.untied().bind(shapes)
        try:
            signature.bind(shapes)
        except Error:
            is_known = any(untied for _, untied in self._variants)
            return is_known or interface.may_fit(self._described.outline, shapes)
        return False

    def _variant(self, overridden: frozenset[str], untied: bool) -> Model:
        """The model with these initializers as inputs, and perhaps with a name for every size."""
        with self._lock:
            if (overridden, untied) not in self._variants:
                reason = "sizes of one name differ" if untied else f"{min(overridden)!r} is given"
                proto = protos.source_of(self._model)
                if proto is None:
                    raise Error(f"{reason}, and the model was saved without its source")
                _loosen(proto.graph, overridden, untied)
                warnings.warn(f"the model is compiled once more, since {reason}", stacklevel=4)
                self._variants[overridden, untied] = tvm_ext.compile(proto, **self._compiling)
            return self._variants[overridden, untied]

    def get_inputs(self) -> list[NodeArg]:
        """Each input's `name`, `type` and `shape`."""
        return list(map(NodeArg.of, self._described.inputs))

    def get_outputs(self) -> list[NodeArg]:
        """Each output's `name`, `type` and `shape`."""
        return list(map(NodeArg.of, self._described.outputs))

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default."""
        return list(map(NodeArg.of, self._described.overridable))

    def get_modelmeta(self) -> ModelMetadata:
        """The model's names, descriptions, version and `custom_metadata_map`."""
        return self._described.metadata

    def get_providers(self) -> list[str]:
        """The provider in use comes first, and the CPU's is always listed."""
        return [settings.CUDA] * (self._compiling["target"] == "cuda") + [settings.CPU]

    def get_session_options(self) -> Any:
        """Those that the session was made with."""
        return self._sess_options


def _is_saved_model(given: files.PathLike | bytes) -> bool:
    if isinstance(given, bytes):
        return given.startswith(_ZIP)
    with files.existing_file(given).open("rb") as file:
        return Path(given).suffix == ".tvmx" or file.read(len(_ZIP)) == _ZIP


def _parsed(data: bytes) -> onnx.ModelProto:
    try:
        return onnx.load_from_string(data)
    except DecodeError:
        raise Error("the bytes are not an ONNX model, or are cut short") from None


def _loosen(graph: onnx.GraphProto, overridden: frozenset[str], untied: bool) -> None:
    for n in reversed(range(len(graph.initializer))):
        if graph.initializer[n].name in overridden:
            del graph.initializer[n]
    for info in graph.input if untied else ():
        for dim in info.type.tensor_type.shape.dim:
            dim.ClearField("dim_param")
