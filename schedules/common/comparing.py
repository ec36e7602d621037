"""The order in which keys are sorted."""

from tvm import tirx

from tvm_ext.schedules.dsl.builder import Builder, Memory, element_type
from tvm_ext.schedules.dsl.index import Expr, Index


def is_less(k: Builder, keys: Memory, a: Index, b: Index, width: Index) -> Expr:
    """1 or 0. NaN comes after every number."""
    result = k.variable(0)
    for step in k.loop(width):
        x, y = (k.let(keys[start + width - 1 - step]) for start in (a, b))
        verdict = tirx.Select(x < y, k.index(1), tirx.Select(y < x, k.index(0), result.value))
        if "float" in element_type(x):
            verdict = tirx.Select(tirx.isnan(y), k.index(1), verdict)
            if_nan = tirx.Select(tirx.isnan(y), result.value, k.index(0))
            verdict = tirx.Select(tirx.isnan(x), if_nan, verdict)
        result.set(verdict)
    return result.value
