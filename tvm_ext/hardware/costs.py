"""What each kind of CPU core takes for each piece of a kernel's work, in cycles.

Only the order of the estimates matters: it picks a kernel and its tiles. The first fields of `Core`
are from the makers' manuals. The others were fitted on x86, so that the first choice is the
quickest that `tvm-ext tune` finds. After changing one, tune the standard workloads and see that
the defaults have lost no ground. `tvm-ext tune` without a model measures the table on a device.
"""

from collections.abc import Mapping
from typing import NamedTuple

# Waking the other threads costs about as much as this many cycles of work.
THREADING_CYCLES = 12_000


class Direct(NamedTuple):
    """A convolution from a window of planes."""

    wait: float  # on each step, for the window's lines from L2
    wait_each: float  # on top, for each row or vector that is read from the window
    tile_start: float  # in each phase
    store: float  # a vector of sums, on its whole way to the output
    crowding: float  # the share of time that a window as large as L2 would add
    store_in_l2: float = 5.6  # instead of `store`, if the sums outgrow L1
    write_row: float = 2.7
    spill: float = 0.4  # on each step, for each address that has no register
    # Two phases' weights fit in this share of L2. If they do not, the time grows by the factor.
    weights_share: float = 0.6
    thrashing: float = 1.25


class Window(NamedTuple):
    start: float = 150
    row: float = 4
    vector: float = 3
    item_start: float = 100  # to find a work item's place and set up its loops
    weight: float = 0.15  # each tile streams the weights again, usually from beyond L2


class Winograd(NamedTuple):
    # Transposing a row of a vector of channels, in and out: for the row, and for each position.
    read_row: float = 50
    read_position: float = 7.5
    write_row: float = 145
    write_position: float = 8.5
    # Channels last, for a row and for each position of a vector of channels, in or out.
    copy_row: float = 30
    copy_position: float = 3
    # A vector of weights that is transformed during the run, and a vector of data made 16 bits.
    late_point: float = 2.6
    quantise: float = 5
    # Transforming a tile: for the tile, to move each point, and for each point along each axis.
    tile: float = 30
    point: float = 3
    point_on_axis: float = 1.85
    tile_start: float = 12
    store: float = 3
    spill: float = 0.3
    # Scratch beyond this share of L2 evicts weights. Each L2 more adds the second share of time.
    roomy_share: float = 0.5
    crowding: float = 0.27
    # Weights and scratch stay in L2 while together they take at most this share of it.
    resident_share: float = 0.8
    # Otherwise each box streams the weights.
    byte_from_l3: float = 0.18
    byte_from_memory: float = 0.28
    # Of streaming and arithmetic, this share of the shorter is not hidden behind the longer.
    not_overlapped: float = 0.13


class Gemm(NamedTuple):
    tile_start: float = 15
    # A tile of fewer rows uses a panel up faster than L2 delivers it, and waits for each byte.
    hiding_rows: int = 6
    byte_from_l2: float = 0.014
    # Each block reads the broadcast operand again: for a row of tiles, and for an element.
    reread_start: float = 30
    reread_element: float = 0.15
    roomy_share: float = 0.45
    crowding: float = 0.12
    # To pack a vector by copying and by transposing, and on top if it comes from beyond L2.
    copy: float = 3
    transpose: float = 6
    cold: float = 6
    store_vector: float = 1.5
    store_element: float = 8
    # The time in place against the time packed. Rows far apart crowd a few sets of the cache.
    in_place_dense: float = 0.95
    in_place_sparse: float = 1.3


class Batched(NamedTuple):
    tile_start: float = 30
    copy: float = 3
    write: float = 4


class ChannelsLast(NamedTuple):
    loop: float = 0.4
    spill: float = 0.4
    load_pressure: float = 0.05
    tile_start: float = 20
    store: float = 2
    item_start: float = 80
    # What prefetching does not hide.
    byte_from_l2: float = 0.01
    byte_from_afar: float = 0.06
    fill_cell: float = 4
    fill_byte: float = 0.06


class Layout(NamedTuple):
    """What a layer saves with its channels last, in transposes of its input and its output."""

    image: float = 0.6  # channels first, it copies the one and often transposes the other
    line: float = 0.25  # along time, or transposed
    depthwise: float = 1.5  # channels first, it wastes lanes on short rows
    winograd: float = 0.35


