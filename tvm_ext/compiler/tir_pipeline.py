"""The passes between a CPU's kernels and LLVM.

A kernel from `Builder` has its loops, vectors and buffers as they are meant to stay. TVM's own
passes find nothing to do in it, and take longer than LLVM does to find that out.
"""

from typing import Any

import tvm
from tvm import s_tir, tirx
from tvm.target import Target

from tvm_ext.schedules.dsl.builder import EXPLICIT

_NAME, _STOCK = "tvm_ext", "default"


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


def describe() -> str:
    """Part of the key under which a kernel's machine code is cached."""
    return " ".join(step.info.name for step in _short().passes)


def _pipeline() -> tuple[Any, ...]:
    stock, *finishing = tirx.get_tir_pipeline(_STOCK)

    def transform(mod: tvm.IRModule, context: tvm.transform.PassContext) -> tvm.IRModule:
        explicit = {name: func for name, func in mod.functions_items() if EXPLICIT in func.attrs}
        others = {name: func for name, func in mod.functions_items() if name not in explicit}
        result = tvm.IRModule(attrs=mod.attrs)
        for passes, functions in ((_short(), explicit), (stock, others)):
            if functions:
                result.update(passes(tvm.IRModule(functions, mod.attrs)))
        return result

    return tvm.transform.module_pass(transform, opt_level=0, name=_NAME), *finishing


tirx.register_tir_pipeline(_NAME, _pipeline)
