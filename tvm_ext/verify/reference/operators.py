"""ConvTranspose, the two losses and Einsum in NumPy and float64, straight from their definitions.

Arguments are named as ONNX's attributes are. docs/operators.md gives the answer in each corner.
"""

from collections.abc import Sequence

import numpy as np

Array = np.ndarray


def conv_transpose(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Array:
    """Scatters each tap into the uncropped result, then cuts the output from that."""
    rank = x.ndim - 2
    if len(kernel_shape) and tuple(kernel_shape) != w.shape[2:]:
        raise ValueError(f"kernel_shape {kernel_shape} is not that of the weights")
    strides, dilations = list(strides) or [1] * rank, list(dilations) or [1] * rank
    pads, output_padding = list(pads) or [0] * 2 * rank, list(output_padding) or [0] * rank
    full = _scatter(x.astype(np.float64), w.astype(np.float64), group, strides, dilations)
    for axis in range(rank):
        length = full.shape[2 + axis]
        begin, size = pads[axis], length + output_padding[axis] - pads[axis] - pads[rank + axis]
        if len(output_shape) or auto_pad.startswith("SAME"):
            same = x.shape[2 + axis] * strides[axis]
            size = output_shape[axis - rank] if len(output_shape) else same
            total = length + output_padding[axis] - size
            begin = max(0, total // 2 if auto_pad == "SAME_UPPER" else total - total // 2)
        wanted = np.arange(size) + begin
        exists = ((wanted >= 0) & (wanted < length)).reshape(-1, *[1] * (rank - axis - 1))
        full = np.where(exists, full.take(wanted, 2 + axis, mode="clip"), 0.0)
    return full if bias is None else full + bias.astype(np.float64).reshape(-1, *[1] * rank)


def _scatter(x: Array, w: Array, group: int, strides: list[int], dilations: list[int]) -> Array:
    batch, channels, *sizes = x.shape
    _, outputs, *kernel = w.shape
    extents = [
        (n - 1) * s + (k - 1) * d + 1 for n, s, k, d in zip(sizes, strides, kernel, dilations)
    ]
    full = np.zeros((batch, group * outputs, *extents))
    x = x.reshape(batch, group, channels // group, int(np.prod(sizes)))
    w = w.reshape(group, channels // group, outputs, *kernel)
    for tap in np.ndindex(*kernel):
        reached = [
            slice(t * d, t * d + (n - 1) * s + 1, s)
            for t, d, n, s in zip(tap, dilations, sizes, strides)
        ]
        weights = np.ascontiguousarray(w[(..., *tap)].swapaxes(1, 2))
        full[(slice(None), slice(None), *reached)] += (weights @ x).reshape(
            batch, group * outputs, *sizes
        )
    return full


def log_softmax(scores: Array, axis: int = 1) -> Array:
    shifted = scores.astype(np.float64)
    shifted -= shifted.max(axis, keepdims=True)
    terms = np.exp(shifted)
    # Leaving the largest term, 1, to log1p keeps the digits of a tiny loss.
    largest = shifted.argmax(axis, keepdims=True)
    np.put_along_axis(terms, largest, np.take_along_axis(terms, largest, axis) - 1, axis)
    return shifted - np.log1p(terms.sum(axis, keepdims=True))


def negative_log_likelihood(
    scores: Array,
    targets: Array,
    weights: Array | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Array:
    targets, classes = targets.astype(np.int64), scores.shape[1]
    kept = np.full(targets.shape, True) if ignore_index is None else targets != ignore_index
    if (invalid := targets[kept & ((targets < 0) | (targets >= classes))]).size:
        raise ValueError(f"target {invalid[0]} is not one of the {classes} classes")
    safe = np.where(kept, targets, 0)
    picked = np.take_along_axis(scores, safe[:, None], 1)[:, 0].astype(np.float64)
    weight = np.ones(classes) if weights is None else weights.astype(np.float64)
    losses = np.where(kept, -picked * weight[safe], 0.0)
    if reduction == "none":
        return losses
    return np.asarray(losses.sum() / (weight[safe][kept].sum() if reduction == "mean" else 1))


def einsum(*operands: Array, equation: str) -> Array:
    """Integers are summed in 64 bits, which wraps round as their own type would."""
    wide = [x.astype(np.int64 if x.dtype.kind in "iu" else np.float64) for x in operands]
    inputs, arrow, output = "".join(equation.split()).partition("->")
    # NumPy's optimiser cannot broadcast everywhere, and small operands do not need it.
    optimize = "greedy" if np.prod([float(x.size) for x in wide]) > 1e6 else False
    if not arrow or "..." in output or "..." not in inputs:
        return np.asarray(np.einsum(inputs + arrow + output, *wide, optimize=optimize))
    kept = np.einsum(f"{inputs}->...{output}", *wide, optimize=optimize)
    return np.asarray(kept.sum(tuple(range(kept.ndim - len(output)))))
