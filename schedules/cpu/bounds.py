"""Copies indices, counting negative ones from the end, and raises on one that is out of range."""

from tvm import tirx

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Primitive
from tvm_ext.schedules.dsl.builder import Builder, cast
from tvm_ext.schedules.dsl.failure import bad_index, fail
from tvm_ext.schedules.dsl.index import as_expr, product
from tvm_ext.schedules.dsl.kernel import Choice


def build(problem: Primitive, machine: Machine, choice: Choice) -> tirx.PrimFunc:
    """Successive indices belong to each of the data's `axes` in turn. The data is not read.

    Static `sizes` of those axes take its place. The node's name comes as a tensor, so that
    like nodes share the kernel.
    """
    k, (indices, data, name), axes = Builder(), problem.inputs, problem["axes"]
    source = k.parameter("indices", indices)
    k.parameter("data", data)
    node, output = k.parameter("name", name), k.parameter("output", indices)
    for group in k.loop(product(k.sizes(indices.shape)) // len(axes)):
        for n, own in enumerate(problem["sizes"] or [data.shape[axis] for axis in axes]):
            at, size = group * len(axes) + n, as_expr(k.size(own))
            index = k.let(cast(source[at], "int64"))
            for _ in k.when((index < -size) | (index >= size)):
                fail(k, bad_index(node, index, size))
            output[at] = tirx.Select(index < 0, index + size, index)
    return k.finish()
