"""The pipeline of a tile on tensor cores: later slices arrive while one is multiplied.

A step takes one barrier. It both publishes the step's slice, and frees the buffer of the last.
"""

from collections.abc import Sequence

from tvm_ext.schedules.dsl.index import Index
from tvm_ext.schedules.gpu import ptx
from tvm_ext.schedules.gpu.builder import GpuBuilder
from tvm_ext.schedules.gpu.cores.copies import Copy, HeldCopy, Staged, copy
from tvm_ext.schedules.gpu.cores.sums import WarpSums
from tvm_ext.schedules.gpu.cores.tile import Tile
from tvm_ext.schedules.gpu.factors import Factor, Multiplier, Packed, Sums


def multiplier(k: GpuBuilder, thread: Index, tile: Tile) -> Multiplier:
    def multiply(
        factors: Sequence[Factor | Packed], corner: Sequence[Index], first: Index, count: Index
    ) -> Sums:
        copies = [copy(k, thread, tile, n, factors[n], corner[n]) for n in range(2)]
        held = [x for x in copies if isinstance(x, HeldCopy)]
        queued = [x for x in copies if x not in held]

        def fetch(chosen: Sequence[Copy], step: Index, buffer: Index = 0) -> None:
            for _ in k.when(bool(chosen) and step < count):
                for each in chosen:
                    each.fetch(k.let(first + step), buffer)
            if chosen and chosen is queued:
                ptx.call(k, "commit_copies")

        sums, ahead = WarpSums(k, thread, tile), tile.stages - 1
        fetch(held, 0)
        for step in k.unrolled(ahead):
            fetch(queued, step, step)
        stage, freed = k.variable(0), k.variable(ahead)
        for step in k.rolled(count):
            buffers = {x: k.let(step % 2 if x in held else stage.value) for x in copies}
            for each in held:
                each.publish(buffers[each])
            if queued:
                ptx.wait_for_copies(k, ahead - 1)
            k.barrier()
            fetch(held, step + 1)
            fetch(queued, step + ahead, k.let(freed.value))
            sums.add_product([Staged(*x) for x in buffers.items()], len(copies[0].route.taps))
            freed.set(stage.value)
            stage.set(k.choose(stage.value < ahead, stage.value + 1, 0))
        k.barrier()
        return sums.rows, sums.columns, {pair: sums[pair] for pair in sums.pairs}

    return multiply
