"""The few facts about a processor from which schedules derive their tiles."""

from dataclasses import dataclass

GPU_KINDS = ("cuda", "opencl")
DOT_PRODUCTS = ("avx512vnni", "avxvnni", "dotprod")  # the features that multiply bytes
_ITEM_BYTES = {"bfloat16": 2, "bool": 1}


def item_bytes(dtype: str) -> int:
    """The size of one element."""
    return _ITEM_BYTES.get(dtype) or int("".join(filter(str.isdigit, dtype))) // 8


@dataclass(frozen=True)
class Machine:
    """A target as schedules see it. `kind` is TVM's target kind."""

    kind: str
    vector_bytes: int
    registers: int
    l2_bytes: int
    cores: int
    fast_gather: bool = False  # one instruction keeps a cache miss in flight for each lane
    # On a GPU, `registers` are a thread's, and `cores` is how many blocks it takes to fill it.
    threads: int = 1  # in a block: 64 or 256
    shared_bytes: int = 0
    image_side: int = 0  # 0 unless textures pay
    image_layers: int = 0
    features: frozenset[str] = frozenset()  # LLVM's names for extensions of the instruction set

    @property
    def is_gpu(self) -> bool:
        return self.kind in GPU_KINDS

    def lanes(self, dtype: str) -> int:
        """Elements in one vector register. Narrow integers use only part of it."""
        return self.vector_bytes // max(item_bytes(dtype), 4)
