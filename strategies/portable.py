"""Primitives with one implementation for each kind of target, and nothing to tune."""

from tvm_ext.schedules.cpu import bounds as cpu_bounds
from tvm_ext.schedules.gpu import bounds as gpu_bounds
from tvm_ext.schedules.portable import (
    boxes,
    determinant,
    extremes,
    lines,
    noise,
    padding,
    scattering,
    sorting,
    window,
)
from tvm_ext.strategies.table import Implementation

_KERNELS = {
    "cut": window.cut,
    "bits": scattering.bits,
    "compact": scattering.compact,
    "determinant": determinant.build,
    "extremes": extremes.of_parts,
    "fold": lines.fold,
    "locate": lines.locate,
    "noise": noise.build,
    "pad": padding.build,
    "scan": lines.scan,
    "scatter": scattering.scatter,
    "sort": sorting.build,
    "spread": extremes.spread,
    "suppress": boxes.suppress,
    "window": window.join,
}
IMPLEMENTATIONS = [
    Implementation(operator, "portable", build, target_kind="any", priority=10)
    for operator, build in _KERNELS.items()
]
IMPLEMENTATIONS += [
    Implementation("bounds", "serial", cpu_bounds.build, priority=10),
    Implementation("bounds", "block", gpu_bounds.build, target_kind="gpu", priority=10),
]
