"""TVM loads an empty constant only if its first size is 0. Others become views of such a one."""

import tvm
import tvm_ffi
from tvm import relax

from tvm_ext.ir.tensors import Expr, constant


def make_loadable(mod: tvm.IRModule) -> tvm.IRModule:
    changed = {}
    for name, func in mod.functions_items():
        if isinstance(func, relax.Function):
            body = tvm_ffi.structural_map(func.body, (tvm.ir.GenericConst, _loadable))
            if not body.same_as(func.body):
                changed[name] = relax.Function(
                    func.params, body, func.ret_ty, func.is_pure, func.attrs
                )
    if not changed:
        return mod
    mod = mod.clone()
    for name, func in changed.items():
        mod[name] = func
    return relax.transform.Normalize()(mod)


def _loadable(known: Expr) -> Expr:
    tensor = known.value
    if not isinstance(tensor, tvm_ffi.Tensor) or 0 not in tensor.shape or tensor.shape[0] == 0:
        return known
    flat, shape = constant(tensor.numpy().reshape(0)), relax.ShapeExpr(list(tensor.shape))
    # To `relax.op.reshape`, a size of 0 would mean that of the input.
    return tvm.ir.Call(tvm.ir.Op.get("relax.reshape"), [flat, shape])
