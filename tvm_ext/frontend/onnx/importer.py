"""TVM's ONNX importer, subclassed: our converters, constant folding, node names, clear errors."""

import contextlib
import dataclasses
import io
import math
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import onnx
import tvm
from tvm import relax, tirx
from tvm.relax.frontend.onnx import onnx_frontend

from tvm_ext.errors import Error, NeedsStaticSizes, amount, cause
from tvm_ext.frontend.onnx import folding, onnx_file, sizes, support
from tvm_ext.frontend.onnx.node import Node
from tvm_ext.frontend.onnx.operators import (
    attention,
    convolution,
    einsum,
    elementwise,
    gathering,
    losses,
    resize,
    shaping,
)
from tvm_ext.frontend.onnx.sizes import Sizes
from tvm_ext.hardware.machine import item_bytes
from tvm_ext.ir.signature import DTYPES, Signature
from tvm_ext.ir.tensors import Expr, constant, dims_of, dtype_of, emit_named, has_shape, value_of

Converter = Callable[[Node], Expr | None]  # None leaves the node to TVM

# Never folded: ONNX's evaluator does not check these, and gets some of their forms wrong.
_OWN_OPERATORS: dict[str, Converter] = {
    "Conv": convolution.conv,
    "ConvTranspose": convolution.conv_transpose,
    "Dropout": elementwise.dropout,
    "Einsum": einsum.einsum,
    "NegativeLogLikelihoodLoss": losses.negative_log_likelihood,
    "SoftmaxCrossEntropyLoss": losses.softmax_cross_entropy,
}
_CONVERTERS = _OWN_OPERATORS | {
    "Cast": elementwise.cast,
    "Clip": elementwise.clip,
    "Concat": shaping.concat,
    "ConstantOfShape": shaping.constant_of_shape,
    "Expand": shaping.expand,
    "Gather": gathering.gather,
    "GatherElements": gathering.gather_elements,
    "Pad": shaping.pad,
    "Pow": elementwise.power,
    "Range": shaping.arange,
    "Reshape": shaping.reshape,
    "Resize": resize.resize,
    "Slice": shaping.slice_,
    "Squeeze": shaping.squeeze,
    "Unsqueeze": shaping.unsqueeze,
    "Upsample": resize.resize,
}
_BROADCASTING = {"Add", "Div", "Max", "Mean", "Min", "Mod", "Mul", "Pow", "Sub", "Sum", "Where"}
_BROADCASTING |= {"And", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Or", "Xor"}
# From which input on an operator's inputs decide the shape of its result.
_STEERED = dict.fromkeys(("Expand", "OneHot", "Pad", "Reshape", "Resize", "Slice", "Split"), 1)
_STEERED |= {"ConstantOfShape": 0, "Range": 0, "Tile": 1, "TopK": 1, "Unsqueeze": 1, "If": 0}


class Importer(onnx_frontend.ONNXGraphImporter):
    """Binds each node's result to a variable that has the node's name."""

    _nodes: dict[str, Any]

    def __init__(self, model: onnx.ModelProto, signature: Signature, memory_limit: float) -> None:
        super().__init__({}, {}, sanitize=False)
        self._model, self._signature, self._memory_limit = model, signature, memory_limit
        # Tensors that would be constants if the sizes were pinned.
        self._from_sizes: set[str] = set()
        self._node: onnx.NodeProto

    def convert(self) -> tvm.IRModule:
        if missing := support.unsupported(self._model.graph):
            raise Error(f"unsupported operators: {', '.join(missing)}")
        try:
            return self.from_onnx(self._model.graph, onnx_file.opset(self._model))
        except BaseException:
            # A function left open would make the next conversion's builder think itself nested.
            self.bb._func_stack.clear()
            with contextlib.suppress(Exception):
                self.bb._end_block()  # or TVM prints a warning
            raise

    def _check_for_unsupported_ops(self, graph: onnx.GraphProto) -> None:
        """`convert` has done so, before any weight was copied."""

    def _parse_graph_initializers(self, graph: onnx.GraphProto) -> None:
        for tensor in graph.initializer:
            try:
                array = onnx.numpy_helper.to_array(tensor)
                self._nodes[tensor.name] = constant(array, _supported(array.dtype.name))
            except (Error, ValueError, TypeError, KeyError) as error:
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
        for name in (output.name for output in graph.output):
            if name not in self._nodes:
                raise Error(f"no node produces the graph's output {name!r}")
            if isinstance(self._nodes[name], Sizes):
                self._nodes[name] = self._nodes[name].tensor(self.bb)

    def _convert_subgraph(self, bb: relax.BlockBuilder, graph: onnx.GraphProto) -> Expr:
        """A branch of an If, through our converters."""
        results = self._branch(graph)
        return results[0] if len(results) == 1 else relax.Tuple(results)

    def _branch(self, graph: onnx.GraphProto) -> list[Expr]:
        outer = dict(self._nodes)
        self._parse_graph_initializers(graph)
        self._construct_nodes(graph)
        results = [self._nodes[output.name] for output in graph.output]
        self._nodes = outer
        return results

    def _construct(self, node: onnx.NodeProto) -> None:
        for name in filter(None, node.input):
            if name not in self._nodes:
                raise Error(f"its input {name!r} is not produced before it")
        inputs = [self._nodes[name] if name else None for name in node.input]
        varying = [n for n, x in zip(node.input, inputs) if x is not None and not _is_constant(x)]
        if varying and (node.op_type in ("Shape", "Size") or self._from_sizes.issuperset(varying)):
            self._from_sizes.update(node.output)
        results = sizes.evaluate(node, inputs, self.opset)
        if node.op_type == "If" and not varying:
            taken = "then_branch" if value_of(inputs[0]) else "else_branch"
            results = self._branch(onnx.helper.get_node_attr_value(node, taken))
        if results is None and not varying and node.op_type not in _OWN_OPERATORS:
            results = folding.fold(node, inputs, self.opset)
        if results is not None:
            self._nodes.update(zip(node.output, results))
            return
        if node.op_type == "If":
            self._refuse_symbolic_steering(node)
        self._node, converted = node, onnx.NodeProto()
        converted.CopyFrom(node)
        if support.has_first_output_only(node):
            del converted.output[1:]
        # TVM prints a failing node's inputs, weights and all.
        with contextlib.redirect_stdout(io.StringIO()):
            super()._construct_nodes(SimpleNamespace(node=[converted]))
        for name in filter(None, converted.output):
            value = self._nodes[name]
            if isinstance(getattr(value, "ty", None), relax.TensorType) and not _is_constant(value):
                self._admit(value)
                self._nodes[name] = emit_named(self.bb, value, onnx_file.node_name(node))

    def _admit(self, tensor: Expr) -> None:
        """Runs before constant folding could allocate the tensor."""
        if not has_shape(tensor):
            if not self._signature.is_static:
                raise NeedsStaticSizes("TVM cannot tell the shape of its result")
            return
        dims = dims_of(tensor)
        size = math.prod(n for n in dims if isinstance(n, int)) * item_bytes(
            _supported(dtype_of(tensor))
        )
        if size > self._memory_limit:
            raise Error(
                f"its result of shape {dims} needs {amount(size)}, over the memory limit "
                f"of {amount(self._memory_limit)}"
            )

    def _refuse_symbolic_steering(self, node: onnx.NodeProto) -> None:
        for name in node.input[_STEERED.get(node.op_type, len(node.input)) :]:
            if name in self._from_sizes and not _is_constant(self._nodes[name]):
                raise NeedsStaticSizes(f"its input {name!r} is computed from symbolic sizes")

    def _convert_operator(
        self, op_name: str, inputs: list[Expr], attrs: dict[str, Any], opset: int
    ) -> Expr:
        name, outputs = onnx_file.node_name(self._node), attrs["tvm_custom"]["num_outputs"]
        node = Node(name, self.bb, list(inputs), attrs, outputs, opset)
        # ONNX Runtime has another operator of this name, which TVM converts.
        if op_name == "Attention" and onnx_file.is_standard(self._node.domain):
            return self.bb.normalize(attention.attention(node))
        if op_name in _BROADCASTING:
            node = dataclasses.replace(node, inputs=shaping.align(node))
        if op_name in _CONVERTERS and (result := _CONVERTERS[op_name](node)) is not None:
            return self.bb.normalize(result)
        self._refuse_symbolic_steering(self._node)
        support.refuse_miscomputed(op_name, attrs)
        tensors = onnx_frontend.onnx_input(map(node.optional, range(len(inputs))))
        watched = support.Attributes(attrs)
        result = super()._convert_operator(op_name, tensors, watched, opset)
        support.refuse_ignored(self._node, opset, watched.asked)
        return result


def _is_constant(value: Expr) -> bool:
    return isinstance(value, tvm.ir.GenericConst)


def _supported(dtype: str) -> str:
    if dtype not in DTYPES:
        raise Error(f"the type {dtype} is not supported")
    return dtype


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
