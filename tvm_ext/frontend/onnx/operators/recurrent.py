"""LSTM, GRU and RNN: one product for the inputs of all steps, then one kernel for the steps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvm import tirx
from tvm.relax import op

from tvm_ext.errors import Error, choices
from tvm_ext.frontend.onnx import extremes, quantising
from tvm_ext.frontend.onnx.node import Node, common_dtype, static
from tvm_ext.frontend.onnx.registry import MICROSOFT, operator
from tvm_ext.ir import computed, primitives
from tvm_ext.ir.recurrence import CARRIED, HIDDEN, STATE_ROWS
from tvm_ext.ir.signature import FLOATS
from tvm_ext.ir.tensors import Dim, Expr, constant, describe, dims_of, dtype_of, reshape
from tvm_ext.problems import accumulator_dtype

_GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
_USUAL_ACTIVATIONS = {
    "LSTM": ("Sigmoid", "Tanh", "Tanh"),
    "GRU": ("Sigmoid", "Tanh"),
    "RNN": ("Tanh",),
}
# The defaults of alpha and beta, for the activations that take them.
_ACTIVATIONS: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(("relu", "sigmoid", "softplus", "softsign", "tanh"), ()),
    "affine": (1.0, 0.0),
    "elu": (1.0,),
    "hardsigmoid": (0.2, 0.5),
    "leakyrelu": (0.01,),
    "scaledtanh": (1.0, 1.0),
    "thresholdedrelu": (1.0,),
}
_LIMITS = "The sizes of the weights must be static. An empty sequence ends in a state of zeros."


@dataclass(frozen=True)
class _Layer:
    """`kind` is LSTM, GRU or RNN. `dtype` is the one that the layer computes in."""

    node: Node
    kind: str
    dtype: str
    direction: str
    is_batch_first: bool
    steps: Dim
    batch: Dim
    features: Dim
    hidden: int

    @property
    def directions(self) -> int:
        return 2 if self.direction == "bidirectional" else 1

    @property
    def gate_units(self) -> int:
        return _GATES[self.kind] * self.hidden

    def read(self, position: int, dims: Sequence[Dim], role: str) -> Expr | None:
        given = self.node.optional(position)
        if given is None:
            return None
        return self.node.cast(self.node.conform(given, dims, role), self.dtype)


@operator(*_GATES, folds=False, limits=_LIMITS)
def recurrent(node: Node) -> list[Expr]:
    node.required(1, "input weights")
    narrow = common_dtype([node.optional(n) for n in (0, 1, 2, 3, 5, 6, 7)], FLOATS)
    layer = _layer(node, node.op_type, accumulator_dtype(narrow))
    cell = layer.kind.lower()
    if cell == "gru" and node.integer("linear_before_reset", 0):
        cell = "gru_reset_last"
    return [node.cast(result, narrow) for result in _run(layer, cell)]


@operator(
    "DynamicQuantizeLSTM",
    domain=MICROSOFT,
    limits="Each step's state is quantised with the range of the whole batch.",
)
def quantised_lstm(node: Node) -> list[Expr]:
    """Its weights are transposed. The data, and the state at each step, are rounded to bytes."""
    common_dtype([node.optional(n) for n in (0, 3, 5, 6, 7)], ("float32",))
    data = quantising.dynamic(node, node.required(0, "data")).real(node)
    weights = [
        _real_weights(node, 1, 8, "input weights"),
        _real_weights(node, 2, 10, "recurrent weights"),
    ]
    node = replace(node, inputs=[data, *weights, *node.inputs[3:8]])
    return _run(_layer(node, "LSTM", "float32"), "quantised_lstm")


def _real_weights(node: Node, position: int, scale_position: int, role: str) -> Expr:
    levels = node.required(position, role)
    common_dtype([levels], quantising.BYTES)
    if levels.ty.ndim != 3:
        raise Error(f"the {role} must have 3 axes, not the shape {describe(dims_of(levels))}")
    directions, _, units = dims_of(levels)

    def fit(tensor: Expr, what: str) -> Expr:
        dims = [directions, units] if tensor.ty.ndim == 2 else [directions]
        tensor = node.conform(tensor, dims, what)
        return node.emit(reshape(tensor, [directions, 1, units if dims[1:] else 1]))

    real = quantising.read(node, levels, scale_position, scale_position + 1, role, fit).real(node)
    return quantising.transposed(node, real, [0, 2, 1])


def _layer(node: Node, kind: str, dtype: str) -> _Layer:
    data, recurrent = node.required(0, "data"), node.required(2, "recurrent weights")
    for tensor, role in ((data, "data"), (recurrent, "recurrent weights")):
        if tensor.ty.ndim != 3:
            raise Error(f"the {role} must have 3 axes, not the shape {describe(dims_of(tensor))}")
    hidden = node.integer("hidden_size", None)
    if hidden is None:
        (hidden,) = static(dims_of(recurrent)[2:], "hidden size")
    if hidden < 1:
        raise Error(f"hidden_size must be positive, not {hidden}")
    if (layout := node.integer("layout", 0)) not in (0, 1):
        raise Error(f"layout must be 0 or 1, not {layout}")
    direction = node.text("direction", "forward", ("forward", "reverse", "bidirectional"))
    sizes = dims_of(data)
    (features,) = static(dims_of(node.required(1, "input weights"))[-1:] or [0], "input size")
    return _Layer(
        node,
        kind,
        dtype,
        direction,
        layout == 1,
        sizes[layout],
        sizes[1 - layout],
        features,
        hidden,
    )


def _run(layer: _Layer, cell: str) -> list[Expr]:
    node, directions, hidden = layer.node, layer.directions, layer.hidden
    weights = layer.read(2, [directions, layer.gate_units, hidden], "recurrent weights")
    outer_bias, inner_bias = _biases(layer, cell)
    optional = {
        "inner_bias": inner_bias,
        "lengths": _lengths(layer),
        "initial_h": _initial(layer, 5, "initial hidden state"),
        "initial_c": _initial(layer, 6, "initial cell state"),
        "peepholes": layer.read(7, [directions, 3 * hidden], "peepholes"),
    }
    given = {name: tensor for name, tensor in optional.items() if tensor is not None}
    clip = node.real("clip", 0) if "clip" in node.attributes else None
    if clip is not None and not clip > 0:
        raise Error(f"clip must be positive, not {clip}")
    shape = [directions, layer.batch, hidden]
    steps, states = primitives.call_for_several(
        node.builder,
        "recurrence",
        [
            _projections(layer, outer_bias),
            *[weights] * (2 if cell == "gru" else 1),
            *given.values(),
        ],
        [([rows, *shape], layer.dtype) for rows in (layer.steps, STATE_ROWS)],
        cell=cell,
        names=list(given),
        reverse=layer.direction == "reverse",
        activations=_activations(layer),
        clip=clip,
        coupled=bool(node.integer("input_forget", 0)),
    )
    rows = (HIDDEN, CARRIED) if layer.kind == "LSTM" else (HIDDEN,)
    return [_every_step(layer, steps), *(_last(layer, states, row) for row in rows)]


def _projections(layer: _Layer, bias: Expr | None) -> Expr:
    node, units = layer.node, layer.gate_units
    outer = [layer.batch, layer.steps] if layer.is_batch_first else [layer.steps, layer.batch]
    weights = layer.read(1, [layer.directions, units, layer.features], "input weights")
    operands = [
        layer.read(0, [*outer, layer.features], "data"),
        node.emit(reshape(weights, [layer.directions * units, layer.features])),
    ]
    product = op.einsum(operands, f"{'bt' if layer.is_batch_first else 'tb'}i,gi->tbg")
    return node.emit(product if bias is None else op.add(product, bias))


def _biases(layer: _Layer, cell: str) -> tuple[Expr | None, Expr | None]:
    """What is added to the projections, and what a GRU's reset gate has to multiply."""
    node, units = layer.node, layer.gate_units
    both = layer.read(3, [layer.directions, 2 * units], "bias")
    if both is None:
        return None, None
    shared = 2 * layer.hidden if cell == "gru_reset_last" else units

    def summed(index: Sequence[Expr], bias: Expr) -> Expr:
        direction, unit = index[0] // units, index[0] % units
        own = bias[direction, unit]
        return tirx.Select(unit < shared, own + bias[direction, units + unit], own)

    outer = node.compute([layer.directions * units], summed, both)
    if shared == units:
        return outer, None
    return outer, node.emit(op.strided_slice(both, [1], [units + shared], [2 * units]))


