"""Joins groups into one kernel where that keeps a large tensor from ever being written."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

from tvm_ext.errors import Error
from tvm_ext.ir.equation import spare_labels
from tvm_ext.ir.tensors import Expr, SizeNames, dims_of, has_shape, same_dim
from tvm_ext.passes.fuse import attention_inputs, grouping
from tvm_ext.passes.fuse.choosing import Chooser
from tvm_ext.passes.fuse.grouping import Group
from tvm_ext.passes.fuse.matching import Match, permutation
from tvm_ext.passes.fuse.narrowing import narrowed, with_narrow_weights
from tvm_ext.passes.graph import RESHAPES, Graph, Var
from tvm_ext.passes.patterns import named, number, op
from tvm_ext.problems import (
    Attention,
    Contraction,
    Elementwise,
    LinearLoss,
    Loss,
    Problem,
    Softmax,
    TensorSpec,
)
from tvm_ext.strategies.table import USERS_PRIORITY

# The parts in order, the problem that they make, its names of sizes and its inputs.
_Chain = tuple[list[Group], Problem, SizeNames, list[Expr]]
_WITHOUT_NAN = op("where", op("isnan", named("x")), number(0), named("x"))


def joined(graph: Graph, chooser: Chooser) -> dict[Var, Group]:
    """The block's groups, by the variable that each computes."""
    groups = grouping.groups(graph, chooser)
    for var, group in list(groups.items()):
        chain = _attention(graph, groups, group) or _linear_loss(graph, groups, group)
        if chain is None or not all(_is_free(chooser, part) for part in chain[0]):
            continue
        parts, problem, names, inputs = chain
        try:
            selection = chooser.by_rule(group.node, problem)
        except Error:
            continue  # no implementation suits, so the parts stay apart
        for part in parts:
            del groups[part.members[-1]]
        match = Match(names, inputs, [(problem, range(len(inputs)))])
        members = [member for part in parts for member in part.members]
        nodes = tuple(part.node for part in parts)
        groups[var] = Group(group.node, match, [selection], members, group.operands, nodes)
    if chooser.machine.is_gpu:
        groups = dict(narrowed(graph, chooser, *pair) for pair in groups.items())
        grouping.add_second_results(graph, groups)
        return groups
    return {var: with_narrow_weights(graph, group) for var, group in groups.items()}


def _is_free(chooser: Chooser, group: Group) -> bool:
    """What a user forced or registered is kept."""
    is_built_in = group.selections[0].implementation.priority < USERS_PRIORITY
    return is_built_in and not chooser.options.forced(group.node, _problem(group).operator)


def _problem(group: Group) -> Problem:
    return group.match.stages[0][0]


def _private(graph: Graph, groups: Mapping[Var, Group], var: Expr) -> Group | None:
    """The group of one stage that computes `var` for a single user."""
    is_private = var in groups and graph.has_one_user(var) and len(graph.users[var]) == 1
    return groups[var] if is_private and len(groups[var].match.stages) == 1 else None


def _without_nan(graph: Graph, groups: Mapping[Var, Group], var: Expr) -> Group | None:
    """The group of `x` with two more members, if `var` is where(isnan(x), 0, x) for one user.

    PyTorch exports that after the softmax of attention with a boolean mask.
    """
    found = _WITHOUT_NAN.match(graph, var)
    if not found or not found.is_private(graph) or (source := found["x"]) not in groups:
        return None
    if not graph.has_one_user(var) or len(graph.users[var]) > 1 or var.ty.ndim > source.ty.ndim:
        return None
    if graph.escapes(source) or set(graph.users[source]) != set(found.members):
        return None
    # The last member names the group.
    return dataclasses.replace(
        groups[source], members=[*found.members[::-1], *groups[source].members]
    )


def _product(group: Group | None) -> tuple[Contraction, list[Expr]] | None:
    """A group's contraction of two operands, and those."""
    if group is None or len(group.match.stages) > 1:
        return None
    problem, sources = group.match.stages[0]
    if not isinstance(problem, Contraction) or len(sources) != 2:
        return None
    return problem, [group.match.inputs[n] for n in sources]


