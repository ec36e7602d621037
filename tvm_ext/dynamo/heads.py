"""A linear layer and its cross-entropy in training, whose logits neither pass stores."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from tvm_ext.dynamo import opaque_operators as opaque
from tvm_ext.dynamo.writer import is_same

# With fewer, the logits are small, and the forward kernel would store them anyway.
_FEWEST_CLASSES = 256
_RESHAPES = ("view", "reshape", "flatten", "contiguous", "float", "to")
_TURNS = ("transpose", "permute", "movedim")
_MEASURES = ("size", "dim")


def found(loss: fx.Node) -> tuple[Any, ...]:
    """The data, the weights and the bias of a layer whose logits only this loss reads, or nothing.

    Its rows may be sliced, and then reshaped or turned. The data is sliced likewise.
    """
    node, picks = loss.args[0], list[Any]()
    if _name(node) in _TURNS and _is_private(node) and _moves_classes_second(node):
        node = node.args[0]
    elif _value(node).ndim != 2:
        return ()
    while _is_private(node) and node.target is not functional.linear:
        if _name(node) in _RESHAPES and _keeps_rows(node, must_keep_shape=bool(picks)):
            node = node.args[0]
        elif node.target is operator.getitem and _slices_rows(node):
            node, picks = node.args[0], [node.args[1], *picks]
        else:
            return ()
    if not _is_private(node) or node.kwargs or _value(node.args[1]).ndim != 2:
        return ()
    data, weights, bias = [*node.args, None][:3]
    with loss.graph.inserting_before(node):  # later writes must miss it
        data = loss.graph.call_method("clone", (data,))
    with loss.graph.inserting_before(loss):
        for index in picks:
            data = loss.graph.call_function(operator.getitem, (data, index))
    return data, weights, bias


def _name(node: fx.Node) -> str:
    is_ours = (
        node.op == "call_method"
        or getattr(torch, getattr(node.target, "__name__", ""), 0) is node.target
    )
    return str(getattr(node.target, "__name__", node.target)) if is_ours and node.args else ""


def _value(node: fx.Node) -> Any:
    return node.meta["example_value"]


def _is_private(node: fx.Node) -> bool:
    return sum(_name(user) not in _MEASURES for user in node.users) == 1


def _keeps_rows(node: fx.Node, must_keep_shape: bool) -> bool:
    new, old = _value(node), _value(node.args[0])
    part = slice(None if must_keep_shape else -1, None)
    return new.dtype == old.dtype and is_same(new.shape[part], old.shape[part])


def _slices_rows(node: fx.Node) -> bool:
    index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
    if not all(isinstance(x, slice) or x is Ellipsis for x in index):
        return False
    spares_last = Ellipsis not in index and len(index) < _value(node).ndim
    return spares_last or index[-1] in (slice(None), Ellipsis)


def _moves_classes_second(node: fx.Node) -> bool:
    """Tried on a tensor whose sizes are all different."""
    rank, rest = _value(node).ndim, node.args[1:]
    if node.kwargs or node.all_input_nodes[1:]:
        return False
    turned = getattr(torch.empty(tuple(range(rank)), device="meta"), _name(node))(*rest)
    return rank > 2 and list(turned.shape) == [0, rank - 1, *range(1, rank - 1)]


def suits(head: Sequence[Any], labels: Tensor, weight: Tensor | None, smoothing: float) -> bool:
    data, weights, bias = head
    is_wide = data.dtype in (torch.float32, torch.float64) and not labels.is_floating_point()
    is_plain = (bias is None or bias.shape == weights.shape[:1]) and (
        weight is None or not smoothing
    )
    return is_wide and is_plain and weights.shape[0] >= _FEWEST_CLASSES and weights.shape[1] > 0


def loss(
    head: Sequence[Any],
    labels: Tensor,
    weight: Tensor | None,
    ignore: int,
    how: str,
    smoothing: float,
) -> Tensor:
    """Under autocast it stays in float32, which is quicker here."""
    (data, weights, bias), flat = head, labels.long().reshape(-1)
    with torch.autocast("cpu", enabled=False):
        each = _Losses.apply(
            data.reshape(-1, data.shape[-1]), weights, bias, flat, ignore, smoothing
        )
        counts = opaque.weights_of(flat, weight, ignore, data.dtype)
        each = each if weight is None else each * counts
        if how == "none":
            return each.view(labels.shape)
        return each.sum() / counts.sum() if how == "mean" else each.sum()


class _Losses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        data: Tensor,
        weights: Tensor,
        bias: Any,
        labels: Tensor,
        ignore: int,
        smoothing: float,
    ) -> Tensor:
        logits, counts = functional.linear(data, weights, bias), labels != ignore
        each = opaque.CROSS_ENTROPY(logits, labels, None, ignore, "none", 0.0)
        ctx.has_bias, ctx.smoothing, ctx.ignore = bias is not None, smoothing, ignore
        bias = weights.new_zeros(weights.shape[0]) if bias is None else bias
        own = (data * weights[labels * counts]).sum(1) + bias[labels * counts]
        ctx.save_for_backward(data, weights, bias, labels, each + own)
        if not smoothing:
            return each
        mean = (data * weights.mean(0)).sum(1) + bias.mean()
        return torch.where(counts, each + smoothing * (own - mean), 0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        *operands, labels, totals = ctx.saved_tensors
        given = torch.where(labels != ctx.ignore, gradient, 0)
        data, weights, bias = GRADIENTS(*operands, labels, totals, given, ctx.smoothing)
        return data, weights, bias if ctx.has_bias else None, None, None, None


def _gradients(data: Tensor, weights: Tensor, bias: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    (labels, totals, given, smoothing), classes = rest, weights.shape[0]
    shares = (functional.linear(data, weights, bias) - totals[:, None]).clamp(max=0).exp()
    wanted = (torch.arange(classes) == labels[:, None]).to(data.dtype) * (1 - smoothing)
    slopes = (shares - wanted - smoothing / classes) * given[:, None]
    return slopes @ weights, slopes.T @ data, slopes.sum(0)


GRADIENTS = opaque.defined(
    "head_gradients(Tensor data, Tensor weights, Tensor bias, Tensor labels, Tensor totals,"
    " Tensor given, float smoothing) -> (Tensor, Tensor, Tensor)",
    _gradients,
)
