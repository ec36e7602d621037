"""Implementations of negative log-likelihood and cross-entropy."""

import math

from tvm_ext.hardware.machine import Machine, item_bytes
from tvm_ext.problems import Loss, nominal
from tvm_ext.schedules.cpu import loss
from tvm_ext.schedules.dsl.kernel import Choice
from tvm_ext.strategies.table import THREADING, Implementation


def _choices(problem: Loss, machine: Machine) -> list[Choice]:
    """`sweep` is how many scores can be read in order for the price of picking one from memory."""
    # With symbolic sizes, the kernel makes this comparison on each run.
    count = math.prod(nominal(size, loss.CACHED_BYTES) for size in problem.scores.shape)
    is_cached = count * item_bytes(problem.scores.dtype) <= loss.CACHED_BYTES
    sweeps, blocks = (loss.CACHED_SWEEP, 48), (1024, 256, 4096)
    if not (problem.from_logits or machine.fast_gather or is_cached):
        sweeps, blocks = sweeps[::-1], (256, 1024, 4096)
    return [{"positions": n, "sweep": sweep} for sweep in sweeps for n in blocks]


IMPLEMENTATIONS = [
    Implementation("loss", "one_pass", loss.build, priority=20, choices=_choices, knobs=THREADING)
]
