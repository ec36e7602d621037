"""Implementations of the recurrent layers' steps, and of the fast Fourier transform."""

from tvm_ext.schedules.portable import fft, recurrence
from tvm_ext.strategies.table import Implementation

IMPLEMENTATIONS = [
    Implementation(
        "recurrence",
        "panels",
        recurrence.build,
        target_kind="any",
        priority=10,
        choices=recurrence.choices,
    ),
    Implementation("fft", "stockham", fft.build, target_kind="any", priority=10),
]
