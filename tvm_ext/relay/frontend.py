"""`relay.frontend`: an ONNX model stays one until it is built."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import tvm

from tvm_ext.errors import Error
from tvm_ext.frontend.graphs import walking
from tvm_ext.frontend.onnx import entry as onnx_entry
from tvm_ext.frontend.onnx import onnx_file, support
from tvm_ext.ir.signature import FLOATS
from tvm_ext.relay import expr, missing, nd, ty
from tvm_ext.relay.expr import Weights
from tvm_ext.relay.function import Function, IRModule
from tvm_ext.support import files

__all__ = ["from_onnx"]
__getattr__ = missing.refusing("relay.frontend", __all__)

# Their float inputs decide a shape or a meaning, and so are no weights.
_CONFIGURED = {"Clip", "Dropout", "OneHot", "Pad", "Range", "Resize", "Upsample"}


class _OnnxFunction(Function):
    def __init__(self, model: onnx.ModelProto) -> None:
        self._model, self.params, self.ret_type = model, [], None
        for port in onnx_file.signature(model).inputs:
            sizes = [n if isinstance(n, int) else ty.Any() for n in port.shape or ()]
            shape = None if port.shape is None else sizes
            self.params.append(expr.var(port.name, shape=shape, dtype=port.dtype))

    def __getattr__(self, name: str) -> Any:
        advice = "it stays an ONNX graph: see `params` and `ret_type`, or use tvm_ext.from_onnx"
        raise missing.NoAttribute(f"an imported model's function has no {name}, since {advice}")

    def source(self, weights: Weights) -> onnx.ModelProto:
        model = _copy(self._model) if weights else self._model
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(x, n) for n, x in weights.items()
        )
        return model

    def to_relax(self) -> tvm.IRModule:
        mod = onnx_entry.from_onnx(self._model)
        self.ret_type = ty.type_of(mod["main"].ret_ty)
        return mod


def from_onnx(
    model: onnx_file.Source,
    shape: Mapping[str, Sequence[Any]] | None = None,
    dtype: str | Mapping[str, str] = "float32",
    opset: int | None = None,
    freeze_params: bool = True,
    convert_config: Mapping[str, Any] | None = None,
    export_node_renamed_model_path: files.PathLike | None = None,
) -> tuple[IRModule, dict[str, nd.NDArray]]:
    """The module, and the weights that it takes as inputs: none if they are frozen into it."""
    proto = _copy(onnx_file.read(model))
    if not isinstance(shape, Mapping | None):
        raise Error(f"shape is a dict from input name to shape, not {shape!r}")
    support.require_supported(proto)
    signature = onnx_file.signature(proto)
    signature.check_names(shape or {}, complete=False)
    for port in signature.inputs:
        if (
            isinstance(dtype, Mapping)
            and nd.dtype_name(dtype.get(port.name, port.dtype)) != port.dtype
        ):
            raise Error(f"input {port.name!r} is {port.dtype} in the model, not {dtype[port.name]}")
    for entry in proto.opset_import:
        if opset is not None and onnx_file.is_standard(entry.domain):
            entry.version = opset
    if export_node_renamed_model_path is not None:
        with files.atomic(export_node_renamed_model_path) as partial:
            partial.write_bytes(proto.SerializeToString())
    for info in (x for x in proto.graph.input if x.name in (shape or {})):
        _resize(info, ty.TensorType((shape or {})[info.name]).shape)
    params = {} if freeze_params else _thaw(proto.graph)
    return IRModule({"main": _OnnxFunction(proto)}), params


def _copy(model: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def _resize(info: onnx.ValueInfoProto, shape: Sequence[int | ty.Any]) -> None:
    """As in Relay, a given shape replaces the declared one, even where that is static."""
    tensor = info.type.tensor_type
    if tensor.HasField("shape") and len(tensor.shape.dim) != len(shape):
        raise Error(f"input {info.name!r} has {len(tensor.shape.dim)} axes, not {list(shape)}")
    sizes = [size if isinstance(size, int) else None for size in shape]
    info.type.CopyFrom(onnx.helper.make_tensor_type_proto(tensor.elem_type, sizes))


def _thaw(graph: onnx.GraphProto) -> dict[str, nd.NDArray]:
    """Makes inputs of the graph's weights."""
    nodes = walking.all_nodes(graph)
    fixed = {name for node in nodes if node.op_type in _CONFIGURED for name in node.input[1:]}
    listed, params = {info.name for info in graph.input}, {}
    for n, tensor in reversed(list(enumerate(graph.initializer))):
        values = onnx.numpy_helper.to_array(tensor)
        if values.ndim and values.dtype.name in FLOATS and tensor.name not in fixed:
            params[tensor.name] = nd.array(values)
            if tensor.name not in listed:
                info = onnx.helper.make_tensor_value_info(
                    tensor.name, tensor.data_type, values.shape
                )
                graph.input.append(info)
            del graph.initializer[n]
    return params
