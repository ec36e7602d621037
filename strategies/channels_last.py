"""Implementations of the layers whose channels are the last axis."""

import math

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Convolution
from tvm_ext.schedules.cpu.channels_last import depthwise, product
from tvm_ext.strategies.cpu.channels_last import depthwise_choices, estimates
from tvm_ext.strategies.table import ROLLING, THREADING, Implementation, ranked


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


def used_lanes(problem: Convolution, machine: Machine) -> float:
    """The share of a vector's lanes that hold a channel."""
    width = machine.lanes("float32")
    channels = problem.group_outputs if not_depthwise(problem, machine) else problem.out_channels
    return channels / (math.ceil(channels / width) * width)


IMPLEMENTATIONS = [
    implementation
    for operator in ("conv_last", "integer_product")
    for implementation in (
        Implementation(
            operator,
            "depthwise",
            depthwise.build,
            priority=30,
            condition=not_depthwise,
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
