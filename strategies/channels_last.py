"""Implementations of the layers whose channels are the last axis."""

import math

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Convolution
from tvm_ext.schedules.cpu.channels_last import depthwise, moments, product
from tvm_ext.schedules.dsl.index import round_up
from tvm_ext.schedules.portable import padding
from tvm_ext.strategies.convolution import winograd_for
from tvm_ext.strategies.cpu.channels_last import depthwise_choices, estimates
from tvm_ext.strategies.table import ROLLING, THREADING, Implementation, ranked

_LEAST_LANES = 0.7  # the share of a vector's lanes that must hold a channel
_DIRECT = ("gemm", "channel_lanes", "spatial_lanes")


def not_depthwise(problem: Convolution, machine: Machine) -> str | None:
    if (
        problem.transposed
        or not problem.kernel
        or (problem.group_inputs, problem.group_outputs) != (1, 1)
    ):
        return "it is not a convolution with one channel in each group"
    if problem.quantisation and math.prod(problem.kernel) > depthwise.MAX_EXACT_TAPS:
        return f"the kernel has over {depthwise.MAX_EXACT_TAPS} taps"
    return None


def _not_plainly_depthwise(problem: Convolution, machine: Machine) -> str | None:
    return "it has a prologue" if problem.prologue.steps else not_depthwise(problem, machine)


def used_lanes(problem: Convolution, machine: Machine) -> float:
    """The share of a vector's lanes that hold a channel."""
    channels = problem.group_outputs if not_depthwise(problem, machine) else problem.out_channels
    return float(channels / round_up(channels, machine.lanes("float32")))


def saving(problem: Convolution, first: Implementation, machine: Machine) -> float | None:
    """For each element of its input and its output, against the kernel with the channels `first`.

    The unit is an element's transpose. It is None for a layer that should stay as it is.
    """
    costs = machine.core.layout
    if first.name == "winograd":
        return costs.winograd
    if first.name not in _DIRECT or used_lanes(problem, machine) < _LEAST_LANES:
        return None
    if not not_depthwise(problem, machine):
        return costs.depthwise
    return costs.image if problem.kernel[1:] and not problem.transposed else costs.line


IMPLEMENTATIONS = [
    implementation
    for operator in ("conv_last", "integer_product")
    for implementation in (
        Implementation(
            operator,
            "depthwise",
            depthwise.build,
            priority=30,
            condition=_not_plainly_depthwise,
            choices=depthwise_choices,
            fuses=True,
            knobs=THREADING,
        ),
        Implementation(
            operator,
            "panels",
            product.build,
            priority=20,
            choices=ranked(estimates),
            fuses=True,
            knobs=THREADING | ROLLING,
        ),
    )
]
IMPLEMENTATIONS += [
    winograd_for("conv_last"),
    Implementation("moments", "blocks", moments.of_blocks, priority=10),
    Implementation("statistics", "serial", moments.joined, priority=10),
    Implementation("pad_rows", "copy", padding.of_rows, priority=10),
]
