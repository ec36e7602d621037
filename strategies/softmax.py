"""Implementations of softmax and log-softmax."""

from tvm_ext.schedules.cpu import softmax
from tvm_ext.strategies.table import THREADING, Implementation

IMPLEMENTATIONS = [
    Implementation(
        "softmax",
        "blocked",
        softmax.build,
        priority=20,
        choices=lambda problem, machine: [{"positions": count} for count in (512, 128, 2048)],
        knobs=THREADING,
    ),
]
