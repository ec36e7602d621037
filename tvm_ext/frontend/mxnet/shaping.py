"""Layers that reshape, reorder, repeat or join tensors."""

import math
from collections.abc import Sequence

from tvm_ext.errors import Error
from tvm_ext.frontend.mxnet.layer import Converter, Layer, axis_of, fits, static_size
from tvm_ext.frontend.mxnet.writer import Size, Tensor, check_shape, known

_COPY, _INFER, _COPY_REST, _MERGE, _SPLIT = 0, -1, -2, -3, -4  # Reshape's codes


def reshaped(layer: Layer, data: Tensor, sizes: Sequence[Size]) -> Tensor:
    """One of `sizes` may be -1."""
    old = layer.writer.sizes(data)
    # Run-time sizes that are on both sides cancel, which often leaves a number for the -1.
    above, below = list(old), []
    for size in sizes:
        if size in above:
            above.remove(size)
        elif size != _INFER:
            below.append(size)
    inferred = None
    total, given = ([n for n in side if isinstance(n, int)] for side in (above, below))
    if (total, given) == (above, below):
        inferred, remainder = divmod(math.prod(total), math.prod(given))
        if remainder or (_INFER not in sizes and inferred != 1):
            wanted = Tensor("", data.dtype, known(sizes))
            raise Error(f"{data} cannot be reshaped to {wanted}")
    shape = tuple(inferred if size == _INFER else size for size in known(sizes))
    check_shape(Tensor("", data.dtype, shape), "its result")
    if shape == data.shape and shape.count(None) <= 1 and inferred is not None:
        return data
    codes = [
        shape[n] or (_COPY if old[n : n + 1] == [size] else size) for n, size in enumerate(sizes)
    ]
    return layer.emit("Reshape", data, layer.writer.vector(codes), result_shape=shape)


def swapped(layer: Layer, data: Tensor, first: int, second: int) -> Tensor:
    order = list(range(data.rank))
    a, b = axis_of(data, first), axis_of(data, second)
    order[a], order[b] = b, a
    return data if a == b else layer.emit("Transpose", data, perm=order)


def flattened(layer: Layer, data: Tensor, width: int = _INFER) -> Tensor:
    return reshaped(layer, data, [layer.writer.sizes(data)[axis_of(data, 0)], width])


def _reshape(layer: Layer) -> Tensor:
    data, codes = layer.take(), layer.integers("shape", (), least=_SPLIT)
    step = -1 if layer.flag("reverse", False) else 1
    # Old files hold these two beside `shape`, which wins.
    target, keeps_first = layer.integers("target_shape", (), 0), layer.flag("keep_highest", False)
    if not codes:
        codes, step = [size or _INFER for size in target], 1
        codes[:1] = [_COPY] if keeps_first else codes[:1]
    try:
        sizes = _decoded(codes[::step], layer.writer.sizes(data)[::step])[::step]
    except IndexError:
        sizes = []
    if not sizes or sizes.count(_INFER) > 1:
        raise Error(f"the shape {codes} does not fit {data}")
    return reshaped(layer, data, sizes)


