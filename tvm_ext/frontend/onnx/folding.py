"""Evaluates nodes whose inputs are all known while importing: mostly shape arithmetic."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import helper
from onnx.reference import ReferenceEvaluator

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
    if feeds and _result_elements(node, feeds, opset) > given + _MAX_GROWTH:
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
        return [constant(result) for result in results]
    except Exception:
        # The evaluator raises anything at all. A converter then has its say.
        return None


def _result_elements(node: onnx.NodeProto, feeds: Mapping[str, np.ndarray], opset: int) -> float:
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
        results = onnx.shape_inference.infer_node_outputs(schema, node, types, data)
    except (onnx.defs.SchemaError, onnx.shape_inference.InferenceError):
        return math.inf
    except onnx.checker.ValidationError:
        return 0  # exporters write types that the schema lacks and that the evaluator takes
    shapes = (result.tensor_type.shape.dim for result in results.values())
    return sum(math.prod(dim.dim_value for dim in dims) for dims in shapes)