def _restated(problem: Contraction, old: SizeNames, new: SizeNames, first: int) -> Contraction:
    """With its sizes named by `new`, and operand `first` first."""

    def specs(listed: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
        return tuple(TensorSpec(new.shape(old.dims(x.shape)), x.dtype) for x in listed)

    order = -1 if first else 1
    epilogue = Elementwise(problem.epilogue.steps, specs(problem.epilogue.operands))
    terms, inputs = problem.terms[::order], specs(problem.inputs[::order])
    return Contraction(
        terms, problem.result, inputs, problem.constant[::order], problem.dtype, epilogue
    )


def _attention(graph: Graph, groups: Mapping[Var, Group], last: Group) -> _Chain | None:
    mixing, operands = _product(last) or (None, [])
    for n, operand in enumerate(operands):
        guarded = _without_nan(graph, groups, operand)
        middle = guarded or _private(graph, groups, operand)
        softmax = middle and _problem(middle)
        if not (middle and mixing and isinstance(softmax, Softmax)) or softmax.log:
            continue
        first = _private(graph, groups, middle.match.inputs[0])
        scores, pair = _product(first) or (None, [])
        term, names = mixing.terms[n], SizeNames()
        if not (first and scores) or not len(scores.result) == len(term) == len(set(term)):
            continue
        key = scores.result[softmax.axis]
        queries = int(key in scores.terms[0])
        scores = _restated(scores, first.match.names, names, queries)
        mixing = _restated(mixing, last.match.names, names, n)
        if scores.output != mixing.inputs[0]:
            return None
        spare = spare_labels("".join([*scores.terms, scores.result]))
        labels = {x: next(spare) for x in mixing.terms[1] + mixing.result} | dict(
            zip(term, scores.result)
        )
        *terms, result = (
            "".join(map(labels.__getitem__, x)) for x in (*mixing.terms, mixing.result)
        )
        mixing = dataclasses.replace(mixing, terms=tuple(terms), result=result)
        problem = Attention(scores, key, mixing, zeroes_nan=bool(guarded))
        inputs = [pair[queries], pair[1 - queries], *first.operands, operands[1 - n]]
        problem, inputs = attention_inputs.with_shared_heads(graph, problem, inputs)
        problem, inputs = attention_inputs.with_caches(graph, names, problem, inputs)
        return [first, middle, last], problem, names, inputs
    return None


def _linear_loss(graph: Graph, groups: Mapping[Var, Group], last: Group) -> _Chain | None:
    loss = _problem(last)
    if not isinstance(loss, Loss) or not loss.from_logits:
        return None
    scores, *rest = last.match.inputs
    # The axes of `source` that hold the rows, in the targets' order, and that of the classes.
    source, between, axes = scores, [], [0, *range(2, scores.ty.ndim), 1]
    if graph.op(source) in ("permute_dims", *RESHAPES) and graph.has_one_user(source):
        call = graph.value(source)
        between, source = [groups[source]] if source in groups else [], call.args[0]
        if graph.op(scores) == "permute_dims":
            axes = [permutation(call)[axis] for axis in axes]
        elif (
            scores.ty.ndim == 2
            and has_shape(source)
            and source.ty.ndim > 1
            and same_dim(dims_of(source)[-1], dims_of(scores)[1])
        ):
            axes = list(range(source.ty.ndim))
        else:
            return None
    first = _private(graph, groups, source)
    logits, pair = _product(first) or (None, [])
    if not (first and logits):
        return None
    *rows, label = (logits.result[axis] for axis in axes)
    data = int(label in logits.terms[0])
    term, weights = logits.terms[data], logits.terms[1 - data]
    depth, classes = term[-1:], logits.sizes[label]
    if (
        term != "".join(rows) + depth
        or sorted(weights) != sorted(label + depth)
        or depth in logits.result
    ):
        return None
    varying = [[n for n, size in enumerate(x.shape) if size != 1] for x in logits.epilogue.operands]
    if any(x not in ([], axes[-1:]) for x in varying):
        return None
    names, size = SizeNames(), logits.sizes[depth]
    (count,) = names.shape([math.prod(dims_of(rest[0]))])
    if not (isinstance(size, int) and isinstance(classes, int)):
        return None
    extras = tuple(TensorSpec((1, classes if x else 1), logits.dtype) for x in varying)
    problem = LinearLoss(
        Contraction(
            ("rd", "cd" if weights[0] == label else "dc"),
            "rc",
            (TensorSpec((count, size), logits.dtype), logits.inputs[1 - data]),
            (False, logits.constant[1 - data]),
            logits.dtype,
            Elementwise(logits.epilogue.steps, extras),
        ),
        dataclasses.replace(loss, scores=TensorSpec((count, classes), loss.scores.dtype)),
    )
    inputs = [pair[data], pair[1 - data], *first.operands, *rest]
    return [first, *between, last], problem, names, inputs
