"""Adds an implementation from outside the package.

tvm-ext explain MODEL --plugin examples/own_implementation.py
"""

from collections.abc import Mapping
from typing import Any

from tvm import te, tirx

import tvm_ext


def objection(problem: Any, machine: Any) -> str | None:
    sizes = [size for spec in problem.inputs for size in spec.shape]
    if len(problem.terms) != 2 or "".join(problem.terms) != problem.result:
        return "it is not an outer product"
    return None if all(isinstance(size, int) for size in sizes) else "a size is symbolic"


def build(problem: Any, machine: Any, choice: Mapping[str, int]) -> tirx.PrimFunc:
    left, right = (te.placeholder(spec.shape, spec.dtype) for spec in problem.inputs)
    split = len(left.shape)
    product = te.compute(problem.output.shape, lambda *at: left[at[:split]] * right[at[split:]])
    return te.create_prim_func([left, right, product], "int64")


tvm_ext.register(tvm_ext.Implementation("einsum", "outer_product", build, condition=objection))
