"""The few lines of PTX that tensor cores need, each in a function that a kernel can call."""

from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call

from tvm_ext.schedules.dsl.builder import Builder
from tvm_ext.schedules.dsl.index import Expr

_SHARED = '"r"((unsigned)__cvta_generic_to_shared({}))'
_SUMS = '"+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])'


def _since_ampere(statement: str, otherwise: str = "") -> str:
    return f"\n#if __CUDA_ARCH__ >= 800\n{statement}\n#else\n{otherwise}\n#endif\n"


def _mma(shape: str, dtype: str, a: list[int], b: list[int]) -> str:
    """`a` and `b` number the registers of the factors."""
    inputs = [*(f'"r"(a[{n}])' for n in a), *(f'"r"(b{n})' for n in b)]
    places = [f"%{4 + n}" for n in range(len(inputs))]
    lists = [["%0", "%1", "%2", "%3"], places[: len(a)], places[len(a) :]]
    operands = ", ".join("{" + ",".join(x) + "}" for x in (*lists, lists[0]))
    instruction = f"mma.sync.aligned.{shape}.row.col.f32.{dtype}.{dtype}.f32"
    return f'asm volatile("{instruction} {operands};" : {_SUMS} : {", ".join(inputs)});'


_WHOLE = [0, 1, 2, 3], [0, 1]
_FACTORS = "float* c, unsigned* a, unsigned b0, unsigned b1"
_IN_HALVES = _mma("m16n8k8", "f16", [0, 1], [0]) + _mma("m16n8k8", "f16", [2, 3], [1])
# Each one's parameters and body.
_FUNCTIONS = {
    "copy_async": (
        "void* to, const void* from",
        _since_ampere(
            'asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" '
            f':: {_SHARED.format("to")}, "l"(from) : "memory");',
            "*(uint4*)to = *(const uint4*)from;",
        ),
    ),
    "keep": ("void* unused", ""),
    "wait_for_copies": ("", _since_ampere('asm volatile("cp.async.wait_all;" ::: "memory");')),
    "load_matrices": (
        "unsigned* r, void* row",
        'asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];" '
        f': "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : {_SHARED.format("row")} : "memory");',
    ),
    "mma_f16": (_FACTORS, _since_ampere(_mma("m16n8k16", "f16", *_WHOLE), _IN_HALVES)),
    "mma_bf16": (_FACTORS, _since_ampere(_mma("m16n8k16", "bf16", *_WHOLE))),
    "mma_tf32": (_FACTORS, _since_ampere(_mma("m16n8k8", "tf32", *_WHOLE))),
}


def call(k: Builder, name: str, *arguments: Expr) -> None:
    parameters, body = _FUNCTIONS[name]
    source = f"__device__ __forceinline__ void {name}({parameters}) {{ {body} }}\n"
    k.emit(tirx.Evaluate(cuda_func_call(name, *arguments, source_code=source)))


def is_ampere_or_later() -> Expr:
    """Known to nvcc, which keeps only one side of a branch on it."""
    body = _since_ampere("return 1;", "return 0;")
    source = f"__device__ __forceinline__ int is_ampere_or_later() {{ {body} }}\n"
    return cuda_func_call("is_ampere_or_later", source_code=source, return_type="int32") > 0


def dynamic_shared(offset: int) -> Expr:
    """A pointer into the shared memory that the launch asked for."""
    body = "extern __shared__ uint4 all_shared[]; return (char*)all_shared + offset;"
    source = f"__device__ __forceinline__ void* dynamic_shared(int offset) {{ {body} }}\n"
    return cuda_func_call("dynamic_shared", offset, source_code=source, return_type="handle")
