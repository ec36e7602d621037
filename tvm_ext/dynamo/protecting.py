"""Hides some functions from PyTorch's tracing, which would break them into small operators."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._decomp import decomposition_table
from torch.autograd import forward_ad
from torch.nn import functional

from tvm_ext.dynamo import bags, heads
from tvm_ext.dynamo import opaque_operators as opaque
from tvm_ext.dynamo.writer import Unsupported, is_same


def _is_plain_call() -> bool:
    """Our operators have no rules for batching, or for derivatives in forward mode."""
    return not (torch._C._are_functorch_transforms_active() or has_tangents())


def _is_trained(*operands: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in operands)


def _as_autocast(x: Any) -> Any:
    """PyTorch computes a loss in float32 under autocast, which does not know our operators."""
    is_half = x is not None and x.dtype in (torch.float16, torch.bfloat16)
    return x.float() if is_half and torch.is_autocast_enabled("cpu") else x


def has_tangents() -> bool:
    """Whether forward-mode differentiation is on."""
    return bool(forward_ad._current_level >= 0)


def _may_be_view(equation: str) -> bool:
    """PyTorch gives a view of a single operand of which nothing is summed."""
    given, arrow, result = equation.partition("->")
    letters = [x for x in given if x.isalpha()]
    kept = set(result) if arrow else {x for x in letters if letters.count(x) == 1}
    return "," not in given and kept.issuperset(letters)


def _whole_einsum(*arguments: Any) -> Tensor:
    equation, *operands = arguments
    if not isinstance(equation, str):  # the form with lists of labels
        return torch.einsum(*arguments)
    operands = operands if torch.is_tensor(operands[0]) else list(operands[0])
    if _may_be_view(equation) or not _is_plain_call() or torch.is_autocast_enabled("cpu"):
        return torch.einsum(*arguments)
    if _is_trained(*operands) and not _has_plain_labels(equation, operands):
        return torch.einsum(*arguments)
    return opaque.EINSUM(equation, operands)


def _has_plain_labels(equation: str, operands: Sequence[Tensor]) -> bool:
    """No diagonal, no broadcasting and one type."""
    torch.einsum(equation, *operands)  # which refuses a wrong one
    terms, _ = opaque.spelt_out(equation, [x.ndim for x in operands])
    sizes = {label: size for term, x in zip(terms, operands) for label, size in zip(term, x.shape)}
    return all(
        len(set(term)) == len(term)
        and x.dtype == operands[0].dtype
        and not x.is_complex()
        and all(is_same(sizes[label], size) for label, size in zip(term, x.shape))
        for term, x in zip(terms, operands)
    )


def _whole_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    head: Sequence[Any] = (),
) -> Tensor:
    """`head` has the data, the weights and the bias of the product that the input comes from."""
    if size_average is not None or reduce is not None:  # the older way to choose a reduction
        reduction = "none" if reduce is False else "sum" if size_average is False else "mean"
    if not _is_plain_call() or _is_trained(weight):
        return opaque.cross_entropy(input, target, weight, ignore_index, reduction, label_smoothing)
    if head and _is_trained(*head) and heads.suits(head, target, weight, label_smoothing):
        return heads.loss(head, target, weight, ignore_index, reduction, label_smoothing)
    scores, target, weight = map(_as_autocast, (input, target, weight))
    return opaque.CROSS_ENTROPY(scores, target, weight, ignore_index, reduction, label_smoothing)


def _whole_interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    def per_axis(value: Any) -> list[Any] | None:
        if value is None:
            return None
        return list(value) if isinstance(value, list | tuple) else [value] * (input.ndim - 2)

    sizes, scales = per_axis(size), per_axis(scale_factor)
    is_plain = not (recompute_scale_factor or antialias) and input.is_floating_point()
    # With other factors, ONNX and PyTorch round a position in different ways.
    is_whole = all(isinstance(x, int | float) and x == int(x) for x in scales or ())
    is_linear = "linear" in mode and input.dtype != torch.float64  # ONNX has float32 positions
    has_converter = is_linear or (mode == "nearest" and scales)
    if is_plain and is_whole and has_converter and _is_plain_call():
        return opaque.INTERPOLATE(input, sizes, scales, mode, align_corners)
    if scales and not is_whole and not recompute_scale_factor:
        _refuse_shortcuts(input.shape[2:], scales)
    return functional.interpolate(
        input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias
    )


def _grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: Any = None,
) -> Tensor:
    """In training it is spelt out, so that its gradient is made of operators that we have."""
    usual = functional.grid_sample(input, grid, mode, padding_mode, align_corners)
    if (
        not _is_trained(input, grid)
        or input.ndim != 4
        or input.dtype not in (torch.float32, torch.float64)
    ):
        return usual
    way = (
        ("bilinear", "nearest", "bicubic").index(mode),
        ("zeros", "border", "reflection").index(padding_mode),
    )
    return decomposition_table[torch.ops.aten.grid_sampler_2d.default](
        input, grid, *way, bool(align_corners)
    )


def _multilabel_margins(input: Tensor, *arguments: Any, **named: Any) -> Tensor:
    """Tracing gives a single row's loss an axis, before any decomposition of ours is asked."""
    loss = functional.multilabel_margin_loss(input, *arguments, **named)
    return loss.view(()) if input.ndim < 2 else loss


def _refuse_shortcuts(sizes: Sequence[Any], scales: Sequence[Any]) -> None:
    """Some eager kernels ignore the factor where a size stays or doubles. A traced one does not."""
    for size, scale in zip(sizes, scales):
        resized = torch.sym_int(size * scale)
        if any(scale != whole and resized == whole * size for whole in (1, 2)):
            raise Unsupported(f"it resizes {size} to {resized} by the inexact factor {scale}")


def _refuse_if_traced_otherwise(node: fx.Node) -> None:
    """Calls for which PyTorch's tracing does not do what eager does."""
    result, *given = (x.meta.get("example_value") for x in (node, *node.all_input_nodes))
    floats = {x.dtype for x in given if isinstance(x, Tensor) and x.is_floating_point()}
    if "out" in node.kwargs and len(floats) > 1:  # it converts where some operators raise
        raise Unsupported(f"{node.name} has an out= among tensors of different types")
    is_whole = isinstance(result, Tensor) and not result.is_floating_point()
    if node.target in (torch.linspace, torch.logspace) and is_whole:  # it rounds differently
        raise Unsupported(f"{node.name} spaces integers")


_REPLACEMENTS: dict[Any, Callable[..., Tensor]] = {
    torch.einsum: _whole_einsum,
    functional.cross_entropy: _whole_cross_entropy,
    functional.interpolate: _whole_interpolate,
    functional.grid_sample: _grid_sample,
    functional.embedding_bag: bags.embedding_bag,
    functional.multilabel_margin_loss: _multilabel_margins,
}


def protected(module: fx.GraphModule) -> fx.GraphModule:
    """A copy, since the module itself runs if we cannot compile it."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for node in list(graph.nodes):
        _refuse_if_traced_otherwise(node)
        if node.target is functional.cross_entropy and node.args:
            node.kwargs = {**node.kwargs, "head": heads.found(node)}
        if node.op == "call_function" and node.target in _REPLACEMENTS:
            node.target = _REPLACEMENTS[node.target]
    return fx.GraphModule(module, graph)
