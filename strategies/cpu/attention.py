"""Which attentions the CPU's kernel takes, and its tiles."""

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Attention, nominal
from tvm_ext.schedules.common.attention import Labels
from tvm_ext.schedules.cpu import driver
from tvm_ext.schedules.cpu.fused import attention_few
from tvm_ext.schedules.dsl.index import ceil_div, product
from tvm_ext.schedules.dsl.kernel import Choice
from tvm_ext.strategies.cpu.registers import full_tiles

_MAX_DEPTH = 512


def objection(problem: Attention, machine: Machine) -> str | None:
    labels = Labels(problem)
    if not labels.has_roles or 0 in labels.sizes.values():
        return "it needs one axis each of keys, depth and values"
    floats = problem.inputs[: -2 if problem.room else None]  # without the tokens
    if any(spec.dtype not in ("float32", "float64") for spec in floats):
        return "it takes float32 and float64"
    if any(
        nominal(labels.sizes[x], _MAX_DEPTH + 1) > _MAX_DEPTH for x in labels.depth + labels.value
    ):
        return f"a head's sizes must be static and at most {_MAX_DEPTH}"
    lanes = machine.lanes(problem.output.dtype)
    fills_lanes = labels.fits and labels.nominal(labels.query) >= lanes
    return (
        None if fills_lanes or attention_few.suits(labels) else "too few queries to fill the lanes"
    )


def choices(problem: Attention, machine: Machine) -> list[Choice]:
    labels, width = Labels(problem), machine.lanes(problem.output.dtype)
    queries, keys, depth, values = map(
        labels.nominal, [labels.query, labels.key, labels.depth, labels.value]
    )
    core, costs = machine.core, machine.core.attention

    def cycles(tile: tuple[int, int]) -> float:
        rows, vectors = tile
        items = ceil_div(queries, vectors * width) * product(
            nominal(labels.sizes[x], 1) for x in labels.batch
        )
        scoring, mixing = (
            driver.run_cycles(count, rows, lambda n: core.step(n, vectors, 2) + costs.row * n, True)
            for count in (keys, values)
        )
        item = scoring * depth + mixing * keys + costs.softmax * keys * vectors
        return driver.cycles(machine, items, 1, 0, item)

    return [
        {"rows": rows, "vectors": vectors, "keys": keys}
        for rows, vectors in sorted(full_tiles(machine), key=cycles)
        for keys in (48, 96, 192, 384)
    ]
