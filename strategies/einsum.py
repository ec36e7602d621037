"""Implementations of one step of an einsum, and so of MatMul, Gemm and sums."""

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Contraction
from tvm_ext.schedules.common import naive
from tvm_ext.schedules.common.einsum_nest import Nest
from tvm_ext.schedules.cpu.einsum import batched, gemm, stream, transpose
from tvm_ext.strategies.cpu import batched as batched_tiles
from tvm_ext.strategies.cpu import gemm as gemm_tiles
from tvm_ext.strategies.cpu import stream as stream_tiles
from tvm_ext.strategies.table import ROLLING, THREADING, Implementation, ranked, slower_than


def not_a_product(problem: Contraction, machine: Machine) -> str | None:
    if len(problem.terms) != 2:
        return "there is only one operand"
    return "an axis is empty" if 0 in problem.sizes.values() else None


def _not_batch_last(problem: Contraction, machine: Machine) -> str | None:
    if objection := not_a_product(problem, machine):
        return objection
    applies = batched.Roles(Nest(problem)).applies
    return None if applies else "it is not a matrix product with a shared innermost axis"


def not_a_transpose(problem: Contraction, machine: Machine) -> str | None:
    nest = Nest(problem)
    if len(nest.inputs) != 1 or nest.summed:
        return "it is not a permutation"
    return None if transpose.read_loop(nest) else "the innermost axis stays in place"


IMPLEMENTATIONS = [
    Implementation(
        "einsum",
        "transpose",
        transpose.build,
        priority=40,
        condition=not_a_transpose,
        choices=lambda problem, machine: [{"squares": squares} for squares in (4, 2, 8)],
        fuses=True,
        knobs=THREADING,
    ),
    Implementation(
        "einsum",
        "batch_lanes",
        batched.build,
        priority=35,
        condition=_not_batch_last,
        avoid=slower_than(batched_tiles.estimates, gemm_tiles.estimates, "gemm"),
        choices=ranked(batched_tiles.estimates),
        fuses=True,
        knobs=THREADING,
    ),
    Implementation(
        "einsum",
        "gemm",
        gemm.build,
        priority=30,
        condition=not_a_product,
        avoid=slower_than(gemm_tiles.estimates, stream_tiles.estimates, "stream"),
        choices=ranked(gemm_tiles.estimates),
        fuses=True,
        knobs=THREADING | ROLLING,
    ),
    Implementation(
        "einsum",
        "stream",
        stream.build,
        priority=20,
        choices=ranked(stream_tiles.estimates),
        fuses=True,
        knobs=THREADING,
    ),
    Implementation(
        "einsum",
        "naive",
        lambda problem, machine, choice: naive.contraction(problem),
        target_kind="any",
        priority=0,
    ),
]
