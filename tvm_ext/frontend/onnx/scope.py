"""Converts the nodes of one graph, in order."""

import functools
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from tvm import relax

from tvm_ext.errors import Error, amount, cause
from tvm_ext.frontend.graphs import walking
from tvm_ext.frontend.onnx import (
    broadcasting,
    folding,
    onnx_file,
    registry,
    sizes,
    support,
    validity,
)
from tvm_ext.frontend.onnx.halves import Halves
from tvm_ext.frontend.onnx.node import Incomplete, Node, static, supported
from tvm_ext.frontend.onnx.refusals import Refusals
from tvm_ext.frontend.onnx.sizes import Sizes
from tvm_ext.hardware.machine import item_bytes
from tvm_ext.ir import computed
from tvm_ext.ir.tensors import (
    Dim,
    Expr,
    constant,
    describe,
    dims_of,
    dtype_of,
    emit_named,
    is_constant,
    is_static,
    require_equal,
    value_of,
)
from tvm_ext.support import progress

_MAX_READ_ELEMENTS = 1024
_WIDENED: dict[int, Any] = {onnx.TensorProto.INT4: np.int8, onnx.TensorProto.UINT4: np.uint8}
_READING_4_BITS = ("Cast", "DequantizeLinear", "GatherBlockQuantized")
_CHOOSING = ("Concat", "Max", "Min", "Where")
_SHIFTING = ("Add", "Cast", "Equal", "Mul", "Neg", "Sub")


@dataclass
class Conversion:
    """What the graphs of one model share."""

    graph: onnx.GraphProto
    builder: relax.BlockBuilder
    memory_limit: float
    used: set[str]
    refusals: Refusals
    has_bodies: bool
    narrow_products: bool
    reversed: Sequence[str]
    buffers: dict[str, tuple[Expr, int]]  # see `Surroundings.buffer`
    narrow: set[str] = field(default_factory=set)  # the initializers of 4 bits
    guessed: dict[str, bool] = field(default_factory=dict)
    has_guessed_sizes: bool = False  # of the inputs
    # Tensors that would be constants if the inputs' sizes were pinned.
    from_sizes: set[str] = field(default_factory=set)
    is_exact: bool = False  # see `sizes.ExactArithmetic`


