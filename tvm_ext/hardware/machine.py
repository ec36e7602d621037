"""The few facts about a processor from which schedules derive their tiles."""

from dataclasses import dataclass

from tvm_ext.hardware import costs, nvidia

GPU_KINDS = ("cuda", "opencl")
ON_CPU = "on_cpu"  # among an OpenCL target's keys: its device is a CPU
DOT_PRODUCTS = ("avx512vnni", "avxvnni", "dotprod")  # the features that multiply bytes
PRECISIONS = ("split", "plain", "split-bf16", "tf32", "int16")  # the default first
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
    is_on_cpu: bool = False  # of an OpenCL device
    # The compute capabilities that CUDA code must run on, such as 75 to 90, and its shared memory
    # where a kernel asks for more than `shared_bytes`.
    oldest: int = 0
    newest: int = 0
    dynamic_bytes: int = 0
    precision: str = "plain"  # how float32 may be multiplied: see `PRECISIONS`
    reports_later: bool = False  # a GPU kernel may leave a fault for the end of the run
    features: frozenset[str] = frozenset()  # LLVM's names for extensions of the instruction set
    core: costs.Core = costs.Core()  # noqa: RUF009  (a tuple)

    @property
    def is_gpu(self) -> bool:
        return self.kind in GPU_KINDS

    @property
    def generation(self) -> nvidia.Generation:
        """The one that CUDA's tiles are chosen for."""
        return nvidia.generation(self.newest)

    def lanes(self, dtype: str) -> int:
        """Elements in one vector register. Narrow integers use only part of it."""
        return self.vector_bytes // max(item_bytes(dtype), 4)
