"""Reading and writing at indices."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from tvm_ext.dynamo import tensors
from tvm_ext.dynamo.operators.registry import converts
from tvm_ext.dynamo.writer import Unsupported, Value, Writer, fitting, is_same

NEGATIVE = -(2**62)  # stands for any negative index, and is outside every axis
# ONNX's name for each, and the value that changes nothing.
_REDUCTIONS: dict[str, tuple[str, float]] = {
    "sum": ("add", 0),
    "mean": ("add", 0),
    "prod": ("mul", 1),
}
_REDUCTIONS |= {"amax": ("max", -math.inf), "amin": ("min", math.inf)}


def _from_the_start(w: Writer, indices: Value) -> str:
    """PyTorch refuses a negative index here, and ONNX would count it from the end."""
    name = w.number(indices)
    return w.op("Where", w.op("Less", name, w.number(0)), w.number(NEGATIVE), name)


def _with_an_axis(w: Writer, name: str, like: Value) -> str:
    """PyTorch indexes a scalar as a vector of one element."""
    return name if like.rank else w.reshape(name, [1])


@converts("embedding")
def _embedding(w: Writer, table: Value, indices: Value, *_: Any) -> str:
    return w.op("Gather", table, _from_the_start(w, indices))


@converts("index_select")
def _index_select(w: Writer, x: Value, axis: int, indices: Value) -> str:
    picked = w.op("Gather", _with_an_axis(w, x.name, x), _from_the_start(w, indices), axis=axis)
    return w.reshape(picked, w.result.shape)


@converts("gather")
def _gather(w: Writer, x: Value, axis: int, indices: Value, _: bool) -> str:
    if is_same(w.result.numel(), 0):  # PyTorch then takes indices of any rank
        return w.expand(w.number(0, x.dtype), w.result.shape)
    positions = _with_an_axis(w, _from_the_start(w, indices), indices)
    picked = w.op("GatherElements", _with_an_axis(w, x.name, x), positions, axis=axis)
    return picked if indices.rank else w.reshape(picked, [])


def _scatter(w: Writer, x: Value, axis: int, indices: Value, source: Any, how: str = "none") -> str:
    values = w.number(fitting(source, x.dtype), x.dtype)
    if not isinstance(source, Value) or not source.rank:
        values = w.expand(values, indices.shape)
    elif not all(map(is_same, source.shape, indices.shape)):  # the source may be larger
        values = w.op("Slice", values, w.vector([0] * source.rank), w.vector(indices.shape))
    positions, values = (
        _with_an_axis(w, n, indices) for n in (_from_the_start(w, indices), values)
    )
    data = _with_an_axis(w, x.name, x)
    written = w.op("ScatterElements", data, positions, values, axis=axis, reduction=how)
    return written if x.rank else w.reshape(written, [])


converts("scatter.src scatter.value")(_scatter)
converts("scatter_add")(functools.partial(_scatter, how="add"))


@converts("scatter_reduce.two")
def _scatter_reduce(
    w: Writer, x: Value, axis: int, indices: Value, source: Value, how: str, counts_own: bool
) -> str:
    if not x.dtype.is_floating_point:
        raise Unsupported("it reduces integers at indices")
    kind, neutral = _REDUCTIONS[how]
    start = x if counts_own else x._replace(name=_scatter(w, x, axis, indices, neutral))
    reduced = _scatter(w, start, axis, indices, source, kind)
    if how != "mean":
        return reduced
    own = x._replace(name=w.expand(w.number(int(counts_own), x.dtype), x.shape))
    return w.op(
        "Div", reduced, w.op("Max", _scatter(w, own, axis, indices, 1, "add"), w.number(1, x.dtype))
    )


@converts("as_strided")
def _as_strided(
    w: Writer, x: Value, shape: Sequence[Any], strides: Sequence[Any], start: Any
) -> str:
    """Only within a tensor that is all of its memory."""
    order, fake = tensors.memory_order(x.fake), x.fake
    is_whole = is_same(fake.untyped_storage().nbytes(), fake.numel() * fake.element_size())
    if not (is_whole and fake.permute(order).is_contiguous() and is_same(fake.storage_offset(), 0)):
        raise Unsupported("it has as_strided on a part of a tensor")
    axes = zip(x.shape, shape, fake.stride(), strides)
    if (
        is_same(x.shape, [*shape])
        and not start
        and all(is_same(n, 1) or is_same(a, b) for n, _, a, b in axes)
    ):
        return x.name
    places = w.number(start or 0)
    for size, stride in zip(shape, strides):
        steps = w.op(
            "Mul", w.op("Range", w.number(0), w.number(size), w.number(1)), w.number(stride)
        )
        places = w.op("Add", w.op("Unsqueeze", places, w.vector([-1])), steps)
    return w.op("Gather", w.reshape(w.transpose(x, order), [fake.numel()]), places)


class _Advanced:
    """An index with a tensor or None for each of the first axes, as GatherND wants it."""

    def __init__(self, w: Writer, x: Value, indices: Sequence[Value | None]) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
            raise Unsupported("it indexes with a mask")
        common = list(torch.broadcast_shapes(*(index.fake.shape for index in given.values())))
        rest = [axis for axis in range(x.rank) if axis not in given]
        self.order = [*given, *rest]  # of the axes of `x`
        self.shape = [*common, *(x.shape[axis] for axis in rest)]  # of what is picked
        columns = [w.expand(w.number(index), common) for index in given.values()]
        last = w.vector([-1])
        self.positions = w.op("Concat", *(w.op("Unsqueeze", c, last) for c in columns), axis=-1)
        # The indices' axes take the place of adjacent indexed axes, and otherwise come first.
        is_adjacent = max(given) - min(given) == len(given) - 1
        before, axes = min(given) if is_adjacent else 0, range(len(self.shape))
        own = len(common)
        self.placed = [*axes[own : own + before], *axes[:own], *axes[own + before :]]


@converts("index.Tensor _unsafe_index.Tensor")
def _index(w: Writer, x: Value, indices: Sequence[Value | None]) -> str:
    (axis, first), *others = [(n, index) for n, index in enumerate(indices) if index is not None]
    if not others and first.dtype in (torch.int32, torch.int64):
        return w.op("Gather", x, first, axis=axis)
    index = _Advanced(w, x, indices)
    return w.transpose(w.op("GatherND", w.transpose(x, index.order), index.positions), index.placed)


@converts("index_put _unsafe_index_put")
def _index_put(w: Writer, x: Value, indices: Sequence[Any], source: Value, adds: bool) -> str:
    mask, values = indices[0], w.number(source, x.dtype)
    if len(indices) == 1 and mask.dtype == torch.bool and not source.rank and not adds:
        return w.op("Where", w.reshape(mask, mask.shape + [1] * (x.rank - mask.rank)), values, x)
    index = _Advanced(w, x, indices)
    placed = w.expand(values, [index.shape[axis] for axis in index.placed])
    updates = w.transpose(placed, tensors.inverse(index.placed))
    data, how = w.transpose(x, index.order), "add" if adds else "none"
    written = w.op("ScatterND", data, index.positions, updates, reduction=how)
    return w.transpose(written, tensors.inverse(index.order))


@converts("_assert_async.msg")
def _assert(w: Writer, condition: Value, message: str) -> str:
    return w.assertion(w.number(condition, torch.bool), message)
