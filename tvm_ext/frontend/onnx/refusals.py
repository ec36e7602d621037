"""Collects every node that cannot be converted, so that one error can list them all."""

import contextlib
import functools
from collections.abc import Iterator

import onnx
from tvm import relax

from tvm_ext.errors import Error, InternalError, NeedsStaticSizes
from tvm_ext.frontend.graphs import cutting
from tvm_ext.frontend.onnx import onnx_file, support
from tvm_ext.frontend.onnx.node import Incomplete, dtype_with_code
from tvm_ext.ir import computed
from tvm_ext.ir.tensors import Expr

# Shape inference needs the values of small constants only.


class Refusals:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._model, self._unsupported = model, support.obstacles(model)
        self._invalid: list[str] = []
        self._needing_sizes: list[str] = []

    @contextlib.contextmanager
    def noting(self, node: onnx.NodeProto) -> Iterator[None]:
        """Notes a refusal of `node`. Any other exception is a fault of ours."""
        prefix = f"node {onnx_file.node_name(node)!r} ({node.op_type})"
        try:
            yield
        except Incomplete:
            pass
        except (InternalError, MemoryError, Warning):
            raise
        except NeedsStaticSizes as error:
            self._needing_sizes.append(f"{prefix}: {error}")
        except Error as error:
            self._invalid.append(f"{prefix}: {error}")
        except Exception as error:
            raise InternalError.of(error, f"converting {prefix}") from error

    @contextlib.contextmanager
    def tentatively(self) -> Iterator[list[str]]:
        certain, self._invalid = self._invalid, []
        try:
            yield self._invalid
        finally:
            self._invalid = certain

    def lists(self, obstacle: str | None) -> bool:
        return obstacle in self._unsupported

    def not_constant(self, name: str, is_from_data: bool) -> Error:
        if is_from_data:
            return Error(f"its input {name!r} must be a constant")
        return NeedsStaticSizes(f"its input {name!r} is computed from symbolic sizes")

    def raise_if_any(self) -> None:
        lines = [support.summary(self._unsupported)] if self._unsupported else []
        if lines := lines + list(dict.fromkeys(self._invalid)):
            raise Error("\n".join(lines))
        if self._needing_sizes:
            raise NeedsStaticSizes(self._needing_sizes[0])

    def stand_ins(self, builder: relax.BlockBuilder, node: onnx.NodeProto) -> list[Expr | None]:
        """Tensors of the types that ONNX infers, with which later nodes can still be judged."""
        if self._needing_sizes and not (self._unsupported or self._invalid):
            return [None] * len(node.output)
        return [self._stand_in(builder, name) for name in node.output]

    def _stand_in(self, builder: relax.BlockBuilder, name: str) -> Expr | None:
        tensor = self._types.get(name)
        if tensor is None or not tensor.HasField("shape"):
            return None
        try:
            ty = relax.TensorType(
                ndim=len(tensor.shape.dim), dtype=dtype_with_code(tensor.elem_type)
            )
        except Error:
            return None
        dims = [dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim]
        unknown = builder.emit(relax.call_pure_packed("refused", ty_args=ty))
        return computed.with_symbols(builder, unknown, dims, from_data=False)

    @functools.cached_property
    def _types(self) -> dict[str, onnx.TypeProto.Tensor]:
        model = cutting.outline(self._model)
        with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            model = onnx.shape_inference.infer_shapes(model, data_prop=True)
        return {x.name: x.type.tensor_type for x in (*model.graph.value_info, *model.graph.output)}
