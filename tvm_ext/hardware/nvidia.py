"""What differs between NVIDIA's compute capabilities, from its published specifications."""

from typing import NamedTuple

REGISTERS = 65536  # of a multiprocessor, in four equal files
RESERVED_BYTES = 1024  # of shared memory, for each block from Ampere on


class Generation(NamedTuple):
    multiprocessors: int  # of a typical part
    shared_bytes: int  # of one multiprocessor
    threads: int  # that one can hold
    tf32_speed: float  # dense TF32 products in the time of one plain float32 one

    def resident(self, threads: int, registers: int, shared_bytes: int) -> int:
        """The blocks that a multiprocessor holds. Registers are given out by eights and warps."""
        warps = 4 * (REGISTERS // 4 // (32 * max(registers + -registers % 8, 8)))
        reserved = RESERVED_BYTES if self.tf32_speed else 0
        by_memory = self.shared_bytes // max(shared_bytes + reserved, 1)
        return min(min(warps, self.threads // 32) // -(-threads // 32), by_memory)


_GENERATIONS = {
    75: Generation(40, 64 << 10, 1024, 0),  # T4
    80: Generation(108, 164 << 10, 2048, 8),  # A100
    86: Generation(82, 100 << 10, 1536, 1),  # RTX 3090. The A10 and A40 reach 2.
    87: Generation(16, 164 << 10, 1536, 8),  # Jetson AGX Orin
    89: Generation(128, 100 << 10, 1536, 1),  # RTX 4090. The L4 and L40S reach 2.
    90: Generation(132, 228 << 10, 2048, 7.4),  # H100
    100: Generation(148, 228 << 10, 2048, 14),  # B200
    120: Generation(170, 100 << 10, 1536, 1),  # RTX 5090
}


def generation(capability: int) -> Generation:
    """One that is not listed counts as the nearest before it."""
    return _GENERATIONS[max((n for n in _GENERATIONS if n <= capability), default=75)]
