"""The extensions that generated code may use, and whether a processor can run a library."""

from collections.abc import Collection
from typing import NamedTuple

from tvm_ext.errors import Error


class Word(NamedTuple):
    """A register of x86's CPUID, counted from EAX. The leaf -1 stands for Arm's AT_HWCAP."""

    leaf: int
    subleaf: int
    position: int


class Feature(NamedTuple):
    """`name` is LLVM's. Python asks NumPy for it, and the C library reads the `bit` of a `word`."""

    name: str
    in_numpy: str
    word: Word
    bit: int


_FIRST_ECX = Word(1, 0, 2)
_SEVENTH_EBX = Word(7, 0, 1)
_SEVENTH_ECX = Word(7, 0, 2)
_EXTENDED_ECX = Word(0x80000001, 0, 2)
_HWCAP = Word(-1, 0, 0)

FEATURES = [
    Feature("ssse3", "SSSE3", _FIRST_ECX, 9),
    Feature("fma", "FMA3", _FIRST_ECX, 12),
    Feature("sse4.1", "SSE41", _FIRST_ECX, 19),
    Feature("sse4.2", "SSE42", _FIRST_ECX, 20),
    Feature("movbe", "MOVBE", _FIRST_ECX, 22),
    Feature("popcnt", "POPCNT", _FIRST_ECX, 23),
    Feature("avx", "AVX", _FIRST_ECX, 28),
    Feature("f16c", "F16C", _FIRST_ECX, 29),
    Feature("bmi", "BMI", _SEVENTH_EBX, 3),
    Feature("avx2", "AVX2", _SEVENTH_EBX, 5),
    Feature("bmi2", "BMI2", _SEVENTH_EBX, 8),
    Feature("avx512f", "AVX512F", _SEVENTH_EBX, 16),
    Feature("avx512dq", "AVX512DQ", _SEVENTH_EBX, 17),
    Feature("avx512ifma", "AVX512IFMA", _SEVENTH_EBX, 21),
    Feature("avx512cd", "AVX512CD", _SEVENTH_EBX, 28),
    Feature("avx512bw", "AVX512BW", _SEVENTH_EBX, 30),
    Feature("avx512vl", "AVX512VL", _SEVENTH_EBX, 31),
    Feature("avx512vbmi", "AVX512VBMI", _SEVENTH_ECX, 1),
    Feature("avx512vbmi2", "AVX512VBMI2", _SEVENTH_ECX, 6),
    Feature("avx512vnni", "AVX512VNNI", _SEVENTH_ECX, 11),
    Feature("avx512bitalg", "AVX512BITALG", _SEVENTH_ECX, 12),
    Feature("avx512vpopcntdq", "AVX512VPOPCNTDQ", _SEVENTH_ECX, 14),
    Feature("avx512fp16", "AVX512FP16", Word(7, 0, 3), 23),
    Feature("avxvnni", "", Word(7, 1, 0), 4),
    Feature("lzcnt", "LZCNT", _EXTENDED_ECX, 5),
    Feature("fma4", "FMA4", _EXTENDED_ECX, 16),
    Feature("fullfp16", "ASIMDHP", _HWCAP, 10),
    Feature("dotprod", "ASIMDDP", _HWCAP, 20),
    Feature("sve", "SVE", _HWCAP, 22),
]


class Processor(NamedTuple):
    architecture: str
    features: Collection[str]


def require_cover(needed: Processor, given: Processor, name: str) -> None:
    """`name` is that of the machine which has `given`."""
    start = "the model was compiled for"
    if needed.architecture != given.architecture:
        raise Error(f"{start} {needed.architecture}, and {name} is {given.architecture}")
    missing = [x for x in needed.features if x not in given.features]
    if missing:
        raise Error(f"{start} a CPU with {', '.join(missing)}, which {name} lacks")
