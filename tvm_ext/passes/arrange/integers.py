"""Gives the integer kernels each product of quantised data with constant quantised weights.

Frontends spell a quantised operand as `(cast(bytes) - zero) * scale`, with or without the zero
point and the scale. A product that is not matched here stays exact, in floating-point kernels.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from tvm import relax

from tvm_ext.ir import channels_last, learned
from tvm_ext.ir.tensors import (
    Expr,
    SizeNames,
    constant,
    dims_of,
    dtype_of,
    has_shape,
    is_constant,
    is_number,
    is_static,
    op_name,
    reshape,
    value_of,
)
from tvm_ext.passes.fuse import matching
from tvm_ext.passes.fuse.choosing import Chooser
from tvm_ext.passes.graph import CONVOLUTIONS, Graph, Rewriter, Var
from tvm_ext.passes.patterns import named, op
from tvm_ext.problems import SPARE_CHANNELS, Convolution, Quantisation
from tvm_ext.strategies.channels_last import used_lanes

BYTES = ("int8", "uint8")
_BYTE_SPAN = 255
# With fewer of its lanes in use, a float kernel with positions along them is quicker.
_LEAST_LANES = 0.25


class _Operand(NamedTuple):
    levels: Expr
    zero: Expr | None  # of the levels' type
    scale: Expr | None


@dataclasses.dataclass
class _Layer:
    """`zeros`, `scales` and `bias` have a value for each output channel."""

    node: str
    problem: Convolution
    data: _Operand
    weights: Expr
    zeros: np.ndarray
    scales: np.ndarray | None
    is_first: bool  # whether the graph has the channels first
    bias: Expr | None = None


def is_cast_of_weights(value: Expr) -> bool:
    return (
        op_name(value) == "astype"
        and is_constant(value.args[0])
        and dtype_of(value.args[0]) in BYTES
    )


def recognise(graph: Graph, bb: relax.BlockBuilder, chooser: Chooser) -> Rewriter:
    layers = {}
    for var in (binding.var for binding in graph.bindings):
        if graph.op(var) in ("matmul", *CONVOLUTIONS) and (layer := _layer(graph, var, chooser)):
            layers[_absorb_casts(graph, var, layer)] = layer
    return lambda var: _emit(bb, layers[var], var) if var in layers else None


def _of_type(*dtypes: str) -> Callable[[Graph, Expr], bool]:
    return lambda graph, tensor: dtype_of(tensor) in dtypes


_CAST = op("astype", named("levels")).where(_of_type("float32", "float64", "int32"))
_CENTRED = _CAST - named("zero") | _CAST
_DEQUANTISED = (_CENTRED * named("scale")).where(_of_type("float32")) | _CENTRED


def _operand(graph: Graph, expr: Expr) -> _Operand | None:
    if (found := _DEQUANTISED.match(graph, expr)) is None:
        return None
    levels, zero, scale = map(found.get, ("levels", "zero", "scale"))
    if dtype_of(levels) not in BYTES or not all(
        map(has_shape, (x for x in (levels, zero, scale) if x is not None))
    ):
        return None
    if zero is None:
        return _Operand(levels, None, scale)
    if (value := value_of(zero)) is not None:
        with np.errstate(all="ignore"):
            narrow = value.astype(dtype_of(levels))
        return _Operand(levels, constant(narrow), scale) if (narrow == value).all() else None
    source = graph.value(zero).args[0] if graph.op(zero) == "astype" else zero
    return _Operand(levels, source, scale) if dtype_of(source) == dtype_of(levels) else None


def _is_single(tensor: Expr | None, rank: int) -> bool:
    return tensor is None or (
        tensor.ty.ndim <= rank and all(is_number(size, 1) for size in dims_of(tensor))
    )


def _along(tensor: Expr, shape: list[int], axis: int) -> np.ndarray | None:
    """The values of a constant that broadcasts to `shape`, if they vary along `axis` alone."""
    value = value_of(tensor)
    if value is None or value.ndim > len(shape):
        return None
    sizes = [1] * (len(shape) - value.ndim) + list(value.shape)
    fits = value.size == sizes[axis] and value.size in (1, shape[axis])
    return np.broadcast_to(value.reshape(-1), shape[axis]) if fits else None


def _as_convolution(data: Expr, weights: Expr, is_transposed: bool) -> Convolution | None:
    """A matrix product is a pointwise layer. Weights of [in, out] are a transposed one's."""
    if data.ty.ndim < 2 or weights.ty.ndim != 2 or 0 in dims_of(weights):
        return None
    batch, *size, depth = SizeNames().shape(dims_of(data))
    inputs, outputs = dims_of(weights)[:: 1 if is_transposed else -1]
    ones, spatial = (1,) * len(size), tuple(size)
    geometry = (spatial, spatial, ones, ones, ones, (0,) * len(size))
    plain = Convolution(is_transposed, batch, inputs, outputs, 1, *geometry, "float32")
    return plain if depth == inputs else None


