"""The pipeline of a tile on tensor cores: later slices arrive while one is multiplied.

A step takes one barrier. It both publishes the step's slice, and frees the buffer of the last.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

from tvm_ext.schedules.dsl.index import Index, maximum, minimum
from tvm_ext.schedules.gpu import ptx
from tvm_ext.schedules.gpu.builder import GpuBuilder
from tvm_ext.schedules.gpu.cores.copies import HeldCopy, Staged, copy
from tvm_ext.schedules.gpu.cores.sums import WarpSums
from tvm_ext.schedules.gpu.cores.tile import Tile
from tvm_ext.schedules.gpu.factors import Factor, Multiplier, Packed, Slice, Sums


def multiplier(k: GpuBuilder, thread: Index, tile: Tile) -> Multiplier:
    # Made here, since its rows and columns are still read after a loop around a product.
    sums = WarpSums(k, thread, tile)

    def multiply(
        factors: Sequence[Factor | Packed], corner: Sequence[Index], first: Index, count: Index
    ) -> Sums:
        copies = [copy(k, thread, tile, n, factors[n], corner[n]) for n in range(2)]
        held = [x for x in copies if isinstance(x, HeldCopy)]
        queued = [x for x in copies if x not in held]

        def queue(step: Index, buffer: Index) -> None:
            for _ in k.when(bool(queued) and step < count):
                for each in queued:
                    each.fetch(k.let(first + step), buffer)
            if queued:
                ptx.call(k, "commit_copies")

        ahead = tile.stages - 1
        sums.clear()
        for each in held:
            for _ in k.when(count > 0):
                each.fetch(first, 0)
        for step in k.unrolled(ahead):
            queue(step, step)
        stage, freed = k.variable(0), k.variable(ahead)
        for step, fetch_next in _steps(k, held, first, count):
            buffers = {x: k.let(step % 2 if x in held else stage.value) for x in copies}
            for each in held:
                each.publish(buffers[each])
            if queued:
                ptx.wait_for_copies(k, ahead - 1)
            k.barrier()
            for _ in k.when(bool(held) and step + 1 < count):
                fetch_next()
            queue(step + ahead, k.let(freed.value))
            sums.add_product([Staged(*x) for x in buffers.items()], len(copies[0].route.taps))
            freed.set(stage.value)
            stage.set(k.choose(stage.value < ahead, stage.value + 1, 0))
        k.barrier()
        return sums.rows, sums.columns, {pair: sums[pair] for pair in sums.pairs}

    return multiply


def _steps(
    k: GpuBuilder, held: Sequence[HeldCopy], first: Index, count: Index
) -> Iterator[tuple[Index, Callable[[], None]]]:
    """Each step, with what fetches the next one's slices into registers.

    An outer loop goes over the runs of the fetched steps, so that their arithmetic stays out of
    the inner one.
    """

    def fetch(slices: Sequence[Sequence[Slice]], further: Index) -> None:
        for each, own in zip(held, slices):
            each.fetch_from(own, further)

    def fetch_alone(step: Index) -> None:
        fetch([each.slices(step) for each in held], 0)

    run = math.gcd(*(each.run for each in held))
    if run <= 1:
        for step in k.rolled(count):
            yield step, functools.partial(fetch_alone, k.let(first + step + 1))
        return
    end, earliest = k.let(k.index(first + count)), k.let(k.index(first + 1) // run)
    for turn in k.rolled(k.choose(k.index(count) > 0, end // run - earliest + 1, 0)):
        start = k.let((earliest + turn) * run)
        # The last step fetches nothing, and the run after it may not exist.
        slices = [each.slices(k.let(minimum(start, (end - 1) // run * run))) for each in held]
        skipped = k.let(maximum(first + 1 - start, 0))
        for n in k.rolled(k.let(minimum(run, end + 1 - start) - skipped)):
            further = k.let(skipped + n)
            yield k.let(start + further - first - 1), functools.partial(fetch, slices, further)
