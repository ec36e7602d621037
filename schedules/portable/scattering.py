"""Kernels that copy: to where the data says, or into another type."""

import operator
from collections.abc import Callable

from tvm import tirx

from tvm_ext.hardware.machine import Machine, item_bytes
from tvm_ext.problems import Primitive
from tvm_ext.schedules.common import elementwise
from tvm_ext.schedules.dsl.builder import cast
from tvm_ext.schedules.dsl.index import Expr, product
from tvm_ext.schedules.dsl.kernel import Choice
from tvm_ext.schedules.gpu.builder import builder_for


def _combination(name: str, dtype: str) -> Callable[[Expr, Expr], Expr]:
    if dtype == "bool":
        name = {"add": "max", "mul": "min"}.get(name, name)
    if name in ("max", "min"):
        is_float = "float" in dtype
        return elementwise.CHEAP[f"{name}imum"] if is_float else getattr(tirx, name)
    return {"add": operator.add, "mul": operator.mul, "update": lambda old, new: new}[name]


def scatter(problem: Primitive, machine: Machine, choice: Choice) -> tirx.PrimFunc:
    """From data [rows, width], valid row numbers [count] and updates [count, width].

    Updates apply in order, so the result does not depend on the number of threads.
    """
    k = builder_for(machine)
    data, places, updates = (k.parameter("input", spec) for spec in problem.inputs)
    output, (count, width) = k.parameter("output", problem.output), k.sizes(problem.inputs[2].shape)
    combine = _combination(problem["reduction"], problem.output.dtype)
    for at in k.each(product(k.sizes(problem.output.shape)), threaded=False):
        output[at] = data[at]

    def update(number: Expr, column: Expr) -> None:
        at = k.let(cast(places[number], k.index_dtype) * width + column)
        output[at] = combine(k.let(output[at]), k.let(updates[number * width + column]))

    if not machine.is_gpu:
        for number, column in k.grid([count, width]):
            update(number, column)
    elif problem["reduction"] == "update":
        # ONNX forbids two updates of one element here.
        for item in k.each(count * width):
            update(*k.unravel(item, [count, width]))
    else:
        for column in k.each(width):
            for number in k.loop(count):
                update(number, column)
    return k.finish()


def compact(problem: Primitive, machine: Machine, choice: Choice) -> tirx.PrimFunc:
    """From the running count of set flags to the position of each."""
    k, (spec,) = builder_for(machine), problem.inputs
    running, output = k.parameter("running", spec), k.parameter("positions", problem.output)
    for at in k.each(k.size(spec.shape[0]), threaded=False):
        at = k.index(at)
        before = tirx.if_then_else(at > 0, running[at - 1], tirx.const(0, spec.dtype))
        for _ in k.when(before < running[at]):
            output[cast(before, k.index_dtype)] = at
    return k.finish()


def bits(problem: Primitive, machine: Machine, choice: Choice) -> tirx.PrimFunc:
    """Copies a tensor's bytes to one of another type."""
    k, (spec,) = builder_for(machine), problem.inputs
    word = f"uint{8 * item_bytes(spec.dtype)}"
    source, output = k.parameter("data", spec, word), k.parameter("output", problem.output, word)
    for at in k.each(product(k.sizes(spec.shape)), threaded=False):
        output[at] = source[at]
    return k.finish()
