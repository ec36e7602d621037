"""Tensors in image memory, four channels a texel, and the kernels that move them in and out."""

from collections.abc import Sequence

import tvm
from tvm import tirx

from tvm_ext.hardware.machine import Machine, item_bytes
from tvm_ext.problems import TensorSpec, accumulator_dtype
from tvm_ext.schedules.dsl.builder import Lanes, cast, lane_numbers, shuffle, vector_type
from tvm_ext.schedules.dsl.index import Expr, Index, ceil_div, dot, product, row_major_strides
from tvm_ext.schedules.gpu.builder import GpuBuilder, guarded

# TVM's names. Activations are [N, C / 4, H, W, 4], a layer for each of the first two axes' pairs.
ACTIVATIONS, WEIGHTS = "global.texture", "global.texture-weight"
TEXEL = 4


def blocked(spec: TensorSpec) -> TensorSpec:
    """An activation's shape as an image. Channels past the last hold zeros."""
    batch, channels, *rest = spec.shape
    return TensorSpec((batch, ceil_div(channels, TEXEL), *rest, TEXEL), spec.dtype)


def lanes(texel: Expr) -> list[Expr]:
    return [shuffle([texel], [lane]) for lane in range(TEXEL)]


class Image:
    """Declares the next parameter as an image. TVM's own flattening miscompiles stores."""

    def __init__(self, k: GpuBuilder, spec: TensorSpec, scope: str) -> None:
        self._k, self._dtype = k, spec.dtype
        self._data = k.opaque_parameter("image", spec, scope).data
        self._bits = 8 * TEXEL * item_bytes(spec.dtype)

    def read(self, layer: Index, y: Index, x: Index) -> Expr:
        place = [self._k.index(n) for n in (x, y, layer)]
        texel = self._call(
            "load", vector_type(self._dtype, TEXEL), *place, self._bits, lane_numbers(TEXEL)
        )
        return self._k.let(cast(texel, accumulator_dtype(self._dtype)))

    def write(self, layer: Index, y: Index, x: Index, values: Sequence[Expr]) -> None:
        place = [self._k.index(n) for n in (x, y, layer)]
        # TVM prints a vector made of scalars in CUDA's syntax, so they pass through an array.
        staged = self._k.scratch(TEXEL, accumulator_dtype(self._dtype))
        for lane, value in enumerate(values):
            staged[lane] = value
        texel = cast(staged.load(0, Lanes(TEXEL)), self._dtype)
        self._k.emit(
            tirx.Evaluate(self._call("store", "void", *place, self._bits, self._k.let(texel)))
        )

    def _call(self, name: str, dtype: str, *arguments: Expr) -> Expr:
        return tirx.call_intrin(
            dtype, tvm.ir.Op.get(f"tirx.texture2d_{name}"), self._data, *arguments
        )


def converter(spec: TensorSpec, machine: Machine, inwards: bool) -> tirx.PrimFunc:
    """From a buffer to an image, or back."""
    k, channels = GpuBuilder(machine), spec.shape[1]
    if inwards:
        buffer, image = k.parameter("buffer", spec), Image(k, blocked(spec), ACTIVATIONS)
    else:
        image, buffer = Image(k, blocked(spec), ACTIVATIONS), k.parameter("buffer", spec)
    grid, strides = k.sizes(blocked(spec).shape[:-1]), row_major_strides(k.sizes(spec.shape))
    for item in k.each(product(grid)):
        batch, block, y, x = k.unravel(item, grid)
        own = [block * TEXEL + lane for lane in range(TEXEL)]
        places = [(n < channels, dot([batch, n, y, x], strides)) for n in own]
        layer = batch * grid[1] + block
        if inwards:
            image.write(layer, y, x, [guarded(exists, buffer[at]) for exists, at in places])
            continue
        for (exists, at), value in zip(places, lanes(image.read(layer, y, x))):
            for _ in k.when(exists):
                buffer[at] = value
    return k.finish()
