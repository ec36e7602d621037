"""Cuts a block into groups: a matched operator with the neighbours that its kernel absorbs."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import relax

from tvm_ext.ir import channels_last
from tvm_ext.ir.tensors import Expr, dtype_of
from tvm_ext.passes.fuse import neighbours
from tvm_ext.passes.fuse.choosing import Chooser
from tvm_ext.passes.fuse.matching import CONVOLUTIONS, Match, match
from tvm_ext.passes.graph import Graph, Var, inputs_of
from tvm_ext.problems import ColumnNormalisation, Convolution, Primitive, Problem
from tvm_ext.strategies import table


@dataclass
class Group:
    """A match with its neighbours absorbed, and the rule's implementation for each stage."""

    node: str
    match: Match
    selections: list[table.Selection]
    members: list[Var]
    operands: list[Expr]  # of the last stage's epilogue
    joined: tuple[str, ...] = ()  # the nodes of the groups that it was made from
    further: Sequence[Var] = ()  # what the kernel's other outputs are


def groups(graph: Graph, chooser: Chooser) -> dict[Var, Group]:
    """By the variable that each computes."""
    matches = {b.var: found for b in graph.bindings if (found := match(graph, b.var))}
    matches = {var: x for var, x in matches.items() if _has_kernel(chooser, x.stages[-1][0])}
    if chooser.machine.precision == "int16":
        for var in _before_sizes(graph) & matches.keys():
            problem, sources = matches[var].stages[0]
            if isinstance(problem, Convolution):
                matches[var].stages[0] = dataclasses.replace(problem, decides_sizes=True), sources
    absorbed = {var for found in matches.values() for var in found.absorbed}
    claimed, found_groups = set(absorbed), {}
    for var, found in matches.items():
        if var not in absorbed:
            group = _group(graph, chooser, var, found, claimed)
            found_groups[group.members[-1]] = group
    return found_groups


def _before_sizes(graph: Graph) -> set[Expr]:
    """All that a size is computed from, as a voice's length is from its text."""
    found = set[Expr]()
    for binding in reversed(graph.bindings):
        if binding.var in found or isinstance(binding.var.ty, relax.ShapeType):
            found.update(inputs_of(binding.value))
    return found


def _has_kernel(chooser: Chooser, problem: Problem) -> bool:
    """A primitive has no other way to be computed, so choosing for it must say what is missing."""
    is_only_way = isinstance(problem, Primitive) and problem.operator != "concat"
    return is_only_way or chooser.covers(problem.operator)


def _group(graph: Graph, chooser: Chooser, var: Var, found: Match, claimed: set[Var]) -> Group:
    node = graph.names[var]
    selections = [chooser.by_rule(node, problem) for problem, _ in found.stages]
    group = Group(node, found, selections, [*found.absorbed, var], [])
    problem, sources = found.stages[-1]
    if not (selections[-1].implementation.fuses and hasattr(problem, "epilogue")):
        return group
    changes: dict[str, Any] = {}
    may_quantise = isinstance(problem, Convolution) and problem.channels_last
    if isinstance(problem, Convolution) and _takes_prologue(problem, selections[-1].implementation):

        def absorbs(user: Var) -> bool:
            return graph.op(user) in CONVOLUTIONS or channels_last.is_layer(graph.value(user))

        before = neighbours.prologue(graph, found.inputs[0], claimed, absorbs)
        prologue = neighbours.program(graph, before, found.names)[0]
        led = dataclasses.replace(problem, prologue=prologue)
        is_refused = prologue.steps and selections[-1].implementation.condition(
            led, chooser.machine
        )
        if not (is_refused and chooser.options.forced(node, problem.operator)):
            selections[-1] = chooser.by_rule(node, led) if is_refused else selections[-1]
            changes["prologue"], found.inputs[0] = prologue, before.source
            group.members[:0] = before.members
    after = neighbours.epilogue(graph, var, claimed, may_quantise)
    changes["epilogue"], group.operands = neighbours.program(graph, after, found.names)
    if _reads_views(problem, selections[-1].implementation):
        program = changes["epilogue"], group.operands
        changes["epilogue"], group.operands = neighbours.through_cuts(graph, *program, found.names)
    members = list(after.members)
    if may_quantise and (cast := neighbours.cast_to_bytes(graph, after)) is not None:
        changes["output_dtype"] = dtype_of(cast)
        members.append(cast)
    found.stages[-1] = (dataclasses.replace(problem, **changes), sources)
    claimed.update(members)
    group.members += members
    return group


def _takes_prologue(problem: Convolution, entry: table.Implementation) -> bool:
    """Channels last, only a kernel that copies floats anyway does."""
    is_copied = not (problem.is_pointwise or problem.quantisation or entry.name == "depthwise")
    return is_copied or not problem.channels_last


def add_second_results(graph: Graph, found: Mapping[Var, Group]) -> None:
    """Saves the launch of a step that reads a result which is needed elsewhere too."""
    claimed = {member for group in found.values() for member in group.members}
    for var, group in found.items():
        problem, sources = group.match.stages[-1]
        is_ours = group.selections[-1].implementation.priority < table.USERS_PRIORITY
        if not (isinstance(problem, ColumnNormalisation) and is_ours):
            continue
        region = neighbours.further_step(graph, var, claimed)
        if region.members:
            further, operands = neighbours.program(graph, region, group.match.names)
            group.match.stages[-1] = dataclasses.replace(problem, further=further), sources
            group.operands, group.further = [*group.operands, *operands], [region.result]
            claimed.add(region.result)


def _reads_views(problem: Problem, entry: table.Implementation) -> bool:
    """Our convolutions for a CPU do, but for the pointwise ones, which become products."""
    is_ours = entry.target_kind == "llvm" and entry.priority < table.USERS_PRIORITY
    if not isinstance(problem, Convolution) or problem.channels_last:
        return False
    return is_ours and bool(max(problem.kernel) > 1)
