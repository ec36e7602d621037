"""Layers that cut a part out of a tensor, or pad it."""

from collections.abc import Mapping, Sequence

from tvm_ext.errors import Error
from tvm_ext.frontend.mxnet.layer import Converter, Layer, axis_of, static_size
from tvm_ext.frontend.mxnet.shaping import reshaped
from tvm_ext.frontend.mxnet.writer import Size, Tensor, known

_ENDLESS = 2**63 - 1
_MAX_PARTS = 4096


def window(layer: Layer, data: Tensor, extents: Mapping[int, tuple[Size, Size]]) -> Tensor:
    """The part with this start and length along each axis. It must lie inside `data`."""
    sizes, shape = layer.writer.sizes(data), list(data.shape)
    for axis, (start, length) in extents.items():
        first, count, size = known([start, length, sizes[axis]])
        if first is None or count is None or size is None:
            shape[axis] = None
        elif first < 0 or count < 1 or first + count > size:
            raise Error(f"{count} elements from {first} on lie outside axis {axis} of {data}")
        else:
            shape[axis] = count
        sizes[axis] = length
    starts = [start for start, _ in extents.values()]
    ends = [start + length for start, length in extents.values()]
    vector = layer.writer.vector
    operands = vector(starts), vector(ends), vector(list(extents))
    part = layer.emit("Slice", data, *operands, result_shape=shape)
    # Slice would quietly give less than was asked for. A Reshape then fails, as MXNet does.
    current = layer.writer.sizes(part)
    return reshaped(layer, part, [sizes[n] if n in extents else x for n, x in enumerate(current)])


def padded(
    layer: Layer, data: Tensor, before: Sequence[int], after: Sequence[int], value: float = 0
) -> Tensor:
    """Pads the axes after the second."""
    if not any([*before, *after]):
        return data
    pads = layer.writer.vector([0, 0, *before, 0, 0, *after])
    return layer.emit("Pad", data, pads, layer.writer.constant(value, data.dtype))


def _crop(layer: Layer) -> Tensor:
    data, *like = layer.rest()
    if len(like) > 1 or any(tensor.rank != 4 for tensor in (data, *like)):
        raise Error("it takes one or two inputs, of 4 axes each")
    lengths: Sequence[Size] = layer.per_axis("h_w", 2, 0, least=0)
    starts: Sequence[Size] = layer.per_axis("offset", 2, 0, least=0)
    if like:
        lengths = layer.writer.sizes(like[0])[2:]
    elif 0 in lengths:
        raise Error("with one input, it needs a positive h_w")
    if layer.flag("center_crop", False):
        starts = [(size - n) // 2 for size, n in zip(layer.writer.sizes(data)[2:], lengths)]
    return window(layer, data, dict(enumerate(zip(starts, lengths), 2)))


def _sliced(layer: Layer, data: Tensor, cuts: Mapping[int, slice]) -> Tensor:
    shape, rows = list(data.shape), []
    for axis, cut in cuts.items():
        step, size = cut.step or 1, data.shape[axis]
        first, last = (0, _ENDLESS) if step > 0 else (_ENDLESS, -_ENDLESS)
        start, stop = first if cut.start is None else cut.start, cut.stop
        rows.append((start, last if stop is None else stop, axis, step))
        shape[axis] = size and len(range(size)[cut])
    return layer.emit("Slice", data, *map(layer.writer.vector, zip(*rows)), result_shape=shape)


def _slice(layer: Layer) -> Tensor:
    data, starts, stops = layer.take(), layer.bounds("begin"), layer.bounds("end")
    steps = layer.bounds("step", ()) or [None] * len(starts)
    if not 0 < len(starts) == len(stops) == len(steps) <= data.rank or 0 in steps:
        raise Error(f"begin, end and step must have one length that fits {data}, and no step of 0")
    return _sliced(layer, data, dict(enumerate(map(slice, starts, stops, steps))))


def _slice_axis(layer: Layer) -> Tensor:
    data, start, stop = layer.take(), layer.integer("begin"), layer.integer("end", None)
    axis = axis_of(data, layer.integer("axis"))
    size = layer.writer.sizes(data)[axis]
    start, stop = (size if n is None else size + n if n < 0 else n for n in (start, stop))
    return window(layer, data, {axis: (start, stop - start)})


def _slice_like(layer: Layer) -> Tensor:
    data, axes = layer.take(), layer.integers("axes", ())
    like = layer.take("shape_like", () if axes else [data.rank])
    axes = [axis_of(like, axis_of(data, axis)) for axis in axes or range(data.rank)]
    return window(layer, data, {axis: (0, layer.writer.sizes(like)[axis]) for axis in axes})


def _split(layer: Layer) -> list[Tensor]:
    data, count = layer.take(), layer.integer("num_outputs", least=1)
    axis = axis_of(data, layer.integer("axis", 1))
    if count > _MAX_PARTS:
        raise Error(f"it has {count:,} outputs, over the limit of {_MAX_PARTS:,}")
    if static_size(data, axis) % count:
        raise Error(f"axis {axis} of {data} cannot be split into {count} equal parts")
    parts = layer.writer.several("Split", [data], count, {"axis": axis})
    if layer.flag("squeeze_axis", False):
        return [layer.emit("Squeeze", part, layer.writer.vector([axis])) for part in parts]
    return parts


def _pad(layer: Layer) -> Tensor:
    data = layer.floats(ranks=[4, 5])
    mode = layer.choice("mode", ("constant", "edge", "reflect"))
    value = layer.number("constant_value", 0)
    widths = layer.per_axis("pad_width", 2 * data.rank, 0, least=0)
    if any(widths[:4]):
        raise Error(f"its pad_width {widths} pads the batch or the channels")
    before, after = widths[::2], widths[1::2]
    if mode == "constant":
        return padded(layer, data, before[2:], after[2:], value)
    if mode == "reflect" and any(
        n and max(pair) >= n for n, *pair in zip(data.shape, before, after)
    ):
        raise Error(f"{data} is too small to reflect by {widths}")
    return layer.emit("Pad", data, layer.writer.vector(before + after), mode=mode)


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(("Pad", "pad"), _pad),
    **dict.fromkeys(("SliceChannel", "split"), _split),
    **dict.fromkeys(("slice", "crop"), _slice),
    "Crop": _crop,
    "slice_axis": _slice_axis,
    "slice_like": _slice_like,
}
