"""Hides some functions from PyTorch's tracing, which would break them into small operators."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd import forward_ad
from torch.nn import functional

from tvm_ext.dynamo.writer import Unsupported

_LIBRARY = torch.library.Library("tvm_ext", "DEF")


def _operator(schema: str, function: Callable[..., Tensor]) -> Any:
    """On the tracer's fake tensors, PyTorch's own function gives the result's shape and strides."""
    name = _LIBRARY.define(f"{schema} -> Tensor")
    _LIBRARY.impl(name, function, "CPU")
    torch.library.register_fake(f"tvm_ext::{name}", function, lib=_LIBRARY)
    return getattr(torch.ops.tvm_ext, name).default


def _cross_entropy(
    scores: Tensor, labels: Tensor, weight: Tensor | None, ignore: int, how: str, smoothing: float
) -> Tensor:
    return functional.cross_entropy(scores, labels, weight, None, ignore, None, how, smoothing)


def _interpolate(x: Tensor, size: Any, scale: Any, mode: str, corners: bool | None) -> Tensor:
    return functional.interpolate(x, size, scale, mode, corners)


EINSUM = _operator("einsum(str equation, Tensor[] operands)", torch.einsum)
CROSS_ENTROPY = _operator(
    "cross_entropy(Tensor scores, Tensor labels, Tensor? weight, int ignore, str how,"
    " float smoothing)",
    _cross_entropy,
)
INTERPOLATE = _operator(
    "interpolate(Tensor x, SymInt[]? size, float[]? scale, str mode, bool? corners)", _interpolate
)


def _is_plain_call(*operands: Tensor | None) -> bool:
    """Our operators have no rules for autocast, for batching or for derivatives."""
    return not (
        torch.is_autocast_enabled("cpu")
        or torch._C._are_functorch_transforms_active()
        or has_tangents()
        or (torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in operands))
    )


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
    if _may_be_view(equation) or not _is_plain_call(*operands):
        return torch.einsum(*arguments)
    return EINSUM(equation, operands)


def _whole_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    if size_average is not None or reduce is not None:  # the older way to choose a reduction
        reduction = "none" if reduce is False else "sum" if size_average is False else "mean"
    whole = CROSS_ENTROPY if _is_plain_call(input, target, weight) else _cross_entropy
    return whole(input, target, weight, ignore_index, reduction, label_smoothing)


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
    has_converter = "linear" in mode or (mode == "nearest" and scales)
    if is_plain and is_whole and has_converter and _is_plain_call(input):
        return INTERPOLATE(input, sizes, scales, mode, align_corners)
    if scales and not is_whole and not recompute_scale_factor:
        _refuse_shortcuts(input.shape[2:], scales)
    return functional.interpolate(
        input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias
    )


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
}


def protected(module: fx.GraphModule) -> fx.GraphModule:
    """A copy, since the module itself runs if we cannot compile it."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for node in graph.nodes:
        _refuse_if_traced_otherwise(node)
        if node.op == "call_function" and node.target in _REPLACEMENTS:
            node.target = _REPLACEMENTS[node.target]
    return fx.GraphModule(module, graph)
