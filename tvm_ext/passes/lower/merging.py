"""Merges a GPU's small steps into the steps that read them, since each launch costs microseconds.

A step is a kernel with a formula for one element: a map, a slice, a pad, a gather, a short sum.
It is merged if only such steps read it, and either about once or it is cheap to repeat.
Steps whose results must be written still share a launch, if neither needs the other.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import tvm
import tvm_ffi
from tvm import relax, tirx

from tvm_ext.hardware.machine import Machine
from tvm_ext.ir.computed import larger, simplified
from tvm_ext.ir.tensors import (
    OPAQUE,
    Dim,
    Expr,
    SizeNames,
    as_expr,
    dims_of,
    has_shape,
    is_number,
    is_static,
    require,
)
from tvm_ext.passes import notes
from tvm_ext.passes.graph import Graph, Rewriter, Var, inputs_of, rewrite
from tvm_ext.problems import Map, Primitive, Problem
from tvm_ext.schedules.dsl.builder import SCHEDULED
from tvm_ext.schedules.gpu import formulas, loop_nests, merged
from tvm_ext.schedules.gpu.formulas import Formula

# By a function's name, what it computes, if that may be computed in another way.
Described = dict[str, Problem | Map]

# In instructions for one element. They are reasoned, and not measured on a real GPU.
_LOAD, _CHEAP, _MOST = 4, 48, 640
_ABOUT_ONCE = 2.5  # a pad or a concatenation seems to read more elements than it does
_MOST_TENSORS = 48  # OpenCL promises room for 128 parameters
_MOST_RESULTS = 4
_LARGE = 1 << 18  # elements, from which the quickest kernel counts for more than a launch
_ASSUMED_SIZE = 32
_MOST_ELEMENTS = 2**31 - 1  # a kernel's indices have 32 bits


@dataclass
class _Step:
    formula: Formula
    tensors: list[Expr]
    sizes: list[Dim]
    is_tuned: bool  # alone it would have a kernel with wide loads or tiles
    is_in_order: bool = True  # not a transpose, and with no loop for each element
    # Of the step with those that are merged into it.
    instructions: int = 0
    leaves: set[Expr] = field(default_factory=set)


def merge(mod: tvm.IRModule, machine: Machine, described: Described) -> tvm.IRModule:
    """Every operator must be a call to a kernel by now."""

    @functools.cache
    def kernel(problem: merged.Merged) -> tirx.PrimFunc:
        return merged.build(problem, machine).with_attr("op_pattern", OPAQUE)

    steps = _Steps(mod, described)

    def start(graph: Graph, bb: relax.BlockBuilder) -> Rewriter:
        plan = _Plan(graph, steps)

        graph.bindings, launches = plan.launches()
        results: dict[Var, Expr] = {}

        def rewriter(var: Var) -> Expr | None:
            plan.keep_checks(bb, var)
            if var not in launches or len(members := plan.members(roots := launches[var])) < 2:
                return results.get(var)
            problem, arguments = plan.problem(members, roots)
            parts = [notes.of_call(mod, graph.value(x), graph.names[x]) for x in members]
            nodes = list(dict.fromkeys(node for part in reversed(parts) for node in part.nodes))
            fused = [name for part in parts for name in part.fused]
            note = notes.Note(nodes, "other", "merged", "small steps in one launch", fused=fused)
            name = bb.add_func(notes.attach(kernel(problem), note), "merged")
            if len(roots) == 1:
                return relax.call_tir(name, arguments, var.ty)
            written = bb.emit(relax.call_tir(name, arguments, [root.ty for root in roots]))
            results.update({x: relax.TupleGetItem(written, n) for n, x in enumerate(roots)})
            return results[var]

        return rewriter

    return rewrite(mod, start)


class _Steps:
    """Like kernels get the same formula, so that like groups of them share a kernel."""

    def __init__(self, mod: tvm.IRModule, described: Described) -> None:
        self._mod, self._described = mod, described
        self._of_problem = functools.cache(formulas.of_problem)
        self._of_function = functools.cache(self._loop_nest)

    def of(self, var: Var, call: Expr) -> _Step | None:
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
            return _Step(formula, tensors, [], not is_copy, is_copy or isinstance(problem, Map))
        formula, symbols = self._of_function(name)
        values = _symbols(self._mod[name], lambda n: [*arguments, var][n])
        return formula and _Step(formula, tensors, [values[x] for x in symbols], False)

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
    values = {}
    for n, param in enumerate(func.params):
        is_tensor = tirx.is_buffer_var(param)
        pairs = zip(param.shape, dims_of(argument(n))) if is_tensor else [(param, argument(n))]
        values |= {
            x: int(y) if isinstance(y, tirx.IntImm) else y
            for x, y in pairs
            if isinstance(x, tirx.Var)
        }
    return values


class _Plan:
    """`merged` has the steps whose results are never written."""

    def __init__(self, graph: Graph, steps: _Steps) -> None:
        self._graph, self.merged = graph, set[Var]()
        calls = (x for x in graph.bindings if graph.op(x.var) == "call_tir")
        self._steps = {x.var: step for x in calls if (step := steps.of(x.var, x.value))}
        self._checked: set[int] = set()
        self._elements = functools.cache(_elements)
        for var, step in self._steps.items():
            self._weigh(step)
            if len(step.leaves) > _MOST_TENSORS:
                self.merged -= {*map(self._origin, step.tensors)}
                self._weigh(step)
            if self._is_worth_merging(var, step):
                self.merged.add(var)

    def _origin(self, tensor: Expr) -> Expr:
        while self._graph.op(tensor) == "reshape":
            tensor = self._graph.value(tensor).args[0]
        return tensor

    def _views(self, var: Var) -> list[Var]:
        reshapes = (
            x for x in dict.fromkeys(self._graph.users[var]) if self._graph.op(x) == "reshape"
        )
        return [var, *(view for x in reshapes for view in self._views(x))]

    def _weigh(self, step: _Step) -> None:
        step.instructions, step.leaves = step.formula.instructions, set()
        for tensor, reads in zip(step.tensors, step.formula.reads):
            source = (
                self._steps[origin] if (origin := self._origin(tensor)) in self.merged else None
            )
            step.instructions += reads * (source.instructions if source else _LOAD)
            step.leaves |= source.leaves if source else {origin}

    def _is_worth_merging(self, var: Var, step: _Step) -> bool:
        graph, views, own = self._graph, self._views(var), self._elements(var)
        users = {x for view in views for x in graph.users[view]} - {*views}
        if (
            any(graph.escapes(x) or not has_shape(x) for x in views)
            or not users <= self._steps.keys()
        ):
            return False
        if is_static(*dims_of(var)) and own > _MOST_ELEMENTS:
            return False
        evaluated = 0
        for user in users:
            reader, count = self._steps[user], self._elements(user)
            # For two maps and the copies between them, a pass over memory saved makes up for it.
            saves_a_pass = step.is_in_order and reader.is_in_order and count < _ABOUT_ONCE * own
            if (
                (step.is_tuned or reader.is_tuned)
                and max(count, own) >= _LARGE
                and not saves_a_pass
            ):
                return False
            pairs = zip(reader.tensors, reader.formula.reads)
            evaluated += count * sum(n for x, n in pairs if self._origin(x).same_as(var))
        return step.instructions <= (_MOST if evaluated <= _ABOUT_ONCE * own else _CHEAP)

    def launches(self) -> tuple[list[relax.Binding], dict[Var, list[Var]]]:
        """The bindings in a new order, and the results of each launch, by the first of them.

        A step waits for the next one, unless something needs it before that. None starts earlier
        than it did, and so none before the checks that protect it.
        """
        graph, order, found = self._graph, list[Var](), dict[Var, list[Var]]()
        roots, followers, place = list[Var](), list[Var](), 0

        def start_waiting() -> None:
            order[place:place] = roots
            order.extend(followers)
            found.update({x: list(roots) for x in roots[:1]})
            roots.clear()
            followers.clear()

        for binding in graph.bindings:
            var, read = binding.var, set(inputs_of(binding.value))
            is_dependent = not read.isdisjoint([*roots, *followers])
            if var in self._steps and var not in self.merged:
                if is_dependent or not self._may_share([*roots, var]):
                    start_waiting()
                roots.append(var)
                place = len(order)
            elif is_dependent and (var in self.merged or graph.op(var) == "reshape"):
                followers.append(var)
            else:
                if is_dependent:
                    start_waiting()
                order.append(var)
        start_waiting()
        return [graph.bindings[graph.position[var]] for var in order], found

    def _may_share(self, roots: list[Var]) -> bool:
        """A model's output that came from a kernel with several would be copied."""
        if any(self._graph.escapes(view) for x in roots for view in self._views(x)):
            return False
        tensors = sum(len(self._steps[x].leaves) for x in roots)
        are_small = all(self._elements(x) < _LARGE for x in roots)
        return are_small and len(roots) <= _MOST_RESULTS and tensors <= _MOST_TENSORS

    def members(self, roots: list[Var]) -> list[Var]:
        """The steps of the kernel that writes `roots`, in order."""
        found, waiting = set(roots), list(roots)
        while waiting:
            sources = {*map(self._origin, self._steps[waiting.pop()].tensors)} & self.merged
            waiting += sources - found
            found |= sources
        return sorted(found, key=self._graph.position.__getitem__)

    def problem(self, members: list[Var], roots: list[Var]) -> tuple[merged.Merged, list[Expr]]:
        """And the kernel's arguments."""
        steps, names = [self._steps[var] for var in members], SizeNames()
        read = (x for step in steps for x in step.tensors)
        leaves = list(dict.fromkeys(x for x in read if self._origin(x) not in self.merged))
        specs, written = tuple(map(names.spec, leaves)), tuple(map(names.spec, roots))
        in_shapes = len(names.items())
        numbers = {value: n for n, value in enumerate([*leaves, *members])}

        def member(var: Var, step: _Step) -> merged.Member:
            operands = tuple(
                (numbers[x if x in numbers else self._origin(x)], names.shape(dims_of(x)))
                for x in step.tensors
            )
            return merged.Member(
                step.formula, operands, names.shape(step.sizes), names.shape(dims_of(var))
            )

        described = tuple(map(member, members, steps))
        scalars = dict(names.items()[in_shapes:])
        outputs = tuple(zip(map(numbers.__getitem__, roots), written))
        return merged.Merged(specs, tuple(scalars), described, outputs), [
            *leaves,
            *scalars.values(),
        ]

    def keep_checks(self, bb: relax.BlockBuilder, var: Var) -> None:
        """A run is refused for a tensor's sizes or its views', even if it is merged away."""
        if (origin := self._origin(var)) not in self.merged:
            return
        dims, own = dims_of(var), math.prod(dims_of(origin))
        gaps = [(-size, "its result would have a negative size: -") for size in dims]
        gaps += [(math.prod(dims) - own, "its new shape has too many elements, by ")]
        gaps += [(own - _MOST_ELEMENTS, "a tensor is too large for a GPU kernel")]
        for gap, cause in gaps:
            if not is_static(gap) and (key := tvm_ffi.structural_hash(gap)) not in self._checked:
                self._checked.add(key)
                require(bb, larger(gap, 0), self._graph.names[var], cause)


def _elements(var: Var) -> int:
    """With every symbol taken for a usual size."""
    count = as_expr(math.prod(dims_of(var)))
    known = simplified(tvm_ffi.structural_map(count, (tirx.Var, lambda _: as_expr(_ASSUMED_SIZE))))
    return max(known, 1) if isinstance(known, int) else _ASSUMED_SIZE
