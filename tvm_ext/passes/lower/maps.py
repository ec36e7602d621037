"""Gathers the element-wise operators that no kernel absorbed into maps, and lowers those."""

import functools
from collections.abc import Collection

import tvm
from tvm import relax, tirx

from tvm_ext.hardware.machine import Machine
from tvm_ext.ir.tensors import (
    OPAQUE,
    Dim,
    Expr,
    SizeNames,
    constant,
    dims_of,
    dtype_of,
    has_shape,
    is_number,
    is_static,
    reshape,
    same_dim,
)
from tvm_ext.passes import notes
from tvm_ext.passes.graph import Graph, Rewriter, Var, add_function, rewrite
from tvm_ext.passes.lower.steps import Described, Expecting
from tvm_ext.problems import Elementwise, Map, Reference, Step, View, accumulator_dtype
from tvm_ext.schedules.common import scalar_steps
from tvm_ext.schedules.portable import maps

# Longer maps would run out of registers, and out of a GPU kernel's parameters.
_MAX_STEPS = 32
# The attributes that a step takes as further arguments.
_ATTRIBUTES = {"leakyrelu": ("alpha",), "softplus": ("beta", "threshold")}


def lower(
    mod: tvm.IRModule, machine: Machine, described: Described, expect: Expecting | None = None
) -> tvm.IRModule:
    @functools.cache
    def kernel(problem: Map) -> tirx.PrimFunc:
        func = maps.build(problem, machine).with_attr("op_pattern", OPAQUE)
        if expect:
            expect("map", func)
        return func

    def start(graph: Graph, bb: relax.BlockBuilder) -> Rewriter:
        found = groups(graph)

        def rewriter(var: Var) -> Expr | None:
            if var not in found:
                return None
            problem, tensors = Description(graph, found[var]).finish()
            nodes = list(dict.fromkeys(graph.names[member] for member in found[var]))
            fused = [step.op for step in problem.program.steps]
            note = notes.Note(nodes, "other", "map", "element-wise steps", fused=fused)
            func = notes.attach(kernel(problem), note)
            name = add_function(bb, func, "map")
            described[name.name_hint] = problem
            return relax.call_tir(name, tensors, var.ty)

        return rewriter

    return rewrite(mod, start)


def _step_name(graph: Graph, var: Var) -> str | None:
    name, call = graph.op(var).removeprefix("nn."), graph.value(var)
    if not name or not call.args or not all(map(has_shape, [var, *call.args])):
        return None
    return name if scalar_steps.exists(name, dtype_of(call.args[0])) else None


def groups(graph: Graph, claimed: Collection[Var] = ()) -> dict[Var, list[Var]]:
    """By its result, each map's bindings in order. A value joins the map that has all its users."""
    roots: dict[Var, Var] = {}
    found: dict[Var, list[Var]] = {}
    for var in (binding.var for binding in reversed(graph.bindings)):
        if var in claimed or not _step_name(graph, var):
            continue
        wanted_by = {roots.get(user) for user in graph.users[var]}
        root = wanted_by.pop() if len(wanted_by) == 1 and not graph.escapes(var) else None
        is_apart = root is None or graph.is_constant(var) != graph.is_constant(root)
        if is_apart or len(found[root]) >= _MAX_STEPS or not _same_elements(var, root):
            root = var
        roots[var] = root
        found.setdefault(root, []).insert(0, var)
    return found


def _padded(tensor: Expr, rank: int) -> list[Dim]:
    return [1] * (rank - tensor.ty.ndim) + dims_of(tensor)


def _same_elements(var: Var, root: Var) -> bool:
    return all(map(same_dim, _padded(var, root.ty.ndim), dims_of(root)))


class Description:
    def __init__(self, graph: Graph, members: list[Var]) -> None:
        self._graph, self._members = graph, members
        self.names, self._rank = SizeNames(), members[-1].ty.ndim
        self._output = self.names.spec(members[-1])
        self._views: dict[Expr, tuple[View, Expr]] = {}

    def finish(self) -> tuple[Map, list[Expr]]:
        """Constants are tensors too, so that maps that differ only in those share a kernel."""
        graph, members = self._graph, self._members
        arguments = [self._arguments(var) for var in members]
        for arg in (arg for args in arguments for arg in args):
            if not any(map(arg.same_as, members)) and arg not in self._views:
                self._views[arg] = self._view(arg)
        numbers: dict[Expr, Reference] = {x: ("operand", n) for n, x in enumerate(self._views)}
        numbers |= {x: ("value", n) for n, x in enumerate(members, 1)}
        steps = tuple(
            Step(graph.op(var).removeprefix("nn."), tuple(numbers[x] for x in args), dtype_of(var))
            for var, args in zip(members, arguments)
        )
        views, tensors = zip(*self._views.values())
        return Map(Elementwise(steps, views), self._output), list(tensors)

    def _arguments(self, var: Var) -> list[Expr]:
        call, dtype = self._graph.value(var), accumulator_dtype(dtype_of(var))
        attributes = _ATTRIBUTES.get(self._graph.op(var).removeprefix("nn."), ())
        return [*call.args, *(constant(float(getattr(call.attrs, x)), dtype) for x in attributes)]

    def _view(self, tensor: Expr) -> tuple[View, Expr]:
        """Reads through a broadcast and a slice, which then need no kernel of their own."""
        graph = self._graph
        if graph.op(tensor) == "broadcast_to":
            tensor = graph.value(tensor).args[0]
        firsts = [0] * self._rank
        steps = [0 if is_number(size, 1) else 1 for size in _padded(tensor, self._rank)]
        if cuts := _cuts(graph, tensor):
            for axis, first, step in cuts:
                firsts[axis], steps[axis] = first, steps[axis] and step
            tensor = graph.value(tensor).args[0]
        dims = _padded(tensor, self._rank)
        shape = self.names.shape(dims)
        return View(shape, dtype_of(tensor), tuple(firsts), tuple(steps)), reshape(tensor, dims)


def _cuts(graph: Graph, tensor: Expr) -> list[tuple[int, int, int]]:
    """If `tensor` is a plain slice: each axis that it cuts, from the back, its first and step."""
    if graph.op(tensor) != "strided_slice":
        return []
    source, *bounds = graph.value(tensor).args
    if len(bounds) != 4 or not all(isinstance(x, relax.Tuple) for x in bounds):
        return []
    axes, firsts, _, steps = (list(x.fields) for x in bounds)
    if not has_shape(source) or not all(isinstance(x, tirx.IntImm) for x in (*firsts, *steps)):
        return []
    rank = source.ty.ndim
    cuts = [(int(n) % rank - rank, int(a), int(b)) for n, a, b in zip(axes, firsts, steps)]
    is_plain = all(a >= 0 and b > 0 and is_static(dims_of(source)[n]) for n, a, b in cuts)
    return cuts if is_plain else []