class Scope:
    """Binds each node's result to a variable that has the node's name."""

    def __init__(
        self,
        conversion: Conversion,
        graph: onnx.GraphProto,
        values: dict[str, Any],
        seed: Expr | None,
        opset: int,
    ) -> None:
        self._graph, self._opset = graph, opset
        self._conversion, self._builder, self._seed = conversion, conversion.builder, seed
        self._values = dict(values)
        self._halves = Halves(self._builder, graph, self._values, opset, conversion.narrow_products)
        self._producers: dict[str, onnx.NodeProto] = {}
        self._sizes: dict[str, Sizes] = {}
        self._formulas: dict[str, Sizes | None] = {}
        self._unknown: set[str] = set()  # results of nodes that were refused
        self.shared: dict[Any, Any] = {}

    def convert(self) -> list[Any]:
        """The graph's outputs."""
        graph = self._graph
        for tensor in graph.initializer:
            self._values.setdefault(tensor.name, _initializer(tensor))
            if tensor.data_type in _WIDENED:
                self._conversion.narrow.add(tensor.name)
        for number, node in enumerate(graph.node):
            self._add(node)
            if graph is self._conversion.graph and not self._conversion.is_exact:
                progress.reached("importing", number / len(graph.node))
        if self._unknown.intersection(output.name for output in graph.output):
            raise Incomplete
        for output in graph.output:
            if output.name not in self._values:
                raise Error(f"no node produces the graph's output {output.name!r}")
            if output.name in self._conversion.narrow:
                raise Error(f"the output {output.name!r} has 4 bits, which is not supported")
        tokens = (self.shared.get((output.name, "token")) for output in graph.output)
        return [
            self._halves.declared(x.name) if y is None else y for x, y in zip(graph.output, tokens)
        ]

    def buffer(self, output: str) -> tuple[Expr, int] | None:
        return (
            self._conversion.buffers.get(output) if self._graph is self._conversion.graph else None
        )

    def has_4_bits(self, name: str) -> bool:
        return name in self._conversion.narrow

    def sizes(self, name: str) -> Sizes:
        if name not in self._sizes:
            self._sizes[name] = self._formula(name) or self._traced(name) or self._read(name)
        return self._sizes[name]

    def whole_number(self, name: str) -> Dim | None:
        value, node = self._values[name], self._producers.get(name)
        if isinstance(value, Sizes) or "float" not in dtype_of(value):
            return self.sizes(name).values.item()
        if (array := value_of(value)) is not None:
            return int(array.item()) if float(array.item()).is_integer() else None
        # Narrower types cannot hold every size.
        is_cast = node is not None and node.op_type == "Cast" and "16" not in dtype_of(value)
        return self.whole_number(node.input[0]) if node and is_cast else None

    def is_from_data(self, name: str) -> bool:
        return name not in self._conversion.from_sizes and not is_constant(self._values[name])

    def filling(self, name: str) -> int | None:
        node = self._producers.get(name)
        while node is not None and node.op_type in ("Identity", "Reshape", "Squeeze", "Unsqueeze"):
            node = self._producers.get(node.input[0])
        if node is None or node.op_type != "ConstantOfShape" or not node.attribute:
            return None
        value = onnx.numpy_helper.to_array(node.attribute[0].t).item()
        return value if isinstance(value, int) else None

    def guess(self, tag: str, likely: bool, is_from_data: bool) -> bool:
        conversion = self._conversion
        conversion.has_guessed_sizes |= not is_from_data
        return conversion.guessed.setdefault(tag, likely != (tag in conversion.reversed))

    def seed(self) -> Expr:
        return self._seed

    def captured(self, graphs: Sequence[onnx.GraphProto]) -> dict[str, Any]:
        names = sorted({name for graph in graphs for name in walking.free_names(graph)})
        return {name: self._halves.declared(name) for name in names if name in self._values}

    def tentatively(self) -> AbstractContextManager[list[str]]:
        return self._conversion.refusals.tentatively()

    def evaluate(
        self, graph: onnx.GraphProto, given: dict[str, Any], seed: Expr = None, opset: int = 0
    ) -> list[Any]:
        self._conversion.from_sizes.difference_update(info.name for info in graph.input)
        own = {tensor.name for tensor in graph.initializer} - {info.name for info in graph.input}
        visible = {name: value for name, value in given.items() if name not in own}
        return Scope(self._conversion, graph, visible, seed, opset or self._opset).convert()

    def _formula(self, name: str) -> Sizes | None:
        """A list that follows from sizes alone, though kernels compute it where it may wrap."""
        if name not in self._formulas:
            found = sizes.known(self._values[name], _MAX_READ_ELEMENTS)
            if found is None and (node := self._list_maker(name)):
                is_known = all(self._formula(x) for x in node.input if x)
                found = self._as_sizes(node, name) if is_known else None
            self._formulas[name] = found
        return self._formulas[name]

    def _traced(self, name: str) -> Sizes | None:
        """Follows a list of sizes back to its parts, so that those that are known stay so.

        Values that are read at run time are capped. A large one must then stay large, which rules
        out a quotient, a narrower type, and arithmetic on two of them.
        """
        if (node := self._list_maker(name)) is None:
            return None
        read = [n for n, x in enumerate(node.input) if x and not self._formula(x)]
        if node.op_type in _CHOOSING or (node.op_type in onnx_file.MOVES and read == [0]):
            return self._as_sizes(node, name)
        is_safe = node.op_type in _SHIFTING and len(read) == 1
        is_wide = dtype_of(self._values[name]) == "int64" or node.op_type == "Equal"
        return self._as_sizes(node, name) if is_safe and is_wide else None

    def _list_maker(self, name: str) -> onnx.NodeProto | None:
        """The node that makes a short list of integers from others."""
        node = self._producers.get(name)
        entry = node and registry.find(node.domain, node.op_type)
        if node is None or not entry or not entry.folds or entry.domain:
            return None
        is_short = all(sizes.is_short_list(self._values[x]) for x in (name, *node.input) if x)
        return node if is_short else None

    def _as_sizes(self, node: onnx.NodeProto, name: str) -> Sizes | None:
        inputs = [self._operand(x) if x else None for x in node.input]
        results = self._folded(node, inputs, as_sizes=True)
        return sizes.known(results[list(node.output).index(name)]) if results else None

    def _operand(self, name: str) -> Sizes | Expr:
        if is_constant(self._values[name]):
            return self._values[name]
        found = self.sizes(name)
        return sizes.of(found.values, found.dtype) if is_static(*found.values.flat) else found

    def _read(self, name: str) -> Sizes:
        tensor = self._values[name]
        if not isinstance(getattr(tensor, "ty", None), relax.TensorType):
            raise Error(f"its input {name!r} is not a tensor")
        if "float" in dtype_of(tensor):
            raise Error(f"its input {name!r} must hold integers, not {dtype_of(tensor)}")
        if (array := value_of(tensor)) is not None:
            return Sizes(array.astype(object), dtype_of(tensor))
        shape = static(dims_of(tensor), f"length of its input {name!r}")
        if math.prod(shape) > _MAX_READ_ELEMENTS:
            raise Error(f"its input {name!r} lists over {_MAX_READ_ELEMENTS} sizes")
        values = computed.read(self._builder, tensor, self.is_from_data(name))
        return Sizes(sizes.objects(values).reshape(shape), dtype_of(tensor))

    def _add(self, node: onnx.NodeProto) -> None:
        conversion, plan, results = self._conversion, None, None
        reads = [*filter(None, node.input), *walking.captured_names(node)]
        is_possible = not conversion.refusals.lists(
            support.obstacle(node, self._opset, conversion.used)
        )
        if is_possible and self._unknown.isdisjoint(reads):
            with conversion.refusals.noting(node):
                self._check(node, reads)
                plan = self._halves.plan(node)
                results = self._results(plan.node, plan.inputs)
        if results is None:
            plan, results = None, conversion.refusals.stand_ins(self._builder, node)
            self._unknown.update(x for x, value in zip(node.output, results) if value is None)
        self._values.update((name, value) for name, value in zip(node.output, results) if name)
        self._producers.update(dict.fromkeys(node.output, node))
        if plan:
            self._halves.note(plan)

    def _check(self, node: onnx.NodeProto, reads: Sequence[str]) -> None:
        for name in reads:
            if name not in self._values:
                raise Error(f"its input {name!r} is not produced before it")
        if written := self._producers.keys() & filter(None, node.output):
            raise Error(f"an earlier node has already produced its output {min(written)!r}")
        if registry.find(node.domain, node.op_type) is None:
            raise Error(f"its definition uses {node.op_type}, which is not supported")
        for name in self._conversion.narrow.intersection(node.input):
            if node.op_type not in _READING_4_BITS:
                raise Error(f"its input {name!r} has 4 bits, which it does not support")
        validity.check(node, self._opset)
        self._note_origin(node, reads)

    def _results(self, node: onnx.NodeProto, inputs: Sequence[Any]) -> list[Any]:
        if self._may_fold(node, inputs) and (folded := self._folded(node, inputs)) is not None:
            return folded
        name = onnx_file.node_name(node)
        return [self._named(x, name, inputs) for x in self._converted(node, self._builder, inputs)]

    def _may_fold(self, node: onnx.NodeProto, inputs: Sequence[Any]) -> bool:
        entry, given = _entry(node), [x for x in inputs if x is not None]
        if not entry.folds or entry.domain:
            return False
        if all(map(is_constant, given)):
            return not self._is_left(node, inputs)
        if self._conversion.is_exact:
            return all(isinstance(x, Sizes) or is_constant(x) for x in given)
        return all(sizes.known(x) for x in given)

    def _folded(
        self, node: onnx.NodeProto, inputs: Sequence[Any], as_sizes: bool = False
    ) -> list[Any] | None:
        is_exact = self._conversion.is_exact
        arithmetic = sizes.ExactArithmetic() if is_exact else sizes.Arithmetic(as_sizes)
        results = folding.fold(functools.partial(self._converted, node), inputs, arithmetic)
        if results is not None:
            excesses = arithmetic.excesses
            require_equal(self._builder, excesses, [0] * len(excesses), onnx_file.node_name(node))
        return results

    def _is_left(self, node: onnx.NodeProto, inputs: Sequence[Expr]) -> bool:
        """A product absorbs its weights' transpose, and a saved model then holds them once.

        A loop's body would not see the result as a constant.
        """
        if node.op_type != "Transpose" or self._conversion.has_bodies or not inputs:
            return False
        return "float" in dtype_of(inputs[0]) and math.prod(dims_of(inputs[0])) > _MAX_READ_ELEMENTS

    def _note_origin(self, node: onnx.NodeProto, reads: Sequence[str]) -> None:
        if node.op_type in ("Shape", "Size") and reads:
            data = self._values[reads[0]]
            dims = dims_of(data) if isinstance(data, relax.Var) else []
            is_from_sizes = not any(map(computed.is_from_data, dims))
        else:
            is_from_sizes = not any(map(self.is_from_data, reads)) and not onnx_file.is_random(node)
        if is_from_sizes:
            self._conversion.from_sizes.update(node.output)
        else:
            self._conversion.from_sizes.difference_update(node.output)

    def _converted(
        self, proto: onnx.NodeProto, builder: relax.BlockBuilder, inputs: Sequence[Any]
    ) -> list[Any]:
        name, entry, opset = onnx_file.node_name(proto), _entry(proto), self._opset
        count = len(proto.output[: entry.outputs])
        node = Node(name, builder, inputs, _attributes(proto), count, opset, proto, self)
        for position in entry.constants:
            if node.given(position) is not None and node.value(position) is None:
                raise self._conversion.refusals.not_constant(
                    proto.input[position], self.is_from_data(proto.input[position])
                )
        if entry.broadcasts:
            node = replace(node, inputs=broadcasting.aligned(node, broadcasting.operands(node)))
        results = entry.convert(node)
        results = list(results) if isinstance(results, list | relax.Tuple) else [results]
        if self._conversion.used.intersection(proto.output[len(results) :]):
            raise Error(f"it has {len(results)} outputs, and the graph reads more")
        return results[:count]

    def _named(self, value: Any, name: str, inputs: Sequence[Any]) -> Any:
        if not hasattr(value, "ty") or any(value is given for given in inputs):
            return value
        value = self._builder.normalize(value)
        if is_constant(value):
            return value
        self._admit(value)
        return emit_named(self._builder, value, name)

    def _admit(self, tensor: Expr) -> None:
        """Runs before constant folding could allocate the tensor."""
        dims, limit = dims_of(tensor), self._conversion.memory_limit
        size = math.prod(filter(is_static, dims)) * item_bytes(supported(dtype_of(tensor)))
        if size > limit:
            raise Error(
                f"its result of shape {describe(dims)} needs {amount(size)}, "
                f"over the memory limit of {amount(limit)}"
            )


def _entry(node: onnx.NodeProto) -> registry.Operator:
    entry = registry.find(node.domain, node.op_type)
    assert entry
    return entry


def _initializer(tensor: onnx.TensorProto) -> Expr:
    try:
        array: np.ndarray = onnx.numpy_helper.to_array(tensor)
        array = array.astype(_WIDENED.get(tensor.data_type, array.dtype), copy=False)
        return constant(array, supported(array.dtype.name))
    except (Error, ValueError, TypeError, KeyError) as error:
        raise Error(f"initializer {tensor.name!r} cannot be read: {cause(error)}") from None


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    """An empty list means the same as no attribute."""
    try:
        values = {entry.name: onnx.helper.get_attribute_value(entry) for entry in node.attribute}
    except ValueError as error:
        raise Error(f"an attribute cannot be read: {cause(error)}") from None
    return {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in values.items()
        if not isinstance(value, list) or value
    }
