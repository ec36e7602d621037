"""The weights that ONNX Runtime's options supply in place of a model's own.

The options do not show them. So ONNX Runtime is asked to run a *probe*, a model that only gives out
an empty initializer under each of the names.
"""

import base64
import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tvm_ext.compiler.origin import Origin
from tvm_ext.errors import Error, cause
from tvm_ext.session.settings import CPU
from tvm_ext.support import files, real_onnxruntime

if TYPE_CHECKING:
    import onnx

_PROBE = "tvm_ext.probe.onnx"
# An external tensor, which options that hold a model's files in memory fail to find among them.
_CANARY = "tvm_ext.canary"
_QUIET = {"optimized_model_filepath": "", "enable_profiling": False, "log_severity_level": 4}
_QUIET |= {"intra_op_num_threads": 1}


def may_replace(options: Any) -> bool:
    return hasattr(options, "add_initializer")


def replaces_nothing(options: Any, origin: Origin) -> bool:
    """With a cached model this needs no parsing."""
    probe = origin.fact("probe", lambda: base64.b64encode(_probe(origin.proto())).decode())
    try:
        return not _given(options, base64.b64decode(probe), {_CANARY: b"\0"})
    except Error:
        return False


def gives_any(options: Any, model: "onnx.ModelProto") -> bool:
    return bool(_given(options, _probe(model), {_CANARY: b"\0"}))


def replaced(options: Any, model: "onnx.ModelProto", path: Path | None) -> "onnx.ModelProto":
    """`model`, which is as its file has it, with the options' weights and the rest of its own."""
    from onnx import numpy_helper

    from tvm_ext.frontend.onnx import stored_tensors

    on_disk = {
        x: files.beside(path, x).read_bytes()
        for x in stored_tensors.locations(model.graph)
        if path and (path.parent / x).exists()
    }
    given = _given(options, _probe(model, keeps_external=True), on_disk)
    for tensor in (x for x in model.graph.initializer if x.name in given):
        new = numpy_helper.from_array(given[tensor.name], tensor.name)
        if (new.data_type, new.dims) != (tensor.data_type, tensor.dims):
            raise Error(f"the options give {tensor.name!r} another type or shape than the model's")
        tensor.CopyFrom(new)
    if path:
        stored_tensors.load(model.graph, path)
    return model


def _probe(model: "onnx.ModelProto", keeps_external: bool = False) -> bytes:
    from onnx import TensorProto, helper

    def stand_in(tensor: TensorProto) -> TensorProto:
        is_kept = keeps_external and tensor.data_location == TensorProto.EXTERNAL
        return tensor if is_kept else TensorProto(name=tensor.name, data_type=1, dims=[0])

    tensors = {x.name: stand_in(x) for x in model.graph.initializer}
    if not keeps_external:
        tensors[_CANARY] = TensorProto(name=_CANARY, dims=[1], data_type=TensorProto.UINT8)
        tensors[_CANARY].data_location = TensorProto.EXTERNAL
        tensors[_CANARY].external_data.add(key="location", value=_CANARY)
    outputs = [helper.make_tensor_value_info(x.name, x.data_type, None) for x in tensors.values()]
    graph = helper.make_graph([], "probe", [], outputs, list(tensors.values()))
    probe = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 17)])
    return probe.SerializeToString() if tensors else b""


def _given(options: Any, probe: bytes, external: Mapping[str, bytes]) -> dict[str, Any]:
    if not probe:
        return {}
    with files.temporary_folder() as folder:
        for location, data in {**external, _PROBE: probe}.items():
            if not (path := (folder / location).resolve()).is_relative_to(folder.resolve()):
                raise Error(f"{location!r} leads outside the model's folder")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        try:
            with _assigned(options, _QUIET):
                session = real_onnxruntime.session(folder / _PROBE, options, providers=[CPU])
            found = zip((x.name for x in session.get_outputs()), session.run(None, {}))
        except Exception as error:  # its exceptions have no base of their own
            raise Error(f"sess_options does not suit the model: {cause(error)}") from None
    return {name: array for name, array in found if array.size and name != _CANARY}


@contextlib.contextmanager
def _assigned(options: Any, settings: dict[str, Any]) -> Iterator[None]:
    before = {name: getattr(options, name) for name in settings}
    try:
        for name, value in settings.items():
            setattr(options, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(options, name, value)
