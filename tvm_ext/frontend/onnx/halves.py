"""Keeps float32 between the nodes of a half-precision graph, as ONNX Runtime does on a CPU.

Published files rely on that: the squares of a spelled-out LayerNorm overflow float16. So such a
node is converted as if it were in float32, and its result is rounded only where it has to be.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from tvm import relax

from tvm_ext.frontend.onnx import onnx_file, registry
from tvm_ext.ir.signature import FLOATS, HALVES, dtype_called
from tvm_ext.ir.tensors import Expr, constant, dims_of, dtype_of, emit_named, is_constant, value_of

_WIDE = "float32"
_PRODUCTS = {"Attention", "Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul", "MatMulNBits"}
_PRODUCTS |= {"FusedConv", "FusedGemm", "FusedMatMul", "MultiHeadAttention", "TransposeMatMul"}
_PRODUCTS |= {"GroupQueryAttention", "MatMulBnb4"}
_SUMS = {"CumSum", "ReduceL1", "ReduceL2", "ReduceMean", "ReduceSum", "ReduceSumSquare"}
_GROWING = ("Exp", "Mul", "Pow")
_MASKING = ("Add", "Where")
_MEASURING = ("Shape", "Size")
# These have no schema here. Their outputs 1 and 2 are statistics, which are always float32.
_NORMALISING = {f"{x}LayerNormalization" for x in ("Simplified", "Skip", "SkipSimplified")}
_OVER_FEATURES = {"LayerNormalization", "RMSNormalization", *_NORMALISING}
_MATRIX_PRODUCTS = ("FusedMatMul", "Gemm", "MatMul")
_ADDING = ("Add", "Cast", "Dropout", "Identity", "Reshape", "Sub")
_LEAST_WEIGHTS = 1024


class Plan(NamedTuple):
    """A node, its inputs, and by position the types of the outputs that it gives in float32."""

    node: onnx.NodeProto
    inputs: list[Any]
    narrow: Mapping[int, str]


class Halves:
    """Knows which of a graph's `values` are float32 in place of a half type.

    With `narrow_products`, as tensor cores need, products and what follows them stay narrow. The
    exception is a transformer's running sum, which outgrows float16 in models such as T5.
    """

    def __init__(
        self,
        builder: relax.BlockBuilder,
        graph: onnx.GraphProto,
        values: dict[str, Any],
        opset: int,
        narrow_products: bool,
    ) -> None:
        self._builder, self._graph, self._values = builder, graph, values
        self._opset, self._narrow_products = opset, narrow_products
        self._owed: dict[str, tuple[str, str]] = {}  # the half type, and the node's name
        self._copies: dict[str, Expr] = {}  # in the type that `values` does not have
        self._cast: set[str] = set()  # narrow, but from a Cast and not from a product

    def declared(self, name: str) -> Any:
        """The value in the type that the file gives it."""
        if name not in self._owed:
            return self._values[name]
        if name not in self._copies:
            self._copies[name] = self._converted(self._values[name], *self._owed[name])
        return self._copies[name]

    def plan(self, node: onnx.NodeProto) -> Plan:
        types = [self._type(name) for name in node.input]
        if node.op_type in onnx_file.CASTS and onnx_file.is_standard(node.domain):
            return self._casting(node, types)
        narrow = _half_outputs(node, types, self._opset) if {*types} & {*HALVES} else None
        if narrow is not None and self._adds_to_running_sum(node):
            # Its kernel absorbs the casts, so it multiplies the rounded operands as they are.
            rounded = [self.declared(x) if x else None for x in node.input]
            return Plan(node, [self._cast_up(x) for x in rounded], narrow)
        if narrow is None or not self._is_wide(node):
            return Plan(node, [self.declared(x) if x else None for x in node.input], {})
        inputs = [self._widened(x, node) if x else None for x in node.input]
        return Plan(node, inputs, narrow)

    def note(self, plan: Plan) -> None:
        """The node's results are now among the values."""
        node = plan.node
        for position, name in enumerate(node.output):
            self._copies.pop(name, None)  # a nested graph may reuse a name from around it
            if position in plan.narrow and self._type(name) == _WIDE:
                self._owed[name] = plan.narrow[position], onnx_file.node_name(node)
                if self._narrow_products and self._is_multiplied(name):
                    self._values[name] = self.declared(name)
                    del self._owed[name], self._copies[name]
            elif self._type(name) in HALVES and not is_constant(self._values[name]):
                is_passed = node.op_type in onnx_file.MOVES and self._cast.intersection(node.input)
                if is_passed or node.op_type in onnx_file.CASTS:
                    self._cast.add(name)

    def _type(self, name: str) -> str:
        if name in self._owed:
            return self._owed[name][0]
        value = self._values.get(name)
        return dtype_of(value) if isinstance(getattr(value, "ty", None), relax.TensorType) else ""

    @functools.cached_property
    def _readers(self) -> Mapping[str, list[str]]:
        return onnx_file.readers(self._graph)

    @functools.cached_property
    def _running_sums(self) -> set[str]:
        """What is normalised over its features, and all the terms that were added up to it."""
        found: set[str] = set()
        for node in reversed(self._graph.node):
            op, readers = node.op_type, {x for name in node.output for x in self._readers[name]}
            if op in _OVER_FEATURES:
                found.update(node.input[: 1 + op.startswith("Skip")])
            elif readers <= _SUMS and (op == "Pow" or (op == "Mul" and len({*node.input}) == 1)):
                found.update(node.input[:1])
            elif op in _ADDING and found.intersection(node.output):
                found.update(node.input)
        return found

    def _adds_to_running_sum(self, node: onnx.NodeProto) -> bool:
        is_product = self._narrow_products and node.op_type in _MATRIX_PRODUCTS
        is_float16 = is_product and self._type(node.input[0]) == "float16"
        return is_float16 and node.output[0] in self._running_sums

    def _cast_up(self, tensor: Expr | None) -> Expr | None:
        return None if tensor is None else self._builder.emit(relax.op.astype(tensor, _WIDE))

    def _is_multiplied(self, name: str) -> bool:
        return not _PRODUCTS.isdisjoint(self._readers[name])

    def _casting(self, node: onnx.NodeProto, types: Sequence[str]) -> Plan:
        inputs = [self._values[x] if x else None for x in node.input]
        if len(node.output) != 1 or not inputs:
            return Plan(node, inputs, {})
        codes = [x.i for x in node.attribute if x.name == "to"]
        is_half = codes == [onnx.TensorProto.FLOAT16] or types[1:] == ["float16"]
        is_free = is_half and not is_constant(inputs[0])
        if not is_free or onnx_file.is_cast_kept(self._readers[node.output[0]]):
            like = [self.declared(x) if x else None for x in node.input[1:]]
            return Plan(node, [inputs[0], *like], {})
        if types[0] == "float16" and node.input[0] not in self._owed:
            return Plan(node, [inputs[0], *map(self.declared, node.input[1:])], {})
        wide = onnx.helper.make_node(
            "Cast", node.input[:1], node.output, node.name, to=onnx.TensorProto.FLOAT
        )
        return Plan(wide, inputs[:1], {0: "float16"})

    def _is_wide(self, node: onnx.NodeProto) -> bool:
        op, halves = node.op_type, [x for x in node.input if self._type(x) in HALVES]
        narrow = [x for x in halves if x not in self._owed and not is_constant(self._values[x])]
        is_owed = any(x in self._owed for x in halves)
        if op in onnx_file.MOVES or op in _MEASURING:
            return is_owed and not narrow
        if not self._narrow_products:
            return True
        if op in _PRODUCTS:
            return False
        if not narrow:
            return True  # constants come out as they do on a CPU
        narrow = [x for x in narrow if x not in self._cast]
        if is_owed and self._running_sums.intersection(node.output):
            return True
        if op in _MASKING and any(len(self._readers[x]) == 1 for x in narrow):
            return False  # it can then join the kernel of a product, or of an attention
        if is_owed or self._cast.intersection(halves):
            return True
        readers = {x for name in node.output for x in self._readers[name]}
        if op in _SUMS:
            return readers.isdisjoint([*_PRODUCTS, onnx_file.OUTPUT])
        return op in _GROWING and readers <= _SUMS

    def _widened(self, name: str, reader: onnx.NodeProto) -> Any:
        value = self._values[name]
        if name in self._owed or self._type(name) not in HALVES:
            return value
        is_weights = is_constant(value) and math.prod(dims_of(value)) >= _LEAST_WEIGHTS
        if is_weights and reader.op_type in _PRODUCTS:
            # The product's kernel absorbs this cast, so that its weights stay narrow in memory.
            return self._builder.emit(relax.op.astype(value, _WIDE))
        if name not in self._copies:
            self._copies[name] = self._converted(value, _WIDE)
        return self._copies[name]

    def _converted(self, tensor: Expr, dtype: str, node: str = "lv") -> Expr:
        if (value := value_of(tensor)) is not None:
            with np.errstate(all="ignore"):
                return constant(value.astype(dtype_called(dtype)))
        return emit_named(self._builder, relax.op.astype(tensor, dtype), node)


