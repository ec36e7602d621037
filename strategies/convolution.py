"""Implementations of convolution and transposed convolution, which share their kernels."""

import dataclasses

from tvm import tirx

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Convolution
from tvm_ext.schedules.common import naive
from tvm_ext.schedules.cpu.conv import channels, spatial, winograd
from tvm_ext.schedules.cpu.conv.geometry import Geometry
from tvm_ext.schedules.dsl.kernel import Choice
from tvm_ext.strategies.cpu import channel_lanes, pointwise, spatial_lanes
from tvm_ext.strategies.cpu import winograd as winograd_choices
from tvm_ext.strategies.table import (
    ROLLING,
    THREADING,
    UNROLLING,
    Implementation,
    ranked,
    slower_than,
)

_MAX_PHASES = 16
# Winograd rounds more, so it has to be clearly quicker.
_WORTH_ROUNDING = 0.9


def _not_for_lanes(problem: Convolution, machine: Machine) -> str | None:
    return None if "float" in problem.dtype else f"{problem.dtype} is not a floating-point type"


def _not_for_channel_lanes(problem: Convolution, machine: Machine) -> str | None:
    if Geometry(problem).phases[-1] > _MAX_PHASES:
        return f"the last stride is over {_MAX_PHASES}"
    return _not_for_lanes(problem, machine)


def _saves_too_little(problem: Convolution, machine: Machine) -> str | None:
    """The direct kernels take about as long in either layout."""
    first = dataclasses.replace(problem, channels_last=False)
    direct = [x.estimates(first, machine)[0][0] for x in (channel_lanes, spatial_lanes)]
    own = winograd_choices.estimates(problem, machine)[0][0]
    share = own / max(1, min(direct))
    return f"estimated {share:.2f}x the time of the direct sum" if share > _WORTH_ROUNDING else None


def winograd_for(operator: str) -> Implementation:
    return Implementation(
        operator,
        "winograd",
        winograd.build,
        priority=40,
        condition=winograd_choices.objection,
        avoid=_saves_too_little,
        choices=ranked(winograd_choices.estimates),
        fuses=True,
        knobs=THREADING | ROLLING,
    )


def _naive(operator: str) -> Implementation:
    def build(problem: Convolution, machine: Machine, choice: Choice) -> tirx.PrimFunc:
        return naive.convolution(problem)

    return Implementation(operator, "naive", build, target_kind="any", priority=0)


IMPLEMENTATIONS = [_naive("symbolic_conv")] + [
    implementation
    for operator in ("conv", "conv_transpose")
    for implementation in (
        winograd_for(operator),
        Implementation(
            operator,
            "gemm",
            pointwise.build,
            priority=35,
            condition=pointwise.objection,
            avoid=pointwise.too_small,
            choices=ranked(pointwise.estimates),
            fuses=True,
            knobs=THREADING | ROLLING,
        ),
        Implementation(
            operator,
            "channel_lanes",
            channels.build,
            priority=30,
            condition=_not_for_channel_lanes,
            avoid=slower_than(channel_lanes.estimates, spatial_lanes.estimates, "spatial_lanes"),
            choices=ranked(channel_lanes.estimates),
            fuses=True,
            knobs=THREADING | ROLLING,
        ),
        Implementation(
            operator,
            "spatial_lanes",
            spatial.build,
            priority=20,
            condition=_not_for_lanes,
            choices=ranked(spatial_lanes.estimates),
            fuses=True,
            knobs=THREADING | UNROLLING,
        ),
        _naive(operator),
    )
]
