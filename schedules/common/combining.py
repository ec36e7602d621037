"""How the values along a line combine in a reduction or a running total."""

import math
import operator
from collections.abc import Callable

import numpy as np
from tvm import tirx

from tvm_ext.schedules.common import elementwise
from tvm_ext.schedules.dsl.index import Expr


def combination(name: str, dtype: str) -> tuple[Callable[[Expr, Expr], Expr], float]:
    """How two values combine, and the value that changes nothing. NaN always wins."""
    if name in ("sum", "prod"):
        return (operator.add, 0) if name == "sum" else (operator.mul, 1)
    if "float" in dtype:
        step = elementwise.CHEAP["maximum" if name == "max" else "minimum"]
        return step, -math.inf if name == "max" else math.inf
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return (tirx.max, low) if name == "max" else (tirx.min, high)
