"""Mends what TVM's CUDA code generator would print wrongly."""

import math

import numpy as np
import tvm_ffi
from tvm import tirx

from tvm_ext.schedules.dsl.index import Expr


def printable(func: tirx.PrimFunc) -> tirx.PrimFunc:
    return func.with_body(tvm_ffi.structural_map(func.body, (tirx.FloatImm, _exact)))


def _exact(number: tirx.FloatImm) -> Expr:
    """A float64 is printed with 15 decimal places, so one that needs more goes as its bits."""
    value = number.value
    if number.ty != "float64" or not math.isfinite(value) or float(f"{value:.15f}") == value:
        return number
    bits = tirx.const(int(np.float64(value).view(np.int64)), "int64")
    return tirx.call_pure_extern("float64", "__longlong_as_double", bits)
