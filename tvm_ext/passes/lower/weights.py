"""Takes the large constants out of a module. Loading them from TVM's library takes four copies."""

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from tvm_ext.hardware.machine import item_bytes
from tvm_ext.ir.tensors import Expr, dtype_of

_LARGE_BYTES = 16 << 10


def as_parameters(mod: tvm.IRModule) -> tuple[tvm.IRModule, list[np.ndarray]]:
    """The module, whose `main` takes the arrays after its own inputs."""
    main, found = mod["main"], dict[Expr, relax.Var]()

    def replace(known: Expr) -> Expr:
        tensor = known.value
        if not isinstance(tensor, tvm_ffi.Tensor):
            return known
        if np.prod(tensor.shape) * item_bytes(dtype_of(known)) < _LARGE_BYTES:
            return known
        return found.setdefault(known, relax.Var(f"weights{len(found)}", known.ty))

    body = tvm_ffi.structural_map(main.body, (tvm.ir.GenericConst, replace))
    if not found:
        return mod, []
    mod = mod.clone()
    params = [*main.params, *found.values()]
    mod["main"] = relax.Function(params, body, main.ret_ty, main.is_pure, main.attrs)
    return mod, [known.value.numpy() for known in found]