def _layer(graph: Graph, var: Var, chooser: Chooser) -> _Layer | None:
    if graph.is_constant(var):
        return None  # it is computed with code for any CPU
    left, right = graph.value(var).args
    is_first, node = graph.op(var) != "matmul", graph.names[var]
    is_flipped = not is_first and graph.op(right) == "permute_dims"
    if is_flipped and matching.permutation(graph.value(right)) == [1, 0]:
        right = graph.value(right).args[0]
    data, weights = _operand(graph, left), _operand(graph, right)
    if not data or not weights or not is_constant(weights.levels):
        return None
    if not all(_is_single(x, data.levels.ty.ndim) for x in (data.zero, data.scale)):
        return None
    if is_first:
        found = matching.match(graph, var)
        plain = found.stages[0][0] if found else None
    else:
        plain = _as_convolution(data.levels, weights.levels, not is_flipped)
    if (
        not isinstance(plain, Convolution)
        or not is_static(*plain.kernel)
        or dtype_of(var) != dtype_of(left)
    ):
        return None
    if chooser.options.forced(node, plain.operator if is_first else "einsum") not in (
        None,
        *chooser.names("integer_product"),
    ):
        return None

    axis, shape = int(plain.transposed), dims_of(weights.levels)
    zeros = _along(constant(0) if weights.zero is None else weights.zero, shape, axis)
    scales = None if weights.scale is None else _along(weights.scale, shape, axis)
    if zeros is None or (scales is None) != (weights.scale is None):
        return None
    kinds = dtype_of(data.levels), dtype_of(weights.levels)
    is_offset = bool((zeros != (128 if kinds[1] == "uint8" else 0)).any())
    facts = Quantisation(*kinds, learned.ask(weights.levels, "is_small"), is_offset)
    problem = dataclasses.replace(plain, dtype="float32", channels_last=True, quantisation=facts)
    is_wanted = chooser.options.forced(node, problem.operator)
    if used_lanes(problem, chooser.machine) < _LEAST_LANES and not is_wanted:
        return None
    if math.prod(shape) // plain.out_channels * _BYTE_SPAN**2 >= 2**31:
        return None  # a sum could wrap around
    # The groups of a transposed convolution share each place along the axis.
    repeats = plain.out_channels // shape[axis]
    scales = None if scales is None else np.tile(scales, repeats)
    return _Layer(node, problem, data, weights.levels, np.tile(zeros, repeats), scales, is_first)


def _absorb_casts(graph: Graph, var: Var, layer: _Layer) -> Var:
    """The last of the casts, and of the sum with a bias, that follow the exact sums `var`."""

    def following(name: str, *dtypes: str) -> Var | None:
        user = graph.users[var][0] if graph.has_one_user(var) else None
        return (
            user
            if user is not None and graph.op(user) == name and dtype_of(user) in dtypes
            else None
        )

    if layer.data.scale is not None or layer.scales is not None:
        return var
    while (cast := following("astype", "int32", "int64")) is not None:
        var = cast
    if (total := following("add", "int32")) is not None:
        shape, axis = [1] * var.ty.ndim, 1 if layer.is_first else -1
        shape[axis] = layer.problem.out_channels
        bias = next((x for x in graph.value(total).args if not x.same_as(var)), var)
        padded = [1] * (var.ty.ndim - bias.ty.ndim) + dims_of(bias) if has_shape(bias) else []
        if not bias.same_as(var) and is_static(*padded) and padded == shape:
            var, layer.bias = total, bias
    cast = following("astype", "float32")
    return var if cast is None else cast


def _emit(bb: relax.BlockBuilder, layer: _Layer, var: Var) -> Expr:
    data, dims, rank, plain = layer.data.levels, dims_of(var), var.ty.ndim, layer.problem
    if layer.is_first:
        data = bb.emit(relax.op.permute_dims(data, channels_last.to_last(rank)))
        dims = [dims[axis] for axis in channels_last.to_last(rank)]
    weights = reshape(layer.weights, list(plain.inputs[1].shape))
    zero = constant(0, dtype_of(data)) if layer.data.zero is None else layer.data.zero
    bias = constant(np.zeros(plain.out_channels, np.int32)) if layer.bias is None else layer.bias
    tables = (
        _with_spares(bb, x, plain.out_channels) for x in (constant(layer.zeros, "int32"), bias)
    )
    tensors = [data, weights, bb.normalize(reshape(zero, [])), *tables, weights]
    dtype = "float32" if dtype_of(var) == "float32" else "int32"
    result = channels_last.emit(
        bb, dataclasses.replace(layer.problem, output_dtype=dtype), tensors, dims, layer.node
    )
    if (unit := _unit(bb, layer)) is not None:
        result = bb.emit(relax.op.multiply(result, unit))
    if dtype != dtype_of(var):
        result = bb.emit(relax.op.astype(result, dtype_of(var)))
    return relax.op.permute_dims(result, channels_last.to_first(rank)) if layer.is_first else result


def _with_spares(bb: relax.BlockBuilder, table: Expr, channels: int) -> Expr:
    if (value := value_of(table)) is not None:
        return constant(np.pad(value.reshape(-1), (0, SPARE_CHANNELS)))
    return bb.emit(relax.op.nn.pad(reshape(table, [channels]), [0, SPARE_CHANNELS]))


def _unit(bb: relax.BlockBuilder, layer: _Layer) -> Expr | None:
    """What a 1 in the sums stands for."""
    scale = None if layer.data.scale is None else bb.normalize(reshape(layer.data.scale, []))
    if layer.scales is None:
        return scale
    if scale is None or (value := value_of(scale)) is not None:
        return constant(layer.scales * (1 if scale is None else value), "float32")
    return bb.emit(relax.op.multiply(scale, constant(layer.scales)))
