"""NLL and cross-entropy, with the forms that ONNX's operators lack."""

from typing import Any

import torch

from tvm_ext.dynamo import opaque_operators as opaque
from tvm_ext.dynamo.operators.registry import converts, working_type
from tvm_ext.dynamo.writer import Value, Writer

_REDUCTIONS = ("none", "mean", "sum")  # by ATen's number


class _Loss:
    """The operands with a batch, and in the type that the loss is computed in."""

    def __init__(self, w: Writer, scores: Value, labels: Value, weight: Value | None) -> None:
        self.w, self.dtype = w, working_type(scores.dtype)
        self.is_soft = labels.dtype.is_floating_point
        self.scores = w.number(scores, self.dtype)
        self.labels = w.number(labels, self.dtype if self.is_soft else torch.int64)
        self.weight = None if weight is None else w.number(weight, self.dtype)
        if scores.rank == 1:
            self.scores = w.reshape(self.scores, [1, *scores.shape])
            self.labels = w.reshape(self.labels, [1, *scores.shape] if self.is_soft else [1])
        self.classes, self.rank = scores.shape[min(1, scores.rank - 1)], max(2, scores.rank)

    def of_labels(self, kind: str, ignore: int, how: str) -> str:
        operands = self.scores, self.labels, self.weight
        return self.w.op(kind, *operands, ignore_index=ignore, reduction=how)

    def of_shares(self, shares: str) -> str:
        """Each position's loss, if the classes have these shares of its label."""
        w = self.w
        if self.weight:
            along = w.reshape(self.weight, [self.classes, *[1] * (self.rank - 2)])
            shares = w.op("Mul", shares, along)
        terms = w.op("Mul", w.op("LogSoftmax", self.scores, axis=1), shares)
        return w.op("Neg", w.op("ReduceSum", terms, w.vector([1]), keepdims=0))

    def total_weight(self, ignore: int) -> str:
        w, counts = self.w, self.number(1)
        is_ignored = w.op("Equal", self.labels, w.number(ignore))
        if self.weight:
            counts = w.op(
                "Gather", self.weight, w.op("Where", is_ignored, w.number(0), self.labels)
            )
        return w.op("ReduceSum", w.op("Where", is_ignored, self.number(0), counts), keepdims=0)

    def number(self, value: Any) -> str:
        return self.w.number(value, self.dtype)

    def finished(self, name: str, result: Any) -> str:
        return self.w.cast(self.w.reshape(name, result.shape), result.dtype)


@converts("nll_loss_forward nll_loss2d_forward")
def _nll(w: Writer, scores: Value, labels: Value, weight: Any, how: int, ignore: int) -> list[str]:
    loss = _Loss(w, scores, labels, weight)
    name = loss.of_labels("NegativeLogLikelihoodLoss", ignore, _REDUCTIONS[how])
    # The second result is what a mean divides by. Without a reduction, PyTorch gives 0 for a batch.
    total = loss.number(0) if how == 0 and scores.rank > 1 else loss.total_weight(ignore)
    return [loss.finished(name, w.result[0]), loss.finished(total, w.result[1])]


@converts(opaque.CROSS_ENTROPY)
def _cross_entropy(
    w: Writer, scores: Value, labels: Value, weight: Any, ignore: int, how: str, smoothing: float
) -> str:
    loss = _Loss(w, scores, labels, weight)
    if loss.is_soft:
        name = _soft(loss, how, smoothing)
    elif smoothing:
        name = _smoothed(loss, ignore, how, smoothing)
    else:
        name = loss.of_labels("SoftmaxCrossEntropyLoss", ignore, how)
    return loss.finished(name, w.result)


def _even_share(loss: _Loss, smoothing: float) -> str:
    return loss.w.op("Div", loss.number(smoothing), loss.number(loss.classes))


def _soft(loss: _Loss, how: str, smoothing: float) -> str:
    """The mean is over the positions, whatever the classes' weights."""
    w, shares = loss.w, loss.labels
    if smoothing:
        kept = w.op("Mul", shares, loss.number(1 - smoothing))
        shares = w.op("Add", kept, _even_share(loss, smoothing))
    each = loss.of_shares(shares)
    return each if how == "none" else w.op(f"Reduce{how.title()}", each, keepdims=0)


def _smoothed(loss: _Loss, ignore: int, how: str, smoothing: float) -> str:
    """The mean is over the weights of the labels that count, as without smoothing."""
    w, zero = loss.w, loss.number(0)
    is_ignored = w.op("Equal", loss.labels, w.number(ignore))
    sharp = loss.of_labels("SoftmaxCrossEntropyLoss", ignore, "none")
    even = w.op("Where", is_ignored, zero, loss.of_shares(_even_share(loss, smoothing)))
    each = w.op("Add", w.op("Mul", sharp, loss.number(1 - smoothing)), even)
    if how == "none":
        return each
    total = w.op("ReduceSum", each, keepdims=0)
    return total if how == "sum" else w.op("Div", total, loss.total_weight(ignore))
