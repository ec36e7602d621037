"""The fused products and normalisations that ONNX Runtime's optimiser writes."""

from collections.abc import Sequence

from tvm.relax import op

from tvm_ext.errors import Error
from tvm_ext.frontend.onnx import broadcasting, quantising
from tvm_ext.frontend.onnx.convert_as import convert_as
from tvm_ext.frontend.onnx.node import Node, common_dtype
from tvm_ext.frontend.onnx.registry import MICROSOFT, operator
from tvm_ext.ir.signature import FLOATS
from tvm_ext.ir.tensors import Dim, Expr, constant, describe, dims_of, dtype_of
from tvm_ext.problems import accumulator_dtype

_EPSILON = 1e-12
# The attributes of each activation that a product may be fused with, in their order.
_ACTIVATIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh", "HardSwish"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    "Clip": ("min", "max"),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


@operator("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def fused_matmul(node: Node) -> Expr:
    operands = [_oriented(node, position, letter) for position, letter in enumerate("AB")]
    dtype, alpha = common_dtype(operands, FLOATS), node.real("alpha", 1)
    product = convert_as(node, "MatMul", operands)
    return product if alpha == 1 else op.multiply(product, constant(alpha, dtype))


def _oriented(node: Node, position: int, letter: str) -> Expr:
    tensor = node.required(position, f"operand {letter}")
    order = list(range(tensor.ty.ndim))
    if node.integer(f"transBatch{letter}", 0):
        if len(order) < 3:
            raise Error(f"transBatch{letter} needs at least 3 axes, not {len(order)}")
        order.insert(-1, order.pop(0))
    if node.integer(f"trans{letter}", 0):
        order[-2:] = order[-2:][::-1]
    return quantising.transposed(node, tensor, order)


@operator("FusedConv", domain=MICROSOFT)
def fused_convolution(node: Node) -> Expr:
    result = convert_as(node, "Conv", [node.optional(n) for n in range(3)], node.attributes)
    if (residual := node.optional(3)) is not None:
        result = convert_as(node, "Add", [result, residual])
    if "activation" not in node.attributes:
        return result
    name = node.text("activation", None, list(_ACTIVATIONS))
    values = node.attributes.get("activation_params", ())
    if not isinstance(values, tuple) or len(values) != len(_ACTIVATIONS[name]):
        raise Error(f"{name} takes {len(_ACTIVATIONS[name])} activation_params, not {values!r}")
    if name == "Clip":
        return convert_as(node, name, [result, *(constant(x, dtype_of(result)) for x in values)])
    return convert_as(node, name, [result], dict(zip(_ACTIVATIONS[name], values)))


@operator("FusedGemm", domain=MICROSOFT)
def fused_gemm(node: Node) -> Expr:
    own = {name: x for name, x in node.attributes.items() if not name.startswith("activation")}
    result = convert_as(node, "Gemm", [node.optional(n) for n in range(len(node.inputs))], own)
    name = node.text("activation", None, list(_ACTIVATIONS))
    given = {x: node.attributes.get(f"activation_{x}") for x in _ACTIVATIONS[name]}
    return convert_as(node, name, [result], {x: v for x, v in given.items() if v is not None})


@operator("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_normalisation(node: Node) -> list[Expr]:
    """The simplified one subtracts no mean, and has no shift among its inputs."""
    data, is_centred = node.required(0, "data"), node.op_type == "SkipLayerNormalization"
    narrow = common_dtype([node.optional(n) for n in range(5)], FLOATS)
    dims, wide = dims_of(data), accumulator_dtype(narrow)
    if not dims:
        raise Error("the data must have at least one axis")
    skip = broadcasting.to_shape(node, node.required(1, "skip"), dims, "skip")
    total = node.cast(data, wide)
    if (bias := node.optional(4 if is_centred else 3)) is not None:
        total = op.add(total, node.cast(node.conform(bias, dims[-1:], "bias"), wide))
    total = node.emit(op.add(total, node.cast(skip, wide)))
    mean = op.mean(total, -1, keepdims=True)
    deviation = op.subtract(total, mean) if is_centred else total
    variance = op.mean(op.multiply(deviation, deviation), -1, keepdims=True)
    inverse = node.emit(op.rsqrt(op.add(variance, constant(node.real("epsilon", _EPSILON), wide))))
    if is_centred:
        result = _normalised(node, total, 2)
    else:
        scale = node.conform(node.required(2, "scale"), dims[-1:], "scale")
        result = op.multiply(op.multiply(total, inverse), node.cast(scale, wide))
    statistics = [node.cast(x, "float32") for x in (mean, inverse)]
    return [node.cast(result, narrow), *statistics, node.cast(total, narrow)]


def _normalised(node: Node, data: Expr, first: int) -> Expr:
    """Along the last axis, with the scale and the shift that the inputs from `first` on hold."""
    node.required(first, "scale")
    affine = [
        node.cast(node.conform(tensor, dims_of(data)[-1:], role), dtype_of(data))
        for n, role in enumerate(("scale", "shift"), first)
        if (tensor := node.optional(n)) is not None
    ]
    attributes = {"axis": -1, "epsilon": node.real("epsilon", _EPSILON)}
    return convert_as(node, "LayerNormalization", [data, *affine], attributes)


@operator("EmbedLayerNormalization", domain=MICROSOFT)
def embedding(node: Node) -> list[Expr]:
    ids, words = node.required(0, "ids"), node.required(2, "word embeddings")
    narrow = common_dtype([node.optional(n) for n in range(2, 7)], FLOATS)
    if ids.ty.ndim != 2 or words.ty.ndim != 2:
        shapes = " and ".join(describe(dims_of(x)) for x in (ids, words))
        raise Error(f"the ids and the word embeddings must have 2 axes, not the shapes {shapes}")
    dims, wide = dims_of(ids), accumulator_dtype(narrow)

    def looked_up(position: int, indices: Expr, role: str) -> Expr:
        table = node.required(position, f"{role} embeddings")
        table = node.conform(table, [*dims_of(table)[:1], dims_of(words)[1]], f"{role} embeddings")
        common_dtype([indices], ("int32", "int64"))
        indices = broadcasting.to_shape(node, indices, dims, f"{role} ids")
        return node.cast(convert_as(node, "Gather", [table, indices]), wide)

    positions = node.optional(8)
    if positions is None:
        positions = node.compute(dims[1:], lambda index: index[0])
    total = op.add(looked_up(2, ids, "word"), looked_up(3, positions, "position"))
    if node.optional(1) is not None or node.optional(4) is not None:
        total = op.add(total, looked_up(4, node.required(1, "segment ids"), "segment"))
    total = node.emit(total)
    result = node.cast(_normalised(node, total, 5), narrow)
    return [result, _mask_lengths(node, dims), node.cast(total, narrow)]


def _mask_lengths(node: Node, dims: Sequence[Dim]) -> Expr:
    if (mask := node.optional(7)) is None:
        return op.zeros(list(dims[:1]), "int32")
    kept = op.equal(node.conform(mask, dims, "mask"), constant(1, dtype_of(mask)))
    return op.sum(op.astype(kept, "int32"), -1)
