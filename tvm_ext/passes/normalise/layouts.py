"""Moves a tensor between a layout such as NHWC or NCHW4c and the plain order of its axes."""

import re
from collections.abc import Sequence

from tvm import relax

from tvm_ext.errors import Error
from tvm_ext.ir.tensors import Dim, Expr, describe, dims_of


class Layout:
    """`text` orders the letters of `plain`. In NCHW4c, `4c` is the inner part of the axis C."""

    def __init__(self, text: str, plain: str) -> None:
        parts = re.findall(r"[A-Z]|[1-9]\d*[a-z]", text) if isinstance(text, str) else []
        self._text, self._plain, self._letters = text, plain, [part[-1] for part in parts]
        self._blocks = {part[-1].upper(): int(part[:-1]) for part in parts if len(part) > 1}
        self._split = [x for axis in plain for x in (axis, axis.lower()) if x in self._letters]
        expected = [*plain, *(axis.lower() for axis in plain if axis in self._blocks)]
        if "".join(parts) != text or sorted(self._letters) != sorted(expected):
            raise Error(f"the layout {text!r} is not an order of the axes {plain}")

    def dims(self, plain_dims: Sequence[Dim]) -> list[Dim]:
        """The shape that a tensor has in this layout."""
        sizes = dict(zip(self._plain, plain_dims))
        for axis, block in self._blocks.items():
            if not isinstance(sizes[axis], int) or sizes[axis] % block:
                raise Error(f"{sizes[axis]} does not divide into the blocks of {self._text}")
            sizes[axis], sizes[axis.lower()] = sizes[axis] // block, block
        return [sizes[letter] for letter in self._letters]

    def read(self, bb: relax.BlockBuilder, tensor: Expr) -> Expr:
        """`tensor`, which has this layout, in the plain order."""
        sizes = dict(zip(self._letters, dims_of(tensor)))
        inner = [(sizes.get(axis.lower()), block) for axis, block in self._blocks.items()]
        if tensor.ty.ndim != len(self._letters) or any(size != block for size, block in inner):
            raise Error(f"the shape {describe(dims_of(tensor))} is not in the layout {self._text}")
        tensor = _reordered(bb, tensor, self._letters, self._split)
        merged = [sizes[axis] * self._blocks.get(axis, 1) for axis in self._plain]
        return bb.emit(relax.op.reshape(tensor, merged)) if self._blocks else tensor

    def write(self, bb: relax.BlockBuilder, tensor: Expr) -> Expr:
        """`tensor`, which has the plain order, in this layout."""
        if self._blocks:
            sizes = dict(zip(self._letters, self.dims(dims_of(tensor))))
            tensor = bb.emit(relax.op.reshape(tensor, [sizes[letter] for letter in self._split]))
        return _reordered(bb, tensor, self._split, self._letters)


def of_convolution(
    rank: int, transposed: bool, data: str, weights: str, result: str
) -> tuple[Layout, Layout, Layout]:
    """The layouts of a convolution's tensors, whose plain orders are those of our kernels."""
    axes = "DHW"[-rank:]
    channels = "IO" if transposed else "OI"
    return Layout(data, f"NC{axes}"), Layout(weights, channels + axes), Layout(result, f"NC{axes}")


def _reordered(bb: relax.BlockBuilder, tensor: Expr, old: list[str], new: list[str]) -> Expr:
    order = [old.index(letter) for letter in new]
    return tensor if old == new else bb.emit(relax.op.permute_dims(tensor, order))
