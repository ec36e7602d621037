"""How a convolution becomes matrix products: which phases and taps go where.

Each phase of a transposed convolution's stride is a product of its own, with only the taps that
reach it, so no inserted zero is multiplied. Where all phases of an axis read the same inputs, they
can be *folded* into the rows of one product instead, beside the output channels.

The columns are positions. With a *window*, the taps of the last axis share one copy of the data:
the columns are then slots in lines that lie end to end, with enough zeros between them that a tap
is the same offset everywhere.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tvm_ext.problems import Convolution
from tvm_ext.schedules.dsl.index import Index, ceil_div, dot, maximum, minimum, row_major_strides

Tap = tuple[int, int]  # a kernel element, and the offset of the input that it meets


@dataclass(frozen=True)
class Axis:
    """Position `q` gives the outputs `q * phases + phase - crop`, from inputs near `q * step`."""

    phases: int
    step: int
    is_folded: bool
    crop: int
    taps: list[list[Tap]]  # of each product. A folded phase adds its number to the element.

    @classmethod
    def of(cls, problem: Convolution, axis: int, is_folded: bool) -> "Axis":
        stride, pad = problem.strides[axis], problem.pads[axis]
        phases, step = (stride, 1) if problem.transposed else (1, stride)
        crop, taps = pad % phases * is_folded, [list[Tap]() for _ in range(phases)]
        for element in range(problem.kernel[axis]):
            reach = element * problem.dilations[axis] - pad + crop
            offset = -(reach // phases) if problem.transposed else reach
            taps[reach % phases].append((element, offset))
        return cls(phases, step, is_folded, crop, taps[:1] if is_folded else taps)

    @property
    def folded(self) -> int:
        return self.phases if self.is_folded else 1

    def positions(self, outputs: Index) -> Index:
        return ceil_div(outputs + self.crop, self.phases)


class Plan:
    """`folded` counts the last axes whose phases are folded."""

    def __init__(self, problem: Convolution, folded: int = 0, window: bool = False) -> None:
        self.problem, rank = problem, len(problem.kernel)
        self.axes = [Axis.of(problem, n, n >= rank - folded) for n in range(rank)]
        self.parameters = {"folded": folded, "window": int(window)}
        self.rows = problem.group_outputs * math.prod(axis.folded for axis in self.axes)
        # For each axis and product, the taps that take a step each. A window counts as one.
        self.stepped, self.window = [axis.taps for axis in self.axes], [(0, 0)]
        if window:
            (shared,) = self.stepped[-1]
            lowest = min(offset for _, offset in shared)
            self.stepped[-1], self.window = [[(0, lowest)]], [(n, x - lowest) for n, x in shared]
        self.products = [len(taps) for taps in self.stepped]
        self.steps = math.prod(sum(map(len, taps)) for taps in self.stepped)  # of all products
        self.repeats = ceil_div(self.steps, math.prod(self.products))  # of an average one

    @classmethod
    def every(cls, problem: Convolution) -> Iterator["Plan"]:
        sizes = [*zip(problem.kernel, problem.strides, problem.dilations)][::-1]
        foldable = itertools.takewhile(lambda x: x[1] == 1 or (x[0] % x[1] == 0 == x[2] - 1), sizes)
        strides = [stride for _, stride, _ in foldable if problem.transposed]
        for folded in (0, *(n + 1 for n, stride in enumerate(strides) if stride > 1)):
            yield (plan := cls(problem, folded))
            last = plan.axes[-1]
            if last.step == 1 and len(last.taps) == 1 and len(last.taps[0]) > 1:
                yield cls(problem, folded, window=True)

    def tables(self) -> tuple[np.ndarray, np.ndarray]:
        """Where each product's steps start; and each step's kernel element, then its offsets."""
        starts, taps = [0], []
        for phase in itertools.product(*self.stepped):
            for tap in itertools.product(*phase):
                elements, offsets = zip(*tap)
                taps.append([dot(elements, row_major_strides(self.problem.kernel)), *offsets])
            starts.append(len(taps))
        return np.array(starts, np.int32), np.array(taps, np.int32)

    def slots(self, inputs: Index, positions: Index) -> Index:
        """In one line. The zeros that end it may be those that start the next."""
        halo = max(offset for _, offset in self.window)
        before = -self.stepped[-1][0][0][1] if halo else -1
        if before < 0:
            return positions + halo
        shared = maximum(inputs + before, positions + max(halo - before, 0))
        return minimum(positions + halo, shared)
