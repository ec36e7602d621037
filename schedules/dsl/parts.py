"""Parts of CPU kernels that are compiled once, for all the layers and models that use them.

A function marked `shared` is not written into its kernel, which calls it instead. Its arrays and
its TIR values become the arguments of that call, and it is generated once for each combination of
its Python values. So `n` is a constant in the machine code, and `as_expr(n)` is an argument.
"""

import functools
import hashlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import tvm
import tvm_ffi
from tvm import tirx
from tvm_ffi.serialization import to_json_graph_str

from tvm_ext.schedules.dsl.builder import PARTS, Builder, Memory
from tvm_ext.schedules.dsl.index import Index, as_expr

Emitter = TypeVar("Emitter", bound=Callable[..., None])

ONLY_CALLS = "tvm_ext.only_calls"  # marks a kernel that has no loop of its own
# A name is made from the function's contents, so it means the same in every model.
_BY_NAME: dict[str, tirx.PrimFunc] = {}
_LOWERED = 1  # a calling convention to which TVM adds no packed entry


class _Array(NamedTuple):
    number: int  # among the arguments: an array that is given twice is passed once
    dtype: str


class _Value(NamedTuple):
    dtype: str


class _Items(NamedTuple):
    kind: type
    items: tuple[Hashable, ...]


def shared(emit: Emitter) -> Emitter:
    """`emit` takes a builder, then arrays, scalars and hashable values, or tuples and lists.

    It gives nothing back, starts no threads, and its own scratch must stay under 1 KiB.
    """

    @functools.wraps(emit)
    def call(k: Builder, *arguments: Any) -> None:
        passed: list[Any] = []
        name, needed = _generated(emit, _outline(arguments, passed))
        values = (x.data if isinstance(x, Memory) else x for x in passed)
        k.emit(tirx.Evaluate(tirx.call_extern("int32", name, *values)))
        k.parts.update(needed)

    return cast(Emitter, call)


def _outline(given: Any, passed: list[Any]) -> Hashable:
    """What the code depends on. The rest is added to `passed`."""
    if isinstance(given, Memory):
        if not any(x is given for x in passed):
            passed.append(given)
        return _Array(next(n for n, x in enumerate(passed) if x is given), given.dtype)
    if isinstance(given, tvm.ir.Expr):
        passed.append(given)
        return _Value(str(given.ty))
    if isinstance(given, tuple | list):
        return _Items(type(given), tuple(_outline(x, passed) for x in given))
    return cast(Hashable, given)


@functools.cache
def _generated(emit: Callable[..., None], outline: Hashable) -> tuple[str, frozenset[str]]:
    """The part's name, and those of all the parts that it takes to run it."""
    k, arrays = Builder(), dict[int, Memory]()

    def declared(item: Any) -> Any:
        if isinstance(item, _Array):
            if item.number not in arrays:
                arrays[item.number] = k.pointer_parameter(item.dtype)
            return arrays[item.number]
        if isinstance(item, _Value):
            return k.scalar_parameter("value", item.dtype)
        if isinstance(item, _Items):
            return getattr(item.kind, "_make", item.kind)([declared(x) for x in item.items])
        return item

    emit(k, *declared(outline))
    bare = k.finish()
    name = _registered(emit.__name__.strip("_"), bare.params, bare.body, bare.attrs)
    return name, frozenset({name, *k.parts})


def _registered(kind: str, params: Sequence[tirx.Var], body: tirx.Stmt, attrs: Any) -> str:
    func = tirx.PrimFunc(params, body, tvm.ir.PrimType("int32"), attrs)
    name = f"{kind}_{digest(func)[:20]}"
    _BY_NAME[name] = func.with_attrs({"global_symbol": name, "calling_conv": _LOWERED})
    return name


def call_kernel(
    k: Builder, kernel: tirx.PrimFunc, addresses: Sequence[tirx.Expr], sizes: Mapping[Any, Index]
) -> None:
    """Calls a whole kernel that starts no threads, as a part. `sizes` are by their names."""
    name, symbols = _as_part(kernel)
    values = [as_expr(sizes[symbol]) for symbol in symbols]
    status = k.let(tirx.call_extern("int32", name, *addresses, *values))
    for _ in k.when(status != 0):  # it found no memory for its scratch
        k.emit(tirx.Evaluate(tirx.tvm_throw_last_error()))
    k.parts.update([name, *map(str, kernel.attrs.get(PARTS, ()))])


@functools.lru_cache(256)
def _as_part(kernel: tirx.PrimFunc) -> tuple[str, list[str]]:
    arrays = [tirx.Var("array", x.data.ty) for x in kernel.params]
    symbols = list(
        dict.fromkeys(n for x in kernel.params for n in x.shape if isinstance(n, tirx.Var))
    )
    views = [tirx.DeclBuffer(x, data=array) for x, array in zip(kernel.params, arrays)]
    body = tirx.SeqStmt([*views, kernel.body])
    for key, value in (("device_id", 0), ("device_type", 1)):  # whose memory the scratch is
        body = tirx.AttrStmt("default", key, tirx.const(value, "int32"), body)
    name = _registered("layer", [*arrays, *symbols], body, kernel.attrs)
    return name, [str(x.name) for x in symbols]


def digest(func: tirx.PrimFunc) -> str:
    """Of all that the function holds. TVM's structural hash collides on ordinary shapes."""
    return hashlib.sha256(to_json_graph_str(func).encode()).hexdigest()


def is_part(name: str) -> bool:
    return name in _BY_NAME


def needed_by(kernels: Iterable[Any]) -> dict[str, tirx.PrimFunc]:
    return {str(name): _BY_NAME[name] for func in kernels for name in func.attrs.get(PARTS, ())}


def included(mod: tvm.IRModule) -> tvm.IRModule:
    """The module with the parts that its kernels call, to be built in one piece.

    A scope keeps LLVM from inlining them: TVM tells it that no two functions share an array.
    """
    whole = mod.clone()
    for name, part in needed_by(mod.functions.values()).items():
        whole[name] = part.with_body(
            tirx.AttrStmt(0, "compute_scope", tvm.ir.StringImm(f"{name}_body"), part.body)
        )
    for name, func in whole.functions_items():
        if isinstance(func, tirx.PrimFunc) and PARTS in func.attrs:
            whole[name] = func.with_body(
                tvm_ffi.structural_map(func.body, (tvm.ir.Call, _kept_wide))
            )
    return whole


def _kept_wide(call: tvm.ir.Call) -> tvm.ir.Call:
    """TVM's own passes narrow a loop's counter to 32 bits, even where a call takes 64."""
    if getattr(call.op, "name", "") != "tirx.call_extern":
        return call
    zero = tirx.call_llvm_pure_intrin("int64", "llvm.smax", as_expr(0), as_expr(0))
    is_fixed = tirx.IntImm | tvm.ir.StringImm
    arguments = [x if isinstance(x, is_fixed) or x.ty != "int64" else x + zero for x in call.args]
    return tvm.ir.Call(call.op, arguments, call.attrs, ret_ty=call.ty)
