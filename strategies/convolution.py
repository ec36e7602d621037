"""Implementations of convolution and transposed convolution, which share their kernels."""

from tvm_ext.machine import Machine
from tvm_ext.problems import Convolution
from tvm_ext.schedules import naive
from tvm_ext.schedules.cpu import conv_channels, conv_spatial
from tvm_ext.schedules.cpu.conv_geometry import Geometry
from tvm_ext.strategies.table import THREADING, UNROLLING, Implementation, ranked, slower_than

_MAX_PHASES = 16


def _not_for_lanes(problem: Convolution, machine: Machine) -> str | None:
    return None if "float" in problem.dtype else f"{problem.dtype} is not a floating-point type"


def _not_for_channel_lanes(problem: Convolution, machine: Machine) -> str | None:
    if Geometry(problem).phases[-1] > _MAX_PHASES:
        return f"the last stride is over {_MAX_PHASES}"
    return _not_for_lanes(problem, machine)


IMPLEMENTATIONS = [
    implementation
    for operator in ("conv", "conv_transpose")
    for implementation in (
        Implementation(
            operator,
            "channel_lanes",
            conv_channels.build,
            priority=30,
            condition=_not_for_channel_lanes,
            avoid=slower_than(conv_channels.estimates, conv_spatial.estimates, "spatial_lanes"),
            choices=ranked(conv_channels.estimates),
            fuses=True,
            knobs=THREADING | UNROLLING,
        ),
        Implementation(
            operator,
            "spatial_lanes",
            conv_spatial.build,
            priority=20,
            condition=_not_for_lanes,
            choices=ranked(conv_spatial.estimates),
            fuses=True,
            knobs=THREADING | UNROLLING,
        ),
        Implementation(
            operator,
            "naive",
            lambda problem, machine, choice: naive.convolution(problem),
            target_kind="any",
            priority=0,
        ),
    )
]
