"""Evaluates nodes whose inputs are all known while importing: mostly shape arithmetic."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import helper
from onnx.reference import ReferenceEvaluator

from tvm_ext.errors import Error
from tvm_ext.ir.signature import DTYPES
from tvm_ext.ir.tensors import Expr, constant, value_of

# A result with this many more elements than its inputs is left to run time.
_MAX_GROWTH = 1 << 20
_MAX_SHAPE_ELEMENTS = 64


def fold(node: onnx.NodeProto, inputs: Sequence[Expr | None], opset: int) -> list[Expr] | None:
    """The node's outputs as constants, or None if it has to be converted."""
    feeds = {}
    for name, expr in zip(node.input, inputs):
        if expr is not None:
            if (value := value_of(expr)) is None:
                return None
            feeds[name] = value
    given = sum(value.size for value in feeds.values())
    types = _result_types(node, feeds, opset)
    if types is None or (feeds and sum(map(_elements, types.values())) > given + _MAX_GROWTH):
        return None
    graph = helper.make_graph(
        [node],
        "fold",
        [helper.make_empty_tensor_value_info(name) for name in feeds],
        [helper.make_empty_tensor_value_info(name) for name in node.output],
    )
    try:
        with np.errstate(all="ignore"):
            results = ReferenceEvaluator(graph, opsets={"": opset}).run(None, feeds)
        return [_typed(x, types.get(name)) for name, x in zip(node.output, results)]
    except Exception:
        # The evaluator raises anything at all. A converter then has its say.
        return None


def _typed(result: object, ty: onnx.TypeProto | None) -> Expr:
    """The evaluator often answers in a wider type."""
    code = ty.tensor_type.elem_type if ty else 0
    array = np.asarray(result, helper.tensor_dtype_to_np_dtype(code) if code else None)
    if array.dtype.name not in DTYPES:
        raise Error(f"the type {array.dtype.name} is not supported")
    return constant(array)


def _elements(ty: onnx.TypeProto) -> int:
    return math.prod(dim.dim_value for dim in ty.tensor_type.shape.dim)


def _result_types(
    node: onnx.NodeProto, feeds: Mapping[str, np.ndarray], opset: int
) -> dict[str, onnx.TypeProto] | None:
    """By ONNX's shape inference, without allocating. A node that it refuses is not folded."""
    types = {
        name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    }
    data = {
        name: onnx.numpy_helper.from_array(x)
        for name, x in feeds.items()
        if x.size <= _MAX_SHAPE_ELEMENTS
    }
    try:
        schema = onnx.defs.get_schema(node.op_type, opset)
        return onnx.shape_inference.infer_node_outputs(schema, node, types, data)
    except (onnx.defs.SchemaError, onnx.shape_inference.InferenceError):
        return None
    except onnx.checker.ValidationError:
        return {}  # exporters write types that the schema lacks and that the evaluator takes
