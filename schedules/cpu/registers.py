"""Work inside vector registers: what a tile of sums costs, and lane shuffles.

The CPU kernels' estimates are built on these costs. They count cycles, but only the order matters:
it picks a kernel and its tiles. A constant either follows from the core that `step_cycles`
describes, or was fitted so that the first choice is the quickest that `tvm-ext tune` finds. After
changing one, tune the standard workloads and see that the defaults have lost no ground.
"""

from collections.abc import Callable, Sequence

from tvm_ext.hardware.machine import Machine
from tvm_ext.schedules.dsl.builder import Builder, shuffle, width_of
from tvm_ext.schedules.dsl.index import Expr

# Waking the other threads costs about as much as this many cycles of work.
THREADING_CYCLES = 12_000
# The load slots that an aligned vector takes when it comes from L2; from L1 it takes one. Fitted.
VECTOR_FROM_L2 = 2.5
# Rows whose addresses stay in general registers. Each further one is loaded again on every step.
ADDRESS_REGISTERS = 6

# The core: x86's since Haswell and Zen 2.
_LOADS_PER_CYCLE, _MULTIPLY_ADDS_PER_CYCLE, _MULTIPLY_ADD_LATENCY = 2, 2, 4.0
# Fitted: the loop's own arithmetic, and a share of the loads' time that favours a tile with slack.
_LOOP_CYCLES, _LOAD_PRESSURE = 0.75, 0.1


def tile_shapes(machine: Machine, max_rows: int, max_vectors: int) -> list[tuple[int, int]]:
    """Every (rows, vectors) whose accumulators, held side and one streamed value fit."""
    return [
        (rows, vectors)
        for rows in range(1, max_rows + 1)
        for vectors in range(1, max_vectors + 1)
        if rows * vectors + min(rows, vectors) + 1 <= machine.registers
    ]


def step_cycles(rows: int, vectors: int, vector_cost: float = 1.0) -> float:
    """One step of the sum: each row's value times each vector, added to the tile.

    `vector_cost` is the load slots that a vector takes: more if it straddles cache lines or comes
    from L2. A sum waits for its own last step, so no step is shorter than the latency.
    """
    loading = (rows + vector_cost * vectors) / _LOADS_PER_CYCLE
    multiplying = rows * vectors / _MULTIPLY_ADDS_PER_CYCLE
    return (
        max(multiplying, loading, _MULTIPLY_ADD_LATENCY) + _LOOP_CYCLES + _LOAD_PRESSURE * loading
    )


def run_cycles(count: int, length: int, cycles: Callable[[int], float], static: bool) -> float:
    """The cost of `Builder.runs`, given that of one run."""
    whole, rest = divmod(count, length)
    tail = cycles(rest) if static and rest else rest * cycles(1)
    return whole * cycles(length) + tail


def busiest_share(items: int, cores: int) -> float:
    """The fraction of equal work items that the busiest core gets."""
    return -(-items // cores) / items if items else 0.0


def interleave(k: Builder, vectors: Sequence[Expr]) -> list[Expr]:
    """Lane 0 of every vector, then lane 1 and so on, cut into vectors again.

    The count is a power of two. With as many vectors as lanes, this is a transpose.
    """
    current = [k.let(vector) for vector in vectors]
    width, half = width_of(current[0]), len(current) // 2
    zipped = [lane + side * width for lane in range(width) for side in (0, 1)]
    for _ in range(half.bit_length()):
        current = [
            k.let(shuffle([current[i], current[i + half]], picks))
            for i in range(half)
            for picks in (zipped[:width], zipped[width:])
        ]
    return current


def across_lanes(k: Builder, vector: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    """Reduces a vector to a scalar, halving it each time."""
    vector = k.let(vector)
    while (width := width_of(vector)) > 1:
        low = shuffle([vector], range(width // 2))
        high = shuffle([vector], range(width // 2, width))
        vector = k.let(combine(k.let(low), k.let(high)))
    return vector
