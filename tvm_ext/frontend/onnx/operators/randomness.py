"""Random operators. Their numbers depend only on the run's seed and their output's name."""

import hashlib
from collections.abc import Sequence

from tvm import te, tirx
from tvm.relax import op

from tvm_ext.errors import Error
from tvm_ext.frontend.onnx.node import Node, common_dtype
from tvm_ext.frontend.onnx.registry import operator
from tvm_ext.ir import primitives
from tvm_ext.ir.signature import FLOATS
from tvm_ext.ir.tensors import Dim, Expr, constant, dims_of, dtype_of
from tvm_ext.problems import accumulator_dtype

_LIMITS = "The numbers are not ONNX Runtime's. Each run draws new ones unless it is given a seed."


def _drawn(node: Node, distribution: str, dims: Sequence[Dim], dtype: str) -> Expr:
    """In float32 at least. The attribute `seed` only picks another stream."""
    label = f"{node.proto.output[0]}\n{node.attributes.get('seed', '')}"
    digest = hashlib.sha256(label.encode()).digest()
    stream = constant([int.from_bytes(digest[:8], "little", signed=True)], "int64")
    tensors, wide = [node.around.seed(), stream], accumulator_dtype(dtype)
    return primitives.call(node.builder, "noise", tensors, dims, wide, distribution=distribution)


@operator(
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
    folds=False,
    limits=_LIMITS,
)
def random(node: Node) -> Expr:
    if node.op_type.endswith("Like"):
        like = node.required(0, "model of the result")
        dims, dtype = dims_of(like), node.dtype("dtype", dtype_of(like))
    else:
        dims = [node.as_size(size) for size in node.attributes.get("shape", ())]
        dtype = node.dtype("dtype", "float32")
    if dtype not in FLOATS:
        raise Error(f"it draws floats, not {dtype}")
    if "Normal" in node.op_type:
        distribution, offset, factor = "normal", node.real("mean", 0), node.real("scale", 1)
    else:
        distribution, offset = "uniform", node.real("low", 0)
        factor = node.real("high", 1) - offset
    result = _drawn(node, distribution, dims, dtype)
    if (offset, factor) != (0, 1):
        scale, shift = (constant(x, dtype_of(result)) for x in (factor, offset))
        result = op.add(op.multiply(result, scale), shift)
    return node.cast(result, dtype)


@operator("Bernoulli", folds=False, limits=_LIMITS)
def bernoulli(node: Node) -> Expr:
    chances = node.required(0, "probabilities")
    dtype = common_dtype([chances], FLOATS)
    drawn = _drawn(node, "uniform", dims_of(chances), dtype)
    return node.cast(
        op.less(drawn, node.cast(chances, dtype_of(drawn))), node.dtype("dtype", dtype)
    )


@operator("Multinomial", folds=False, limits=_LIMITS)
def multinomial(node: Node) -> Expr:
    scores, samples = node.required(0, "scores"), node.integer("sample_size", 1)
    dtype, result = accumulator_dtype(common_dtype([scores], FLOATS)), node.dtype("dtype", "int32")
    if scores.ty.ndim != 2 or samples < 1 or result not in ("int32", "int64"):
        raise Error("it needs a matrix of scores, a positive sample_size, and int32 or int64")
    rows, classes = dims_of(scores)
    node.require(1 - classes, "it has no classes to draw from")
    running = node.emit(op.cumsum(op.nn.softmax(node.cast(scores, dtype)), 1))

    def classes_passed(index: Sequence[Expr], totals: Expr, drawn: Expr) -> Expr:
        at, whole = te.reduce_axis((0, totals.shape[1])), totals[index[0], totals.shape[1] - 1]
        total = totals[index[0], at]
        return te.sum(tirx.all(total <= drawn[index] * whole, total < whole).astype(result), at)

    drawn = _drawn(node, "uniform", [rows, samples], dtype)
    return node.compute([rows, samples], classes_passed, running, drawn)


@operator("Dropout", folds=False, limits=f"In training mode: {_LIMITS[0].lower()}{_LIMITS[1:]}")
def dropout(node: Node) -> list[Expr]:
    data, training = node.required(0, "data"), node.value(2)
    dtype = dtype_of(data)
    if node.given(2) is None or (training is not None and not training.any()):
        kept = constant(1, "bool" if node.opset >= 10 else dtype)
        return [data, op.broadcast_to(kept, dims_of(data))]
    drawn = _drawn(node, "uniform", dims_of(data), common_dtype([data], FLOATS))
    zero, one, half = (constant(x, dtype_of(drawn)) for x in (0, 1, 0.5))
    ratio = half if node.given(1) is None else node.cast(node.scalar(1, "ratio"), dtype_of(drawn))
    ratio = node.emit(op.where(node.cast(node.scalar(2, "training_mode"), "bool"), ratio, zero))
    kept = node.emit(op.greater_equal(drawn, ratio))
    scaled = op.divide(node.cast(data, dtype_of(drawn)), op.subtract(one, ratio))
    return [node.cast(op.multiply(scaled, node.cast(kept, dtype_of(drawn))), dtype), kept]
