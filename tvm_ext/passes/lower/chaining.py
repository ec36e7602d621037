"""Joins layers into chains that are computed a few rows at a time, where that saves time."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tvm_ext import problems
from tvm_ext.ir.tensors import Expr, SizeNames, dims_of, has_shape, same_dim
from tvm_ext.passes.fuse.choosing import Chooser
from tvm_ext.passes.fuse.grouping import Group
from tvm_ext.passes.fuse.matching import Match
from tvm_ext.passes.graph import Graph, Var, inputs_of
from tvm_ext.passes.lower import maps
from tvm_ext.problems import Chain, Contraction, Convolution, Stage, TensorSpec
from tvm_ext.schedules.cpu import rows
from tvm_ext.strategies import chain, table

_MOST_STAGES = 8
_MAP = "map"


@dataclass
class _Step:
    """What one kernel call would compute. Without a `problem`, no chain can take it."""

    var: Var
    tensors: list[Expr]
    members: list[Var]
    problem: problems.Layer | None = None
    names: SizeNames = field(default_factory=SizeNames)
    implementation: str = _MAP
    node: str = ""
    tuned: tuple[tuple[str, int], ...] = ()

    @functools.cached_property
    def cuts(self) -> dict[int, rows.Cut]:
        """By each axis that could be its rows: an image's first, or the one before the last."""
        axes = dict.fromkeys((self.var.ty.ndim - 2, 1)) if self.problem else ()
        return {n: x for n in axes if self.problem and n >= 0 and (x := rows.cut(self.problem, n))}


def chained(graph: Graph, groups: Mapping[Var, Group], chooser: Chooser) -> dict[Var, Group]:
    """The groups, with chains in the place of their layers. The bindings may get a new order."""
    has_layers = any(
        isinstance(x.match.stages[0][0], Convolution | Contraction) for x in groups.values()
    )
    if not (has_layers and chooser.covers("chain") and chooser.chain_bias):
        return dict(groups)
    steps, found = _steps(graph, groups, chooser), dict(groups)
    readers: dict[Expr, set[Var]] = {}
    for step in steps:
        for tensor in step.tensors:
            readers.setdefault(tensor, set()).add(step.var)
    later: dict[Var, float] = {}
    for run, axis in _runs(steps):
        for part in _best_parts(graph, run, axis, readers, chooser):
            group = _group(graph, part, axis, readers, chooser)
            for step in part:
                found.pop(step.var, None)
            found[part[-1].var] = group
            later |= dict.fromkeys(group.further, graph.position[part[-1].var] + 0.5)
    if later:
        graph.bindings = sorted(
            graph.bindings, key=lambda x: later.get(x.var, graph.position[x.var])
        )
    return found


def _steps(graph: Graph, groups: Mapping[Var, Group], chooser: Chooser) -> list[_Step]:
    """Those whose results are needed, in order."""
    mapped = maps.groups(graph, {member for x in groups.values() for member in x.members})
    steps, needed = list[_Step](), set[Expr]()
    for binding in reversed(graph.bindings):
        if (var := binding.var) not in needed and not graph.escapes(var):
            continue
        if graph.is_constant(var) or not (var in groups or var in mapped):
            step = _Step(var, inputs_of(binding.value), [var])
        elif var in groups:
            step = _layer(var, groups[var], chooser)
        else:
            described = maps.Description(graph, mapped[var])
            problem, views = described.finish()
            tensors = [leaf for x in views for leaf in inputs_of(x)[:1]]  # an empty view has none
            step = _Step(var, tensors, mapped[var], problem, described.names, node=graph.names[var])
        needed.update(step.tensors)
        steps.append(step)
    return steps[::-1]


def _layer(var: Var, group: Group, chooser: Chooser) -> _Step:
    """What a user forced or registered stays a kernel of its own."""
    (problem, sources), *later = group.match.stages
    entry = group.selections[0].implementation
    step = _Step(var, [*group.match.inputs, *group.operands], group.members)
    if later or not isinstance(problem, problems.Layer) or not has_shape(var):
        return step
    is_usual = entry.priority in range(1, table.USERS_PRIORITY) and var.ty.ndim == len(
        problem.output.shape
    )
    if not is_usual or chooser.options.forced(group.node, problem.operator):
        return step
    tensors = [*(group.match.inputs[n] for n in sources), *group.operands]
    step = _Step(var, tensors, group.members, problem, group.match.names, entry.name, group.node)
    if record := not isinstance(problem, problems.Map) and chooser.recorded(group.node, problem):
        step.implementation, step.tuned = record.implementation, tuple(record.choice.items())
    return step


