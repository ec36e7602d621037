"""The passes between a CPU's kernels and LLVM.

A kernel from `Builder` has its loops, vectors and buffers as they are meant to stay. TVM's own
passes find nothing to do in it, and take longer than LLVM does to find that out.
"""

import functools
import operator
from typing import Any

import tvm
from tvm import s_tir, tirx
from tvm.target import Target

from tvm_ext.schedules.dsl import failure
from tvm_ext.schedules.dsl.builder import EXPLICIT

_NAME, _STOCK = "tvm_ext", "default"
_PACKED = "__tvm_ffi_"  # starts the symbol of a function that the virtual machine can call
_MISFIT = "a kernel was given tensors whose sizes do not fit it"


def name_for(target: Target) -> str:
    """What TVM's builders take as their pipeline of TIR passes."""
    return _NAME if target.kind.name == "llvm" else _STOCK


def _short() -> tvm.transform.Pass:
    return tvm.transform.Sequential(
        [
            s_tir.transform.ConvertBlocksToOpaque(),
            s_tir.transform.LowerOpaqueBlock(),
            tirx.transform.FlattenBuffer(),
            tirx.transform.BF16ComputeLegalize(),
            # The code generator needs the offset of a masked access to be a plain ramp.
            tirx.transform.StmtSimplify(),
            tirx.transform.SplitHostDevice(),
            tirx.transform.MakePackedAPI(),
            tirx.transform.BF16StorageLegalize(),
        ]
    )


def _with_one_check(body: tirx.Stmt) -> tirx.Stmt:
    """A packed function's entry, with a single test of its tensors' sizes and no other.

    TVM's ten tests of each argument are most of a small kernel's code. All else that they test
    is settled when the model is compiled, or when its inputs are taken.
    """
    pending, kept, sizes = [body], list[tirx.Stmt](), list[tirx.Expr]()
    scopes: list[tirx.AttrStmt] = []
    while pending:
        statement = pending.pop()
        key = statement.attr_key if isinstance(statement, tirx.AttrStmt) else None
        if isinstance(statement, tirx.SeqStmt):
            pending += reversed(list(statement.seq))
        elif isinstance(statement, tirx.AssertStmt):
            sizes += [statement.condition] * any(
                ".shape[" in x.value for x in statement.message_parts
            )
        elif key not in (None, "compute_scope"):
            pending.append(statement.body)
            scopes += [statement] * (key != "storage_alignment")  # which is only that of an element
        elif not isinstance(statement, tirx.IfThenElse):  # a test of strides
            if key == "compute_scope" and sizes:
                misfits = tirx.Not(functools.reduce(operator.and_, sizes))
                kept.append(tirx.IfThenElse(misfits, failure.raising(_MISFIT), None))
            for scope in scopes[::-1] if key else ():
                statement = tirx.AttrStmt(scope.node, scope.attr_key, scope.value, statement)
            kept.append(statement)
    return tirx.SeqStmt(kept)


def describe() -> str:
    """Part of the key under which a kernel's machine code is cached."""
    return " ".join([*(step.info.name for step in _short().passes), _MISFIT, _PACKED])


def _pipeline() -> tuple[Any, ...]:
    stock, *finishing = tirx.get_tir_pipeline(_STOCK)

    def transform(mod: tvm.IRModule, context: tvm.transform.PassContext) -> tvm.IRModule:
        explicit = {name: func for name, func in mod.functions_items() if EXPLICIT in func.attrs}
        others = {name: func for name, func in mod.functions_items() if name not in explicit}
        result = tvm.IRModule(attrs=mod.attrs)
        for passes, functions in ((_short(), explicit), (stock, others)):
            if functions:
                for name, func in passes(tvm.IRModule(functions, mod.attrs)).functions_items():
                    is_packed = str(func.attrs.get("global_symbol")).startswith(_PACKED)
                    result[name] = func.with_body(_with_one_check(func.body)) if is_packed else func
        return result

    return tvm.transform.module_pass(transform, opt_level=0, name=_NAME), *finishing


tirx.register_tir_pipeline(_NAME, _pipeline)
