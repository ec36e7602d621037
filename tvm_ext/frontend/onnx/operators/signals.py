"""Fourier transforms, their windows and filter banks, and overlap-add."""

import functools
import math
from collections.abc import Callable, Sequence

from tvm import te, tirx

from tvm_ext.errors import Error
from tvm_ext.frontend.onnx import fourier
from tvm_ext.frontend.onnx.node import Node, common_dtype, static
from tvm_ext.frontend.onnx.registry import operator
from tvm_ext.ir import padding
from tvm_ext.ir.computed import choose, larger, simplified
from tvm_ext.ir.signature import FLOATS, INTEGERS
from tvm_ext.ir.tensors import Dim, Expr, as_expr, describe, dims_of, is_static, reshape
from tvm_ext.problems import accumulator_dtype

_AXIS_IS_AN_INPUT_SINCE = 20
_TRACES = {"float32": 2.0**-32, "float64": 2.0**-64}  # of a frame's sum: far under its rounding
# The weights of the cosines of 0, 1 and 2 times the angle.
_WINDOWS: dict[str, tuple[float, ...]] = {
    "BlackmanWindow": (0.42, -0.5, 0.08),
    "HammingWindow": (25 / 46, -21 / 46),
    "HannWindow": (0.5, -0.5),
}
_HAMMING_HAS_ATTRIBUTES_SINCE = 29
_MEL_BREAK_HERTZ = 700.0


def _positive(node: Node, size: Dim, role: str) -> Dim:
    node.require(1 - size, f"the {role} must be positive")
    return node.as_size(size)


def _parts(signal: Expr) -> int:
    """1 for real numbers and 2 for complex ones."""
    dims = dims_of(signal)
    if len(dims) < 2 or static(dims[-1:], "size of the last axis")[0] not in (1, 2):
        raise Error(f"the signal's shape {describe(dims)} must end in a length and then 1 or 2")
    return int(dims[-1])