def _half_outputs(node: onnx.NodeProto, types: Sequence[str], opset: int) -> dict[int, str] | None:
    """By position, the types of the outputs that turn to float32 if the half inputs do.

    None if the node would then mean something else, or is invalid and would no longer be.
    """
    if any(x.HasField("g") for x in node.attribute):
        return None
    if node.domain == registry.MICROSOFT or node.op_type in _NORMALISING:
        dtype, *others = {*types} & {*FLOATS}
        statistics = (1, 2) * (node.op_type in _NORMALISING)
        return (
            None if others else {n: dtype for n, _ in enumerate(node.output) if n not in statistics}
        )
    if not onnx_file.is_standard(node.domain) or not onnx.defs.has(node.op_type, opset):
        return None
    schema = onnx.defs.get_schema(node.op_type, opset)
    bound: dict[str, set[str]] = defaultdict(set)
    for position, dtype in enumerate(types if schema.inputs else ()):
        formal = schema.inputs[min(position, len(schema.inputs) - 1)]
        if dtype in HALVES and "tensor(float)" not in formal.types:
            return None
        bound[formal.type_str].update(filter(None, [dtype]))
    halves = {name: min(found) for name, found in bound.items() if found & {*HALVES}}
    if any(len(bound[name]) > 1 for name in halves):
        return None
    narrow = {}
    for position in (n for n, name in enumerate(node.output) if name):
        formal = schema.outputs[min(position, len(schema.outputs) - 1)]
        if formal.type_str in halves:
            narrow[position] = halves[formal.type_str]
        elif not bound[formal.type_str] and any("(float16)" in x for x in formal.types):
            return None  # an attribute decides its type, or it is a sequence
    return narrow
