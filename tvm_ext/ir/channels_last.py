"""How a convolution with its channels last stands in a graph: as a primitive, matched later."""

import dataclasses
from collections.abc import Sequence

from tvm import relax

from tvm_ext.ir import primitives
from tvm_ext.ir.signature import HALVES
from tvm_ext.ir.tensors import Dim, Expr, SizeNames, dims_of, dtype_of, emit_named
from tvm_ext.problems import Convolution, Quantisation

_OPERATOR = "channels_last"
_GEOMETRY = ("transposed", "groups", "strides", "dilations", "pads", "exact")


def to_last(rank: int) -> tuple[int, ...]:
    """The order of a transpose from channels first to channels last."""
    return (0, *range(2, rank), 1)


def to_first(rank: int) -> tuple[int, ...]:
    return (0, rank - 1, *range(1, rank - 1))


def emit(
    bb: relax.BlockBuilder,
    problem: Convolution,
    tensors: Sequence[Expr],
    dims: Sequence[Dim],
    node: str,
) -> Expr:
    """`tensors` are the problem's inputs, and `dims` the shape of its result."""
    geometry = {name: getattr(problem, name) for name in _GEOMETRY}
    levels = problem.quantisation and dataclasses.astuple(problem.quantisation)
    call = primitives.call(
        bb, _OPERATOR, tensors, dims, problem.output.dtype, levels=levels, **geometry
    )
    return emit_named(bb, call, node)


def is_layer(value: Expr) -> bool:
    parsed = primitives.parse(value)
    return parsed is not None and parsed[0] == _OPERATOR


def problem_of(call: Expr, names: SizeNames) -> Convolution:
    """The inverse of `emit`."""
    parsed = primitives.parse(call)
    assert parsed is not None
    parameters, (data, weights) = dict(parsed[1]), list(call.args)[1:3]
    batch, *in_size, in_channels = names.shape(dims_of(data))
    _, *out_size, out_channels = names.shape(dims_of(call))
    return Convolution(
        batch=batch,
        in_channels=int(in_channels),
        out_channels=int(out_channels),
        in_size=tuple(in_size),
        out_size=tuple(out_size),
        kernel=tuple(dims_of(weights)[2:]),
        dtype="float32",
        weights_dtype=dtype_of(weights) if dtype_of(weights) in HALVES else "",
        output_dtype="" if dtype_of(call) == "float32" else dtype_of(call),
        channels_last=True,
        quantisation=parameters["levels"] and Quantisation(*parameters["levels"]),
        **{name: parameters[name] for name in _GEOMETRY},
    )
