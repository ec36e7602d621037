"""Writes an ONNX graph node by node, knowing each tensor's type and what it can of its shape."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tvm_ext.errors import Error, cause
from tvm_ext.frontend.graphs.writing import GraphWriter
from tvm_ext.frontend.mxnet.attributes import MAX_SIZE
from tvm_ext.frontend.mxnet.checkpoint import MAX_PARAMS_BYTES
from tvm_ext.frontend.mxnet.params import MAX_RANK
from tvm_ext.ir.signature import Port, describe

_OPSET = 17
_OPSETS = [helper.make_opsetid("", _OPSET)]


@dataclass(eq=False)
class Tensor:
    """None in `shape` is a size that is known only at run time."""

    name: str
    dtype: str
    shape: tuple[int | None, ...]

    @property
    def rank(self) -> int:
        return len(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype}{describe(['?' if n is None else n for n in self.shape])}"


@dataclass(frozen=True)
class Computed:
    """A size that the graph computes, as a tensor of one element. Arithmetic adds nodes."""

    writer: "Writer"
    tensor: Tensor

    def _apply(self, op_type: str, other: "Size") -> "Computed":
        result = self.writer.node(op_type, self.tensor, self.writer.vector([other]))
        return Computed(self.writer, result)

    def __add__(self, other: "Size") -> "Computed":
        return self._apply("Add", other)

    def __sub__(self, other: "Size") -> "Computed":
        return self._apply("Sub", other)

    def __rsub__(self, other: int) -> "Computed":
        return Computed(self.writer, self.writer.vector([other])) - self

    def __mul__(self, other: "Size") -> "Computed":
        return self._apply("Mul", other)

    def __floordiv__(self, other: int) -> "Computed":
        """Never below 0: a division whose sign is unknown takes TVM seconds to simplify."""
        return self._apply("Max", 0)._apply("Div", other)

    __radd__, __rmul__ = __add__, __mul__


Size: TypeAlias = int | Computed


def known(sizes: Iterable[Size]) -> tuple[int | None, ...]:
    return tuple(size if isinstance(size, int) else None for size in sizes)


class Writer(GraphWriter):
    """MXNet lets nodes share a name, and Gluon's often do, so every name is made `unique`."""

    def __init__(self, reserved: Iterable[str]) -> None:
        super().__init__(_OPSET, reserved=reserved)
        self._sizes: dict[Tensor, list[Size]] = {}

    def constant(self, value: Any, dtype: str, name: str = "") -> Tensor:
        with np.errstate(over="ignore"):
            array = np.asarray(value, dtype)
        return Tensor(self.add_constant(array, name), dtype, array.shape)

    def sizes(self, tensor: Tensor) -> list[Size]:
        if tensor not in self._sizes:
            self._sizes[tensor] = [
                size or Computed(self, self.node("Shape", tensor, start=n, end=n + 1))
                for n, size in enumerate(tensor.shape)
            ]
        return list(self._sizes[tensor])

    def vector(self, sizes: Sequence[Size]) -> Tensor:
        if None not in known(sizes):
            return self.constant(sizes, "int64")
        parts = [self.vector([x]) if isinstance(x, int) else x.tensor for x in sizes]
        return parts[0] if len(parts) == 1 else self.node("Concat", *parts, axis=0)

    def node(
        self,
        op_type: str,
        *inputs: Tensor | None,
        result_shape: Sequence[int | None] | None = None,
        **attributes: Any,
    ) -> Tensor:
        """`result_shape` is for where ONNX's inference knows less."""
        return self.several(op_type, inputs, 1, attributes, result_shape)[0]

    def several(
        self,
        op_type: str,
        inputs: Sequence[Tensor | None],
        outputs: int,
        attributes: dict[str, Any],
        result_shape: Sequence[int | None] | None = None,
    ) -> list[Tensor]:
        """A node with several outputs."""
        node = self.add_node(op_type, [x.name if x else "" for x in inputs], outputs, **attributes)
        results = [Tensor(name, "", ()) for name in node.output]
        inferred = self._infer(node, [x for x in inputs if x])
        for result in results:
            found = inferred[result.name].tensor_type
            shape = [x.dim_value if x.HasField("dim_value") else None for x in found.shape.dim]
            result.dtype = helper.tensor_dtype_to_np_dtype(found.elem_type).name
            result.shape = tuple(shape if result_shape is None else result_shape)
            check_shape(result, "its result")
        return results

    def _infer(self, node: onnx.NodeProto, given: Sequence[Tensor]) -> dict[str, onnx.TypeProto]:
        types = {x.name: helper.make_tensor_type_proto(type_code(x.dtype), x.shape) for x in given}
        values = {
            x.name: numpy_helper.from_array(self.constants[x.name])
            for x in given
            if x.name in self.constants and self.constants[x.name].size <= 2 * MAX_RANK
        }
        schema = onnx.defs.get_schema(node.op_type, _OPSET)
        try:
            return onnx.shape_inference.infer_node_outputs(
                schema, node, types, values, opset_imports=_OPSETS
            )
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            operands = ", ".join(map(str, given[:8]))
            raise Error(f"{node.op_type} cannot take {operands}: {cause(error)}") from None

    def finished(
        self, inputs: Sequence[Port], outputs: Sequence[Tensor], notes: Mapping[str, str]
    ) -> onnx.ModelProto:
        if (size := sum(array.nbytes for array in self.constants.values())) > MAX_PARAMS_BYTES:
            raise Error(f"the weights have {size:,} bytes, over the limit of {MAX_PARAMS_BYTES:,}")
        model = self.model(_infos(inputs), _infos(outputs))
        helper.set_model_props(model, dict(notes))
        return model


def type_code(dtype: str) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def check_shape(tensor: Tensor, what: str) -> None:
    """The bound on sizes keeps ONNX's 64-bit shape arithmetic from overflowing."""
    if tensor.rank > MAX_RANK or not all(n is None or 0 < n <= MAX_SIZE for n in tensor.shape):
        raise Error(
            f"{what} would be {tensor}: sizes go from 1 to {MAX_SIZE}, on at most {MAX_RANK} axes"
        )


def _infos(tensors: Sequence[Port] | Sequence[Tensor]) -> list[onnx.ValueInfoProto]:
    return [helper.make_tensor_value_info(x.name, type_code(x.dtype), x.shape) for x in tensors]
