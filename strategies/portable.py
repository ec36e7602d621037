"""Operators with one implementation for each kind of target, and nothing to tune."""

from tvm_ext.schedules.common import naive
from tvm_ext.schedules.cpu import bounds as cpu_bounds
from tvm_ext.schedules.cpu import caches
from tvm_ext.schedules.cpu import lines as cpu_lines
from tvm_ext.schedules.cpu import sorting as cpu_sorting
from tvm_ext.schedules.cpu.einsum import narrow
from tvm_ext.schedules.cpu.gradients import filters, head
from tvm_ext.schedules.gpu import bounds as gpu_bounds
from tvm_ext.schedules.gpu import column_normalisation
from tvm_ext.schedules.gpu import lines as gpu_lines
from tvm_ext.schedules.gpu import sorting as gpu_sorting
from tvm_ext.schedules.portable import (
    boxes,
    determinant,
    extremes,
    maps,
    noise,
    padding,
    scattering,
    window,
)
from tvm_ext.strategies.table import Implementation

_KERNELS = {
    "cut": window.cut,
    "bits": scattering.bits,
    "compact": scattering.compact,
    "determinant": determinant.build,
    "extremes": extremes.of_parts,
    "noise": noise.build,
    "pad": padding.build,
    "scatter": scattering.scatter,
    "spread": extremes.spread,
    "suppress": boxes.suppress,
    "window": window.join,
}
# A CPU gives each line to one thread, and a GPU to many.
_ALONG_LINES = {
    "fold": (cpu_lines.fold, gpu_lines.fold),
    "locate": (cpu_lines.locate, gpu_lines.locate),
    "scan": (cpu_lines.scan, gpu_lines.scan),
    "sort": (cpu_sorting.build, gpu_sorting.build),
}
IMPLEMENTATIONS = [
    Implementation(operator, "portable", build, target_kind="any", priority=10)
    for operator, build in _KERNELS.items()
]
IMPLEMENTATIONS += [
    Implementation("concat", "rows", maps.concatenation, priority=10),
    Implementation("store", "copy", caches.store, priority=10),
    Implementation("held", "copy", caches.held, priority=10),
    Implementation("narrow_product", "panels", narrow.build, priority=10),
    Implementation("filter_gradient", "boxes", filters.build, priority=10),
    Implementation(
        "filter_gradient",
        "naive",
        lambda x, *_: naive.filter_gradient(x),
        target_kind="any",
        priority=0,
    ),
    Implementation("head_gradients", "blocks", head.build, priority=10),
    Implementation("bounds", "serial", cpu_bounds.build, priority=10),
    Implementation("bounds", "block", gpu_bounds.build, target_kind="gpu", priority=10),
    Implementation(
        "column_normalisation",
        "block",
        column_normalisation.build,
        target_kind="gpu",
        priority=10,
        fuses=True,
    ),
]
for _operator, (_on_cpu, _on_gpu) in _ALONG_LINES.items():
    IMPLEMENTATIONS += [
        Implementation(_operator, "serial", _on_cpu, priority=10),
        Implementation(_operator, "block", _on_gpu, target_kind="gpu", priority=10),
    ]