def _runs(steps: Sequence[_Step]) -> list[tuple[list[_Step], int]]:
    """Steps that could be one chain, and its axis. Nothing else needs a result before the last."""
    runs: list[tuple[list[_Step], set[int]]] = []
    still_open: dict[Expr, int] = {}  # by each of a run's results, the run's number
    for step in steps:
        read = sorted({still_open[x] for x in step.tensors if x in still_open})
        fits = [n for n in read if runs[n][1] & _axes(step, runs[n][0])]
        for n in set(read) - set(fits[-1:]):
            for member in runs[n][0]:
                del still_open[member.var]
        if fits:
            run, axes = runs[fits[-1]]
            axes &= _axes(step, run)
            run.append(step)
        elif step.cuts:
            runs.append(([step], set(step.cuts)))
        if fits or step.cuts:
            still_open[step.var] = fits[-1] if fits else len(runs) - 1
    return [(run, max(axes)) for run, axes in runs if len(run) > 1]


def _axes(step: _Step, run: Sequence[_Step]) -> set[int]:
    """Those along which it reads only rows of the run's results, as they are."""
    results, found = {x.var for x in run}, set()
    for axis, cut in step.cuts.items():
        assert step.problem
        pairs = enumerate(zip(step.tensors, problems.tensors(step.problem)))
        read = [(n, x, spec) for n, (x, spec) in pairs if x in results]
        leading = [dims_of(x.var)[:axis] for x in (step, run[0])]
        if all(map(same_dim, *leading)) and all(
            n in cut.by_rows and _has_shape(x, step.names.dims(spec.shape)) for n, x, spec in read
        ):
            found.add(axis)
    return found


def _has_shape(tensor: Expr, dims: Sequence[Expr]) -> bool:
    return tensor.ty.ndim == len(dims) and all(map(same_dim, dims_of(tensor), dims))


def _best_parts(
    graph: Graph, run: list[_Step], axis: int, readers: Mapping[Expr, set[Var]], chooser: Chooser
) -> list[list[_Step]]:
    """The way to cut a run into chains, and layers that stay alone, which saves the most."""
    costs = chooser.machine.core.chain
    biased = costs._replace(byte_from_afar=costs.byte_from_afar * chooser.chain_bias)
    machine = dataclasses.replace(chooser.machine, core=chooser.machine.core._replace(chain=biased))
    names = _Naming(run)
    best: list[tuple[float, list[list[_Step]]]] = [(0, []), (0, [])]
    for end in range(2, len(run) + 1):
        best.append(best[-1])
        for start in range(max(0, end - _MOST_STAGES), end - 1):
            problem, _ = _chain(graph, run[start:end], axis, readers, names)
            saved = best[start][0] + chain.saving(problem, machine)
            if saved > best[end][0]:
                best[end] = saved, [*best[start][1], run[start:end]]
    return best[-1][1]


class _Naming:
    """The shapes of each step's tensors, and last of its result, under one set of names."""

    def __init__(self, steps: Sequence[_Step]) -> None:
        self.names = SizeNames()
        self.specs = {
            step.var: [
                TensorSpec(self.names.shape(step.names.dims(x.shape)), x.dtype)
                for x in (*problems.tensors(step.problem), step.problem.output)
            ]
            for step in steps
            if step.problem
        }


def _chain(
    graph: Graph, steps: list[_Step], axis: int, readers: Mapping[Expr, set[Var]], naming: _Naming
) -> tuple[Chain, list[Expr]]:
    """And its inputs. Weights are not shared, since each layer packs its own."""
    results = {step.var: n for n, step in enumerate(steps)}
    keys = [
        [
            (tensor, spec, None if n in step.cuts[axis].by_image else (step.var, n))
            for n, (tensor, spec) in enumerate(zip(step.tensors, naming.specs[step.var]))
        ]
        for step in steps
    ]
    inputs = {
        x: n
        for n, x in enumerate(dict.fromkeys(x for row in keys for x in row if x[0] not in results))
    }
    stages = tuple(
        Stage(
            step.problem,
            step.implementation,
            tuple(inputs[x] if x in inputs else len(inputs) + results[x[0]] for x in row),
            naming.specs[step.var][-1],
            step.tuned,
        )
        for step, row in zip(steps, keys)
        if step.problem
    )
    needed = (n for x, n in results.items() if graph.escapes(x) or readers[x] - results.keys())
    problem = Chain(tuple(x[1] for x in inputs), stages, tuple(needed)[::-1], axis)
    return problem, [x[0] for x in inputs]


def _group(
    graph: Graph, steps: list[_Step], axis: int, readers: Mapping[Expr, set[Var]], chooser: Chooser
) -> Group:
    naming = _Naming(steps)
    problem, inputs = _chain(graph, steps, axis, readers, naming)
    selection = table.select(problem, chooser.machine)
    layers = ", ".join(step.implementation for step in steps)
    selection = dataclasses.replace(selection, reason=f"its layers stay in cache: {layers}")
    match = Match(naming.names, inputs, [(problem, range(len(inputs)))])
    members = list(dict.fromkeys(member for step in steps for member in step.members))
    further = [steps[n].var for n in problem.results[1:]]
    return Group(
        steps[0].node, match, [selection], members, [], tuple(x.node for x in steps), further
    )
