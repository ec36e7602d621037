"""Merges small steps into the steps that read them, since each call costs microseconds.

A step is a kernel with a formula for one element: a map, a slice, a pad, a gather, a short sum.
It is merged if only such steps read it, and either about once or it is cheap to repeat.
Steps whose results must be written still share a launch, if neither needs the other.

A merged kernel has no vectors, so a CPU merges only tiny steps and index arithmetic.
"""

import functools
import math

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
    dtype_of,
    has_shape,
    is_static,
    require,
)
from tvm_ext.passes import notes
from tvm_ext.passes.graph import Graph, Rewriter, Var, inputs_of, rewrite
from tvm_ext.passes.lower.steps import Described, Step, Steps
from tvm_ext.schedules.merged.kernel import Member, Merged, build

# In instructions for one element. They are reasoned, and not measured on a real GPU.
_LOAD, _CHEAP, _MOST = 4, 48, 640
_ABOUT_ONCE = 2.5  # a pad or a concatenation seems to read more elements than it does
_MOST_TENSORS = 48  # OpenCL promises room for 128 parameters
_MOST_RESULTS = 4
_DEEPEST = 32  # a kernel is written by recursion
_LARGE = 1 << 18  # elements, from which the quickest kernel counts for more than a launch
_TINY, _TINY_LINES = 64, 16
_ASSUMED_SIZE = 32
_MOST_ELEMENTS = 2**31 - 1  # a kernel's indices have 32 bits


def merge(mod: tvm.IRModule, machine: Machine, described: Described) -> tvm.IRModule:
    """Every operator must be a call to a kernel by now."""

    @functools.cache
    def kernel(problem: Merged) -> tirx.PrimFunc:
        return build(problem, machine).with_attr("op_pattern", OPAQUE)

    steps = Steps(mod, described)

    def start(graph: Graph, bb: relax.BlockBuilder) -> Rewriter:
        plan = _Plan(graph, steps, machine.is_gpu)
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


