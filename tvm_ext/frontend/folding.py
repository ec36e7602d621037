"""Evaluates nodes whose inputs are all known while importing: mostly shape arithmetic."""

import math
from collections.abc import Sequence

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from tvm_ext.tensors import Expr, constant, dims_of, has_shape, value_of

# These make a large tensor from a few numbers; past the limit they are left to run time.
_GROWING = {"ConstantOfShape": 0, "Expand": 1, "Tile": 1}
_MAX_GROWTH = 1 << 20


def fold(node: onnx.NodeProto, inputs: Sequence[Expr | None], opset: int) -> list[Expr] | None:
    """The node's outputs as constants, or None if it has to be converted."""
    feeds = {}
    for name, expr in zip(node.input, inputs):
        if expr is None:
            continue
        value = value_of(expr)
        if value is None and node.op_type in ("Shape", "Size") and has_shape(expr):
            dims = dims_of(expr)
            if all(isinstance(dim, int) for dim in dims):
                value = np.broadcast_to(np.False_, dims)
        if value is None:
            return None
        feeds[name] = value
    if _grows_too_much(node, [feeds[name] for name in node.input if name]):
        return None
    graph = onnx.helper.make_graph(
        [node],
        "fold",
        [onnx.helper.make_empty_tensor_value_info(name) for name in feeds],
        [onnx.helper.make_empty_tensor_value_info(name) for name in node.output],
    )
    try:
        with np.errstate(all="ignore"):
            results = ReferenceEvaluator(graph, opsets={"": opset}).run(None, feeds)
        return [constant(result) for result in results]
    except Exception:
        # The evaluator raises anything at all. TVM's converter then has its say.
        return None


def _grows_too_much(node: onnx.NodeProto, values: Sequence[np.ndarray]) -> bool:
    if node.op_type == "Range" and len(values) == 3:
        start, limit, delta = (float(value.flat[0]) for value in values)
        return abs(limit - start) > _MAX_GROWTH * abs(delta)
    position = _GROWING.get(node.op_type, len(values))
    return position < len(values) and math.prod(values[position].ravel().tolist()) > _MAX_GROWTH
