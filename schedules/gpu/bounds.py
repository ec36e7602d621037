"""Copies indices, counting negative ones from the end, and raises on one that is out of range."""

from tvm import tirx

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Primitive
from tvm_ext.schedules.dsl import failure
from tvm_ext.schedules.dsl.builder import cast
from tvm_ext.schedules.dsl.index import Expr, Index, as_expr, product
from tvm_ext.schedules.dsl.kernel import Choice, Kernel
from tvm_ext.schedules.gpu import folding
from tvm_ext.schedules.gpu.builder import GpuBuilder
from tvm_ext.schedules.gpu.faults import Faults

_NONE = 2**31 - 1


def build(problem: Primitive, machine: Machine, choice: Choice) -> Kernel:
    """As the CPU's, it reports the first of several bad indices."""
    k, (indices, data, name) = GpuBuilder(machine), problem.inputs
    axes, node = problem["axes"], problem["node"]
    source = k.parameter("indices", indices)
    k.parameter("data", data)
    k.parameter("name", name)  # on the device, where the host cannot read it
    faults, output = Faults(k), k.parameter("output", indices)
    count, sizes = (
        k.let(product(k.sizes(indices.shape))),
        k.sizes(problem["sizes"] or [data.shape[n] for n in axes]),
    )

    def size_at(at: Expr) -> Expr:
        size = cast(as_expr(sizes[0]), "int64")
        for n, other in enumerate(sizes[1:], 1):
            size = tirx.Select(at % len(axes) == n, cast(as_expr(other), "int64"), size)
        return size

    def copy(at: Index) -> folding.State:
        """Gives the position if the index there is out of range."""
        index, size = k.let(cast(source[at], "int64")), k.let(size_at(at))
        # The run may go on before the fault is reported, so the index is made harmless.
        wrapped = tirx.Select(index < 0, index + size, index)
        output[at] = tirx.max(tirx.min(wrapped, size - 1), as_expr(0))
        return [tirx.Select((index < -size) | (index >= size), k.index(at), k.index(_NONE))]

    def report(_: Index, state: folding.State) -> None:
        (first,) = state
        faults.note(first < _NONE, failure.bad_index(node, source[first], size_at(first)))

    earliest = folding.of_values(k, k.index(_NONE), tirx.min)
    folding.fold(
        k, folding.split(k, machine, 1, count, k.threads), earliest, lambda _: copy, report
    )
    # No index is harmless on an empty axis.
    faults.raise_if_noted(at_once=product(sizes) < 1)
    return faults.kernel()
