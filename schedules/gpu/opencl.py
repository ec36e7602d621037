"""Mends what TVM's OpenCL code generator would print wrongly, or cannot print."""

import math

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx

from tvm_ext.schedules.dsl.builder import Builder, Memory, element_type, width_of
from tvm_ext.schedules.dsl.index import Expr

_TYPES = {"float32": "float", "float64": "double", "float16": "half"}
_TYPES |= {
    f"{u}int{n}": u + x for u in ("", "u") for n, x in ((16, "short"), (32, "int"), (64, "long"))
}


def from_half(k: Builder, bits: Expr) -> Expr:
    cell = k.scratch(1, "uint16")
    cell[0] = bits
    return k.let(tirx.call_extern("float32", "vload_half", 0, _as_half(cell)))


def to_half(k: Builder, value: Expr) -> Expr:
    cell = k.scratch(1, "uint16")
    k.emit(tirx.Evaluate(tirx.call_extern("int32", "vstore_half_rte", value, 0, _as_half(cell))))
    return k.let(cell[0])


def _as_half(cell: Memory) -> Expr:
    """A cast, printed as a call. If TVM saw the type, it would demand the extension for it."""
    return tirx.call_extern("handle", "(__private half*)", cell.address(0))


def printable(func: tirx.PrimFunc) -> tirx.PrimFunc:
    body = tvm_ffi.structural_map(func.body, (tirx.FloatImm, _exact))
    body = tvm_ffi.structural_map(body, (tirx.Select, _unambiguous))
    return func.with_body(tvm_ffi.structural_map(body, (tvm.ir.Call, _reinterpreted)))


def _exact(number: tirx.FloatImm) -> Expr:
    """Constants are printed with seven digits, so those that need more go as their bits."""
    dtype = str(number.ty)
    if dtype not in ("float32", "float64"):
        return number
    value = np.array(number.value, dtype)
    # INFINITY and NAN are floats, which makes a call with doubles ambiguous.
    survives = np.array(float(f"{number.value:e}"), dtype) == value
    if survives if math.isfinite(number.value) else dtype == "float32":
        return number
    bits = value.view(dtype.replace("float", "int"))
    return tirx.reinterpret(dtype, tirx.const(int(bits), bits.dtype.name))


def _unambiguous(choice: tirx.Select) -> Expr:
    """C widens a shift of narrow integers, and `select` wants both of its values of one type."""
    if str(choice.ty) not in ("int8", "uint8", "int16", "uint16"):
        return choice
    values = (tirx.Cast("int32", x) for x in (choice.true_value, choice.false_value))
    return tirx.Cast(str(choice.ty), tirx.Select(choice.condition, *values))


def _reinterpreted(call: tvm.ir.Call) -> Expr:
    """TVM would take the address of the value, which a constant does not have."""
    is_cast = isinstance(call.op, tvm.ir.Op) and call.op.name == "tirx.reinterpret"
    if not is_cast or not isinstance(call.ty, tvm.ir.PrimType) or element_type(call) not in _TYPES:
        return call
    name = f"as_{_TYPES[element_type(call)]}{width_of(call) if width_of(call) > 1 else ''}"
    return tirx.call_pure_extern(str(call.ty), name, call.args[0])
