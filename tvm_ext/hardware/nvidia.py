"""What differs between NVIDIA's compute capabilities, from its published specifications."""

from typing import NamedTuple


class Generation(NamedTuple):
    multiprocessors: int  # of a typical part
    shared_bytes: int  # of one multiprocessor
    tf32_speed: float  # dense TF32 products for each plain float32 one


_GENERATIONS = {
    75: Generation(40, 64 << 10, 0),  # T4
    80: Generation(108, 164 << 10, 8),  # A100
    86: Generation(82, 100 << 10, 1),  # RTX 3090. The A10 and A40 reach 2.
    87: Generation(16, 164 << 10, 8),  # Jetson AGX Orin
    89: Generation(128, 100 << 10, 1),  # RTX 4090. The L4 and L40S reach 2.
    90: Generation(132, 228 << 10, 7.4),  # H100
    100: Generation(148, 228 << 10, 14),  # B200
    120: Generation(170, 100 << 10, 1),  # RTX 5090
}


def generation(capability: int) -> Generation:
    """One that is not listed counts as the nearest before it."""
    return _GENERATIONS[max((n for n in _GENERATIONS if n <= capability), default=75)]