def _decoded(codes: list[int], old: list[Size]) -> list[Size]:
    """Uses up both lists from the front, and raises IndexError if they do not go together."""
    new: list[Size] = []
    while codes:
        code = codes.pop(0)
        if code == _COPY:
            new.append(old.pop(0))
        elif code == _COPY_REST:
            new, old = new + old, []
        elif code == _MERGE:
            new.append(old.pop(0) * old.pop(0))
        elif code == _SPLIT:
            whole, parts = old.pop(0), [codes.pop(0), codes.pop(0)]
            if max(parts) < 1 or min(parts) < _INFER or 0 in parts:
                raise IndexError
            split = [whole // max(parts) if part == _INFER else part for part in parts]
            if isinstance(whole, int) and math.prod(split) != whole:
                raise IndexError
            new += split
        else:
            new.append(code)
            del old[:1]
    return new


def _reshape_like(layer: Layer) -> Tensor:
    data, like = layer.take("lhs"), layer.take("rhs")
    sizes = layer.writer.sizes(data)
    replaced, taken = (
        slice(layer.integer(f"{side}_begin", None), layer.integer(f"{side}_end", None))
        for side in ("lhs", "rhs")
    )
    sizes[replaced] = layer.writer.sizes(like)[taken]
    return reshaped(layer, data, sizes)


def _transpose(layer: Layer) -> Tensor:
    data, every = layer.take(), layer.integers("axes", ())
    order = [axis_of(data, axis) for axis in every] or list(range(data.rank))[::-1]
    if sorted(order) != list(range(data.rank)) or not order:
        raise Error(f"the axes {every} are no order of those of {data}")
    return layer.emit("Transpose", data, perm=order)


def _expand_dims(layer: Layer) -> Tensor:
    data = layer.take()
    return layer.emit("Unsqueeze", data, layer.writer.vector([layer.integer("axis")]))


def _squeeze(layer: Layer) -> Tensor:
    data = layer.take()
    axes = [axis_of(data, axis) for axis in layer.integers("axis", ())]
    axes = axes or [axis for axis in range(data.rank) if static_size(data, axis) == 1]
    if not all(data.shape[axis] in (1, None) for axis in axes):
        raise Error(f"the axes {axes} of {data} do not all have the size 1")
    kept = [size for axis, size in enumerate(layer.writer.sizes(data)) if axis not in axes]
    return reshaped(layer, data, kept or [1])  # MXNet has no scalars


def _concat(layer: Layer) -> Tensor:
    parts = layer.rest()
    return layer.emit("Concat", *parts, axis=axis_of(parts[0], layer.integer("dim", 1)))


def _tile(layer: Layer) -> Tensor:
    data, repeats = layer.take(), layer.integers("reps", least=1)
    data = reshaped(layer, data, [*[1] * (len(repeats) - data.rank), *layer.writer.sizes(data)])
    repeats = [1] * (data.rank - len(repeats)) + repeats
    return layer.emit("Tile", data, layer.writer.vector(repeats))


def _broadcast(layer: Layer) -> Tensor:
    data = layer.take("lhs" if layer.op == "broadcast_like" else "data")
    sizes = layer.writer.sizes(data)
    if layer.op == "broadcast_like":
        sizes = layer.writer.sizes(layer.take("rhs", [data.rank]))
    else:
        sizes = [new or old for new, old in zip(layer.per_axis("shape", data.rank, 0, 0), sizes)]
    if not fits([None if size == 1 else size for size in data.shape], known(sizes)):
        raise Error(f"{data} cannot be broadcast to {Tensor('', data.dtype, known(sizes))}")
    return layer.emit("Expand", data, layer.writer.vector(sizes), result_shape=known(sizes))


def _move_blocks(layer: Layer) -> Tensor:
    data, block = layer.take(ranks=[4]), layer.integer("block_size", least=1)
    batch, channels, height, width = layer.writer.sizes(data)
    if layer.op == "depth_to_space":
        parts = [batch, block, block, channels // (block * block), height, width]
        order, sizes = [0, 3, 4, 1, 5, 2], [batch, parts[3], height * block, width * block]
    else:
        parts = [batch, channels, height // block, block, width // block, block]
        order, sizes = [0, 3, 5, 1, 2, 4], [batch, channels * block * block, parts[2], parts[4]]
    if 0 in parts:
        raise Error(f"{data} is too small for blocks of {block}")
    return reshaped(layer, layer.emit("Transpose", reshaped(layer, data, parts), perm=order), sizes)


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(("Concat", "concat"), _concat),
    **dict.fromkeys(("Flatten", "flatten"), lambda layer: flattened(layer, layer.take())),
    **dict.fromkeys(("Reshape", "reshape"), _reshape),
    **dict.fromkeys(
        ("SwapAxis", "swapaxes"),
        lambda x: swapped(x, x.take(), x.integer("dim1", 0), x.integer("dim2", 0)),
    ),
    **dict.fromkeys(("broadcast_like", "broadcast_to"), _broadcast),
    **dict.fromkeys(("depth_to_space", "space_to_depth"), _move_blocks),
    "expand_dims": _expand_dims,
    "reshape_like": _reshape_like,
    "squeeze": _squeeze,
    "tile": _tile,
    "transpose": _transpose,
}
