"""The register tiles that fit a core."""

from tvm_ext.hardware.machine import Machine


def tile_shapes(
    machine: Machine, max_rows: int, max_vectors: int, spare: int = 0
) -> list[tuple[int, int]]:
    """Every (rows, vectors) whose sums, held side, one streamed value and `spare` more fit."""
    return [
        (rows, vectors)
        for rows in range(1, max_rows + 1)
        for vectors in range(1, max_vectors + 1)
        if rows * vectors + min(rows, vectors) + 1 + spare <= machine.registers
    ]


def full_tiles(machine: Machine) -> list[tuple[int, int]]:
    """Rows and vectors of the few register tiles that fill the registers."""
    is_roomy = machine.registers >= 32
    return [(6, 4), (8, 3), (12, 2), (12, 1)] if is_roomy else [(6, 2), (4, 3), (12, 1)]