class _Plan:
    """`merged` has the steps whose results are never written."""

    def __init__(self, graph: Graph, steps: Steps, is_gpu: bool) -> None:
        self._graph, self.merged = graph, set[Var]()
        calls = (x for x in graph.bindings if graph.op(x.var) == "call_tir")
        calls = (x for x in calls if is_gpu or _is_tiny(graph, x.var))
        self._is_gpu = is_gpu
        self._steps = {x.var: step for x in calls if (step := steps.of(x.var, x.value))}
        self._checked: dict[int, list[Dim]] = {}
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

    def _weigh(self, step: Step) -> None:
        step.instructions, step.depth, step.leaves = step.formula.instructions, 1, set()
        for origin, reads in zip(map(self._origin, step.tensors), step.formula.reads):
            source = self._steps[origin] if origin in self.merged else None
            step.instructions += reads * (source.instructions if source else _LOAD)
            step.depth = max(step.depth, 1 + source.depth if source else 1)
            step.leaves |= source.leaves if source else {origin}

    def _is_worth_merging(self, var: Var, step: Step) -> bool:
        graph, views, own = self._graph, self._views(var), self._elements(var)
        users = {x for view in views for x in graph.users[view]} - {*views}
        is_private = all(has_shape(x) and not graph.escapes(x) for x in views)
        if not is_private or not users <= self._steps.keys() or step.depth >= _DEEPEST:
            return False
        if is_static(*dims_of(var)) and own > _MOST_ELEMENTS:
            return False
        evaluated = 0
        for user in users:
            reader, count = self._steps[user], self._elements(user)
            # For two maps and the copies between them, a pass over memory saved makes up for it.
            saves_a_pass = step.is_in_order and reader.is_in_order and count < _ABOUT_ONCE * own
            is_large = max(count, own) >= _LARGE
            if is_large and (step.is_tuned or reader.is_tuned) and not saves_a_pass:
                return False
            pairs = zip(reader.tensors, reader.formula.reads)
            evaluated += count * sum(n for x, n in pairs if self._origin(x).same_as(var))
        if len(users) == 1 and evaluated <= own and self._only_finishes(*users):
            return True
        return step.instructions <= (_MOST if evaluated <= _ABOUT_ONCE * own else _CHEAP)

    def _only_finishes(self, reader: Var) -> bool:
        """Whether a step adds next to nothing to the one that it reads, however large that is."""
        step = self._steps[reader]
        variables = [x for x in step.tensors if isinstance(x, relax.Var)]
        return len(variables) == 1 and step.is_in_order and step.formula.instructions <= _CHEAP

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
        graph, views = self._graph, [view for x in roots for view in self._views(x)]
        users = (graph.value(user) for view in views for user in graph.users[view])
        if (
            not self._is_gpu
            or any(map(graph.escapes, views))
            or any(isinstance(x, relax.Tuple) for x in users)
        ):
            return False
        # A lone transpose keeps its tiles, since symbolic sizes may turn out large.
        if any(not self._steps[x].is_in_order and self._steps[x].depth == 1 for x in roots):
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

    def problem(self, members: list[Var], roots: list[Var]) -> tuple[Merged, list[Expr]]:
        """And the kernel's arguments."""
        steps, names = [self._steps[var] for var in members], SizeNames()
        read = (x for step in steps for x in step.tensors)
        leaves = list(dict.fromkeys(x for x in read if self._origin(x) not in self.merged))
        specs, written = tuple(map(names.spec, leaves)), tuple(map(names.spec, roots))
        in_shapes = len(names.items())
        numbers = {value: n for n, value in enumerate([*leaves, *members])}

        def member(var: Var, step: Step) -> Member:
            operands = tuple(
                (numbers[x if x in numbers else self._origin(x)], names.shape(dims_of(x)))
                for x in step.tensors
            )
            return Member(
                step.formula, operands, names.shape(step.sizes), names.shape(dims_of(var))
            )

        described = tuple(map(member, members, steps))
        scalars = dict(names.items()[in_shapes:])
        outputs = tuple(zip(map(numbers.__getitem__, roots), written))
        arguments = [*leaves, *scalars.values()]
        return Merged(specs, tuple(scalars), described, outputs), arguments

    def keep_checks(self, bb: relax.BlockBuilder, var: Var) -> None:
        """A run is refused for a tensor's sizes or its views', even if it is merged away."""
        if (origin := self._origin(var)) not in self.merged:
            return
        dims, own = dims_of(var), math.prod(dims_of(origin))
        gaps = [(-size, "its result would have a negative size: -") for size in dims]
        gaps += [(math.prod(dims) - own, "its new shape has too many elements, by ")]
        gaps += [(own - _MOST_ELEMENTS, "a tensor is too large for a GPU kernel")] * self._is_gpu
        for gap, cause in gaps:
            if is_static(gap):
                continue
            alike = self._checked.setdefault(tvm_ffi.structural_hash(gap), [])
            if not any(tvm_ffi.structural_equal(gap, other) for other in alike):
                alike.append(gap)
                require(bb, larger(gap, 0), self._graph.names[var], cause)


def _is_tiny(graph: Graph, var: Var) -> bool:
    """A few elements, or a few lines of integers along one symbolic axis."""
    if not has_shape(var) or graph.is_constant(var):
        return False
    known = [size for size in dims_of(var) if isinstance(size, int)]
    if len(known) == var.ty.ndim:
        return math.prod(known) <= _TINY
    return (
        var.ty.ndim - len(known) <= 3
        and math.prod(known) <= _TINY_LINES
        and "float" not in dtype_of(var)
    )


def _elements(var: Var) -> int:
    """With every symbol taken for a usual size."""
    count = as_expr(math.prod(dims_of(var)))
    known = simplified(tvm_ffi.structural_map(count, (tirx.Var, lambda _: as_expr(_ASSUMED_SIZE))))
    return max(known, 1) if isinstance(known, int) else _ASSUMED_SIZE
