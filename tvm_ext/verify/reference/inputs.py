"""Generates inputs that a model accepts: class targets and indices in range, some ignored."""

import contextlib
from collections.abc import Iterator, Mapping

import numpy as np
import onnx

from tvm_ext.errors import Error
from tvm_ext.ir.signature import Shapes, Signature
from tvm_ext.verify.reference.compare import is_float

# For symbolic sizes. 32 survives the five halvings of a deep image network.
_BATCH, _OTHER_SIZE = 2, 32
_IGNORED_SHARE = 0.1
_LOSSES = ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
# Their outputs hold the values of an input.
_CARRIERS = {"Cast", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Transpose"}
_CARRIERS |= {"Unsqueeze", "Where"}


def concrete_shapes(signature: Signature, shapes: Shapes) -> dict[str, tuple[int, ...]]:
    """Every input's shape: from `shapes`, from sizes that it shares with them, or a small one."""
    sizes: dict[str, int] = {}
    found = {}
    for port in signature.pin(shapes).inputs:
        if port.shape is None:
            raise Error(f"input {port.name!r} has no shape in the model: give it one")
        found[port.name] = tuple(
            size
            if isinstance(size, int)
            else sizes.setdefault(size, _OTHER_SIZE if axis else _BATCH)
            for axis, size in enumerate(port.shape)
        )
    return found


def generate(
    signature: Signature,
    model: onnx.ModelProto | None,
    shapes: Shapes,
    given: Mapping[str, np.ndarray] | None = None,
    seed: int = 0,
) -> dict[str, np.ndarray]:
    """`given`, and seeded values for the other inputs. Without `model`, integers are 0 or 1."""
    if not isinstance(seed, int) or seed < 0:
        raise Error(f"the seed must be a whole number, not {seed!r}")
    inputs, random = dict(given or {}), np.random.default_rng(seed)
    for name in inputs.keys() & shapes.keys():
        if tuple(shapes[name]) != np.shape(inputs[name]):
            raise Error(f"input {name!r} is given, with a shape other than {list(shapes[name])}")
    known = concrete_shapes(signature, {**shapes, **{k: np.shape(v) for k, v in inputs.items()}})
    for port in signature.inputs:
        if port.name in inputs:
            continue
        shape, dtype = known[port.name], np.dtype(port.dtype)
        values: np.ndarray
        if is_float(dtype):
            values = random.standard_normal(shape, np.float64 if dtype == "float64" else np.float32)
        else:
            count, ignored = _index_range(model, port.name, known) if model else (2, None)
            values = random.integers(0, count, shape)
            if ignored is not None and dtype.kind == "i" and abs(ignored) < np.iinfo(dtype).max:
                values = np.where(random.random(shape) < _IGNORED_SHARE, ignored, values)
        inputs[port.name] = np.asarray(values).astype(dtype, copy=False)
    return inputs


def _index_range(model: onnx.ModelProto, name: str, shapes: Shapes) -> tuple[int, int | None]:
    """How many values an integer input may take, and one more that every use of it ignores."""
    known, counts, ignored = tensor_shapes(model, shapes), [], set()
    for node in _index_users(model.graph, name):
        attributes = {attribute.name: attribute.i for attribute in node.attribute}
        axis = 1 if node.op_type in _LOSSES else attributes.get("axis", 0)
        with contextlib.suppress(KeyError, IndexError):
            counts.append(known[node.input[0]][axis])
        ignored.add(attributes.get("ignore_index"))
    return min(filter(None, counts), default=2), ignored.pop() if len(ignored) == 1 else None


def _index_users(graph: onnx.GraphProto, name: str) -> Iterator[onnx.NodeProto]:
    copies = {name}
    for node in graph.node:
        if node.op_type in _CARRIERS and copies.intersection(node.input):
            copies.update(node.output)
        elif node.op_type in (*_LOSSES, "Gather", "GatherElements") and copies & {*node.input[1:2]}:
            yield node


def tensor_shapes(model: onnx.ModelProto, shapes: Shapes) -> dict[str, list[int]]:
    """What ONNX's shape inference finds; 0 stands for an unknown size."""
    pinned = onnx.ModelProto()
    pinned.CopyFrom(model)
    del pinned.graph.value_info[:]
    for info in pinned.graph.input:
        for dim, size in zip(info.type.tensor_type.shape.dim, shapes.get(info.name, ())):
            dim.dim_value = size
    with contextlib.suppress(ValueError, onnx.shape_inference.InferenceError):
        pinned = onnx.shape_inference.infer_shapes(pinned, data_prop=True)
    graph = pinned.graph
    return {tensor.name: list(tensor.dims) for tensor in graph.initializer} | {
        info.name: [max(0, dim.dim_value) for dim in info.type.tensor_type.shape.dim]
        for info in (*graph.input, *graph.value_info, *graph.output)
    }
