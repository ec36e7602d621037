"""Generates inputs that a model accepts: indices in range, lengths that fit, masks and scales."""

import contextlib
import math
from collections.abc import Mapping

import numpy as np
import onnx

from tvm_ext.errors import Error
from tvm_ext.ir.signature import Port, Shapes, Signature
from tvm_ext.verify.reference import roles
from tvm_ext.verify.reference.compare import is_float
from tvm_ext.verify.reference.roles import Role

# For symbolic sizes. 32 survives the five halvings of a deep image network.
_BATCH, _OTHER_SIZE = 2, 32
_IGNORED_SHARE = 0.1
_LOSSES = ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
_GATHERS = ("Gather", "GatherElements")
_FACTORS, _COUNTS, _SAMPLE_RATE = (0.8, 1.25), (2, 5), 16_000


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
        role = roles.role(port, model.graph if model else None)
        values: np.ndarray
        if role is Role.SHAPE:
            raise _needed(port, "sizes")
        if role is Role.LENGTH:
            longest = _longest(port, signature, model, known)
            values = _lengths(random, longest, math.prod(shape)).reshape(shape)
        elif role is Role.MASK and shape:
            kept = _lengths(random, shape[-1], math.prod(shape[:-1]))
            values = (np.arange(shape[-1]) < kept[:, None]).reshape(shape)
        elif role is Role.FACTOR:
            values = random.uniform(*_FACTORS, shape)
        elif role is Role.COUNT:
            values = random.integers(*_COUNTS, shape)
        elif role is Role.SAMPLE_RATE:
            values = np.full(shape, _SAMPLE_RATE)
        elif is_float(dtype):
            values = random.standard_normal(shape, np.float64 if dtype == "float64" else np.float32)
        else:
            count, ignored = _index_range(model, port.name, known) if model else (2, None)
            values = random.integers(0, count, shape)
            if ignored is not None and dtype.kind == "i" and abs(ignored) < np.iinfo(dtype).max:
                values = np.where(random.random(shape) < _IGNORED_SHARE, ignored, values)
        inputs[port.name] = np.asarray(values).astype(dtype, copy=False)
    return inputs


def _needed(port: Port, what: str) -> Error:
    return Error(f"input {port.name!r} holds {what}, which cannot be guessed: give it with -i")


def _lengths(random: np.random.Generator, longest: int, count: int) -> np.ndarray:
    """The first is whole, since models size their masks by the longest."""
    lengths = random.integers((longest + 1) // 2, longest + 1, count)
    lengths[:1] = longest
    return lengths


def _longest(port: Port, signature: Signature, model: onnx.ModelProto | None, known: Shapes) -> int:
    """The size of the axis whose lengths the input holds."""
    for node, _ in roles.uses(model.graph, port.name) if model else ():
        if model and node.op_type in ("LSTM", "GRU", "RNN", "ReverseSequence"):
            axis = next((a.i for a in node.attribute if a.name in ("layout", "time_axis")), 0)
            if any(size := tensor_shapes(model, known).get(node.input[0], [])[axis : axis + 1]):
                return size[0]
    # Otherwise it is the one axis that varies, or the only one, beside the batch.
    axes = [
        (size, known[other.name][axis])
        for other in signature.inputs
        for axis, size in enumerate(other.shape or ())
        if axis and other is not port
    ]
    sizes = {n for size, n in axes if isinstance(size, str)} or {n for _, n in axes}
    if len(sizes) != 1:
        raise _needed(port, "lengths along an unknown axis")
    return sizes.pop()


def _index_range(model: onnx.ModelProto, name: str, shapes: Shapes) -> tuple[int, int | None]:
    """How many values an integer input may take, and one more that every use of it ignores."""
    known, counts, ignored = tensor_shapes(model, shapes), [], set()
    for node, position in roles.uses(model.graph, name):
        if node.op_type not in (*_LOSSES, *_GATHERS) or position != 1:
            continue
        attributes = {attribute.name: attribute.i for attribute in node.attribute}
        axis = 1 if node.op_type in _LOSSES else attributes.get("axis", 0)
        with contextlib.suppress(KeyError, IndexError):
            counts.append(known[node.input[0]][axis])
        ignored.add(attributes.get("ignore_index"))
    return min(filter(None, counts), default=2), ignored.pop() if len(ignored) == 1 else None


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
