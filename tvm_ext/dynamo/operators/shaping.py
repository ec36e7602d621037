"""Operators that make, move or copy elements. Sizes come from the traced result."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tvm_ext.dynamo.operators.registry import converts, working_type
from tvm_ext.dynamo.writer import TracedOtherwise, Value, Writer, fitting, is_same, onnx_type

_TO_THE_END = 2**63 - 1


@converts(
    "alias clone detach lift_fresh_copy _to_copy", torch.ops.prims.convert_element_type.default
)
def _copy(w: Writer, x: Value, *_: Any) -> str:
    return w.number(x, w.result.dtype)


@converts("copy")
def _overwrite(w: Writer, _: Value, source: Any, *rest: Any) -> str:
    return w.expand(w.number(source, w.result.dtype), w.result.shape)


@converts("view _unsafe_view squeeze squeeze.dim squeeze.dims")
def _reshape(w: Writer, x: Value, *_: Any) -> str:
    return w.reshape(x, w.result.shape)


converts("unsqueeze")(lambda w, x, axis: w.op("Unsqueeze", x, w.vector([axis])))
converts("permute")(lambda w, x, order: w.transpose(x, [axis % x.rank for axis in order]))
converts("repeat")(
    lambda w, x, counts: w.op(
        "Tile", w.reshape(x, [1] * (len(counts) - x.rank) + x.shape), w.vector(counts)
    )
)
converts("tril")(lambda w, x, diagonal: w.op("Trilu", x, w.number(diagonal), upper=0))
converts("triu")(lambda w, x, diagonal: w.op("Trilu", x, w.number(diagonal), upper=1))


@converts("expand")
def _expand(w: Writer, x: Value, *_: Any) -> str:
    shape = w.result.shape
    if x.rank == len(shape) and all(map(is_same, x.shape, shape)):
        return x.name
    return w.expand(x, shape)


@converts("cat")
def _concatenate(w: Writer, parts: Sequence[Value], axis: int) -> str:
    # PyTorch lets an empty vector stand among tensors of any rank.
    names = [w.number(x, w.result.dtype) for x in parts if x.rank == w.result.ndim]
    return w.op("Concat", *names, axis=axis)


def _part(w: Writer, x: Value | str, axis: int, start: Any, stop: Any, step: Any = 1) -> str:
    return w.op("Slice", x, *(w.vector([number]) for number in (start, stop, axis, step)))


@converts("slice.Tensor")
def _slice(w: Writer, x: Value, axis: int, start: Any, stop: Any, step: Any) -> str:
    if is_same(x.shape[axis], w.result.shape[axis]) and is_same(step, 1):
        return x.name
    stop = _TO_THE_END if stop is None else stop
    return _part(w, x, axis, 0 if start is None else start, stop, step)


converts("select.int")(lambda w, x, axis, index: w.op("Gather", x, w.number(index), axis=axis))


@converts("split_with_sizes")
def _split(w: Writer, x: Value, sizes: Sequence[Any], axis: int) -> list[str]:
    return w.ops(len(sizes), "Split", x, w.vector(sizes), axis=axis)


@converts("flip")
def _flip(w: Writer, x: Value, axes: Sequence[int]) -> str:
    name = x.name
    for axis in axes if x.rank else ():
        name = _part(w, name, axis, -1, -_TO_THE_END, -1)
    return name


def _counting(w: Writer, length: Any) -> str:
    return w.op("Range", w.number(0), w.number(length), w.number(1))


@converts("unfold")
def _windows(w: Writer, x: Value, axis: int, size: Any, step: Any) -> str:
    axis %= x.rank
    starts = w.op("Mul", _counting(w, w.result.shape[axis]), w.number(step))
    positions = w.op("Add", w.op("Unsqueeze", starts, w.vector([1])), _counting(w, size))
    order = [*range(axis + 1), *range(axis + 2, x.rank + 1), axis + 1]
    return w.transpose(w.op("Gather", x, positions, axis=axis), order)


@converts("diagonal")
def _diagonal(w: Writer, x: Value, offset: int, *axes: int) -> str:
    rows, columns = (axis % x.rank for axis in axes)
    rest, width = [n for n in range(x.rank) if n not in (rows, columns)], x.shape[columns]
    flat_shape = [*(x.shape[n] for n in rest), x.shape[rows] * width]
    flat = w.reshape(w.transpose(x, [*rest, rows, columns]), flat_shape)
    steps = w.op("Mul", _counting(w, w.result.shape[-1]), w.number(width + 1))
    first = offset if offset >= 0 else -offset * width
    return w.op("Gather", flat, w.op("Add", steps, w.number(first)), axis=-1)


@converts("slice_scatter")
def _slice_scatter(
    w: Writer, x: Value, source: Value, axis: int, start: Any, stop: Any, step: Any
) -> str:
    start, stop = 0 if start is None else start, _TO_THE_END if stop is None else stop
    values, length = w.number(source, x.dtype), x.shape[axis]
    if is_same(length, source.shape[axis]):
        return values
    every = _counting(w, length)
    along = [source.shape[axis] if n == axis % x.rank else 1 for n in range(x.rank)]
    positions = w.expand(w.reshape(_part(w, every, 0, start, stop, step), along), source.shape)
    return w.op("ScatterElements", x, positions, values, axis=axis)


@converts("select_scatter")
def _select_scatter(w: Writer, x: Value, source: Value, axis: int, index: Any) -> str:
    values = w.op("Unsqueeze", w.number(source, x.dtype), w.vector([axis]))
    positions = w.op("Expand", w.number(index), w.op("Shape", values))
    return w.op("ScatterElements", x, positions, values, axis=axis)


def _pad(w: Writer, x: Value, pads: Sequence[Any], mode: str, value: Any = 0) -> str:
    """PyTorch lists both ends of each axis, from the last axis backwards."""
    axes = w.vector(range(x.rank - 1, x.rank - 1 - len(pads) // 2, -1))
    amounts = w.vector([*pads[0::2], *pads[1::2]])
    filler = w.number(fitting(value, x.dtype), x.dtype)
    if mode == "constant" or all(statically_known_true(amount >= 0) for amount in pads):
        return w.op("Pad", x, amounts, filler, axes, mode=mode)
    # ONNX would crop first, and PyTorch may repeat what it crops.
    padded = w.op("Pad", x, w.op("Max", amounts, w.number(0)), filler, axes, mode=mode)
    return w.op("Pad", padded, w.op("Min", amounts, w.number(0)), filler, axes)


converts("constant_pad_nd")(lambda w, x, pads, value: _pad(w, x, pads, "constant", value))
for _rank in (1, 2, 3):
    converts(f"reflection_pad{_rank}d")(lambda w, x, pads: _pad(w, x, pads, "reflect"))
    converts(f"replication_pad{_rank}d")(lambda w, x, pads: _pad(w, x, pads, "edge"))


def _filled(w: Writer, value: Any) -> str:
    dtype = w.result.dtype
    return w.expand(w.number(fitting(value, dtype), dtype), w.result.shape)


converts("full full_like")(lambda w, like, value, *_: _filled(w, value))
converts("scalar_tensor")(lambda w, value, *_: _filled(w, value))
converts("empty.memory_format empty_strided empty_permuted new_empty_strided")(
    lambda w, *_: _filled(w, 0)
)


@converts("arange.start_step")
def _range(w: Writer, start: Any, _: Any, step: Any, *rest: Any) -> str:
    """The length is PyTorch's, since ONNX's own could round another way."""
    dtype = w.result.dtype
    exact = torch.float64 if dtype.is_floating_point else torch.int64
    counted = w.cast(_counting(w, w.result.shape[0]), exact)
    if not (is_same(start, 0) and is_same(step, 1)):
        counted = w.op("Add", w.op("Mul", counted, w.number(step, exact)), w.number(start, exact))
    return w.cast(counted, dtype)


def _random(w: Writer, kind: str) -> str:
    dtype = w.result.dtype
    return w.op(kind, _filled(w, 0), dtype=onnx_type(w.held(dtype)))


converts("randn randn_like")(lambda w, *_: _random(w, "RandomNormalLike"))


@converts(torch.ops.prims.uniform.default)
def _between(w: Writer, _: Any, low: Any, high: Any, *rest: Any) -> str:
    if statically_known_true(low > high):
        raise TracedOtherwise(f"it draws from {low} up to {high}")
    start, length = (w.number(x, w.result.dtype) for x in (low, high - low))
    return w.op("Add", w.op("Mul", _uniform(w), length), start)


@converts("rand rand_like")
def _uniform(w: Writer, *_: Any) -> str:
    """A narrow type gets the multiples of its last bit below 1, since rounding could give 1."""
    dtype = w.result.dtype
    if dtype == working_type(dtype):
        return _random(w, "RandomUniformLike")
    steps = w.number(2 / torch.finfo(dtype).eps, torch.float32)
    drawn = w.op("RandomUniformLike", _filled(w, 0), dtype=onnx_type(torch.float32))
    return w.cast(w.op("Div", w.op("Floor", w.op("Mul", drawn, steps)), steps), dtype)
