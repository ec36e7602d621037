"""What PyTorch's kernels refuse, and its decompositions of them let pass."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tvm_ext.dynamo.operators.registry import aten
from tvm_ext.dynamo.writer import Unsupported


def require(holds: Tensor, message: str) -> None:
    aten._assert_async.msg(holds.all(), message)


def _probabilities(x: Tensor, *_: Any, **named: Any) -> None:
    require((x >= 0) & (x <= 1), "a probability is not between 0 and 1")


def _cross_entropy(x: Tensor, target: Tensor, *_: Any, **named: Any) -> None:
    _probabilities(x)
    _probabilities(target)


def _slices(x: Tensor, axis: int, indices: Tensor, source: Tensor, **named: Any) -> None:
    if x.ndim and source.ndim:
        axis %= x.ndim
        if list(source.shape) != [*x.shape[:axis], indices.numel(), *x.shape[axis + 1 :]]:
            raise Unsupported("it writes slices of the wrong shape")
    require(indices >= 0, "an index is negative")


_CHECKS: dict[Any, Any] = {
    aten.bernoulli.default: _probabilities,
    aten.binary_cross_entropy.default: _cross_entropy,
    aten.index_add.default: _slices,
    aten.index_copy.default: _slices,
}


def checked(target: Any, decomposition: Callable[..., Any]) -> Callable[..., Any]:
    def both(*arguments: Any, **named: Any) -> Any:
        _CHECKS[target](*arguments, **named)
        return decomposition(*arguments, **named)

    return both if target in _CHECKS else decomposition
