"""Winograd's minimal filtering: the matrices, and how a convolution's axes map onto them.

F(m, r) gives m outputs of an r-tap filter with m + r - 1 multiplications. With `o + pad =
stride * q + phase`, all phases of a transposed convolution are filters over the same inputs, so
they share one transform of the input. A long filter is cut into pieces of m taps: each piece then
reads the transform of a later tile. The sum over the pieces is itself a filter, along the tiles, so
it can be *nested*: computed by a second form.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tvm_ext.problems import Convolution
from tvm_ext.schedules.dsl.builder import like
from tvm_ext.schedules.dsl.index import Expr, Index, ceil_div, round_up

Form = tuple[int, int]  # the outputs of a tile, and the taps of its filter

# By the number of multiplications; infinity is always the last. Pairs of opposite sign share their
# sums, and these magnitudes, among multiples of 1/8, give about the least rounding error.
_POINTS: dict[int, list[float]] = {
    1: [],
    2: [0],
    3: [1, -1],
    4: [0, 1, -1],
    5: [0.375, -0.375, 1.25, -1.25],
    6: [0, 0.625, -0.625, 1.5, -1.5],
    7: [0.25, -0.25, 0.875, -0.875, 1.75, -1.75],
    8: [0, 0.5, -0.5, 1, -1, 2, -2],
}
# About how many times each size multiplies the rounding error of a sum. Axes compound.
GROWTH = {1: 1.0, 2: 1.0, 3: 1.4, 4: 1.4, 5: 2.0, 6: 2.9, 7: 4.3, 8: 6.2}


@functools.cache
def matrices(outputs: int, taps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """(out, weights, data) such that the outputs are out @ ((weights @ w) * (data @ x))."""
    size = outputs + taps - 1

    def powers(count: int) -> np.ndarray:
        finite = [[float(point) ** n for n in range(count)] for point in _POINTS[size]]
        return np.array([*finite, np.eye(count)[-1]])

    data = np.linalg.inv(powers(size)).T
    # With a 1 at the end of each row the data's coefficients are exact in float32.
    scales = np.array([row[np.abs(row) > 1e-9][-1] for row in data])[:, None]
    return powers(outputs).T, powers(taps) * scales, np.round(data / scales, 12)


def combine(matrix: np.ndarray, values: Sequence[Expr], let: Callable[[Expr], Expr]) -> list[Expr]:
    """`matrix @ values`, sharing the sums of rows, or of columns, that differ only in signs."""
    matrix, values = matrix.copy(), [let(value) for value in values]
    if matrix.shape[0] < matrix.shape[1]:
        for n in _mirrored(matrix.T):
            a, b = values[n : n + 2]
            values[n : n + 2] = let(a + b), let(a - b)
            first, second = matrix[:, n].copy(), matrix[:, n + 1].copy()
            matrix[:, n], matrix[:, n + 1] = (first + second) / 2, (first - second) / 2
        return [_dot(row, values) for row in matrix]
    results = [_dot(row, values) for row in matrix]
    for n in _mirrored(matrix):
        even, odd = (let(_dot((matrix[n] + sign * matrix[n + 1]) / 2, values)) for sign in (1, -1))
        results[n : n + 2] = even + odd, even - odd
    return results


def _mirrored(rows: np.ndarray) -> list[int]:
    pairs = enumerate(zip(np.abs(rows), np.abs(rows[1:])))
    return [n for n, (a, b) in pairs if np.array_equal(a, b) and np.count_nonzero(a) > 1]


def _dot(row: np.ndarray, values: Sequence[Expr]) -> Expr:
    # Starting from a plain term makes every other one a single multiply-add.
    terms = sorted(((c, x) for c, x in zip(row, values) if c), key=lambda term: term[0] != 1)
    return functools.reduce(operator.add, (x if c == 1 else x * like(x, c) for c, x in terms))


@dataclass(frozen=True)
class Axis:
    """Output `stride * q + phase - crop` sums `taps` inputs `dilation` apart, from `q + origin`.

    A tile is `outputs` such q, `dilation` apart, and the filter has `pieces` of `piece` taps.
    With `inner`, a tile is made of smaller ones, of that many outputs and taps.
    """

    stride: int
    dilation: int
    crop: int
    origin: int
    taps: int
    outputs: int
    piece: int
    elements: tuple[tuple[int, ...], ...]  # by phase and tap: the kernel's element, or -1
    inner: int = 0

    @property
    def forms(self) -> list[Form]:
        """The outer one first."""
        if not self.inner:
            return [(self.outputs, self.piece)]
        return [(self.outputs // self.inner, self.piece // self.inner), (self.inner, self.inner)]

    @property
    def sizes(self) -> list[int]:
        """The points of each form."""
        return [outputs + taps - 1 for outputs, taps in self.forms]

    def strides(self, step: Index) -> list[Index]:
        """Along each form, if a tile's neighbouring inputs or outputs are `step` apart."""
        return [self.inner * step, step] if self.inner else [step]

    @property
    def pieces(self) -> int:
        return ceil_div(self.taps, self.piece)

    @functools.cached_property
    def points(self) -> int:
        return math.prod(self.sizes)

    @property
    def products(self) -> float:
        """For each q, in all phases. Directly there is one for each element of the filter."""
        return self.stride * self.pieces * self.points / self.outputs

    @property
    def span(self) -> int:
        """The positions q that `dilation` interleaved tiles cover together."""
        return self.outputs * self.dilation

    def spans(self, size: Index) -> Index:
        return ceil_div(size + self.crop, self.stride * self.span)

    def reach(self, spans: Index) -> Index:
        """The inputs that so many spans read."""
        return (spans + self.pieces - 1) * self.span + (self.piece - 1) * self.dilation

    def start(self, tile: Index) -> Index:
        """The first position of a tile."""
        if self.dilation == 1 or self.outputs == 1:
            return tile * self.outputs
        return tile // self.dilation * self.span + tile % self.dilation

    def weights(self, kernel: int) -> np.ndarray:
        """By phase, piece and point: the factor of each of the kernel's elements."""
        picks = np.zeros((self.stride, self.pieces * self.piece, kernel))
        for phase, elements in enumerate(self.elements):
            for tap, element in enumerate(elements):
                picks[phase, tap, element] = element >= 0
        cut = picks.reshape(self.stride, self.pieces, self.piece, kernel)
        matrix = functools.reduce(np.kron, (matrices(*form)[1] for form in self.forms))
        return np.asarray(matrix @ cut)


def axis(problem: Convolution, number: int, outputs: int, is_cut: bool, nested: int = 0) -> Axis:
    """`is_cut` cuts the filter into pieces; with one output a tile, that is the direct sum.

    With `nested`, a second form computes that many neighbouring tiles from all their pieces.
    """
    kernel, stride = problem.kernel[number], problem.strides[number]
    dilation, pad = problem.dilations[number], problem.pads[number]
    taps = math.ceil(kernel / stride)
    piece, inner = outputs if is_cut else taps, outputs if nested else 0
    if nested:
        outputs, piece = nested * inner, round_up(taps, inner)
    if not problem.transposed:
        return Axis(1, dilation, 0, -pad, taps, outputs, piece, (tuple(range(kernel)),), inner)
    numbers = [[phase + stride * n for n in reversed(range(taps))] for phase in range(stride)]
    elements = tuple(tuple(n if n < kernel else -1 for n in row) for row in numbers)
    origin = pad // stride - (taps - 1) * dilation
    return Axis(stride, dilation, pad % stride, origin, taps, outputs, piece, elements, inner)
