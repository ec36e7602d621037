"""Element-wise operators that TVM's importer refuses, or writes in a form that does not fuse."""

from onnx import helper
from tvm import relax

from tvm_ext.errors import Error
from tvm_ext.frontend.onnx.node import Node
from tvm_ext.ir.signature import dtype_called
from tvm_ext.ir.tensors import Expr, constant, dtype_of, value_of


def clip(node: Node) -> Expr:
    result = node.required(0, "data")
    dtype = dtype_of(result)
    for position, name, limit in ((1, "min", relax.op.maximum), (2, "max", relax.op.minimum)):
        bound = node.optional(position)
        if name in node.attributes:
            bound = constant(node.attributes[name], dtype)
        if bound is not None:
            result = limit(result, bound)
    return result


def power(node: Node) -> Expr:
    base, exponent = node.required(0, "base"), node.required(1, "exponent")
    dtype, value = dtype_of(base), value_of(exponent)
    if value is not None and value.size == 1 and value.ndim <= base.ty.ndim and value.item() == 2:
        return relax.op.multiply(base, base)
    wide = dtype if "float" in dtype else "float64"
    operands = (x if dtype_of(x) == wide else relax.op.astype(x, wide) for x in (base, exponent))
    result = relax.op.power(*operands)
    return result if wide == dtype else relax.op.astype(result, dtype)


def dropout(node: Node) -> Expr:
    training = node.optional(2)
    if training is not None and ((value := value_of(training)) is None or value.any()):
        raise Error("training_mode is not supported: export the model in evaluation mode")
    return node.required(0, "data")


def cast(node: Node) -> Expr | None:
    """A cast to the same type would keep its neighbours from fusing."""
    data, code = node.required(0, "data"), node.attributes.get("to")
    same = helper.np_dtype_to_tensor_dtype(dtype_called(dtype_of(data)))
    return data if code == same else None
