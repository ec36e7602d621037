"""Which products and losses the CPU's kernel joins, and its tiles."""

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import LinearLoss, nominal
from tvm_ext.schedules.dsl.index import clamp
from tvm_ext.schedules.dsl.kernel import Choice
from tvm_ext.strategies.cpu.registers import full_tiles

# With fewer classes or rows the logits are small, and separate kernels use the lanes better.
_MIN_CLASSES, _MIN_ROWS = 256, 48
_MAX_DEPTH = 16_384
_MAX_PANELS = 32


def objection(problem: LinearLoss, machine: Machine) -> str | None:
    rows, classes, depth = (nominal(problem.logits.sizes[x], _MIN_ROWS) for x in "rcd")
    if problem.output.dtype not in ("float32", "float64"):
        return "it takes float32 and float64"
    if rows < _MIN_ROWS or not _MIN_CLASSES <= classes < 2**31 or not 0 < depth <= _MAX_DEPTH:
        return f"it needs {_MIN_ROWS} rows, {_MIN_CLASSES} classes and a depth up to {_MAX_DEPTH}"
    return None


def choices(problem: LinearLoss, machine: Machine) -> list[Choice]:
    """Narrow panels come first: they waste the fewest lanes, and share out most evenly."""
    line = nominal(problem.logits.sizes["d"], 1) * machine.vector_bytes
    found = {
        (rows, vectors, clamp(int(machine.l2_bytes * share) // (line * vectors), 1, _MAX_PANELS)): 0
        for rows, vectors in sorted(full_tiles(machine), key=lambda tile: abs(tile[1] - 2.1))
        for share in (0.5, 0.35, 0.65, 0.2)
    }
    return [dict(zip(("rows", "vectors", "panels"), values)) for values in found]
