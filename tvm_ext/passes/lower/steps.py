"""Finds the calls whose kernels have a formula for one element, and so can be merged."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import tvm
from tvm import tirx

from tvm_ext.ir.tensors import Dim, Expr, dims_of, has_shape, is_number
from tvm_ext.passes import notes
from tvm_ext.passes.graph import Var
from tvm_ext.problems import Map, Primitive, Problem
from tvm_ext.schedules.dsl.builder import SCHEDULED
from tvm_ext.schedules.merged import formulas, loop_nests
from tvm_ext.schedules.merged.formulas import Formula

# By a function's name, what it computes, if that may be computed in another way.
Described = dict[str, Problem | Map]
# Gets the start of a kernel's name, and its function as it will stay.
Expecting = Callable[[str, tirx.PrimFunc], None]


@dataclass
class Step:
    formula: Formula
    tensors: list[Expr]
    sizes: list[Dim]
    is_tuned: bool  # alone it would have a kernel with wide loads or tiles
    is_in_order: bool = True  # not a transpose, and with no loop for each element
    # Of the step with those that are merged into it.
    instructions: int = 0
    depth: int = 0
    leaves: set[Expr] = field(default_factory=set)


class Steps:
    """Like kernels get the same formula, so that like groups of them share a kernel."""

    def __init__(self, mod: tvm.IRModule, described: Described) -> None:
        self._mod, self._described = mod, described
        self._of_problem = functools.cache(formulas.of_problem)
        self._of_function = functools.cache(self._loop_nest)

    def of(self, var: Var, call: Expr) -> Step | None:
        name, arguments = call.args[0].name_hint, list(call.args[1].fields)
        tensors = [x for x in arguments if not isinstance(x.ty, tvm.ir.PrimType)]
        if not all(has_shape(x) and x.ty.vdevice is None for x in (var, *tensors)):
            return None
        if any(is_number(size, 0) for x in (var, *tensors) for size in dims_of(x)):
            return None
        if (problem := self._described.get(name)) is not None:
            formula = self._of_problem(problem)
            if formula is None or len(formula.reads) != len(arguments):
                return None
            is_copy = isinstance(problem, Primitive) and problem.operator == "pad"
            return Step(formula, tensors, [], not is_copy, is_copy or isinstance(problem, Map))
        formula, symbols = self._of_function(name)
        if formula is None:
            return None
        values = _symbols(self._mod[name], lambda n: [*arguments, var][n])
        return Step(formula, tensors, [values[x] for x in symbols], False)

    def _loop_nest(self, name: str) -> tuple[Formula | None, list[tirx.Var]]:
        func = self._mod[name]
        if func.attrs.get(SCHEDULED) or notes.attached(func):
            return None, []
        shapes = (x.shape if tirx.is_buffer_var(x) else [x] for x in func.params)
        symbols = list(
            dict.fromkeys(x for shape in shapes for x in shape if isinstance(x, tirx.Var))
        )
        return loop_nests.formula(func, symbols), symbols


def _symbols(func: tirx.PrimFunc, argument: Callable[[int], Expr]) -> dict[tirx.Var, Dim]:
    """The value in a call of each of the function's sizes."""
    values: dict[tirx.Var, Dim] = {}
    for n, param in enumerate(func.params):
        is_tensor = tirx.is_buffer_var(param)
        pairs = zip(param.shape, dims_of(argument(n))) if is_tensor else [(param, argument(n))]
        values |= {
            x: int(y) if isinstance(y, tirx.IntImm) else y
            for x, y in pairs
            if isinstance(x, tirx.Var)
        }
    return values