class Chain(NamedTuple):
    byte_from_afar: float = 0.05  # read or written beyond L2, as far as prefetching leaves it
    weight_again: float = 0.1  # a byte that L2 cannot keep from one tile to the next
    call: float = 600  # of one layer, on one tile
    cache_share: float = 0.45  # of L2, for the rows that lie between the layers


class Attention(NamedTuple):
    row: float = 0.3  # on each step, for a key's or a value's address
    softmax: float = 14  # a vector of scores


class Core(NamedTuple):
    loads: float = 2  # in a cycle
    multiply_adds: float = 2  # of vectors, in a cycle
    latency: float = 4  # of a multiply-add
    l1_bytes: int = 32 << 10
    l3_bytes: int = 8 << 20
    # Rows whose addresses stay in general registers. Any other is loaded again on every step.
    address_registers: int = 6
    loop: float = 0.75  # a step's own arithmetic
    load_pressure: float = 0.1  # a share of the loads' time, which favours a tile with slack
    # The load slots that a vector takes from L2, and when it straddles two cache lines.
    vector_from_l2: float = 2.5
    vector_astride: float = 2
    window: Window = Window()
    channel_lanes: Direct = Direct(1.1, 0.15, tile_start=20, store=4, crowding=0.2)
    spatial_lanes: Direct = Direct(1.7, 0.3, tile_start=15, store=3.4, crowding=0.35)
    winograd: Winograd = Winograd()
    gemm: Gemm = Gemm()
    batched: Batched = Batched()
    channels_last: ChannelsLast = ChannelsLast()
    layout: Layout = Layout()
    chain: Chain = Chain()
    attention: Attention = Attention()

    def step(self, rows: int, vectors: int, vector_cost: float = 1.0) -> float:
        """One step of a register tile's sum, which waits for its own last step."""
        loading = (rows + vector_cost * vectors) / self.loads
        multiplying = rows * vectors / self.multiply_adds
        return max(multiplying, loading, self.latency) + self.loop + self.load_pressure * loading

    def spilled(self, rows: int) -> int:
        return max(0, rows - self.address_registers)


# By LLVM's name. Every other core counts as x86's since Haswell and Zen 2, as Arm's large ones do.
_CORES = {
    "cortex-a53": Core(loads=0.5, multiply_adds=1, latency=8),
    "cortex-a55": Core(loads=0.5, multiply_adds=1),
    "cortex-a72": Core(loads=1, multiply_adds=1, latency=7),
}


def of(cpu: str) -> Core:
    return _CORES.get(cpu, Core())


MEASURED_UNIT = 1000  # a record holds whole numbers
MEASURED = ["latency", "multiply_adds", "loads", "vector_from_l2", "byte_from_l3"]
MEASURED += ["byte_from_memory", "l3_megabytes"]


def measured(core: Core, found: Mapping[str, int]) -> Core:
    """With what `tvm-ext tune` found on a device. What is fitted keeps its proportions."""
    latency, multiply_adds, loads, from_l2, from_l3, from_memory, l3 = (
        found[name] / MEASURED_UNIT for name in MEASURED
    )
    # A kernel's streams wait half as long again as a probe's.
    from_l3, from_memory = 1.5 * from_l3, 1.5 * from_memory
    far, last, chain = from_l3 / core.winograd.byte_from_l3, core.channels_last, core.chain
    return core._replace(
        latency=max(1, round(latency)),
        multiply_adds=_units(multiply_adds),
        loads=_units(loads),
        vector_from_l2=max(1, from_l2),
        l3_bytes=int(l3 * 2**20),
        winograd=core.winograd._replace(byte_from_l3=from_l3, byte_from_memory=from_memory),
        channels_last=last._replace(byte_from_afar=far * last.byte_from_afar),
        chain=chain._replace(
            weight_again=far * chain.weight_again, byte_from_afar=far * chain.byte_from_afar
        ),
    )


def _units(rate: float) -> float:
    """A core has whole units, or takes several cycles over one vector."""
    return round(rate) if rate > 0.75 else 1 / round(1 / rate)
