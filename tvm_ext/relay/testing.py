"""`relay.testing`: random weights, and the types of an expression."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tvm_ext.errors import Error, choices
from tvm_ext.ir.signature import dtype_called
from tvm_ext.relay import missing, nd
from tvm_ext.relay.function import Function, IRModule, main_of

__all__ = ["create_workload", "init", "run_infer_type"]
__getattr__ = missing.refusing("relay.testing", __all__)

_FILLS = {"bias": 0, "beta": 0, "mean": 0, "gamma": 1, "var": 1}
_FACTORS = {"avg": (0.5, 0.5), "in": (0, 1), "out": (1, 0)}  # of the first two axes


class Xavier:
    """Fills an array in place, according to the end of its name, from NumPy's global generator."""

    def __init__(
        self, rnd_type: str = "uniform", factor_type: str = "avg", magnitude: float = 3
    ) -> None:
        if rnd_type != "uniform":
            raise Error(f"rnd_type can only be 'uniform', not {rnd_type!r}")
        if factor_type not in _FACTORS:
            raise Error(f"factor_type cannot be {factor_type!r}: {choices(factor_type, _FACTORS)}")
        self._shares, self._magnitude = _FACTORS[factor_type], magnitude

    def __call__(self, desc: str, arr: np.ndarray) -> None:
        ending = next((x for x in ("weight", *_FILLS) if desc.endswith(x)), None)
        if ending is None:
            raise Error(f"the name {desc!r} must end in one of weight, {', '.join(_FILLS)}")
        if ending in _FILLS:
            arr.fill(_FILLS[ending])
            return
        if arr.ndim < 2:
            raise Error(f"the weight {desc!r} must have at least two axes")
        channels = 1 if "depthwise" in desc else np.dot(self._shares, arr.shape[:2])
        bound = math.sqrt(self._magnitude / (channels * math.prod(arr.shape[2:])))
        arr[...] = np.random.uniform(-bound, bound, arr.shape)


def create_workload(
    net: Any, initializer: Callable[[str, np.ndarray], None] | None = None, seed: int = 0
) -> tuple[IRModule, dict[str, nd.NDArray]]:
    """The module, and initial values for all its parameters but `data`."""
    function, params = run_infer_type(main_of(net)), {}
    np.random.seed(seed)
    for var in (x for x in function.params if x.name_hint != "data"):
        values = np.zeros(var.checked_type.concrete_shape, dtype_called(var.checked_type.dtype))
        (initializer or Xavier())(var.name_hint, values)
        params[var.name_hint] = nd.array(values)
    return IRModule.from_expr(function), params


def run_infer_type(expr: Any) -> Any:
    """`expr`, whose parts now have their `checked_type`."""
    function: Function = main_of(expr)
    function.to_relax()
    return expr


init = missing.namespace("relay.testing.init", Xavier=Xavier, create_workload=create_workload)
