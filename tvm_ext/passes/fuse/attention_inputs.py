"""Lets an attention read its keys and values where they are: not repeated, and in their cache."""

import dataclasses
from collections.abc import Sequence

from tvm_ext.ir import primitives
from tvm_ext.ir.equation import spare_labels
from tvm_ext.ir.tensors import Expr, SizeNames, dims_of, has_shape, is_number, same_dim
from tvm_ext.passes.graph import RESHAPES, Graph
from tvm_ext.problems import Attention, Contraction, Elementwise, TensorSpec

Described = tuple[Attention, list[Expr]]  # a problem, and its inputs


def _repeated(graph: Graph, tensor: Expr) -> tuple[Expr, int] | None:
    """What `tensor` repeats each head of, and the axis of the heads."""
    spread = graph.value(tensor).args[0] if graph.op(tensor) == "reshape" else None
    if (
        graph.op(spread) != "broadcast_to"
        or graph.op(viewed := graph.value(spread).args[0]) not in RESHAPES
    ):
        return None
    source = graph.value(viewed).args[0]
    if not all(map(has_shape, (source, viewed, spread))):
        return None
    dims = dims_of(source)
    for axis, (heads, count) in enumerate(zip(dims, dims_of(spread)[1:])):
        middles = (viewed, [heads, 1]), (spread, [heads, count]), (tensor, [heads * count])
        shapes = ((dims_of(x), [*dims[:axis], *y, *dims[axis + 1 :]]) for x, y in middles)
        is_static = isinstance(heads, int) and isinstance(count, int)
        if is_static and all(len(a) == len(b) and all(map(same_dim, a, b)) for a, b in shapes):
            return source, axis
    return None


def with_shared_heads(graph: Graph, problem: Attention, inputs: Sequence[Expr]) -> Described:
    """The label of the heads is split in two, of which the keys and values have only the first."""
    queries, keys, *masks, values = inputs
    scores, mixing = problem.scores, problem.mixing
    of_keys, of_values = _repeated(graph, keys), _repeated(graph, values)
    if not (of_keys and of_values):
        return problem, list(inputs)
    label, heads = scores.terms[1][of_keys[1]], dims_of(of_keys[0])[of_keys[1]]
    is_alike = label == mixing.terms[1][of_values[1]] and is_number(
        dims_of(of_values[0])[of_values[1]], heads
    )
    if not is_alike or any(
        x.count(label) != 1 for x in (*scores.terms, scores.result, mixing.terms[1], mixing.result)
    ):
        return problem, list(inputs)
    member = next(spare_labels("".join([*scores.terms, *mixing.terms, mixing.result])))

    def split(spec: TensorSpec, term: str, is_shared: bool = False) -> TensorSpec:
        size = spec.shape[axis := term.index(label)]
        sizes = (heads,) if is_shared else (1, 1) if size == 1 else (heads, int(size) // heads)
        return TensorSpec((*spec.shape[:axis], *sizes, *spec.shape[axis + 1 :]), spec.dtype)

    def regrouped(x: Contraction) -> Contraction:
        first, result = (term.replace(label, label + member) for term in (x.terms[0], x.result))
        specs = split(x.inputs[0], x.terms[0]), split(x.inputs[1], x.terms[1], is_shared=True)
        epilogue = Elementwise(
            x.epilogue.steps, tuple(split(y, x.result) for y in x.epilogue.operands)
        )
        return dataclasses.replace(
            x, terms=(first, x.terms[1]), result=result, inputs=specs, epilogue=epilogue
        )

    shared = dataclasses.replace(problem, scores=regrouped(scores), mixing=regrouped(mixing))
    return shared, [queries, of_keys[0], *masks, of_values[0]]


def with_caches(
    graph: Graph, names: SizeNames, problem: Attention, inputs: Sequence[Expr]
) -> Described:
    """The buffers in the place of copies of what they hold, and their tokens after them."""
    queries, keys, *masks, values = inputs
    found = []
    for tensor, term in ((keys, problem.scores.terms[1]), (values, problem.mixing.terms[1])):
        operator, given = primitives.parse(graph.value(tensor)) or ("", ())
        if (
            operator != "held"
            or tensor.ty.ndim != len(term)
            or term[dict(given)["axis"]] != problem.key
        ):
            return problem, list(inputs)
        _, buffer, token = graph.value(tensor).args
        found.append((buffer, token, names.shape(dims_of(buffer))[dict(given)["axis"]]))
    buffers, tokens, (room, _) = zip(*found)
    return dataclasses.replace(problem, room=room), [
        queries,
        buffers[0],
        *masks,
        buffers[1],
        *tokens,
    ]
