"""The few lines of PTX that our kernels need, each in a function that a kernel can call."""

import math

from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call

from tvm_ext.schedules.dsl.builder import Builder, like
from tvm_ext.schedules.dsl.index import Expr

_SHARED = '"r"((unsigned)__cvta_generic_to_shared({}))'
_SUMS = '"+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])'
_TYPES = {"void": "void", "int32": "int", "uint32": "unsigned", "float32": "float"}


def _since(capability: int, statement: str, otherwise: str = "") -> str:
    return f"\n#if __CUDA_ARCH__ >= {capability}0\n{statement}\n#else\n{otherwise}\n#endif\n"


def _mma(shape: str, dtype: str, a: list[int], b: list[int]) -> str:
    """`a` and `b` number the registers of the factors."""
    inputs = [*(f'"r"(a{n})' for n in a), *(f'"r"(b{n})' for n in b)]
    places = [f"%{4 + n}" for n in range(len(inputs))]
    lists = [["%0", "%1", "%2", "%3"], places[: len(a)], places[len(a) :]]
    operands = ", ".join("{" + ",".join(x) + "}" for x in (*lists, lists[0]))
    instruction = f"mma.sync.aligned.{shape}.row.col.f32.{dtype}.{dtype}.f32"
    return f'asm volatile("{instruction} {operands};" : {_SUMS} : {", ".join(inputs)});'


def _load_matrices(option: str) -> str:
    return (
        f'asm volatile("ldmatrix.sync.aligned.m8n8.x4{option}.shared.b16 {{%0,%1,%2,%3}}, [%4];" '
        f': "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : {_SHARED.format("row")} : "memory");'
    )


_WHOLE = [0, 1, 2, 3], [0, 1]
_FACTORS = "float* c, " + ", ".join(f"unsigned {x}" for x in ("a0", "a1", "a2", "a3", "b0", "b1"))
_IN_HALVES = _mma("m16n8k8", "f16", [0, 1], [0]) + _mma("m16n8k8", "f16", [2, 3], [1])
# Each one's type, parameters and body.
_FUNCTIONS = {
    # It fills its 16 bytes with zeros if `size` is 0, and then reads nothing.
    "copy_async": (
        "void",
        "void* to, const void* from, int size",
        _since(
            80,
            'asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" '
            f':: {_SHARED.format("to")}, "l"(from), "r"(size) : "memory");',
            "*(uint4*)to = size ? *(const uint4*)from : uint4{};",
        ),
    ),
    "commit_copies": ("void", "", _since(80, 'asm volatile("cp.async.commit_group;");')),
    "reserve": ("void", "void* unused, int bytes", ""),
    "load_matrices": ("void", "unsigned* r, void* row", _load_matrices("")),
    "load_transposed": ("void", "unsigned* r, void* row", _load_matrices(".trans")),
    # nvcc would take some of these apart, and the halves would meet bank conflicts.
    "store_pair": (
        "void",
        "void* to, float a, float b",
        'asm volatile("st.shared.v2.f32 [%0], {%1, %2};" '
        f':: {_SHARED.format("to")}, "f"(a), "f"(b) : "memory");',
    ),
    # Of a plain load, nvcc reads half again in some runs and not in others.
    "load_four": (
        "void",
        "float* r, void* from",
        'asm volatile("ld.shared.v4.f32 {%0,%1,%2,%3}, [%4];" '
        f': "=f"(r[0]), "=f"(r[1]), "=f"(r[2]), "=f"(r[3]) : {_SHARED.format("from")} : "memory");',
    ),
    "mma_f16": ("void", _FACTORS, _since(80, _mma("m16n8k16", "f16", *_WHOLE), _IN_HALVES)),
    "mma_bf16": ("void", _FACTORS, _since(80, _mma("m16n8k16", "bf16", *_WHOLE))),
    "mma_tf32": ("void", _FACTORS, _since(80, _mma("m16n8k8", "tf32", *_WHOLE))),
    # nvcc knows the answer, and keeps only one side of a branch on it.
    "is_ampere_or_later": ("int32", "", _since(80, "return 1;", "return 0;")),
    # The lower or the upper halves of two words, as one.
    "halves": (
        "uint32",
        "unsigned low, unsigned high, int upper",
        "return __byte_perm(low, high, upper ? 0x7632 : 0x5410);",
    ),
    # The bits of a float32 that TF32 has. An infinity or a NaN becomes the largest number. The
    # table takes the bits under the mask from `size`, and of the others only `x`'s sign.
    "high_part": (
        "uint32",
        "float x",
        "unsigned size = __float_as_uint(fminf(fabsf(x), 3.402823466e38f)), high; "
        'asm("lop3.b32 %0, %1, %2, 0x7fffe000, 0x98;" '
        ': "=r"(high) : "r"(__float_as_uint(x)), "r"(size)); return high;',
    ),
    "is_below": ("int32", "int index, int extent", "return (unsigned)index < (unsigned)extent;"),
    "grid_height": ("int32", "", "return gridDim.y;"),
    "from_lane": ("float32", "float x, int lane", "return __shfl_sync(~0u, x, lane);"),
    "times_toward_zero": ("float32", "float a, float b", "return __fmul_rz(a, b);"),
    # Within two units in the last place. A result under 2^-126 is zero.
    "power_of_two": (
        "float32",
        "float x",
        'asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x;',
    ),
}


def _invoked(name: str, dtype: str, parameters: str, body: str, *arguments: Expr) -> Expr:
    kind = _TYPES.get(dtype, "void*")
    source = f"__device__ __forceinline__ {kind} {name}({parameters}) {{ {body} }}\n"
    return cuda_func_call(name, *arguments, source_code=source, return_type=dtype)


def value(name: str, *arguments: Expr) -> Expr:
    return _invoked(name, *_FUNCTIONS[name], *arguments)


def call(k: Builder, name: str, *arguments: Expr) -> None:
    k.emit(tirx.Evaluate(value(name, *arguments)))


def quick_exp(x: Expr) -> Expr:
    """In two instructions, a quarter of CUDA's own. Its relative error is about |x| / 2^24."""
    return value("power_of_two", x * like(x, math.log2(math.e)))


def wait_for_copies(k: Builder, pending: int) -> None:
    """Until only the last `pending` groups of copies that were committed can be on their way."""
    body = _since(80, f'asm volatile("cp.async.wait_group {pending};" ::: "memory");')
    k.emit(tirx.Evaluate(_invoked(f"wait_for_copies_{pending}", "void", "", body)))


def dynamic_shared(offset: int) -> Expr:
    """A pointer into the shared memory that the launch asked for."""
    body = "extern __shared__ uint4 all_shared[]; return (char*)all_shared + offset;"
    return _invoked("dynamic_shared", "handle", "int offset", body, offset)
