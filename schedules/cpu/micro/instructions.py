"""The instructions that multiply and add, as data.

Each adds to every 32-bit lane of a sum the products of `terms` neighbouring elements of the data
and of the weights. So a kernel broadcasts 32 bits of data a step, whatever those hold.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Quantisation
from tvm_ext.schedules.dsl.builder import cast, constant, like, vector_type, width_of
from tvm_ext.schedules.dsl.index import Expr

Adding = Callable[[Expr, Expr, Expr], Expr]  # from the sums, the data and the weights


@dataclass(frozen=True)
class Instruction:
    """Integer weights are int8 in memory, and are widened to `weights` as they are loaded."""

    name: str
    data: str
    weights: str
    terms: int
    add: Adding
    slots: float = 1  # what one vector of sums takes, in multiply-adds
    latency: float = 0  # until the sum can be added to again, if not that of a multiply-add
    registers: int = 0  # for values on the way
    # LLVM adds the integer products of unrolled steps to each other, and runs out of registers.
    unroll: int = 4

    @property
    def sums(self) -> str:
        return self.data if self.terms == 1 else "int32"


def plain(dtype: str) -> Instruction:
    """A multiply-add of one type."""
    return Instruction("fma", dtype, dtype, 1, _plain)


def shift(dtype: str, wanted: str) -> int:
    """What is added to bytes of one type, and to their zero point, to make them fit the other."""
    return {("uint8", "int8"): -128, ("int8", "uint8"): 128}.get((dtype, wanted), 0)


def converted(value: Expr, dtype: str, wanted: str) -> Expr:
    """Shifting by 128 in a byte flips its top bit."""
    value = cast(value, wanted)
    return value ^ like(value, shift(dtype, wanted)) if shift(dtype, wanted) else value


def _call(name: str, dtype: str, lanes: int, *args: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(vector_type(dtype, lanes), f"llvm.{name}", *args)


def _plain(sums: Expr, data: Expr, weights: Expr) -> Expr:
    return sums + data * weights


@functools.cache  # equal instructions share their parts
def _dot(name: str) -> Adding:
    return lambda sums, *factors: _call(name, "int32", width_of(sums), sums, *factors)


@functools.cache
def _word_pairs(name: str) -> Adding:
    return lambda sums, *factors: sums + _call(name, "int32", width_of(sums), *factors)


@functools.cache
def _byte_pairs(bytes_name: str, words_name: str) -> Adding:
    def add(sums: Expr, data: Expr, weights: Expr) -> Expr:
        words = 2 * width_of(sums)
        pairs = _call(bytes_name, "int16", words, cast(data, "int8"), weights)
        return _word_pairs(words_name)(sums, pairs, constant(1, "int16", words))

    return add


# By the bytes of a vector: the feature, and LLVM's names for pmaddubsw and pmaddwd.
_X86 = {
    64: ("avx512bw", "x86.avx512.pmaddubs.w.512", "x86.avx512.pmaddw.d.512"),
    32: ("avx2", "x86.avx2.pmadd.ub.sw", "x86.avx2.pmadd.wd"),
    16: ("ssse3", "x86.ssse3.pmadd.ub.sw.128", "x86.sse2.pmadd.wd"),
}


def choose(levels: Quantisation | None, machine: Machine) -> Instruction:
    """The quickest one that is exact."""
    features, size = machine.features, machine.vector_bytes
    if levels is None:
        return plain("float32")
    if ("avx512vnni" if size == 64 else "avxvnni") in features:
        return Instruction("vnni", "uint8", "int8", 4, _dot(f"x86.avx512.vpdpbusd.{8 * size}"))
    if "dotprod" in features:
        return Instruction("sdot", "int8", "int8", 4, _dot("aarch64.neon.sdot"))
    feature, of_bytes, of_words = _X86[size]
    if feature not in features:
        return Instruction("multiply", "int32", "int32", 1, _plain, registers=1, unroll=1)
    if levels.small_weights:
        # It saturates at 16 bits, which two products with such weights cannot reach.
        add = _byte_pairs(of_bytes, of_words)
        return Instruction(
            "pmaddubsw", "uint8", "int8", 4, add, 2, latency=1, registers=2, unroll=1
        )
    return _pmaddwd(size)


def of_shorts(machine: Machine) -> Instruction | None:
    """For int16, if that is quicker than float32. NEON multiplies no more of them at once."""
    features, size = machine.features, machine.vector_bytes
    if ("avx512vnni" if size == 64 else "avxvnni") in features:
        return Instruction("vnni", "int16", "int16", 2, _dot(f"x86.avx512.vpdpwssd.{8 * size}"))
    return _pmaddwd(size) if _X86[size][0] in features else None


def _pmaddwd(size: int) -> Instruction:
    add = _word_pairs(_X86[size][2])
    return Instruction("pmaddwd", "int16", "int16", 2, add, 1.2, latency=1, registers=1, unroll=1)