# Never folded: ONNX's evaluator does not check these.
@operator("DFT", folds=False)
def dft(node: Node) -> Expr:
    signal = node.required(0, "signal")
    narrow, parts, dims = common_dtype([signal], FLOATS), _parts(signal), dims_of(signal)
    wide, axis = accumulator_dtype(narrow), _dft_axis(node, len(dims))
    is_inverse, is_onesided = (bool(node.integer(name, 0)) for name in ("inverse", "onesided"))
    if is_onesided and parts != 1 + is_inverse:
        raise Error("a one-sided transform takes real numbers, and its inverse complex ones")
    is_mirrored = is_inverse and is_onesided
    outer, samples, inner = (
        _size_where(node, dims[:-1], functools.partial(side, as_expr(axis)))
        for side in (tirx.GT, tirx.EQ, tirx.LT)
    )
    if node.given(1) is not None:
        length = node.size(1, "dft_length")
    else:
        length = simplified(2 * (samples - 1)) if is_mirrored else samples
    length = _positive(node, length, "length of the transform")
    bins = simplified(length // 2 + 1) if is_onesided and not is_inverse else length

    # The inverse is the conjugate of the transform of the conjugate, over the length.
    def sample(index: Sequence[Expr], x: Expr, size: Sequence[Expr]) -> Expr:
        before, after, at, part = index
        source = tirx.min(at, size[0] - at) if is_mirrored else at
        value = x[before, source, after, part].astype(wide)
        if is_inverse:
            value = tirx.Select(tirx.all(part > 0, source >= at), -value, value)
        return tirx.if_then_else(source < x.shape[1], value, tirx.const(0, wide))

    def frequency(index: Sequence[Expr], x: Expr, size: Sequence[Expr]) -> Expr:
        before, at, after, part = index
        value = x[before, after, at, part].astype(wide)
        if is_inverse:
            value = tirx.Select(part > 0, -value, value) / size[0].astype(wide)
        return value.astype(narrow)

    grouped = reshape(signal, [outer, samples, inner, parts])
    rows = node.compute([outer, inner, length, parts], sample, grouped, [length])
    spectra = fourier.transform(
        node, node.emit(reshape(rows, [outer * inner, length, parts])), bins
    )
    spectra, kept = reshape(spectra, [outer, inner, bins, 2]), 1 if is_mirrored else 2
    result = node.compute([outer, bins, inner, kept], frequency, spectra, [length])
    sizes = (choose(tirx.EQ(as_expr(axis), as_expr(n)), bins, x) for n, x in enumerate(dims[:-1]))
    return reshape(result, [*map(node.as_size, sizes), kept])


def _dft_axis(node: Node, rank: int) -> Dim:
    axis: Dim = -2 if node.opset >= _AXIS_IS_AN_INPUT_SINCE else 1
    if node.sizes(2, "axis"):
        axis = node.size(2, "axis", "axis")
    axis = choose(as_expr(axis) < 0, axis + rank, axis)
    node.require(larger(-axis, axis - (rank - 2)), "the axis must be one of those before the last")
    return node.as_size(axis)


def _size_where(node: Node, dims: Sequence[Dim], holds: Callable[[Expr], Expr]) -> Dim:
    """The product of the sizes of the axes whose number meets a condition."""
    return node.as_size(math.prod(choose(holds(as_expr(n)), x, 1) for n, x in enumerate(dims)))


@operator("STFT", folds=False)
def stft(node: Node) -> Expr:
    signal, window = node.required(0, "signal"), node.optional(2)
    narrow = common_dtype([signal, window], FLOATS)
    if signal.ty.ndim == 2:  # as PyTorch's exporter writes real signals
        signal = node.emit(reshape(signal, [*dims_of(signal), 1]))
    if signal.ty.ndim != 3:
        raise Error(f"the signal must have 3 axes, not the shape {describe(dims_of(signal))}")
    (batch, samples, _), parts, wide = dims_of(signal), _parts(signal), accumulator_dtype(narrow)
    step = _positive(node, node.size(1, "frame_step"), "frame_step")
    length = samples if window is None else math.prod(dims_of(window))
    if node.given(3) is not None and (window is None or not is_static(length)):
        length = node.size(3, "frame_length")
    elif node.given(3) is not None:
        gap = node.size(3, "frame_length") - length
        node.require(larger(gap, -gap), "frame_length differs from the window's length by ")
    length = _positive(node, length, "length of a frame")
    node.require(length - samples, "the signal is shorter than one frame by ")
    frames = node.as_size((samples - length) // larger(step, 1) + 1)
    bins = simplified(length // 2 + 1) if node.integer("onesided", 1) else length

    def sample(index: Sequence[Expr], x: Expr, hop: Sequence[Expr], *weights: Expr) -> Expr:
        row, frame, at, part = index
        value = x[row, frame * hop[0] + at, part].astype(wide)
        return value * weights[0][at].astype(wide) if weights else value

    weights = [] if window is None else [node.conform(window, [length], "window")]
    rows = node.compute([batch, frames, length, parts], sample, signal, [step], *weights)
    spectra = fourier.transform(
        node, node.emit(reshape(rows, [batch * frames, length, parts])), bins
    )
    spectra = node.compute([batch * frames, bins, 2], _with_a_phase, spectra)
    return node.cast(reshape(spectra, [batch, frames, bins, 2]), narrow)


def _with_a_phase(index: Sequence[Expr], spectra: Expr) -> Expr:
    """Moves a bin off zero, and a negative real one to just above its axis.

    Exporters write a phase as atan(imaginary / real), and rely on rounding errors to avoid 0 / 0.
    They add pi only if the imaginary part is above zero, where PyTorch's angle does so at zero too.
    """
    row, frequency, part = index
    real, imaginary = spectra[row, frequency, 0], spectra[row, frequency, 1]
    share = tirx.const(_TRACES[str(spectra.dtype)], spectra.dtype)
    real = tirx.Select(tirx.all(real == 0, imaginary == 0), spectra[row, 0, 0] * share, real)
    is_below = tirx.all(imaginary == 0, real < 0)
    return tirx.Select(part == 0, real, tirx.Select(is_below, real * -share, imaginary))


def _output_dtype(node: Node) -> str:
    dtype = node.dtype("output_datatype", "float32")
    if dtype not in FLOATS + INTEGERS:
        raise Error(f"output_datatype must be a type of numbers, not {dtype}")
    return dtype


@operator(*_WINDOWS, folds=False)
def cosine_window(node: Node) -> Expr:
    size, dtype = node.as_size(node.size(0, "size")), _output_dtype(node)
    wide, is_periodic = "float64" if dtype == "float64" else "float32", node.integer("periodic", 1)
    terms = _WINDOWS[node.op_type]
    if node.op_type == "HammingWindow" and node.opset >= _HAMMING_HAS_ATTRIBUTES_SINCE:
        terms = (node.real("alpha", 0.54), -node.real("beta", 0.46))

    def element(index: Sequence[Expr], length: Sequence[Expr]) -> Expr:
        period = tirx.max(length[0] - (0 if is_periodic else 1), as_expr(1))
        mean, *weights = (tirx.const(weight, wide) for weight in terms)
        turns = ((n * index[0] % period).astype(wide) / period.astype(wide) for n in (1, 2))
        waves = (x * tirx.cos(t * tirx.const(2 * math.pi, wide)) for x, t in zip(weights, turns))
        return sum(waves, mean).astype(dtype)

    return node.compute([size], element, [size])


@operator("MelWeightMatrix", folds=False, limits="A filter is cut off at the last frequency.")
def mel_weights(node: Node) -> Expr:
    """Triangles between edges that are evenly spaced in mels, and rounded down to frequencies."""
    filters = node.as_size(node.size(0, "num_mel_bins"))
    length = _positive(node, node.size(1, "dft_length"), "dft_length")
    rate, dtype = _positive(node, node.size(2, "sample_rate"), "sample_rate"), _output_dtype(node)
    limits = [node.scalar(3, "lower_edge_hertz"), node.scalar(4, "upper_edge_hertz")]
    common_dtype(limits, FLOATS)
    knee = tirx.const(_MEL_BREAK_HERTZ, "float64")

    def edge(index: Sequence[Expr], lower: Expr, upper: Expr, sizes: Sequence[Expr]) -> Expr:
        count, points, hertz = (size.astype("float64") for size in sizes)
        low, high = (limit[()].astype("float64") + knee for limit in (lower, upper))
        frequency = low * tirx.power(high / low, index[0].astype("float64") / count) - knee
        return tirx.floor(points * frequency / hertz)

    def element(index: Sequence[Expr], edges: Expr) -> Expr:
        at, one = index[0].astype("float64"), tirx.const(1, "float64")
        low, peak, high = (edges[index[1] + n] for n in range(3))
        slope = tirx.Select(at < peak, peak - low, high - peak)
        weight = one - tirx.abs(at - peak) / tirx.max(slope, one)
        return tirx.max(weight, one - one).astype(dtype)

    edges = node.compute([filters + 2], edge, *limits, [filters + 2, length + 1, rate])
    return node.compute([simplified(length // 2 + 1), filters], element, edges)


@operator("Col2Im", folds=False)
def overlap_add(node: Node) -> Expr:
    data = node.required(0, "data")
    narrow = common_dtype([data], FLOATS + INTEGERS)
    image = [node.as_size(size) for size in node.sizes(1)]
    block = [_positive(node, size, "block_shape") for size in node.sizes(2)]
    if data.ty.ndim != 3:
        raise Error(f"the data must have 3 axes, not the shape {describe(dims_of(data))}")
    if not image or len(block) != len(image):
        raise Error(f"image_shape lists {len(image)} sizes, and block_shape {len(block)}")
    rank, (batch, rows, _) = len(image), dims_of(data)
    strides, dilations = (node.integers(x, rank, 1, least=1) for x in ("strides", "dilations"))
    pads, counts = node.integers("pads", 2 * rank, 0, least=0), []
    for axis in range(rank):
        room = image[axis] + sum(pads[axis::rank]) - padding.span(block[axis], dilations[axis])
        node.require(-room, "a block is larger than the padded image by ")
        counts.append(node.as_size(room // strides[axis] + 1))
    channels = node.as_size(rows // larger(math.prod(block), 1))
    data = node.conform(data, [batch, channels * math.prod(block), math.prod(counts)], "data")
    wide = accumulator_dtype(narrow)

    def element(
        index: Sequence[Expr], x: Expr, sizes: Sequence[Expr], places: Sequence[Expr]
    ) -> Expr:
        """Without dilation only every stride-th element of a block can fall on a position."""
        row, column, conditions, turns = index[1], as_expr(0), [], []
        for axis, (stride, dilation) in enumerate(zip(strides, dilations)):
            at, skip = index[2 + axis] + pads[axis], stride if dilation == 1 else 1
            turns.append(te.reduce_axis((as_expr(0), (sizes[axis] + skip - 1) // skip)))
            within = turns[-1] * skip + at % skip
            start = at - within * dilation
            conditions += [within < sizes[axis], start >= 0, start < places[axis] * stride]
            conditions.append(start % stride < 1)
            row, column = row * sizes[axis] + within, column * places[axis] + start // stride
        value = x[index[0], row, column].astype(wide)
        return te.sum(tirx.if_then_else(tirx.all(*conditions), value, tirx.const(0, wide)), turns)

    return node.cast(node.compute([batch, channels, *image], element, data, block, counts), narrow)