def _initial(layer: _Layer, position: int, role: str) -> Expr | None:
    if not layer.is_batch_first:
        return layer.read(position, [layer.directions, layer.batch, layer.hidden], role)
    state = layer.read(position, [layer.batch, layer.directions, layer.hidden], role)
    return None if state is None else layer.node.emit(op.permute_dims(state, [1, 0, 2]))


def _lengths(layer: _Layer) -> Expr | None:
    node, lengths = layer.node, layer.node.optional(4)
    if lengths is None:
        return None
    if dtype_of(lengths) not in ("int32", "int64"):
        raise Error(f"sequence_lens must hold int32, not {dtype_of(lengths)}")
    lengths = node.conform(lengths, [layer.batch], "sequence_lens")
    if (known := node.value(4)) is not None:
        longest, below_zero = int(known.max(initial=0)), -int(known.min(initial=0))
    else:
        low, high = (constant(sign * computed.MAX_SIZE, "int64") for sign in (-1, 1))
        bounded = node.emit(op.minimum(op.maximum(node.cast(lengths, "int64"), low), high))
        longest, below_zero = computed.read_counts(node.builder, extremes.reach(node, bounded))
    node.require(below_zero, "sequence_lens holds a negative length: -")
    node.require(longest - layer.steps, "a length in sequence_lens exceeds the sequence's by ")
    return lengths


