"""The primitives that have one implementation for every target."""

from tvm import tirx

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Primitive
from tvm_ext.schedules.cpu import bounds as cpu_bounds
from tvm_ext.schedules.dsl.kernel import Choice
from tvm_ext.schedules.gpu import bounds as gpu_bounds
from tvm_ext.schedules.portable import boxes, determinant, lines, noise, scattering, sorting
from tvm_ext.strategies.table import Implementation


def _bounds(problem: Primitive, machine: Machine, choice: Choice) -> tirx.PrimFunc:
    build = gpu_bounds.build if machine.is_gpu else cpu_bounds.build
    indices, data = problem.inputs
    return build(indices, data, problem["axes"], problem["node"], machine)


_KERNELS = {
    "bits": scattering.bits,
    "bounds": _bounds,
    "compact": scattering.compact,
    "determinant": determinant.build,
    "fold": lines.fold,
    "locate": lines.locate,
    "noise": noise.build,
    "scan": lines.scan,
    "scatter": scattering.scatter,
    "sort": sorting.build,
    "suppress": boxes.suppress,
}
IMPLEMENTATIONS = [
    Implementation(operator, "portable", build, target_kind="any", priority=10)
    for operator, build in _KERNELS.items()
]
