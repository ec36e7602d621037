"""TVM's ONNX importer, subclassed: our converters, constant folding, node names, clear errors."""

import contextlib
import io
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import onnx
import tvm
from tvm import relax, tirx
from tvm.relax.frontend.onnx import onnx_frontend

from tvm_ext import onnx_file
from tvm_ext.errors import Error, NeedsStaticSizes, cause
from tvm_ext.frontend import activations, convolution, einsum, folding, losses
from tvm_ext.frontend.node import Node
from tvm_ext.runtime.signature import Signature
from tvm_ext.tensors import Expr, constant

CONVERTERS: dict[str, Callable[[Node], Expr]] = {
    "Clip": activations.clip,
    "Conv": convolution.conv,
    "ConvTranspose": convolution.conv_transpose,
    "Einsum": einsum.einsum,
    "NegativeLogLikelihoodLoss": losses.negative_log_likelihood,
    "SoftmaxCrossEntropyLoss": losses.softmax_cross_entropy,
}
# TVM computes these by calling NumPy at run time.
_PYTHON_BACKED = {"Compress", "NonZero", "Unique"}
# ONNX Runtime's own operators that TVM converts. Any other name in another domain is unknown.
_MICROSOFT = {
    "Attention",
    "BiasGelu",
    "EmbedLayerNormalization",
    "FastGelu",
    "Gelu",
    "SkipLayerNormalization",
}


class Importer(onnx_frontend.ONNXGraphImporter):
    """Binds each node's result to a variable that has the node's name."""

    def __init__(self, model: onnx.ModelProto, signature: Signature) -> None:
        super().__init__({}, {}, sanitize=False)
        self._model, self._signature = model, signature

    def convert(self) -> tvm.IRModule:
        self._refuse_unsupported()
        try:
            return self.from_onnx(self._model.graph, onnx_file.opset(self._model))
        except BaseException:
            # A function left open would make the next conversion's builder think itself nested.
            self.bb._func_stack.clear()
            raise

    def _refuse_unsupported(self) -> None:
        known = {*onnx_frontend._get_convert_map(), *CONVERTERS, "If"} - _PYTHON_BACKED
        missing = defaultdict(list)
        for node in onnx_file.all_nodes(self._model.graph):
            if onnx_file.is_standard(node.domain):
                if node.op_type not in known:
                    missing[node.op_type].append(node)
            elif node.domain != "com.microsoft" or node.op_type not in _MICROSOFT:
                missing[f"{node.domain}.{node.op_type}"].append(node)
        if missing:
            listed = (
                f"{op} (node {onnx_file.node_name(nodes[0])!r}"
                + (f" and {len(nodes) - 1} more)" if nodes[1:] else ")")
                for op, nodes in sorted(missing.items())
            )
            raise Error(f"unsupported operators: {', '.join(listed)}")

    def _check_for_unsupported_ops(self, graph: onnx.GraphProto) -> None:
        """`convert` has done so, before any weight was copied."""

    def _parse_graph_initializers(self, graph: onnx.GraphProto) -> None:
        for tensor in graph.initializer:
            try:
                self._nodes[tensor.name] = constant(onnx.numpy_helper.to_array(tensor))
            except (ValueError, TypeError, KeyError) as error:
                raise Error(f"initializer {tensor.name!r} cannot be read: {cause(error)}") from None

    def _parse_graph_input(self, graph: onnx.GraphProto) -> None:
        symbols: dict[str, tirx.Var] = {}
        for port in self._signature.inputs:
            if port.shape is None:
                raise NeedsStaticSizes(f"input {port.name!r} has no shape: pin it")
            dims = [
                size if isinstance(size, int) else symbols.setdefault(size, tirx.Var(size, "int64"))
                for size in port.shape
            ]
            self._inputs[port.name] = self._nodes[port.name] = self._new_var(
                port.name, dims, port.dtype
            )
        self._num_input = len(self._inputs)

    def _parse_attr(self, attr_proto: Sequence[onnx.AttributeProto]) -> dict[str, Any]:
        """TVM raises on an empty list, which means the same as no attribute."""
        lists = (onnx.AttributeProto.INTS, onnx.AttributeProto.FLOATS, onnx.AttributeProto.STRINGS)
        given = [a for a in attr_proto if a.type not in lists or a.ints or a.floats or a.strings]
        return dict(super()._parse_attr(given))

    def _construct_nodes(self, graph: onnx.GraphProto) -> None:
        for node in graph.node:
            with _blaming(node):
                self._construct(node)
        for output in graph.output:
            if output.name not in self._nodes:
                raise Error(f"no node produces the graph's output {output.name!r}")

    def _construct(self, node: onnx.NodeProto) -> None:
        for name in filter(None, node.input):
            if name not in self._nodes:
                raise Error(f"its input {name!r} is not produced before it")
        inputs = [self._nodes[name] if name else None for name in node.input]
        foldable = node.op_type not in CONVERTERS and node.op_type != "If"
        if foldable and (folded := folding.fold(node, inputs, self.opset)):
            self._nodes.update(zip(node.output, folded))
            return
        # TVM prints a failing node's inputs, weights and all.
        with contextlib.redirect_stdout(io.StringIO()):
            super()._construct_nodes(SimpleNamespace(node=[node]))
        for name in filter(None, node.output):
            self._nodes[name] = self._named(self._nodes[name], onnx_file.node_name(node))

    def _named(self, value: Expr, name: str) -> Expr:
        if not isinstance(getattr(value, "ty", None), relax.TensorType):
            return value
        if isinstance(value, tvm.ir.GenericConst):
            return value
        kind = relax.DataflowVar if self.bb.current_block_is_dataflow() else relax.Var
        var = kind(name, value.ty)
        self.bb.emit_normalized(relax.VarBinding(var, value))
        return var

    def _convert_operator(
        self, op_name: str, inputs: list[Expr], attrs: dict[str, Any], opset: int
    ) -> Expr:
        if op_name not in CONVERTERS:
            return super()._convert_operator(op_name, inputs, attrs, opset)
        node = Node(self.bb, list(inputs), attrs, attrs["tvm_custom"]["num_outputs"], opset)
        return self.bb.normalize(CONVERTERS[op_name](node))


@contextlib.contextmanager
def _blaming(node: onnx.NodeProto) -> Iterator[None]:
    prefix = f"node {onnx_file.node_name(node)!r} ({node.op_type})"
    try:
        yield
    except Error as error:
        raise type(error)(f"{prefix}: {error}") from None
    except Exception as error:
        # TVM's converters raise anything at all, and often only because a size is symbolic.
        raise NeedsStaticSizes(f"{prefix}: TVM cannot import it: {cause(error)}") from error
