"""Non-maximum suppression."""

from tvm import tirx

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Primitive
from tvm_ext.schedules.dsl.builder import Builder, Memory, cast, like
from tvm_ext.schedules.dsl.index import Expr, Index
from tvm_ext.schedules.dsl.kernel import Choice
from tvm_ext.schedules.gpu.builder import builder_for

_Extent = tuple[Expr, Expr]


def suppress(problem: Primitive, machine: Machine, choice: Choice) -> tirx.PrimFunc:
    """For each image and class, the numbers of the boxes that are kept, and then -1.

    It takes boxes [images, count, 4], the order of their scores [images, classes, count], whether
    each score is high enough, the most boxes to keep, and the overlap that suppresses one.
    """
    k = builder_for(machine)
    boxes, order, eligible, limit, overlap = (k.parameter("input", x) for x in problem.inputs)
    output = k.parameter("kept", problem.output)
    images, classes, count = k.sizes(problem.output.shape)
    for row in k.each(images * classes):
        base, first_box = k.let(row * count), k.let(k.unravel(row, [images, classes])[0] * count)
        kept = k.variable(0)
        for rank in k.loop(count):
            output[base + rank] = tirx.const(-1, "int64")
            number = k.let(cast(order[base + rank], k.index_dtype))
            has_room = cast(kept.value, "int64") < limit[0]
            for _ in k.when(tirx.all(has_room, eligible[base + number] > 0)):
                box = _extents(k, boxes, first_box + number, problem["centred"])
                rival, survives = k.variable(0), k.variable(1)
                for _ in k.while_(tirx.all(rival.value < kept.value, survives.value > 0)):
                    other = first_box + cast(output[base + rival.value], k.index_dtype)
                    share = _overlap(k, box, _extents(k, boxes, other, problem["centred"]))
                    survives.set(tirx.Select(overlap[0] < share, k.index(0), k.index(1)))
                    rival.add(1)
                for _ in k.when(survives.value > 0):
                    output[base + kept.value] = number
                    kept.add(1)
    return k.finish()


def _extents(k: Builder, boxes: Memory, number: Index, centred: bool) -> list[_Extent]:
    """The lower and upper edge along each of the two axes."""
    start = k.let(number * 4)
    pairs = [(k.let(boxes[start + axis]), k.let(boxes[start + axis + 2])) for axis in (0, 1)]
    if centred:
        return [(k.let(at - size / 2), k.let(at + size / 2)) for at, size in pairs]
    return [(k.let(tirx.min(a, b)), k.let(tirx.max(a, b))) for a, b in pairs]


def _overlap(k: Builder, a: list[_Extent], b: list[_Extent]) -> Expr:
    """The intersection over the union."""
    sides = [k.let(tirx.min(x[1], y[1]) - tirx.max(x[0], y[0])) for x, y in zip(a, b)]
    zero, shared = like(sides[0], 0), k.let(sides[0] * sides[1])
    areas = [k.let(k.let(x[1] - x[0]) * k.let(y[1] - y[0])) for x, y in (a, b)]
    meets = tirx.all(zero < sides[0], zero < sides[1])
    return k.let(tirx.Select(meets, shared / (areas[0] + areas[1] - shared), zero))
