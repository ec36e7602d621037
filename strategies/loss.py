"""Implementations of negative log-likelihood and cross-entropy."""

from tvm_ext.schedules.cpu import loss
from tvm_ext.strategies.table import Implementation

IMPLEMENTATIONS = [
    Implementation(
        "loss",
        "one_pass",
        loss.build,
        priority=20,
        choices=lambda problem, machine: [{"positions": count} for count in (1024, 256, 4096)],
    ),
]
