"""Turns constants into parameters. Loading large ones from TVM's library takes four copies."""

from collections.abc import Callable

import tvm
import tvm_ffi
from tvm import relax

from tvm_ext.ir.tensors import Expr
from tvm_ext.support import tvm_private


def as_parameters(
    mod: tvm.IRModule, is_chosen: Callable[[Expr], bool]
) -> tuple[tvm.IRModule, list[Expr]]:
    """The module, whose `main` takes those constants last and passes them on to its callees."""
    functions = {x: func for x, func in mod.functions_items() if isinstance(func, relax.Function)}
    needs: dict[tvm.ir.GlobalVar, dict[Expr, None]] = {}
    callees: dict[tvm.ir.GlobalVar, list[tvm.ir.GlobalVar]] = {}
    for name, func in functions.items():
        constants, names = list[Expr](), list[tvm.ir.GlobalVar]()
        visitors = [(tvm.ir.GenericConst, constants.append), (tvm.ir.GlobalVar, names.append)]
        tvm_ffi.structural_walk(func.body, visitors)
        needs[name] = dict.fromkeys(filter(is_chosen, constants))
        callees[name] = [callee for callee in names if callee in functions]
    count = -1
    while count < (count := sum(map(len, needs.values()))):
        for name, called in callees.items():
            for callee in called:
                needs[name] = needs[name] | needs[callee]
    weights = list(needs[mod.get_global_var("main")])
    # A function's name holds its type, so each needs a new one.
    renamed = {name: tvm.ir.GlobalVar(name.name_hint) for name in functions if needs[name]}
    mod = mod.clone()
    for name, new in renamed.items():
        types = [*name.ty.params, *(known.ty for known in needs[name])]
        tvm_private.set_type(new, relax.FuncType(types, name.ty.ret, name.ty.purity))
        del mod[name]
    for name, new in renamed.items():
        mod[new] = _taking(functions[name], needs[name], needs, renamed)
    return mod, weights


def returning(mod: tvm.IRModule, extra: Expr) -> tvm.IRModule:
    """The module, whose `main` gives `extra` after its outputs."""
    mod, main = mod.clone(), mod["main"]
    result = main.body.body
    is_tuple = isinstance(result.ty, relax.TupleType)
    outputs = (
        [relax.TupleGetItem(result, n) for n in range(len(result.ty.fields))]
        if is_tuple
        else [result]
    )
    body = relax.SeqExpr(main.body.blocks, relax.Tuple([*outputs, extra]))
    ty = relax.TupleType([*(main.ret_ty.fields if is_tuple else [main.ret_ty]), extra.ty])
    del mod["main"]
    name, longer = (
        tvm.ir.GlobalVar("main"),
        relax.Function(main.params, body, ty, main.is_pure, main.attrs),
    )
    tvm_private.set_type(name, longer.ty)
    mod[name] = longer
    return relax.transform.Normalize()(mod)


def _taking(
    func: relax.Function,
    own: dict[Expr, None],
    needs: dict[tvm.ir.GlobalVar, dict[Expr, None]],
    renamed: dict[tvm.ir.GlobalVar, tvm.ir.GlobalVar],
) -> relax.Function:
    params = {known: relax.Var(f"weights{n}", known.ty) for n, known in enumerate(own)}

    def passing(call: tvm.ir.Call) -> Expr:
        if not needs.get(call.op):
            return call
        longer = tvm.ir.Call(renamed[call.op], [*call.args, *(params[x] for x in needs[call.op])])
        tvm_private.set_type(longer, call.ty)
        return longer

    body = tvm_ffi.structural_map(func.body, (tvm.ir.GenericConst, lambda x: params.get(x, x)))
    if len(needs) > 1:
        body = tvm_ffi.structural_map(body, (tvm.ir.Call, passing))
    longer = relax.Function(
        [*func.params, *params.values()], body, func.ret_ty, func.is_pure, func.attrs
    )
    # The shapes of the parameters after these are not checked at each call.
    return longer if "num_input" in func.attrs else longer.with_attr("num_input", len(func.params))
