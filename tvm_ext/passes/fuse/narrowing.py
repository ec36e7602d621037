"""Lets products read half precision in place of widened copies, and on a GPU write it too.

Their sums, and an attention's scores, are float32 either way.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from tvm_ext.errors import Error
from tvm_ext.ir.signature import HALVES, dtype_called
from tvm_ext.ir.tensors import Expr, constant, dtype_of, has_shape, value_of
from tvm_ext.passes.fuse.choosing import Chooser
from tvm_ext.passes.fuse.grouping import Group
from tvm_ext.passes.graph import RESHAPES, Graph, Var
from tvm_ext.problems import Attention, Contraction, Convolution, TensorSpec


def stored_weights(graph: Graph, tensor: Expr) -> Expr:
    """The half-precision constant that `tensor` was widened from, or else `tensor`."""
    if graph.op(tensor) != "astype" or dtype_of(tensor) != "float32":
        return tensor
    source = graph.value(tensor).args[0]
    return source if graph.is_constant(source) and dtype_of(source) in HALVES else tensor


def with_narrow_weights(graph: Graph, group: Group) -> Group:
    """The group, or one whose kernel reads the constants that its weights were widened from."""
    (problem, sources), *later = group.match.stages
    if later or not isinstance(problem, Contraction | Convolution) or len(sources) != 2:
        return group
    if problem.operator in ("conv_last", "symbolic_conv"):
        return group
    inputs = list(group.match.inputs)
    for n in sources[1:] if isinstance(problem, Convolution) else sources:
        inputs[n] = stored_weights(graph, inputs[n])
    if all(new.same_as(old) for new, old in zip(inputs, group.match.inputs)):
        return group
    if isinstance(problem, Convolution):
        problem = dataclasses.replace(problem, weights_dtype=dtype_of(inputs[1]))
    else:
        specs = _retyped(problem.inputs, [inputs[n] for n in sources])
        problem = dataclasses.replace(problem, inputs=specs)
    match = dataclasses.replace(group.match, inputs=inputs, stages=[(problem, sources)])
    return dataclasses.replace(group, match=match)


def narrowed(graph: Graph, chooser: Chooser, var: Var, group: Group) -> tuple[Var, Group]:
    """The group of `var`, or one that absorbs the casts around it, and what that computes."""
    (problem, sources), *later = group.match.stages
    if later or not isinstance(problem, Attention | Contraction) or dtype_of(var) != "float32":
        return var, group
    inputs = [group.match.inputs[n] for n in sources]
    dtypes = {dtype_of(_unwidened(graph, x)) for x in inputs} & {*HALVES}
    if len(dtypes) != 1:
        return var, group
    (dtype,) = dtypes
    inputs = [_in_type(graph, x, dtype) for x in inputs]
    cast = graph.users[var][0] if graph.has_one_user(var) else None
    is_cast = cast is not None and graph.op(cast) == "astype" and dtype_of(cast) == dtype
    result = cast if is_cast else var
    if isinstance(problem, Attention):
        # Its kernel multiplies in the type of its result.
        if any(dtype_of(x) != dtype for x in (*inputs[:2], inputs[-1], result)):
            return var, group
        problem = _attention(problem, inputs)
    else:
        specs = _retyped(problem.inputs, inputs)
        problem = dataclasses.replace(problem, inputs=specs, dtype=dtype_of(result))
    try:
        selection = chooser.by_rule(group.node, problem)
    except Error:
        return var, group
    if selection.implementation != group.selections[0].implementation and any(
        dtype_of(x) != dtype for x in inputs
    ):
        return var, group  # mixed types would cost it the tensor cores
    match = dataclasses.replace(group.match, inputs=inputs, stages=[(problem, range(len(inputs)))])
    members = [*group.members, *[result] * is_cast]
    return result, dataclasses.replace(group, match=match, selections=[selection], members=members)


def _unwidened(graph: Graph, tensor: Expr) -> Expr:
    """What `tensor` is a cast of. A kernel views an input anew only if it has another rank."""
    source = tensor
    while graph.op(source) in RESHAPES:
        source = graph.value(source).args[0]
    if graph.op(source) != "astype" or not has_shape(source):
        return tensor
    is_viewable = source.same_as(tensor) or source.ty.ndim != tensor.ty.ndim
    return graph.value(source).args[0] if is_viewable else tensor


def _in_type(graph: Graph, tensor: Expr, dtype: str) -> Expr:
    """The same values in that type if there are such, and else `tensor`."""
    if (value := value_of(tensor)) is not None:
        with np.errstate(over="ignore"):
            narrow = value.astype(dtype_called(dtype))
        return constant(narrow) if np.array_equal(narrow.astype(value.dtype), value) else tensor
    source = _unwidened(graph, tensor)
    return source if dtype_of(source) == dtype else tensor


def _retyped(specs: Sequence[TensorSpec], tensors: Sequence[Expr]) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec(spec.shape, dtype_of(x)) for spec, x in zip(specs, tensors))


def _attention(problem: Attention, inputs: Sequence[Expr]) -> Attention:
    queries, keys, *masks, values = _retyped(problem.inputs, inputs)
    epilogue = dataclasses.replace(problem.scores.epilogue, operands=tuple(masks))
    scores = dataclasses.replace(problem.scores, inputs=(queries, keys), epilogue=epilogue)
    mixing = dataclasses.replace(problem.mixing, inputs=(scores.output, values), dtype=values.dtype)
    return dataclasses.replace(problem, scores=scores, mixing=mixing)
