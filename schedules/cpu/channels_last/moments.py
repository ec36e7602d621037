"""The means and variances of channels that are the last axis: block by block, and then joined."""

from collections.abc import Callable

from tvm import tirx

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Primitive
from tvm_ext.schedules.cpu import driver
from tvm_ext.schedules.dsl.builder import Builder, Lanes, Memory, cast, constant, splat
from tvm_ext.schedules.dsl.index import Expr, Index, as_expr, ceil_div, product
from tvm_ext.schedules.dsl.kernel import Choice
from tvm_ext.schedules.dsl.parts import shared

_CHAINS = 4  # vectors of channels side by side


def of_blocks(problem: Primitive, machine: Machine, choice: Choice) -> tirx.PrimFunc:
    """For each `block` rows: the channels' counts, their means, and the squares around those."""
    k, (spec,), block = Builder(choice), problem.inputs, problem["block"]
    data, output = k.parameter("data", spec), k.parameter("output", problem.output)
    (batch, rows, *rest, channels), blocks = k.sizes(spec.shape), k.size(problem.output.shape[1])
    for item in driver.items(k, [batch, blocks], cycles=product(k.sizes(spec.shape)) // 8):
        image, number = item.tile
        start = (image * rows + number * block) * product(rest) * channels
        count = k.piece(rows, block, number * block) * product(rest)
        places = as_expr(start), as_expr(item.number * 3 * channels)
        _block(k, data, output, places, as_expr(count), channels, machine.lanes("float32"))
    return k.finish()


@shared
def _block(
    k: Builder,
    data: Memory,
    output: Memory,
    places: tuple[Index, Index],
    count: Index,
    channels: int,
    width: int,
) -> None:
    start, target = places
    for at, lanes in k.vectors(channels, _CHAINS * width, width):
        number = k.let(splat(cast(count, "float32"), lanes.width))
        total, rest, squares = (k.variable(constant(0, "float32", lanes.width)) for _ in range(3))
        for n in k.loop(count):
            total.add(data.load(start + n * channels + at, lanes))
        centre = k.let(total.value / tirx.max(number, constant(1, "float32", lanes.width)))
        # What the distances add up to makes good the rounding of the first sum.
        for n in k.loop(count):
            distance = k.let(data.load(start + n * channels + at, lanes) - centre)
            rest.add(distance)
            squares.add(distance * distance)
        moved = k.let(rest.value / tirx.max(number, constant(1, "float32", lanes.width)))
        for n, value in enumerate([number, centre + moved, squares.value - moved * rest.value]):
            output.store(target + n * channels + at, value, lanes)


def joined(problem: Primitive, machine: Machine, choice: Choice) -> tirx.PrimFunc:
    """For each channel: its group's mean, and the factor that gives the group a variance of 1."""
    k, width, moments = Builder(choice), machine.lanes("float64"), problem.inputs[0]
    data, (batch, blocks) = k.parameter("moments", moments), k.sizes(moments.shape[:2])
    channels = k.size(problem.output.shape[-1])
    means, scales = (k.parameter("output", problem.output) for _ in range(2))
    size = channels // problem["groups"]
    for image in k.loop(batch):
        held = [k.scratch(ceil_div(channels, width) * width, "float64") for _ in range(3)]
        counts, centres, squares = held

        def add_up(into: Memory, term: Callable[..., Expr], image: Index = image) -> None:
            """Over the blocks and over each group, whose channels all get the total."""
            for at, _ in k.vectors(ceil_div(channels, width) * width, width):
                into[at] = constant(0, "float64", width)
            for block in k.loop(blocks):
                for at, lanes in k.vectors(channels, width):
                    first = (image * blocks + block) * 3 * channels + at
                    row = (
                        cast(data.load(first + n * channels, lanes), "float64") for n in range(3)
                    )
                    into[at] = into.load(at, Lanes(width)) + term(at, *map(k.let, row))
            for group in k.loop(problem["groups"] * (size > 1)):
                total = k.variable(constant(0, "float64"))
                for n in k.loop(size):
                    total.add(into[group * size + n])
                for n in k.loop(size):
                    into[group * size + n] = total.value

        def spread(
            at: Index, count: Expr, mean: Expr, own: Expr, held: list[Memory] = held
        ) -> Expr:
            distance = k.let(mean - held[1].load(at, Lanes(width)) / held[0].load(at, Lanes(width)))
            return own + count * distance * distance

        add_up(counts, lambda at, count, mean, own: count)
        add_up(centres, lambda at, count, mean, own: count * mean)
        add_up(squares, spread)
        for at, lanes in k.vectors(channels, width):
            count, centre, square = (x.load(at, Lanes(width)) for x in held)
            variance = square / count + constant(problem["epsilon"], "float64", width)
            means.store(image * channels + at, centre / count, lanes)
            scales.store(
                image * channels + at, constant(1, "float64", width) / tirx.sqrt(variance), lanes
            )
    return k.finish()
