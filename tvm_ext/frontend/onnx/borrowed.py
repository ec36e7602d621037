"""The operators whose converters are still TVM's. What those get wrong is refused."""

from collections.abc import Mapping
from typing import Any

from tvm import relax

from tvm_ext.errors import Error, NeedsStaticSizes, cause
from tvm_ext.frontend.onnx import registry
from tvm_ext.frontend.onnx.node import Node
from tvm_ext.ir.tensors import Expr, dims_of, has_shape, is_static
from tvm_ext.support import tvm_private

# ONNX Runtime's own operators that TVM converts.
_MICROSOFT = (
    "Attention",
    "BiasGelu",
    "EmbedLayerNormalization",
    "FastGelu",
    "Gelu",
    "SkipLayerNormalization",
)
_PYTHON_BACKED = ("Compress", "NonZero", "Unique")
# TVM fills their other outputs with placeholders, or has none.
_FIRST_OUTPUT_ONLY = (
    "BatchNormalization",
    "LayerNormalization",
    "MaxPool",
    "SkipLayerNormalization",
)


def register_the_rest() -> None:
    names = [("", name) for name in tvm_private.onnx_converters() if name not in _PYTHON_BACKED]
    for domain, name in names + [(registry.MICROSOFT, name) for name in _MICROSOFT]:
        if registry.find(domain, name) is None:
            outputs = 1 if name in _FIRST_OUTPUT_ONLY else None
            registry.operator(name, domain=domain, outputs=outputs)(_convert)


def _convert(node: Node) -> list[Expr]:
    from tvm.relax.frontend.onnx.onnx_frontend import onnx_input

    _refuse_miscomputed(node.op_type, node.attributes)
    tensors = onnx_input(map(node.optional, range(len(node.inputs))))
    attributes = node.attributes | {
        "tvm_custom": {"name": node.name, "num_outputs": node.output_count}
    }
    convert = tvm_private.onnx_converters()[node.op_type].get_converter(node.opset)
    try:
        result = node.builder.normalize(convert(node.builder, tensors, attributes, [{}, {}]))
    except Exception as error:
        # This is how TVM's converters refuse, and often only because a size is symbolic.
        is_pinned = all(x is None or is_static(*dims_of(x)) for x in tensors)
        kind = Error if is_pinned else NeedsStaticSizes
        raise kind(f"TVM cannot import it: {cause(error)}") from error
    if isinstance(result.ty, relax.TupleType):
        results = [node.emit(relax.TupleGetItem(result, n)) for n in range(len(result.ty.fields))]
    else:
        results = [result]
    if not all(map(has_shape, results[: node.output_count])):
        raise NeedsStaticSizes("TVM cannot tell the shape of its result")
    return results


def _refuse_miscomputed(op_type: str, attributes: Mapping[str, Any]) -> None:
    """The forms that TVM reads and still gets wrong."""
    if op_type.endswith("Pool") and max(attributes.get("dilations", [1])) > 1:
        if attributes.get("auto_pad", b"").startswith(b"SAME"):
            raise Error("dilations are not supported together with SAME padding")
        if attributes.get("ceil_mode") and attributes.get("count_include_pad"):
            raise Error("dilations are not supported with both ceil_mode and count_include_pad")
    if op_type == "RoiAlign" and attributes.get("mode") == b"max":
        raise Error("the mode 'max' is not supported")
