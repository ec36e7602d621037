"""Replaces each matched operator, with its neighbours, by a call to the chosen kernel."""

import dataclasses
import functools
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import tvm
from tvm import relax, tirx
from tvm.target import Target

from tvm_ext.errors import Error, cause, choices
from tvm_ext.machine import Machine
from tvm_ext.passes import neighbours, notes
from tvm_ext.passes.graph import OPAQUE, Graph, Rewriter, Var, rewrite
from tvm_ext.passes.matching import CONVOLUTIONS, Match, match
from tvm_ext.passes.textures import Textures
from tvm_ext.problems import Contraction, Convolution, Problem, TensorSpec
from tvm_ext.schedules.kernel import Choice, Kernel
from tvm_ext.strategies import table
from tvm_ext.tensors import Expr, conformed, constant, reshape


def lower(mod: tvm.IRModule, machine: Machine, force: Mapping[str, str]) -> tvm.IRModule:
    lowering = _Lowering(machine, force)
    mod = lowering.textures.declare(rewrite(mod, lowering.start))
    for key in force:
        if key not in lowering.nodes and key not in table.OPERATORS:
            known = choices(key, [*table.OPERATORS, *lowering.nodes])
            raise Error(
                f"cannot force {key!r}: it is no operator, nor a node with implementations: {known}"
            )
    return mod


@dataclass
class _Group:
    """A match with its neighbours absorbed and an implementation for each stage."""

    node: str
    match: Match
    selections: list[table.Selection]
    members: list[Var]
    operands: list[Expr]  # of the last stage's epilogue


class _Lowering:
    def __init__(self, machine: Machine, force: Mapping[str, str]) -> None:
        self._machine, self._force = machine, force
        self.nodes: list[str] = []
        self.textures = Textures(Target.current(), machine)
        self._select = functools.cache(table.select)
        self._build = functools.cache(self._build_kernel)
        for operator in set(force) & set(table.OPERATORS):
            table.find(operator, force[operator], machine)

    def start(self, graph: Graph, bb: relax.BlockBuilder) -> Rewriter:
        matches = {b.var: found for b in graph.bindings if (found := match(graph, b.var))}
        absorbed = {var for found in matches.values() for var in found.absorbed}
        claimed, groups = set(absorbed), {}
        for var, found in matches.items():
            if var not in absorbed:
                group = self._group(graph, var, found, claimed)
                groups[group.members[-1]] = group
        return lambda var: self._emit(graph, bb, groups[var], var) if var in groups else None

    def _group(self, graph: Graph, var: Var, found: Match, claimed: set[Var]) -> _Group:
        node = graph.names[var]
        self.nodes.append(node)
        try:
            selections = [
                self._select(
                    problem, self._machine, self._force.get(node, self._force.get(problem.operator))
                )
                for problem, _ in found.stages
            ]
        except Error as error:
            raise Error(f"node {node!r}: {error}") from None
        group = _Group(node, found, selections, [*found.absorbed, var], [])
        problem, sources = found.stages[-1]
        if not (
            selections[-1].implementation.fuses and isinstance(problem, Convolution | Contraction)
        ):
            return group
        if isinstance(problem, Convolution):
            before = neighbours.prologue(
                graph, found.inputs[0], claimed, lambda user: graph.op(user) in CONVOLUTIONS
            )
            problem = dataclasses.replace(
                problem, prologue=neighbours.program(graph, before, found.names)[0]
            )
            found.inputs[0] = before.source
            group.members[:0] = before.members
        after = neighbours.epilogue(graph, var, claimed)
        steps, group.operands = neighbours.program(graph, after, found.names)
        found.stages[-1] = (dataclasses.replace(problem, epilogue=steps), sources)
        claimed.update(after.members)
        group.members += after.members
        return group

    def _build_kernel(
        self, implementation: table.Implementation, problem: Problem
    ) -> tuple[Kernel, Choice]:
        try:
            choice = implementation.choices(problem, self._machine)[0]
            built = implementation.build(problem, self._machine, choice)
        except Exception as error:
            # It may be a user's, so the place is named.
            frames = traceback.extract_tb(error.__traceback__)
            place = frames[min(1, len(frames) - 1)]
            raise Error(
                f"the {problem.operator} implementation {implementation.name!r} failed at "
                f"{place.filename}:{place.lineno}: {type(error).__name__}: {cause(error)}"
            ) from error
        return (Kernel(built) if isinstance(built, tirx.PrimFunc) else built), choice

    def _emit(self, graph: Graph, bb: relax.BlockBuilder, group: _Group, var: Var) -> Expr:
        found, values = group.match, list(group.match.inputs)
        for (problem, sources), selection in zip(found.stages, group.selections):
            is_last = len(values) - len(found.inputs) == len(found.stages) - 1
            kernel, choice = self._build(selection.implementation, problem)
            args = [_viewed(bb, values[n], spec, group) for n, spec in zip(sources, problem.inputs)]
            for n, packing in kernel.packings.items():
                tables = map(constant, packing.tables)
                args[n] = bb.emit_te(packing.compute, args[n], *tables, primfunc_name_hint="pack")
            if is_last and isinstance(problem, Convolution | Contraction):
                args += [
                    _viewed(bb, *pair, group)
                    for pair in zip(group.operands, problem.epilogue.operands)
                ]
            note = notes.Note(
                nodes=list(dict.fromkeys([group.node, *(graph.names[x] for x in group.members)])),
                operator=problem.operator,
                implementation=selection.implementation.name,
                reason=selection.reason,
                passed_over=selection.passed_over,
                parameters=dict(choice),
                fused=[graph.op(member).removeprefix("nn.") for member in group.members],
                work=_work(problem),
            )
            func = kernel.func.without_attr("global_symbol").with_attr("op_pattern", OPAQUE)
            name = bb.add_func(notes.attach(func, note), problem.operator)
            if kernel.on_images:
                invoke = functools.partial(relax.call_tir, name)
                return self.textures.call(bb, invoke, args, var, group.node)
            ty = relax.TensorType(found.names.dims(problem.output.shape), problem.output.dtype)
            call = relax.call_tir(
                name, [*args, *map(constant, kernel.tables)], var.ty if is_last else ty
            )
            values.append(call if is_last else bb.emit(call))
        return values[-1]


def _viewed(bb: relax.BlockBuilder, tensor: Expr, spec: TensorSpec, group: _Group) -> Expr:
    """`tensor` with the rank that the kernel declares, and with its sizes checked at run time."""
    dims = group.match.names.dims(spec.shape)
    if tensor.ty.ndim != len(dims):
        return bb.normalize(reshape(tensor, dims))
    return conformed(bb, tensor, dims, group.node)


def _work(problem: Problem) -> list[int | list[int]]:
    tensors: Sequence[tuple[int, TensorSpec]] = [(-1, problem.output), *enumerate(problem.inputs)]
    places = {size: [n, axis] for n, spec in tensors for axis, size in enumerate(spec.shape)}
    return [size if isinstance(size, int) else places[size] for size in problem.work]
