"""Implementations of negative log-likelihood and cross-entropy."""

from tvm_ext.machine import Machine
from tvm_ext.problems import Loss
from tvm_ext.schedules.cpu import loss
from tvm_ext.schedules.kernel import Choice
from tvm_ext.strategies.table import THREADING, Implementation


def _choices(problem: Loss, machine: Machine) -> list[Choice]:
    """`sweep` is how many scores can be read in order for the price of picking one from memory."""
    sweeps = (8, 48) if machine.fast_gather else (48, 8)
    return [{"positions": n, "sweep": sweep} for sweep in sweeps for n in (1024, 256, 4096)]


IMPLEMENTATIONS = [
    Implementation("loss", "one_pass", loss.build, priority=20, choices=_choices, knobs=THREADING)
]
