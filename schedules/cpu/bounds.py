"""Copies indices, counting negative ones from the end, and raises on one that is out of range."""

from collections.abc import Sequence

from tvm import tirx

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import TensorSpec
from tvm_ext.schedules.dsl.builder import Builder, cast
from tvm_ext.schedules.dsl.failure import bad_index, fail
from tvm_ext.schedules.dsl.index import as_expr, product


def build(
    indices: TensorSpec, data: TensorSpec, axes: Sequence[int], node: str, machine: Machine
) -> tirx.PrimFunc:
    """Successive indices belong to each of the data's `axes` in turn. The data is not read."""
    k = Builder()
    source = k.parameter("indices", indices)
    k.parameter("data", data)
    output = k.parameter("output", indices)
    for group in k.loop(product(k.sizes(indices.shape)) // len(axes)):
        for n, axis in enumerate(axes):
            at, size = group * len(axes) + n, as_expr(k.size(data.shape[axis]))
            index = k.let(cast(source[at], "int64"))
            for _ in k.when((index < -size) | (index >= size)):
                fail(k, bad_index(node, index, size))
            output[at] = tirx.Select(index < 0, index + size, index)
    return k.finish()
