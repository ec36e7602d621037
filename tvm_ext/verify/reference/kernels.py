"""One kernel's problem in NumPy and float64, with arguments on which it is well conditioned."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import opt_einsum

from tvm_ext import problems
from tvm_ext.ir.signature import dtype_called
from tvm_ext.problems import Elementwise, Problem, TensorSpec
from tvm_ext.verify.reference import operators

Array = np.ndarray

_IGNORED_EVERY = 10
_erf = np.vectorize(math.erf, [np.float64])
_STEPS: dict[str, Callable[..., Array]] = {
    **{name: getattr(np, name) for name in ("add", "subtract", "multiply", "divide", "negative")},
    **{name: getattr(np, name) for name in ("maximum", "minimum", "abs", "exp", "tanh")},
    **{name: getattr(np, name) for name in ("sin", "cos", "round")},
    "relu": lambda x: np.maximum(x, 0),
    "leakyrelu": lambda x, slope: np.where(x < 0, x * slope, x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "erf": _erf,
    "gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
}


def arguments(problem: Problem, shape: Callable[[TensorSpec], list[int]]) -> list[Array]:
    """The problem's inputs, then its epilogue's operands."""
    random, arrays = np.random.default_rng(0), []
    loss = getattr(problem, "loss", problem)
    first = getattr(
        problem, "logits", problem.scores if isinstance(problem, problems.Attention) else problem
    )
    outputs = math.prod(shape(first.output))
    terms = math.prod(shape(TensorSpec(first.work, ""))) / 2 / max(1, outputs)
    terms = 1 if isinstance(problem, problems.Loss) else terms
    for n, spec in enumerate([*problem.inputs, *problems.operands(problem)]):
        values: Array
        if isinstance(loss, problems.Loss) and "float" not in spec.dtype:
            values = random.integers(0, shape(loss.scores)[1], shape(spec))
            if loss.ignore_index is not None:
                values.ravel()[1::_IGNORED_EVERY] = loss.ignore_index
        elif "float" not in spec.dtype:
            values = random.integers(0, 4, shape(spec))
        elif n > 1 or outputs == 1:
            # A divisor near zero, or a lone sum that cancels, would magnify rounding.
            values = random.uniform(0.5, 1.5, shape(spec)) / (terms if n == 0 else 1)
        else:
            values = random.standard_normal(shape(spec)) / (math.sqrt(max(1, terms)) if n else 1)
        arrays.append(np.asarray(values).astype(dtype_called(spec.dtype)))
    if isinstance(problem, problems.Convolution) and problem.quantisation:
        _as_the_levels_say(problem.quantisation, arrays)
    return arrays


def _as_the_levels_say(levels: problems.Quantisation, arrays: list[Array]) -> None:
    middle = 128 if levels.weights == "uint8" else 0
    arrays[1] = arrays[5] = (arrays[1].astype(np.int64) + middle - 2).astype(levels.weights)
    arrays[3] = arrays[3] * levels.weights_offset + np.int32(middle)


def evaluate(problem: Problem, arrays: Sequence[Array], shape: Sequence[int]) -> Array:
    """The output, of `shape`."""
    wide = [x.astype(np.float64 if "float" in x.dtype.name else np.int64) for x in arrays]
    inputs, extras = wide[: len(problem.inputs)], wide[len(problem.inputs) :]
    with np.errstate(all="ignore"):
        result = np.reshape(_compute(problem, inputs, shape), shape)
        result = _apply(getattr(problem, "epilogue", Elementwise()), result, extras)
        return np.asarray(result).astype(dtype_called(problem.output.dtype))


def _compute(problem: Problem, inputs: Sequence[Array], shape: Sequence[int]) -> Array:
    if isinstance(problem, problems.Convolution) and problem.channels_last:
        return _channels_last(problem, inputs, shape)
    if isinstance(problem, problems.Convolution):
        return _convolution(problem, _apply(problem.prologue, inputs[0]), inputs[1], shape)
    if isinstance(problem, problems.Contraction):
        return _contraction(problem, inputs)
    if isinstance(problem, problems.Normalisation):
        axes = tuple(range(problem.axis, getattr(problem, "end", len(shape))))
        is_centred = not isinstance(problem, problems.RootMeanSquare)
        terms = inputs[0] - is_centred * inputs[0].mean(axes, keepdims=True)
        return np.asarray(terms / np.sqrt((terms**2).mean(axes, keepdims=True) + problem.epsilon))
    if isinstance(problem, problems.Attention):
        scores = _apply(
            problem.scores.epilogue, _contraction(problem.scores, inputs[:2]), inputs[2:-1]
        )
        logs = operators.log_softmax(scores, problem.scores.result.index(problem.key))
        shares = np.where(np.isnan(logs) & problem.zeroes_nan, 0, np.exp(logs))
        return _contraction(problem.mixing, [shares, inputs[-1]])
    if isinstance(problem, problems.LinearLoss):
        program = problem.logits.epilogue
        logits = _apply(program, _contraction(problem.logits, inputs[:2]), inputs[2:])
        return _compute(problem.loss, [logits, *inputs[2 + len(program.operands) :]], shape)
    if isinstance(problem, problems.Softmax):
        logs = operators.log_softmax(inputs[0], problem.axis)
        return logs if problem.log else np.exp(logs)
    assert isinstance(problem, problems.Loss), f"{problem.operator} has no reference"
    scores = operators.log_softmax(inputs[0]) if problem.from_logits else inputs[0]
    return operators.negative_log_likelihood(
        scores, *inputs[1:], ignore_index=problem.ignore_index, reduction=problem.reduction
    )


def _channels_last(
    plain: problems.Convolution, inputs: Sequence[Array], shape: Sequence[int]
) -> Array:
    (data, weights, *tables), bias = inputs, np.zeros(())
    if tables:
        zeros, bias = (x[: plain.out_channels] for x in tables[1:3])
        if plain.transposed:
            zeros = np.repeat(zeros.reshape(plain.groups, -1), plain.group_inputs, 0)
        zeros = zeros.reshape(*zeros.shape, *[1] * (weights.ndim - zeros.ndim))
        data, weights = 1.0 * (data - tables[0]), 1.0 * (weights - zeros)
    first, data = [shape[0], shape[-1], *shape[1:-1]], _apply(plain.prologue, data)
    return np.moveaxis(_convolution(plain, np.moveaxis(data, -1, 1), weights, first), 1, -1) + bias


def _contraction(problem: problems.Contraction, inputs: Sequence[Array]) -> Array:
    kept = "".join(label for label in problem.result if label in "".join(problem.terms))
    result = opt_einsum.contract(f"{','.join(problem.terms)}->{kept}", *inputs)
    return np.expand_dims(result, [n for n, x in enumerate(problem.result) if x not in kept])


def _apply(program: Elementwise, value: Array, operands: Sequence[Array] = ()) -> Array:
    values = [value]
    for step in program.steps:
        sources = {"value": values, "operand": operands}
        args = (x if kind == "constant" else sources[kind][int(x)] for kind, x in step.args)
        values.append(_STEPS[step.op](*args))
    return values[-1]


def _convolution(
    problem: problems.Convolution, data: Array, weights: Array, shape: Sequence[int]
) -> Array:
    groups, result = problem.groups, np.zeros(shape)
    small, large = (data, result) if problem.transposed else (result, data)
    weights = weights.reshape(groups, -1, *weights.shape[1:])
    for tap in np.ndindex(*problem.kernel):
        near, far = [slice(None)] * 2, [slice(None)] * 2
        for axis, stride in enumerate(problem.strides):
            reach = tap[axis] * problem.dilations[axis] - problem.pads[axis]
            first = max(0, -(reach // stride))
            end = max(
                first, min(small.shape[2 + axis], -((reach - large.shape[2 + axis]) // stride))
            )
            near.append(slice(first, end))
            far.append(slice(first * stride + reach, end * stride + reach, stride))
        source, target = (near, far) if problem.transposed else (far, near)
        part, matrices = data[tuple(source)], weights[(..., *tap)]
        if part.size and result[tuple(target)].size:
            matrices = np.ascontiguousarray(
                matrices.swapaxes(1, 2) if problem.transposed else matrices
            )
            sums = matrices @ part.reshape(len(data), groups, problem.group_inputs, -1)
            result[tuple(target)] += sums.reshape(len(data), -1, *part.shape[2:])
    return result
