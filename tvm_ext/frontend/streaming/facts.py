"""Each tensor's shape, and each small value, at a few probes of the symbolic sizes.

The first probe gives every size a value, the second adds a frame, and each further one raises
another size by one. Two probes settle a quantity that is linear in the frames, so a value that
varies is followed only through operators that keep it linear. A size that has been clamped or
rounded may look constant, so it never becomes a value.
"""

import dataclasses
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from tvm_ext.frontend.graphs import walking
from tvm_ext.frontend.onnx import onnx_file
from tvm_ext.ir.signature import Port, dtype_called

FRAMES = 1000  # in the first probe
_FIRST_SIZE, _SIZE_STEP = 211, 10  # of the other symbols, which no two may share in any probe
_MAX_ELEMENTS = 256

_MOVES = {"Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze"}
_MOVES |= {"Tile", "Transpose", "Unsqueeze"}
_SUMS = {"Add", "Concat", "Neg", "Sub"}
_ROUNDINGS = {"Cast", "Ceil", "Floor"}
# The sizes of their results are clamped or rounded.
_UNEVEN = re.compile(r"Slice|Range|Split|Resize|Upsample|.*Conv(Integer)?|.*Pool|DFT|STFT|.*Window")


@dataclass(frozen=True)
class Fact:
    """`shapes` and `values` have an entry for each probe."""

    code: int
    shapes: Sequence[tuple[int, ...]]
    values: Sequence[np.ndarray] | None = None
    is_linear: bool = True  # whether the probes tell its shape at all other sizes

    @property
    def rank(self) -> int:
        return len(self.shapes[0])

    @property
    def constant(self) -> np.ndarray | None:
        """The value, if it is known and no size affects it."""
        if self.values is None:
            return None
        first = self.values[0]
        return first if all(x is first or np.array_equal(x, first) for x in self.values) else None

    def size(self, axis: int) -> tuple[int, ...]:
        return tuple(shape[axis] for shape in self.shapes)

    def growing_axes(self) -> list[int]:
        return [n for n, (a, b) in enumerate(zip(*self.shapes[:2])) if a != b]