def _activations(layer: _Layer) -> list[list[list[Any]]]:
    """For each direction, each activation's name and parameters."""
    node, usual = layer.node, _USUAL_ACTIVATIONS[layer.kind]
    names = node.attributes.get("activations", usual * layer.directions)
    count = len(usual) * layer.directions
    # RNN's default lists two, whatever the direction.
    allowed = (count, 2) if layer.kind == "RNN" else (count,)
    if not isinstance(names, tuple) or len(names) not in allowed or len(names) < count:
        raise Error(f"activations must list {count} names, not {names!r}")
    supplies = [_numbers(node, f"activation_{x}") for x in ("alpha", "beta")]
    listed = []
    for given in names[:count]:
        name = (given.decode(errors="replace") if isinstance(given, bytes) else str(given)).lower()
        if name not in _ACTIVATIONS:
            raise Error(f"no activation is called {name!r}: {choices(name, _ACTIVATIONS)}")
        listed.append([name, *map(next, supplies, _ACTIVATIONS[name])])
    return [listed[first : first + len(usual)] for first in range(0, count, len(usual))]


def _numbers(node: Node, name: str) -> Iterator[float]:
    values = node.attributes.get(name, ())
    if not isinstance(values, tuple) or not all(isinstance(x, int | float) for x in values):
        raise Error(f"{name} must be a list of numbers, not {values!r}")
    return iter(values)


def _every_step(layer: _Layer, states: Expr) -> Expr:
    if not layer.is_batch_first:
        return states
    dims = [layer.batch, layer.steps, layer.directions, layer.hidden]
    return layer.node.compute(dims, lambda at, x: x[at[1], at[2], at[0], at[3]], states)


def _last(layer: _Layer, states: Expr, row: int) -> Expr:
    order = -1 if layer.is_batch_first else 1

    def element(index: Sequence[Expr], x: Expr) -> Expr:
        return x[(row, *index[:2][::order], index[2])]

    dims = [*[layer.directions, layer.batch][::order], layer.hidden]
    return layer.node.compute(dims, element, states)
