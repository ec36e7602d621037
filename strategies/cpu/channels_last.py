"""The tiles of the kernels whose channels are the last axis."""

import math

from tvm_ext.hardware.machine import Machine, item_bytes
from tvm_ext.problems import Convolution, nominal
from tvm_ext.schedules.cpu import driver
from tvm_ext.schedules.cpu.channels_last.arguments import outgrows_cache
from tvm_ext.schedules.cpu.channels_last.depthwise import CHUNK, interior
from tvm_ext.schedules.cpu.channels_last.plan import Plan
from tvm_ext.schedules.dsl.index import ceil_div, product, round_up
from tvm_ext.schedules.dsl.kernel import Choice

_MAX_ROWS, _MAX_VECTORS = 8, 5
_ASSUMED_POSITIONS = 96  # along a symbolic axis
_WINDOWS = (24, 48, 96, 192, 384, 768)


def estimates(problem: Convolution, machine: Machine) -> list[tuple[float, Choice]]:
    """Every choice with its estimated cycles, the quickest first."""
    plan, found = Plan(problem, machine), list[tuple[float, Choice]]()
    free = machine.registers - 1 - plan.instruction.registers
    for rows in range(1, _MAX_ROWS + 1):
        for vectors in range(1, _MAX_VECTORS + 1):
            if rows * vectors + min(rows, vectors) <= free:
                choices = ({"positions": rows, "vectors": vectors, "window": n} for n in _WINDOWS)
                found += [(_cycles(plan, machine, choice), choice) for choice in choices]
    fetch = {"fetch": int(outgrows_cache(problem.output, machine))}
    return sorted(((cycles, {**x, **fetch}) for cycles, x in found), key=lambda entry: entry[0])


def _nominal_outputs(plan: Plan) -> list[int]:
    if not plan.is_flat:
        return plan.geometry.nominal_outputs()
    spatial = [nominal(size, _ASSUMED_POSITIONS) for size in plan.problem.out_size]
    return [1, nominal(plan.problem.batch, 1 if spatial else _ASSUMED_POSITIONS) * product(spatial)]


def _cycles(plan: Plan, machine: Machine, choice: Choice) -> float:
    rows = choice["positions"]
    vectors = choice["vectors"]
    how = plan.instruction
    problem = plan.problem
    tiling = plan.geometry.tiling(_nominal_outputs(plan), choice["window"], rows)
    tiles, phases = problem.groups * product(tiling.counts), product(plan.geometry.phases)
    panels = ceil_div(problem.group_outputs, vectors * plan.width)
    steps = plan.words * math.prod(problem.kernel)
    core, costs = machine.core, machine.core.channels_last
    multiplying = rows * vectors * how.slots / core.multiply_adds
    step = max(multiplying, (rows + vectors) / core.loads, how.latency or core.latency)
    step += costs.loop + costs.load_pressure * (rows + vectors) + costs.spill * core.spilled(rows)

    panel_bytes = steps * vectors * plan.width * how.terms * item_bytes(plan.stored)
    cells = product(tiling.window) * product(plan.geometry.planes)
    window_bytes = 4 * cells * plan.words
    output_bytes = 4 * product(tiling.tile) * phases * problem.group_outputs
    # Each tile reads all the weights, and each panel all of the window.
    is_near = panel_bytes * panels + window_bytes + output_bytes < machine.l2_bytes // 2
    waiting = panel_bytes * (costs.byte_from_l2 if is_near else costs.byte_from_afar)
    if window_bytes + panel_bytes + output_bytes > core.l1_bytes:
        is_near = window_bytes + panel_bytes < machine.l2_bytes // 2
        waiting += window_bytes * (costs.byte_from_l2 if is_near else costs.byte_from_afar)

    runs = round_up(product(tiling.tile), rows) // rows
    run = steps * step + phases * (costs.tile_start + costs.store * rows * vectors)
    item = runs * run + phases * costs.item_start + waiting
    fill = 0 if plan.in_place else cells * costs.fill_cell + window_bytes * costs.fill_byte
    return driver.cycles(machine, tiles, panels, fill, item)


_RUNS = (8, 7, 6, 5, 4, 3)
_ALONE = 2.5  # an output that is computed alone costs as much as so many in a run


def depthwise_choices(problem: Convolution, machine: Machine) -> list[Choice]:
    """The run that leaves the fewest outputs over comes first."""
    sizes = problem.in_size[-1], problem.out_size[-1]
    is_static = all(isinstance(size, int) for size in sizes)
    first, end = interior(problem, *sizes) if is_static else (0, CHUNK)

    def cost(run: int) -> float:
        return float(ceil_div(end - first, run) * (run + _ALONE))

    fetches = (1, 0) if outgrows_cache(problem.inputs[0], machine) else (0, 1)
    return [{"positions": run, "fetch": x} for x in fetches for run in sorted(_RUNS, key=cost)]
