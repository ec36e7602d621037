"""How a tensor core's factors are held: the instruction, and the values in each 32-bit word."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx

from tvm_ext.hardware.machine import Machine
from tvm_ext.schedules.dsl.builder import Builder, cast, like
from tvm_ext.schedules.dsl.index import Expr
from tvm_ext.schedules.gpu import ptx

# A larger float32 might be rounded to infinity.
_LARGEST_ROUNDED = 3.38e38
_SPLIT_PRODUCTS = 3
_UPPER_HALF, _TF32_BITS = 0xFFFF0000, 0xFFFFE000
# Tensor cores drop the last 13 bits of a float32. On average this factor first adds half of what
# they can hold, and so rounds in one instruction, which keeps NaNs, infinities and exact values.
_NUDGE = 1 + math.log(2) / 2**11


def _bits(x: Expr) -> Expr:
    return tirx.reinterpret("uint32", x)


def _float(bits: Expr) -> Expr:
    return tirx.reinterpret("float32", bits)


def _cut(bits: Expr) -> Expr:
    return bits & like(bits, _TF32_BITS)


def _rounded(x: Expr, dropped: int) -> Expr:
    """The bits of the nearest number without the last `dropped` ones."""
    bits = _bits(x)
    half = tirx.Select(
        tirx.abs(x) < like(x, _LARGEST_ROUNDED), like(bits, 1 << dropped - 1), like(bits, 0)
    )
    return (bits + half) & like(bits, 2**32 - (1 << dropped))


@dataclass(frozen=True)
class Format:
    """With two `parts` a float32 is a sum of narrower numbers, and a product has three terms."""

    instruction: str
    each: int  # values in a word
    parts: int = 1

    @property
    def group(self) -> int:
        """The values in 16 bytes. An instruction takes two such groups."""
        return 4 * self.each

    def word(self, values: Sequence[Expr], part: int) -> Expr:
        """As weights are packed, with operations that any target has."""
        first, *second = (self._encoded(value, part) for value in values)
        return first >> like(first, 16) | second[0] if second else first

    def _encoded(self, value: Expr, part: int) -> Expr:
        """The bits of a float32's part: in the upper half, if a word holds two."""
        if self.instruction == "mma_f16":
            bits = cast(tirx.reinterpret("uint16", cast(value, "float16")), "uint32")
            return bits << like(bits, 16)
        dropped = 16 if self.each == 2 else 13
        if self.parts == 1:
            return _rounded(value, dropped)
        # An infinity goes in the low part, which meets only the other factor's high one. That has
        # the factor's sign, and is zero only if the factor is.
        sign = _float(_bits(value) & like(_bits(value), 0xBF800000))  # of an infinity, +1 or -1
        is_infinite = tirx.EQ(tirx.abs(value), like(value, math.inf))
        finite = tirx.Select(is_infinite, sign, value)
        high = _rounded(finite, dropped) if self.each == 2 else _cut(_bits(finite))  # as below
        return _rounded(value - _float(high), dropped) if part else high

    def in_kernel(self, k: Builder, values: Sequence[Expr]) -> list[Expr]:
        """The words of float32 values, one part after another."""
        if self.each == 2:
            pairs = list(zip(values[::2], values[1::2]))
            return [k.let(self.word(x, part)) for part in range(self.parts) for x in pairs]
        if self.parts == 1:
            return [
                k.let(_bits(ptx.value("times_toward_zero", x, like(x, _NUDGE)))) for x in values
            ]
        # Here too an infinity goes in the low part. The high part is cut off and not rounded, so
        # that both have one sign, and no product of parts can be the opposite infinity.
        highs = [k.let(ptx.value("high_part", x)) for x in values]
        return [*highs, *(k.let(_bits(x - _float(high))) for x, high in zip(values, highs))]

    def from_whole(self, k: Builder, words: Sequence[Expr]) -> list[Expr]:
        """The same, for words that hold a tensor's own type."""
        return list(words) if self.each == 2 else self.in_kernel(k, [_float(x) for x in words])

    def decoded(self, words: Sequence[Expr], is_whole: bool) -> list[Expr]:
        """The values of a word, from each of its parts. Not for float16."""
        if self.each == 2:
            halves = [[x << like(x, 16) for x in words], [x & like(x, _UPPER_HALF) for x in words]]
        else:
            halves = [list(words if is_whole or self.parts > 1 else map(_cut, words))]
        return [sum(map(_float, rest), _float(first)) for first, *rest in halves]


# The values of the parameter "tensor_cores".
FLOAT16, BFLOAT16, SPLIT_BF16, TF32, SPLIT_TF32 = 1, 2, 3, 4, 5
FORMATS = {
    FLOAT16: Format("mma_f16", 2),
    BFLOAT16: Format("mma_bf16", 2),
    SPLIT_BF16: Format("mma_bf16", 2, parts=2),
    TF32: Format("mma_tf32", 1),
    SPLIT_TF32: Format("mma_tf32", 1, parts=2),
}


def chosen(dtype: str, machine: Machine) -> int | None:
    """The format in which tensor cores multiply a type, if they may."""
    number = {"float16": FLOAT16, "bfloat16": BFLOAT16}.get(dtype)
    if dtype == "float32":
        number = {"split": SPLIT_TF32, "split-bf16": SPLIT_BF16, "tf32": TF32}.get(
            machine.precision
        )
    if number == SPLIT_TF32 and machine.generation.tf32_speed <= _SPLIT_PRODUCTS:
        return None  # one plain multiply-add is quicker, and as exact
    return number if machine.newest >= (75 if number == FLOAT16 else 80) else None
