"""Operators that PyTorch's tracing keeps whole, and their gradients."""

import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from tvm_ext.dynamo import adjoints
from tvm_ext.ir import gradients

_LIBRARY = torch.library.Library("tvm_ext", "DEF")


def defined(
    schema: str, function: Callable[..., Any], backward: Callable[..., Any] | None = None
) -> Any:
    """On the tracer's fake tensors, `function` gives the result's shape and strides.

    `backward` takes the result's gradient, which arguments need one, and the arguments.
    """
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, function, "CPU")
    torch.library.register_fake(f"tvm_ext::{name}", function, lib=_LIBRARY)

    def keep(ctx: Any, inputs: Any, output: Any) -> None:
        # This only runs while tracing, where a copy costs nothing, and later writes miss it.
        ctx.arguments = tree_map_only(Tensor, Tensor.clone, inputs)

    def differentiate(ctx: Any, gradient: Tensor) -> Any:
        assert backward
        found = backward(gradient, ctx.needs_input_grad, *ctx.arguments)
        return (*found, *[None] * (len(ctx.arguments) - len(found)))

    if backward:
        torch.library.register_autograd(
            f"tvm_ext::{name}", differentiate, setup_context=keep, lib=_LIBRARY
        )
    return getattr(torch.ops.tvm_ext, name).default


def spelt_out(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """The terms and the result. PyTorch sums over an ellipsis that the result lacks."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    spare = "".join(x for x in string.ascii_letters if x not in equation)
    terms = given.split(",")
    counts = [rank - len(term.replace("...", "")) for rank, term in zip(ranks, terms)]
    if not arrow:
        result = "..." + "".join(sorted(x for x in given if x.isalpha() and given.count(x) == 1))
    letters = spare[: max(counts)]
    terms = [term.replace("...", letters[len(letters) - n :]) for term, n in zip(terms, counts)]
    return terms, result.replace("...", letters)


def _einsum_backward(
    gradient: Tensor, needs: Any, equation: str, operands: Sequence[Tensor]
) -> Any:
    terms, result = spelt_out(equation, [x.ndim for x in operands])

    def of(number: int, x: Tensor) -> Tensor:
        written, labels = gradients.of_operand(terms, result, number)
        others = [*operands[:number], *operands[number + 1 :]]
        found = EINSUM(written, [gradient, *others]) if others else torch.einsum(written, gradient)
        places = tuple(slice(None) if label in labels else None for label in terms[number])
        return found[places].expand(x.shape)

    return None, [of(n, x) if needs[1][n] else None for n, x in enumerate(operands)]


def cross_entropy(
    scores: Tensor, labels: Tensor, weight: Tensor | None, ignore: int, how: str, smoothing: float
) -> Tensor:
    return functional.cross_entropy(scores, labels, weight, None, ignore, None, how, smoothing)


def _shaped_cross_entropy(scores: Tensor, *rest: Any) -> Tensor:
    """Within a fake tensor's operator, PyTorch gives a symbolic batch of losses no axis."""
    result = cross_entropy(scores, *rest)
    is_lost = rest[3] == "none" and result.ndim < scores.ndim - 1
    return result.new_empty(scores.shape[0], *scores.shape[2:]) if is_lost else result


def weights_of(labels: Tensor, weight: Tensor | None, ignore: int, dtype: Any) -> Tensor:
    """What each position counts for in a mean."""
    counts = labels != ignore
    return counts.to(dtype) if weight is None else torch.where(counts, weight[labels * counts], 0)


def _cross_entropy_backward(
    gradient: Tensor, needs: Sequence[bool], scores: Tensor, labels: Tensor, *options: Any
) -> Any:
    """The loss is the sum of -shares * log(softmax), with the classes' shares of each label."""
    (weight, ignore, how, smoothing), axis = options, min(1, scores.ndim - 1)
    dtype, classes = torch.promote_types(scores.dtype, torch.float32), scores.shape[axis]
    along, x = [classes, *[1] * (scores.ndim - 2)], scores.to(dtype)
    weights = 1 if weight is None else weight.to(dtype).view(along)
    if labels.is_floating_point():
        shares = (labels.to(dtype) * (1 - smoothing) + smoothing / classes) * weights
        total = shares.sum(axis, keepdim=True)
        count = math.prod(total.shape)
    else:
        labels = labels.long().reshape(*scores.shape[:axis], 1, *scores.shape[axis + 1 :])
        own, counts = weights_of(labels, weight, ignore, dtype).to(dtype), labels != ignore
        shares = torch.where(torch.arange(classes).view(along) == labels, own * (1 - smoothing), 0)
        total, count = own, own.sum()
        if smoothing:
            even = counts.to(dtype) * smoothing / classes
            shares = shares + even * weights
            total = own * (1 - smoothing) + even * (classes if weight is None else weight.sum())
    factor = gradient.to(dtype).reshape(total.shape if how == "none" else ())
    factor = factor / count if how == "mean" else factor
    if not labels.is_floating_point():
        factor = torch.where(counts, factor, 0)
    of_labels = -factor * (1 - smoothing) * weights * x.log_softmax(axis) if needs[1] else None
    return ((x.softmax(axis) * total - shares) * factor).to(scores.dtype), of_labels


def _interpolate(x: Tensor, size: Any, scale: Any, mode: str, corners: bool | None) -> Tensor:
    return functional.interpolate(x, size, scale, mode, corners)


def _interpolate_backward(
    gradient: Tensor, _: Any, x: Tensor, size: Any, scale: Any, mode: str, corners: bool | None
) -> Any:
    for axis in range(2, x.ndim):
        if mode == "nearest":
            gradient = gradient.unflatten(axis, (x.shape[axis], int(scale[axis - 2]))).sum(axis + 1)
        else:
            gradient = adjoints.of_interpolation(gradient, axis, x.shape[axis], bool(corners))
    return (gradient,)


EINSUM = defined(
    "einsum(str equation, Tensor[] operands) -> Tensor", torch.einsum, _einsum_backward
)
CROSS_ENTROPY = defined(
    "cross_entropy(Tensor scores, Tensor labels, Tensor? weight, int ignore, str how,"
    " float smoothing) -> Tensor",
    _shaped_cross_entropy,
    _cross_entropy_backward,
)
INTERPOLATE = defined(
    "interpolate(Tensor x, SymInt[]? size, float[]? scale, str mode, bool? corners) -> Tensor",
    _interpolate,
    _interpolate_backward,
)
