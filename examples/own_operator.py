"""An operator of your own, with its kernel. docs/adding-an-operator.md explains it.

tvm-ext run MODEL --plugin examples/own_operator.py
"""

from tvm import tirx

import tvm_ext
from tvm_ext.frontend.onnx.node import Node, common_dtype
from tvm_ext.frontend.onnx.registry import operator
from tvm_ext.hardware.machine import Machine
from tvm_ext.ir import primitives
from tvm_ext.ir.tensors import Expr, dims_of
from tvm_ext.problems import Primitive
from tvm_ext.schedules.dsl.builder import constant
from tvm_ext.schedules.dsl.index import product
from tvm_ext.schedules.dsl.kernel import Choice
from tvm_ext.schedules.gpu.builder import builder_for
from tvm_ext.strategies import table


@operator("Emphasis", domain="example")
def emphasis(node: Node) -> Expr:
    """y[t] = x[t] - factor * x[t - 1], along the last axis."""
    data, factor = _signal(node), node.real("factor", 0.97)

    def element(index: list[Expr], x: Expr) -> Expr:
        *row, time = index
        return x[index] - tirx.if_then_else(time > 0, x[(*row, time - 1)] * factor, 0.0)

    return node.compute(dims_of(data), element, data)


@operator("Deemphasis", domain="example")
def deemphasis(node: Node) -> Expr:
    """y[t] = x[t] + factor * y[t - 1], along the last axis."""
    data, factor = _signal(node), node.real("factor", 0.97)
    return primitives.call(
        node.builder, "deemphasis", [data], dims_of(data), "float32", decay=factor
    )


def _signal(node: Node) -> Expr:
    data = node.required(0, "signal")
    common_dtype([data], ["float32"])
    if data.ty.ndim < 1:
        raise tvm_ext.Error("its signal needs an axis of time")
    return data


def build(problem: Primitive, machine: Machine, choice: Choice) -> tirx.PrimFunc:
    k = builder_for(machine)
    data = k.parameter("data", problem.inputs[0])
    output = k.parameter("output", problem.output)
    *rows, length = k.sizes(problem.output.shape)
    for row in k.each(product(rows)):
        last = k.variable(constant(0, "float32"))
        for time in k.loop(length):
            last.set(data[row * length + time] + last.value * problem["decay"])
            output[row * length + time] = last.value
    return k.finish()


table.declare("deemphasis")
tvm_ext.register(tvm_ext.Implementation("deemphasis", "rows", build, target_kind="any"))
