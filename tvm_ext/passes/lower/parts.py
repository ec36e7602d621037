"""Splits `main` where the host reads the device, so that what lies between can be a CUDA graph.

The parts are further functions of the module. `main` stays whole, for callers that replay nothing.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import tvm
import tvm_ffi
from tvm import relax, tirx

from tvm_ext.ir.tensors import Expr, op_name
from tvm_ext.passes.graph import inputs_of
from tvm_ext.runtime.program import Part
from tvm_ext.support import tvm_private

_LEAST_KERNELS = 3  # fewer are launched as quickly one by one


class Split(NamedTuple):
    """There are no `parts` if all of `main` `is_replayable`, or none of it."""

    mod: tvm.IRModule
    is_replayable: bool
    parts: tuple[Part, ...] = ()


class _Stretch(NamedTuple):
    bindings: list[relax.Binding]
    only_launches: bool


def split(mod: tvm.IRModule, limit_place: int | None, has_record: bool) -> Split:
    """The parameter at `limit_place` lies on the host. A record of faults is the last one."""
    main = mod["main"]
    limit = None if limit_place is None else main.params[limit_place]
    record = main.params[-1] if has_record else None
    bindings = [binding for block in main.body.blocks for binding in block.bindings]
    atoms = [
        _Stretch(atom, all(_only_launches(mod, x.value, limit) for x in atom))
        for atom in _atoms(bindings, main.body.body)
    ]
    if all(atom.only_launches for atom in atoms):
        return Split(mod, True)
    stretches = _joined(
        _Stretch(x.bindings, x.only_launches and _kernels(x) >= _LEAST_KERNELS)
        for x in _joined(atoms)
    )
    if len(stretches) == 1:
        return Split(mod, False)
    mod, parts = mod.clone(), []
    for part, func in _functions(main, stretches, record):
        name = tvm.ir.GlobalVar(part.function)
        tvm_private.set_type(name, func.ty)
        mod[name] = func
        parts.append(part)
    return Split(mod, False, tuple(parts))


def _only_launches(mod: tvm.IRModule, value: Expr, limit: Expr | None) -> bool:
    """Whether the host reads nothing from the device, so that sizes alone decide the launches."""
    if not isinstance(value, tvm.ir.Call):
        return not isinstance(value, relax.If)
    if isinstance(value.op, tvm.ir.GlobalVar):  # a guard takes only sizes
        takes_tensors = any(isinstance(x.ty, relax.TensorType) for x in value.args)
        return isinstance(mod[value.op], tirx.PrimFunc) and not takes_tensors
    if isinstance(value.op, relax.ExternFunc):
        if value.op.global_symbol == "vm.builtin.tensor_to_shape":
            return limit is not None and value.args[0].same_as(limit)
        return bool(value.op.global_symbol == "vm.builtin.copy")
    return op_name(value) in ("call_tir", "reshape")


def _atoms(bindings: Sequence[relax.Binding], result: Expr) -> list[list[relax.Binding]]:
    """The shortest runs of bindings between which only tensors and shapes pass."""
    values = [*(binding.value for binding in bindings), result]
    last_uses = {var: n for n, value in enumerate(values) for var in inputs_of(value)}
    atoms, end = list[list[relax.Binding]](), -1
    for n, binding in enumerate(bindings):
        if n > end:
            atoms.append([])
        atoms[-1].append(binding)
        if not isinstance(binding.var.ty, relax.TensorType | relax.ShapeType):
            end = max(end, last_uses.get(binding.var, n))
    return atoms


def _joined(stretches: Iterable[_Stretch]) -> list[_Stretch]:
    return [
        _Stretch([x for stretch in alike for x in stretch.bindings], only_launches)
        for only_launches, alike in itertools.groupby(stretches, lambda x: x.only_launches)
    ]


def _kernels(stretch: _Stretch) -> int:
    return sum(op_name(binding.value) == "call_tir" for binding in stretch.bindings)


def _variables(*nodes: Expr) -> dict[Expr, None]:
    """Those of values and of sizes, with the sizes in their types."""
    found: dict[Expr, None] = {}

    def note(var: Expr) -> None:
        if var not in found:
            found[var] = None
            tvm_ffi.structural_walk(var.ty, [(tvm.ir.Var, note)])

    for node in nodes:
        tvm_ffi.structural_walk(node, [(tvm.ir.Var, note)])
    return found


def _is_size(var: Expr) -> bool:
    return isinstance(var.ty, tvm.ir.PrimType)


def _functions(
    main: relax.Function, stretches: Sequence[_Stretch], record: Expr | None
) -> Iterable[tuple[Part, relax.Function]]:
    """A variable belongs to the first stretch that names it. The last gives `main`'s result."""
    used = [_variables(*(x for b in s.bindings for x in (b.var, b.value))) for s in stretches]
    used[-1] |= _variables(main.body.body)
    # The first part learns the inputs' sizes, for itself and the others.
    known = _variables(*(param.ty for param in main.params if param in used[0]))
    for param in main.params:
        if (sizes := _variables(param.ty)).keys() - known.keys():
            known |= sizes
            used[0] |= _variables(param)
    places = {param: n for n, param in enumerate(main.params)}
    for number, stretch in enumerate(stretches):
        taken = sorted((x for x in used[number] if x in places), key=lambda x: not _is_size(x))
        is_last, later = number == len(stretches) - 1, used[number + 1 :]
        given = [x for x in used[number] if x not in places and any(x in y for y in later)]
        # A graph writes its own copy of the record.
        given += [x for x in taken if record is not None and x.same_as(record) and not is_last]
        for var in given:
            places.setdefault(var, len(places))
        params = [relax.Var("lv", relax.ShapeType([x])) if _is_size(x) else x for x in taken]
        results = [relax.ShapeExpr([x]) if _is_size(x) else x for x in given]
        result = main.body.body if is_last else relax.Tuple(results)
        body = relax.SeqExpr([relax.BindingBlock(stretch.bindings)], result)
        tvm_private.set_type(body, result.ty)
        func = relax.Function(params, body, relax.AnyType(), main.is_pure, _attributes(main))
        takes, gives = (tuple(places[x] for x in group) for group in (taken, given))
        part = Part(f"tvm_ext_part{number}", takes, gives, stretch.only_launches)
        yield part, relax.utils.copy_with_new_vars(func)


def _attributes(main: relax.Function) -> tvm.ir.DictAttrs:
    kept = {x: y for x, y in main.attrs.items() if x not in ("global_symbol", "num_input")}
    return tvm.ir.make_node("ir.DictAttrs", **kept)