class Facts(dict[str, Fact]):
    """It lacks the tensors of which ONNX's inference cannot tell the shape."""

    def __init__(self, ports: Sequence[Port], time: str, opset: int) -> None:
        self._opset = opset
        sizes = [x for port in ports for x in port.shape or () if isinstance(x, str)]
        symbols = list(dict.fromkeys([time, *sizes]))
        base = {x: _FIRST_SIZE + _SIZE_STEP * n for n, x in enumerate(symbols)} | {time: FRAMES}
        self._probes = [base, *(base | {x: base[x] + 1} for x in symbols)]
        for port in (x for x in ports if x.shape is not None):
            shapes = [
                tuple(probe[x] if isinstance(x, str) else x for x in port.shape or ())
                for probe in self._probes
            ]
            self[port.name] = Fact(
                helper.np_dtype_to_tensor_dtype(dtype_called(port.dtype)), shapes
            )

    def add_initializer(self, tensor: onnx.TensorProto) -> None:
        count, is_small = len(self._probes), math.prod(tensor.dims) <= _MAX_ELEMENTS
        values = [numpy_helper.to_array(tensor)] * count if is_small else None
        self[tensor.name] = Fact(tensor.data_type, [tuple(tensor.dims)] * count, values)

    def named(self, size: tuple[int, ...]) -> int | str | None:
        """A size as a number or as one of the inputs' symbols, if it is either."""
        if len(set(size)) == 1:
            return size[0]
        same = (x for x in self._probes[0] if tuple(probe[x] for probe in self._probes) == size)
        return next(same, None)

    def add_results(self, node: onnx.NodeProto, time_axis: int | None = None) -> None:
        """If the first input is streamed, the operator's rule answers for its `time_axis`."""
        if not onnx_file.is_standard(node.domain) or not all(x in self for x in node.input if x):
            return
        if all(x in self for x in node.output if x):
            return
        inputs = {name: self[name] for name in node.input if name}
        inferred = [self._inferred(node, inputs, n) for n in range(len(self._probes))]
        for name in node.output:
            types = [x[name].tensor_type for x in inferred if name in x]
            if len(types) == len(inferred) and all(map(_is_concrete, types)):
                shapes = [tuple(dim.dim_value for dim in x.shape.dim) for x in types]
                is_linear = self._keeps_sizes_linear(node, shapes, time_axis)
                self[name] = Fact(types[0].elem_type, shapes, None, is_linear)
        if all(x in self and math.prod(self[x].shapes[1]) <= _MAX_ELEMENTS for x in node.output):
            for name, values in zip(node.output, zip(*self._evaluated(node, inputs))):
                dtype = helper.tensor_dtype_to_np_dtype(self[name].code)
                typed = [np.asarray(x, dtype) for x in values]
                self[name] = dataclasses.replace(self[name], values=typed)

    def _keeps_sizes_linear(
        self, node: onnx.NodeProto, shapes: Sequence[tuple[int, ...]], time_axis: int | None
    ) -> bool:
        inputs = [self[name] for name in node.input if name]
        if not all(x.is_linear for x in inputs):
            return False
        if not _UNEVEN.fullmatch(node.op_type):
            return True
        data, result = inputs[0], Fact(0, shapes)
        sizing = inputs[node.op_type == "Slice" :]  # what is sliced may be a list of sizes
        if time_axis is None and any(x.values and x.constant is None for x in sizing):
            return False
        cut = self._sliced_axes(node) if node.op_type == "Slice" else []
        varying = [n for n in range(data.rank) if n != time_axis and len(set(data.size(n))) > 1]
        return all(n not in cut and result.size(n) == data.size(n) for n in varying)

    def _sliced_axes(self, node: onnx.NodeProto) -> Sequence[int]:
        given: dict[str, Any] = {x.name: x.ints for x in node.attribute}
        names = zip(("starts", "ends", "axes"), node.input[1:])
        given |= {key: self[name].constant for key, name in names if name}
        rank, starts = self[node.input[0]].rank, given["starts"]
        axes = given.get("axes", None if starts is None else range(len(starts)))
        return range(rank) if axes is None else [int(axis) % rank for axis in axes]

    def _inferred(
        self, node: onnx.NodeProto, inputs: dict[str, Fact], probe: int
    ) -> dict[str, onnx.TypeProto]:
        types = {
            k: helper.make_tensor_type_proto(x.code, x.shapes[probe]) for k, x in inputs.items()
        }
        data = {k: numpy_helper.from_array(x.values[probe]) for k, x in inputs.items() if x.values}
        try:
            schema = onnx.defs.get_schema(node.op_type, self._opset)
            return onnx.shape_inference.infer_node_outputs(schema, node, types, data)
        except (
            onnx.defs.SchemaError,
            onnx.shape_inference.InferenceError,
            onnx.checker.ValidationError,
        ):
            return {}

    def _evaluated(self, node: onnx.NodeProto, inputs: dict[str, Fact]) -> list[list[np.ndarray]]:
        """The outputs at each probe, or nothing."""
        if node.op_type == "Shape":
            ends = {attribute.name: attribute.i for attribute in node.attribute}
            part = slice(ends.get("start"), ends.get("end"))
            data = self[node.input[0]]
            return [[np.array(shape[part])] for shape in data.shapes] if data.is_linear else []
        if not all(x.values and x.is_linear for x in inputs.values()) or not self._is_linear(node):
            return []
        taken, given = (
            [*map(helper.make_empty_tensor_value_info, x)] for x in (inputs, node.output)
        )
        try:
            graph = helper.make_graph([node], "probe", taken, given)
            evaluator: Any = ReferenceEvaluator(graph, opsets={"": self._opset})
            return [
                list(evaluator.run(None, {k: x.values[n] for k, x in inputs.items() if x.values}))
                for n in range(len(self._probes))
            ]
        except Exception:
            return []  # the evaluator raises anything at all

    def _is_linear(self, node: onnx.NodeProto) -> bool:
        op = node.op_type
        if onnx_file.is_random(node) or op == "Dropout" or walking.captured_names(node):
            return False
        varying = [n for n, x in enumerate(node.input) if x and self[x].constant is None]
        if not varying or op in _SUMS or (op in _MOVES and varying == [0]):
            return True
        probed = {n: self[node.input[n]].values or () for n in varying}
        growing = [n for n, x in probed.items() if not np.array_equal(x[0], x[1])]
        if op == "Mul":
            return len(growing) < 2
        if 1 in growing or op not in (*_ROUNDINGS, "Div"):
            return False
        is_to_bool = any(x.name == "to" and x.i == onnx.TensorProto.BOOL for x in node.attribute)
        values = self[node.input[0]].values or ()
        divisors: Any = self[node.input[1]].values or () if op == "Div" else [1] * len(values)
        return not is_to_bool and all(
            np.all(y) and not np.any(x % y) for x, y in zip(values, divisors)
        )


def _is_concrete(ty: onnx.TypeProto.Tensor) -> bool:
    return ty.HasField("shape") and all(dim.HasField("dim_value") for dim in ty.shape.dim)
