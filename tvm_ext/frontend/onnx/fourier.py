"""The discrete Fourier transform of rows [count, length, 1 or 2], by the best way for the length.

A short one is a matrix product. A longer one with small factors is two levels of shorter ones.
Any other, and one whose length is symbolic, is a convolution by transforms of a power of two.
"""

import math
from collections.abc import Sequence

import numpy as np
from tvm import tirx
from tvm.relax import op

from tvm_ext.frontend.onnx.node import Node
from tvm_ext.ir import computed, primitives
from tvm_ext.ir.tensors import Dim, Expr, as_expr, constant, dims_of, dtype_of, reshape

_MAX_DIRECT = 256  # up to here one product is quicker than two and the transposes around them
_MAX_FACTOR = 512

Complex = tuple[Expr, Expr]


def transform(node: Node, rows: Expr, bins: Dim) -> Expr:
    """The first `bins` frequencies of each row, as [count, bins, 2]."""
    length = dims_of(rows)[1]
    if not isinstance(length, int) or not _has_small_factors(length):
        return _by_convolution(node, rows, bins)
    first = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
    if length <= _MAX_DIRECT or first == 1:
        return _by_product(node, rows, bins)
    return _by_factors(node, rows, bins, first, length // first)


def _has_small_factors(length: int) -> bool:
    for factor in range(2, _MAX_FACTOR + 1):
        while length % factor == 0:
            length //= factor
    return length == 1


def _roots(rows: int, columns: int, length: int) -> np.ndarray:
    """Powers of the root of unity. Those on an axis are exact, since a phase turns on a sign."""
    exponents = np.outer(np.arange(rows), np.arange(columns)) % length
    roots = np.exp(-2j * np.pi * exponents / length)
    return np.where(4 * exponents % length == 0, roots.round() + 0, roots)


def _parts(values: np.ndarray, dtype: str) -> np.ndarray:
    return np.stack([values.real, values.imag], -1).astype(dtype)


def _by_product(node: Node, rows: Expr, bins: int) -> Expr:
    count, length, parts = dims_of(rows)
    roots = _roots(length, bins, length)
    matrix = _parts(np.stack([roots, 1j * roots][:parts], 1), dtype_of(rows))
    flat = reshape(rows, [count, length * parts])
    product = op.matmul(flat, constant(matrix.reshape(length * parts, bins * 2)))
    return node.emit(reshape(node.emit(product), [count, bins, 2]))


def _by_factors(node: Node, rows: Expr, bins: int, first: int, second: int) -> Expr:
    """Cooley and Tukey's: sample `a * second + b` goes to the frequencies `c + first * d`."""
    count, length, parts = dims_of(rows)

    def shorter(grid: Expr, kept: int) -> Expr:
        _, outer, size, width = dims_of(grid)
        result = transform(node, node.emit(reshape(grid, [count * outer, size, width])), kept)
        return node.emit(reshape(result, [count, outer, kept, 2]))

    def twiddled(index: Sequence[Expr], x: Expr, roots: Expr) -> Expr:
        row, c, b, part = index
        return _part(_times(_number(x, row, b, c), _number(roots, b, c)), part)

    columns = node.compute(
        [count, second, first, parts], lambda at, x: x[at[0], at[2] * second + at[1], at[3]], rows
    )
    roots = constant(_parts(_roots(second, first, length), dtype_of(rows)))
    turned = node.compute([count, first, second, 2], twiddled, shorter(columns, first), roots)
    return node.compute(
        [count, bins, 2],
        lambda at, x: x[at[0], at[1] % first, at[1] // first, at[2]],
        shorter(turned, (bins + first - 1) // first),
    )


def _by_convolution(node: Node, rows: Expr, bins: Dim) -> Expr:
    """Bluestein's: since 2jk = j² + k² - (k - j)², the sum is a convolution with a chirp."""
    (count, length, parts), dtype = dims_of(rows), dtype_of(rows)
    size, zero = _power_of_two(node, 2 * length - 1), tirx.const(0, dtype)

    def root(exponent: Expr, order: Expr, part: Expr) -> Expr:
        """The imaginary part is the cosine a quarter turn on. TVM fails on an angle used twice."""
        quarters = (4 * (exponent % order) + part * order) % (4 * order)
        return tirx.cos(
            quarters.astype(dtype) / order.astype(dtype) * tirx.const(math.pi / 2, dtype)
        )

    def chirped(at: Sequence[Expr], given: Sequence[Expr]) -> Expr:
        """j (j + 2n) has the root of j². Intel's OpenCL traps on the remainder of a square."""
        order = 2 * given[0]
        return root(at[0] * (at[0] + order), order, at[1])

    chirp = node.compute([length, 2], chirped, [length])
    roots = node.compute([size, 2], lambda at, n: root(at[0], n[0], at[1]), [size])

    def fast(tensor: Expr) -> Expr:
        """The result is the first of two halves."""
        return primitives.call(node.builder, "fft", [tensor, roots], [2, *dims_of(tensor)], dtype)

    def weighted(index: Sequence[Expr], x: Expr, weights: Expr) -> Expr:
        row, at, part = index
        value = _part(_times(_number(x, row, at), _number(weights, at)), part)
        return tirx.if_then_else(at < weights.shape[0], value, zero)

    def mirrored(index: Sequence[Expr], weights: Expr, total: Sequence[Expr]) -> Expr:
        at = tirx.min(index[1], total[0] - index[1])
        value = _part(_conjugate(_number(weights, at)), index[2])
        return tirx.if_then_else(at < weights.shape[0], value, zero)

    def product(index: Sequence[Expr], x: Expr, y: Expr) -> Expr:
        """Conjugated, which makes the next transform the inverse."""
        row, at, part = index
        return _part(_conjugate(_times(_number(x, 0, row, at), _number(y, 0, 0, at))), part)

    def unweighted(index: Sequence[Expr], x: Expr, weights: Expr) -> Expr:
        row, at, part = index
        value = _times(_conjugate(_number(x, 0, row, at)), _number(weights, at))
        if parts == 1:  # the first frequency of a real signal is real, and so is the middle one
            value = value[0], tirx.Select(2 * at % weights.shape[0] < 1, zero, value[1])
        return _part(value, part) / x.shape[2].astype(dtype)

    signal = fast(node.compute([count, size, 2], weighted, rows, chirp))
    response = fast(node.compute([1, size, 2], mirrored, chirp, [size]))
    convolved = fast(node.compute([count, size, 2], product, signal, response))
    return node.compute([count, bins, 2], unweighted, convolved, chirp)


def _power_of_two(node: Node, least: Dim) -> Dim:
    if isinstance(least, int):
        return 1 << (least - 1).bit_length()

    def element(index: Sequence[Expr], given: Sequence[Expr]) -> Expr:
        bits = range(computed.MAX_SIZE.bit_length() - 1)
        doublings = (
            tirx.Select(given[0] > as_expr(1 << n), as_expr(1 << n), as_expr(0)) for n in bits
        )
        return sum(doublings, as_expr(1))

    power = node.compute([1], element, [least])
    return computed.read_counts(node.builder, power, computed.is_from_data(least))[0]


def _number(tensor: Expr, *index: Expr) -> Complex:
    real = tensor[(*index, 0)]
    is_complex = int(tensor.shape[-1]) == 2
    return real, tensor[(*index, 1)] if is_complex else tirx.const(0, tensor.dtype)


def _times(a: Complex, b: Complex) -> Complex:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


def _conjugate(number: Complex) -> Complex:
    return number[0], -number[1]


def _part(number: Complex, part: Expr) -> Expr:
    return tirx.Select(part < 1, *number)
