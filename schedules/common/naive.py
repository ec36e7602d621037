"""Each operator's definition as a plain loop nest, for any target's default schedule.

They cover every form, fuse nothing and are slow. Forcing one tells a kernel's fault from a model's.
"""

import functools
import operator

from tvm import te, tirx

from tvm_ext.problems import (
    Contraction,
    Convolution,
    Primitive,
    Problem,
    TensorSpec,
    accumulator_dtype,
)
from tvm_ext.schedules.dsl.index import Expr, Index, as_expr, maximum


class Placeholders:
    """TE tensors for a problem's inputs, sharing one variable for each symbolic size."""

    def __init__(self, problem: Problem) -> None:
        self._symbols: dict[str, tirx.Var] = {}
        self.inputs = [te.placeholder(self.shape(spec), spec.dtype) for spec in problem.inputs]

    def shape(self, spec: TensorSpec) -> list[Index]:
        return [
            as_expr(size)
            if isinstance(size, int)
            else self._symbols.setdefault(size, te.var(size, "int64"))
            for size in spec.shape
        ]

    def function(self, sums: te.Tensor, dtype: str) -> tirx.PrimFunc:
        result = sums
        if sums.dtype != dtype:
            result = te.compute(sums.shape, lambda *index: sums[index].astype(dtype))
        return te.create_prim_func([*self.inputs, result], "int64")


def convolution(problem: Convolution) -> tirx.PrimFunc:
    tensors, dtype = Placeholders(problem), accumulator_dtype(problem.dtype)
    data, weights = tensors.inputs
    source = te.reduce_axis((0, as_expr(problem.group_inputs)), "source")
    taps = [te.reduce_axis((0, size), "tap") for size in weights.shape[2:]]

    def element(*index: Expr) -> Expr:
        batch, channel, *place = index
        first = channel // problem.group_outputs * problem.group_inputs
        reads, conditions = [], []
        for axis, (at, tap) in enumerate(zip(place, taps)):
            reach = tap * problem.dilations[axis] - problem.pads[axis]
            stride = problem.strides[axis]
            read = (at - reach) // stride if problem.transposed else at * stride + reach
            conditions += [read >= 0, read < data.shape[2 + axis]]
            if problem.transposed:
                conditions.append(tirx.EQ((at - reach) % stride, as_expr(0)))
            reads.append(read)
        pair = (
            (first + source, channel % problem.group_outputs)
            if problem.transposed
            else (channel, source)
        )
        term = data[(batch, first + source, *reads)].astype(dtype) * weights[(*pair, *taps)].astype(
            dtype
        )
        return te.sum(
            tirx.if_then_else(tirx.all(*conditions), term, tirx.const(0, dtype)), [source, *taps]
        )

    return tensors.function(te.compute(tensors.shape(problem.output), element), problem.dtype)


def contraction(problem: Contraction) -> tirx.PrimFunc:
    tensors, dtype = Placeholders(problem), accumulator_dtype(problem.dtype)
    sizes = dict(
        zip(problem.sizes, tensors.shape(TensorSpec(tuple(problem.sizes.values()), dtype)))
    )
    # A reduction of no turns would never run its initial store, so each takes at least one.
    summed = {
        label: te.reduce_axis((0, maximum(size, 1)), "sum")
        for label, size in sizes.items()
        if label not in problem.result
    }

    def element(*index: Expr) -> Expr:
        place = dict(zip(problem.result, index)) | summed
        factors = (
            tensor[tuple(place[label] for label in term)].astype(dtype)
            for tensor, term in zip(tensors.inputs, problem.terms)
        )
        term = functools.reduce(operator.mul, factors)
        if not summed:
            return term
        exists = tirx.all(*(axis.var < sizes[label] for label, axis in summed.items()))
        return te.sum(tirx.if_then_else(exists, term, tirx.const(0, dtype)), list(summed.values()))

    return tensors.function(te.compute(tensors.shape(problem.output), element), problem.dtype)


def filter_gradient(problem: Primitive) -> tirx.PrimFunc:
    tensors = Placeholders(problem)
    small, large = tensors.inputs
    sizes = [small.shape[0], *small.shape[2:]]
    image, *place = summed = [te.reduce_axis((0, maximum(size, 1)), "sum") for size in sizes]
    rows, columns, *_ = problem.output.shape

    def element(*index: Expr) -> Expr:
        row, column, *taps = index
        axes = zip(place, taps, problem["strides"], problem["dilations"], problem["pads"])
        reads = [at * stride + tap * step - pad for at, tap, stride, step, pad in axes]
        exists = [axis.var < size for axis, size in zip(summed, sizes)]
        exists += [(at >= 0) & (at < size) for at, size in zip(reads, large.shape[2:])]
        channel = row // (rows // problem["groups"]) * columns + column
        term = small[(image, row, *place)] * large[(image, channel, *reads)]
        return te.sum(
            tirx.if_then_else(tirx.all(*exists), term, tirx.const(0, small.dtype)), summed
        )

    return tensors.function(te.compute(tensors.shape(problem.output), element), small.dtype)
